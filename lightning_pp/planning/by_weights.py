"""Plan from weight sizes alone, for a step that cannot be probed. Its stages take turns, so only memory counts."""

import bisect

import numpy as np
from torch import nn

from lightning_pp.errors import NoRoomError, PipelineError
from lightning_pp.planning.balance import balance
from lightning_pp.planning.cuts import can_be_divided, canonical_path
from lightning_pp.replay.plan import Forecast, Plan, Request
from lightning_pp.utilities.layers import find_layers, lineage


def plan_by_weights(root: nn.Module, request: Request, is_training: bool) -> Plan:
    """Assign the layers to stages in order of registration. With too few layers, the first stages get none."""
    cuts = [canonical_path(root, cut) for cut in request.cuts or ()]
    opened = {parent for cut in cuts for parent in list(lineage(cut))[1:]}
    copies = 1 + request.training_bytes * is_training
    while True:
        layers = find_layers(root, opened)
        own = {path: list(layer.parameters(recurse=path not in opened)) for path, layer in layers.items()}
        paths = [path for path in layers if own[path] or any(cut in lineage(path) for cut in cuts)]
        sizes = np.array([sum(p.nbytes * (copies if p.requires_grad else 1) for p in own[path]) for path in paths])
        coarse = {
            path
            for path, size in zip(paths, sizes, strict=True)
            if size * request.stages > sizes.sum() / 2 and path not in opened and can_be_divided(layers[path])
        }
        if cuts or not coarse or request.stages == 1:
            break
        opened |= coarse
    count = max(1, min(request.stages, len(paths)))
    starts = (
        _given(cuts, paths, request.stages)
        if cuts
        else balance(sizes / max(1, sizes.sum()), range(1, len(paths)), count)
    )
    placement = tuple(from_end % request.stages for from_end in range(-len(starts) - 1, 0))
    segments = [bisect.bisect_right(starts, position) for position in range(len(paths))]
    memory = np.bincount([placement[segment] for segment in segments] or [0], sizes if paths else [0], request.stages)
    if request.memory_limit and memory.max() > request.memory_limit:
        detail = f"a stage would need at least {memory.max() / 2**20:,.1f} of {request.memory_limit / 2**20:,.1f} MiB"
        raise NoRoomError(f"No plan fits: {detail}. Use more stages, or raise `memory_limit`.", detail)
    busy = tuple((memory / memory.sum()).tolist()) if memory.any() else (1 / request.stages,) * request.stages
    forecast = Forecast(1.0, busy, tuple(memory.tolist()), (0.0,) * request.stages, 1.0, 1)
    segment_of = {**dict.fromkeys(layers), **dict(zip(paths, segments, strict=True))}
    schedule = "1f1b" if len(placement) <= request.stages else "interleaved"
    return Plan(placement, schedule, forecast, tuple(paths[start] for start in starts), frozenset(opened), segment_of)


def least_memory(root: nn.Module, request: Request, is_training: bool) -> float:
    """Return the bytes that the fullest stage needs under any plan."""
    sized = (p for p in root.parameters() if not nn.parameter.is_lazy(p))
    return (
        sum(p.nbytes * (1 + request.training_bytes * (is_training and p.requires_grad)) for p in sized) / request.stages
    )


def _given(cuts: list[str], paths: list[str], stages: int) -> list[int]:
    starts = {next((at for at, path in enumerate(paths) if cut in lineage(path)), 0) for cut in cuts} - {0}
    if (len(starts) + 1) % stages:
        raise PipelineError(
            f"`cuts` makes {len(starts) + 1} chunks, which {stages} stages cannot share evenly. Give {stages - 1} "
            "cuts after the first layer."
        )
    return sorted(starts)
