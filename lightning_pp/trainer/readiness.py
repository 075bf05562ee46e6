"""Prepare a module so that a checkpoint can be loaded into it and a pipeline can be set up."""

import torch
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from lightning_pp.distributed.ranks import Ranks
from lightning_pp.placeholders import meta, paging
from lightning_pp.placeholders.lazy import LazyWeight, source_of
from lightning_pp.placeholders.weights import fill
from lightning_pp.planning.by_weights import least_memory


def announce_random_weights(module: nn.Module) -> None:
    """Report parameters on the meta device. Loading weights into them does nothing, and we cannot detect it."""
    if count := sum(parameter.numel() for parameter in module.parameters() if parameter.is_meta):
        rank_zero_info(
            f"{count:,} parameters are on the meta device, so they start from their modules' initialisers. To start "
            "from saved weights, pass `assign=True` to `load_state_dict`, or give the Trainer a `ckpt_path`."
        )


def prepare(module: nn.Module, precision: Precision, ranks: Ranks, memory: float) -> bool:
    """Return whether the model is to be treated as too large for one rank. Collective over the world."""
    with ranks.all_or_none("while initialising the model"):
        if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            meta.leave_meta_device(precision.convert_module(module))
    parameters = [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]
    # Planning on one rank needs memory for the whole model, its gradients and some headroom.
    is_large = any(map(source_of, parameters)) or 4 * sum(parameter.nbytes for parameter in parameters) > memory
    if ranks.device.type != "cpu":  # there the start must take no more memory than training will
        big = sum(parameter.nbytes for parameter in parameters if paging.is_big_parameter(parameter))
        is_large |= big > least_memory(module, ranks.stages, is_training=True)
    return any(ranks.exchange(is_large)) and ranks.stages > 1


def give_values(module: nn.Module, ranks: Ranks, is_large: bool) -> None:
    """Materialize all but a large model's big parameters: on rank 0, with zeros elsewhere. Every rank must call it."""
    with ranks.all_or_none("while initialising the model"):
        if ranks.rank == 0:
            meta.require_values(module)
        for tensor in (*module.parameters(), *module.buffers()):
            if isinstance(tensor, LazyWeight) and not (is_large and paging.is_big_parameter(tensor)):
                tensor.materialize() if ranks.rank == 0 else fill(tensor, torch.zeros_like(tensor))
