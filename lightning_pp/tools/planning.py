"""Plan a pipeline in one process, with no cluster and no weights."""

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from lightning_pp._compat import torch_internals
from lightning_pp._compat.attention import unfused
from lightning_pp._compat.patching import patched
from lightning_pp._compat.sharding_internals import mesh_without_ranks
from lightning_pp._compat.torch_internals import BUFFERS, MODULE_INTERNALS, PARAMETERS, SUBMODULES
from lightning_pp.distributed.world import count_replicas
from lightning_pp.errors import PipelineError, require_whole_number
from lightning_pp.microbatch.splitting import MicroBatch, is_empty
from lightning_pp.microbatch.verdict import Verdict, verdict_line
from lightning_pp.options import parsing
from lightning_pp.options.validation import Options
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.planning.step_planner import Joining
from lightning_pp.planning.table import Summary, summarise
from lightning_pp.replay.intercept import Interceptor, OpWatcher
from lightning_pp.replay.plan import LayerMap, Plan, Route
from lightning_pp.runtime.decision import Decider, Decision
from lightning_pp.runtime.standing import Standing
from lightning_pp.runtime.work import BatchWork
from lightning_pp.schedule.machines import MACHINES, Machine
from lightning_pp.sharding import calls
from lightning_pp.sharding.forms import gathered
from lightning_pp.sharding.recording import MESH_DIMENSIONS, SHARDINGS, splits_of
from lightning_pp.tools import forecasts
from lightning_pp.trainer import refusals
from lightning_pp.trainer.device_mesh import mesh_offered
from lightning_pp.trainer.reporting import losses
from lightning_pp.utilities.rng_state import RngState
from lightning_pp.utilities.trees import map_arrays, named_tensors


def plan(
    module: LightningModule,
    batch: Any,
    *,
    stages: int | None = None,
    devices: int | None = None,
    precision: str | int = "32-true",
    micro_batches: int | None = None,
    micro_batch_size: int | None = None,
    schedule: str = "auto",
    chunks: int | None = None,
    cuts: list[str] | None = None,
    recompute: bool | list[int] = False,
    memory_limit: int | float | str | None = None,
    shard_optimizer: bool = False,
    master_weights: bool = False,
    tensor_parallel_size: int = 1,
    split_batch: Callable[[Any, int], Any] | None = None,
    accelerator: str = "cpu",
    whole_batch: bool = True,
) -> Summary:
    """Return a printable summary of what `PPAlignStrategy` would choose with these options, for one replica's `batch`.

    The module may be on the meta device, and is left as it was. `accelerator`, `"cpu"` or `"cuda"`, says whose speeds
    to plan with, and need not be present. Without weights, the rung is judged from shapes alone. Given `devices` and no
    `stages`, it tries each number of stages, and returns the fastest layout that fits, with the ranking of all.
    """
    options = Options.among(locals())
    machine = MACHINES[parsing.one_of("accelerator", "cuda" if accelerator == "gpu" else accelerator, list(MACHINES))]
    planned = functools.partial(_plan_layout, module, batch, machine, forecasts.precision_named(precision))
    require_whole_number("devices", devices, or_none=True)
    if is_empty(batch):
        raise PipelineError("The batch has no samples to plan from.")
    if stages is not None:
        replicas = count_replicas(devices or stages * tensor_parallel_size, stages, tensor_parallel_size)
        return planned(options, replicas, math.inf)
    if devices is None:
        raise ValueError("Give `plan` the number of `stages`, or the number of `devices` for it to choose a layout.")
    return forecasts.best_layout(planned, options, count_replicas(devices, 1, tensor_parallel_size))


def _plan_layout(
    module: LightningModule,
    batch: Any,
    machine: Machine,
    precision: forecasts.Precision,
    options: Options,
    replicas: int,
    memory: float,
) -> Summary:
    assert options.stages is not None
    with contextlib.ExitStack() as stack:
        module = _configured(module, replicas, options.tensor_parallel_size, stack)
        refusals.check_tensor_parallel_size(module, options.tensor_parallel_size)
        loggers = [part for part in module.modules() if isinstance(part, LightningModule)]
        silenced = patched([(part, "log", lambda *_, **__: None) for part in loggers])
        for context in (silenced, unfused(), _without_values(module, precision), calls.active(module)):
            stack.enter_context(context)
        stack.enter_context(calls.alone())
        stack.enter_context(torch.enable_grad())
        step: Any = _PlannedStep(module, options, options.stages, precision)
        work = BatchWork(step, map_arrays(precision.cast, batch), Standing(), is_whole=step.why_lockstep is not None)
        work.split()
        request = options.request(module, options.stages, machine, memory, replicas)
        decision = _Forecaster(work, step.interceptor, RngState(torch.device("cpu")), request).decide(None, None, None)
        assert decision.plan is not None
        summary = summarise(decision.plan, module, *verdict_line(decision.verdict or decision.whole))
        return forecasts.with_speed(summary, decision.plan, module, request, work.micro_batches)


def _configured(module: LightningModule, replicas: int, shards: int, stack: contextlib.ExitStack) -> LightningModule:
    """Return the module or, if `configure_model` has yet to build or parallelise it, a copy on which it has run."""
    if not is_overridden("configure_model", module) or (shards == 1 and any(True for _ in module.parameters())):
        return module
    module = _sharing_tensors(module, {})
    stack.enter_context(mesh_offered(module, mesh_without_ranks((replicas, shards), MESH_DIMENSIONS), 0))
    with torch.device("meta"):
        module.configure_model()
    return module


