"""The schedule alone, on made-up costs."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlm_data.fingerprint import digest_of
from vlm_data.schedule import Schedule
from vlm_data.schedule.arrays import COSTS, ranked
from vlm_data.schedule.draw import Draw, apportion
from vlm_data.schedule.packing import Room


def costs_of(text, vision):
    costs = np.zeros(len(text), COSTS)
    costs["tokens"], costs["supervised"], costs["patches"] = np.add(text, vision), text, np.multiply(vision, 4)
    costs["work"] = costs["tokens"] + costs["tokens"].astype(int) ** 2 // 40_000 + costs["patches"] // 5
    return costs


def mixed_costs(count):
    """Text, photos, documents and long clips. Returns each sample's kind too."""
    random = np.random.RandomState(0)
    kinds = random.choice(4, count, p=[0.3, 0.45, 0.17, 0.08])
    vision = np.choose(kinds, [0, *(random.randint(*span, count) for span in [(250, 420), (900, 1280), (1500, 6000)])])
    text = np.choose(kinds, [400, 100, 200, 100]) * random.lognormal(0, 0.9, count)
    return costs_of((text.astype(int) + 20).clip(max=8000 - vision), vision), kinds


def as_lists(batches):
    return [part.tolist() for part in np.split(batches.samples, batches.bounds[1:-1])]


