"""Each part of the random modules by itself, and a sample of those modules."""

import pytest

from random_modules import describe, difference_if_late, draw, outcome_of
from random_parts import PARTS
from toy import on_ranks


@on_ranks((2, 1))
@pytest.mark.parametrize("part", PARTS)
def test_a_part_that_begins_late_trains_as_under_the_stock_trainer(layout, part):
    assert difference_if_late(part, layout.folder) is None


@pytest.mark.parametrize("seed", [*range(8), 103, 210, 547, 583, 631, 826])  # the last six have each shown a fault
def test_a_random_module_trains_as_on_one_device(seed):
    assert outcome_of(seed) == ("same", ""), describe(draw(seed))
