"""Let several Trainers, each with processes of its own, take turns at a batch, so that neighbouring batches compare."""

import multiprocessing
import tempfile
import time
from pathlib import Path

import lightning as L
import psutil

PATIENCE = 300  # seconds for a batch
SAMPLING = 0.02  # seconds between looks at the ranks' memory


class TakesTurns(L.Callback):
    def __init__(self, line):
        self.line, self.report = line, None

    def wait_for_turn(self):
        """Send the last batch's report, and wait to be told to go on."""
        self.line.send(self.report)
        self.line.recv()


class Contender:
    def __init__(self, ranks, work, arguments, folder):
        """Each rank calls `work(*arguments, rank, rendezvous, line)`."""
        self.seconds, self.reports, self.growth, self.lines, self.processes = [], [], [], [], []
        rendezvous = Path(tempfile.mkdtemp(dir=folder), "rendezvous")
        for rank in range(ranks):
            line, other_end = multiprocessing.Pipe()
            own = *arguments, rank, rendezvous, other_end
            self.processes.append(multiprocessing.get_context("fork").Process(target=work, args=own))
            self.processes[-1].start()
            self.lines.append(line)
            other_end.close()

    def resident(self):
        return [psutil.Process(process.pid).memory_info().rss for process in self.processes]

    def wait(self):
        """Each rank's report, and the most resident memory that each was seen to have."""
        deadline, peaks = time.perf_counter() + PATIENCE, self.resident()
        while not all(line.poll(SAMPLING) for line in self.lines):
            if time.perf_counter() > deadline:
                raise RuntimeError(f"A batch took more than {PATIENCE} seconds")
            peaks = list(map(max, peaks, self.resident()))
        return [line.recv() for line in self.lines], peaks

    def step(self):
        before, start = self.resident(), time.perf_counter()
        for line in self.lines:
            line.send(None)
        reports, peaks = self.wait()
        self.seconds.append(time.perf_counter() - start)
        self.reports.append(reports)
        self.growth.append(max(peak - first for peak, first in zip(peaks, before, strict=True)))


def take_turns(contenders, warm_up, rounds, seconds):
    """Then end the contenders' processes. Each needs one batch more than there are rounds."""
    order, deadline = list(contenders), time.perf_counter() + seconds
    try:
        for contender in order:
            contender.wait()
        for index in range(warm_up + rounds):
            for contender in order if index % 2 else reversed(order):
                contender.step()
            if index >= warm_up and time.perf_counter() > deadline:
                break
    finally:
        for process in (process for contender in order for process in contender.processes):
            process.kill()
            process.join()
