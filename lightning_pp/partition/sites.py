"""Name the line of the user's code from which a call came."""

import functools
import os
import sys
from types import CodeType, FrameType

import torch

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NOT_THE_USERS = _PACKAGE, os.path.dirname(torch.__file__) + os.sep
_names: dict[tuple[CodeType, int], str] = {}


def call_site() -> str:
    """`file.py:line` of the nearest caller outside torch and this package. It is the same on every rank."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and _is_passed_over(frame.f_code.co_filename):
        frame = frame.f_back
    position = frame.f_code, frame.f_lasti
    if position not in _names:
        _names[position] = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return _names[position]


def is_users_file(filename: str) -> bool:
    return not _is_passed_over(filename)


def is_our_own(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def is_users_own(frame: FrameType | None) -> bool:
    """Whether the frame runs the user's code, and not as a part of an optimizer."""
    if frame is None or _is_passed_over(frame.f_code.co_filename):
        return False
    while frame.f_back is not None and "self" not in frame.f_code.co_varnames + frame.f_code.co_cellvars:
        frame = frame.f_back
    return not isinstance(frame.f_locals.get("self"), torch.optim.Optimizer)


@functools.cache
def _is_passed_over(filename: str) -> bool:
    return filename.startswith(_NOT_THE_USERS) or filename.endswith(os.sep + "contextlib.py")
