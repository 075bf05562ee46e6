"""Decide, in the same way on every rank, which of the hooks' changes matter to steps that run ahead."""

from collections.abc import Iterable, Sequence

from lightning_pp.replay.plan import Route
from lightning_pp.state.cells import tensor_name
from lightning_pp.state.history import History
from lightning_pp.trainer.overlap.inputs import ALWAYS
from lightning_pp.trainer.overlap.reads import Reads
from lightning_pp.trainer.overlap.watch import Change
from lightning_pp.utilities.layers import METRICS, lineage


class Conflicts:
    """A stage runs only its part of the step and its own hooks, so the ranks pool their reads and their changes."""

    def __init__(self, reads: Reads, read_for_batches: set[str]) -> None:
        self.unsaid: list[Change] = []  # found outside a gap, for the next `news`
        self._reads, self._read_for_batches = reads, read_for_batches
        self._known: set[str] = set()  # the reads that every rank knows of
        self._written: set[str] = set()  # by the step

    def note_run(self, route: Route, history: History, batches: int) -> None:
        """Look for steps that depend on each other in a way that running them together breaks."""
        reads = self._reads
        for chunk, (path, key) in sorted(history.lagging()):
            name, is_unrecorded = ".".join(filter(None, ("self", path, key))), path and path not in reads.submodules
            if (chunk, name) in reads.by_chunk or not key.isidentifier() or (is_unrecorded and batches > 1):
                why = f"the step's first layers depend on `{name}`, which its later lines change"
                self.unsaid.append(Change("", can_undo=True, why=why))
        watched = {path for path, _ in history.changed | route.effects.watched}
        reads.submodules |= {path for path in watched if path and not isinstance(history.modules[path], METRICS)}
        reads.by_chunk.clear()
        self._written |= {f"self.{path.partition('.')[0] or key}" for path, key in history.changed}
        self._reads.made |= self._written  # a hook's change to one of them would be overwritten
        for address in sorted(route.effects.layer_writes, key=repr):
            segments = (route.layers.segment_of.get(path) for path in lineage(address[0]))
            if any(route.segments.count(segment) > 1 for segment in segments if segment is not None):
                why = f"the step changes `{tensor_name(address)}` on two visits to a stage, whose order would change"
                self.unsaid.append(Change("", can_undo=True, why=why))

    def new_reads(self) -> set[str]:
        return (self._reads.made | self._read_for_batches) - self._known

    def learn(self, by_rank: Iterable[set[str]]) -> None:
        self._known.update(*by_rank)
        self._reads.made |= self._known

    def news(self, changes: Sequence[Change]) -> tuple[list[Change], set[str]]:
        """Return this rank's message to the others."""
        found, self.unsaid = [*self.unsaid, *changes], []
        for name in sorted(self._written & self._read_for_batches):
            found.append(Change("", why=f"a loader or a transfer hook reads `{name}`, which the step changes"))
        return list(dict.fromkeys(found)), self.new_reads()

    def among(self, by_rank: Sequence[tuple[list[Change], set[str]]]) -> list[Change]:
        """Return the changes that conflict with the step, given every rank's `news`."""
        self.learn(reads for _, reads in by_rank)
        changes = [change for own, _ in by_rank for change in own]
        found = [each for each in changes if any(read == ALWAYS or read in self._known for read in each.reads)]
        for name in sorted(self._known & self._reads.changing):  # the step has caught the error that says so
            found.append(Change("", can_undo=True, why=f"the step reads `{name}`, which changes with each batch"))
        self._reads.changing.update(read for change in changes for read in change.reads if read != ALWAYS)
        return found
