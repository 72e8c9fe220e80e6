"""Samples into rows that are full and alike, with whole-array operations only.

1. Deal: as many rows as the tokens need, longest samples first, so that every row gets its share of each size.
2. Swap: a row that is over trades one sample for a slightly shorter one from a row with room.
3. Evict: what is still over loses its shortest samples, which are packed in their turn.

Rows that this leaves loose get a second try with first-fit-decreasing.
"""

import math
from array import array
from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState

from vlm_data.schedule.arrays import COSTS, Batches, Costs, Integers, ranked, totals

_POOL = 1 << 16  # samples packed at a time: their arrays stay in the CPU's cache
_AIM = 0.999  # of a row; the rest is the play that swaps need
_SWAP_ROUNDS = 40
_LOOSE = 0.002  # rows that leave more than this share free are worth a second try


class Room(NamedTuple):
    """What a row may hold. Every sample fits a row by itself."""

    tokens: int
    patches: int | None = None
    dummy: int = 0  # tokens that a row without patches must leave free; no medium has fewer

    def spare[Count: (int, Integers)](self, tokens: Count, patches: Count) -> Any:
        return self.tokens - tokens - self.dummy * (patches == 0)

    def holds[Count: (int, Integers)](self, tokens: Count, patches: Count) -> Any:
        return (self.spare(tokens, patches) >= 0) & (patches <= (self.patches or patches))


def pack(samples: Integers, costs: Costs, room: Room, random: RandomState) -> Batches:
    """`samples` are numbers of entries in `costs`, in random order."""
    pools = np.array_split(samples, max(1, round(len(samples) / _POOL)))
    return Batches.joined([_pack_with_unmeasured(pool, costs, room, random) for pool in pools])


def spread(rows: Batches, count: int, costs: Costs, room: Room, random: RandomState) -> Batches:
    """The same samples in `count` rows, no fewer than now. A row is empty only if samples are too few."""
    even, left = _fill(rows.samples, costs, room, random, count)
    samples, bounds = rows if len(left) else even
    # Any part of a row is a valid row, so cutting always works.
    cuts = np.setdiff1d(np.arange(len(samples)), bounds)[::-1][: count + 1 - len(bounds)]
    bounds = np.sort(np.concatenate([bounds, cuts]))
    return Batches(samples, np.pad(bounds, (0, count + 1 - len(bounds)), "edge"))


def _pack_with_unmeasured(samples: Integers, costs: Costs, room: Room, random: RandomState) -> Batches:
    """Samples of no tokens would all land in one row, whose worker would then wait on every bad URL in turn."""
    is_empty = costs["tokens"][samples] == 0
    if is_empty.all() or not is_empty.any():
        return _pack_pool(samples, costs, room, random)
    rows = _pack_pool(samples[~is_empty], costs, room, random)
    homes = np.arange(is_empty.sum()) * rows.total // is_empty.sum()
    sizes = rows.sizes + np.bincount(homes, minlength=rows.total)
    return Batches.of_sizes(np.insert(rows.samples, rows.bounds[homes], samples[is_empty]), sizes)


def _pack_pool(samples: Integers, costs: Costs, room: Room, random: RandomState) -> Batches:
    parts = []
    while len(samples):
        rows, samples = _fill(samples, costs, room, random)
        parts.append(rows)
    rows = Batches.joined(parts)

    spare = room.tokens - rows.reduce(costs["tokens"])
    if spare.sum() < max(room.tokens, _LOOSE * room.tokens * rows.total):
        return rows
    is_loose = spare > _LOOSE * room.tokens
    loose = rows.reordered(np.flatnonzero(is_loose))
    tighter = _first_fit(random.permutation(loose.samples), costs, room)
    return Batches.joined([rows.reordered(np.flatnonzero(~is_loose)), tighter]) if tighter.total < loose.total else rows


def _first_fit(samples: Integers, costs: Costs, room: Room) -> Batches:
    """Row by row, the longest sample that fits. Slower, and better where a row holds only two or three."""
    samples = samples[ranked(costs["tokens"][samples])]
    lengths = array("q", costs["tokens"][samples].tolist())
    patches, places = costs["patches"][samples].tolist(), array("q", range(len(samples)))
    order, sizes = [], []
    while lengths:
        tokens_taken = patches_taken = size = 0
        while longest := bisect_right(lengths, room.spare(tokens_taken, patches_taken) if size else room.tokens):
            if patches_taken + patches[places[longest - 1]] > (room.patches or math.inf):
                break
            order.append(places.pop(longest - 1))
            tokens_taken += lengths.pop(longest - 1)
            patches_taken += patches[order[-1]]
            size += 1
        sizes.append(size)
    return Batches.of_sizes(samples[order], np.array(sizes, np.int64))


