"""What stands in for the parts that Python 3.10 and torch 2.9 lack, and what says that it needs more."""

import traceback

import pytest
import torch

from lightning_pp import PPAlignStrategy
from lightning_pp._compat import old_torch, torch_internals
from lightning_pp._compat.old_python import add_note
from lightning_pp.options import validation


def test_a_traceback_shows_notes():
    add_note(error := ValueError("first"), "second")
    add_note(error, "third")
    assert "".join(traceback.format_exception_only(error)) == "ValueError: first\nsecond\nthird\n"


def test_a_storage_with_no_memory_gets_some_and_its_views_follow():
    storage = torch_internals.storage_at(0, torch.device("cpu"), 16)
    view = torch.empty(0).set_(storage)[2:]
    old_torch.swap_memory(storage, torch.arange(4.0).untyped_storage())
    assert view.tolist() == [2, 3]


def test_master_weights_name_the_torch_that_they_need(monkeypatch):
    monkeypatch.setattr(validation, "HAS_GRADIENT_TYPES", False)
    with pytest.raises(ValueError, match=r"`master_weights=True` needs torch 2\.10"):
        PPAlignStrategy(master_weights=True)


def test_a_zero_bubble_schedule_names_the_torch_that_it_needs(monkeypatch):
    monkeypatch.setattr(validation, "SHOWS_SAVING_HOOKS", False)
    with pytest.warns(UserWarning, match=r"split backward of 'zero_bubble' needs torch 2\.10"):
        PPAlignStrategy(schedule="zero_bubble")
