"""An "nccl" backend that carries its data over gloo, under the strictest rules that NCCL allows.

- A device runs one operation at a time, in launch order across all communicators, and a send ends only when it has been
  received. There are no tags. `torch.cuda.synchronize` waits for them all.
- A result holds garbage until its `wait`, and a send fails if its tensor has changed by then.
- A communicator connects when it is first used, which blocks the host. One that is bound to a device connects at once,
  by a split in which every rank of the world must take part.
"""

import contextlib
import ctypes
import functools
import os
import queue
import threading
import warnings
from concurrent.futures import Future
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from emulation import library

# Each operator, and whether its first argument holds garbage while it runs.
_OPERATORS = {
    **dict.fromkeys(("send", "broadcast_", "barrier", "reduce_", "gather_"), False),
    **dict.fromkeys(("recv_", "allreduce_", "alltoall_base_"), True),
    **dict.fromkeys(("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"), True),
    **dict.fromkeys(("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"), True),
}
_overrides = torch.library.Library("c10d", "IMPL")
_communicators, _unfinished, _groups = [], [], []
launches, splits = [], []  # what this process has launched, and the splits that it has joined


class Stream:
    """Kernels run at once, so a stream only tells where an operation was launched from."""

    def __init__(self, *args, **options):
        pass

    def record_event(self):
        return torch.cuda.Event()

    wait_stream = wait_event = synchronize = lambda self, *args: None


class Launch(NamedTuple):
    operator: str
    size: int  # bytes
    stream: Stream


_streams = [Stream()]


def current_stream(device=None):
    return _streams[-1]


@contextlib.contextmanager
def on_stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


def synchronize(device=None):
    for work in list(_unfinished):
        work.wait()


class Work(dist.Work):
    def __init__(self, done, pairs, is_send):
        """`pairs` has each of the operation's results on the device, with the copy that gloo works on."""
        super().__init__()
        self._done, self._pairs, self._is_send = done, pairs, is_send
        _unfinished.append(self)

    def wait(self, timeout=None):
        pairs, self._pairs = self._pairs, None
        if pairs is not None:
            _unfinished.remove(self)
            self._done.result()
            with _unobserved():
                for tensor, copy in pairs:
                    if not self._is_send:
                        ctypes.memmove(_address(tensor), _address(copy), tensor.nbytes)
                    elif _content(tensor) != _content(copy):
                        raise RuntimeError("A tensor was changed while it was being sent.")
        return True

    def get_future(self):
        """DDP asks for this. Nothing else would complete the future, so wait here."""
        future, results = torch.futures.Future(), [tensor for tensor, _ in self._pairs or ()]
        self.wait()
        future.set_result(results)
        return future


class Communicator(dist.ProcessGroupGloo):
    """This stands for ProcessGroupNCCL. Its base class only makes it a backend, and carries nothing."""

    Options = SimpleNamespace
    supports_splitting, options = True, None

    def __init__(self, store, rank, size, options):
        super().__init__(dist.HashStore(), 0, 1, options._timeout)
        self.options, self._store, self._rank, self._size, self._connections = options, store, rank, size, {}
        _communicators.append(self)  # torch keeps only the C++ part

    def _set_sequence_number_for_group(self):
        pass

    def eager_connect_single_device(self, device):
        if parent := getattr(self.options, "split_from", None):
            parent.perform_nocolor_split(device)
        self.connection()

    def perform_nocolor_split(self, device):
        splits.append(self)
        self.connection().barrier().wait()

    def connection(self, peer=None):
        """Return the gloo group of all members or, given a peer, of those two alone."""
        members = tuple(range(self._size) if peer is None else sorted((self._rank, peer)))
        if members not in self._connections:
            store, place = dist.PrefixStore(f"{members}/", self._store), (members.index(self._rank), len(members))
            group = self._connections[members] = dist.ProcessGroup(store, *place)
            kind = dist.ProcessGroup.BackendType.GLOO
            group._set_default_backend(kind)
            group._register_backend(
                torch.device("cpu"), kind, dist.ProcessGroupGloo(store, *place, self.options._timeout)
            )
        return self._connections[members]

    def rank_in_pair(self, peer):
        return int(peer > self._rank)


