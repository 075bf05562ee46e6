"""Make every stage of a replica run a step with the last stage's state of the module.

Each stage is a process that builds the module and runs the hooks for itself. So the stages diverge where a tensor is
drawn with no seed, or a hook sets something only on rank 0. With each batch, the last stage therefore sends its changed
numbers and small tensors, and digests of its changed large tensors.

The other stages adopt the buffers, `requires_grad` and the optimizers' settings permanently. Their attributes are
overridden only during the step, since hooks may keep their own state there. A stage keeps its own changes to a layer
that it holds and the last stage does not, since the last stage never sees that layer's gradients.
"""

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_pp._compat.torch_internals import BUFFERS, NEVER_SET, PARAMETERS, no_overrides, version_of
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.parameters.placement import Weights
from lightning_pp.placeholders.tensors import local_device
from lightning_pp.state.backups import Witness
from lightning_pp.utilities.layers import METRICS
from lightning_pp.utilities.memory import flat_bytes, host_bytes, is_dense

Key = tuple[str | int, str | int, str]  # a module's name or an optimizer's number, where in it, and a name there
_ATTRIBUTE, _TRAINED, _MISSING = "attribute", "trained", object()
_NUMBERS = frozenset((bool, int, float, type(None), np.float32, np.float64, np.int64, np.bool_))
_ARRAYS = frozenset((Tensor, np.ndarray))
_SMALL = 2**14  # bytes. A larger tensor is read only when it is another object, or its version counter has moved.
_SAMPLE = 2**18  # elements of a large tensor that its digest covers, evenly spaced


class News(NamedTuple):
    values: dict[Key, Any]
    gone: list[Key]
    digests: dict[Key, Any]


class _Small(NamedTuple):
    """This holds a small tensor or array as bytes, so that it can be compared and sent like a number."""

    shape: tuple[int, ...]
    dtype: Any
    device: str | None  # None for an array
    content: bytes

    @staticmethod
    def of(value: Any, content: Any) -> "_Small":
        if isinstance(value, Tensor):
            return _Small(tuple(value.shape), value.dtype, value.device.type, bytes(host_bytes(content)))
        return _Small(value.shape, value.dtype, None, value.tobytes())

    def unpacked(self) -> Any:
        if self.device is None:
            return np.frombuffer(self.content, self.dtype).reshape(self.shape).copy()
        flat = torch.frombuffer(bytearray(self.content), dtype=self.dtype)
        return flat.view(self.shape).to(local_device(self.device))


