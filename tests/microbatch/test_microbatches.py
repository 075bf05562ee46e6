import collections
import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import BatchEncoding

from lightning_pp.errors import PipelineError
from lightning_pp.microbatch.splitting import Splitter, emptied, is_empty

ROWS = torch.arange(5.0)[:, None].repeat(1, 3)


@dataclasses.dataclass(frozen=True, slots=True)
class Extra:
    rows: torch.Tensor
    source: str


def test_entries_for_each_sample_are_split_and_the_rest_repeated():
    batch = {
        "nothing": None,
        "names": list("abcde"),
        "extra": Extra(ROWS, "web"),
        "temperature": torch.tensor(0.5),
        "encoding": BatchEncoding({"input_ids": ROWS.long(), "words": list("vwxyz")}),
        "array": np.arange(5),
        "paths": tuple(Path(name) for name in "abcde"),
        "broadcast": torch.ones(1, 7),
    }
    pieces = Splitter(2).split(batch)
    assert [piece.samples for piece in pieces] == [3, 2]
    for (piece, _), rows in zip(pieces, (slice(0, 3), slice(3, 5)), strict=True):
        assert (piece["nothing"], piece["temperature"], piece["extra"].source) == (None, 0.5, "web")
        assert (piece["names"], piece["paths"]) == (batch["names"][rows], batch["paths"][rows])
        assert torch.equal(piece["extra"].rows, ROWS[rows])
        assert isinstance(piece["encoding"], BatchEncoding)
        assert torch.equal(piece["encoding"].input_ids, ROWS[rows].long())
        assert piece["encoding"]["words"] == list("vwxyz")[rows]
        assert piece["array"].tolist() == list(range(5))[rows]
        assert piece["broadcast"].shape == (1, 7)
    assert len(batch["encoding"]["input_ids"]) == 5


@pytest.mark.parametrize(
    ("batch", "path"),
    [
        ({"x": ROWS, "meta": {"class_weights": torch.ones(3)}}, "batch['meta']['class_weights'] has length 3"),
        ({"x": ROWS, "classes": ["cat", "dog"]}, "batch['classes'] has length 2"),
        ((ROWS, Extra(ROWS[:4], "")), "batch[1].rows has length 4"),
        ({"y": torch.ones(2), "views": [ROWS[:2], ROWS[:2]]}, "batch['views'] has 2 entries, each of length 2"),
        (7, "has no tensor or list"),
    ],
)
def test_an_ambiguous_entry_is_named_with_the_way_to_declare_it(batch, path):
    with pytest.raises(PipelineError, match="split_batch") as caught:
        Splitter(2).split(batch)
    assert path in str(caught.value)


def test_a_pair_of_tensors_is_not_taken_for_two_samples():
    pair = collections.namedtuple("pair", "x y")
    for batch in ([ROWS[:2], ROWS[:2] + 10], pair(ROWS[:2], ROWS[:2] + 10)):
        (first, _), (second, _) = Splitter(2).split(batch)
        assert type(first) is type(batch)
        assert [float(entry.mean()) for entry in (*first, *second)] == [0, 10, 1, 11]


def test_a_short_batch_is_read_like_the_batches_before_it():
    views, images = Splitter(2), Splitter(3)
    views.split({"views": [ROWS, ROWS], "y": ROWS})
    assert [view.shape for view in views.split({"views": [ROWS[:2]] * 2, "y": ROWS[:2]})[0].data["views"]] == [
        (1, 3)
    ] * 2
    images.split({"images": [torch.ones(3, 4, 4)] * 5, "y": ROWS})
    assert images.split({"images": [torch.ones(3, 4, 4)] * 3, "y": ROWS[:3]})[0].data["images"][0].shape == (3, 4, 4)


@pytest.mark.parametrize("boxes", [[2, 5, 1, 4], [1, 1, 1, 1]])
def test_a_detection_batch_is_split_by_image(boxes):
    images = tuple(torch.ones(3, 4 + index, 4) for index in range(4))
    targets = tuple({"boxes": torch.ones(count, 4)} for count in boxes)
    pieces = Splitter(2).split((images, targets))
    assert [[image.shape[1] for image in piece.data[0]] for piece in pieces] == [[4, 5], [6, 7]]
    assert [len(target["boxes"]) for piece in pieces for target in piece.data[1]] == boxes


@pytest.mark.parametrize(
    ("splitter", "smallest", "sizes"),
    [
        (Splitter(4), 1, [2, 1, 1, 1]),
        (Splitter(8), 1, [1] * 5),
        (Splitter(8), 2, [3, 2]),
        (Splitter(8, 2), 1, [2, 2, 1]),
    ],
)
def test_pieces_are_consecutive_and_the_larger_come_first(splitter, smallest, sizes):
    pieces = splitter.split(ROWS, smallest)
    assert [piece.samples for piece in pieces] == [len(piece.data) for piece in pieces] == sizes
    assert torch.equal(torch.cat([piece.data for piece in pieces]), ROWS)


def test_pieces_from_split_batch_are_weighted_by_their_samples():
    def by_column(batch, count):
        return [{**batch, "x": part} for part in batch["x"].tensor_split(count, dim=1)]

    pieces = Splitter(2, custom=by_column).split({"x": ROWS, "class_weights": torch.ones(7)})
    assert [piece.samples for piece in pieces] == [2, 1]


@pytest.mark.parametrize("batch", [[], ROWS[:0], (ROWS[:0], ROWS[:0].T), {"x": ROWS[:0], "names": [], "scale": 0.5}])
def test_an_empty_batch_has_no_micro_batches(batch):
    assert is_empty(batch)
    for splitter in (Splitter(1), Splitter(2), Splitter(8, 2), Splitter(2, custom=lambda batch, count: [batch])):
        assert splitter.split(batch) == []


@pytest.mark.parametrize("batch", [ROWS, 7, "", {}, {"x": ROWS[:0], "names": ["a"]}, ([ROWS], [{"boxes": ROWS[:0]}])])
def test_a_batch_with_anything_in_it_is_not_empty(batch):
    assert not is_empty(batch)


def test_a_batch_that_may_or_may_not_be_empty_is_refused():
    with pytest.raises(PipelineError, match="not clear whether it has samples"):
        Splitter(2).split({"image": ROWS[:1], "boxes": ROWS[:0]})


def test_an_emptied_batch_keeps_its_entries_where_it_can():
    batch = emptied({"x": ROWS[:1], "names": ["a"], "images": [ROWS], "extra": Extra(ROWS[:1], "web")})
    assert (batch["x"].shape, batch["extra"].rows.shape, batch["names"], batch["images"]) == ((0, 3), (0, 3), [], [])
    assert [entry.shape for entry in emptied([ROWS[:1]])] == [(0, 3)]
    assert emptied({"time_first": ROWS[:, :1]}) == emptied(object()) == []
