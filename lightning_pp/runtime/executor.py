"""Run one stage's program, whatever the schedule."""

from collections.abc import Hashable, Sequence

from lightning_pp.distributed.transport import Transport
from lightning_pp.replay.chunks import Packet
from lightning_pp.runtime.actor import Actor
from lightning_pp.schedule.actions import Action, Kind, Message
from lightning_pp.schedule.programs import Program

FAILED = Packet(None, ())


def execute(program: Program, actor: Actor, transport: Transport, step: Hashable) -> tuple[Exception, Action] | None:
    """Run the program. Return this stage's first exception and the action that raised it, or None.

    An exception never leaves a peer waiting: every scheduled message is still sent, if only to say that the
    micro-batch failed. A micro-batch that fails in its forward adds nothing to any gradient, so it can be run again.

    Replicas that synchronise during a batch share one program, which may have more micro-batches than this one has.
    """

    def topic(message: Message) -> Hashable:
        return step, *message[:3]

    def launch(transfers: Sequence[Message]) -> None:
        for message in transfers:
            transport.launch(program.placement[message.source], message)

    for peer, messages in program.incoming.items():
        transport.expect(peer, [(message, topic(message)) for message in messages])
    failure: tuple[Exception, Action] | None = None
    lost: set[int] = set()
    for transfers, action, inputs, delivered, outputs in program.instructions:
        launch(transfers)
        if action is program.first_quiet_action:
            actor.end_transfers()
        kind, index = action.kind, action.micro_batch
        inbox = {message.source: transport.take(program.placement[message.source], message) for message in inputs}
        for message in delivered:
            transport.release(message)
        packets, is_own = [FAILED] * len(outputs), index < actor.micro_batches
        if (is_own and any(packet.header is None for packet in inbox.values())) or (failure and kind is Kind.FORWARD):
            lost.add(index)
        try:
            if index not in lost and is_own:
                with actor.timing(action):
                    packets = actor.perform(action, inbox, [message.target for message in outputs])
            elif index not in lost:
                actor.sit_out(action)
        except Exception as error:
            actor.raise_if_alone(error)
            # A failed backward may have left half a gradient behind, so it outranks what could be tried again.
            if failure is None or (
                failure[1].kind is Kind.FORWARD and kind is not Kind.FORWARD and not actor.only_follows(error)
            ):
                failure = error, action
            lost.add(index)
        if index in lost:
            actor.abandon(action)
        for message, packet in zip(outputs, packets, strict=True):
            transport.send(program.placement[message.target], message, topic(message), packet, later=True)
        del inbox, packets
        actor.follow_up(action)
    launch(program.last_transfers)
    return failure
