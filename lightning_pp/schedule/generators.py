"""Generate a schedule from a placement, a number of micro-batches and the chunks' costs.

The table shows two stages and four micro-batches. Capitals are forwards, and a prime marks a stage's second chunk:

    gpipe        stage 0   A B C D . . a b c d
                 stage 1   . A B C D a b c d .

    1f1b         stage 0   A B . a C b D c . d
                 stage 1   . A a B b C c D d .

    interleaved  stage 0   A  B  A' B' C  a' D  b' C' a  D' b  .  c' .  d' c  d
                 stage 1   .  A  B  A' a' B' b' C  a  D  b  C' c' D' d' c  d  .
"""

from collections import deque
from collections.abc import Callable, Sequence

from lightning_pp.schedule.actions import Action, Cost, Kind, Placement, Schedule
from lightning_pp.schedule.zero_bubble import v_half, zero_bubble

Generator = Callable[[Placement, int, Sequence[Cost]], Schedule]
_KINDS = Kind.FORWARD, Kind.BACKWARD


def forward_only(placement: Placement, micro_batches: int, costs: Sequence[Cost] = ()) -> Schedule:
    """Schedule only forwards, for evaluation."""
    return tuple(tuple(_queue(Kind.FORWARD, stage, placement, micro_batches)) for stage in _stages(placement))


def gpipe(placement: Placement, micro_batches: int, costs: Sequence[Cost] = ()) -> Schedule:
    """Schedule every forward, then every backward."""
    return _alternate(placement, micro_batches, lambda stage: len(placement) * micro_batches)


def one_f_one_b(placement: Placement, micro_batches: int, costs: Sequence[Cost] = ()) -> Schedule:
    """Schedule forwards until the pipeline is full, then a forward and a backward in turn.

    This is 1F1B where each stage holds one chunk, and interleaved 1F1B where they hold several.
    """
    round_size = len(_rounds(placement, micro_batches)[0])
    # Interleaving sends more messages. A deeper warm-up, as in Megatron-LM, gives them time to arrive.
    depth = 2 if len(placement) > len(set(placement)) else 1

    def warm_up(stage: int) -> int:
        chunks = _chunks(stage, placement)
        return (len(chunks) - 1) * round_size + depth * (len(placement) - 1 - chunks[-1]) if chunks else 0

    return _alternate(placement, micro_batches, warm_up)


GENERATORS: dict[str, Generator] = {
    "gpipe": gpipe,
    "1f1b": one_f_one_b,
    "interleaved": one_f_one_b,
    "zero_bubble": zero_bubble,
    "zero_bubble_v": zero_bubble,
    "v_half": v_half,
}
SPLITTING_BACKWARD = ("zero_bubble", "zero_bubble_v", "v_half")
V_SHAPED = ("zero_bubble_v", "v_half")
WITH_TWO_CHUNKS = ("interleaved", *V_SHAPED)  # by default


def place(schedule: str, stages: int, chunks: int) -> Placement:
    """Deal chunks to the stages round-robin, or back and forth for a V. The last stage always gets the last chunk."""
    turns = [schedule in V_SHAPED and (chunks - lap) % 2 == 0 for lap in range(chunks)]
    return tuple(stage for backwards in turns for stage in range(stages)[:: -1 if backwards else 1])


def _stages(placement: Placement) -> range:
    return range(max(placement) + 1)


def _chunks(stage: int, placement: Placement) -> list[int]:
    return [chunk for chunk, holder in enumerate(placement) if holder == stage]


def _rounds(placement: Placement, micro_batches: int) -> list[range]:
    """Group micro-batches into runs that visit a chunk together, each long enough to fill the stages if possible."""
    count = max(1, micro_batches // len(set(placement)))
    size, longer = divmod(micro_batches, count)
    starts = [index * size + min(index, longer) for index in range(count + 1)]
    return [range(starts[index], starts[index + 1]) for index in range(count)]


def _queue(kind: Kind, stage: int, placement: Placement, micro_batches: int) -> deque[Action]:
    chunks = _chunks(stage, placement)[:: 1 if kind is Kind.FORWARD else -1]
    rounds = _rounds(placement, micro_batches)
    return deque(Action(kind, chunk, index) for members in rounds for chunk in chunks for index in members)


def _alternate(placement: Placement, micro_batches: int, warm_up: Callable[[int], int]) -> Schedule:
    """Merge each stage's queue of forwards with its queue of backwards.

    An action is listed only after the one that it waits for, so the result cannot deadlock. All queues follow one
    global order, so when every stage's preferred action is blocked, the head of some other queue can go instead.
    """
    stages = _stages(placement)
    queues = [[_queue(kind, stage, placement, micro_batches) for kind in _KINDS] for stage in stages]
    allowances = [warm_up(stage) for stage in stages]
    orders: list[list[Action]] = [[] for _ in stages]
    listed: set[Action] = set()

    def advance(stage: int, kind: Kind) -> bool:
        queue = queues[stage][kind]
        if not queue or ((needed := _prerequisite(queue[0], len(placement))) and needed not in listed):
            return False
        listed.add(queue[0])
        orders[stage].append(queue.popleft())
        return True

    def wish(stage: int) -> Kind:
        forwards, backwards = queues[stage]
        return Kind.FORWARD if forwards and len(backwards) - len(forwards) <= allowances[stage] else Kind.BACKWARD

    while len(listed) < 2 * len(placement) * micro_batches:
        if not sum(advance(stage, wish(stage)) for stage in stages):
            next(stage for kind in reversed(_KINDS) for stage in stages if advance(stage, kind))
    return tuple(map(tuple, orders))


def _prerequisite(action: Action, chunks: int) -> Action | None:
    kind, chunk, micro_batch = action
    if kind is Kind.FORWARD:
        return Action(kind, chunk - 1, micro_batch) if chunk else None
    return Action(kind, chunk + 1, micro_batch) if chunk + 1 < chunks else Action(Kind.FORWARD, chunk, micro_batch)
