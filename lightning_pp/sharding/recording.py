"""Note what `configure_model` asks of `parallelize_module` and `fully_shard`, and leave the model whole.

Both would shard every layer on every stage at once, before it is known which stage holds it. So they only leave a
`Sharding` for each module, and the rest of `configure_model`, initialisation and checkpoints see an ordinary model.
Later each rank keeps its shard of a parameter as a plain tensor, which `calls.py` presents as a DTensor in `forward`.
What `fully_shard` asks for, the sharded optimizer of `parameters/updates.py` does.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.utils.hooks import RemovableHandle

from lightning_pp._compat import sharding_internals
from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import BUFFERS, PARAMETERS, unobserved
from lightning_pp.errors import PipelineError
from lightning_pp.sharding.boxes import Split
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.trees import named_tensors

MESH_DIMENSIONS = "data_parallel", "tensor_parallel"
Hook = tuple[Callable[..., Any], bool]  # and whether it takes keywords


@dataclass
class Sharding:
    """This holds what has been asked for one module. Tensors are named as its own attributes."""

    mesh: DeviceMesh | None = None  # if a parallel style has been applied
    placements: dict[str, tuple[Placement, tuple[int, ...]]] = field(default_factory=dict)  # with the whole's shape
    before: list[Hook] = field(default_factory=list)  # the styles' hooks
    after: list[Hook] = field(default_factory=list)
    policy: MixedPrecisionPolicy | None = None  # if `fully_shard` has been applied
    dtypes: dict[str, torch.dtype | None] = field(default_factory=dict)  # in which its parameters compute


SHARDINGS: weakref.WeakKeyDictionary[nn.Module, Sharding] = weakref.WeakKeyDictionary()


def shardings_in(root: nn.Module) -> list[tuple[nn.Module, Sharding]]:
    return [(module, SHARDINGS[module]) for module in root.modules() if SHARDINGS and module in SHARDINGS]


def is_tensor_parallel(root: nn.Module) -> bool:
    return any(sharding.mesh is not None for _, sharding in shardings_in(root))


def is_fully_sharded(root: nn.Module) -> bool:
    return any(sharding.policy is not None for _, sharding in shardings_in(root))


def splits_of(root: nn.Module) -> dict[str, Split]:
    """Return how each tensor is divided, by name. One that several modules share follows the first to divide it."""
    found: dict[int, Split] = {}
    for module, sharding in shardings_in(root):
        own = {**vars(module)[BUFFERS], **vars(module)[PARAMETERS]}
        for name, (placement, shape) in sharding.placements.items():
            if isinstance(placement, Shard) and sharding.mesh is not None and sharding.mesh.size() > 1:
                found.setdefault(id(own[name]), Split(shape, placement.dim, sharding.mesh.size()))
    return {name: found[id(tensor)] for name, tensor in named_tensors(root) if id(tensor) in found}


class Recorder:
    def __init__(self, mesh: DeviceMesh, on_change: Callable[[nn.Module], None]) -> None:
        self._mesh, self._on_change = mesh[MESH_DIMENSIONS[1]], on_change
        self._touched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._is_applying = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Enter this around `configure_model`."""
        with (
            sharding_internals.fully_shard_redirected(self._fully_shard),
            sharding_internals.styles_redirected(self._parallelize),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("error", "Parallelize plan key")
            try:
                yield
            except UserWarning as warning:
                if not str(warning).startswith("Parallelize plan key"):
                    raise
                cause = str(warning).partition(" in module ")[0]
                raise PipelineError(f"{cause}. Correct the path in the plan, or remove the entry.") from None

    def _sharding_of(self, module: nn.Module) -> Sharding:
        if module not in self._touched:  # an earlier run's `configure_model` may have asked for the same
            self._touched.add(module)
            SHARDINGS[module] = Sharding()
        return SHARDINGS[module]

    def _fully_shard(self, module: nn.Module, **options: Any) -> None:
        if isinstance(options.get("offload_policy"), CPUOffloadPolicy):
            warnings.warn(
                "`fully_shard` offloads nothing under this strategy: `offload_policy` is ignored.", stacklevel=1
            )
        policy = self._sharding_of(module).policy = options.get("mp_policy") or MixedPrecisionPolicy()
        ignored = set(map(id, options.get("ignored_params") or ()))
        for part in module.modules():
            for name, parameter in part.named_parameters(recurse=False):  # an inner call comes first, and decides
                self._sharding_of(part).dtypes.setdefault(
                    name, None if id(parameter) in ignored else policy.param_dtype
                )
        self._on_change(module)

    def _parallelize(self, apply: Callable[..., nn.Module], module: nn.Module, mesh: DeviceMesh) -> nn.Module:
        """Apply a style to tensors on the meta device, and note where it has placed them and which hooks it added."""
        if self._is_applying:
            return apply(module, mesh)
        if mesh.mesh.tolist() != self._mesh.mesh.tolist():
            raise PipelineError(
                f"{call_site()} calls `parallelize_module` on the ranks {mesh.mesh.tolist()}. Pass "
                "`self.device_mesh['tensor_parallel']`, and set the strategy's `tensor_parallel_size`."
            )
        parts, first_hook = list(module.modules()), RemovableHandle.next_id
        tables = [(part, kind, vars(part)[kind]) for part in parts for kind in (PARAMETERS, BUFFERS)]
        on_meta = [(part, kind, {name: _on_meta(t) for name, t in table.items()}) for part, kind, table in tables]
        with patched([*on_meta, (self, "_is_applying", True)]), unobserved():
            result = apply(module, mesh)
        are_renamed = any(old.keys() != new.keys() for (_, _, old), (_, _, new) in zip(tables, on_meta, strict=True))
        if result is not module or list(module.modules()) != parts or are_renamed:
            raise PipelineError(f"{call_site()} applies a parallel style that replaces modules or adds parameters.")
        for part, _, table in on_meta:
            for name, tensor in table.items():
                if isinstance(tensor, DTensor):
                    self._note_placement(part, name, tensor, mesh)
        for part in parts:
            before, after = sharding_internals.take_hooks_since(first_hook, part)
            if part is module or before or after:
                sharding = self._sharding_of(part)
                sharding.mesh, sharding.before, sharding.after = mesh, sharding.before + before, sharding.after + after
        self._on_change(module)
        return module

    def _note_placement(self, module: nn.Module, name: str, tensor: DTensor, mesh: DeviceMesh) -> None:
        (placement,), shape, sharding = tensor.placements, tuple(tensor.shape), self._sharding_of(module)
        what = f"{call_site()} places the {name} of a {type(module).__name__}, of shape {shape},"
        if type(placement) not in (Shard, Replicate):
            raise PipelineError(f"{what} as {placement}. Use a style that places it by `Shard` or `Replicate`.")
        if isinstance(placement, Shard) and 0 in Split(shape, placement.dim, mesh.size()).box(mesh.size() - 1).shape:
            raise PipelineError(f"{what} on {mesh.size()} shards, some of which get nothing. Leave it out of the plan.")
        sharding.mesh, sharding.placements[name] = mesh, (placement, shape)


def _on_meta(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
