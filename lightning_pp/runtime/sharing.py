"""Send the last stage's batch to the other stages before a step, and its news (output and state changes) after it."""

import contextlib
from typing import Any

from torch import nn

from lightning_pp.distributed import wire
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.distributed.transport import Transport
from lightning_pp.errors import PipelineError
from lightning_pp.microbatch.splitting import MicroBatch
from lightning_pp.replay.chunks import Packet
from lightning_pp.runtime.executor import FAILED
from lightning_pp.state.views import StateUpdate
from lightning_pp.utilities.pickling import UNPICKLABLE
from lightning_pp.utilities.trees import reachable


class Sharing:
    """Serialising (`wrap_*`) can fail, so it is separate from sending, for which the other stages always wait."""

    def __init__(self, root: nn.Module, ranks: Ranks, transport: Transport) -> None:
        self._ranks, self._transport = ranks, transport
        self._modules = dict(root.named_modules())
        self._module_names = {id(module): name for name, module in self._modules.items()}
        transport.connect((ranks.last_stage, stage) for stage in range(ranks.stages))

    def can_send(self, item: Any) -> bool:
        return self._ranks.stages == 1 or wire.can_wrap(item, self._module_names)

    def from_first_shard(self, batch: Any) -> Any:
        """On the last stage, return the batch of the replica's first shard, since the shards' loaders may differ."""
        ranks, head = self._ranks, self._ranks.head_of(self._ranks.replica)
        if ranks.rank != head:
            if isinstance(packet := self._transport.receive_object(head), PipelineError):
                raise packet
            return wire.unwrap(packet, lambda name: _local_definitions(batch)[name])
        packet = PipelineError("The first shard could not send its batch.")
        try:
            packet = self._wrap(batch) if ranks.shards > 1 else None
        finally:
            for shard in range(1, ranks.shards):
                self._transport.send_object(packet, head + shard)
        return batch

    def wrap_batch(self, micro_batches: list[MicroBatch]) -> Packet | None:
        return None if self._ranks.stages == 1 else self._wrap(micro_batches)

    def _wrap(self, data: Any) -> Packet:
        with contextlib.suppress(*UNPICKLABLE):
            return wire.wrap(data)
        try:
            return wire.wrap(data, {id(found): name for name, found in _local_definitions(data).items()})
        except UNPICKLABLE as error:
            raise PipelineError(
                f"The batch cannot be sent to the other stages: {error}. Leave that entry out of it, in the collate "
                "function or in `on_before_batch_transfer`."
            ) from error

    def wrap_news(self, output: Any, update: StateUpdate, earlier: Any) -> Packet | None:
        """`earlier` has the updates after each batch, if the micro-batches are the batches of a window."""
        has_news = output is not None or any(update)
        return wire.wrap((output, update, earlier), self._module_names) if has_news else None

    def send_batch(self, step: str, packet: Packet | None, enclosed: Any) -> None:
        header, tensors = packet or FAILED
        self._send(("batch", step), Packet((header, enclosed), tensors))

    def send_news(self, step: str, packet: Packet | None) -> None:
        self._send(("news", step), packet or FAILED)

    def receive_batch(self, step: str, own_batch: Any) -> tuple[list[MicroBatch], Any]:
        """Return the last stage's micro-batches, and the `enclosed` object that it gave to `send_batch`."""
        (header, enclosed), tensors = self._receive(("batch", step))
        if header is None:
            return [], enclosed
        return wire.unwrap(Packet(header, tensors), lambda name: _local_definitions(own_batch)[name]), enclosed

    def receive_news(self, step: str) -> tuple[Any, StateUpdate, Any]:
        return wire.unwrap(self._receive(("news", step)), self._modules.__getitem__)

    def _send(self, topic: tuple[str, str], packet: Packet) -> None:
        for stage in range(self._ranks.last_stage):
            self._transport.send(stage, (topic, stage), topic, packet)
            if self._ranks.has_device_lane:  # each stage's message is a copy, which would last through the batch
                self._transport.release((topic, stage))

    def _receive(self, topic: tuple[str, str]) -> Packet:
        self._transport.expect(self._ranks.last_stage, [(topic, topic)])
        return self._transport.take(self._ranks.last_stage, topic)


def _local_definitions(batch: Any) -> dict[str, Any]:
    """Find the batch's locally defined classes and functions. They do not pickle, but each stage has its own."""
    found = (definition for item in reachable(batch) for definition in (item, type(item)))
    return {item.__qualname__: item for item in found if callable(item) and "<" in getattr(item, "__qualname__", "")}
