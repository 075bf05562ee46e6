"""A jump leaves the generator where drawing would."""

import random

import pytest
import torch

from lightning_pp.placeholders import skipping


@pytest.mark.parametrize("draws", [0, 1, 623, 624, 625, 1248, 19937, *random.Random(0).sample(range(2**21), 3)])
@pytest.mark.parametrize("start", [0, 1, 624])
def test_a_jump_equals_that_many_draws(start, draws):
    drawn, jumped = torch.Generator().manual_seed(7), torch.Generator().manual_seed(7)
    torch.rand(start + draws, generator=drawn)
    torch.rand(start, generator=jumped)
    skipping.jump(jumped, draws)
    assert torch.equal(jumped.get_state(), drawn.get_state())


@pytest.mark.parametrize("op", [torch.ops.aten.uniform_.default, torch.ops.aten.normal_.default], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_the_usual_initialisers_are_skipped(op, dtype):
    drawn, jumped = torch.Generator().manual_seed(7), torch.Generator().manual_seed(7)
    op(tensor := torch.empty(400, 1008, dtype=dtype), generator=drawn)
    assert skipping.skip(op, tensor, jumped)
    assert torch.equal(jumped.get_state(), drawn.get_state())
    assert not skipping.skip(op, tensor[0, :1000], jumped)
