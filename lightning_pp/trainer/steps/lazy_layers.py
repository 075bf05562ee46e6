"""Give lazy layers, such as `nn.LazyLinear`, their shapes before the first batch is planned."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn

from lightning_pp._compat import torch_internals
from lightning_pp.errors import PipelineError
from lightning_pp.utilities.rng_state import RngState
from lightning_pp.utilities.trees import fresh_copy, named_tensors

_REMEDY = "Call the layer once before you give the module to the Trainer."


class _Stop(BaseException):
    pass


def lazy_layers_of(root: nn.Module) -> list[str]:
    """Return those that have yet to be called, even if they have loaded their weights."""
    return [path for path, module in root.named_modules() if torch_internals.awaits_first_call(module)]


def initialise(root: LightningModule, run_step: Callable[[LightningModule], Any], rng: RngState) -> None:
    """Initialise each lazy layer from its first inputs. The step runs on a copy of the module, until all have one."""
    paths, first_calls = lazy_layers_of(root), dict[str, Any]()

    def note(path: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        first_calls.setdefault(path, fresh_copy((args, kwargs)))
        if len(first_calls) == len(paths):
            raise _Stop

    def stop(*args: Any, **kwargs: Any) -> None:
        raise _Stop

    twin = _without_trainer_copied(root)
    vars(twin).update(log=lambda *args, **kwargs: None, manual_backward=stop)
    for path in paths:
        twin.get_submodule(path).register_forward_pre_hook(functools.partial(note, path), with_kwargs=True)
    with rng.preserved(), torch.no_grad(), contextlib.suppress(_Stop):
        run_step(twin)
    for path in set(paths) - set(lazy_layers_of(root)):
        raise PipelineError(f"The step reaches the lazy layer `{path}` through a closure. {_REMEDY}")
    for path, (args, kwargs) in first_calls.items():
        torch_internals.infer_parameters(root.get_submodule(path), args, kwargs)
    for name in (name for name, tensor in named_tensors(root) if nn.parameter.is_lazy(tensor)):
        raise PipelineError(f"The lazy parameter `{name}` gets no shape from the first forward. {_REMEDY}")


def _without_trainer_copied(root: LightningModule) -> LightningModule:
    # torch cannot copy an uninitialised buffer.
    buffers = (buffer for buffer in root.buffers() if nn.parameter.is_lazy(buffer))
    memo = {id(buffer): type(buffer)(device=buffer.device, dtype=buffer.dtype) for buffer in buffers}  # type: ignore[call-arg]
    twin = copy.deepcopy(root, memo)
    twin.trainer = root.trainer
    return twin
