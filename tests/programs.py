"""Run whole programs. A fresh interpreter takes many seconds to import Lightning, so most are forked."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

from jobs import Job, torchrun_variables
from launching import DEADLINE, free_port

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def started(folder, *arguments):
    """A fresh interpreter, which is ended with all that it has started."""
    own = {"OMP_NUM_THREADS": "1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=os.environ | own, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to its workers
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def output_of(process):
    output, errors = process.communicate(timeout=DEADLINE)
    assert process.returncode == 0, errors
    return output + errors


def run_fresh(folder, *arguments):
    with started(folder, *arguments) as process:
        return output_of(process)


def run_forked(folder, script, *arguments, ranks=None):
    """The first rank's output. With `ranks`, each runs the script, as under torchrun."""

    def work(rank):
        os.chdir(folder)
        sys.argv, sys.stdout = [str(script), *map(str, arguments)], (folder / f"stdout-{rank}").open("w")
        sys.path.insert(0, str(Path(script).parent))
        runpy.run_path(str(script), run_name="__main__")

    job = Job(ranks or 1, folder, work, torchrun_variables if ranks else lambda rank, ranks: {})
    assert job.finish(DEADLINE) == [0] * (ranks or 1), job.errors
    return (folder / "stdout-0").read_text()
