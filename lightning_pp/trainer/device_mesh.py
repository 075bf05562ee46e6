"""Give a module that was written for Lightning's `ModelParallelStrategy` the `device_mesh` that it expects."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch.distributed.device_mesh import DeviceMesh

from lightning_pp._compat.patching import patched
from lightning_pp._compat.sharding_internals import MESH_OF_MODULE, meshes_seen_from
from lightning_pp.sharding import calls
from lightning_pp.sharding.recording import Recorder, is_tensor_parallel
from lightning_pp.utilities.layers import holds_compiled


@contextlib.contextmanager
def mesh_offered(module: LightningModule, mesh: DeviceMesh, rank: int) -> Iterator[None]:
    """Set `module.device_mesh`, and record the sharding that `configure_model` asks for, whoever calls it."""
    kind = type(module)
    configure = kind.configure_model

    @functools.wraps(configure)
    def recorded(self: LightningModule) -> None:
        with Recorder(mesh, calls.adapt).recording():
            configure(self)

    try:
        with (
            patched([(module, MESH_OF_MODULE, mesh), (kind, "configure_model", recorded)]),
            meshes_seen_from(rank),
        ):
            yield
    finally:
        calls.restore(module)


@contextlib.contextmanager
def sharding_in_force(module: LightningModule) -> Iterator[None]:
    with calls.active(module), contextlib.ExitStack() as stack:
        if is_tensor_parallel(module) and holds_compiled(module):
            rank_zero_warn("Under tensor parallelism, compiled layers run uncompiled.")
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
