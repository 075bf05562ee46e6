import dataclasses
import graphlib
import itertools
import random

import pytest

from lightning_pp.schedule.actions import Action, Cost, DeadlockError, Kind
from lightning_pp.schedule.generators import GENERATORS, forward_only, gpipe, one_f_one_b, place
from lightning_pp.schedule.programs import write_programs
from lightning_pp.schedule.proof import prove_deadlock_free
from lightning_pp.schedule.simulator import simulate
from lightning_pp.schedule.zero_bubble import zero_bubble

F, B, W = Kind


def idle_share(result):
    return 1 - sum(result.busy) / (result.time * len(result.busy))


def round_robin(stages, chunks):
    return tuple(range(stages)) * chunks


def draw(seed):
    """A placement, regular or with returns to any stage, some shortcuts and a number of micro-batches."""
    rng = random.Random(seed)
    stages = rng.randint(1, 6)
    placement = round_robin(stages, rng.randint(1, 3))
    if seed % 2:
        placement += tuple(rng.randrange(stages) for _ in range(rng.randint(1, 5)))
    pairs = list(itertools.combinations(range(len(placement)), 2))
    return placement, rng.sample(pairs, min(len(pairs), rng.randint(0, 4))), rng.randint(1, 13)


def with_random_costs(placement, count):
    rng = random.Random(repr((placement, count)))
    return zero_bubble(
        placement, count, [Cost(*(rng.choice([0.01, 1, 5]) * rng.random() for _ in Cost._fields)) for _ in placement]
    )


def simulated(generate, placement, count, **cost):
    costs = [Cost(**cost)] * len(placement)
    return simulate(generate(placement, count, costs), placement, costs)


@pytest.mark.parametrize(
    ("generate", "kinds"),
    [(gpipe, (F, B)), (one_f_one_b, (F, B)), (forward_only, (F,)), (with_random_costs, (F, B, W))],
)
def test_every_action_runs_once_on_its_stage_and_in_micro_batch_order(generate, kinds):
    for placement, _, count in map(draw, range(150)):
        for stage, actions in enumerate(generate(placement, count)):
            own = [chunk for chunk, holder in enumerate(placement) if holder == stage]
            assert len(actions) == len(kinds) * len(own) * count
            for kind, chunk in itertools.product(kinds, own):
                assert [a.micro_batch for a in actions if a[:2] == (kind, chunk)] == list(range(count))


@pytest.mark.parametrize("generate", [gpipe, one_f_one_b, with_random_costs])
def test_the_stages_orders_keep_every_dependency(generate):
    for placement, _, count in map(draw, range(150)):
        chain = [(F, chunk) for chunk in range(len(placement))] + [(B, chunk) for chunk in range(len(placement))][::-1]
        schedule = generate(placement, count)
        assert all(own.index(a._replace(kind=B)) < at for own in schedule for at, a in enumerate(own) if a.kind is W)
        queues, progress = [[action for action in own if action.kind is not W] for own in schedule], [0] * count
        while any(queues):
            ready = [queue for queue in queues if queue and queue[0][:2] == chain[progress[queue[0].micro_batch]]]
            assert ready, (placement, count)
            progress[ready[0].pop(0).micro_batch] += 1


@pytest.mark.parametrize("generate", [gpipe, one_f_one_b, forward_only, with_random_costs])
@pytest.mark.parametrize("lookahead", [0, 1, 4])
def test_no_deadlock_under_nccl_rules(generate, lookahead):
    for placement, shortcuts, count in map(draw, range(80)):
        programs = write_programs(generate(placement, count), placement, shortcuts)
        prove_deadlock_free(programs, lookahead)
        sent = [m for program in programs for instruction in program.instructions for m in instruction.outputs]
        taken = [m for program in programs for instruction in program.instructions for m in instruction.inputs]
        assert sorted(sent) == sorted(taken)


@pytest.mark.parametrize("name", GENERATORS)
def test_every_schedule_survives_actions_that_wait_for_the_whole_device(name):
    for seed in range(60):
        rng, (placement, shortcuts, count) = random.Random(seed), draw(seed)
        placement = placement if seed % 3 else place(name, rng.randint(2, 8), rng.randint(1, 3))
        shortcuts = [edge for edge in shortcuts if edge[1] < len(placement)]
        costs = [Cost(*(rng.choice([0, 0.01, 1, 5]) * rng.random() for _ in Cost._fields)) for _ in placement]
        costs = [cost._replace(activations=1 + cost.activations) for cost in costs]
        programs = write_programs(GENERATORS[name](placement, count, costs), placement, shortcuts, costs)
        prove_deadlock_free(programs, on_device=True)
        prove_deadlock_free(programs, on_device=False)
        orders = [[m for each in p.instructions for m in each.transfers] + list(p.last_transfers) for p in programs]
        graph = graphlib.TopologicalSorter()
        for earlier, later in (pair for order in orders for pair in itertools.pairwise(order)):
            graph.add(later, earlier)
        graph.prepare()  # raises unless one order of all transfers agrees with every stage's


def test_the_proof_fails_when_a_receive_is_launched_only_once_it_is_needed():
    def when_needed(program):
        def crossing(messages):
            return tuple(m for m in messages if program.placement[m.source] != program.placement[m.target])

        sent = [(), *(crossing(each.outputs) for each in program.instructions)]
        steps = (
            each._replace(transfers=own + crossing(each.inputs))
            for each, own in zip(program.instructions, sent, strict=False)
        )
        return dataclasses.replace(program, instructions=tuple(steps), last_transfers=sent[-1])

    placement = round_robin(2, 2)
    programs = list(map(when_needed, write_programs(one_f_one_b(placement, 8), placement)))
    prove_deadlock_free(programs, on_device=False)
    with pytest.raises(DeadlockError, match="waits for _Transfer"):
        prove_deadlock_free(programs)


