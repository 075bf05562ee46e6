"""Notice when the stages put different parts of the batch into the model, as they do in a loop over a set of strings.

A tensor that each stage computes by itself carries its *sources*: the batch's entries, and the pointwise operators on
the way from them. One stage may see more sources than another, since only the last one has the loader's own tensors,
which can share memory with anything. So stages disagree only where each has a source that the other lacks.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from lightning_pp.errors import PipelineError
from lightning_pp.lockstep.link import Link, different_ways
from lightning_pp.lockstep.places import place_of
from lightning_pp.utilities.call_sites import call_site
from lightning_pp.utilities.memory import is_dense
from lightning_pp.utilities.trees import tensors_by_path, tensors_in

_NONE = frozenset[str]()


class Sources:
    """This follows one run of a step. The sources are kept on the storages, tagged with this object."""

    def __init__(self, link: Link, batch: Any) -> None:
        self._link, self._tag = link, object()
        self._uses: dict[int, tuple[frozenset[str], str]] = {}  # by the link's trail, with the line
        for path, tensor in tensors_by_path(batch):
            self._add(tensor, frozenset([path]))

    def note(self, operator: str, args: Any, result: Any, is_in_model: bool) -> None:
        """`operator` is the name of a pointwise one, or empty."""
        if not (found := self._of(tensors_in(*args))):
            return
        if is_in_model:
            self._uses[self._link.trail] = found, call_site()
        for tensor in tensors_in(result):
            self._add(tensor, found | {operator} if operator else found)

    def require_agreement(self) -> None:
        """Every stage must call this."""
        everyone = self._link.exchange("the uses of the batch", self._uses)
        for (stage, own), (other, theirs) in itertools.pairwise(enumerate(everyone)):
            for trail, (found, site) in own.items():
                others, others_site = theirs.get(trail, (_NONE, ""))
                if found - others and others - found:
                    raise PipelineError(different_ways(stage, site, other, others_site))

    def _of(self, tensors: Iterable[Tensor]) -> frozenset[str]:
        notes = (vars(tensor.untyped_storage()).get("sources") for tensor in tensors if is_dense(tensor))
        return _NONE.union(*(note[1] for note in notes if note and note[0] is self._tag))

    def _add(self, tensor: Tensor, found: frozenset[str]) -> None:
        if is_dense(tensor) and not place_of(tensor):
            vars(tensor.untyped_storage())["sources"] = self._tag, found | self._of([tensor])
