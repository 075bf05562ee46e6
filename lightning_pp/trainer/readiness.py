"""Prepare a module so that a checkpoint can be loaded into it and a pipeline can be set up."""

import torch
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, Precision
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from lightning_pp.distributed.ranks import Ranks
from lightning_pp.options.validation import Options
from lightning_pp.placeholders import meta, paging
from lightning_pp.placeholders.lazy import LazyWeight, cast_to, derive, source_of
from lightning_pp.placeholders.tensors import is_remote
from lightning_pp.placeholders.weights import fill
from lightning_pp.planning.by_weights import least_memory
from lightning_pp.schedule.machines import MACHINES
from lightning_pp.sharding.recording import splits_of
from lightning_pp.utilities.trees import named_tensors


def announce_random_weights(module: nn.Module) -> None:
    """Report parameters on the meta device. Loading weights into them does nothing, and we cannot detect it."""
    if count := sum(parameter.numel() for parameter in module.parameters() if parameter.is_meta):
        rank_zero_info(
            f"{count:,} parameters are on the meta device, so they start from their modules' initialisers. To start "
            "from saved weights, pass `assign=True` to `load_state_dict`, or give the Trainer a `ckpt_path`."
        )


def prepare(module: nn.Module, precision: Precision, ranks: Ranks, options: Options, memory: float) -> bool:
    """Return whether the model is to be treated as too large for one rank. Collective over the world."""
    with ranks.all_or_none("while initialising the model"):
        if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            meta.leave_meta_device(precision.convert_module(module))
    _cast_lazily(module, precision)
    parameters = [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]
    # Planning on one rank needs memory for the whole model, its gradients and some headroom.
    is_large = any(map(source_of, parameters)) or 4 * sum(parameter.nbytes for parameter in parameters) > memory
    if ranks.device.type != "cpu":  # there the start must take no more memory than training will
        big = sum(parameter.nbytes for parameter in parameters if paging.is_big_parameter(parameter))
        request = options.request(module, ranks.stages, MACHINES["cuda"], memory, ranks.replicas)
        is_large |= big > least_memory(module, request, is_training=True) / ranks.shards
    return any(ranks.exchange(is_large)) and ranks.size > ranks.replicas


def _cast_lazily(module: nn.Module, precision: Precision) -> None:
    """Give lazy weights the type of a "true" precision now. The plugin's own cast would bring them into memory."""
    if isinstance(precision, (HalfPrecision, DoublePrecision)):
        dtype = precision.convert_module(nn.ParameterList([torch.zeros(())]))[0].dtype  # type: ignore[index]
        for parameter in module.parameters():
            if source_of(parameter) and parameter.is_floating_point() and parameter.dtype != dtype:
                derive(parameter, cast_to(dtype))


def forget_other_ranks(module: nn.Module) -> None:
    """Before loading into a model that was left spread over the ranks, make the checkpoint supply what is missing."""
    splits = splits_of(module)
    for name, tensor in (entry for entry in named_tensors(module) if not nn.parameter.is_lazy(entry[1])):
        shape = splits[name].shape if name in splits else tensor.shape
        if is_remote(tensor) or tensor.shape != shape:
            meta.await_checkpoint(tensor, name, shape)


def give_values(module: nn.Module, ranks: Ranks, is_large: bool) -> None:
    """Materialize all but a large model's big parameters: on rank 0, with zeros elsewhere. Every rank must call it."""
    with ranks.all_or_none("while initialising the model"):
        if ranks.rank == 0:
            meta.require_values(module)
        for tensor in (*module.parameters(), *module.buffers()):
            if isinstance(tensor, LazyWeight) and not (is_large and paging.is_big_parameter(tensor)):
                tensor.materialize() if ranks.rank == 0 else fill(tensor, torch.zeros_like(tensor))
