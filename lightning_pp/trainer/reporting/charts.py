"""Draw a measured batch: as a trace for Perfetto, and as a picture."""

from collections.abc import Sequence
from typing import Any

from lightning_pp.runtime.timeline import Measurement, duration, idle_share
from lightning_pp.schedule.actions import Kind

_NAMES = {Kind.FORWARD: "forward", Kind.BACKWARD: "backward", Kind.WEIGHTS: "weight gradients"}
# A stage's chunks take the two shades in turn. The hues can be told apart with the common kinds of colour blindness.
_SHADES = {
    Kind.FORWARD: ("#9ecae9", "#2f7fb8"),
    Kind.BACKWARD: ("#fdc692", "#d9711b"),
    Kind.WEIGHTS: ("#d3c7e8", "#7d66ad"),
}


def trace(stages: Sequence[Measurement]) -> dict[str, Any]:
    """Return the measurements in Chrome's trace event format."""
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

    length = 1000 * duration(stages)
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
    axes.set_yticks(range(len(stages)), [f"stage {n}\n{idle_share(s, stages):.0%} idle" for n, s in enumerate(stages)])
    axes.set(xlim=(0, length), ylim=(len(stages) - 0.5, -0.5), xlabel="milliseconds")
    axes.set_title(f"Step {step}. Numbers are micro-batches; darker is a stage's second chunk.", loc="left", size=10)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    kinds = sorted({span.action.kind for stage in stages for span in stage.spans})
    handles = [Patch(color=_SHADES[kind][0], label=_NAMES[kind]) for kind in kinds]
    axes.legend(handles=handles, ncols=3, frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
    return figure