def test_a_receive_is_launched_at_the_first_pause_after_its_send():
    slow_second = [Cost(), Cost(forward=10)]
    _, second = write_programs(gpipe((0, 1), 4), (0, 1), (), slow_second)
    assert [[m.micro_batch for m in each.transfers] for each in second.instructions[:3]] == [[0], [1, 2, 3], []]


def test_the_proof_fails_when_both_directions_share_a_communicator():
    programs = write_programs(one_f_one_b((0, 1), 4), (0, 1))
    with pytest.raises(DeadlockError, match="waits for"):
        prove_deadlock_free(programs, communicator=lambda *pair: frozenset(pair))


def test_the_proof_fails_when_receives_are_in_the_wrong_order():
    first, second = write_programs(one_f_one_b((0, 1), 4), (0, 1))
    swapped = dataclasses.replace(second, incoming={0: second.incoming[0][::-1]})
    with pytest.raises(DeadlockError, match="for each other"):
        prove_deadlock_free([first, swapped])


def test_the_proof_fails_when_stages_wait_for_each_other():
    schedule = (
        (Action(F, 0, 0), Action(B, 0, 0), Action(F, 0, 1), Action(B, 0, 1)),
        (Action(F, 1, 0), Action(F, 1, 1), Action(B, 1, 0), Action(B, 1, 1)),
    )
    with pytest.raises(DeadlockError, match=r"stage 0 waits for .* stage 1 waits for"):
        prove_deadlock_free(write_programs(schedule, (0, 1)))


@pytest.mark.parametrize("generate", [gpipe, one_f_one_b])
def test_idle_share_with_one_chunk_is_the_textbook_one(generate):
    for stages, count in itertools.product(range(1, 7), range(1, 14)):
        placement = round_robin(stages, 1)
        result = simulated(generate, placement, count)
        assert result.time == 3 * (count + stages - 1)
        assert idle_share(result) == pytest.approx((stages - 1) / (count + stages - 1))


def test_interleaving_divides_the_bubble_by_the_chunks():
    for stages, chunks, count in itertools.product(range(2, 6), range(2, 5), range(2, 17)):
        if count >= stages:
            placement = round_robin(stages, chunks)
            result = simulated(one_f_one_b, placement, count)
            assert idle_share(result) == pytest.approx((stages - 1) / (chunks * count + stages - 1))


def test_latency_is_paid_once_for_each_crossing_of_a_lone_micro_batch():
    placement = round_robin(3, 1)
    assert simulated(gpipe, placement, 1, latency=0.5).time == 9 + 4 * 0.5


def test_1f1b_bounds_activations_where_gpipe_does_not():
    placement = round_robin(4, 1)
    assert simulated(one_f_one_b, placement, 32).peak_activations == (4, 3, 2, 1)
    assert simulated(gpipe, placement, 32).peak_activations == (32,) * 4


def test_sends_are_released_as_the_schedule_goes():
    def most_in_flight(count):
        placement, most = round_robin(4, 2), 0
        for program in write_programs(one_f_one_b(placement, count), placement):
            changes = (len(step.outputs) - len(step.delivered) for step in program.instructions)
            most = max(most, *itertools.accumulate(changes))
        return most

    assert most_in_flight(64) == most_in_flight(16)


@pytest.mark.parametrize(("name", "chunks"), [("zero_bubble", 1), ("zero_bubble_v", 2)])
def test_a_zero_bubble_stage_only_waits_for_its_first_forward(name, chunks):
    for stages in range(1, 9):
        for count in (2 * stages, 3 * stages + 1, 40):
            idle = simulated(zero_bubble, place(name, stages, chunks), count).time - 3 * chunks * count
            # A V over an odd number of stages may lose one pass more.
            assert idle == stages - 1 or (idle == stages and chunks == 2 and stages % 2)


def test_zero_bubble_holds_no_more_than_1f1b_does():
    for stages, (name, chunks) in itertools.product(range(1, 9), [("zero_bubble", 1), ("zero_bubble_v", 2)]):
        ours = simulated(
            zero_bubble, place(name, stages, chunks), 50, backward=1.3, latency=0.1, activations=1 / chunks
        )
        assert max(ours.peak_activations) <= max(simulated(one_f_one_b, round_robin(stages, 1), 50).peak_activations)


def test_a_v_begins_and_ends_on_the_last_stage():
    assert place("zero_bubble_v", 3, 2) == (2, 1, 0, 0, 1, 2)
    assert place("zero_bubble_v", 2, 3) == (0, 1, 1, 0, 0, 1)


@pytest.mark.parametrize("stages", [2, 4, 8, 16])
def test_v_half_holds_half_the_activations_of_1f1b_and_is_about_as_fast(stages):
    half = simulated(GENERATORS["v_half"], place("v_half", stages, 2), 4 * stages)
    plain = simulated(one_f_one_b, round_robin(stages, 1), 4 * stages, forward=2, backward=2, weights=2, activations=2)
    assert (max(half.peak_activations), max(plain.peak_activations)) == (stages + 1, 2 * stages)
    assert half.time < (1.1 if stages == 2 else 1) * plain.time
