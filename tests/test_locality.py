"""The shuffle for remote shards keeps every promise of the full one, and keeps runs together."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import all_ranks, records_in

import vlm_data as vd
from vlm_data.fingerprint import digest_of
from vlm_data.schedule import Schedule, _work
from vlm_data.schedule.arrays import COSTS
from vlm_data.schedule.locality import Locality
from vlm_data.schedule.packing import Room

ROOM = Room(2048, None, 6)


def costs_of(count, seed=0):
    random, costs = np.random.default_rng(seed), np.zeros(count, COSTS)
    costs["tokens"] = random.lognormal(5.5, 0.8, count).clip(8, 2000)
    costs["patches"] = costs["tokens"] * (random.random(count) < 0.6)
    costs["work"] = costs["tokens"] + costs["patches"]
    return costs


def schedule_of(costs, batch, world_size, run=16, **options):
    near = Locality(run, np.arange(len(costs)) // run)
    return Schedule(len(costs), batch, world_size, ceiling=costs, first_locality=near, **options), near


@given(
    st.integers(1, 900),
    st.sampled_from([1, 3, 8, ROOM]),
    st.integers(1, 9),
    st.integers(2, 5),
    st.booleans(),
    st.data(),
)
def test_every_sample_comes_once_in_equal_steps_at_any_world_size(count, batch, world_size, run, grouped, data):
    costs = costs_of(count, count)
    costs["tokens"][: data.draw(st.integers(0, count // 3))] = 0  # unreadable records
    schedule, near = schedule_of(costs, batch, world_size, run, group_by_length=grouped)
    for epoch in range(2):
        plan = schedule.plan(epoch, costs, near)
        assert plan.total == schedule.steps * world_size and sorted(plan.samples) == list(range(count))
    left = plan.samples[plan.bounds[data.draw(st.integers(0, schedule.steps - 1)) * world_size] :]
    if len(left):
        rest = schedule_of(costs, batch, 2, run)[0].plan_rest(left, 1, costs, near)
        assert rest.total % 2 == 0 and sorted(rest.samples) == sorted(left)
        for batches in (plan, rest):
            for row in np.split(batches.samples, batches.bounds[1:-1]):
                sums = (int(costs[name][row].sum()) for name in ("tokens", "patches"))
                assert ROOM.holds(*sums) if batch is ROOM else len(row) <= batch


@pytest.mark.parametrize("batch", [8, ROOM])
def test_a_run_stays_on_one_rank_within_two_windows_and_ranks_are_balanced(batch):
    costs = costs_of(50_000)
    schedule, near = schedule_of(costs, batch, 4)
    plans = [schedule.plan(epoch, costs, near) for epoch in range(3)]
    for plan in plans:
        numbers = np.empty(len(costs), int)
        numbers[plan.samples] = np.arange(plan.total).repeat(plan.sizes)
        by_run = numbers.reshape(-1, 16)
        is_together = (np.ptp(by_run % 4, axis=1) == 0) & (np.ptp(by_run // 4, axis=1) < 2.1 * schedule.steps / 6)
        assert is_together.mean() > 0.85
        work = _work(plan, costs, padded=batch is not ROOM).reshape(-1, 4)
        assert work.mean() / work.max(axis=1).mean() > 0.95
        assert batch is not ROOM or costs["tokens"].sum() / plan.total > 0.99 * ROOM.tokens
        assert abs(np.corrcoef(plan.samples, np.arange(len(costs)))[0, 1]) < 0.1
    companions = [{tuple(sorted(row)) for row in np.split(plan.samples, plan.bounds[1:-1])} for plan in plans]
    assert len(companions[0] & companions[1]) + len(companions[1] & companions[2]) < 0.01 * plans[0].total


def test_plans_are_pinned_since_saved_states_point_into_them():
    costs = np.zeros(3000, COSTS)
    costs["tokens"] = costs["work"] = np.arange(3000) * 7919 % 700 + 20
    plans = [schedule.plan(1, costs, near) for schedule, near in (schedule_of(costs, one, 2, 4) for one in (8, ROOM))]
    assert digest_of(array for plan in plans for array in plan) == "a1bb75bcc3866bf6"


@pytest.mark.parametrize("batching", [{"batch_size": 3}, {"max_tokens": 200}])
def test_resuming_at_another_world_size(mixed, batching):
    before, after = (all_ranks(mixed, size, locality=4, **batching) for size in (2, 3))
    seen = [record for loader in before for record in records_in(islice(loader, 3))]
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
        seen += records_in(loader)
    assert sorted(seen) == list(range(61))


def test_it_needs_a_shuffle(mixed):
    with pytest.raises(ValueError, match="cannot apply with shuffle=False"):
        vd.Loader(mixed, batch_size=2, shuffle=False, locality=4)
