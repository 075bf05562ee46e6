"""Add the messages to a schedule. The result is one program for each stage, which the executor runs."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lightning_pp.schedule.actions import Action, Edge, Message, Placement, Schedule

LOOKAHEAD = 4  # receives that a stage keeps posted for each peer


class Instruction(NamedTuple):
    action: Action
    inputs: tuple[Message, ...]
    delivered: tuple[Message, ...]  # own sends that must have arrived if the inputs have, so waiting on them is free
    outputs: tuple[Message, ...]


@dataclass(frozen=True)
class Program:
    """Lists one stage's work for a batch."""

    placement: Placement
    instructions: tuple[Instruction, ...]
    # Peer -> its messages, in the order in which it sends them. NCCL has no tags, so we must receive in that order.
    incoming: dict[int, tuple[Message, ...]]


def write_programs(schedule: Schedule, placement: Placement, shortcuts: Iterable[Edge] = ()) -> list[Program]:
    """Return each stage's program. A chunk exchanges messages with its neighbours, and along the `shortcuts`."""
    later, earlier = defaultdict(list), defaultdict(list)
    for first, second in sorted({*shortcuts, *((chunk, chunk + 1) for chunk in range(len(placement) - 1))}):
        later[first].append(second)
        earlier[second].append(first)
    sources: tuple[dict[int, list[int]], ...] = (earlier, later, {})  # by kind
    targets: tuple[dict[int, list[int]], ...] = (later, earlier, {})

    def inputs(action: Action) -> tuple[Message, ...]:
        kind, chunk, index = action
        return tuple(Message(kind, peer, chunk, index) for peer in sources[kind].get(chunk, ()))

    def outputs(action: Action) -> tuple[Message, ...]:
        kind, chunk, index = action
        return tuple(Message(kind, chunk, peer, index) for peer in targets[kind].get(chunk, ()))

    position = {action: index for actions in schedule for index, action in enumerate(actions)}
    incoming: list[dict[int, list[Message]]] = [defaultdict(list) for _ in schedule]
    instructions: list[list[Instruction]] = [[] for _ in schedule]
    for stage, actions in enumerate(schedule):
        in_flight: dict[int, deque[Message]] = defaultdict(deque)
        for action in actions:
            delivered, taken, sent = [], inputs(action), outputs(action)
            for message in taken:
                # The peer sent this after it had taken the inputs of all its actions so far.
                sent_at = position[Action(message.kind, message.source, message.micro_batch)]
                queue = in_flight[placement[message.source]]
                while queue and position[Action(queue[0].kind, queue[0].target, queue[0].micro_batch)] <= sent_at:
                    delivered.append(queue.popleft())
            for message in sent:
                if (peer := placement[message.target]) != stage:
                    in_flight[peer].append(message)
                    incoming[peer][stage].append(message)
            instructions[stage].append(Instruction(action, taken, tuple(delivered), sent))
    return [
        Program(placement, tuple(own), {peer: tuple(messages) for peer, messages in peers.items()})
        for own, peers in zip(instructions, incoming, strict=True)
    ]