@st.composite
def packing_problems(draw):
    dummy, tokens = draw(st.sampled_from([0, 3, 20])), draw(st.integers(50, 400))
    room = Room(tokens, draw(st.none() | st.integers(80, 1000)), dummy)
    random, count = np.random.RandomState(draw(st.integers(0, 99))), draw(st.integers(1, 300))
    longest = draw(st.integers(1, tokens - dummy))
    lengths = random.randint(draw(st.integers(0, longest)), longest + 1, count)
    vision = random.randint(0, lengths + 1).clip(max=(room.patches or 10**6) // 4)
    vision *= (vision >= dummy) & (random.rand(count) < draw(st.floats(0, 1)))
    return costs_of(lengths - vision, vision), room


def assert_valid(batches, slots, costs, room, world_size):
    rows = as_lists(batches)
    assert sorted(slot for row in rows for slot in row) == sorted(slots)
    assert len(rows) % world_size == 0
    for row in rows:
        tokens, patches = costs["tokens"][row].sum(), costs["patches"][row].sum()
        assert tokens + (0 if patches else room.dummy) <= room.tokens
        assert patches <= (room.patches or patches)
    assert rows.count([]) == max(0, len(rows) - len(slots))  # filler only where samples are too few


@settings(max_examples=200)
@given(packing_problems(), st.integers(1, 9), st.booleans())
def test_rows_hold_every_sample_once_within_their_limits_in_the_same_steps_each_epoch(problem, world_size, shuffle):
    costs, room = problem
    schedule = Schedule(len(costs), room, world_size, shuffle, ceiling=costs)
    for epoch in range(3):
        batches = schedule.plan(epoch, costs)
        assert batches.total == schedule.steps * world_size
        assert_valid(batches, range(len(costs)), costs, room, world_size)
    rest = np.arange(len(costs), dtype=np.int32)[::2]
    assert_valid(schedule.plan_rest(rest, 0, costs), rest, costs, room, world_size)


@settings(max_examples=200)
@given(packing_problems(), st.integers(1, 5), st.integers(1, 400), st.integers(1, 400))
def test_every_draw_of_a_mixture_fits_the_same_steps(problem, world_size, first, second):
    costs, room = problem
    costs = np.concatenate([costs, costs[::3]])
    draw = Draw([len(problem[0]), len(costs) - len(problem[0])], [first, second], 0, costs)
    schedule = Schedule(draw.size, room, world_size, ceiling=draw.ceiling(costs, room.dummy))
    for epoch in range(4):
        drawn = costs if draw.records(epoch) is None else costs[draw.records(epoch)]
        assert_valid(schedule._safe_rows, range(draw.size), drawn, room, 1)
        assert schedule.plan(epoch, drawn).total == schedule.steps * world_size
        assert_valid(schedule.plan(epoch, drawn), range(draw.size), drawn, room, world_size)


@settings(max_examples=300)
@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 9), st.booleans(), st.booleans())
def test_batches_hold_every_sample_once_with_filler_only_where_unavoidable(count, size, world_size, shuffle, grouped):
    schedule = Schedule(count, size, world_size, shuffle, group_by_length=grouped)
    batches = as_lists(schedule.plan(1, mixed_costs(count)[0]))
    assert len(batches) == schedule.steps * world_size == -(-count // (size * world_size)) * world_size
    assert max(map(len, batches)) <= size
    assert batches.count([]) == max(0, len(batches) - count)
    order = [slot for batch in batches for slot in batch]
    assert (sorted(order) if shuffle or grouped else order) == list(range(count))


@given(st.integers(1, 60), st.integers(1, 130), st.integers(0, 5))
def test_no_record_is_drawn_again_before_all_have_been(size, count, first_epoch):
    draw, seen = Draw([3, size], [1, count], seed=0), Counter()
    for epoch in range(first_epoch, first_epoch + 12):
        seen.update(draw.records(epoch)[1:].tolist())
        times = [seen[record] for record in range(3, 3 + size)]
        assert sum(times) == count * (epoch - first_epoch + 1)
        assert max(times) - min(times) <= 1


@given(st.lists(st.floats(0.001, 1000) | st.just(0), min_size=1).filter(any), st.integers(1, 10**9))
def test_counts_add_up_and_stay_within_one_of_their_share(shares, total):
    counts = apportion(shares, total)
    assert sum(counts) == total
    assert all(abs(count - share / sum(shares) * total) < 1 for count, share in zip(counts, shares, strict=True))


@given(st.lists(st.integers(-5, 5) | st.integers(-(2**62), 2**62)))
def test_ranked_is_a_stable_argsort(keys):
    assert ranked(np.array(keys, np.int64)).tolist() == sorted(range(len(keys)), key=keys.__getitem__)


@pytest.mark.parametrize(("world_size", "count", "balance"), [(8, 40_000, 0.98), (256, 600_000, 0.95)])
def test_mixed_rows_are_full_and_balanced_and_shares_stay_steady(world_size, count, balance):
    costs, kinds = mixed_costs(count)
    rows = Schedule(count, Room(8192, None, 3), world_size, ceiling=costs).plan(1, costs)
    assert rows.reduce(costs["tokens"])[:-world_size].mean() > 0.995 * 8192
    work = rows.reduce(costs["work"]).reshape(-1, world_size)
    assert work.mean(1).sum() / work.max(1).sum() > balance
    for kind in range(4):
        tokens = rows.reduce(costs["tokens"] * (kinds == kind)).reshape(-1, world_size).sum(1)
        shares = [tenth.mean() / (8192 * world_size) for tenth in np.array_split(tokens[:-1], 10)]
        assert np.abs(shares - np.mean(shares)).max() < 0.04


@pytest.mark.parametrize("longest", [300, 3000, 6000])
def test_evenly_spread_lengths_fill_rows_too(longest):
    costs = costs_of(np.random.RandomState(0).randint(20, longest, 20_000), 0)
    rows = Schedule(len(costs), Room(8192), ceiling=costs).plan(0, costs)
    assert rows.reduce(costs["tokens"])[:-1].mean() > 0.995 * 8192


def test_samples_meet_new_companions_each_epoch_unless_unshuffled():
    costs, _ = mixed_costs(2000)
    schedule, fixed = (Schedule(2000, Room(8192), 2, shuffle, ceiling=costs) for shuffle in (True, False))
    first, second = ({frozenset(row) for row in as_lists(schedule.plan(epoch, costs))} for epoch in (0, 1))
    assert len(first & second) < len(first) / 10
    assert as_lists(fixed.plan(0, costs)) == as_lists(fixed.plan(1, costs))


def test_grouping_by_length_saves_the_padding():
    costs, _ = mixed_costs(4000)
    plans = [Schedule(4000, 8, 2, group_by_length=grouped).plan(0, costs) for grouped in (False, True)]
    plain, grouped = (costs["tokens"].sum() / (plan.reduce(costs["tokens"], np.maximum) @ plan.sizes) for plan in plans)
    assert plain < 0.4 and grouped > 0.95


def test_plans_are_those_that_saved_states_point_into():
    """If this fails, state version 1 no longer means what it did."""
    text = np.arange(3000) ** 2 % 2609 + 1
    costs, plans = costs_of(text, (np.arange(3000) % 3 == 0) * (text % 700 + 4)), []
    draw = Draw([2000, 1000], [700, 2300], 7, costs)
    for batch, grouped in [(Room(4096, 6000, 3), False), (Room(8192), False), (5, False), (5, True)]:
        schedule = Schedule(3000, batch, 3, seed=7, group_by_length=grouped, ceiling=draw.ceiling(costs, 3))
        for epoch in (0, 1):
            drawn = costs[draw.records(epoch)]
            plans += [schedule.plan(epoch, drawn), schedule.plan_rest(np.arange(999), epoch, drawn)]
    assert digest_of(map(as_lists, plans)) == "e676f3c6473026bb"
