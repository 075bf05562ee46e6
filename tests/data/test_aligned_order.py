"""AlignedDataModule in one process: the order of samples, their random numbers, resumption and errors."""

import collections
import itertools
import multiprocessing
import os
import pickle
import random
import tracemalloc
import warnings
from types import SimpleNamespace

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import ChainDataset, DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info

from lightning_pp.data.module import AlignedDataModule
from lightning_pp.microbatch.splitting import Splitter, is_empty
from training import make_trainer

SPLITS = "block", "strided", "contiguous"


class Numbers(Dataset):
    def __init__(self, samples: int):
        self.samples = samples

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        return index


class Noisy(Numbers):
    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()], dtype=torch.float64)


class Stream(IterableDataset):
    """Shards itself among workers, as torch's manual says to."""

    def __init__(self, source):
        self.source = source

    def __iter__(self):
        worker = get_worker_info() or SimpleNamespace(id=0, num_workers=1)
        return (self.source[index] for index in range(worker.id, len(self.source), worker.num_workers))


def aligned(train=None, size=4, micro=1, **options):
    return AlignedDataModule(train, global_batch_size=size, micro_batch_size=micro, **options)


def on_replicas(replicas, hook, *args, takes_empty=True, **options):
    """Each replica's first pass. A loader does not communicate, so it only needs to be told its place."""
    passes = []
    for rank in range(replicas):
        data = aligned(*args, **options)
        data.trainer = make_trainer(1, None, strategy="auto")
        data.trainer.strategy.distributed_sampler_kwargs = {"num_replicas": replicas, "rank": rank}
        data.trainer.strategy.takes_empty_batches = takes_empty
        passes.append(list(getattr(data, f"{hook}_dataloader")()))
    return passes


def micro_batches(batch, size):
    return [piece.data.tolist() for piece in Splitter(1, size).split(batch)]


@pytest.mark.parametrize(
    ("size", "replicas", "split", "expected"),
    [
        (8, 2, "block", "0 1 | 4 5 ; 2 3 | 6 7"),
        (8, 2, "strided", "0 2 | 4 6 ; 1 3 | 5 7"),
        (8, 2, "contiguous", "0 1 | 2 3 ; 4 5 | 6 7"),
        (12, 3, "block", "0 1 | 6 7 ; 2 3 | 8 9 ; 4 5 | 10 11"),
        (12, 3, "strided", "0 3 | 6 9 ; 1 4 | 7 10 ; 2 5 | 8 11"),
        (12, 3, "contiguous", "0 1 | 2 3 ; 4 5 | 6 7 ; 8 9 | 10 11"),
        (12, 2, "block", "0 1 | 4 5 | 8 9 ; 2 3 | 6 7 | 10 11"),
    ],
)
def test_each_split_puts_each_position_in_its_place(size, replicas, split, expected):
    passes = on_replicas(replicas, "train", Numbers(size), size, 2, split=split, shuffle=False)
    shown = [" | ".join(" ".join(map(str, piece)) for piece in micro_batches(batch, 2)) for (batch,) in passes]
    assert " ; ".join(shown) == expected


