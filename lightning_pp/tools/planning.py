"""Plan a pipeline in one process, with no cluster and no weights."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_pp import torch_private
from lightning_pp.errors import PipelineError
from lightning_pp.partition.attention import unfused
from lightning_pp.partition.chunks import SingleStep
from lightning_pp.partition.costs import MACHINES
from lightning_pp.partition.ghosts import Absent
from lightning_pp.partition.intercept import Interceptor, OpWatcher
from lightning_pp.partition.streams import Streams
from lightning_pp.partition.survey import Surveyor
from lightning_pp.partition.table import Summary, summarise
from lightning_pp.plugin import spelling
from lightning_pp.plugin.options import Options
from lightning_pp.shadowing import shadowed
from lightning_pp.torch_private import BUFFERS, PARAMETERS


def plan(
    module: LightningModule,
    batch: Any,
    *,
    stages: int,
    micro_batches: int | None = None,
    micro_batch_size: int | None = None,
    schedule: str = "auto",
    chunks: int | None = None,
    cuts: list[str] | None = None,
    recompute: bool | list[int] = False,
    memory_limit: int | float | str | None = None,
    split_batch: Callable[[Any, int], Any] | None = None,
    accelerator: str = "cpu",
) -> Summary:
    """What `PPAlignStrategy` would choose with these options, for one replica's `batch`. Print the result.

    The module may be on the meta device, and is left as it was. `accelerator`, `"cpu"` or `"cuda"`, says whose speeds
    to plan with, and need not be present.
    """
    options = Options.as_typed(
        stages=stages,
        micro_batches=micro_batches,
        micro_batch_size=micro_batch_size,
        schedule=schedule,
        chunks=chunks,
        cuts=cuts,
        recompute=recompute,
        memory_limit=memory_limit,
        split_batch=split_batch,
    )
    if not (split := options.splitter(stages).split(batch)):
        raise PipelineError("The batch has no samples to plan from.")
    machine = spelling.one_of("accelerator", "cuda" if accelerator == "gpu" else accelerator, list(MACHINES))
    request = dataclasses.replace(options.request(stages, machine), micro_batches=len(split))
    if not any(True for _ in module.parameters()):
        with torch.device("meta"):
            module.configure_model()
    silenced = [(part, "log", lambda *_, **__: None) for part in module.modules() if isinstance(part, LightningModule)]
    index = [0] * (len(inspect.signature(module.training_step).parameters) > 1)
    work = SingleStep(lambda data: module.training_step(data, *index), split[0].data)
    with shadowed(silenced), unfused(), _without_values(module), torch.enable_grad():
        surveyor = Surveyor(work, Interceptor(module), Streams(torch.device("cpu")), request)
        return summarise(surveyor.sketch(), module)


@contextlib.contextmanager
def _without_values(root: nn.Module) -> Iterator[None]:
    """Weights that have no values get stand-ins that claim to be on the CPU, so what depends on the batch is real."""
    mode = torch_private.FakeTensorMode(allow_non_fake_inputs=True)
    stand_ins: dict[int, Tensor] = {}
    places = [
        (vars(m)[kind], key, t)
        for m in root.modules()
        for kind in (PARAMETERS, BUFFERS)
        for key, t in vars(m)[kind].items()
    ]
    places = [(holder, key, t) for holder, key, t in places if t is not None and (t.is_meta or isinstance(t, Absent))]

    def stand_in(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return torch.zeros(tensor.shape, dtype=tensor.dtype)
        with mode:
            return nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype), tensor.requires_grad)

    def run(op: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        if op is torch_private.READ_NUMBER and isinstance(args[0], torch_private.FakeTensor):
            return torch.zeros((), dtype=args[0].dtype).item()
        return op(*args, **kwargs)

    try:
        for holder, key, tensor in places:
            holder[key] = stand_ins.setdefault(id(tensor), stand_in(tensor))
        with OpWatcher(run):
            yield
    except torch_private.NEEDS_VALUES as error:
        raise PipelineError(
            f"The step's shapes depend on the values of its weights ({error}), as with experts that are chosen by a "
            "router. Give `plan` a module that has weights."
        ) from error
    finally:
        for holder, key, tensor in places:
            holder[key] = tensor
