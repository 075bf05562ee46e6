"""Plan a pipeline in one process, with no cluster and no weights."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn

from lightning_pp._compat import torch_internals
from lightning_pp._compat.attention import unfused
from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import BUFFERS, PARAMETERS
from lightning_pp.errors import PipelineError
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
from lightning_pp.schedule.machines import MACHINES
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
    options = Options.among(locals())
    machine = parsing.one_of("accelerator", "cuda" if accelerator == "gpu" else accelerator, list(MACHINES))
    if is_empty(batch):
        raise PipelineError("The batch has no samples to plan from.")
    if not any(True for _ in module.parameters()):
        with torch.device("meta"):
            module.configure_model()
    silenced = [(part, "log", lambda *_, **__: None) for part in module.modules() if isinstance(part, LightningModule)]
    step: Any = _PlannedStep(module, options, stages)
    work = BatchWork(step, batch, Standing(), is_whole=step.why_lockstep is not None)
    with patched(silenced), unfused(), _without_values(module), torch.enable_grad():
        work.split()
        decider = _Forecaster(
            work, Interceptor(module), RngState(torch.device("cpu")), options.request(stages, MACHINES[machine])
        )
        decision = decider.decide(None, None, None)
        assert decision.plan is not None
        return summarise(decision.plan, module, *verdict_line(decision.verdict or decision.whole))


class _Forecaster(Decider):
    """This decides as the strategy does, but without the dry run, which needs the weights' values."""

    def _cut(self, micro_batches: Any, index: int, joining: Joining, plan: Plan | None, *_: Any) -> tuple[Plan, Route]:
        plan = plan or self._step_planner(micro_batches, index, joining).explore(None, None).plan
        return plan, Route((), (), LayerMap(opened=joining.opened))

    def _in_lockstep(self, plan: Plan | None, verdict: Verdict | None, can_probe: bool = True) -> Decision:
        if verdict is None and self._work.refusal is None:  # for one micro-batch; no run will raise the step's errors
            return Decision(*self._cut(self._work.micro_batches, 0, Joining(), plan), None)
        return super()._in_lockstep(plan, verdict, can_probe)


class _PlannedStep:
    """This adapter runs a module's `training_step` without a Trainer."""

    name, training, pools, batch_seed, effect = "training_step", True, False, 0, None

    def __init__(self, module: LightningModule, options: Options, stages: int) -> None:
        self.module, self.policy, self.splitter = module, options.training_policy, options.splitter(stages)
        self.split = functools.partial(self.splitter.split, smallest=options.fewest_samples(module))
        self.why_lockstep = None if module.automatic_optimization else "it optimizes manually"
        if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
            self.why_lockstep = self.why_lockstep or "it takes `dataloader_iter`"
        self._index = [0] * (len(inspect.signature(module.training_step).parameters) > 1)

    def seed(self, index: int) -> int:
        return index

    def step(self, data: Any) -> Any:
        return self.module.training_step(data, *self._index)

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
def _without_values(root: nn.Module) -> Iterator[None]:
    """Swap weights without values for fake CPU tensors, so that code which depends only on the batch runs for real."""
    mode = torch_internals.FakeTensorMode(allow_non_fake_inputs=True)
    stand_ins: dict[int, Tensor] = {}
    holders = [vars(module)[kind] for module in root.modules() for kind in (PARAMETERS, BUFFERS)]
    entries = ((holder, key, tensor) for holder in holders for key, tensor in holder.items() if tensor is not None)
    places = [(holder, key, t) for holder, key, t in entries if t.is_meta or isinstance(t, Placeholder)]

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
