"""Export a Hugging Face model or a PEFT adapter that is spread over the ranks, to a folder for `from_pretrained`.

Rank 0 fetches the weights for one file at a time, so no rank holds them all, and no shared disk is needed.
"""

import copy
import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_pp.checkpoint import files
from lightning_pp.errors import PipelineError
from lightning_pp.runtime.stage import Stage

_LARGEST_FILE = 4 * 10**9  # bytes, unless one tensor is larger
_INDEX = "model.safetensors.index.json"


def export(model: Any, folder: Path, stage: Stage) -> None:
    """All ranks must call this."""
    ranks = stage.ranks
    entries = {
        key.replace("_orig_mod.", ""): entry for key, entry in stage.weights.by_key(model).items()
    }  # if compiled
    ranks.fetch_requests.settle()
    stage.fetcher.return_all()
    if not (hasattr(model, "save_pretrained") and entries):
        raise PipelineError(
            f"{type(model).__name__} cannot be exported. Pass the Hugging Face or PEFT model that is a part of the "
            "LightningModule, as in `trainer.strategy.save_pretrained(module.model, folder)`."
        )
    with ranks.all_or_none("while exporting the model"):
        if ranks.rank == 0:
            folder.mkdir(parents=True, exist_ok=True)
    if hasattr(model, "peft_config"):
        _export_adapters(model, entries, folder, stage)
    else:
        _export_model(model, entries, folder, stage)


def _export_adapters(model: Any, entries: dict[str, tuple[str, Tensor]], folder: Path, stage: Stage) -> None:
    from peft import get_peft_model_state_dict

    # PEFT picks an adapter's entries by their keys, and renames them. Marks in their place show which it has picked.
    marks = {key: torch.tensor([number], device="cpu") for number, key in enumerate(entries)}
    with stage.ranks.all_or_none("while exporting the model"):
        picked = [get_peft_model_state_dict(model, dict(marks), adapter_name=name) for name in model.peft_config]
    keys = [list(entries)[int(mark)] for adapter in picked for mark in adapter.values()]
    state = {**marks, **_fetched({key: entries[key] for key in stage.ranks.broadcast(keys, 0)}, stage)}
    with stage.ranks.all_or_none("while exporting the model"):
        if stage.ranks.rank == 0:
            model.save_pretrained(folder, state_dict=state)


def _export_model(model: Any, entries: dict[str, tuple[str, Tensor]], folder: Path, stage: Stage) -> None:
    from safetensors.torch import save_file

    ranks, weights = stage.ranks, stage.weights
    tied = getattr(model, "all_tied_weights_keys", {})  # `from_pretrained` ties these to their values again
    entries = {key: entry for key, entry in entries.items() if entries.get(tied.get(key, ""), [None])[0] != entry[0]}
    sizes = {key: math.prod(weights.box_of(name, t).whole) * t.element_size() for key, (name, t) in entries.items()}
    limit, groups = min(_LARGEST_FILE, sum(sizes.values()) / (2 * ranks.stages * ranks.shards)), [list[str]()]
    for key, size in sizes.items():
        groups += [[]] * bool(groups[-1] and size + sum(map(sizes.__getitem__, groups[-1])) > limit)
        groups[-1].append(key)
    names = [f"model-{number + 1:05d}-of-{len(groups):05d}.safetensors" for number in range(len(groups))]
    for name, keys in zip(names, groups, strict=True):
        state = _fetched({key: entries[key] for key in keys}, stage)
        with ranks.all_or_none("while exporting the model"):
            if ranks.rank == 0:
                save_file(state, files.partial_of(folder / name), metadata={"format": "pt"})
        del state
    with ranks.all_or_none("while exporting the model"):
        if ranks.rank == 0:
            places = {key: name for name, keys in zip(names, groups, strict=True) for key in keys}
            _complete(model, folder, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})


def _complete(model: Any, folder: Path, index: dict[str, Any]) -> None:
    """Put the new files in the place of any older weights. The index comes last, so a mixture never loads."""
    for old in (folder / _INDEX, folder / "model.safetensors", *folder.glob("model-*-of-*.safetensors")):
        old.unlink(missing_ok=True)
    for name in set(index["weight_map"].values()):
        files.partial_of(folder / name).replace(folder / name)
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    (folder / _INDEX).write_text(json.dumps(index, indent=2))


def _fetched(entries: dict[str, tuple[str, Tensor]], stage: Stage) -> dict[str, Tensor]:
    found = ((key, stage.weights.whole_on_rank_zero(*entry)) for key, entry in entries.items())
    return {key: whole.clone(memory_format=torch.contiguous_format) for key, whole in found if whole is not None}
