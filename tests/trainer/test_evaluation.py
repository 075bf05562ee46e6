import warnings

import lightning as L
import pytest
import torch
import torch.nn.functional as F

from launching import launch
from training import Outputs, Stack, labelled, loader, make_trainer, seeded, unwatched


class Evaluates(Stack):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0])

    def test_step(self, batch, batch_idx):
        self.log("loss", F.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx):
        return self(batch[0])


class Counted(torch.nn.Linear):
    probe = unwatched(rows=0)

    def forward(self, hidden):
        Counted.probe.rows += len(hidden)
        return super().forward(hidden)


class RowsComputed(L.Callback):
    def __init__(self):
        self.rows = []

    def on_validation_batch_start(self, *_):
        Counted.probe.rows = 0

    def on_validation_batch_end(self, *_):
        self.rows.append(Counted.probe.rows)

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end


def test_validation_test_and_prediction_are_pipelined():
    def work(folder):
        module, computed = Evaluates(4, lambda: Counted(8, 8)), RowsComputed()
        trainer = make_trainer(2, folder, {"cuts": ["blocks.1"]}, callbacks=[computed], num_sanity_val_steps=0)
        trainer.fit(module, loader(labelled()), loader(labelled(2)))
        trainer.validate(module, loader(labelled(2)), verbose=False)
        trainer.test(module, loader(labelled(2)), verbose=False)
        trainer.predict(module, loader(labelled(2)))
        return computed.rows[1::2]  # a first batch also pays for its planning

    assert launch(2, work) == [[3 * 8] * 4, [1 * 8] * 4]


def validation_outputs(make_module, ranks, **flags):
    def work(folder):
        outputs = Outputs()
        trainer = make_trainer(ranks, folder, {"micro_batches": 3}, callbacks=[outputs], max_epochs=2, **flags)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.fit(seeded(make_module), loader(labelled()), [loader(labelled(2, seed=seed)) for seed in (2, 3)])
        return outputs.validation, any("The stages take turns" in str(warning.message) for warning in caught)

    return launch(ranks, work)


class Shorter(Evaluates):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        return self.blocks[dataloader_idx](batch[0])


class Backwards(Evaluates):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        hidden = batch[0]
        for block in self.blocks[::-1]:
            hidden = block(hidden)
        return hidden @ self.blocks[0][0].weight


class Generates(Evaluates):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        hidden = batch[0]
        for _ in range(20):
            hidden = hidden.roll(1, 1) + self(hidden).sum(1, keepdim=True)
        return hidden


class DependsOnTheRank(Evaluates):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        hidden = self.blocks[0](batch[0])
        if self.global_rank == 0:
            hidden.mean().item()
        return self(hidden)


@pytest.mark.parametrize(
    ("module", "runs_whole"),
    [(Evaluates, False), (Shorter, False), (Backwards, False), (Generates, True), (DependsOnTheRank, False)],
)
def test_a_validation_step_may_take_another_path_than_training(module, runs_whole):
    ((expected, _),) = validation_outputs(module, 1, strategy="auto")
    results = validation_outputs(module, 2)
    for outputs, _ in results:
        torch.testing.assert_close(outputs, expected, rtol=1e-4, atol=1e-5)
    assert results[0][1] == runs_whole


def test_predictions_after_training_are_whole_and_in_order():
    def work(folder):
        module, trainer = seeded(Evaluates), make_trainer(2, folder)
        trainer.fit(module, loader(labelled()))
        return trainer.predict(module, loader(labelled())), [module(inputs).detach() for inputs, _ in labelled()]

    for predicted, expected in launch(2, work):
        torch.testing.assert_close(predicted, expected)


def test_evaluation_works_where_lightning_would_use_inference_mode():
    class InPlace(Evaluates):
        def validation_step(self, batch, batch_idx):
            scratch = torch.zeros_like(batch[0])
            for block in self.blocks:
                scratch += block(batch[0])
            self.log("mean", scratch.mean())

    def validate(ranks, **flags):
        def work(folder):
            # Lightning spares only a backend that is called "gloo". NCCL gets inference mode, and so does this name.
            trainer = make_trainer(ranks, folder, {"process_group_backend": "cpu:gloo"}, **flags)
            return trainer.validate(seeded(InPlace), loader(labelled()), verbose=False)

        return launch(ranks, work)

    torch.testing.assert_close(validate(2), validate(1, strategy="auto") * 2, rtol=1e-5, atol=1e-6)
