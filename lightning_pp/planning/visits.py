"""Derive a step's chunks from its layer calls. A chunk is one visit to a segment, the layers between two cuts."""

import dataclasses
import itertools
from collections.abc import Mapping

import torch
from torch import nn

from lightning_pp.errors import UncuttableError
from lightning_pp.replay.plan import LayerMap, Plan
from lightning_pp.utilities.layers import has_state, is_synchronised, lineage


def visits_of(root: nn.Module, plan: Plan, calls: list[str], most_visits: int) -> tuple[int, ...]:
    """Return the segments in the order in which the step visits them, always from the first to the last."""
    modules = dict(root.named_modules())
    called = (segment_of(plan, path, modules[path]) for path in calls)
    visits = [segment for segment, _ in itertools.groupby(s for s in called if s is not None)]
    segments = merge_visits(tuple(range(len(plan.cuts) + 1)), tuple(visits))
    if segments[-1] != len(plan.cuts):
        segments += (len(plan.cuts),)
    if len(segments) > most_visits * (len(plan.cuts) + 1):
        advice = " Choose `PPAlignStrategy(cuts=[...])` outside the loop that does this." * torch.is_grad_enabled()
        raise UncuttableError(f"The step goes back and forth between the stages {len(segments)} times.{advice}")
    return segments


def turns_of(root: nn.Module, plan: Plan, calls: list[str]) -> list[int]:
    """Return the indices of the first call and of each call at which the step moves to another segment."""
    modules = dict(root.named_modules())
    placed = [(at, s) for at, path in enumerate(calls) if (s := segment_of(plan, path, modules[path])) is not None]
    return [0, *(at for (_, before), (at, segment) in itertools.pairwise(placed) if segment != before)]


def chunks_of(calls: list[str], segments: tuple[int, ...], layers: LayerMap) -> list[int]:
    """Return the chunk in which each call runs."""
    chunks, chunk = [], 0
    for path in calls:
        earliest = max(chunk, layers.not_before.get(path, 0))
        if layers.segment_of[path] in segments[earliest:]:
            chunk = segments.index(layers.segment_of[path], earliest)
        chunks.append(chunk)
    return chunks


def with_synchronised_chunks(layers: LayerMap, first: Mapping[str, int], modules: Mapping[str, nn.Module]) -> LayerMap:
    """Bind each synchronised layer to the chunk of its `first` call, so that a replica cannot reach it early."""
    bound = {p: chunk for p, chunk in first.items() if layers.segment_of[p] is not None and is_synchronised(modules[p])}
    return dataclasses.replace(layers, not_before={**layers.not_before, **bound})


def segment_of(plan: Plan, path: str, module: nn.Module) -> int | None:
    if path in plan.segment_of:
        return plan.segment_of[path]
    # Its parent was opened after the plan was made.
    segment = next((plan.segment_of[parent] for parent in lineage(path) if parent in plan.segment_of), None)
    begins_chunk = any(parent in plan.cuts for parent in lineage(path))
    return segment if has_state(module) or begins_chunk else None


def merge_visits(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shortest sequence that contains both in order, which is `first` itself if that will do."""
    lengths = [[row + column for column in range(len(second) + 1)] for row in range(len(first) + 1)]
    for row, column in itertools.product(range(len(first)), range(len(second))):
        same = first[row] == second[column]
        lengths[row + 1][column + 1] = 1 + (
            lengths[row][column] if same else min(lengths[row][column + 1], lengths[row + 1][column])
        )
    merged, row, column = [], len(first), len(second)
    while row or column:
        same = row > 0 and column > 0 and first[row - 1] == second[column - 1]
        from_first = row > 0 and (same or not column or lengths[row - 1][column] <= lengths[row][column - 1])
        merged.append(first[row - 1] if from_first else second[column - 1])
        row, column = row - from_first, column - (same or not from_first)
    return tuple(merged[::-1])
