"""In the forward, the ranks agree on one sequence of calls, though each may skip some. A round is one all-gather.

    replica 0 comes with   A  B  C  close
    replica 1 comes with   A  C  C  close
    the round is for       A  B  C  the end

A skip and a swap look alike in the second round. The planned order lets B go first, and replica 1 takes part with no
samples. If it comes with B later, it was a swap.
"""

from collections import Counter

import torch
from torch import Tensor

from lightning_pp.batchnorm import kernels
from lightning_pp.batchnorm.channel import Header, Kind
from lightning_pp.batchnorm.pending_collectives import Call, PendingCollectives
from lightning_pp.batchnorm.synced_norm import SyncedNorm, count_batch


class Agreement:
    def __init__(self, collectives: PendingCollectives) -> None:
        self._collectives, self._registry = collectives, collectives.registry
        self._sequence: list[int] = []
        self._counts: Counter[int] = Counter()
        self._called_here: Counter[int] = Counter()
        # By rank and a layer that it sat out: the layer that it was waiting with, and a rank that did not wait.
        self._passed: dict[tuple[int, int], tuple[int, int]] = {}

    def call(self, layer: SyncedNorm, x: Tensor, needs_gradient: bool) -> Call:
        number, width = self._registry.number_of(layer), layer.num_features
        if x.shape[1] != width:
            raise ValueError(f"`{self._registry.names[number]}` has {width} channels, but its input has {x.shape[1]}.")
        turn = self._registry.turn(number, self._counts[number])
        header = Header(Kind.CALL, 0, 0, number, width, x.numel() // width, turn, needs_gradient)
        moments = kernels.moments(x.detach(), layer.eps)
        while (call := self._round(header, moments)) is None or call.layer != number:
            pass
        self._called_here[number] += 1
        return call

    def close(self) -> None:
        """Take part with no samples until every rank has come to its end."""
        while self._round(Header(Kind.CLOSE), None) is not None:
            pass
        self._collectives.is_closed = True
        self._registry.order.learn(self._registry.names[number] for number in self._sequence)

    def skipped(self) -> list[SyncedNorm]:
        """Return the layers that only other ranks called."""
        return [self._registry.layers[number] for number in self._counts if number not in self._called_here]

    def attendance(self) -> tuple[set[str], set[str]]:
        """Return the names of the layers that this rank called, and of those that others called more often."""
        names = self._registry.names
        return {names[n] for n in self._called_here}, {names[n] for n in self._counts - self._called_here}

    def _round(self, header: Header, moments: Tensor | None) -> Call | None:
        collectives = self._collectives
        headers, rows = collectives.round(header, moments)
        waiting = {rank: other for rank, other in enumerate(headers) if other.kind == Kind.CALL}
        if not waiting:
            return None
        first = min(waiting.values(), key=lambda other: (other.turn, other.layer))
        callers = [rank for rank, other in waiting.items() if other.layer == first.layer]
        if first.turn < 0 and all((rank, first.layer) in self._passed for rank in callers):
            self._refuse_swap(callers[0], first.layer)
        for rank in waiting.keys() - callers:
            self._passed.setdefault((rank, first.layer), (waiting[rank].layer, callers[0]))
        self._sequence.append(first.layer)
        self._counts[first.layer] += 1

        layer = self._registry.layers[first.layer]
        counts = [waiting[rank].samples for rank in callers]
        if sum(counts) == 1:
            collectives.stop(
                f"Expected more than 1 value per channel when training, but `{self._registry.names[first.layer]}` got "
                "one from all replicas together. Give it more samples.",
                ValueError,
            )
        statistics = kernels.combine(counts, rows[callers, :, : first.width], layer.eps)
        _track(layer, statistics)
        if not any(waiting[rank].gradient for rank in callers):
            return Call(first.layer, statistics, None)
        collectives.calls.append(Call(first.layer, statistics, len(collectives.calls)))
        return collectives.calls[-1]

    def _refuse_swap(self, rank: int, layer: int) -> None:
        instead, peer = self._passed[rank, layer]
        late, early = self._registry.names[layer], self._registry.names[instead]
        self._collectives.stop(
            f"The replicas call batch norms in different orders: replica {rank} calls `{late}` after `{early}`, but "
            f"replica {peer} came to `{late}` first. Call them in one order everywhere. If replica {peer} only skips "
            f"`{early}`, register `{early}` before `{late}` in the model: until a step has shown the order of calls, "
            "that of registration stands in for it."
        )


@torch.no_grad()
def _track(layer: SyncedNorm, statistics: kernels.Statistics) -> None:
    if not layer.training or not layer.track_running_stats:
        return
    share, samples = count_batch(layer), statistics.samples
    if samples:
        unbiased = statistics.variance * (samples / (samples - 1))
        for running, value in (layer.running_mean, statistics.mean), (layer.running_var, unbiased):
            if running is not None:
                running.copy_((1 - share) * running.double() + share * value)
