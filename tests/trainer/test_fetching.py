"""What one rank alone sees of the data or of the gradients must not part it from the others."""

import os
import warnings

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_pp.data.module import AlignedDataModule
from lightning_pp.errors import PipelineError
from toy import SAMPLES, Toy, on_ranks


class Batches(IterableDataset):
    def __init__(self, count, error=None):
        self.count, self.error = count, error

    def __iter__(self):
        yield from [SAMPLES] * self.count
        if self.error:
            raise self.error


def sized(count):
    return DataLoader([SAMPLES] * count, batch_size=None)


def streamed(count, error=None):
    return DataLoader(Batches(count, error), batch_size=None)


def prepare(layout, module=None, **flags):
    module = module or Toy()
    return module, *layout.trainer(module, {"use_distributed_sampler": False, **flags})


@on_ranks((1, 2), (2, 2))
@pytest.mark.parametrize("short", [0, 1])
def test_a_replica_whose_stream_ends_early_stops_every_rank(layout, short):
    module, trainer, record = prepare(layout, limit_val_batches=0)
    got = ["the end of the data", "a batch"][:: -1 if short else 1]
    with pytest.raises(PipelineError, match=rf"\(replica 0\) got {got[0]}, and rank 1 \(replica 1\) got {got[1]}"):
        trainer.fit(module, streamed(1 if layout.replica == short else 3))
    assert len(record.training) == 1
    assert module.weights == pytest.approx([0.49] * 4)


@on_ranks((1, 2), (2, 2))
@pytest.mark.parametrize("make_loader", [sized, streamed])
@pytest.mark.parametrize("call", ["fit", "validate", "test"])
def test_so_does_an_evaluation_loader(layout, make_loader, call):
    module, trainer, _ = prepare(layout)
    loaders = [sized(1)] * (call == "fit") + [make_loader(1 + layout.replica)]
    with pytest.raises(PipelineError, match="out of step"):
        getattr(trainer, call)(module, *loaders)


@on_ranks((1, 2), (2, 2))
def test_training_loaders_of_unequal_length_are_refused_at_once(layout):
    module, trainer, record = prepare(layout, limit_val_batches=0)
    with pytest.raises(PipelineError, match=r"got an epoch of 1 batches, and rank 1 \(replica 1\) got an epoch of 3"):
        trainer.fit(module, sized(1 + 2 * layout.replica))
    assert not record.training


@on_ranks((1, 2))
def test_replicas_may_not_be_in_different_loaders(layout):
    module, trainer, _ = prepare(layout)
    with pytest.raises(PipelineError, match=r"got a batch from loader 1, and rank 1 \(replica 1\) got a batch\."):
        trainer.validate(module, [sized(1 + layout.replica), sized(2 - layout.replica)])


@on_ranks((1, 2))
@pytest.mark.parametrize("make_loader", [sized, streamed])
def test_a_limit_makes_unequal_loaders_equal(layout, make_loader):
    module, trainer, record = prepare(layout, limit_train_batches=2, limit_val_batches=0, max_epochs=2)
    trainer.fit(module, make_loader(2 + layout.replica))
    assert len(record.training) == 4


@on_ranks((2, 1), (2, 2))
@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("good_batches", [0, 1, 3])
def test_a_loader_that_raises_on_one_rank_raises_on_all(layout, failing, good_batches):
    module, trainer, record = prepare(layout, Toy(learning_rate=2.0**-8), limit_val_batches=0)
    fails = int(os.environ["RANK"]) == failing
    with pytest.raises(OSError if fails else PipelineError, match="a shard is missing") as caught:
        trainer.fit(module, streamed(good_batches, OSError("a shard is missing")) if fails else streamed(4))
    assert caught.value.__notes__ == [f"This happened on rank {failing}, while loading a batch."]
    weight = 1.0
    for _ in record.training:
        weight -= 51 * weight**7 * 2.0**-8
    assert module.weights == pytest.approx([weight] * 4)


@on_ranks((1, 2))
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"micro_batch_size": 4}, "`micro_batch_size=4`, and the AlignedDataModule has 2"),
        ({"micro_batches": 4}, "`micro_batches=4`, but the AlignedDataModule gives each of 2 replicas 2 micro-batches"),
    ],
)
def test_the_strategy_and_the_data_module_say_how_they_disagree(layout, options, message):
    trainer, _ = layout.trainer(module := Toy(), **{"micro_batches": None, **options})
    with pytest.raises(PipelineError, match=message):
        trainer.fit(module, datamodule=AlignedDataModule(SAMPLES, global_batch_size=8, micro_batch_size=2))


@on_ranks((1, 2))
@pytest.mark.parametrize("options", [{"micro_batch_size": 2}, {"micro_batches": 2}])
def test_they_may_agree_and_the_size_then_holds_for_a_short_batch(layout, options):
    trainer, record = layout.trainer(module := Toy(), **{"micro_batches": None, **options})
    trainer.fit(module, datamodule=AlignedDataModule(torch.ones(12), global_batch_size=8, micro_batch_size=2))
    assert [len(output["micro_batch_losses"]["square"]) for output in record.training] == [2, 1]


class ReadsGradients(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        with warnings.catch_warnings(record=True) as self.caught:
            warnings.simplefilter("always")
            self.found = [parameter.grad for parameter in module.parameters()]


@on_ranks((2, 1), (1, 2))
def test_reading_another_stages_gradient_warns_at_the_users_line(layout):
    layout.fit(Toy, [SAMPLES] * layout.replicas, flags={"callbacks": [reader := ReadsGradients()]})
    absent = 4 - 4 // layout.stages
    assert reader.found.count(None) == absent
    assert [(w.filename, "gradient_norm()" in str(w.message)) for w in reader.caught] == [(__file__, True)] * absent


class Clips(Toy):
    def __init__(self, layers, limit, order):
        super().__init__()
        self.chosen, self.limit, self.order = layers, limit, order

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        parameters = [self.layers[index].weight for index in self.chosen]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.norm = nn.utils.clip_grad_norm_(parameters, self.limit, self.order).item()
        self.warned = bool(caught)


@on_ranks((2, 1), (4, 1), (2, 2))
@pytest.mark.parametrize(
    ("layers", "order", "norm"), [(range(4), 2, 102), (range(4), 1, 204), (range(4), "inf", 51), ([1], 2, 51)]
)
def test_clip_grad_norm_in_a_hook_sees_all_stages(layout, layers, order, norm):
    module = layout.fit(Clips(layers, norm / 2, order), [SAMPLES] * layout.replicas).module
    assert module.norm == norm
    assert module.weights == pytest.approx([0.745 if index in layers else 0.49 for index in range(4)])
    assert not module.warned


@on_ranks((2, 2))
@pytest.mark.parametrize("by_replica", [False, True])
def test_a_stream_that_is_sharded_by_rank_gets_a_warning(layout, by_replica):
    module, trainer, _ = prepare(layout, limit_val_batches=0)
    shard = trainer.strategy.distributed_sampler_kwargs["rank"] if by_replica else trainer.global_rank
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, iter([SAMPLES + shard]))
    warned = any("sharded by `global_rank`" in str(warning.message) for warning in caught)
    assert warned == (trainer.is_global_zero and not by_replica)
