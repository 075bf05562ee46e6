"""Take a DTensor or a local shard apart into a plain tensor and its form, so that it can cross a cut or be compared."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lightning_pp._compat.torch_internals import tree_map_only
from lightning_pp.errors import PipelineError
from lightning_pp.sharding.calls import current_mesh
from lightning_pp.sharding.local_shards import LocalShard, mark, unmarked
from lightning_pp.utilities.trees import reachable_tensors


class Form(NamedTuple):
    divided: int | None = None  # of a local shard
    placements: tuple[Any, ...] | None = None  # of a DTensor, with its shape and strides
    shape: Any = None
    strides: Any = None


def without_form(tensor: Tensor) -> tuple[Tensor, Form | None]:
    """Return the plain tensor, through which gradients flow, and the form. An ordinary tensor has none."""
    if isinstance(tensor, LocalShard):
        return unmarked(tensor), Form(tensor.divided)
    if not isinstance(tensor, DTensor):
        return tensor, None
    if tensor.placements[0].is_partial():
        tensor = tensor.redistribute(placements=[Replicate()])
    return unmarked(tensor.to_local()), Form(None, tensor.placements, tensor.shape, tensor.stride())


def with_form(tensor: Tensor, form: Form | None) -> Tensor:
    if form is None:
        return tensor
    if form.placements is None:
        return mark(tensor, form.divided)
    return DTensor.from_local(tensor, current_mesh(), form.placements, shape=form.shape, stride=form.strides)


def gathered(tree: Any) -> Any:
    """Replace the DTensors in a step's results by whole tensors."""
    if current_mesh() is None:
        return tree
    if any(isinstance(tensor, LocalShard) for tensor in reachable_tensors(tree)):
        raise PipelineError(
            "The step returns or logs values of which each tensor-parallel shard has only a part. Gather them first, "
            "as `ColwiseParallel(output_layouts=Replicate())` does."
        )
    return tree_map_only(DTensor, DTensor.full_tensor, tree)
