"""Run one stage's program, whatever the schedule."""

from collections.abc import Callable, Hashable

from lightning_pp.partition.chunks import Packet, Worker
from lightning_pp.runtime.transport import Transport
from lightning_pp.schedule.actions import Action, Kind, Message
from lightning_pp.schedule.programs import Program

FAILED = Packet(None, ())


def execute(
    program: Program,
    chunks: Worker,
    micro_batches: int,
    transport: Transport,
    step: Hashable,
    before: Callable[[Action], None],
    after: Callable[[Action, bool], None],
) -> tuple[Exception, Action] | None:
    """Return this stage's first exception, if it had one.

    An exception never leaves a peer waiting: every scheduled message is still sent, if only to say that the
    micro-batch failed. A micro-batch that fails in its forward adds nothing to any gradient, so it can be run again.

    Replicas that work in lockstep run one program, which may have more than this replica's `micro_batches`. The rest
    are skipped like failed ones. `after` is told of every action, and whether it was done.
    """

    def topic(message: Message) -> Hashable:
        return step, *message[:3]

    for peer, messages in program.incoming.items():
        transport.expect(peer, [(message, topic(message)) for message in messages])
    failure: tuple[Exception, Action] | None = None
    lost: set[int] = set()
    for action, inputs, delivered, outputs in program.instructions:
        kind, chunk, index = action
        inbox = {message.source: transport.take(program.placement[message.source], message) for message in inputs}
        for message in delivered:
            transport.release(message)
        packets = [FAILED] * len(outputs)
        if any(packet.header is None for packet in inbox.values()) or (failure and kind is Kind.FORWARD):
            lost.add(index)
        if index not in lost and index < micro_batches:
            try:
                before(action)
                run = chunks.forward if kind is Kind.FORWARD else chunks.backward
                packets = run(chunk, index, inbox, [message.target for message in outputs])
            except Exception as error:
                # A failed backward may have left half a gradient behind, so it outranks what could be tried again.
                if failure is None or failure[1].kind < kind:
                    failure = error, action
                lost.add(index)
        if index in lost:
            chunks.discard(chunk, index)
        for message, packet in zip(outputs, packets, strict=True):
            transport.send(program.placement[message.target], message, topic(message), packet)
        del inbox, packets
        after(action, index not in lost and index < micro_batches)
    return failure
