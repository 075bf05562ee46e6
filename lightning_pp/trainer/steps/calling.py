"""Call a LightningModule's step in the surroundings that the call's mode needs."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only

from lightning_pp._compat.batchnorm_internals import in_backward
from lightning_pp._compat.patching import patched
from lightning_pp.errors import UncuttableError
from lightning_pp.microbatch.verdict import Policy
from lightning_pp.options.validation import Options
from lightning_pp.replay.bitwise import casting_each_use
from lightning_pp.runtime.stage import Stage
from lightning_pp.runtime.task import Mode
from lightning_pp.sharding.calls import bare_shards_refused
from lightning_pp.sharding.forms import gathered
from lightning_pp.state.rest import TO_A_HOOK
from lightning_pp.trainer.coordination.counting import Counting
from lightning_pp.trainer.coordination.rank_zero import patched_output
from lightning_pp.trainer.coordination.signals import Signals
from lightning_pp.trainer.outside.caches import Caches, empty_of_tensors
from lightning_pp.trainer.outside.counters import Counters
from lightning_pp.trainer.outside.surroundings import Surroundings
from lightning_pp.trainer.reporting.metrics import StepValues
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.outermost_calls import generate_methods
from lightning_pp.utilities.trees import fresh_copy


@dataclass
class Setting:
    """A setting holds what all the steps of one Trainer run share."""

    trainer: Trainer
    stage: Stage
    options: Options
    counting: Counting
    signals: Signals

    def __post_init__(self) -> None:
        self.step_values = StepValues(self.stage.interceptor.metrics)
        may_refuse = self.stage.ranks.stages > 1 and not self.options.bitwise
        models = (module for module in self.stage.root.modules() if may_refuse and hasattr(module, "generation_config"))
        self.no_generation = [(kind, name, _refuse_generation) for kind, name in generate_methods(models)]
        self.caches = Caches(self.stage.root)
        self._counters: dict[str, Counters] = {}

    def counters_of(self, hook: str) -> Counters:
        """The variables are listed when the step first runs, since the hooks before it may have defined more."""
        if hook not in self._counters:
            self._counters[hook] = Counters(self.stage.root, self.trainer.optimizers)
        return self._counters[hook]


class StepCall:
    """An instance makes all the calls of one step for one batch. Close it when the batch has ended."""

    def __init__(self, setting: Setting, hook: str, rest: tuple[Any, ...]) -> None:
        self.setting, self._hook, self.rest = setting, hook, rest
        self.surroundings: Surroundings | None = None
        self._empty_caches: list[Any] | None = None  # as they were before the batch's trial runs and passes
        self.counters, options = setting.counters_of(hook), setting.options
        policy = options.training_policy if hook == "training_step" else options.evaluation_policy
        self._may_stay_whole = policy is Policy.FREE  # stated micro-batches are not given up for a counter
        self._unregistered = setting.stage.gradients.unregistered() if hook == "training_step" else []
        short = {"training_step": "train_step", "validation_step": "val_step"}.get(hook, hook)
        self._precision = getattr(setting.trainer.precision_plugin, f"{short}_context")

    def __call__(self, data: Any, mode: Mode, muted: bool) -> Any:
        # Loggers do nothing outside rank 0, so a muted step pretends to be on rank 1.
        with (
            self._precision(),
            casting_each_use() if self.setting.options.bitwise else contextlib.nullcontext(),
            patched([(rank_zero_only, "rank", 1)] * muted),
            self._restricted(mode),
            bare_shards_refused() if mode in (Mode.TRIAL, Mode.LOCKSTEP) else contextlib.nullcontext(),
            self.setting.counting.step(in_lockstep=mode is Mode.LOCKSTEP),
        ):
            method = getattr(self.setting.trainer.lightning_module, self._hook)
            output = gathered(self.setting.stage.interceptor.handler.step(method, data, self.rest))
        if self._unregistered and mode is not Mode.LOCKSTEP:  # raised after the step, so that planning saw the layers
            raise UncuttableError(
                f"The optimizer trains a tensor of shape {tuple(self._unregistered[0].shape)} that is no parameter of "
                "the module. Make it an `nn.Parameter` of the module."
            )
        return output

    def on_a_copy(self, batch: Any) -> Callable[[Any], None]:
        """Return a function that runs the step of a copy of the module, and undoes its other effects."""

        def run(module: Any) -> None:
            with self._precision(), self._restricted(Mode.TRIAL), self.setting.counting.step(in_lockstep=False):
                getattr(module, self._hook)(fresh_copy(batch), *self.rest)

        return run

    @property
    def effect(self) -> str | None:
        """A clause that names something that the trial runs have changed, and that is meant to change once."""
        if name := self._may_stay_whole and self.counters.found:
            return f"it advances `{name}`, which is meant to happen once a batch"
        return self.surroundings.effect if self.surroundings else None

    def close(self) -> None:
        self.counters.end_batch()
        if self.surroundings:
            self.surroundings.close()
        self.surroundings = None

    @contextlib.contextmanager
    def _restricted(self, mode: Mode) -> Iterator[None]:
        setting, kept = self.setting, None
        if mode is Mode.TRIAL or (mode is Mode.REPLAYED and not setting.options.bitwise and not in_backward()):
            self.surroundings = self.surroundings or Surroundings(setting.trainer)
            kept = self.surroundings.kept(on_trial=mode is Mode.TRIAL)
        patches = patched_output(setting.trainer, setting.stage) if mode is Mode.LOCKSTEP else setting.no_generation
        with kept or contextlib.nullcontext(), self._counted(mode), patched(patches):
            yield

    @contextlib.contextmanager
    def _counted(self, mode: Mode) -> Iterator[None]:
        counters = self.counters
        if mode in (Mode.LOCKSTEP, Mode.ONCE) or not self.setting.stage.interceptor.handler.enters_step:
            if mode is Mode.LOCKSTEP and self._empty_caches is not None:
                counters.empty_new_caches()
                empty_of_tensors(self._empty_caches)
                self._empty_caches = None
            yield
            return
        if self._empty_caches is None:
            self._empty_caches = self.setting.caches.empty_ones()
        with counters.watching(on_trial=mode is Mode.TRIAL):
            yield
        # The first batch was judged by its trial runs, perhaps on another rank. It shows what is only overwritten.
        if name := mode is Mode.REPLAYED and self._may_stay_whole and not counters.is_first_batch and counters.found:
            raise UncuttableError(f"The step advances `{name}`, which is meant to happen once a batch. {TO_A_HOOK}")


def _refuse_generation(*args: Any, **kwargs: Any) -> None:
    raise UncuttableError(f"{call_site()} calls `generate`, which needs every stage for each token.")
