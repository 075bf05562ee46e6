"""Decide which passes of a batch record a script, and which run one.

Replay costs a pass some time for every earlier layer of the model. A script costs time only for its chunk's own calls.
Scripts last for one batch, so that nothing that changes between batches, such as `global_step`, is frozen into one.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_pp.errors import unswallowed
from lightning_pp.replay.fast.draft import UnrecordableError, is_plain_tensor, pickled
from lightning_pp.replay.fast.script import Ending, MissError, Playback, Script, look_of
from lightning_pp.replay.fast.setbacks import Setbacks
from lightning_pp.replay.intercept import Interceptor
from lightning_pp.replay.plan import Route
from lightning_pp.replay.tape import ValueKey
from lightning_pp.replay.values import Delivery
from lightning_pp.state import cells
from lightning_pp.state.backups import are_same
from lightning_pp.state.views import ModuleState
from lightning_pp.utilities.rng_state import RngState, is_host_as_marked, mark_host
from lightning_pp.utilities.trees import fresh_copy, graph_of

_LEAST_USES = 2  # later micro-batches, for which a recording pays


@dataclass
class Recording:
    """This is a script, with the headers of the packets that its recorded pass received."""

    script: Script
    headers: Sequence[Any]
    is_trusted: bool
    hits: int = 0
    replays: int = 0  # of this rank, when the state around it was last found unchanged


class FastPath:
    def __init__(
        self,
        route: Route,
        work: Any,
        count: int,
        interceptor: Interceptor,
        state: ModuleState,
        rng: RngState,
        setbacks: Setbacks,
    ) -> None:
        self._route, self._work, self._count = route, work, count
        self._interceptor, self._state, self._rng, self._setbacks = interceptor, state, rng, setbacks
        self._is_joined = route.is_joined
        self._recordings: dict[tuple[int, Hashable], Recording] = {}  # by chunk and kind of micro-batch
        self._tested: tuple[Recording, list[Any]] | None = None
        self._replays = 0
        setbacks.begin_batch()

    def should_record(self, chunk: int, index: int) -> bool:
        # Where micro-batches stay apart, the last chunk's Python is what logs, prints and sets attributes.
        is_disposable = self._is_joined or chunk < len(self._route.segments) - 1
        if not (is_disposable and self._setbacks.allows(chunk)) or (kind := self._kinds[index]) is None:
            return False
        return (chunk, kind) not in self._recordings and self._kinds[index + 1 :].count(kind) >= _LEAST_USES

    def keep(self, chunk: int, index: int, headers: Sequence[Any], script: Script | None) -> None:
        if script is None:
            self._setbacks.note(chunk)
        else:
            self._recordings[chunk, self._kinds[index]] = Recording(script, headers, self._setbacks.trusts(script.path))

    def recording_for(self, chunk: int, index: int, headers: Sequence[Any]) -> Recording | None:
        recording = self._recordings.get((chunk, self._kinds[index])) if self._recordings else None
        if recording is None or not self._setbacks.allows(chunk) or recording.headers != headers:
            return None
        # Other Python may since have set something that the recorded pass set to the value that it had.
        if recording.replays != self._replays or self._state.has_code_in_backward:
            if not recording.script.side_inputs.is_current() or (
                not self._is_joined and self._state.has_changes(chunk)
            ):
                return None
            recording.replays = self._replays
        return recording

    def note_replay(self) -> None:
        self._replays += 1

    def needs_view(self, recording: Recording, index: int) -> bool:
        """Return whether the run needs a view of the module. The last one always has it, to find any change."""
        has_effects = recording.script.has_effects or bool(self._route.effects.glue_writes)
        return has_effects or not self._is_joined or index == self._count - 1

    def attempt(self, chunk: int, recording: Recording, run: Callable[[], Ending]) -> Ending | None:
        """Call `run`, which plays the script. If its result cannot be used, undo its effects and return None."""
        restore = self._state.savepoint(recording.script.has_effects)
        try:
            ending = run()
        except Exception as error:  # replay will raise it again if it is real, where the step can catch it
            if not isinstance(error, MissError) or error.has_spent:
                self._setbacks.note(chunk)
        else:
            if recording.is_trusted:
                recording.hits += 1
                return ending
            self._tested = recording, _results(ending, recording.script)
        restore()
        return None

    def conclude(self, chunk: int, index: int, ending: Ending) -> None:
        """Take the result of a pass. If an untested script has run just before it, compare the two."""
        if self._tested is not None:
            (recording, results), self._tested = self._tested, None
            expected = _results(ending, recording.script)
            if len(results) == len(expected) and all(map(_are_equal, results, expected)):
                recording.is_trusted, recording.hits = True, recording.hits + 1
                self._setbacks.note_passed_test(recording.script.path)
            else:
                self._setbacks.note(chunk)
        if index == self._count - 1 and self._setbacks.allows(chunk):
            hits = [recording.hits for (own, _), recording in self._recordings.items() if own == chunk]
            if hits:
                self._setbacks.forgive(chunk) if any(hits) else self._setbacks.note(chunk)

    def play(
        self, script: Script, index: int, position: list[Tensor], deliveries: Mapping[ValueKey, Delivery]
    ) -> Ending:
        data, slots = fresh_copy(self._work.data(index)), script.constants.copy()
        for slot, tensor in zip(script.inputs, pickled(data)[1], strict=True):
            slots[slot] = tensor
        for key, slot in script.received:
            slots[slot] = deliveries[key].unpack()
        self._rng.move_to(position) if position else self._rng.seed_torch(self._work.seed(index))
        mark_host()
        with self._interceptor.handled_by(Playback(script, slots, self._state), []), unswallowed():
            self._work.step(data)
        if not is_host_as_marked():
            raise MissError(has_spent=True)
        return script.ending(slots)

    @functools.cached_property
    def _kinds(self) -> list[Hashable]:
        """Number the micro-batches alike if they differ only in their tensors' values."""
        numbers: dict[Hashable, int] = {}
        forms = (_form_of(self._work.data(index)) for index in range(self._count))
        return [None if form is None else numbers.setdefault(form, len(numbers)) for form in forms]


def _form_of(data: Any) -> Hashable:
    try:
        skeleton, parts = pickled(data)
    except UnrecordableError:
        return None
    if not all(map(is_plain_tensor, parts)):
        return None
    return skeleton, tuple((look_of(tensor), tensor.device, tensor.stride()) for tensor in parts)


def _results(ending: Ending, script: Script) -> list[Any]:
    """Return all that the rest of the batch will see of a pass, without its graph."""
    handover, output, share = ending
    if handover is not None:
        found = [
            handover.tape,
            *handover.position,
            *(getattr(handover.offers.get(k), "tensor", None) for k in script.sent),
        ]
    else:
        assert share is not None
        try:
            skeleton, parts = pickled((output, [tuple(kept) for kept in share.kept.values()]), by_value=True)
        except UnrecordableError:
            return []
        found = [skeleton, *parts, share.path, share.reads, share.numbers]
    # An autograd Function may have been given something that only its backward uses.
    nodes = graph_of([each for each in found if isinstance(each, Tensor)])
    found.append([(type(node).__name__, cells.sketch(getattr(node, "__dict__", None), depth=1)) for node in nodes])
    return [(each.detach(), each.requires_grad) if isinstance(each, Tensor) else (each, None) for each in found]


def _are_equal(first: tuple[Any, Any], second: tuple[Any, Any]) -> bool:
    return first[1] == second[1] and (first[0] == second[0] if first[1] is None else are_same(first[0], second[0]))