@pytest.mark.filterwarnings("ignore:The last `train` batch is padded")
@pytest.mark.parametrize("seed", range(30))
def test_every_layout_deals_out_the_global_batches_of_torchs_sampler(seed):
    draw = random.Random(seed)
    replicas, count, micro = (draw.randint(1, 4) for _ in range(3))
    size, split, streamed = replicas * count * micro, SPLITS[seed % 3], seed % 2
    samples = draw.randint(1, 3 * size)
    drop_last = samples >= size and draw.random() < 0.3
    order = list(DistributedSampler(Numbers(samples), 1, 0, shuffle=not streamed, seed=seed))
    expected = [order[start : start + size] for start in range(0, samples - drop_last * (size - 1), size)]
    arguments = replicas, "train", Stream(Numbers(samples)) if streamed else Numbers(samples), size, micro
    options = {"split": split, "seed": seed, "drop_last": drop_last}
    formula = {
        "block": lambda r, m, j: (m * replicas + r) * micro + j,
        "strided": lambda r, m, j: (m * micro + j) * replicas + r,
        "contiguous": lambda r, m, j: (r * count + m) * micro + j,
    }[split]
    for whole, *shares in zip(expected, *on_replicas(*arguments, **options), strict=True):
        for r, share in enumerate(shares):
            positions = [formula(r, m, j) for m in range(count) for j in range(micro)]
            assert share.tolist() == [whole[position] for position in positions if position < len(whole)]
        if split != "strided":
            pieces = [piece for share in shares for piece in micro_batches(share, micro)]
            assert sorted(pieces) == sorted(micro_batches(torch.tensor(whole), micro))
    for whole, *shares in zip(expected, *on_replicas(*arguments, takes_empty=False, **options), strict=True):
        padded = list(DistributedSampler(whole, replicas, 0, shuffle=False))
        assert {len(share) for share in shares} == {len(padded)}
        assert collections.Counter(torch.cat(shares).tolist()) == collections.Counter(
            itertools.islice(itertools.cycle(whole), len(padded) * replicas)
        )


def test_a_replica_without_samples_gets_an_empty_batch_of_the_usual_form():
    record = [{"x": torch.ones(3), "name": "a"}]
    _, (batch,) = on_replicas(2, "test", test=record)
    assert (batch["x"].shape, batch["name"], is_empty(batch)) == ((0, 3), [], True)
    assert on_replicas(2, "test", test=record, collate_fn=lambda samples: object())[1] == [[]]


def generators():
    return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("dataset", [Noisy(10), Stream(Noisy(10))], ids=["map", "stream"])
def test_augmentation_depends_only_on_seed_sample_and_epoch(dataset):
    def rows(batches):
        return sorted(torch.cat(list(batches)).tolist())

    def two_epochs(**options):
        loader = aligned(dataset, **options).train_dataloader()
        return rows(loader), rows(loader)

    before = generators()
    first, second = two_epochs()
    assert two_epochs(num_workers=2, persistent_workers=True) == (first, second)
    assert generators() == before
    L.seed_everything(5, verbose=False)
    assert two_epochs(size=6, shuffle=False, num_workers=1) == (first, second)
    for replicas, split in zip((2, 4, 2), SPLITS, strict=True):
        assert rows(itertools.chain(*on_replicas(replicas, "train", dataset, split=split))) == first
    draws = [value for epoch in (first, second, two_epochs(seed=1)[0]) for row in epoch for value in row[1:]]
    assert len(set(draws)) == len(draws) == 90


def test_a_random_collate_function_does_not_depend_on_the_workers():
    def batches(workers):
        data = aligned(Numbers(8), collate_fn=lambda samples: torch.rand(()).item(), num_workers=workers)
        return list(data.train_dataloader())

    assert batches(0) == batches(1)
    assert len(set(batches(0))) == 2


def test_evaluation_keeps_its_order_its_last_batch_and_its_random_numbers():
    first, second = aligned(val=[Noisy(5), Stream(Noisy(3))], drop_last=True).val_dataloader()
    assert [batch[:, 0].tolist() for batch in (*first, *second)] == [[0, 1, 2, 3], [4], [0, 1, 2]]
    assert torch.equal(torch.cat(list(first)), torch.cat(list(first)))


def test_a_stream_is_told_the_epoch():
    stream, epochs = Stream(Numbers(2)), []
    stream.set_epoch = epochs.append
    loader = aligned(stream).train_dataloader()
    assert (len(list(loader)), len(list(loader)), epochs) == (1, 1, [0, 1])


def test_chained_streams_have_no_length():
    data = aligned(ChainDataset([Stream(Numbers(3)), Stream(Numbers(2))]))
    assert fit(data).seen == [[0, 1, 2, 0], [1]]
    assert data.state_dict()["samples"] is None