def install():
    c10d.ProcessGroupNCCL = Communicator
    c10d.is_nccl_available = dist.is_nccl_available = lambda: True
    dist.batch_isend_irecv = _launch_together
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP would time itself with CUDA events
    with warnings.catch_warnings():  # that a kernel is replaced
        warnings.simplefilter("ignore")
        for name in _OPERATORS:
            _overrides.impl(name, functools.partial(_launch, name), "CUDA", allow_override=True)
    os.register_at_fork(after_in_child=_device_queue.cache_clear)


def _launch(name, *arguments):
    operator, at = getattr(torch.ops.c10d, name).default, [type(a) for a in arguments].index(torch.ScriptObject)
    tensors, group, rest = arguments[:at], dist.ProcessGroup.unbox(arguments[at]), arguments[at + 1 :]
    communicator = group._get_backend(torch.device("cuda"))
    is_paired = name in ("send", "recv_")
    if isinstance(communicator, Communicator):
        group = communicator.connection(rest[0] if is_paired else None)
        rest = (communicator.rank_in_pair(rest[0]), 0) if is_paired else rest
    elif is_paired:
        raise RuntimeError("gloo cannot send or receive a GPU's tensors.")
    averages = name == "allreduce_" and rest[0].op() == int(dist.ReduceOp.AVG)
    with _unobserved():
        copies, results = tree_map_only(torch.Tensor, _on_host, tensors), tree_leaves(tensors[0])
        for tensor in results if _OPERATORS[name] else ():
            ctypes.memset(_address(tensor), 255, tensor.nbytes)
        launches.append(Launch(name, sum(tensor.nbytes for tensor in results), current_stream()))
    done = Future()
    if averages and not results[0].is_floating_point():
        operator = _integer_average
    operation = functools.partial(operator, *copies, group.boxed(), *rest), done
    _groups[-1].append(operation) if _groups else _device_queue().put([operation])
    work = Work(done, list(zip(results, tree_leaves(copies[0]), strict=True)), name == "send").boxed()
    return (tensors[0], work) if len(getattr(torch.ops.c10d, name).default._schema.returns) == 2 else work


def _integer_average(tensors, boxed_group, *options):
    """Gloo has none, and NCCL's rounds towards zero."""
    group = dist.ProcessGroup.unbox(boxed_group)
    (work := group.allreduce(tensors)).wait()
    for tensor in tensors:
        tensor.div_(group.size(), rounding_mode="trunc")
    return work.boxed()


def _launch_together(operations):
    """NCCL runs a group of sends and receives as one operation."""
    _groups.append([])
    try:
        return [each.op(each.tensor, each.peer, each.group) for each in operations]
    finally:
        _device_queue().put(_groups.pop())


@functools.cache
def _device_queue():
    def run():
        while True:
            together = pending.get()
            try:
                for work in [operation() for operation, _ in together]:
                    dist.Work.unbox(work[-1] if isinstance(work, tuple) else work).wait()
            except Exception as error:
                for _, done in together:
                    done.set_exception(error)
            else:
                for _, done in together:
                    done.set_result(None)

    pending = queue.SimpleQueue()
    threading.Thread(target=run, name="emulated device", daemon=True).start()
    return pending


def _on_host(tensor):
    from lightning_pp.utilities.memory import copy_for_a_thread  # the package is imported after the emulator

    if not tensor.is_cuda or tensor.device.index != library.get_device():
        raise RuntimeError(f"NCCL was given a tensor on {tensor.device}, which is not this rank's device.")
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    if not any(tensor.is_contiguous(memory_format=layout) for layout in formats):
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype is torch.int16:
        raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
    with torch.inference_mode(False):
        # NCCL would make no Python object that a layer could seem to have kept.
        copy = copy_for_a_thread(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
    ctypes.memmove(_address(copy), _address(tensor), tensor.nbytes)
    return copy


@contextlib.contextmanager
def _unobserved():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _address(tensor):
    return torch._C.TensorBase.data_ptr(tensor)


def _content(tensor):
    return ctypes.string_at(_address(tensor), tensor.nbytes)
