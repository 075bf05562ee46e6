"""Estimate what the parts of a step cost. Operations are counted, not timed, so a model always gets the same plan."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass, field, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.flop_counter import flop_registry, sdpa_flop_count

from lightning_pp._compat.sharding_internals import local_of
from lightning_pp._compat.torch_internals import ATTENTIONS, PRECISION_CAST, READ_NUMBER, storage_of
from lightning_pp.replay.plan import Request
from lightning_pp.schedule.actions import Cost
from lightning_pp.schedule.machines import Machine

_aten = torch.ops.aten


_UPDATE_TRAFFIC = 8  # times that an optimizer such as Adam moves each weight's bytes
_SCRIPTED_PASS, _SCRIPTED_CALL = 0.4, 0.15  # what the fast path leaves of the time to start a pass, and to tape a call
_CONVOLUTION_DEFERRALS = 3  # deferring one costs as much as this many products: its kernel and autograd start twice


@dataclass
class Effort:
    """An effort is the cost of one layer call and of the glue, the user's code between it and the next layer."""

    forward: float = 0.0
    backward: float = 0.0
    weights: float = 0.0  # what a split backward can leave for later
    deferrals: int = 0
    taped: int = 0
    activations: int = 0  # bytes
    crossing: int = 0  # bytes that a cut before the call would send
    largest: int = 0  # bytes of the largest result of an operator


_COLUMN = {column.name: position for position, column in enumerate(fields(Effort))}


@dataclass
class Meter:
    """A meter adds up efforts as it is shown each layer call and operator of a step."""

    machine: Machine
    parameters: Collection[int]  # storages
    input_bytes: int = 0  # of the micro-batch
    is_scripted: bool = False  # whether micro-batches after the first should take the fast path
    efforts: list[Effort] = field(default_factory=lambda: [Effort()])  # the first is the glue before any layer
    _counted: set[int] = field(default_factory=set)
    _casts: set[int] = field(default_factory=set)  # autocast's copies of parameters

    def begin_call(self, arguments: Sequence[Tensor]) -> None:
        dense = [tensor for tensor in arguments if tensor.layout is torch.strided]
        # Without autograd, activations cannot be told from what every stage computes for itself.
        dense = [t for t in dense if (t.requires_grad if torch.is_grad_enabled() else t.is_floating_point())]
        self.efforts.append(Effort(taped=1, crossing=sum(tensor.nbytes for tensor in dense if not tensor.is_nested)))

    def save(self, tensor: Tensor) -> None:
        tensor = local_of(tensor) if isinstance(tensor, DTensor) else tensor
        storage = storage_of(tensor)
        if tensor.layout is torch.strided and storage not in self._counted and storage not in self.parameters:
            self._counted.add(storage)
            self.efforts[-1].activations += tensor.numel() * tensor.element_size()

    def count(
        self, op: Any, inputs: list[Tensor], outputs: list[Tensor], call: Any, in_glue: bool, defers: bool
    ) -> None:
        """Add an operator's cost to the current effort. `call` holds its arguments, keywords and result."""
        if op.namespace == "prim":  # such an op only asks a placeholder for its device
            return
        effort, machine = self.efforts[-1], self.machine
        effort.taped += in_glue
        self.is_scripted &= in_glue or op not in (READ_NUMBER, _aten.nonzero.default)
        trained = [tensor for tensor in inputs if tensor.requires_grad] if torch.is_grad_enabled() else []
        effort.forward += machine.operator
        effort.backward += machine.operator * bool(trained)
        if getattr(op, "is_view", False) or any(
            t.is_nested or t.layout is not torch.strided for t in (*inputs, *outputs)
        ):
            return
        weights = [t for t in trained if storage_of(t) in self.parameters or storage_of(t) in self._casts]
        packet = getattr(op, "overloadpacket", None)
        if packet is PRECISION_CAST and weights:
            self._casts.add(storage_of(outputs[0]))
        written = sum(tensor.nbytes for tensor in outputs)
        effort.largest = max(effort.largest, written)
        read = written if packet is _aten.embedding else sum(tensor.nbytes for tensor in inputs)
        narrow = any(tensor.element_size() < 4 and tensor.is_floating_point() for tensor in inputs)
        arithmetic = _flops(packet, *call) * (machine.narrow_flop if narrow else machine.flop)
        time = max(arithmetic, (read + written) * machine.byte)
        effort.forward += time
        if not trained:
            return
        summing = 2 * machine.byte * sum(tensor.nbytes for tensor in weights)  # a gradient, and its sum
        if defers and packet in (_aten.mm, _aten.addmm) and _can_wait(inputs[-2], inputs[-1:], weights):
            effort.backward += time
            effort.weights += time
            effort.deferrals += 1
        elif defers and packet is _aten.convolution and _can_wait(inputs[0], inputs[1:], weights):
            effort.backward += time
            effort.weights += time + summing
            effort.deferrals += _CONVOLUTION_DEFERRALS
        else:
            operands = sum(tensor.ndim > 1 for tensor in trained)
            effort.backward += time * (operands if arithmetic else 1.5)
            effort.backward += summing


