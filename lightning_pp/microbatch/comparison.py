"""Compare what a step gives from joined micro-batches with what it gives on the whole batch."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_pp.microbatch import sketches
from lightning_pp.microbatch.sketches import CANCELLATION, Sketch
from lightning_pp.microbatch.trial import Gradients, Trial
from lightning_pp.replay.joins import Layout
from lightning_pp.replay.plan import Route
from lightning_pp.replay.tape import ValueKey
from lightning_pp.utilities.fingerprints import Fingerprint
from lightning_pp.utilities.layers import lineage
from lightning_pp.utilities.trees import reachable_tensors


class Outputs(NamedTuple):
    """This tuple summarises what a step returned and logged, without keeping its tensors."""

    loss: float | None
    returned: list[Sketch]
    logged: dict[str, tuple[float, bool]]  # each value, and whether it was a tensor

    @staticmethod
    def of(subject: Any, output: Any, notes: list[Any]) -> "Outputs":
        logged = {name: (float(value), isinstance(value, Tensor)) for name, value in subject.logged(notes).items()}
        return Outputs(loss_of(subject, output), [Sketch.of(tensor) for tensor in reachable_tensors(output)], logged)


def loss_of(subject: Any, output: Any) -> float | None:
    loss = subject.loss(output)
    return None if loss is None else float(loss.detach())


def tolerance_for(rounding: float) -> float:
    """Allow for a batch using other kernels than its micro-batches, whose rounding adds up over the layers."""
    return max(1e-4, min(0.06, 50 * rounding))


def gradient_tolerance(tolerance: float) -> float:
    """Allow more for gradients: a rounding error that flips one ReLU changes them by far more than its own size."""
    return max(5e-3, 2.5 * tolerance)


def error_of_accumulation(trial: Trial, route: Route, subject: Any) -> float | None:
    """Return the relative error of the mean of the micro-batches' own gradients against the whole batch's.

    An exception on a micro-batch is passed on. None means that there is no gradient to compare with.
    """

    def gradients(parts: Sequence[int | None]) -> dict[str, np.ndarray]:
        total = 0.0
        with trial.on(route):
            for part in parts:
                output = trial.run_plainly(part)
                loss, stated = subject.loss(output), subject.stated_weight(output)
                weight = 1.0 if part is None else trial.samples[part] if stated is None else stated
                if loss is not None and weight:
                    (loss * weight).backward()
                    total += weight
            return {
                name: np.array(each.products) / total for name, each in trial.take_gradients()[0].of_parameters.items()
            }

    try:
        expected = gradients([None])
    except Exception:  # the step was written for micro-batches
        expected = {}
    found = gradients(range(len(trial.parts)))
    norm = math.hypot(*(np.linalg.norm(each) for each in expected.values()))
    errors = (np.linalg.norm(expected.get(name, 0) - found.get(name, 0)) for name in {*expected, *found})
    return math.hypot(*errors) / norm if norm else None


def of_results(expected: Outputs, found: Outputs, tolerance: float) -> str | None:
    return None if _all_alike(expected.returned, found.returned, tolerance) else "what the step returns"


def of_effects(
    expected: Mapping[str, list[Sketch]], found: Mapping[str, list[Sketch]], excused: Collection[str], tolerance: float
) -> str | None:
    for name in sorted({*expected, *found}):
        is_excused = any(owner in excused for owner in lineage(name))
        if not (is_excused or _all_alike(expected.get(name, []), found.get(name, []), tolerance)):
            return f"`{name}`"
    return None


def differing_logs(expected: Outputs, found: Outputs, tolerance: float, strictly: bool) -> list[str]:
    """Return the logged keys that differ. Python numbers may be timings, so they are compared only if `strictly`."""
    differing = []
    for name, (value, is_tensor) in expected.logged.items():
        other, _ = found.logged.get(name, (math.inf, False))
        share = tolerance / 10 if strictly else tolerance
        is_close = math.isclose(value, other, rel_tol=share, abs_tol=share * CANCELLATION)
        if (is_tensor or strictly) and not (is_close or (math.isnan(value) and math.isnan(other))):
            differing.append(name)
    return differing


def of_gradients(
    expected: Sequence[Gradients],
    found: Sequence[tuple[Gradients, list[dict[ValueKey, Sketch]]]],
    layouts: Mapping[ValueKey, Layout],
    tolerance: float,
) -> str | None:
    tolerance = gradient_tolerance(tolerance)
    for wanted, (sums, parts) in zip(expected, found, strict=True):
        floor = CANCELLATION * max((sketch.norm for sketch in wanted.of_outputs.values()), default=0.0)
        for value in dict.fromkeys(value for each in (wanted.of_outputs, *parts) for value in each):
            if not _adds_up(
                wanted.of_outputs.get(value), [part.get(value) for part in parts], layouts.get(value), tolerance, floor
            ):
                return f"the gradient of the output of {value[0][1]}"
        floor = CANCELLATION * max((each.norm for each in wanted.of_parameters.values()), default=0.0)
        for name in dict.fromkeys((*wanted.of_parameters, *sums.of_parameters)):
            first, second = (side.of_parameters.get(name, Fingerprint()) for side in (wanted, sums))
            if first.distance(second) > tolerance * (max(first.norm, second.norm) + floor):
                return f"the gradient of `{name}`"
    return None


def _adds_up(
    whole: Sketch | None, parts: Sequence[Sketch | None], layout: Layout | None, tolerance: float, floor: float
) -> bool:
    """Return whether the parts, concatenated or summed, give the whole. A missing gradient counts as zeros."""
    present = [part for part in parts if part]
    if whole is None or not present:
        return sum(sketch.norm for sketch in (whole, *present) if sketch) <= tolerance * floor
    if layout is None or layout.kind != "rows":
        return sketches.is_weighted_sum(whole, present, [1.0] * len(present), tolerance, floor)
    if len(present) == len(parts):
        return sketches.are_rows(whole, present, layout, tolerance, floor)
    return abs(math.hypot(*(part.norm for part in present)) - whole.norm) <= tolerance * (whole.norm + floor)


def _all_alike(expected: Sequence[Sketch], found: Sequence[Sketch], tolerance: float) -> bool:
    pairs = zip(expected, found, strict=False)
    return len(expected) == len(found) and all(sketches.are_alike(*pair, tolerance, CANCELLATION) for pair in pairs)
