from datetime import timedelta

import pytest

from lightning_pp import PPAlignStrategy
from lightning_pp.options import parsing


@pytest.mark.parametrize(
    ("typed", "name"),
    [("1F1B", "1f1b"), ("zero-bubble", "zero_bubble"), ("ZeroBubbleV", "zero_bubble_v"), (" GPipe", "gpipe")],
)
def test_names(typed, name):
    assert PPAlignStrategy(schedule=typed)._options.schedule == name


@pytest.mark.parametrize(
    ("typed", "size"),
    [("20GB", 20 * 10**9), ("20GiB", 20 * 2**30), ("1.5 mb", 1_500_000), (2e9, 2 * 10**9), ("2e3", 2000), (7, 7)],
)
def test_sizes(typed, size):
    assert PPAlignStrategy(memory_limit=typed)._options.memory_limit == size


@pytest.mark.parametrize("typed", [5400, 5400.0, "5400", "5400s", "90 min", "1.5h", "1:30:00", timedelta(minutes=90)])
def test_times(typed):
    assert parsing.as_duration("timeout", typed) == timedelta(seconds=5400)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"schedule": "zero-buble"}, "Did you mean 'zero_bubble'"),
        ({"start_method": "frok"}, "Did you mean 'fork'"),
        ({"digest": "loss"}, "Did you mean 'losses'"),
        ({"cuts": 3}, "list of module paths"),
        ({"bitwise": "false"}, "True or False"),
        *(({"memory_limit": size}, "such as '20GB'") for size in ("20 gigs", "1,5GB", 0, 0.8, True, "80%")),
        *(({"timeout": time}, "number of seconds") for time in (0, -1, "soon", "10ms", "1:30", float("inf"))),
    ],
)
def test_what_cannot_be_read_is_refused(options, pattern):
    with pytest.raises(ValueError, match=pattern):
        PPAlignStrategy(**options)
