"""Measure when a stage starts and ends each action."""

import contextlib
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lightning_pp.schedule.actions import Action, Span


class Measurement(NamedTuple):
    spans: list[Span]  # in seconds, relative to the moment at which all ranks had ended the batch
    peak_memory: int  # bytes
    samples: int


def from_zero(stages: Sequence[Measurement]) -> list[Measurement]:
    first = min(span.start for stage in stages for span in stage.spans)
    return [
        stage._replace(spans=[span._replace(start=span.start - first, end=span.end - first) for span in stage.spans])
        for stage in stages
    ]


def duration(stages: Sequence[Measurement]) -> float:
    return max(span.end for stage in stages for span in stage.spans)


def idle_share(stage: Measurement, stages: Sequence[Measurement]) -> float:
    return 1 - sum(span.end - span.start for span in stage.spans) / duration(stages)


class Stopwatch:
    """Time one batch. On a GPU, this records CUDA events and waits for the device only in `read`."""

    def __init__(self, device: torch.device) -> None:
        self.marks: list[tuple[Action, Any, Any]] = []
        self.samples = 0
        self._device = device

    @contextlib.contextmanager
    def timing(self, action: Action) -> Iterator[None]:
        start = self.now()
        yield
        self.marks.append((action, start, self.now()))

    def now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def read(self) -> Measurement:
        """Return the timings. Call this straight after a collective, which stands in for a shared clock."""
        end = self.now()
        if self._device.type == "cuda":
            end.synchronize()
            spans = [Span(a, -t0.elapsed_time(end) / 1000, -t1.elapsed_time(end) / 1000) for a, t0, t1 in self.marks]
            return Measurement(spans, torch.cuda.max_memory_allocated(self._device), self.samples)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Measurement([Span(a, start - end, stop - end) for a, start, stop in self.marks], peak, self.samples)