def test_memory_does_not_grow_with_the_epochs():
    loader = aligned(Numbers(200), 50).train_dataloader()

    def after(epochs):
        for _ in range(epochs):
            collections.deque(loader, 0)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = after(3), after(20)
    finally:
        tracemalloc.stop()
    assert late - early < 20 * 200 * 8 / 2  # half of what keeping each epoch's order would take


@pytest.mark.parametrize("dataset", [Noisy(10), Stream(Noisy(10))], ids=["map", "stream"])
def test_it_resumes_without_a_trainer(dataset):
    data, seen, states = aligned(dataset), [], []
    for _ in range(3):
        for batch in data.train_dataloader():
            seen.append(batch.tolist())
            states.append(data.state_dict())
    for trained, state in enumerate(states[:5], 1):
        fresh = pickle.loads(pickle.dumps(aligned(dataset)))
        fresh.load_state_dict(state)
        loader = fresh.train_dataloader()
        assert [batch.tolist() for _ in range(2) for batch in loader][:3] == seen[trained:][:3]


class Reader(L.LightningModule):
    """Notes the batches that it trains on."""

    def __init__(self, estimates: bool = False):
        super().__init__()
        self.weight, self.seen, self.estimates = torch.nn.Parameter(torch.ones(())), [], estimates

    def training_step(self, batch, batch_idx):
        self.seen.append(batch.tolist())
        return self.weight * 0

    def predict_step(self, batch, batch_idx):
        return batch

    def configure_optimizers(self):
        if self.estimates:  # starts the loader before the loops are restored
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Validated(Reader):
    def validation_step(self, batch, batch_idx):
        pass


class SaveEverywhere(L.Callback):
    def __init__(self, folder):
        self.folder, self.saved = folder, {}
        for hook in ("train_batch_start", "train_batch_end", "validation_end", "train_epoch_end"):
            setattr(self, f"on_{hook}", lambda trainer, module, *_, hook=hook: self.save(trainer, module, hook))

    def save(self, trainer, module, hook):
        self.saved[hook, trainer.global_step] = path = self.folder / f"{hook}-{trainer.global_step}.ckpt"
        trainer.save_checkpoint(path, weights_only=False)


def fit(data, resume=None, module=None, **flags):
    module = module or (Reader() if data.val is None else Validated())
    trainer = make_trainer(1, None, strategy="auto", num_sanity_val_steps=0, **flags)
    trainer.fit(module, datamodule=data, ckpt_path=resume, weights_only=True)
    return module


EPOCHS, STEPS = {"max_epochs": 3}, {"max_steps": 9, "max_epochs": 100}


@pytest.mark.parametrize("dataset", [Noisy(10), Stream(Noisy(10))], ids=["map", "stream"])
@pytest.mark.parametrize(
    ("validates", "estimates", "flags"),
    [
        (False, False, EPOCHS),
        (False, True, STEPS),
        (True, True, EPOCHS),
        (True, False, STEPS),
        (True, False, {**EPOCHS, "val_check_interval": 1, "reload_dataloaders_every_n_epochs": 1}),
        (False, False, {**STEPS, "limit_train_batches": 2}),
    ],
)
def test_a_checkpoint_from_any_hook_resumes_at_the_next_untrained_batch(tmp_path, dataset, validates, estimates, flags):
    def run(resume=None, **more):
        data = aligned(dataset, val=Numbers(2) if validates else None)
        return fit(data, resume, (Validated if validates else Reader)(estimates), **flags, **more).seen

    saver, loader = SaveEverywhere(tmp_path), aligned(dataset).train_dataloader()
    expected = [batch.tolist() for _ in range(5) for batch in list(loader)[: flags.get("limit_train_batches")]][:9]
    assert run(callbacks=[saver]) == expected
    for (hook, step), path in saver.saved.items():
        if 2 <= step <= 4:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*not resumable")
                assert run(path) == expected[step:], (hook, step)


