"""Make torchmetrics sync over replicas instead of all ranks, and report the whole batch's value for a step."""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch.distributed as dist
import torchmetrics.metric
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lightning_pp._compat import lightning_internals
from lightning_pp._compat.patching import Patch, patched
from lightning_pp.utilities.layers import lineage
from lightning_pp.utilities.trees import detached

Gather = Callable[[Callable[..., list[Tensor]] | None, Tensor], list[Tensor]]


@contextlib.contextmanager
def synced_over_replicas(trainer: Trainer, gather: Gather) -> Iterator[None]:
    """Make metrics sync over replicas: those that we can find also after the run, and all others until it ends."""
    module = trainer.lightning_module
    held = [value for callback in trainer.callbacks for value in vars(callback).values()]  # type: ignore[attr-defined]
    for owner in (module, *(value for value in held if isinstance(value, nn.Module))):
        for metric in (part for part in owner.modules() if isinstance(part, Metric) and part.process_group is None):
            function = metric.dist_sync_fn
            metric.dist_sync_fn = _Sync(function.own if isinstance(function, _Sync) else function, module, gather)
    with patched([(torchmetrics.metric, "gather_all_tensors", _Sync(None, module, gather))]):
        yield


class _Sync:
    """This `dist_sync_fn` syncs as usual once another Trainer has the module. Copies and pickles leave it out."""

    __slots__ = ("_gather", "_module", "_trainer", "own")  # so that the search for side effects does not enter it

    def __init__(self, own: Callable[..., list[Tensor]] | None, module: LightningModule, gather: Gather) -> None:
        self.own, self._module, self._trainer, self._gather = own, module, module.trainer, gather

    def __call__(self, tensor: Tensor, group: Any = None) -> list[Tensor]:
        if group in (None, dist.group.WORLD) and lightning_internals.trainer_of(self._module) is self._trainer:
            return self._gather(self.own, tensor)
        return (self.own or gather_all_tensors)(tensor, group=group)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.own], 0)


class StepValues:
    """A metric caches the value of its last call, which is one micro-batch's. A clone of it computes the batch's."""

    def __init__(self, metrics: Mapping[str, Any]) -> None:
        self._metrics = [metric for metric in metrics.values() if isinstance(metric, Metric)]
        self._paths = {id(metric): path for path, metric in metrics.items()}
        self._twins: dict[int, Metric] = {}
        self._calls: list[tuple[Metric, Any, Any]] = []
        self._fed: dict[int, Metric] = {}

    def replacements(self) -> list[Patch]:
        return [(m, "forward", functools.partial(self._forward, m, m.forward)) for m in self._metrics]

    def begin_batch(self) -> None:
        for identity in self._fed:
            self._twins[identity].reset()
        self._fed = {}

    def begin_pass(self) -> None:
        self._calls = []

    def count_pass(self, within: Collection[str] | None = None) -> None:
        """Update the clones from the last chunk's run of the step, which makes every call. `within` selects metrics."""
        for metric, args, kwargs in self._calls:
            if within is not None and not any(path in within for path in lineage(self._paths[id(metric)])):
                continue
            if id(metric) not in self._twins:
                self._twins[id(metric)] = _twin(metric)
            self._twins[id(metric)].update(*detached(args), **detached(kwargs))
            self._fed[id(metric)] = metric
        self._calls = []

    def end_batch(self) -> None:
        for identity, metric in self._fed.items():
            lightning_internals.set_step_value(metric, self._twins[identity].compute())

    def _forward(self, metric: Metric, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._calls.append((metric, args, kwargs))
        return forward(*args, **kwargs)


def _twin(metric: Metric) -> Metric:
    # The batch's hooks must not be copied along.
    inner = [module for module in metric.modules() if isinstance(module, Metric)]
    hooks: list[dict[str, Any]] = [
        {name: vars(m).pop(name) for name in ("forward", "reset") if name in vars(m)} for m in inner
    ]
    try:
        lightning_internals.set_step_value(metric, None)
        twin = metric.clone()
    finally:
        for module, own in zip(inner, hooks, strict=True):
            vars(module).update(own)
    for part in twin.modules():
        if isinstance(part, Metric):
            lightning_internals.make_local(part)
    twin.reset()
    return twin
