"""Name the line of the user's code from which a call came."""

import functools
import os
import sys
import traceback
from types import CodeType, FrameType

import torch

from lightning_pp.errors import PipelineError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_USERS = _PACKAGE, os.path.dirname(torch.__file__) + os.sep
_names: dict[tuple[CodeType, int], str] = {}


def call_site() -> str:
    """Return `file.py:line` of the nearest caller outside torch and this package. It is the same on every rank."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and _is_passed_over(frame.f_code.co_filename):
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
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_passed_over(frame.filename)]
    return f"{os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else "the step"


def is_our_own(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def is_users_own(frame: FrameType | None) -> bool:
    """Return whether the frame runs the user's code, other than as part of an optimizer."""
    if frame is None or _is_passed_over(frame.f_code.co_filename):
        return False
    while frame.f_back is not None and "self" not in frame.f_code.co_varnames + frame.f_code.co_cellvars:
        frame = frame.f_back
    return not isinstance(frame.f_locals.get("self"), torch.optim.Optimizer)


@functools.cache
def _is_passed_over(filename: str) -> bool:
    return filename.startswith(_NOT_THE_USERS) or filename.endswith(os.sep + "contextlib.py")
