"""Compare two training runs: a leader saves each optimizer step, and a follower checks its own against that.

Left alone, two correct runs drift apart: Adam turns a gradient that is all rounding into a full step. So the follower
compares its gradients and then takes the leader's. Every step then starts from the same weights, and a difference in
the update is the optimizer's own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from typing_extensions import override

from lightning_pp.tools.verification.report import Comparison, Parting

Losses = dict[tuple[int | None, str], float]  # by index in the window and name. None stands for the whole window.
_QUANTITIES: tuple[Any, ...] = ("loss", "gradient", "update", "buffer")
# A gradient that should be zero, such as that of attention's key bias, holds the rounding of larger terms.
_FLOOR = 0.01  # as a share of the largest gradient


class Difference(NamedTuple):
    step: int
    quantity: str
    position: int | None  # the micro-batch's index in the window, or the tensor's in the module
    name: str
    text: str


@dataclass
class Observations:
    """This record holds the differences that one rank of a follower saw."""

    error: float = 0.0
    differences: list[Difference] = field(default_factory=list)
    absent: set[Difference] = field(default_factory=set)  # gradients that this rank lacks; another stage may have them


class _Tracer(Callback):
    def __init__(self, folder: Path, take_losses: Callable[[], Losses]) -> None:
        self._folder, self._take_losses, self._step = folder, take_losses, 0

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if trainer.global_step > self._step:
            self._end_step(pl_module)
            self._step += 1

    def _end_step(self, module: LightningModule) -> None:
        raise NotImplementedError

    def _path(self, quantity: str) -> Path:
        return self._folder / f"{self._step}-{quantity}"


class Leader(_Tracer):
    def __init__(self, folder: Path, take_losses: Callable[[], Losses]) -> None:
        super().__init__(folder, take_losses)
        self._before: dict[str, Tensor] = {}

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        trained = {name: p for name, p in pl_module.named_parameters() if p.grad is not None}
        torch.save({name: p.grad for name, p in trained.items()}, self._path("gradient"))
        self._before = {name: p.detach().to("cpu", copy=True) for name, p in trained.items()}

    @override
    def _end_step(self, module: LightningModule) -> None:
        weights = {name: p.detach() for name, p in module.named_parameters() if name in self._before}
        updates = {name: (weight, _distance(weight, self._before[name])) for name, weight in weights.items()}
        torch.save(updates, self._path("update"))
        torch.save(self._take_losses(), self._path("loss"))
        torch.save(dict(module.named_buffers()), self._path("buffer"))


class Follower(_Tracer):
    """A follower allows a relative error of the dtype's epsilon to the power `exponent`."""

    def __init__(self, folder: Path, take_losses: Callable[[], Losses], exponent: float, buffers: bool) -> None:
        super().__init__(folder, take_losses)
        self.observations = Observations()
        self._exponent, self._compares_buffers = exponent, buffers
        self._tolerance = 0.0
        self._trained: set[str] = set()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        mixed = {"bf16-mixed": [torch.bfloat16], "16-mixed": [torch.float16]}.get(trainer.precision, [])
        dtypes = [*mixed, *(p.dtype for p in pl_module.parameters() if p.is_floating_point())]
        self._tolerance = max(torch.finfo(dtype).eps for dtype in dtypes) ** self._exponent

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        leading, self._trained = self._read("gradient"), set()
        floor = _FLOOR * max(filter(math.isfinite, map(_norm, leading.values())), default=0.0)
        for position, (name, parameter) in enumerate(pl_module.named_parameters()):
            theirs = leading.get(name)
            if parameter.grad is None:
                if theirs is not None and _norm(theirs):
                    text = f"`{name}` gets no gradient"
                    self.observations.absent.add(Difference(self._step, "gradient", position, name, text))
                continue
            theirs = torch.zeros_like(parameter.grad) if theirs is None else theirs
            self._judge("gradient", position, name, _distance(parameter.grad, theirs), max(_norm(theirs), floor))
            parameter.grad.copy_(theirs)
            self._trained.add(name)

    @override
    def _end_step(self, module: LightningModule) -> None:
        self._compare_losses(self._take_losses(), self._read("loss"))
        updates = self._read("update")
        for position, (name, parameter) in enumerate(module.named_parameters()):
            if name in self._trained and name in updates:
                theirs, update = updates[name]
                last_bit = torch.finfo(theirs.dtype).eps * _norm(theirs) * (self._step + 1) / self._tolerance
                self._judge("update", position, name, _distance(parameter, theirs), update + last_bit)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Compare the buffers here, since only now does every rank have those of every stage."""
        if self._compares_buffers and self._step:
            self._step -= 1
            leading = self._read("buffer")
            for position, (name, own) in enumerate(pl_module.named_buffers()):
                if name in leading:
                    self._judge("buffer", position, name, _distance(own, leading[name]), _norm(leading[name]))

    def _compare_losses(self, own: Losses, leading: Losses) -> None:
        for (index, name), value in own.items():
            theirs = leading.get((index, name), math.nan)
            alike = (abs(v) for (_, n), v in (*leading.items(), *own.items()) if n == name and math.isfinite(v))
            where = "The mean" if index is None else f"In micro-batch {index}"
            text = f"{where} {name!r} is {value:.6g}, against {theirs:.6g}"
            distance = _distance(*torch.tensor([value, theirs], dtype=torch.float64))
            self._judge("loss", index, name, distance, max(alike, default=0.0), text)

    def _judge(
        self, quantity: str, position: int | None, name: str, distance: float, size: float, text: str | None = None
    ) -> None:
        error = distance and (distance / size if size else math.inf)
        if error <= self._tolerance:
            self.observations.error = max(self.observations.error, error)
        else:
            what = f"The buffer `{name}`" if quantity == "buffer" else f"The {quantity} of `{name}`"
            text = text or f"{what} is {error:.2%} off"
            self.observations.differences.append(Difference(self._step, quantity, position, name, text))

    def _read(self, quantity: str) -> dict[Any, Any]:
        path = self._path(quantity)  # a step that a loss scaler or the user skipped has no gradients
        return torch.load(path, map_location="cpu", mmap=True, weights_only=False) if path.exists() else {}


def compare(ranks: Sequence[Observations], explain: Callable[[Parting], str]) -> Comparison:
    error = max(observations.error for observations in ranks)
    differences = {d for observations in ranks for d in observations.differences}.union(
        set.intersection(*(observations.absent for observations in ranks))
    )
    if not differences:
        return Comparison("within rounding" if error else "identical", error)
    step = min(d.step for d in differences)
    by_quantity = [[d for d in differences if d[:2] == (step, quantity)] for quantity in _QUANTITIES]
    losses, *of_tensors = (sorted(found, key=lambda d: (d.position or 0, d.text)) for found in by_quantity)
    tensors = next(filter(None, of_tensors), [])
    others = len({d.name for d in tensors}) - 1
    more = f", and {others} before it differ{'s' * (others == 1)} too." if others else "."
    parting = Parting(
        step,
        next(quantity for quantity, found in zip(_QUANTITIES, by_quantity, strict=True) if found),
        losses[0].position if losses else None,
        tensors[-1].name if tensors else None,
        (*(d.text + "." for d in losses[:1]), *(d.text + more for d in tensors[-1:])),
    )
    return Comparison("differs", error, parting, explain(parting))


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", torch.complex128 if tensor.is_complex() else torch.float64)


def _norm(tensor: Tensor) -> float:
    return _plain(tensor).norm().item()


def _distance(own: Tensor, theirs: Tensor) -> float:
    """Return the norm of the difference, ignoring infinities and NaNs that both tensors have."""
    if own.shape != theirs.shape:
        return math.inf
    own, theirs = _plain(own), _plain(theirs)
    return _norm((own - theirs).masked_fill((own == theirs) | (own.isnan() & theirs.isnan()), 0))
