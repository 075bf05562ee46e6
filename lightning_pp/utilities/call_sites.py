"""Tell the user's code from the libraries', and name the line from which a call came."""

import functools
import os
import sys
import sysconfig
import traceback
from enum import IntEnum
from types import CodeType, FrameType

import torch

from lightning_pp.errors import PipelineError

_PACKAGE, _TORCH = (os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__))
_SITE = os.path.dirname(os.path.dirname(_TORCH)) + os.sep
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_names: dict[tuple[CodeType, int], str] = {}


class Author(IntEnum):
    """This says whose code a file holds, from the nearest to this package to the farthest."""

    OURS = 0
    TORCH = 1  # or Python's own context managers, which also just pass calls on
    LIGHTNING = 2
    LIBRARY = 3
    USER = 4


@functools.cache
def author_of(filename: str) -> Author:
    if filename.startswith((_PACKAGE, _TORCH)) or filename.endswith(os.sep + "contextlib.py"):
        return Author.OURS if filename.startswith(_PACKAGE) else Author.TORCH
    if filename.startswith((_SITE + "lightning", _SITE + "pytorch_lightning", "<frozen")):
        return Author.LIGHTNING
    return Author.LIBRARY if filename.startswith(_INSTALLED) else Author.USER


def is_framework(frame: FrameType) -> bool:
    return author_of(frame.f_code.co_filename) <= Author.LIGHTNING


def is_users_module(name: str) -> bool:
    space = getattr(sys.modules.get(name), "__dict__", {})  # a lazy module's `__getattr__` is slow
    return author_of(space.get("__file__") or "") is Author.USER


def call_site() -> str:
    """Return `file.py:line` of the nearest caller outside torch and this package. It is the same on every rank."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and author_of(frame.f_code.co_filename) <= Author.TORCH:
        frame = frame.f_back
    position = frame.f_code, frame.f_lasti
    if position not in _names:
        _names[position] = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return _names[position]


def described(error: BaseException) -> str:
    """Describe an error in a clause, with its line and type. A `PipelineError` needs only its own text."""
    text = str(error).strip().partition("\n")[0].rstrip(".")
    return text if isinstance(error, PipelineError) else f"{line_of(error)} raises {type(error).__name__} ({text})"


def line_of(error: BaseException) -> str:
    """Return the last line of the user's code in the error's traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if author_of(frame.filename) > Author.TORCH]
    return f"{os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else "the step"


def is_users_own(frame: FrameType | None) -> bool:
    """Return whether the frame runs the user's code, other than as part of an optimizer."""
    if frame is None or author_of(frame.f_code.co_filename) <= Author.TORCH:
        return False
    while frame.f_back is not None and "self" not in frame.f_code.co_varnames + frame.f_code.co_cellvars:
        frame = frame.f_back
    return not isinstance(frame.f_locals.get("self"), torch.optim.Optimizer)
