"""Prove that programs cannot hang."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence

from lightning_pp.errors import PipelineError
from lightning_pp.schedule.actions import Message
from lightning_pp.schedule.programs import LOOKAHEAD, Program


class DeadlockError(PipelineError):
    """The programs would wait for each other for ever."""


def prove_deadlock_free(
    programs: Sequence[Program],
    lookahead: int = LOOKAHEAD,
    communicator: Callable[[int, int], Hashable] = lambda sender, receiver: (sender, receiver),
) -> None:
    """Raise unless the programs finish under NCCL's rules, which are stricter than gloo's.

    There are no tags. A rank's sends and receives on one communicator happen first in, first out, and each blocks
    that queue until it meets its counterpart, so a receive posted early holds up whatever is behind it. Stages post
    `lookahead` receives ahead, as the transport does. No transfer can disable another, so one order of events stands
    for all.
    """
    queues: dict[tuple[Hashable, int], deque[tuple[bool, Message]]] = defaultdict(deque)
    arrived: set[Message] = set()

    def enqueue(sender: int, receiver: int, message: Message, sending: bool) -> None:
        channel = communicator(sender, receiver)
        queues[channel, sender if sending else receiver].append((sending, message))
        ours, theirs = queues[channel, sender], queues[channel, receiver]
        while ours and theirs and ours[0][0] != theirs[0][0]:
            (_, first), (_, second) = ours.popleft(), theirs.popleft()
            if first != second:
                raise DeadlockError(f"Stages {sender} and {receiver} would take {first} and {second} for each other.")
            arrived.add(first)

    def run(stage: int, program: Program) -> Iterator[Message]:
        posted: Counter[int] = Counter()
        untaken = {peer: deque(messages) for peer, messages in program.incoming.items()}
        taken: set[Message] = set()

        def post(peer: int, count: int) -> None:
            for message in program.incoming[peer][posted[peer] : posted[peer] + count]:
                enqueue(peer, stage, message, sending=False)
                posted[peer] += 1

        for peer in program.incoming:
            post(peer, lookahead)
        for _, inputs, delivered, outputs in program.instructions:
            for message in inputs:
                peer = program.placement[message.source]
                while message not in taken and untaken.get(peer):
                    post(peer, 0 if lookahead else 1)
                    yield untaken[peer][0]
                    taken.add(untaken[peer].popleft())
                    post(peer, 1 if lookahead else 0)
                yield message
            yield from delivered
            for message in outputs:
                if (peer := program.placement[message.target]) == stage:
                    arrived.add(message)
                else:
                    enqueue(stage, peer, message, sending=True)
        for instruction in program.instructions:
            yield from instruction.outputs

    _drive([run(stage, program) for stage, program in enumerate(programs)], arrived.__contains__)


def _drive(stages: list[Iterator[Message]], has_arrived: Callable[[Message], bool]) -> None:
    """Advance stages, which yield the messages that they wait for, until all have ended."""
    waiting: dict[int, Message | None] = dict.fromkeys(range(len(stages)))
    while waiting:
        free = [stage for stage, message in waiting.items() if message is None or has_arrived(message)]
        if not free:
            raise DeadlockError("; ".join(f"stage {stage} waits for {message}" for stage, message in waiting.items()))
        for stage in free:
            waiting[stage] = next((message for message in stages[stage] if not has_arrived(message)), None)
            if waiting[stage] is None:
                del waiting[stage]
