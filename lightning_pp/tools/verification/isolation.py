"""Call a function in a process of its own, so that nothing of the caller's changes and nothing outlives a deadline."""

import contextlib
import io
import logging
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_pp.errors import PipelineError
from lightning_pp.options import parsing
from lightning_pp.utilities.pickling import UNPICKLABLE

Value = TypeVar("Value")
_OF_AN_OUTER_LAUNCH = re.compile(r"MASTER_.*|TORCHELASTIC_.*|((LOCAL|NODE|GROUP)_)?(RANK|WORLD_SIZE)")
_GRACE = 5  # seconds


class RunError(PipelineError):
    """A run raised an error, died or overran its deadline."""


def choose_start_method(given: str | None) -> str:
    """Prefer forking, which needs no pickling or `__main__` guard. CUDA and process groups do not survive it."""
    if given is not None:
        return parsing.one_of("start_method", given, ["fork", "spawn"])
    return "fork" if sys.platform == "linux" and not (torch.cuda.device_count() or dist.is_initialized()) else "spawn"


def run_isolated(seconds: float, start_method: str, function: Callable[..., Value], *arguments: Any) -> Value:
    call = (function, arguments) if start_method == "fork" else _pickled((function, arguments))
    with tempfile.TemporaryDirectory(prefix="verify-") as folder:
        outcome = Path(folder, "outcome")
        context: Any = multiprocessing.get_context(start_method)
        process = context.Process(target=_serve, args=(call, outcome))
        process.start()
        try:
            process.join(seconds)
            code = process.exitcode
        finally:
            if start_method == "spawn":  # it has runs of its own to end
                process.terminate()
                process.join(_GRACE)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # its ranks and its loader's workers too
            process.kill()
            process.join()
        if code is None:
            raise RunError(f"The run had not ended after {seconds:g} seconds. If it is only slow, raise `timeout`.")
        if not outcome.exists():
            hint = " A script must call `verify` under `if __name__ == '__main__':`." if start_method == "spawn" else ""
            raise RunError(f"The run's process died with exit code {code}.{hint}")
        value, error = torch.load(outcome, weights_only=False)
    if error is not None:
        raise RunError(error)
    return value


def _pickled(call: Any) -> bytes:
    """Pickle by value. Multiprocessing would share the tensors, and training would change the caller's."""
    stream = io.BytesIO()
    try:
        torch.save(call, stream)
    except UNPICKLABLE as error:
        raise TypeError(
            f"The module and the data must pickle for a spawned process: {error}. Or pass `start_method='fork'`."
        ) from error
    return stream.getvalue()


def _serve(call: Any, outcome: Path) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, (lambda *_: sys.exit(1)) if isinstance(call, bytes) else signal.SIG_DFL)
    for name in list(filter(_OF_AN_OUTER_LAUNCH.fullmatch, os.environ)):
        del os.environ[name]
    # OpenMP's pool hangs after a fork, and sums have the same bits only for the same number of threads.
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    try:
        if isinstance(call, bytes):
            call = torch.load(io.BytesIO(call), map_location="cpu", weights_only=False)
        function, arguments = call
        torch.save((function(*arguments), None), outcome)
    except RunError as error:
        torch.save((None, str(error)), outcome)
    except Exception:
        torch.save((None, f"The run raised an error:\n{traceback.format_exc().strip()}"), outcome)
