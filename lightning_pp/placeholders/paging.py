"""Let code use more weights than fit in memory, by loading each tensor just before an operator needs it.

A storage that is paged out has a size of zero but stays the same object. So its views, and the tensors that autograd
has saved, come back with it.
"""

import contextlib
import ctypes
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from lightning_pp._compat import torch_internals
from lightning_pp._compat.torch_internals import no_overrides, storage_of, unobserved
from lightning_pp.utilities.call_sites import Author, author_of
from lightning_pp.utilities.trees import tensors_in

RESIDENT = 32 * 2**20  # bytes that stay in memory
SMALLEST = 2**17  # bytes. Norm weights stay, since compiled extensions read them without an operator.

# These hand out the memory itself, with no operator to show when it is read or written.
_RAW = {Tensor.tolist, Tensor.numpy, Tensor.data_ptr, Tensor.__array__, Tensor.__dlpack__, Tensor.__deepcopy__}
_RAW |= {Tensor.__reduce_ex__, Tensor.share_memory_, Tensor.apply_, Tensor.__repr__, Tensor.__format__}


def trim_heap() -> None:
    """Return freed memory to the system. glibc keeps it, and small objects fragment it so that no large tensor fits."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def is_big_parameter(tensor: Tensor) -> bool:
    """Buffers and small parameters are never paged out, and are on every rank until there is a plan."""
    return isinstance(tensor, nn.Parameter) and tensor.nbytes >= SMALLEST


@dataclass
class _Page:
    storage: weakref.ref[UntypedStorage]
    size: int
    load: Callable[[], Tensor]  # returns a tensor that fills the storage


class Pager(torch_internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._pages: dict[int, _Page] = {}  # by storage
        self._resident: OrderedDict[int, int] = OrderedDict()  # sizes, least recently used first
        self._freed = 0  # bytes, since the heap was trimmed

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _RawAccess(self), self:
            yield

    def add(self, tensor: Tensor, load: Callable[[], Tensor], has_values: bool) -> None:
        key, storage = storage_of(tensor), tensor.untyped_storage()
        self._pages[key] = _Page(weakref.ref(storage, lambda _: self._forget(key)), storage.nbytes(), load)
        if has_values:
            self._resident[key] = storage.nbytes()
        else:
            storage.resize_(0)

    def is_out(self, tensor: Tensor) -> bool:
        return (key := storage_of(tensor)) in self._pages and key not in self._resident

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Load the tensors and stop paging them, since they are about to differ from what `load` gives."""
        for key in map(storage_of, tensors):
            self._bring([key])
            self._forget(key)

    def keep_all(self) -> None:
        for key in list(self._pages):
            self._bring([key])
            self._forget(key)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.detach.default:
            return op(*args, **kwargs)
        inputs = tensors_in(*args, kwargs)
        with no_overrides():
            self._bring(list(map(storage_of, inputs)))
            return self.run(op, inputs, args, kwargs)

    def run(self, op: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        for tensor in tensors_in(torch_internals.written_arguments(op, args, kwargs)):
            self._forget(storage_of(tensor))
        return op(*args, **kwargs)

    def _forget(self, key: int) -> None:
        self._pages.pop(key, None)
        self._resident.pop(key, None)

    def _bring(self, keys: list[int]) -> None:
        wanted = {key: self._pages[key] for key in keys if key in self._pages}
        missing = {key: page for key, page in wanted.items() if key not in self._resident}
        for key, page in wanted.items():
            self._resident[key] = page.size
            self._resident.move_to_end(key)
        while (
            self._resident
            and sum(self._resident.values()) > RESIDENT
            and (key := next(iter(self._resident))) not in wanted
        ):
            self._freed += self._resident.pop(key)
            if (storage := self._pages[key].storage()) is not None:
                storage.resize_(0)
        if self._freed > 2**25:
            self._freed = 0
            trim_heap()
        for page in missing.values():
            with unobserved(), no_overrides(), torch.no_grad():
                values, storage = page.load(), page.storage()
                assert storage is not None
                storage.resize_(page.size)
                values.new_empty(0, device=storage.device).set_(storage).view(values.shape).copy_(values)


class _RawAccess(TorchFunctionMode):
    def __init__(self, pager: Pager) -> None:
        super().__init__()
        self._pager = pager

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _RAW or (
            function is Tensor.untyped_storage and author_of(sys._getframe(1).f_code.co_filename) > Author.OURS
        ):
            self._pager.keep(args[:1])
        return function(*args, **kwargs or {})
