import os

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from launching import launch
from training import WIDTH, Stack, assert_same, labelled, make_trainer, one_process, pipelined, seeded


class Augmented(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        inputs = torch.randn(WIDTH) + index
        return inputs, inputs.sum()


class Witness(Stack):
    """The first stage sums the inputs, and the last compares that with the labels."""

    def __init__(self):
        super().__init__()
        self.add_up = torch.nn.Linear(WIDTH, 1, bias=False).requires_grad_(False)
        torch.nn.init.ones_(self.add_up.weight)
        self.pairs = []

    def training_step(self, batch, batch_idx):
        sums = self.add_up(batch[0]).flatten()
        loss = self(batch[0]).square().mean()
        self.pairs.append(torch.stack([sums, batch[1]]))
        return loss


def pairs_seen(make_loader, **flags):
    def work(folder):
        module = seeded(Witness)
        make_trainer(2, folder, {"micro_batches": 2}, **flags).fit(module, make_loader())
        return torch.cat(module.pairs, dim=1)

    return launch(2, work)


@pytest.mark.parametrize("workers", [0, 2])
def test_labels_belong_to_their_randomly_augmented_inputs(workers):
    def make_loader():
        torch.manual_seed(int(os.environ["RANK"]))
        return DataLoader(Augmented(), batch_size=4, shuffle=True, num_workers=workers)

    for sums, labels in pairs_seen(make_loader, max_epochs=3):
        assert len(set(labels.tolist())) == 48
        torch.testing.assert_close(sums, labels)


def test_a_stream_that_can_be_read_once_loses_no_sample():
    class Stream(IterableDataset):
        def __init__(self):
            self.samples = ((torch.full((WIDTH,), index / WIDTH), torch.tensor(float(index))) for index in range(10))

        def __iter__(self):
            return self.samples

    for sums, labels in pairs_seen(lambda: DataLoader(Stream(), batch_size=4)):
        assert sums.tolist() == labels.tolist() == list(range(10))


def test_with_one_replica_the_users_order_is_kept():
    dataset = TensorDataset(torch.zeros(12, WIDTH), torch.arange(12.0))
    for _, labels in pairs_seen(lambda: DataLoader(dataset, batch_size=4), max_epochs=2):
        assert labels.tolist() == list(range(12)) * 2


def test_split_batch_declares_what_cannot_be_guessed():
    class Weighted(Stack):
        def training_step(self, batch, batch_idx):
            return torch.nn.functional.cross_entropy(self(batch[0].t()), batch[1], batch[2])

    def split_batch(batch, count):
        return [(x, y, batch[2]) for x, y in zip(batch[0].chunk(count, 1), batch[1].chunk(count), strict=True)]

    batches = [(inputs.t(), labels, torch.tensor([1.0, 2.0, 3.0])) for inputs, labels in labelled(samples=7)]
    expected = one_process(Weighted, batches, split=lambda *given: [(p, len(p[1])) for p in split_batch(*given)])
    assert_same(pipelined(Weighted, batches, split_batch=split_batch, whole_batch=False), expected)
    whole = one_process(Weighted, batches, split=lambda batch, _: [(batch, 7)])
    assert_same(pipelined(Weighted, batches, split_batch=split_batch), whole)


def test_micro_batch_size_fixes_the_size_of_the_pieces():
    def by_threes(batch, count):
        return [((x, y), len(y)) for x, y in zip(batch[0].split(3), batch[1].split(3), strict=True)]

    class Mixes(Stack):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0] - batch[0].mean(0), batch[1]), batch_idx)

    results = pipelined(Mixes, labelled(), micro_batches=None, micro_batch_size=3)
    assert_same(results, one_process(Mixes, labelled(), split=by_threes))


def test_the_default_count_never_leaves_batch_norm_a_single_sample():
    def make():
        return Stack(2, lambda: torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.BatchNorm1d(WIDTH)))

    def work(folder):
        module = seeded(make)
        make_trainer(2, folder, {"whole_batch": False}).fit(module, DataLoader(labelled(samples=9), batch_size=None))
        return int(module.blocks[0][1].num_batches_tracked)

    assert launch(2, work) == [3 * 4] * 2
