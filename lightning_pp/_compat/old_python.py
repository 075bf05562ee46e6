"""Stand in for what Python 3.10 lacks."""

import sys
from collections.abc import Callable
from typing import Any

if sys.version_info < (3, 11):
    # It makes tracebacks show notes.
    import exceptiongroup  # type: ignore[import-not-found]  # noqa: F401


def add_note(error: BaseException, note: str) -> None:
    vars(error).setdefault("__notes__", []).append(note)


def plain_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
