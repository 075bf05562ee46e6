"""Emulated GPUs for a CPU build of torch: real `cuda:N` tensors, and an "nccl" backend with NCCL's strictest rules.

Call `install` before torch is imported. Kernels run at once, and communication runs asynchronously. There are no sparse
tensors, no cuDNN and no Triton, and times mean nothing.
"""

import ctypes
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

COMPILER = shutil.which(os.environ.get("CXX", "c++"))
TORCH = Path(importlib.util.find_spec("torch").origin).parent
_SOURCE = Path(__file__).with_name("device.cpp")
library = None


def why_unavailable():
    """Return the reason why this machine cannot emulate GPUs, or None."""
    if sys.platform != "linux" or list(TORCH.glob("lib/libtorch_cuda.*")):
        return "the emulated GPUs need Linux and a CPU build of torch"
    return None if COMPILER else "the emulated GPUs need a C++ compiler"


def install(devices=8):
    global library
    if reason := why_unavailable() or ("torch" in sys.modules and "the emulated GPUs must be installed before torch"):
        raise RuntimeError(reason)
    library = ctypes.CDLL(_built(), ctypes.RTLD_GLOBAL)
    from emulation import cuda, kernels, nccl

    cuda.install(devices)
    kernels.install()
    nccl.install()


def _built():
    key = hashlib.sha256(_SOURCE.read_bytes() + (TORCH / "version.py").read_bytes() + bytes(TORCH)).hexdigest()[:16]
    target = _SOURCE.parent / "__pycache__" / f"device-{key}.so"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        flags = [
            "-std=c++20",
            "-O1",
            "-fPIC",
            "-shared",
            f"-I{TORCH}/include",
            f"-I{TORCH}/include/torch/csrc/api/include",
        ]
        links = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([COMPILER, *flags, _SOURCE, "-o", partial, *links], check=True)
        partial.replace(target)
    return target