def _fill(
    samples: Integers, costs: Costs, room: Room, random: RandomState, count: int | None = None
) -> tuple[Batches, Integers]:
    """Return rows that are within `room`, and the samples that found no place."""
    pool = costs.take(samples)
    if count is None:
        count = _rows_needed(pool["tokens"], pool["patches"], room)
        # A stand-in holds the slack together in one row, instead of a little in each.
        slack = int(count * _AIM * room.tokens) - int(pool["tokens"].sum(dtype=np.int64))
        if count > 1 and 0 < slack < room.tokens - room.dummy:
            pool, samples = (
                np.append(pool, np.array((slack, 0, 0, slack, 0), COSTS)),
                np.insert(samples, len(samples), -1),
            )
    # A little noise, so that a sample has other companions in each epoch.
    noise = random.randint(248, 265, len(pool), np.int64)
    sizes = pool["tokens"] + pool["patches"].astype(np.int64) * room.tokens // (room.patches or 2**62)
    longest_first = ranked(-sizes * noise)
    samples, sizes, pool = samples[longest_first], sizes[longest_first], pool.take(longest_first)
    tokens, patches, work = (pool[name].astype(np.int64) for name in ("tokens", "patches", "work"))
    row_of = _deal(sizes, work, count)
    _settle(row_of, tokens, patches, count, room, random)

    order = ranked(row_of * (room.tokens + 1) - tokens)
    order = order[samples[order] >= 0]
    firsts = np.searchsorted(row_of[order], np.arange(count))[row_of[order]]
    running = [np.concatenate([[0], values[order].cumsum()]) for values in (tokens, patches)]
    kept = room.holds(*(sums[1:] - sums[firsts] for sums in running))
    sizes = np.bincount(row_of[order[kept]])
    return Batches.of_sizes(samples[order[kept]], sizes[sizes > 0]), samples[order[~kept]]


def _rows_needed(tokens: Integers, patches: Integers, room: Room) -> int:
    def needed(sizes: Integers, limit: int, more: int = 0) -> int:
        by_volume = math.ceil((int(sizes.sum(dtype=np.int64)) + more) / (_AIM * limit))
        return max(by_volume, int((sizes > limit // 2).sum()), 1)

    dummies = max(0, needed(tokens, room.tokens) - int(np.count_nonzero(patches)))
    count = needed(tokens, room.tokens, dummies * room.dummy)
    return count if room.patches is None else max(count, needed(patches, room.patches))


def _deal(sizes: Integers, work: Integers, count: int) -> Integers:
    """Each sample's row. In rounds, the next samples go to the emptiest rows, the costliest to the cheapest."""
    row_of, done = np.empty(len(sizes), np.int64), 0
    filled, busy = np.zeros((2, count), np.int64)
    while done < len(sizes):
        rows = np.flatnonzero(filled <= filled.min() + sizes[done] // 2)
        rows = rows[ranked(filled[rows])[: len(sizes) - done]]
        rows, hand = rows[ranked(busy[rows])], done + ranked(-work[done : done + len(rows)])
        row_of[hand] = rows
        filled[rows] += sizes[hand]
        busy[rows] += work[hand]
        done += len(rows)
    return row_of


def _settle(row_of: Integers, tokens: Integers, patches: Integers, count: int, room: Room, random: RandomState) -> None:
    """Swap until no row is over, or until many are and swapping hardly helps."""
    over: list[int] = []
    for _ in range(_SWAP_ROUNDS):
        row_tokens, row_patches = totals(row_of, tokens, count), totals(row_of, patches, count)
        over.append(count - int(room.holds(row_tokens, row_patches).sum()))
        if not over[-1] or (len(over) > 4 and over[-1] > max(20, 0.9 * over[-4])):
            return
        if room.patches is not None and row_patches.max() > room.patches:
            _swap(row_of, patches, tokens, room.patches - row_patches, random)
            row_tokens, row_patches = totals(row_of, tokens, count), totals(row_of, patches, count)
        _swap(row_of, tokens, patches, room.spare(row_tokens, row_patches), random)


def _swap(row_of: Integers, sizes: Integers, others: Integers, spare: Integers, random: RandomState) -> None:
    """Pair each row that is over with one that has room, and make the pair's best trade."""
    over, roomy = np.flatnonzero(spare < 0), np.flatnonzero(spare > 0)
    pairs = min(len(over), len(roomy))
    over = random.permutation(over)[:pairs]
    roomy = roomy[ranked(-spare[roomy] * random.randint(1, 64, len(roomy), np.int64))[:pairs]]
    pair_of = np.zeros(len(spare), np.int64)
    pair_of[over], pair_of[roomy] = np.arange(1, pairs + 1), -np.arange(1, pairs + 1)
    sides = pair_of[row_of]
    given, taken = np.flatnonzero(sides > 0), np.flatnonzero(sides < 0)
    if not len(taken):
        return

    # For each sample that could be given, the shortest one that the partner could give back and stay within its limit.
    stride, pair = int(sizes.max()) + 1, sides[given] - 1
    offers = (-sides[taken] - 1) * stride + sizes[taken]
    order = ranked(offers)
    least = sizes[given] - spare[roomy[pair]]
    taken = taken[order[np.searchsorted(offers[order], pair * stride + least.clip(0)).clip(max=len(taken) - 1)]]
    outright = least <= 0
    relief = sizes[given] - sizes[taken] * ~outright
    useful = np.flatnonzero((relief > 0) & (outright | ((sides[taken] == -pair - 1) & (sizes[taken] >= least))))

    # The best trade leaves the least excess. Of equals, it changes the rows' make-up least.
    excess = (-spare[over[pair]] - relief).clip(0)
    change = np.abs(others[given] - others[taken] * ~outright)
    useful = useful[ranked((excess * (int(others.max()) + 1) + change)[useful])]
    best = useful[np.unique(pair[useful], return_index=True)[1]]
    row_of[given[best]] = roomy[pair[best]]
    best = best[~outright[best]]
    row_of[taken[best]] = over[pair[best]]
