"""Summarise a plan as a short printable table."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from lightning_pp.replay.plan import Plan
from lightning_pp.utilities.layers import lineage


@dataclass(frozen=True)
class Stage:
    layers: tuple[str, ...]  # module paths
    parameters: int
    work_share: float
    bytes_sent: int  # for each micro-batch, forward and backward
    memory: int  # bytes, with gradients, two optimizer moments and activations


class Layout(NamedTuple):
    stages: int
    replicas: int
    tensor_parallel_size: int
    recompute: bool
    throughput: float  # of all replicas, in units a second
    unit: str
    memory: int  # bytes, on the fullest device
    fits: bool = True


@dataclass(frozen=True)
class Summary:
    """Print a summary to see the plan as a table. Work shares and memory are predicted from counted operations."""

    schedule: str
    cuts: tuple[str, ...]
    micro_batches: int
    idle_share: float
    speed_up: float  # over one device
    stages: tuple[Stage, ...]
    _spans: tuple[str, ...]
    rung: int | None = None  # 1 to 4, or None if the step has not been checked or its micro-batches stay apart
    _verdict: str = field(default="", compare=False)
    recomputed: tuple[int, ...] = ()  # the chunks that the planner has chosen to recompute
    layout: Layout | None = field(default=None, compare=False)
    ranking: tuple[Layout, ...] = field(default=(), compare=False)  # if `plan` has chosen the layout: all, best first

    def __str__(self) -> str:
        rows = [("stage", "layers", "parameters", "work", "sends", "memory")]
        for number, (stage, span) in enumerate(zip(self.stages, self._spans, strict=True)):
            sizes = _size(stage.bytes_sent), _size(stage.memory)
            rows.append((str(number), span, f"{stage.parameters:,}", f"{stage.work_share:.1%}", *sizes))
        lines = _aligned(rows, left=1)
        title = (
            f"Schedule {self.schedule}, {len(self.cuts) + 1} chunks, {self.micro_batches} micro-batches; "
            f"predicted idle time {self.idle_share:.1%}, speed-up {self.speed_up:.2f}"
        )
        if self.speed_up < 1:
            lines.append("Each pass has so little work that one device would be faster. Try larger micro-batches.")
        if self.recomputed:
            lines.append(f"To fit in memory, these chunks are recomputed: {', '.join(map(str, self.recomputed))}.")
        ranking = [ranking_table(self.ranking), ""] if self.ranking else []
        return "\n".join([*ranking, title, *lines, *filter(None, [self._verdict])])


def ranking_table(layouts: Sequence[Layout]) -> str:
    rows: list[Sequence[str]] = [
        ("stages", "replicas", "tensor-parallel", "recompute", f"{layouts[0].unit} a second", "memory", "")
    ]
    for layout in layouts:
        figures = f"{layout.throughput:,.0f}", _size(layout.memory), "" if layout.fits else "does not fit"
        rows.append((*map(str, layout[:3]), "yes" if layout.recompute else "no", *figures))
    return "\n".join(["Layouts by simulated speed", *_aligned(rows, left=6)])


def _aligned(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join((cell.ljust if at == left else cell.rjust)(widths[at]) for at, cell in enumerate(row)).rstrip()
        for row in rows
    ]


def summarise(plan: Plan, root: nn.Module, rung: int | None = None, verdict: str = "") -> Summary:
    forecast, by_segment = plan.forecast, defaultdict(list)
    for path, segment in plan.segment_of.items():
        if segment is not None:
            by_segment[segment].append(path)
    stages, spans = [], []
    for stage in range(plan.stages):
        own = [by_segment[segment] for segment, holder in enumerate(plan.placement) if holder == stage]
        paths = tuple(itertools.chain(*own))
        held = {p for path in paths for p in root.get_submodule(path).parameters(recurse=path not in plan.opened)}
        held.update(p for name, p in root.named_parameters() if stage in plan.holders.get(name, ()))
        share = forecast.busy[stage] / sum(forecast.busy)
        sizes = round(forecast.sent[stage]), round(forecast.memory[stage])
        stages.append(Stage(paths, sum(p.numel() for p in held), share, *sizes))
        spans.append(", ".join(_span(layers) for layers in own if layers))
    return Summary(
        plan.schedule,
        plan.cuts,
        forecast.micro_batches,
        forecast.idle_share,
        forecast.alone / forecast.time,
        tuple(stages),
        tuple(spans),
        rung,
        verdict,
        tuple(sorted(plan.recomputed)),
    )


def _span(paths: list[str]) -> str:
    first, last = paths[0], paths[-1]
    if first == last:
        return first
    # The second path leaves out what it shares with the first.
    owner = next((path + "." for path in lineage(first) if last.startswith(path + ".")), "")
    return f"{first} to {last.removeprefix(owner)}"


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1000 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
