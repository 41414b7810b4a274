"""The order of a batch, and which of its compiles share a precompiled header."""

import random

import pytest

from kcache.cache import schedule
from kcache.tools.running import Cost, Precompile

CUB = Cost(1.8, "cub", shared_seconds=1.7)


def ways(steps):
    return [way for _, way in sorted(steps)]


@pytest.mark.parametrize("planner", [schedule.plan, schedule.plan_speculative])
def test_each_job_runs_once_and_shares_only_within_its_group(planner):
    rng = random.Random(21)
    for _ in range(300):
        seconds = [rng.uniform(0.01, 3) for _ in range(rng.randrange(12))]
        costs = [Cost(each, rng.choice(["", "a", "b"]), each * rng.random()) for each in seconds]
        steps = planner(costs, rng.randint(1, 16))
        assert sorted(number for number, _ in steps) == list(range(len(costs)))
        for number, way in steps:
            assert (way is Precompile.NEVER) == (not costs[number].group)
            if way is Precompile.SHARED:
                group = [n for n, cost in enumerate(costs) if cost.group == costs[number].group]
                assert len(group) > 1 and {dict(steps)[n] for n in group} == {Precompile.SHARED}


def test_a_batch_starts_with_its_longest_job():
    steps = schedule.plan([Cost(0.1), Cost(5), Cost(1)], slots=2)
    assert [number for number, _ in steps] == [1, 2, 0]


def test_a_group_shares_a_header_unless_idle_cores_finish_sooner():
    assert ways(schedule.plan([CUB] * 8, slots=2)) == [Precompile.SHARED] * 8
    assert ways(schedule.plan([CUB] * 2, slots=16)) == [Precompile.IF_CACHED] * 2
    assert ways(schedule.plan([CUB] * 8, slots=16)) == [Precompile.IF_CACHED] * 8


def test_jobs_that_would_wait_for_a_header_go_last():
    steps = schedule.plan([CUB] * 8 + [Cost(0.1)], slots=2)
    assert [number for number, _ in steps][:2] == [0, 8]


def test_a_slow_header_is_made_for_later_runs_only_if_there_is_a_pch_folder():
    assert ways(schedule.plan([CUB], 4, has_pch_folder=True)) == [Precompile.INLINE]
    assert ways(schedule.plan([CUB], 4, has_pch_folder=False)) == [Precompile.IF_CACHED]


def test_speculative_compiles_keep_the_programs_order_but_start_a_long_one_early():
    costs = [Cost(0.1), Cost(0.1), Cost(0.1), Cost(9)]
    assert [number for number, _ in schedule.plan_speculative(costs, slots=4)] == [3, 0, 1, 2]
