"""Plan a pipeline in one process, with no cluster and no weights."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from lightning_pp._compat import lightning_internals, torch_internals
from lightning_pp._compat.attention import unfused
from lightning_pp._compat.patching import shadowed
from lightning_pp._compat.torch_internals import BUFFERS, PARAMETERS
from lightning_pp.errors import CutError, PipelineError
from lightning_pp.microbatch.ladder import Ladder, OneMicroBatch
from lightning_pp.microbatch.splitting import MicroBatch, SplitError, is_empty
from lightning_pp.microbatch.verdict import Policy, Rung, Verdict, uncuttable, unsplit, verdict_line
from lightning_pp.options import parsing
from lightning_pp.options.validation import Options
from lightning_pp.placeholders.tensors import Placeholder
from lightning_pp.planning.costs import MACHINES
from lightning_pp.planning.step_planner import Joining, StepPlanner
from lightning_pp.planning.table import Summary, summarise
from lightning_pp.replay.intercept import Interceptor, OpWatcher
from lightning_pp.replay.plan import Plan, Request
from lightning_pp.trainer.reporting import losses
from lightning_pp.utilities.rng_state import RngState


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
    whole_batch: bool = True,
) -> Summary:
    """Return a printable summary of what `PPAlignStrategy` would choose with these options, for one replica's `batch`.

    The module may be on the meta device, and is left as it was. `accelerator`, `"cpu"` or `"cuda"`, says whose speeds
    to plan with, and need not be present. Without weights, the rung is judged from shapes alone.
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
        whole_batch=whole_batch,
    )
    machine = parsing.one_of("accelerator", "cuda" if accelerator == "gpu" else accelerator, list(MACHINES))
    if is_empty(batch):
        raise PipelineError("The batch has no samples to plan from.")
    if not any(True for _ in module.parameters()):
        with torch.device("meta"):
            module.configure_model()
    silenced = [(part, "log", lambda *_, **__: None) for part in module.modules() if isinstance(part, LightningModule)]
    step = _PlannedStep(module, options, stages)
    with shadowed(silenced), unfused(), _without_values(module), torch.enable_grad():
        found, verdict = _plan_for(step, batch, options.request(stages, machine))
        return summarise(found, module, *verdict_line(verdict))


class _PlannedStep:
    """This adapter runs a module's `training_step` without a Trainer."""

    name, training, pools, batch_seed = "training_step", True, False, 0

    def __init__(self, module: LightningModule, options: Options, stages: int) -> None:
        self.module, self.policy, self.splitter = module, options.training_policy, options.splitter(stages)
        self.fewest_samples = options.fewest_samples(lightning_internals.has_batch_norm_in_training(module))
        self._index = [0] * (len(inspect.signature(module.training_step).parameters) > 1)

    def seed(self, index: int) -> int:
        return index

    def step(self, data: Any) -> Any:
        return self.module.training_step(data, *self._index)

    def dry_run(self, micro_batch: MicroBatch, output: Any) -> None:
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


def _plan_for(step: _PlannedStep, batch: Any, request: Request) -> tuple[Plan, Verdict | None]:
    interceptor, rng = Interceptor(step.module), RngState(torch.device("cpu"))

    def in_lockstep(verdict: Verdict | None, can_probe: bool = True) -> tuple[Plan, Verdict | None]:
        whole = OneMicroBatch(step, step.splitter.split_in_one(batch)[0], 0)
        alone = dataclasses.replace(request, micro_batches=1, recompute=False)
        return StepPlanner(whole, interceptor, rng, alone).for_lockstep(can_probe, is_training=True), verdict

    if not step.module.automatic_optimization:
        return in_lockstep(Verdict(Rung.WHOLE, "it optimizes manually"), can_probe=False)
    if is_param_in_hook_signature(step.module.training_step, "dataloader_iter", explicit=True):
        return in_lockstep(Verdict(Rung.WHOLE, "it takes `dataloader_iter`"), can_probe=False)
    try:
        found, verdict = _pipelined(step, batch, request, interceptor, rng)
    except CutError as error:
        return in_lockstep(uncuttable(str(error), not step.policy.has_whole_batches))
    return in_lockstep(verdict) if found is None else (found, verdict)


def _pipelined(
    step: _PlannedStep, batch: Any, request: Request, interceptor: Interceptor, rng: RngState
) -> tuple[Plan | None, Verdict | None]:
    """Plan the step for micro-batches. The plan is None if the batch must stay whole."""
    verdict = None
    try:
        micro_batches = step.splitter.split(batch, step.fewest_samples)
    except SplitError as error:
        if step.policy is Policy.APART:
            raise
        return None, unsplit(error)
    request = dataclasses.replace(request, micro_batches=len(micro_batches))
    if len(micro_batches) > 1 and step.policy is not Policy.APART:
        ladder = Ladder(step, batch, micro_batches, interceptor, rng, request)
        verdict, exploration, _ = ladder.climb(None, None, Joining(), None, 0)
        if verdict.rung is Rung.WHOLE:
            ladder.require_room_for_whole(verdict)
            return None, verdict
        if verdict.rung is Rung.TAIL:
            request = dataclasses.replace(request, schedule="gpipe")
        elif exploration is not None:
            return exploration.plan, verdict
    joining = verdict.joining if verdict else None
    step_planner = StepPlanner(OneMicroBatch(step, micro_batches[0], 0), interceptor, rng, request, joining)
    return step_planner.explore(None, None).plan, verdict


@contextlib.contextmanager
def _without_values(root: nn.Module) -> Iterator[None]:
    """Swap weights without values for fake CPU tensors, so that code which depends only on the batch runs for real."""
    mode = torch_internals.FakeTensorMode(allow_non_fake_inputs=True)
    stand_ins: dict[int, Tensor] = {}
    places = [
        (vars(m)[kind], key, t)
        for m in root.modules()
        for kind in (PARAMETERS, BUFFERS)
        for key, t in vars(m)[kind].items()
    ]
    places = [
        (holder, key, t) for holder, key, t in places if t is not None and (t.is_meta or isinstance(t, Placeholder))
    ]

    def stand_in(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return torch.zeros(tensor.shape, dtype=tensor.dtype)
        with mode:
            return nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype), tensor.requires_grad)

    def run(op: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        if op is torch_internals.READ_NUMBER and isinstance(args[0], torch_internals.FakeTensor):
            return torch.zeros((), dtype=args[0].dtype).item()
        return op(*args, **kwargs)

    try:
        for holder, key, tensor in places:
            holder[key] = stand_ins.setdefault(id(tensor), stand_in(tensor))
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
