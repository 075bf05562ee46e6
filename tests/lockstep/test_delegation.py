"""A layer that is called again and again without gradients runs on its own stage alone, where that changes nothing."""

import sys

import lightning as L
import pytest
import torch
from torch import nn

from toy import on_ranks
from training import WIDTH, labelled, loader, make_trainer, seeded

TURNS, LAYERS = 8, 4
SEEN, COUNT = [], 0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden, cache):
        return self.linear(hidden).tanh()


class CacheInAnArgument(Block):
    def forward(self, hidden, cache):
        past = cache.setdefault(self.linear.out_features, [])
        past.append(self.linear(hidden).tanh())
        return torch.stack(past[-1:] + past[:-1][-LAYERS:][:1]).mean(0)


class CacheOnTheLayer(Block):
    past, calls = None, 0

    def forward(self, hidden, cache):
        new, self.calls = self.linear(hidden).tanh()[None], self.calls + 1
        self.past = new if self.past is None else torch.cat([self.past, new])
        return self.past.mean(0) / self.calls


class CacheInABuffer(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, hidden, cache):
        return self.linear(hidden).tanh() + self.total.lerp_(hidden.mean(0), 0.5)


class FillsAGlobalList(Block):
    def forward(self, hidden, cache):
        SEEN.append(float(hidden.sum()))
        return super().forward(hidden, cache)


class CountsInAGlobal(Block):
    def forward(self, hidden, cache):
        global COUNT
        COUNT += 1
        return super().forward(hidden, cache)


class Draws(Block):
    def forward(self, hidden, cache):
        return super().forward(hidden + torch.randn_like(hidden), cache)


class RaisesLate(Block):
    def forward(self, hidden, cache):
        if cache["turn"] == TURNS - 2:
            raise LookupError("caught by the step")
        return super().forward(hidden, cache)


class Looping(L.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.blocks = nn.ModuleList(kind() for _ in range(LAYERS))

    def predict_step(self, batch):
        global COUNT
        torch.manual_seed(0)
        hidden, caches, COUNT = batch[0], [{} for _ in self.blocks], 0
        SEEN.clear()
        for turn in range(TURNS):
            for block, cache in zip(self.blocks, caches, strict=True):
                cache["turn"] = turn
                try:
                    hidden = block(hidden, cache)
                except LookupError:
                    hidden = -hidden
        return hidden, list(SEEN), COUNT


def predict(layout, kind):
    global COUNT
    COUNT = 0  # resetting what an earlier test has left would look like counting, and cost a second trial run
    SEEN.clear()
    module = seeded(lambda: Looping(kind))
    options = {"evaluation_micro_batches": 1, "timeout": 40}
    return make_trainer(layout.stages, layout.folder, options).predict(module, loader(labelled(2))), module


@on_ranks((2, 1))
@pytest.mark.parametrize("kind", [Block, *Block.__subclasses__()], ids=lambda kind: kind.__name__)
def test_results_and_state_are_one_process_s(layout, kind):
    plain = seeded(lambda: Looping(kind))
    with torch.no_grad():
        expected = [plain.predict_step(batch) for batch in labelled(2)]
    predictions, module = predict(layout, kind)
    torch.testing.assert_close(predictions, expected)
    torch.testing.assert_close(module.state_dict(), plain.state_dict())
    assert [vars(block).get("calls") for block in module.blocks] == [vars(block).get("calls") for block in plain.blocks]


@on_ranks((2, 1))
def test_other_stages_skip_the_layers_python(layout):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        predict(layout, Block)
    finally:
        sys.setprofile(None)
    own, trials_and_watched = 2 * TURNS * LAYERS // 2, TURNS * LAYERS + 3 * LAYERS // 2
    assert own <= calls.count(Block.forward.__code__) <= own + trials_and_watched
