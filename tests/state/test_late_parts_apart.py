"""Each part of the random modules under `whole_batch=False`. A file's tests share one launch and its deadline."""

import pytest

from random_modules import difference_if_late
from random_parts import PARTS, ClampsTheGradient
from toy import on_ranks


@on_ranks((2, 1))
@pytest.mark.parametrize("part", [part for part in PARTS if not issubclass(part, ClampsTheGradient)])
def test_a_part_that_begins_late_trains_as_under_plain_accumulation(layout, part):
    assert difference_if_late(part, layout.folder, whole_batch=False, micro_batches=2) is None
