"""An autograd Function's `apply` under another name. Newer torch has it in C, which `raw_apply` gives with any."""

import re
import warnings

import pytest
import torch
from torch.testing import assert_close

from lightning_pp._compat.torch_internals import raw_apply
from toy import on_ranks
from training import Stack, labelled, one_process


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, strength):
        ctx.strength = strength
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


reverse, reverse_in_c, hidden_away = Reverse.apply, raw_apply(Reverse), [raw_apply(Reverse)]
SPELLINGS = {
    "apply": lambda module: Reverse.apply,
    "a global": lambda module: reverse,
    "a global, in C": lambda module: reverse_in_c,
    "an attribute": lambda module: module.own,
    "a class attribute": lambda module: module.shared,
    "a static method": lambda module: module.static,
}


class Adversarial(Stack):
    """The reversal starts at zero strength, so the check at start-up cannot see a wrong gradient."""

    shared, static = raw_apply(Reverse), staticmethod(raw_apply(Reverse))

    def __init__(self, spell):
        super().__init__()
        self.own, self.spell = raw_apply(Reverse), spell

    def training_step(self, batch, batch_idx):
        hidden = self.spell(self)(self.blocks[1](self.blocks[0](batch[0])), batch_idx)
        return self.loss(self.blocks[3](self.blocks[2](hidden)), batch[1])


@on_ranks((2, 1))
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_reversed_gradient_crosses_the_cut(layout, spelling):
    def make():
        return Adversarial(SPELLINGS[spelling])

    module = layout.fit(make, labelled(), cuts=["blocks.2"]).module
    assert_close(module.state_dict(), one_process(make, labelled()).weights)
    assert (module.own, module.shared, reverse_in_c) == (raw_apply(Reverse),) * 3


@on_ranks((2, 1))
def test_an_alias_may_be_set_anew_between_batches(layout):
    class Switches(Adversarial):
        def __init__(self):
            super().__init__(SPELLINGS["an attribute"])

        def on_train_batch_end(self, *_):
            self.own = torch.mul if self.global_step == 1 else raw_apply(Reverse)

    module = layout.fit(Switches, labelled(), cuts=["blocks.2"]).module
    assert_close(module.state_dict(), layout.alone(Switches, labelled()).module.state_dict())


@on_ranks((2, 1))
def test_an_alias_that_cannot_be_found_runs_in_lockstep(layout):
    def make():
        return Adversarial(lambda module: hidden_away[0])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = layout.fit(make, labelled(), cuts=["blocks.2"]).module
    assert_close(module.state_dict(), one_process(make, labelled()).weights)
    pattern = r"test_aliases.py:\d+ calls .* Write `Reverse.apply\(...\)`"
    assert any(re.search(pattern, str(each.message)) for each in caught) == (torch.distributed.get_rank() == 0)
