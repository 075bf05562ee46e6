"""torchmetrics: sync over replicas and not over stages, and show the whole batch's value as the step's."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from lightning_pp.partition.trees import detached
from lightning_pp.plugin import private

# Metrics get copied and pickled, which a process group cannot be. So they hold only a way to find this function.
_gather: Callable[[Callable[..., list[Tensor]] | None, Tensor], list[Tensor]] | None = None


@contextlib.contextmanager
def synced_over_replicas(metrics: Iterable[Any], gather: Callable[[Any, Tensor], list[Tensor]]) -> Iterator[None]:
    global _gather
    own = [metric for metric in metrics if isinstance(metric, Metric) and metric.process_group is None]
    before = [metric.dist_sync_fn for metric in own]
    _gather = gather
    for metric in own:
        metric.dist_sync_fn = functools.partial(_sync, metric.dist_sync_fn)
    try:
        yield
    finally:
        _gather = None
        for metric, function in zip(own, before, strict=True):
            metric.dist_sync_fn = function


def _sync(function: Any, tensor: Tensor, group: Any = None) -> list[Tensor]:
    return _gather(function, tensor) if _gather else [tensor]


class StepValues:
    """A metric remembers the value of its last call, which is one micro-batch's. A twin finds the batch's."""

    def __init__(self, metrics: Iterable[Any]) -> None:
        self._metrics = [metric for metric in metrics if isinstance(metric, Metric)]
        self._twins: dict[int, Metric] = {}
        self._calls: list[tuple[Metric, Any, Any]] = []
        self._fed: dict[int, Metric] = {}

    def replacements(self) -> list[tuple[Any, str, Any]]:
        return [(m, "forward", functools.partial(self._forward, m, m.forward)) for m in self._metrics]

    def begin_batch(self) -> None:
        for identity in self._fed:
            self._twins[identity].reset()
        self._fed = {}

    def begin_pass(self) -> None:
        self._calls = []

    def count_pass(self) -> None:
        """Take the calls of a last chunk's pass, which makes every call once."""
        for metric, args, kwargs in self._calls:
            if id(metric) not in self._twins:
                self._twins[id(metric)] = _twin(metric)
            self._twins[id(metric)].update(*detached(args), **detached(kwargs))
            self._fed[id(metric)] = metric
        self._calls = []

    def end_batch(self) -> None:
        for identity, metric in self._fed.items():
            private.set_step_value(metric, self._twins[identity].compute())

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
        private.set_step_value(metric, None)
        twin = metric.clone()
    finally:
        for module, own in zip(inner, hooks, strict=True):
            vars(module).update(own)
    for part in twin.modules():
        if isinstance(part, Metric):
            private.make_local(part)
    twin.reset()
    return twin
