"""Run the step uncut, and record each call's inputs and outputs, so that two runs can be compared.

The split check runs several micro-batches as one batch, and cannot keep all their activations, so the autograd graph is
cut after each layer. To test the layer's backward all the same, it runs at once, on a made-up gradient. That gradient
is a function of the layer's own output, so a sample gets the same one however the batch is split.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import raw_apply, storage_of, tree_map_only
from lightning_pp.microbatch.draws import Draws
from lightning_pp.microbatch.mixing.thresholds import Thresholds, Total
from lightning_pp.microbatch.sketches import Sketch
from lightning_pp.microbatch.whole_pass import data_inputs
from lightning_pp.replay.intercept import Call
from lightning_pp.replay.passes import Pass
from lightning_pp.replay.reductions import Reduction, count_of, counted_labels, reduction_of
from lightning_pp.replay.tape import CallKey, ValueKey, split_result
from lightning_pp.utilities import torch_functions
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.trees import reachable_tensors, tensors_in

_ANCHOR = torch.empty(0, requires_grad=True)


@dataclass
class TracedCall:
    function: Any  # a torch function, or "layer", "function" or "metric"
    line: str
    sources: list[ValueKey]  # the calls that made or changed its inputs
    parameters: set[str]
    shapes: list[tuple[int, ...]]  # the shapes of its inputs
    along: set[int]  # the dimensions of its first input along which it moves or normalises elements
    numbers: list[float]  # its Python arguments that cannot be sizes: floats, and integers that it compares with
    first_sources: list[ValueKey]  # those of its first input
    host_shapes: list[tuple[int, ...]]  # of its inputs that Python or NumPy may have computed from other tensors
    thresholds: set[Total] = field(default_factory=set)  # the totals inside a layer that it compares
    outputs: dict[int, Sketch] = field(default_factory=dict)  # a write in place counts as an output
    size: int = 0  # bytes of the outputs
    writes: bool = False
    is_random: bool = False
    has_layers: bool = False
    has_reads: bool = False
    reduction: Reduction | None = None
    count: float = 1.0
    labels: list[ValueKey] = field(default_factory=list)  # the sources of a mean's count


@dataclass
class Trace:
    calls: dict[CallKey, TracedCall] = field(default_factory=dict)
    returned: list[ValueKey] = field(default_factory=list)
    results: list[ValueKey] = field(default_factory=list)  # `returned`, and what the step leaves on the module
    logged: list[ValueKey] = field(default_factory=list)
    made: list[tuple[weakref.ref[Tensor], ValueKey]] = field(default_factory=list)


class TracedPass(Pass):
    def __init__(self, *args: Any, draws: Draws, on_gradient: Callable[[ValueKey, Tensor], None] | None) -> None:
        """With `on_gradient`, test backwards and call it with each layer output's gradient. Without it, trace."""
        super().__init__(*args)
        self.trace = Trace()
        self.rows: Callable[[ValueKey], bool] = lambda value: False  # whether a layer's output has rows for samples
        self.gain = 1.0  # the factor on the made-up gradients
        self._draws, self._on_gradient = draws, on_gradient
        self._names = {id(parameter): name for name, parameter in self._state.modules[""].named_parameters()}
        self._makers = WeakTensorKeyDictionary()
        self._writers: dict[int, ValueKey] = {}  # storage -> the latest call that wrote to it in place
        self._layers_called = 0

    def sources_of(self, tensors: list[Tensor]) -> list[ValueKey]:
        found = (source for t in tensors for source in (self._makers.get(t), self._writers.get(storage_of(t))))
        return list(dict.fromkeys(filter(None, found)))

    def layer(self, path: str, forward: Call, args: Any, kwargs: Any) -> Any:
        self._layers_called += 1
        return super().layer(path, forward, args, kwargs)

    @contextlib.contextmanager
    def checkpoint(self, inputs: Any) -> Iterator[bool]:
        yield bool(self._inside)  # a layer's backward runs before the checkpoint around it has ended

    def note(self, content: Any) -> Any:
        self.trace.logged += self._within("note", self.sources_of, reachable_tensors(content))
        return super().note(content)

    def _opaque(self, key: CallKey, kind: str, call: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        if kind != "layer" or not torch.is_grad_enabled():
            return super()._opaque(key, kind, call, args, kwargs)

        def broken_off() -> Any:
            draws, result = self._draws.count, call()
            # A checkpoint inside the layer draws again in the backward.
            with contextlib.nullcontext() if self._draws.count > draws else self._draws.paused():
                return self._broken_off(key, result, [*args, *kwargs.values()])

        return super()._opaque(key, kind, broken_off, args, kwargs)

    def _call(self, key: CallKey, function: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        self._draws.place = key
        if self._on_gradient is not None:
            return super()._call(key, function, args, kwargs, run)
        inputs, draws, layers = data_inputs(function, args, kwargs), self._draws.count, self._layers_called
        kinds = (float, int) if function in torch_functions.COMPARING else float
        call = TracedCall(
            function,
            call_site(),
            self.sources_of(inputs),
            {self._names[id(tensor)] for tensor in inputs if id(tensor) in self._names},
            [() if tensor.is_nested else tuple(tensor.shape) for tensor in inputs],
            torch_functions.dims_moved(function, args, kwargs),
            [argument for argument in (*args, *kwargs.values()) if isinstance(argument, kinds)],
            self.sources_of(inputs[:1]),
            [tuple(tensor.shape) for tensor in inputs if storage_of(tensor) in (self._draws.after_reads or ())],
        )
        if function in torch_functions.WHOLE_READS:
            self._draws.after_reads = self._draws.after_reads or {}
        reads = self._draws.reads
        if function in ("layer", "function"):
            thresholds = Thresholds()
            with patched([(self._draws, "on_operator", thresholds.note)]):
                result = super()._call(key, function, args, kwargs, run)
            call.thresholds = thresholds.behind(reachable_tensors(result))
        else:
            result = super()._call(key, function, args, kwargs, run)
        call.has_reads = self._draws.reads > reads
        call.is_random = self._draws.count > draws or any(storage_of(t) in self._draws.from_host for t in inputs)
        call.has_layers = self._layers_called > layers
        with self._draws.paused():
            self._describe(key, call, inputs, args, kwargs, result)
        self.trace.calls[key] = call
        return result

    def _describe(
        self, key: CallKey, call: TracedCall, inputs: list[Tensor], args: Any, kwargs: Any, result: Any
    ) -> None:
        function, is_op = call.function, not isinstance(call.function, str)
        parts = [] if function in torch_functions.HOOKS else split_result(result, [*args, *kwargs.values()])[1]
        written = torch_functions.written_by(function, inputs, kwargs) if is_op else []
        if written:
            call.writes, parts = True, parts if tensors_in(parts) else written[:1]
        given = {storage_of(tensor) for tensor in inputs}
        for position, tensor in enumerate(parts):
            if not isinstance(tensor, Tensor):
                continue
            call.outputs[position] = Sketch.of(tensor)
            call.size += 0 if tensor.is_nested else tensor.numel() * tensor.element_size()
            if tensor not in self._makers and not any(tensor is other for other in inputs):
                self._makers[tensor] = key, position
                self.trace.made.append((weakref.ref(tensor), (key, position)))
                if storage_of(tensor) not in given:  # a freed storage may have had the same identity
                    self._writers.pop(storage_of(tensor), None)
            elif not is_op and any(tensor is other for other in inputs):
                self._makers[tensor] = key, position  # the layer may have changed it
        self._writers.update({storage_of(tensor): (key, 0) for tensor in written})
        call.reduction = reduction_of(function, args, kwargs)
        if call.reduction == "mean":
            call.count = float(count_of(function, args, kwargs))
            call.labels = self.sources_of(tensors_in(counted_labels(function, args)))

    def _gradient_for(self, output: Tensor) -> Tensor:
        return (output.detach() + 1).tanh_().mul_(self.gain)

    def _broken_off(self, key: CallKey, result: Any, arguments: list[Any]) -> Any:
        given = {storage_of(tensor) for tensor in reachable_tensors(arguments)}
        parts = split_result(result, arguments)[1]
        outputs = {
            position: part
            for position, part in enumerate(parts)
            if isinstance(part, Tensor) and part.grad_fn is not None and storage_of(part) not in given
        }
        tested = [part for position, part in outputs.items() if self.rows((key, position)) and part.is_floating_point()]
        # The real backward may never come this way, and need not be able to.
        with (
            contextlib.suppress(RuntimeError),
            torch.autocast(parts[0].device.type if tested else "cpu", enabled=False),
        ):
            torch.autograd.backward(tested, [self._gradient_for(part) for part in tested], retain_graph=True)
        stumps = {
            id(part): raw_apply(_Stump)(_ANCHOR, [part.detach()], (key, at), self._on_gradient)
            for at, part in outputs.items()
        }
        return tree_map_only(Tensor, lambda tensor: stumps.get(id(tensor), tensor), result) if stumps else result


class _Stump(torch.autograd.Function):
    """Return a layer's output without its graph. The result is not a leaf, so the step may change it in place."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, boxed: list[Tensor], value: ValueKey, on_gradient: Any) -> Tensor:
        ctx.value, ctx.on_gradient = value, on_gradient
        return boxed.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:  # type: ignore[override]
        if ctx.on_gradient is not None:
            ctx.on_gradient(ctx.value, gradient)
        return None, None, None, None
