"""Let code use more tensors than fit in memory, by loading each just before an operator needs it.

A storage that is paged out has a size of zero but stays the same object. So its views, and the tensors that autograd
has saved, come back with it.
"""

import contextlib
import ctypes
import math
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from lightning_pp._compat import torch_internals
from lightning_pp._compat.patching import patched
from lightning_pp._compat.torch_internals import no_overrides, storage_of, unobserved
from lightning_pp.utilities.call_sites import Author, author_of
from lightning_pp.utilities.memory import is_plain
from lightning_pp.utilities.trees import tensors_in

RESIDENT = 32 * 2**20  # bytes that stay in memory
SMALLEST = 2**17  # bytes. Norm weights stay, since compiled extensions read them without an operator.

# These hand out the memory itself, with no operator to show when it is read or written.
_RAW = {Tensor.tolist, Tensor.numpy, Tensor.data_ptr, Tensor.__array__, Tensor.__dlpack__, Tensor.__deepcopy__}
_RAW |= {Tensor.__reduce_ex__, Tensor.share_memory_, Tensor.apply_, Tensor.__repr__, Tensor.__format__}
_RAW |= {Tensor.__cuda_array_interface__.__get__}  # type: ignore[attr-defined]


def trim_heap() -> None:
    """Return freed memory to the system. glibc keeps it, and small objects fragment it so that no large tensor fits."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def is_big_parameter(tensor: Tensor) -> bool:
    """Buffers and small parameters are never paged out, and are on every rank until there is a plan."""
    return isinstance(tensor, nn.Parameter) and tensor.nbytes >= SMALLEST


def can_spill(tensor: Tensor) -> bool:
    return is_plain(tensor) and not tensor.is_cpu and tensor.untyped_storage().resizable()


@dataclass
class _Page:
    storage: weakref.ref[UntypedStorage]
    size: int
    load: Callable[[], Tensor] | None  # returns a tensor that fills the storage; None if only the storage has them


class Pager(torch_internals.TorchDispatchMode):
    supports_higher_order_operators = True
    _recent = 0  # how many of the latest storages stay in memory whatever the budget

    def __init__(self, budget: float | None = None) -> None:
        """`budget` is the number of bytes that stay in memory."""
        super().__init__()
        self._budget, self._used = RESIDENT if budget is None else budget, 0
        self._pages: dict[int, _Page] = {}  # by storage
        self._resident: OrderedDict[int, int] = OrderedDict()  # sizes, least recently used first
        self._saved: list[int] = []  # the storages of the latest autograd Function in a backward, which stay
        self._freed = 0  # bytes, since the heap was trimmed

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        def saved_tensors(node: Any) -> Any:  # an autograd Function may give them to a compiled extension
            self._saved = list(map(storage_of, tensors_in(saved := stock.__get__(node))))
            self._bring(self._saved)
            return saved

        stock: Any = BackwardCFunction.saved_tensors
        with patched([(BackwardCFunction, "saved_tensors", property(saved_tensors))]), _RawAccess(self), self:
            yield

    def add(self, tensor: Tensor, load: Callable[[], Tensor] | None, has_values: bool, size: int = 0) -> None:
        """Page the tensor's storage. Give its `size` in bytes if it is paged out already."""
        key, storage = storage_of(tensor), tensor.untyped_storage()
        self._forget(key)
        self._pages[key] = _Page(weakref.ref(storage, lambda _: self._forget(key)), size or storage.nbytes(), load)
        if has_values:
            self._resident[key] = storage.nbytes()
            self._used += storage.nbytes()
        else:
            storage.resize_(0)

    @property
    def pages(self) -> int:
        return len(self._pages)

    def is_out(self, tensor: Tensor) -> bool:
        return (key := storage_of(tensor)) in self._pages and key not in self._resident

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Load the tensors and stop paging them, since they are about to differ from what `load` gives."""
        for key in map(storage_of, tensors):
            self._bring([key])
            self._forget(key)

    def drop(self, tensor: Tensor) -> None:
        """Stop paging a tensor whose values are no longer needed."""
        self._forget(storage_of(tensor))

    def keep_all(self) -> None:
        self._budget = math.inf
        for key in list(self._pages):
            self._bring([key])
            self._forget(key)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.detach.default:
            return op(*args, **kwargs)
        inputs = tensors_in(*args, kwargs)
        with no_overrides():
            self._bring(list(map(storage_of, _with_inner(inputs))))
            return self.run(op, inputs, args, kwargs)

    def run(self, op: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        for tensor in tensors_in(torch_internals.written_arguments(op, args, kwargs)):
            self._forget(storage_of(tensor))
        return op(*args, **kwargs)

    def _forget(self, key: int) -> None:
        self._pages.pop(key, None)
        self._used -= self._resident.pop(key, 0)

    def _bring(self, keys: list[int]) -> None:
        """Make room for the storages and load them. If that runs out of memory, no values are lost."""
        wanted = {key: self._pages[key] for key in keys if key in self._pages}
        missing = {key: page for key, page in wanted.items() if key not in self._resident}
        for key in (key for key in (*self._saved, *wanted) if key in self._resident):
            self._resident.move_to_end(key)
        room = self._budget - sum(page.size for page in missing.values())
        staying = self._recent + sum(key in self._resident for key in {*self._saved, *wanted})
        while self._used > room and len(self._resident) > staying:
            self._page_out(page := self._pages[key := next(iter(self._resident))])
            self._used, self._freed = self._used - self._resident.pop(key, 0), self._freed + page.size
        if self._freed > 2**25:
            self._freed = 0
            trim_heap()
        for key, page in missing.items():
            with unobserved(), no_overrides(), torch.no_grad():
                assert page.load is not None
                values, storage = page.load(), page.storage()
                assert storage is not None
                storage.resize_(page.size)
                values.new_empty(0, device=storage.device).set_(storage).view(values.shape).copy_(values)
            self._resident[key], self._used = page.size, self._used + page.size

    def _page_out(self, page: _Page) -> None:
        if (storage := page.storage()) is not None:
            if page.load is None:
                with unobserved(), no_overrides():
                    page.load = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu().detach
            storage.resize_(0)


class Spiller(Pager):
    """This pager also takes on what operators make on a GPU, and keeps it in host memory while it is paged out."""

    _recent = 3  # a compiled extension reads its inputs without an operator, and those are nearly always new

    def run(self, op: Any, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        written = [t for t in tensors_in(torch_internals.written_arguments(op, args, kwargs)) if self._has(t)]
        result, given = op(*args, **kwargs), set(map(storage_of, inputs))
        outputs = tensors_in(result)
        # A sparse tensor hides its parts, so a later operator on it would not bring them back.
        if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in (*inputs, *outputs)):
            self.keep(_with_inner(inputs))
            return result
        for tensor in (*written, *(t for t in outputs if storage_of(t) not in given)):
            if can_spill(tensor) and (tensor.untyped_storage().nbytes() >= SMALLEST or self._has(tensor)):
                self.add(tensor, None, has_values=True)
        return result

    def _has(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._pages


def _with_inner(tensors: list[Tensor]) -> list[Tensor]:
    """Add the tensors that subclasses wrap, as jagged and float8 tensors do."""
    wrappers: list[Any] = [tensor for tensor in tensors if hasattr(type(tensor), "__tensor_flatten__")]
    inner = [getattr(wrapper, name) for wrapper in wrappers for name in wrapper.__tensor_flatten__()[0]]
    return tensors + _with_inner(tensors_in(inner)) if inner else tensors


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