@pytest.mark.parametrize("dataset", [Noisy(10), Stream(Noisy(10))], ids=["map", "stream"])
def test_a_run_that_is_resumed_after_every_batch_is_the_same_run(tmp_path, dataset):
    expected, resume = fit(aligned(dataset), **EPOCHS).seen, None
    for step in range(8):
        saver = SaveEverywhere(tmp_path)
        assert fit(aligned(dataset), resume, callbacks=[saver], **EPOCHS).seen == expected[step:]
        resume = saver.saved["train_batch_end", step + 1]


@pytest.mark.parametrize("dataset", [Noisy(18), Stream(Noisy(18))], ids=["map", "stream"])
def test_a_run_that_max_steps_ended_goes_on_despite_prefetching(tmp_path, dataset):
    data = aligned(dataset, num_workers=1, persistent_workers=True)
    first = fit(data, max_steps=2)
    first.trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert torch.load(tmp_path / "last.ckpt", weights_only=True)["AlignedDataModule"] == {
        **{"version": 1, "epoch": 0, "batch": 2},
        **{"global_batch_size": 4, "seed": 0, "shuffle": True, "samples": 18 if isinstance(dataset, Noisy) else None},
    }
    rest = fit(data, tmp_path / "last.ckpt", max_steps=8, max_epochs=-1)
    assert first.seen + rest.seen == fit(data, max_steps=8, max_epochs=-1).seen
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 2}, "`global_batch_size` was 4 and is now 2"),
        ({"seed": 1}, "`seed` was 0 and is now 1"),
        ({"train": Numbers(12)}, "`samples` was 10 and is now 12"),
    ],
)
def test_the_order_may_change_only_between_epochs(tmp_path, change, message):
    def changed():
        return aligned(**{"train": Numbers(10), **change})

    saver = SaveEverywhere(tmp_path)
    fit(aligned(Numbers(10)), callbacks=[saver])
    with pytest.raises(ValueError, match=f"{message}.*end of an epoch"):
        fit(changed(), saver.saved["train_batch_end", 1], max_epochs=2)
    both = fit(changed(), max_epochs=2).seen
    for hook in ("train_batch_end", "train_epoch_end"):
        assert fit(changed(), saver.saved[hook, 3], max_epochs=2).seen == both[len(both) // 2 :]
    trainer = make_trainer(1, None, strategy="auto")
    trainer.predict(Reader(), aligned(predict=Numbers(1), **change), ckpt_path=saver.saved["train_batch_end", 1])


def test_a_checkpoint_of_a_plain_loader_resumes_at_lightnings_count(tmp_path):
    saver = SaveEverywhere(tmp_path)
    make_trainer(1, None, strategy="auto", callbacks=[saver], max_epochs=2).fit(Reader(), DataLoader(Numbers(10), 4))
    resumed = fit(aligned(Numbers(10)), saver.saved["train_batch_end", 4], **EPOCHS)
    assert resumed.seen == fit(aligned(Numbers(10)), **EPOCHS).seen[4:]


def test_a_look_at_the_loader_does_not_disturb_training():
    class Look(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            next(iter(trainer.datamodule.train_dataloader()))

    assert fit(aligned(Noisy(10)), callbacks=[Look()], **EPOCHS).seen == fit(aligned(Noisy(10)), **EPOCHS).seen


def test_overfitting_repeats_the_first_batches():
    assert fit(aligned(Numbers(10), val=Numbers(4)), overfit_batches=1, max_epochs=2).seen == [[0, 1, 2, 3]] * 2


def test_validation_data_is_optional_and_may_come_from_setup():
    class Late(AlignedDataModule):
        def setup(self, stage):
            self.train, self.val = Numbers(4), Numbers(8)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*val_dataloader")
        fit(aligned(Numbers(4)))
        late = fit(Late(global_batch_size=4, micro_batch_size=1), module=Validated())
    assert late.trainer.num_val_batches == [2]
    with pytest.warns(UserWarning, match="have no `val_dataloader`"):
        fit(aligned(Numbers(4)), module=Validated())


def test_a_prediction_writer_gets_the_indices():
    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.indices = batch_indices

    trainer = make_trainer(1, None, strategy="auto", callbacks=[writer := Writer("epoch")])
    predictions = trainer.predict(Reader(), aligned(predict=Numbers(6)))
    assert [[batch.tolist() for batch in predictions]] == writer.indices == [[[0, 1, 2, 3], [4, 5]]]


def test_it_is_built_from_yaml(tmp_path, monkeypatch):
    (tmp_path / "data.yaml").write_text(f"""
data:
  train: {{class_path: {__name__}.Numbers, init_args: {{samples: 8}}}}
  val: [{{class_path: {__name__}.Numbers, init_args: {{samples: 3}}}}]
  global_batch_size: 4
  micro_batch_size: 2
  split: strided
  shuffle: false
  collate_fn: torch.tensor
trainer: {{accelerator: cpu, max_epochs: 1, logger: false, enable_checkpointing: false, default_root_dir: {tmp_path}}}
""")
    monkeypatch.setattr("sys.argv", ["program"])
    monkeypatch.setattr("os.environ", os.environ.copy())  # the CLI leaves its seed there
    for config in ("data.yaml", "again.yaml"):
        arguments = ["--config", str(tmp_path / config)]
        cli = LightningCLI(Validated, AlignedDataModule, save_config_callback=None, args=arguments, run=False)
        (tmp_path / "again.yaml").write_text(cli.parser.dump(cli.config))
        cli.trainer.fit(cli.model, cli.datamodule)
        assert (cli.model.seen, cli.trainer.num_val_batches) == ([[0, 1, 2, 3], [4, 5, 6, 7]], [1])


@pytest.mark.parametrize(
    ("replicas", "options", "message"),
    [
        (1, {"size": 10, "micro": 4}, "Set `global_batch_size` to 8 or 12, or `micro_batch_size` to 2 or 5."),
        (3, {"size": 8, "micro": 2}, "for each of 3 replicas. Set `global_batch_size` to 6 or 12."),
        (4, {"size": 4, "micro": 2}, "Set `global_batch_size` to 8, or `micro_batch_size` to 1."),
        (1, {"size": 0}, "`global_batch_size` must be a whole number of 1 or more"),
        (1, {"micro": 2.0}, "`micro_batch_size` must be a whole number"),
        (1, {"seed": None}, "`seed` must be a whole number"),
        (1, {"split": "stride"}, "Did you mean 'strided'?"),
        (1, {"collate_fn": "pad"}, "`collate_fn` must be a function"),
        (1, {"train": None}, "There is no `train` dataset"),
        (2, {"train": []}, "The `train` dataset is empty"),
        (2, {"train": Stream([])}, "The `train` dataset is empty"),
        (1, {"train": Numbers(3), "drop_last": True}, "has 3 samples, so `drop_last=True` leaves no global batch"),
        (1, {"train": Stream(Numbers(3)), "drop_last": True}, "has 3 samples"),
        (1, {"train": DataLoader(Numbers(8))}, "Give its dataset"),
        (1, {"train": "data/train.txt"}, "is a str, not a dataset"),
        (1, {"train": [Numbers(8), Numbers(8)]}, "ConcatDataset"),
    ],
)
def test_bad_input_is_named_with_its_fix(replicas, options, message):
    with pytest.raises((ValueError, TypeError)) as caught:
        on_replicas(replicas, "train", **{"train": Numbers(8), **options})
    assert message in str(caught.value)


def test_a_stream_that_cannot_start_again_is_an_error():
    with pytest.raises(ValueError, match="must start again"):
        fit(aligned(iter(range(8))), max_epochs=2)


def test_a_state_of_another_version_is_refused():
    with pytest.raises(ValueError, match="format version 2"):
        aligned(Numbers(8)).load_state_dict({"version": 2})
