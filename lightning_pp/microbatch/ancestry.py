"""Match the replicas' totals by how each is computed, since a loop over a set may take another order in each."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from lightning_pp.replay.tape import CallKey
from lightning_pp.utilities import torch_functions
from lightning_pp.utilities.labels import Label, Labels
from lightning_pp.utilities.trees import reachable_tensors, tensors_in

Origins = Mapping[CallKey, tuple[Label, ...]]  # without the whole numbers that may be sizes, and with them
_Total = TypeVar("_Total")


class Ancestry:
    """This follows the calls of one run of the step on the whole batch."""

    def __init__(self, batch: Any, name_of: Callable[[Tensor], Label]) -> None:
        self.origins: dict[CallKey, tuple[Label, ...]] = {}
        self._loose, self._exact = Labels(name_of), Labels(name_of)
        self._loose.note_batch(batch)
        self._exact.note_batch(batch)

    def note(self, key: CallKey, function: Any, args: Any, kwargs: Any, result: Any, is_total: bool) -> None:
        inputs, outputs = tensors_in(*args, kwargs), reachable_tensors(result)
        picks = function in torch_functions.COMPARING or function in torch_functions.INDEXING
        for labels in self._loose, self._exact:
            given = labels.of_call(args, kwargs)
            if labels is self._loose and not picks:
                given = [*labels.of(inputs), *(label for label in given if type(label) is not int)]
            labels.derive(key[1], function, [label or "" for label in given], outputs, inputs)
        if is_total:
            self.origins[key] = (*self._loose.of(outputs[:1]), *self._exact.of(outputs[:1]))


def under_own_keys(totals: Mapping[CallKey, _Total], theirs: Origins, own: Origins) -> dict[CallKey, _Total]:
    """Return another replica's totals. They change keys only where a line makes the same ones in another order."""
    matched = dict(totals)
    for site, kind in itertools.product({key[1] for key in own}, (0, 1)):
        first, second = (_by_origin(origins, site, kind) for origins in (own, theirs))
        if first.keys() == second.keys():
            matched.update({first[label]: totals[second[label]] for label in first})
    return matched


def _by_origin(origins: Origins, site: str, kind: int) -> dict[Label, CallKey]:
    """Return the keys of a line's totals, unless two have the same origin."""
    keys = [key for key in origins if key[1] == site]
    found = {origins[key][kind]: key for key in keys}
    return found if len(found) == len(keys) else {}