class Agreement:
    """All stages of a replica must call the same methods in the same order."""

    def __init__(self, weights: Weights, ranks: Ranks, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        self._weights, self._ranks, self._optimizers = weights, ranks, optimizers
        self._modules: dict[Any, nn.Module] = {}
        self._own: dict[Key, Any] = {}  # this stage's numbers and small tensors
        self._last_stages: dict[Key, Any] = {}  # the last stage's numbers and small tensors
        self._large: dict[Key, Any] = {}
        self._fetched: dict[Key, Any] = {}  # the last stage's large attributes, where they differ
        self._marks: dict[Key, tuple[weakref.ref[Any], Any]] = {}  # each large tensor's version after the latest batch
        self._witnessed: dict[Key, tuple[Witness, _Small]] = {}  # the small tensors on the device, as last read
        self._changed: set[Key] = set()  # what has changed on this stage since the previous batch
        self._standing: set[Key] = set()  # the keys for which this stage keeps its own value

    @property
    def has_own_values(self) -> bool:
        """Whether this stage keeps a change to one of its layers that the last stage has not made."""
        return bool(self._standing)

    def read(self) -> News | None:
        """Read the module's state before a batch. On the last stage, return the changes to send with the batch."""
        if self._ranks.stages == 1:
            return None
        self._modules = {n: m for n, m in self._weights.root.named_modules() if not isinstance(m, METRICS)}
        before, (small, self._large) = self._own, self._read_tensors()
        now = self._own = self._read_numbers() | self._packed(small)
        values = {} if before == now else {key: v for key, v in now.items() if before.get(key, _MISSING) != v}
        large = [key for key, value in self._large.items() if not self._is_as_marked(key, value)]
        self._changed = {*values, *large} if before else set()
        if not self._ranks.is_last:
            return None
        gone = list(before.keys() - now.keys()) if values or len(before) != len(now) else []
        return News(values, gone, {key: _digest(self._large[key]) for key in large})

    @contextlib.contextmanager
    def following(self, news: News | None) -> Iterator[None]:
        """Enter this around a batch, to run it with the last stage's values."""
        if news is None:
            yield
            return
        if not self._ranks.is_last:
            self._take_in(news)
        if news.digests:
            self._fetch_large(news.digests)
        shadows = [] if self._ranks.is_last else self._take_over()
        try:
            yield
        finally:
            for key, own, value, version in shadows:
                space = vars(self._modules[key[0]])
                if space.get(key[2]) is not value or _state_of(value) != version:  # the step has set it on every stage
                    self._fetched.pop(key, None)
                elif own is _MISSING:
                    del space[key[2]]
                else:
                    space[key[2]] = own
            large, self._large = self._read_tensors()[1] if self._large else {}, {}
            self._marks = {key: (weakref.ref(value), _version(value)) for key, value in large.items()}

    def _take_in(self, news: News) -> None:
        self._last_stages.update(news.values)
        for key in news.gone:
            del self._last_stages[key]
        self._standing -= {*news.values, *news.digests}
        for key in self._changed:
            is_apart = key in self._large or self._own[key] != self._last_stages.get(key, _MISSING)
            if is_apart and key[1] != _TRAINED and self._holds_alone(key[0]):
                self._standing.add(key)
                self._fetched.pop(key, None)

    def _holds_alone(self, owner: str | int) -> bool:
        """Return whether this stage has some of the module's parameters, and the last stage has none."""
        names = (
            [name for name, _ in self._modules[owner].named_parameters(str(owner))] if owner in self._modules else []
        )
        stages = {stage for name in names for stage in self._weights.holders_of(name)}
        return self._ranks.stage in stages and self._ranks.last_stage not in stages

    def _take_over(self) -> list[tuple[Key, Any, Any, Any]]:
        """Apply the last stage's values. Return the overridden attributes, so that they can be restored."""
        own, theirs, shadows = self._own, self._last_stages, []
        keys = (
            [] if own == theirs else [k for k, v in theirs.items() if own.get(k, _MISSING if v is not None else v) != v]
        )
        differing = {key: theirs[key] for key in keys if key not in self._standing}
        for key, value in (differing | self._fetched).items():
            (owner, place, name), value = key, value.unpacked() if type(value) is _Small else value
            if place == _ATTRIBUTE and owner in self._modules:
                space = vars(self._modules[owner])
                shadows.append((key, space.get(name, _MISSING), value, _state_of(value)))
                space[name] = value
            elif key in own:
                self._replace(key, value)
                own[key] = theirs[key]
        return shadows

    def _replace(self, key: Key, value: Any) -> None:
        owner, place, name = key
        if place == _TRAINED:
            vars(self._modules[owner])[PARAMETERS][name].requires_grad_(value)
        elif place == BUFFERS:
            vars(self._modules[owner])[BUFFERS][name].data = value
        else:
            self._optimizers()[int(owner)].param_groups[int(place)][name] = value

    def _fetch_large(self, digests: dict[Key, Any]) -> None:
        ranks, own, last, pass_on = self._ranks, self._large, self._ranks.last_stage, self._weights.pass_on
        for stage in range(last):
            given = digests.items() if ranks.stage == stage else ()
            keys = [k for k, d in given if k not in self._standing and (k not in own or _digest(own[k]) != d)]
            keys = pass_on(keys, stage, last) or keys
            values = pass_on([own[key] for key in keys] if ranks.is_last else [], last, stage) if keys else []
            if ranks.stage == stage:
                self._fetched = {key: value for key, value in self._fetched.items() if key not in digests}
                for key, value in zip(keys, values, strict=True):
                    if key[1] == _ATTRIBUTE:
                        self._fetched[key] = value
                    elif key in own:
                        self._replace(key, value)

    def _read_numbers(self) -> dict[Key, Any]:
        found: dict[Key, Any] = {}
        with no_overrides():
            for owner, module in self._modules.items():
                space = vars(module)
                found.update(
                    {(owner, _ATTRIBUTE, n): v for n, v in space.items() if type(v) in _NUMBERS and n not in NEVER_SET}
                )
                found.update(
                    {(owner, _TRAINED, n): p.requires_grad for n, p in space[PARAMETERS].items() if p is not None}
                )
        for number, optimizer in enumerate(self._optimizers()):
            for at, group in enumerate(optimizer.param_groups):
                found.update({(number, at, name): v for name, v in group.items() if type(v) in _NUMBERS})
        return found

    def _read_tensors(self) -> tuple[dict[Key, Any], dict[Key, Any]]:
        """Return the small and the large tensors and arrays, without the buffers that only their own stages keep."""
        small: dict[Key, Any] = {}
        large: dict[Key, Any] = {}
        for owner, module in self._modules.items():
            found = [
                ((owner, _ATTRIBUTE, name), value) for name, value in vars(module).items() if type(value) in _ARRAYS
            ]
            for name, buffer in vars(module)[BUFFERS].items():
                if type(buffer) is Tensor and not self._weights.is_local_only(f"{owner}.{name}".lstrip(".")):
                    found.append(((owner, BUFFERS, name), buffer))
            for key, value in found:
                if _is_plain(value):
                    (small if value.nbytes <= _SMALL else large)[key] = value
        return small, large

    def _packed(self, values: dict[Key, Any]) -> dict[Key, _Small]:
        """Convert the values to bytes. The device is read once, and only if a tensor there may have changed."""
        on_device = {key: value for key, value in values.items() if isinstance(value, Tensor) and not value.is_cpu}
        known = {k: entry for k, entry in self._witnessed.items() if k in on_device and entry[0].vouches_for(values[k])}
        unread = {key: flat_bytes(tensor) for key, tensor in on_device.items() if key not in known}
        parts = torch.cat(list(unread.values())).cpu().split(list(map(len, unread.values()))) if unread else ()
        read = dict(zip(unread, parts, strict=True))
        packed = {k: known[k][1] if k in known else _Small.of(v, read.get(k, v)) for k, v in values.items()}
        # Quantisers resize their buffers, which CUDA cannot do to memory that is copied on write.
        fixed = (key for key in read if not type(self._modules[key[0]]).__module__.startswith("torch.ao."))
        self._witnessed = known | {key: (Witness(values[key]), packed[key]) for key in fixed}
        return packed

    def _is_as_marked(self, key: Key, value: Any) -> bool:
        reference, version = self._marks.get(key, (None, 0))
        return reference is not None and reference() is value and version == _version(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > 0 and not value.dtype.hasobject
    return is_dense(value) and not value.requires_grad and value.numel() > 0


def _version(value: Any) -> Any:
    """Return a tensor's version counter. An array has none, so a sample of its elements is used."""
    return version_of(value) if isinstance(value, Tensor) else value.flat[:: value.size // 1024 + 1].tobytes()


def _state_of(value: Any) -> Any:
    return _version(value) if type(value) in _ARRAYS else None


def _digest(value: Any) -> tuple[Any, ...]:
    flat = value.reshape(-1)
    sample = flat[:: len(flat) // _SAMPLE + 1 | 1]
    content = host_bytes(sample) if isinstance(sample, Tensor) else sample.tobytes()
    return tuple(value.shape), str(value.dtype), zlib.crc32(content)
