"""Add the messages to a schedule. The result is one program for each stage, which the executor runs.

On a GPU, a send or a receive occupies the device until its counterpart is running, and at any moment the rank may wait
for all of its device's work. NCCL also needs one launch order across communicators. So all transfers are put in one
order, that in which a simulation sends them, and each stage launches its part of that order between its actions. The
first unfinished transfer is then always launched at both ends, and a receive is posted well before it is needed.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lightning_pp.schedule.actions import Action, Cost, Edge, Message, Placement, Schedule, Span
from lightning_pp.schedule.simulator import simulate

LOOKAHEAD = 4  # receives that a stage keeps posted for each peer


class Instruction(NamedTuple):
    transfers: tuple[Message, ...]  # the sends and receives to launch on the device first, in this order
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
    last_transfers: tuple[Message, ...]  # to launch after the last action

    @functools.cached_property
    def first_quiet_action(self) -> Action | None:
        """Return the first action that no transfer follows, so that no other stage can be waiting for this one."""
        quiet = (each.action for each in reversed(self.instructions) if each.transfers)
        return None if self.last_transfers else next(quiet, self.instructions[0].action if self.instructions else None)


def write_programs(
    schedule: Schedule, placement: Placement, shortcuts: Iterable[Edge] = (), costs: Sequence[Cost] = ()
) -> list[Program]:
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

    before, after = _order_transfers(schedule, placement, costs or [Cost()] * len(placement), outputs)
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
            instructions[stage].append(Instruction(before[action], action, taken, tuple(delivered), sent))
    return [
        Program(placement, tuple(own), {peer: tuple(messages) for peer, messages in peers.items()}, tuple(last))
        for own, peers, last in zip(instructions, incoming, after, strict=True)
    ]


def _order_transfers(
    schedule: Schedule, placement: Placement, costs: Sequence[Cost], outputs: Callable[[Action], tuple[Message, ...]]
) -> tuple[dict[Action, tuple[Message, ...]], list[list[Message]]]:
    """Return the transfers that a stage launches before each action, and those that each stage is left with."""
    spans: list[Span] = []
    simulate(schedule, placement, costs, spans)
    # The position in `spans` settles ties, so that no event comes before its cause.
    events = sorted((time, at, is_end) for at, span in enumerate(spans) for is_end, time in enumerate(span[1:]))
    before: dict[Action, tuple[Message, ...]] = {}
    due: list[list[Message]] = [[] for _ in schedule]
    for _, at, is_end in events:
        action = spans[at].action
        stage = placement[action.chunk]
        if not is_end:
            before[action], due[stage] = tuple(due[stage]), []
        for message in outputs(action) if is_end else ():
            if (receiver := placement[message.target]) != stage:
                due[stage].append(message)
                due[receiver].append(message)
    return before, due
