"""Point `torch.cuda` at the emulated devices."""

import contextlib
import ctypes
import importlib
import os
import time
import traceback
from types import SimpleNamespace

import torch

from emulation import TORCH, library, nccl

MEMORY = 80 * 10**9
_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
_started, _FIRST_PROCESS = False, os.getpid()


class Event:
    def __init__(self, **options):
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    synchronize = wait = lambda self, *args: None

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


@contextlib.contextmanager
def waits():
    """Yield a list that gets ("read" or "upload", the stack) whenever the host has to wait for the device."""
    found = []
    listener = _Listener(lambda kind, op: found.append((kind.decode(), "".join(traceback.format_stack(limit=6)[:-1]))))
    library.set_listener(listener)
    try:
        yield found
    finally:
        library.set_listener(None)


def install(devices):
    for name in ("torch._dynamo", "torch.cuda.nccl"):  # these must not find a GPU when they are imported
        importlib.import_module(name)
    library.register_kernels()
    # Autograd starts its threads at the first backward, and no fork could use it afterwards. So let it see no devices.
    torch.ones(1, requires_grad=True).sum().backward()
    library.set_device_count(devices)
    library.get_used.restype = library.get_peak.restype = ctypes.c_longlong
    properties = SimpleNamespace(total_memory=MEMORY, major=8, minor=0, name="emulated", multi_processor_count=108)
    replacements = {
        "is_available": lambda: True,
        "device_count": lambda: devices,
        "init": _start,
        "_lazy_init": _start,
        "is_initialized": lambda: _started,
        "_lazy_call": lambda function, **options: function(),
        "current_device": lambda: library.get_device(),  # the compiler hashes these, and ctypes' functions have no hash
        "set_device": _set_device,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "default_generators": (_generator(),) * devices,
        "get_device_properties": lambda device=None: properties,
        "get_device_capability": lambda device=None: (properties.major, properties.minor),
        "get_device_name": lambda device=None: properties.name,
        "is_bf16_supported": lambda *args, **options: True,
        "is_current_stream_capturing": lambda: False,
        "empty_cache": lambda: None,
        "memory_allocated": lambda device=None: library.get_used(),
        "max_memory_allocated": lambda device=None: library.get_peak(),
        "reset_peak_memory_stats": lambda device=None: library.reset_peak(),
        "synchronize": nccl.synchronize,
        "Event": Event,
        "Stream": nccl.Stream,
        "stream": nccl.on_stream,
        "current_stream": nccl.current_stream,
    }
    for module in (torch.cuda, torch.cuda.random, torch.cuda.graphs):
        vars(module).update({name: value for name, value in replacements.items() if hasattr(module, name)})
    torch.cuda.nccl.version = lambda: (2, 0, 0)
    _patch_storages()
    torch.autograd.set_multithreading_enabled(False)  # until `_start`
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))  # or autograd's threads race to build a pool


def _start():
    """Start autograd's device threads, except in the first process, which must still be able to fork ranks."""
    global _started
    if not _started and os.getpid() != _FIRST_PROCESS:
        _started = True
        library.start_autograd_threads()
        torch.autograd.set_multithreading_enabled(True)


def _set_device(device):
    _start()
    index = device if isinstance(device, int) else torch.device(device).index
    library.set_device(library.get_device() if index is None else index)


def _exchange_device(index):
    before = library.get_device()
    library.set_device(index if index >= 0 else before)
    return before


def _generator():
    wrap = ctypes.PyDLL(TORCH / "lib" / "libtorch_python.so")["_Z17THPGenerator_WrapRKN2at9GeneratorE"]
    wrap.restype, wrap.argtypes, library.get_generator.restype = ctypes.py_object, [ctypes.c_void_p], ctypes.c_void_p
    return wrap(library.get_generator())


def _patch_storages():
    """These methods of a storage have their CUDA branch compiled out."""

    def as_bytes(storage):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def resize(storage, size):
        if storage.device.type != "cuda":
            return stock_resize(storage, size)
        library.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    stock_resize, torch.UntypedStorage.resize_ = torch.UntypedStorage.resize_, resize
    torch.UntypedStorage.clone = lambda storage: as_bytes(storage).clone().untyped_storage()
    torch.storage._to = lambda storage, device, non_blocking: as_bytes(storage).to(device).untyped_storage()
