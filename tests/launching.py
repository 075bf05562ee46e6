"""Run a function on real ranks, forked from the test and joined by gloo over loopback."""

import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch

DEADLINE = 120


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(ranks, work, seconds=DEADLINE):
    """Return what `work(folder)` returns on each rank. Fail if one raises, dies or is still running at the deadline.

    Work in several parts may touch `folder / "progress"` after each, which gives it `seconds` more from then.
    """
    port = free_port()

    def run(rank, folder):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(ranks), NODE_RANK="0")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        try:
            torch.save(work(folder), folder / f"result-{rank}")
        except BaseException:
            (folder / f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
            os._exit(1)
        # A rank that left first would cut off the messages that it has sent last.
        while len(list(folder.glob("result-*"))) < ranks:
            time.sleep(0.01)
        os._exit(0)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (progress := folder / "progress").touch()
        processes = [multiprocessing.get_context("fork").Process(target=run, args=(r, folder)) for r in range(ranks)]
        try:
            for process in processes:
                process.start()
            while any(p.is_alive() for p in processes) and not any(p.exitcode for p in processes):
                waited = time.time() - progress.stat().st_mtime
                assert waited < seconds, f"the ranks were still running after {seconds} seconds"
                time.sleep(0.01)
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()
        errors = sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
        assert not errors, errors[0].read_text()
        assert codes == [0] * ranks
        return [torch.load(folder / f"result-{rank}", weights_only=False) for rank in range(ranks)]


def errors_of(ranks, work):
    """The message of the exception that `work(folder)` raises on each rank. Fail if one raises none."""

    def catch(folder):
        try:
            work(folder)
        except Exception as error:
            return "".join(traceback.format_exception_only(error))
        raise AssertionError("no error was raised")

    return launch(ranks, catch)
