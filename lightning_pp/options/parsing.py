"""Parse names, sizes and durations as people type them."""

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from lightning_pp.errors import nearest

_BYTES: dict[str, float] = {"b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _BYTES |= {_prefix: 1000**_power, f"{_prefix}b": 1000**_power, f"{_prefix}i": 1024**_power}
    _BYTES[f"{_prefix}ib"] = 1024**_power
_SECONDS: dict[str, float] = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
}
_LONGEST = 10**9  # seconds, or 31 years. torch's deadlines overflow at 292.


def one_of(option: str, given: Any, names: Sequence[str | None]) -> Any:
    """Return the name that matches `given`, ignoring case, spaces, hyphens and underscores."""
    for name in names:
        if _bare(given) == _bare(name):
            return name
    hint, listed = nearest(str(given).lower(), filter(None, names)), ", ".join(map(repr, names[:-1]))
    raise ValueError(f"There is no {option} {given!r}.{hint} `{option}` is {listed} or {names[-1]!r}.")


def as_bytes(option: str, given: Any) -> int:
    amount = _amount(given, _BYTES)
    if not 1 <= amount < math.inf:
        raise ValueError(f"`{option}` must be a number of bytes, or a size such as '20GB' or '20GiB', not {given!r}.")
    return round(amount)


def as_duration(option: str, given: Any) -> timedelta:
    if isinstance(given, timedelta):
        seconds = given.total_seconds()
    elif isinstance(given, str) and (clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", given.strip())):
        seconds = sum(int(part) * unit for part, unit in zip(clock.groups(), (3600, 60, 1), strict=True))
    else:
        seconds = _amount(given, _SECONDS)
    if not 0 < seconds < timedelta.max.total_seconds():
        raise ValueError(
            f"`{option}` must be a positive number of seconds, a timedelta, or a time such as '90s', '30min' or "
            f"'1:30:00', not {given!r}."
        )
    return timedelta(seconds=min(seconds, _LONGEST))


def _bare(name: Any) -> str:
    return re.sub(r"[\s_-]", "", str(name).lower())


def _amount(given: Any, units: Mapping[str, float]) -> float:
    """Return the amount in the base unit, or NaN if it cannot be parsed."""
    if isinstance(given, numbers.Real) and not isinstance(given, bool):
        return float(given)
    found = isinstance(given, str) and re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*([a-z]*)", given.strip().lower())
    return float(found[1]) * (units.get(found[2], math.nan) if found[2] else 1) if found else math.nan
