"""Ranks that nobody looks after: each must come to an end by itself."""

import contextlib
import multiprocessing
import os
import sys
import threading
import time
from multiprocessing.connection import wait

from launching import free_port


def torchrun_variables(rank, ranks):
    return {"WORLD_SIZE": ranks, "NODE_RANK": 0, "RANK": rank, "LOCAL_RANK": rank}


class Job:
    def __init__(self, ranks, folder, work, variables=torchrun_variables):
        """Fork the ranks, each to run `work(rank)`."""
        self.folder, port = folder, free_port()
        folder.mkdir(exist_ok=True)

        def run(rank):
            own = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **variables(rank, ranks)}
            os.environ.update({name: str(value) for name, value in own.items()})
            sys.stderr = (folder / f"stderr-{rank}").open("w")
            work(rank)

        self.processes = [multiprocessing.get_context("fork").Process(target=run, args=(r,)) for r in range(ranks)]
        for process in self.processes:
            process.start()
        self.ended_at = None
        self._timer = threading.Thread(target=self._note_the_end, daemon=True)
        self._timer.start()

    def wait_for(self, name, seconds=60):
        """Wait until a rank has made this file."""
        deadline = time.monotonic() + seconds
        while not (self.folder / name).exists():
            assert self.ended_at is None or (self.folder / name).exists(), self.errors
            assert time.monotonic() < deadline, self.errors
            time.sleep(0.01)

    def finish(self, seconds=60):
        """The exit codes, with None for a rank that had not ended by the deadline."""
        self._timer.join(seconds)
        codes = []
        for process in self.processes:
            process.join(1 if self.ended_at else 0)
            codes.append(process.exitcode)
            process.kill()
        return codes

    @property
    def errors(self):
        return [(self.folder / f"stderr-{rank}").read_text() for rank in range(len(self.processes))]

    def _note_the_end(self):
        with contextlib.suppress(OSError):
            for process in self.processes:
                wait([process.sentinel])
            self.ended_at = time.time()


def struck_jobs(request, tmp_path_factory, test, names, start):
    """The body of a fixture with a job for each selected case of `test`, by its parameters of those `names`.

    Most of a job's time is waiting, so each is started as soon as the one before has met its fault.
    """
    selected = [item for item in request.session.items if item.function is test]
    started = {}
    try:
        for case in (tuple(item.callspec.params[name] for name in names) for item in selected):
            started[case] = start(tmp_path_factory.mktemp("job"), *case)
            started[case].wait_for("struck")
        yield started
    finally:
        for job in started.values():
            job.finish(0)