def _sharing_tensors(module: Any, copies: dict[int, Any]) -> Any:
    """Copy the tree of modules, but not what they hold."""
    if module is not None and id(module) not in copies:
        twin = copies[id(module)] = object.__new__(type(module))
        vars(twin).update({k: copy.copy(v) if k in MODULE_INTERNALS else v for k, v in vars(module).items()})
        vars(twin)[SUBMODULES] = {name: _sharing_tensors(part, copies) for name, part in vars(twin)[SUBMODULES].items()}
        SHARDINGS.update({twin: SHARDINGS[module]} if module in SHARDINGS else {})
    return copies.get(id(module))


class _Forecaster(Decider):
    """This decides as the strategy does, but without the dry run, which needs the weights' values."""

    def _cut(self, micro_batches: Any, index: int, joining: Joining, plan: Plan | None, *_: Any) -> tuple[Plan, Route]:
        plan = plan or self._step_planner(micro_batches, index, joining).explore(None, None).plan
        return plan, Route((), (), LayerMap(opened=joining.opened, terms=joining.terms))

    def _in_lockstep(self, plan: Plan | None, verdict: Verdict | None, can_probe: bool = True) -> Decision:
        if verdict is None and self._work.refusal is None:  # for one micro-batch; no run will raise the step's errors
            return Decision(*self._cut(self._work.micro_batches, 0, Joining(), plan), None)
        return super()._in_lockstep(plan, verdict, can_probe)


class _PlannedStep:
    """This adapter runs a module's `training_step` without a Trainer."""

    name, training, pools, batch_seed, effect, overlaps = "training_step", True, False, 0, None, 0
    needs_second_trial = False

    def __init__(self, module: LightningModule, options: Options, stages: int, precision: forecasts.Precision) -> None:
        self._precision, self.interceptor = precision, Interceptor(module)
        self.module, self.policy, self.splitter = module, options.training_policy, options.splitter(stages)
        self.split = functools.partial(self.splitter.split, smallest=options.fewest_samples(module))
        self.why_lockstep = None if module.automatic_optimization else "it optimizes manually"
        if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
            self.why_lockstep = self.why_lockstep or "it takes `dataloader_iter`"
        self._index = [0] * (len(inspect.signature(module.training_step).parameters) > 1)

    def seed(self, index: int) -> int:
        return index

    def step(self, data: Any) -> Any:
        with self._precision.computing():
            return gathered(self.interceptor.handler.step(self.module.training_step, data, tuple(self._index)))

    def dry_run(self, micro_batch: MicroBatch, output: Any) -> None:
        return None

    def calibration(self) -> None:
        return None

    def loss(self, output: Any) -> Tensor | None:
        """Return the loss called "loss" or else the sum of all, since nothing says which one will be trained on."""
        named = losses.losses_in(output, ["loss"])
        terms = [named["loss"]] if "loss" in named else list(named.values())
        terms = [term for term in terms if isinstance(term, Tensor) and term.requires_grad]
        return sum(terms[1:], terms[0]) if terms else None

    def stated_weight(self, output: Any) -> float | None:
        return losses.stated_weight(output)

    def logged(self, notes: list[Any]) -> dict[str, Any]:
        return {}


@contextlib.contextmanager
def _without_values(root: nn.Module, precision: forecasts.Precision) -> Iterator[None]:
    """Swap weights without values for fake CPU tensors, so that code which depends only on the batch runs for real.

    Tensors also get the precision's type, and are cut to their first tensor-parallel shard.
    """
    mode = torch_internals.FakeTensorMode(allow_non_fake_inputs=True)
    stand_ins: dict[int, Tensor] = {}
    holders = [vars(module)[kind] for module in root.modules() for kind in (PARAMETERS, BUFFERS)]
    entries = ((holder, key, tensor) for holder in holders for key, tensor in holder.items() if tensor is not None)
    places, named = list(entries), dict(named_tensors(root))
    boxes = {id(named[name]): split.box(0) for name, split in splits_of(root).items()}

    def stand_in(tensor: Tensor) -> Tensor:
        box, dtype = boxes.get(id(tensor)), precision.type_of(tensor)
        shape, is_parameter = box.shape if box else tensor.shape, isinstance(tensor, nn.Parameter)
        if not (tensor.is_meta or isinstance(tensor, Placeholder)):
            if box is None and dtype is tensor.dtype:
                return tensor
            values = (box.cut(tensor.detach()) if box else tensor.detach()).to(dtype)
            return nn.Parameter(values, tensor.requires_grad) if is_parameter else values
        if not is_parameter:
            return torch.zeros(shape, dtype=dtype)
        with mode:
            return nn.Parameter(torch.empty(shape, dtype=dtype), tensor.requires_grad)

    def run(op: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        if op is torch_internals.READ_NUMBER and isinstance(args[0], torch_internals.FakeTensor):
            return torch.zeros((), dtype=args[0].dtype).item()
        return op(*args, **kwargs)

    try:
        for holder, key, tensor in places:
            if id(tensor) not in stand_ins:
                stand_ins[id(tensor)] = stand_in(tensor)
            holder[key] = stand_ins[id(tensor)]
        with OpWatcher(run):
            yield
    except torch_internals.NEEDS_VALUES as error:
        raise PipelineError(
            f"The step's shapes depend on the values of its weights ({error}), as with experts that are chosen by a "
            "router. Give `plan` a module that has weights."
        ) from error
    finally:
        for holder, key, tensor in places:
            holder[key] = tensor
