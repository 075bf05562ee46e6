"""Say what the installed torch has, and stand in for what releases from 2.9 on may lack."""

import ctypes
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor, UntypedStorage

HAS_GRADIENT_TYPES = hasattr(Tensor, "grad_dtype")
# Without this, a split backward cannot tell an input that was saved from one that is to be recomputed.
SHOWS_SAVING_HOOKS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
# Whether torch's own references to a tensor add one to its Python object's count.
COUNTS_OWN_REFERENCES = torch.__version__ >= "2.10"
# The autograd Function by which a checkpoint saves its inputs, where there is one. It computes nothing.
INPUT_SAVER = getattr(torch.utils.checkpoint, "_NoopSaveInputs", None)

_IS_RENAMED = hasattr(dist, "all_gather_single")
ALL_GATHER = "all_gather_single" if _IS_RENAMED else "all_gather_into_tensor"
REDUCE_SCATTER = "reduce_scatter_single" if _IS_RENAMED else "reduce_scatter_tensor"
FUNCTIONAL_ALL_GATHER = "all_gather_single" if _IS_RENAMED else "all_gather_tensor"

# The words of a StorageImpl after its virtual table and its counts: the memory's four, its size, flags, the allocator.
_WORDS, _OFFSET, _SIZE = ctypes.c_uint64 * 7, 16, 4


def _swap_words(first: UntypedStorage, second: UntypedStorage) -> None:
    """Do what `_swap_data_ptr_` does. The releases that lack it have one layout, which each call checks."""
    one, other = (_WORDS.from_address(storage._cdata + _OFFSET) for storage in (first, second))
    if (one[_SIZE], other[_SIZE]) != (first.nbytes(), second.nbytes()):
        raise RuntimeError(f"Lockstep cannot move a storage's memory in torch {torch.__version__}. Use 2.13 or later.")
    one[:], other[:] = [*other], [*one]


swap_memory: Any = getattr(UntypedStorage, "_swap_data_ptr_", _swap_words)
