"""Match a running step's tensors to the tape, the record of its calls, and track whether their contents are current.

A tensor is one of three things. It is *free* if it depends on the batch alone, so that every pass computes it for
itself. It is a *value* if a taped call made it. Anything else, such as a parameter, comes from outside. A taped call
that writes to a free or outside tensor, or makes a view of it, *adopts* it: from then on it is a value too.

A value is sent as it stands at the sender's cut, and the receiver skips every call up to there. So in-place writes
need no history, only the last writer of each family of tensors that share memory.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_pp._compat.torch_internals import base_of, storage_of, version_of
from lightning_pp.errors import CutError, UncuttableError
from lightning_pp.placeholders.tensors import Placeholder, PlaceholderTensor, Spec, describe_origin, refuse
from lightning_pp.replay.tape import CallKey, Entry, Known, Made, Tape, ValueKey, split_result
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.labels import Label
from lightning_pp.utilities.pickling import UNPICKLABLE


class Offer(NamedTuple):
    """An offer is a value that this chunk can send to a later one."""

    tensor: Tensor
    as_of: int  # the chunk at whose cut it had these contents


class Delivery(NamedTuple):
    """A delivery is a value that an earlier chunk has sent."""

    unpack: Callable[[], Tensor]
    as_of: int


@dataclass(slots=True)
class _Value:
    key: ValueKey
    family: ValueKey
    tensor: Callable[[], Tensor | None]  # a weak reference: a value that the step has dropped cannot be needed later
    entry: int | None  # its place among this chunk's entries; None if an earlier chunk made it


class Values:
    def __init__(
        self, chunk: int, tape: Tape, deliveries: Mapping[ValueKey, Delivery], modules: Mapping[str, nn.Module]
    ) -> None:
        self.entries: list[Entry] = []
        self.writers = dict(tape.writers)
        self.writes = 0
        self.received: dict[int, ValueKey] = {}  # by storage
        # By id: a tensor whose shape changes in place, and what it looked like at this point of the replay.
        self.stand_ins: dict[int, tuple[Tensor, PlaceholderTensor]] = {}
        self._chunk = chunk
        self._deliveries = deliveries
        self._modules = modules
        self._by_id: dict[int, _Value] = {}
        self._families: dict[ValueKey, list[_Value]] = defaultdict(list)
        self._free: dict[int, Tensor] = {}  # by storage: the first tensor that had it
        self._adopted: dict[int, _Value] = {}  # by storage
        self._stale: dict[int, tuple[ValueKey, Tensor]] = {}  # by storage
        self._packed: dict[int, ValueKey] = {}  # by storage: slices that lost their strides at a cut
        self._kept: dict[ValueKey, Tensor] = {}
        self._versions: list[tuple[_Value, Tensor, int]] = []

    def add_free(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._free.setdefault(storage_of(tensor), tensor)

    def all_free(self, tensors: list[Tensor]) -> bool:
        return all(self._find(tensor) is None and storage_of(tensor) in self._free for tensor in tensors)

    def free(self) -> list[Tensor]:
        return list(self._free.values())

    def any_taped(self, tensors: list[Tensor]) -> bool:
        return any(self._find(tensor) is not None or storage_of(tensor) in self._adopted for tensor in tensors)

    def is_from_outside(self, tensor: Tensor) -> bool:
        value = self._find(tensor)
        return storage_of(tensor) not in self._free if value is None else value.family[1] < 0

    def is_stray(self, tensor: Tensor) -> bool:
        """Return whether the tensor has a `grad_fn` although no taped call and no op on the batch made it."""
        return tensor.grad_fn is not None and not self.any_taped([tensor]) and storage_of(tensor) not in self._free

    def made_earlier(self, tensor: Tensor) -> bool:
        value = self._find(tensor)
        return value is not None and value.entry is None and value.key[1] >= 0

    def made_here(self, tensor: Tensor) -> bool:
        value = self._find(tensor)
        return value is not None and value.entry is not None and value.key[1] >= 0

    def key_of(self, tensor: Tensor) -> ValueKey | None:
        value = self._find(tensor)
        return value.key if value else None

    def keys_of(self, tensors: list[Tensor]) -> set[ValueKey]:
        return {value.key for tensor in tensors if (value := self._find(tensor))}

    def require(self, tensor: Tensor) -> None:
        """Raise unless the tensor holds its current contents."""
        if isinstance(tensor, Placeholder):
            refuse(tensor.origin)
        if self._stale and (stale := self._stale.get(storage_of(tensor))):
            refuse(stale[0])

    def record(
        self,
        key: CallKey,
        inputs: list[Tensor],
        arguments: list[Any],
        labels: list[Label],
        call: Callable[[], Any],
        writes: list[Tensor],
    ) -> tuple[Any, list[Tensor]]:
        """Make the call and tape it. Return its result and the inputs that it wrote to, `writes` among them."""
        before = [(version_of(tensor), tensor.shape, tensor.requires_grad) for tensor in inputs]
        result = call()
        adopted: list[int] = []

        def value_of(index: int) -> _Value:
            value = self._find(inputs[index]) or self._adopted.get(storage_of(inputs[index]))
            if value is None:
                adopted.append(index)
                value = self._adopt((key, -1 - index), inputs[index], len(self.entries))
            return value

        written, reshaped = [], []
        for index, (tensor, (version, shape, requires_grad)) in enumerate(zip(inputs, before, strict=True)):
            if changed := tensor.shape != shape or tensor.requires_grad != requires_grad:
                reshaped.append((index, Spec.of(tensor)))
            if changed or version_of(tensor) != version or any(tensor is target for target in writes):
                self._write(value_of(index), tensor)
                written.append(tensor)

        sharing = {storage_of(tensor): index for index, tensor in enumerate(inputs)}
        families: dict[int, ValueKey] = {}

        def describe(position: int, part: Any) -> Made | Known:
            if not isinstance(part, Tensor):
                return self._locate(part, arguments)
            for index, tensor in enumerate(inputs):
                if part is tensor:
                    return Known("inputs", index)
            self.require(part)
            if value := self._find(part):
                return Known("values", value.key)
            storage = storage_of(part)
            family = value_of(sharing[storage]).family if storage in sharing else (key, position)
            family = families.setdefault(storage, family)
            self._add((key, position), family, part, len(self.entries))
            return Made(Spec.of(part), family, _odd_strides(part))

        skeleton: bytes | str | None
        try:
            skeleton, parts = split_result(result, arguments)
            described = tuple(describe(position, part) for position, part in enumerate(parts))
        except CutError:
            raise
        except UNPICKLABLE as error:  # harmless unless a later chunk must replay the call
            skeleton, described = f"a {type(result).__name__} that cannot be pickled ({error})", ()
        given = numbers_in(arguments), tuple(labels)
        self.entries.append(Entry(key, *given, skeleton, described, tuple(adopted), tuple(reshaped)))
        return result, written

    def replay(self, entry: Entry, inputs: list[Tensor], arguments: list[Any]) -> Any:
        """Rebuild the result of a call that an earlier chunk made."""
        for index in entry.adopted:
            self._catch_up((entry.key, -1 - index), inputs[index])
        for index, spec in entry.reshaped:
            self.stand_ins[id(inputs[index])] = inputs[index], PlaceholderTensor(spec, (entry.key, index))
        made = {at: self._receive((entry.key, at), part) for at, part in enumerate(entry.parts) if type(part) is Made}
        return entry.result(made, inputs=inputs, arguments=arguments, values=self._kept, modules=self._modules)

    def stop_replaying(self) -> None:
        """Drop the stand-ins of received tensors, whose shapes are now right. Placeholders still need theirs."""
        self.stand_ins = {key: pair for key, pair in self.stand_ins.items() if isinstance(pair[0], Placeholder)}

    def offers(self, relays: Callable[[ValueKey], bool]) -> dict[ValueKey, Offer]:
        """Return the live values that this chunk made or changed, and those that it received and `relays`."""
        relayed = set(filter(relays, self.received.values()))
        for value, received, version in self._versions:
            if version_of(received) != version and storage_of(received) not in self._stale:
                self._write(value, received)  # perhaps inside a layer that reached it through an attribute
        offers = {}
        for family, members in self._families.items():
            changed = self.writers.get(family) == self._chunk
            for value in members:
                adopted = value.key[1] < 0
                own = (value.entry is not None and not adopted) or value.key in relayed
                struck_off = value.entry is not None and value.entry >= len(self.entries)
                tensor = value.tensor() if (changed or own) and not struck_off else None
                if tensor is None or isinstance(tensor, Placeholder) or storage_of(tensor) in self._stale:
                    continue
                if adopted:  # the next micro-batch may write to a buffer before this one's has been sent
                    with torch.enable_grad():
                        tensor = tensor.clone()
                offers[value.key] = Offer(tensor, self._chunk)
        return offers

    def results(self) -> list[Callable[[], Tensor | None]]:
        """Return weak references to the tensors that the taped calls have made."""
        return [value.tensor for value in self._by_id.values() if value.key[1] >= 0]

    def _find(self, tensor: Tensor) -> _Value | None:
        value = self._by_id.get(id(tensor))
        return value if value is not None and value.tensor() is tensor else None

    def _add(self, key: ValueKey, family: ValueKey, tensor: Tensor, entry: int | None) -> _Value:
        value = self._by_id[id(tensor)] = _Value(key, family, weakref.ref(tensor), entry)
        self._families[family].append(value)
        return value

    def _adopt(self, key: ValueKey, tensor: Tensor, entry: int | None) -> _Value:
        storage = storage_of(tensor)
        whole = self._kept[key] = self._free.pop(storage) if storage in self._free else base_of(tensor)
        value = self._adopted[storage] = self._add(key, key, whole, entry)
        return value

    def _write(self, value: _Value, tensor: Tensor) -> None:
        """Record an in-place write. Views that crossed a cut separately miss it, so mark them as stale."""
        if packed := self._packed.get(storage_of(tensor)):
            raise UncuttableError(
                f"{call_site()} writes to {describe_origin(packed)} or to a copy of it. The two cannot be told apart, "
                "since it has lost its strides at a cut. Take a `.clone()` and write to that."
            )
        self.writes += 1
        self.writers[value.family] = self._chunk
        for relative in self._families[value.family]:
            other = relative.tensor()
            if other is not None and not isinstance(other, Placeholder) and storage_of(other) != storage_of(tensor):
                self._stale[storage_of(other)] = relative.key, other

    def _current(self, key: ValueKey, family: ValueKey) -> Tensor | None:
        delivery = self._deliveries.get(key)
        return delivery.unpack() if delivery and delivery.as_of >= self.writers.get(family, 0) else None

    def _receive(self, key: ValueKey, made: Made) -> Tensor:
        tensor = self._current(key, made.family)
        if tensor is None:
            tensor = PlaceholderTensor(made.spec, key)
            self._add(key, made.family, tensor, None)
        else:
            self.received[storage_of(tensor)] = key
            if made.strides not in (None, _odd_strides(tensor)):
                self._packed[storage_of(tensor)] = key
            self._versions.append((self._add(key, made.family, tensor, None), tensor, version_of(tensor)))
            if tensor.shape != made.spec.shape or tensor.requires_grad != made.spec.requires_grad:
                self.stand_ins[id(tensor)] = tensor, PlaceholderTensor(made.spec, key)
        self._kept[key] = tensor
        return tensor

    def _catch_up(self, key: ValueKey, tensor: Tensor) -> None:
        """Bring this pass's own copy of an adopted tensor up to date."""
        if isinstance(tensor, Placeholder):
            return
        self._adopt(key, tensor, None)
        if key not in self.writers:
            return
        whole, current = self._kept[key], self._current(key, key)
        if current is None:
            self._stale[storage_of(whole)] = key, whole
            return
        if current.shape != whole.shape:
            whole.data = current.detach()
        elif current.requires_grad and not whole.requires_grad:
            with torch.enable_grad():
                whole.copy_(current)
        else:
            whole.data.copy_(current.detach())
        self.received[storage_of(whole)] = key

    def _locate(self, part: Any, arguments: list[Any]) -> Known:
        for among, places in (("arguments", enumerate(arguments)), ("modules", self._modules.items())):
            for address, candidate in places:
                if candidate is part:
                    return Known(among, address)
        raise TypeError(f"it holds a {type(part).__name__} that is no part of the model")


def _odd_strides(tensor: Tensor) -> tuple[int, ...] | None:
    return None if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_contiguous() else tensor.stride()


def numbers_in(arguments: list[Any]) -> tuple[Any, ...]:
    # NaN is left out because it differs from itself.
    return tuple(argument for argument in arguments if type(argument) in (int, float, bool) and argument == argument)
