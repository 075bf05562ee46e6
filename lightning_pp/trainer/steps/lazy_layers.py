"""Give lazy layers, such as `nn.LazyLinear`, their shapes before the first batch is planned."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from lightning_pp._compat import torch_internals
from lightning_pp.errors import PipelineError
from lightning_pp.utilities.rng_state import RngState
from lightning_pp.utilities.trees import fresh_copy, named_tensors


class _AllReached(BaseException):
    pass


def lazy_layers_of(root: nn.Module) -> list[str]:
    mixins = ((path, module) for path, module in root.named_modules() if isinstance(module, LazyModuleMixin))
    return [path for path, module in mixins if module.has_uninitialized_params()]  # type: ignore[misc]


def initialise(root: LightningModule, run_step: Callable[[LightningModule], Any], rng: RngState) -> None:
    """Initialise each lazy layer from its first inputs. The step runs on a copy of the module, until all have one."""
    paths, first_calls = lazy_layers_of(root), dict[str, Any]()

    def note(path: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        first_calls.setdefault(path, fresh_copy((args, kwargs)))
        if len(first_calls) == len(paths):
            raise _AllReached

    twin = _without_trainer_copied(root)
    vars(twin)["log"] = lambda *args, **kwargs: None
    for path in paths:
        twin.get_submodule(path).register_forward_pre_hook(functools.partial(note, path), with_kwargs=True)
    with rng.preserved(), torch.no_grad(), contextlib.suppress(_AllReached):
        run_step(twin)
    for path, (args, kwargs) in first_calls.items():
        torch_internals.infer_parameters(root.get_submodule(path), args, kwargs)
    for name in (name for name, tensor in named_tensors(root) if nn.parameter.is_lazy(tensor)):
        raise PipelineError(
            f"The lazy parameter `{name}` gets no shape from the first batch, so no stage can be chosen for it. Call "
            "its layer once before you give the module to the Trainer."
        )


def _without_trainer_copied(root: LightningModule) -> LightningModule:
    # torch cannot copy an uninitialised buffer.
    buffers = (buffer for buffer in root.buffers() if nn.parameter.is_lazy(buffer))
    memo = {id(buffer): type(buffer)(device=buffer.device, dtype=buffer.dtype) for buffer in buffers}  # type: ignore[call-arg]
    twin = copy.deepcopy(root, memo)
    twin.trainer = root.trainer
    return twin
