"""Give a model's batch norms numbers that all ranks share, and keep the order in which they are usually called."""

import zlib
from collections import Counter
from collections.abc import Iterable

from torch import nn

from lightning_pp.batchnorm.errors import BatchNormError
from lightning_pp.batchnorm.synced_norm import SyncedNorm

_UNPLANNED = -(2**40)


class Order:
    """When ranks come to different layers, this planned order of calls says which of them has skipped one."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._turns: dict[tuple[str, int], int] = {}  # by name and earlier calls of that layer
        self.learn(names)

    def turn(self, name: str, earlier_calls: int) -> int | None:
        return self._turns.get((name, earlier_calls))

    def learn(self, names: Iterable[str]) -> None:
        """Adopt a pass's order. A call that it lacks stays behind the call that it followed."""
        counts: Counter[str] = Counter()
        calls = []
        for name in names:
            calls.append((name, counts[name]))
            counts[name] += 1
        turns = [self._turns.get(call, -1) for call in calls]
        if -1 not in turns and turns == sorted(turns):
            return
        place = 0
        for call in self._turns:
            if call in calls:
                place = calls.index(call)
            else:
                calls.insert(place, call)
            place += 1
        self._turns = {call: turn for turn, call in enumerate(calls)}


class Registry:
    def __init__(self, root: nn.Module, order: Order | None = None, label: str = "") -> None:
        """`label` tells apart models that are built alike."""
        found = [(name, module) for name, module in root.named_modules() if isinstance(module, SyncedNorm)]
        self.names = [name or type(root).__name__ for name, _ in found]
        self.layers = [layer for _, layer in found]
        self.order = order or Order()
        self.fingerprint = zlib.crc32(repr([label, *((name, layer.num_features) for name, layer in found)]).encode())
        self._numbers = {id(layer): number for number, layer in enumerate(self.layers)}

    def number_of(self, layer: nn.Module) -> int:
        if id(layer) not in self._numbers:
            raise BatchNormError(
                f"{layer} is called by a model of which it is no submodule, so the other ranks cannot tell which "
                "layer it is. Register it in the model, for instance in an `nn.ModuleList` in place of a list."
            )
        return self._numbers[id(layer)]

    def turn(self, number: int, earlier_calls: int) -> int:
        """Return the call's place in the order. One that is new is likely optional, so it goes before the rest."""
        turn = self.order.turn(self.names[number], earlier_calls)
        return _UNPLANNED + earlier_calls * len(self.layers) + number if turn is None else turn
