"""Show a measured batch: as scalars, as a trace for Perfetto, and as a picture in TensorBoard."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_warn

from lightning_pp.plugin import private
from lightning_pp.runtime.pipeline import Pipeline
from lightning_pp.runtime.timeline import Measurement, Stopwatch
from lightning_pp.schedule.actions import Kind

_NAMES = {Kind.FORWARD: "forward", Kind.BACKWARD: "backward", Kind.WEIGHTS: "weight gradients"}
# A stage's chunks take the two shades in turn. The hues can be told apart with the common kinds of colour blindness.
_SHADES = {
    Kind.FORWARD: ("#9ecae9", "#2f7fb8"),
    Kind.BACKWARD: ("#fdc692", "#d9711b"),
    Kind.WEIGHTS: ("#d3c7e8", "#7d66ad"),
}


class Timeline:
    def __init__(self, trainer: Trainer, pipeline: Pipeline) -> None:
        self._trainer, self._pipeline = trainer, pipeline
        self._folder = Path(trainer.log_dir or trainer.default_root_dir, "timeline")
        self._measured = 0

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Around a training batch. Collective over the world."""
        pipeline, ranks = self._pipeline, self._pipeline.ranks
        if not private.logs_this_batch(self._trainer):
            yield
            return
        stopwatch = pipeline.stopwatch = Stopwatch(ranks.device)
        try:
            yield
        finally:
            pipeline.stopwatch = None
        ranks.exchange(None)
        everyone = ranks.gather(stopwatch.read())
        stages = everyone[:: ranks.replicas][::-1]  # of replica 0
        if any(stage.spans for stage in stages):
            self._show(_from_zero(stages), sum(measurement.samples for measurement in everyone[: ranks.replicas]))

    def _show(self, stages: Sequence[Measurement], samples: int) -> None:
        scalars = {"timeline/samples_per_second": samples / _length(stages)}
        for number, stage in enumerate(stages):
            scalars[f"timeline/idle_share/stage_{number}"] = _idle_share(stage, stages)
            scalars[f"timeline/peak_memory_mib/stage_{number}"] = stage.peak_memory / 2**20
        step = private.write_to_loggers(self._trainer, scalars)
        self._measured += 1
        if self._measured & (self._measured - 1):  # drawing is slow, so it is done ever more seldom
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / f"step-{step}.json").write_text(json.dumps(trace(stages)))
        try:
            figure = picture(stages, step)
        except ImportError:
            rank_zero_warn("The timeline's picture needs matplotlib: `pip install 'lightning-pp[timeline]'`.")
            return
        figure.savefig(self._folder / f"step-{step}.png")
        for logger in self._trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_figure("timeline", figure, step, close=False)


def trace(stages: Sequence[Measurement]) -> dict[str, Any]:
    """In Chrome's trace event format."""
    events: list[dict[str, Any]] = []
    for number, stage in enumerate(stages):
        events.append(
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": number + 1, "args": {"name": f"stage {number}"}}
        )
        for (kind, chunk, index), start, end in stage.spans:
            place = {"pid": 1, "tid": number + 1, "ts": start * 1e6, "dur": (end - start) * 1e6}
            events.append({"ph": "X", "name": _NAMES[kind], **place, "args": {"chunk": chunk, "micro_batch": index}})
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def picture(stages: Sequence[Measurement], step: int) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    length = 1000 * _length(stages)
    figure = Figure(figsize=(12, min(14, 1.5 + 0.5 * len(stages))), dpi=110, layout="constrained")
    axes = figure.subplots()
    for row, stage in enumerate(stages):
        chunks = sorted({span.action.chunk for span in stage.spans})
        bars = [(1000 * start, 1000 * (end - start)) for _, start, end in stage.spans]
        darks = [chunks.index(span.action.chunk) % 2 for span in stage.spans]
        colours = [_SHADES[span.action.kind][dark] for span, dark in zip(stage.spans, darks, strict=True)]
        axes.broken_barh(
            bars, (row - 0.4, 0.8), facecolors=colours, edgecolor="white", linewidth=0.5 * (len(bars) < 300)
        )
        for (start, width), span, dark in zip(bars, stage.spans, darks, strict=True):
            if width > length / 150 * len(label := str(span.action.micro_batch)):
                axes.text(
                    start + width / 2, row, label, ha="center", va="center", size=8, color="white" if dark else "black"
                )
    axes.set_yticks(range(len(stages)), [f"stage {n}\n{_idle_share(s, stages):.0%} idle" for n, s in enumerate(stages)])
    axes.set(xlim=(0, length), ylim=(len(stages) - 0.5, -0.5), xlabel="milliseconds")
    axes.set_title(f"Step {step}. Numbers are micro-batches; darker is a stage's second chunk.", loc="left", size=10)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    kinds = sorted({span.action.kind for stage in stages for span in stage.spans})
    handles = [Patch(color=_SHADES[kind][0], label=_NAMES[kind]) for kind in kinds]
    axes.legend(handles=handles, ncols=3, frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
    return figure


def _from_zero(stages: Sequence[Measurement]) -> list[Measurement]:
    first = min(span.start for stage in stages for span in stage.spans)
    return [
        stage._replace(spans=[span._replace(start=span.start - first, end=span.end - first) for span in stage.spans])
        for stage in stages
    ]


def _length(stages: Sequence[Measurement]) -> float:
    return max(span.end for stage in stages for span in stage.spans)


def _idle_share(stage: Measurement, stages: Sequence[Measurement]) -> float:
    return 1 - sum(span.end - span.start for span in stage.spans) / _length(stages)
