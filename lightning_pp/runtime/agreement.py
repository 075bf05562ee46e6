"""Let every stage of a replica run a step on the module as its last stage has it.

Each stage is a process, which builds the module and runs the hooks for itself. So they part where a tensor is drawn
with no seed, or a hook sets something on rank 0 alone. The last stage sends along with each batch what has changed
among its numbers, and digests of the tensors that have. Another stage takes over the buffers, `requires_grad` and the
optimizers' settings for good. Its own attributes give way only for the step, since hooks may keep their books there.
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

from lightning_pp.partition.layers import METRICS
from lightning_pp.runtime.ranks import Ranks
from lightning_pp.runtime.weights import Weights
from lightning_pp.torch_private import BUFFERS, PARAMETERS, no_overrides, version_of

Key = tuple[str | int, str | int, str]  # a module's name or an optimizer's number, where in it, and a name there
_ATTRIBUTE, _TRAINED, _MISSING = "attribute", "trained", object()
_NUMBERS = frozenset((bool, int, float, np.float32, np.float64, np.int64, np.bool_))
_ARRAYS = frozenset((Tensor, np.ndarray))
_SAMPLE = 2**18  # elements of a tensor that its digest covers, evenly spaced


class News(NamedTuple):
    numbers: dict[Key, Any]
    gone: list[Key]
    digests: dict[Key, Any]


class _Mark(NamedTuple):
    value: weakref.ref[Any]
    version: int


class Agreement:
    """Every method is called alike on the stages of a replica."""

    def __init__(self, weights: Weights, ranks: Ranks, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        self._weights, self._ranks, self._optimizers = weights, ranks, optimizers
        self._numbers: dict[Key, Any] = {}  # the last stage's
        self._tensors: dict[Key, Any] = {}  # likewise, where this stage's attribute differs
        self._marks: dict[Key, _Mark] = {}  # on the last stage, as the latest batch has left its tensors
        self._modules: dict[Any, nn.Module] = {}
        self._own_numbers: dict[Key, Any] = {}
        self._own_tensors: dict[Key, Any] = {}

    def read(self) -> News | None:
        """Before a batch. The last stage returns what to send with it."""
        if self._ranks.stages == 1:
            return None
        self._modules = {n: m for n, m in self._weights.root.named_modules() if not isinstance(m, METRICS)}
        self._own_numbers, self._own_tensors = self._read_numbers(), self._read_tensors()
        if not self._ranks.is_last:
            return None
        before, now = self._numbers, self._own_numbers
        numbers = {} if before == now else {key: v for key, v in now.items() if before.get(key, _MISSING) is not v}
        digests = {
            key: _digest(value) for key, value in self._own_tensors.items() if not self._is_as_marked(key, value)
        }
        self._numbers = now
        return News(numbers, list(before.keys() - now.keys()) if numbers or len(before) != len(now) else [], digests)

    @contextlib.contextmanager
    def following(self, news: News | None) -> Iterator[None]:
        """Around the batch."""
        if news is not None and news.digests:
            self._fetch_tensors(news.digests)
        if news is not None and not self._ranks.is_last:
            self._numbers.update(news.numbers)
            for key in news.gone:
                del self._numbers[key]
        shadows = self._take_over() if news is not None and not self._ranks.is_last else []
        try:
            yield
        finally:
            for key, own, value, version in shadows:
                space = vars(self._modules[key[0]])
                if space.get(key[2]) is not value or _version(value) != version:  # the step has made them alike
                    self._tensors.pop(key, None)
                elif own is _MISSING:
                    del space[key[2]]
                else:
                    space[key[2]] = own
            if news is not None and self._ranks.is_last:
                self._marks = {key: _Mark(weakref.ref(v), _version(v)) for key, v in self._read_tensors().items()}
            self._own_tensors = {}

    def _take_over(self) -> list[tuple[Key, Any, Any, int]]:
        """Return the attributes that have given way."""
        own, shadows = self._own_numbers, []
        differing = (
            {} if own == self._numbers else {k: v for k, v in self._numbers.items() if own.get(k, _MISSING) != v}
        )
        for key, value in (differing | self._tensors).items():
            owner, place, name = key
            if place == _ATTRIBUTE and owner in self._modules:
                space = vars(self._modules[owner])
                shadows.append((key, space.get(name, _MISSING), value, _version(value)))
                space[name] = value
            elif key in own and place == _TRAINED:
                getattr(self._modules[owner], name).requires_grad_(value)
            elif key in own:
                self._optimizers()[int(owner)].param_groups[int(place)][name] = value
        return shadows

    def _fetch_tensors(self, digests: dict[Key, Any]) -> None:
        ranks, own, last = self._ranks, self._own_tensors, self._ranks.last_stage
        for stage in range(last):
            keys = (
                [k for k, d in digests.items() if k not in own or _digest(own[k]) != d] if ranks.stage == stage else []
            )
            keys = self._weights.pass_on(keys, stage, last) or keys
            values = (
                self._weights.pass_on([own[key] for key in keys] if ranks.is_last else [], last, stage) if keys else []
            )
            if ranks.stage == stage:
                self._tensors = {key: value for key, value in self._tensors.items() if key not in digests}
                for key, value in zip(keys, values, strict=True):
                    if key[1] == _ATTRIBUTE:
                        self._tensors[key] = value
                    elif key in own:
                        own[key].data = value.detach()

    def _read_numbers(self) -> dict[Key, Any]:
        found: dict[Key, Any] = {}
        with no_overrides():
            for owner, module in self._modules.items():
                found.update({(owner, _ATTRIBUTE, n): v for n, v in vars(module).items() if type(v) in _NUMBERS})
                found.update(
                    {
                        (owner, _TRAINED, n): p.requires_grad
                        for n, p in vars(module)[PARAMETERS].items()
                        if p is not None
                    }
                )
        for number, optimizer in enumerate(self._optimizers()):
            for at, group in enumerate(optimizer.param_groups):
                found.update({(number, at, name): v for name, v in group.items() if type(v) in _NUMBERS})
        return found

    def _read_tensors(self) -> dict[Key, Any]:
        """A buffer that only one stage keeps is left out, and so is a tensor that is being trained."""
        found: dict[Key, Any] = {}
        for owner, module in self._modules.items():
            found.update(
                {(owner, _ATTRIBUTE, n): v for n, v in vars(module).items() if type(v) in _ARRAYS and _is_plain(v)}
            )
            for name, buffer in vars(module)[BUFFERS].items():
                if (
                    type(buffer) is Tensor
                    and _is_plain(buffer)
                    and not self._weights.is_ghosted(f"{owner}.{name}".lstrip("."))
                ):
                    found[owner, BUFFERS, name] = buffer
        return found

    def _is_as_marked(self, key: Key, value: Any) -> bool:
        mark = self._marks.get(key)
        return mark is not None and mark.value() is value and mark.version == _version(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    return value.layout is torch.strided and not (
        value.is_meta or value.is_nested or value.is_quantized or value.requires_grad
    )


def _version(value: Any) -> int:
    return version_of(value) if isinstance(value, Tensor) else 0


def _digest(value: Any) -> tuple[Any, ...]:
    flat = value.reshape(-1)
    sample = flat[:: len(flat) // _SAMPLE + 1 | 1]
    if isinstance(sample, Tensor):
        sample = sample.cpu().resolve_conj().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    return tuple(value.shape), str(value.dtype), zlib.crc32(sample.tobytes())