class Profile:
    """A profile holds running totals of a step's efforts, so that any set of cuts can be priced quickly."""

    def __init__(self, meter: Meter) -> None:
        self.machine, self.input_bytes, self._is_scripted = meter.machine, meter.input_bytes, meter.is_scripted
        self._efforts = np.array([astuple(effort) for effort in meter.efforts], dtype=float)

    @functools.cached_property
    def _totals(self) -> np.ndarray:
        """Return the total effort before each call. The glue before the first layer counts with that layer."""
        totals = np.cumsum(self._efforts, axis=0)
        return np.concatenate([np.zeros_like(totals[:1]), totals[1:]]) if len(totals) > 1 else totals

    def _total(self, name: str) -> np.ndarray:
        return self._totals[:, _COLUMN[name]]

    @property
    def times(self) -> np.ndarray:
        return np.diff(self._total("forward") + self._total("backward") + self._total("weights"))

    @property
    def activations(self) -> np.ndarray:
        return np.diff(self._total("activations"))

    @property
    def largest(self) -> np.ndarray:
        return self._efforts[1:, _COLUMN["largest"]]

    @property
    def has_backward(self) -> bool:
        return bool(self._total("backward")[-1])

    @property
    def can_split(self) -> bool:
        return bool(self._total("weights")[-1])

    def crossing(self, first_calls: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.append(self._efforts[1:, _COLUMN["crossing"]], 0.0)[first_calls]

    def costs(
        self, first_calls: Sequence[int] | np.ndarray, split: bool, recomputed: Sequence[bool]
    ) -> tuple[Cost, ...]:
        """Return the costs of the chunks that begin with these calls. Activations are in bytes."""
        machine, bounds, again = self.machine, np.append(first_calls, -1), np.array(recomputed)
        forward, backward, weights, deferrals, taped, activations = (
            np.diff(self._total(name)[bounds])
            for name in ("forward", "backward", "weights", "deferrals", "taped", "activations")
        )
        crossing, extra = self.crossing(first_calls), deferrals * machine.deferral * split * ~again
        scripted = machine.pass_ * _SCRIPTED_PASS + taped * machine.record * _SCRIPTED_CALL
        forward = forward + (scripted if self._is_scripted else self._replays(bounds))
        columns = (
            forward,
            backward + machine.pass_ / 2 * self.has_backward + extra + (forward + weights) * again,
            weights * ~again + machine.pass_ / 20 * split,
            machine.message + crossing * machine.message_byte,
            activations * ~again + crossing + 1,
        )
        return tuple(Cost(*row) for row in np.stack(columns, axis=1).tolist())

    def recording_time(self, first_calls: Sequence[int] | np.ndarray) -> float:
        """Return what the first micro-batch adds on the fast path. Its passes replay, and each waits for the last."""
        return float(self._replays(np.append(first_calls, -1)).sum()) * self._is_scripted

    def _replays(self, bounds: np.ndarray) -> np.ndarray:
        machine, taped = self.machine, self._total("taped")[bounds]
        return machine.pass_ + np.diff(taped) * machine.record + taped[:-1] * machine.replay

    def replay_share(self, first_calls: Sequence[int]) -> float:
        """Return the fraction of time spent on replay, if the chunks begin with these calls."""
        costs = self.costs(first_calls, False, [False] * len(first_calls))
        replay = self._total("taped")[list(first_calls)].sum() * self.machine.replay
        work = sum(cost.forward + cost.backward + cost.weights for cost in costs)
        return float(replay / (work + self.recording_time(first_calls)))

    def activations_of(self, first_calls: np.ndarray) -> np.ndarray:
        return np.diff(self._total("activations")[np.append(first_calls, -1)])

    def update_time(self, trained_bytes: Any) -> Any:
        return trained_bytes * _UPDATE_TRAFFIC * self.machine.byte * self.has_backward

    def resting_bytes(self, all_bytes: Any, trained_bytes: Any, request: Request) -> Any:
        return all_bytes + trained_bytes * request.training_bytes * self.has_backward


def _can_wait(x: Tensor, operands: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    """Tell whether a split backward defers the gradients of an operator's weight and, if it is given, its bias."""
    waiting = [operands[0], *(bias for bias in operands[1:] if bias.requires_grad)]
    return x.requires_grad and all(any(operand is weight for weight in weights) for operand in waiting)


def _flops(packet: Any, args: Any, kwargs: Any, result: Any) -> float:
    if packet in ATTENTIONS:
        query, *others = (tensor.shape for tensor in args[:3])
        return sdpa_flop_count(query, *((*query[:2], *shape[2:]) for shape in others))  # keys may have fewer heads
    formula = flop_registry.get(packet)
    return formula(*args, **kwargs, out_val=result) if formula else 0.0
