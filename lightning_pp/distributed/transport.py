"""Move packets between the stages of a replica.

A receive must be posted with a size, but only the sender knows how large a packet is. So each packet travels over gloo
as a frame of bytes, and both ends size the receive by the largest earlier frame on the same topic; what does not fit
follows in a second message. Under NCCL the device's tensors follow separately, on a communicator for this sender and
receiver in this direction alone. The frame's header is read on the host, so nothing waits for the device.

NCCL starts a transfer when the current stream has finished its earlier work. A receive is therefore launched from a
stream of its own, so that it overlaps with the kernels before it. Only `take` makes the compute stream wait for it.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_pp.distributed import wire
from lightning_pp.distributed.hang_report import waits_for
from lightning_pp.distributed.ranks import Ranks
from lightning_pp.replay.chunks import Packet
from lightning_pp.schedule.programs import LOOKAHEAD

_FRAME, _OVERFLOW, _OBJECT = range(3)  # gloo tags
_SMALLEST = 256


class _Arrival(NamedTuple):
    frame: Tensor
    packing: wire.Packing
    block: Tensor | None
    work: Any  # the block's receive, which may still be running


class Transport:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._channels: dict[tuple[int, int], Any] = {}
        # The next three are keyed by sending stage, receiving stage and topic. Both ends keep the same values.
        self._packings: dict[Hashable, wire.Packing] = {}
        self._capacities: dict[Hashable, int] = defaultdict(lambda: _SMALLEST)
        self._largest: dict[Hashable, int] = defaultdict(int)
        self._expected: dict[int, deque[tuple[Hashable, Hashable]]] = defaultdict(deque)
        self._posted: dict[int, deque[tuple[Hashable, Hashable, Tensor, Any]]] = defaultdict(deque)
        self._arrived: dict[Hashable, _Arrival | Packet] = {}
        self._unlaunched: dict[Hashable, tuple[Tensor, int]] = {}  # blocks to send, each with its receiving stage
        self._device = torch.get_device_module(ranks.device)
        self._receiving = self._device.Stream()
        self._sending: dict[Hashable, list[tuple[Any, Tensor]]] = {}

    def uses_block(self, tensor: Tensor) -> bool:
        return tensor.device.type != "cpu" and self._ranks.has_device_lane

    def connect(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Create a device communicator for each (sender, receiver) pair of stages. All ranks must call this."""
        ranks = self._ranks
        between_ranks = {(sender, receiver) for sender, receiver in pairs if sender != receiver}
        for pair in sorted(between_ranks - self._channels.keys()) if ranks.has_device_lane else ():
            channel = self._channels[pair] = ranks.pipeline_for(pair, stages=pair)
            # NCCL's first send blocks the host until the receiver answers. Do it here, in the same order everywhere.
            sender, receiver = map(ranks.rank_of, pair)
            if ranks.rank == sender:
                dist.send(torch.zeros(1, device=ranks.device), receiver, channel)
            elif ranks.rank == receiver:
                dist.recv(torch.zeros(1, device=ranks.device), sender, channel)

    def expect(self, peer: int, messages: Iterable[tuple[Hashable, Hashable]]) -> None:
        """Announce (name, topic) pairs, in the order in which `peer` will send them."""
        self._expected[peer].extend(messages)
        self._post(peer)

    def send(self, peer: int, name: Hashable, topic: Hashable, packet: Packet, later: bool = False) -> None:
        """Start a send. With `later`, only the frame goes now, and the device's tensors wait for `launch`."""
        ranks = self._ranks
        if peer == ranks.stage:
            self._arrived[name] = packet
            return
        link = ranks.stage, peer, topic
        packing, capacity = wire.packing_of(packet, self.uses_block), self._capacities[link]
        frame, length, block = wire.write(packet, packing, packing == self._packings.get(link), capacity, ranks.device)
        self._packings[link], self._largest[link] = packing, max(self._largest[link], length)
        parts = {_FRAME: frame[:capacity]} | ({_OVERFLOW: frame[capacity:]} if length > capacity else {})
        receiver = ranks.rank_of(peer)
        self._sending[name] = [(ranks.host.send([data], receiver, tag), data) for tag, data in parts.items()]
        if block is not None:
            self._unlaunched[name] = block, peer
        if not later:
            self.launch(ranks.stage, name)

    @waits_for("stage {sender} to send {name}")
    def launch(self, sender: int, name: Hashable) -> None:
        """Launch this stage's end of a message's transfer on the device, if it has one."""
        if name in self._unlaunched:
            block, peer = self._unlaunched.pop(name)
            work = dist.isend(block, self._ranks.rank_of(peer), self._channels[sender, peer])
            self._sending[name].append((work, block))
        while self._ranks.has_device_lane and sender != self._ranks.stage and name not in self._arrived:
            self._receive(sender)

    @waits_for("stage {peer} to send {name}")
    def take(self, peer: int, name: Hashable) -> Packet:
        while name not in self._arrived:
            self._receive(peer)
        arrival = self._arrived.pop(name)
        if isinstance(arrival, Packet):  # from this stage
            return arrival
        frame, packing, block, work = arrival
        if block is not None:
            work.wait()
            # A later receive may be given the block's memory, so it must wait until that has been read.
            block = block.clone()
            self._receiving.wait_stream(self._device.current_stream())
        return wire.read(frame, packing, block)

    @waits_for("another stage to take {name}")
    def release(self, name: Hashable) -> None:
        """Wait for a send, and free its memory. gloo cannot be asked whether a send is done, only waited for."""
        for work, _ in self._sending.pop(name):
            work.wait()

    def finish(self) -> None:
        """End a batch. Capacities change only here, when no receive is posted."""
        for name in list(self._sending):
            self.release(name)
        for link, length in self._largest.items():
            self._capacities[link] = max(self._capacities[link], length)

    @waits_for("rank {rank} to take weights or optimizer state")
    def send_object(self, item: Any, rank: int) -> None:
        """Send an object through the host, and block. This is for weights and optimizer state, which seldom move."""
        packet = wire.wrap(item)
        frame, length, _ = wire.write(
            packet, wire.packing_of(packet, lambda tensor: False), False, 0, self._ranks.device
        )
        dist.send(torch.tensor(length), rank, self._ranks.host, _OBJECT)
        dist.send(frame, rank, self._ranks.host, _OBJECT)

    @waits_for("rank {rank} to send weights or optimizer state")
    def receive_object(self, rank: int, on_host: bool = False) -> Any:
        length = torch.tensor(0)
        dist.recv(length, rank, self._ranks.host, _OBJECT)
        frame = torch.empty(int(length), dtype=torch.uint8)
        dist.recv(frame, rank, self._ranks.host, _OBJECT)
        packing = wire.read_packing(frame, None)
        if on_host:
            packing = packing._replace(slots=tuple(slot._replace(device="cpu") for slot in packing.slots))
        return wire.unwrap(wire.read(frame, packing, None))

    def _post(self, peer: int) -> None:
        ranks, expected, posted = self._ranks, self._expected[peer], self._posted[peer]
        while expected and len(posted) < LOOKAHEAD:
            name, topic = expected.popleft()
            link = peer, ranks.stage, topic
            frame = torch.empty(self._capacities[link], dtype=torch.uint8)
            posted.append((name, link, frame, ranks.host.recv([frame], ranks.rank_of(peer), _FRAME)))

    def _receive(self, peer: int) -> None:
        ranks, block = self._ranks, None
        name, link, frame, work = self._posted[peer].popleft()
        self._post(peer)
        work.wait()
        length = wire.length_of(frame)
        self._largest[link] = max(self._largest[link], length)
        if length > len(frame):
            rest = torch.empty(length - len(frame), dtype=torch.uint8)
            dist.recv(rest, ranks.rank_of(peer), ranks.host, _OVERFLOW)
            frame = torch.cat([frame, rest])
        packing = self._packings[link] = wire.read_packing(frame, self._packings.get(link))
        if packing.block_bytes:
            with self._device.stream(self._receiving):
                block = torch.empty(packing.block_bytes, dtype=torch.uint8, device=ranks.device)
                work = dist.irecv(block, ranks.rank_of(peer), self._channels[peer, ranks.stage])
        self._arrived[name] = _Arrival(frame, packing, block, work)
