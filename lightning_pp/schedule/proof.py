"""Prove that programs cannot hang."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from lightning_pp.schedule.actions import DeadlockError, Message
from lightning_pp.schedule.programs import LOOKAHEAD, Program


class _Transfer(NamedTuple):
    message: Message


_Wait = Message | _Transfer  # a frame's arrival, or the end of its tensors' transfer


def prove_deadlock_free(
    programs: Sequence[Program],
    lookahead: int = LOOKAHEAD,
    communicator: Callable[[int, int], Hashable] = lambda sender, receiver: (sender, receiver),
    on_device: bool = True,
) -> None:
    """Raise unless the programs finish under the strictest reading of NCCL's and gloo's rules.

    A message's frame goes from host to host. There are no tags: a rank's sends and receives on one communicator happen
    first in, first out, and each blocks that queue until it meets its counterpart. Stages post `lookahead` receives
    ahead, as the transport does.

    If the tensors follow `on_device`, a device runs one transfer at a time, in launch order across all communicators,
    and every action waits for all of them. A receive can be launched only once its frame has told the size.

    No transfer can disable another, so one order of events stands for all.
    """
    launches: Counter[Message] = Counter()
    queues: dict[tuple[Hashable, int], deque[tuple[bool, Message]]] = defaultdict(deque)
    arrived: set[_Wait] = set()

    def enqueue(sender: int, receiver: int, message: Message, sending: bool) -> None:
        channel = communicator(sender, receiver)
        queues[channel, sender if sending else receiver].append((sending, message))
        ours, theirs = queues[channel, sender], queues[channel, receiver]
        while ours and theirs and ours[0][0] != theirs[0][0]:
            (_, first), (_, second) = ours.popleft(), theirs.popleft()
            if first != second:
                raise DeadlockError(f"Stages {sender} and {receiver} would take {first} and {second} for each other.")
            arrived.add(first)

    def run(stage: int, program: Program) -> Iterator[_Wait]:
        posted: Counter[int] = Counter()
        untaken = {peer: deque(messages) for peer, messages in program.incoming.items()}
        taken: set[Message] = set()

        def post(peer: int, count: int) -> None:
            for message in program.incoming[peer][posted[peer] : posted[peer] + count]:
                enqueue(peer, stage, message, sending=False)
                posted[peer] += 1

        def take(message: Message) -> Iterator[_Wait]:
            peer = program.placement[message.source]
            while message not in taken and untaken.get(peer):
                post(peer, 0 if lookahead else 1)
                yield untaken[peer][0]
                taken.add(untaken[peer].popleft())
                post(peer, 1 if lookahead else 0)
            yield message

        def launch(transfers: Sequence[Message]) -> Iterator[_Wait]:
            for message in transfers if on_device else ():
                if program.placement[message.target] == stage:
                    yield from take(message)
                launches[message] += 1
                if launches[message] == 2:
                    arrived.add(_Transfer(message))
                yield _Transfer(message)

        for peer in program.incoming:
            post(peer, lookahead)
        for transfers, _, inputs, delivered, outputs in program.instructions:
            yield from launch(transfers)
            for message in inputs:
                yield from take(message)
                yield from [_Transfer(message)] * (on_device and program.placement[message.source] != stage)
            yield from delivered
            for message in outputs:
                if (peer := program.placement[message.target]) == stage:
                    arrived.add(message)
                else:
                    enqueue(stage, peer, message, sending=True)
        yield from launch(program.last_transfers)
        for instruction in program.instructions:
            yield from instruction.outputs

    _drive([run(stage, program) for stage, program in enumerate(programs)], arrived.__contains__)


def _drive(stages: list[Iterator[_Wait]], has_arrived: Callable[[_Wait], bool]) -> None:
    """Advance stages, which yield what they wait for, until all have ended."""
    waiting: dict[int, _Wait | None] = dict.fromkeys(range(len(stages)))
    while waiting:
        free = [stage for stage, message in waiting.items() if message is None or has_arrived(message)]
        if not free:
            raise DeadlockError("; ".join(f"stage {stage} waits for {message}" for stage, message in waiting.items()))
        for stage in free:
            waiting[stage] = next((message for message in stages[stage] if not has_arrived(message)), None)
            if waiting[stage] is None:
                del waiting[stage]
