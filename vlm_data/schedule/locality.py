"""A shuffle that keeps neighbours together, for data whose every request costs time.

Records are cut into runs, and the runs are shuffled. That sequence is cut into a lane for each rank, and each lane into
windows. Samples are shuffled, packed and balanced within their window, so a run is read by one rank at about one time.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import RandomState

from vlm_data.schedule.arrays import Batches, Costs, Integers, ranked, shuffled, totals
from vlm_data.schedule.packing import Room, pack

WINDOW_RUNS = 128


class Locality(NamedTuple):
    length: int  # of a run, in records
    runs: Integers  # the number of each slot's

    @property
    def window(self) -> int:
        return self.length * WINDOW_RUNS

    def in_runs(self, slots: Integers, costs: Costs | None, world_size: int, random: RandomState) -> Integers:
        """With costs, runs of like cost are dealt one to a window, so that all windows are alike."""
        runs = self.runs[slots]
        sizes = np.bincount(runs)
        order = random.permutation(np.flatnonzero(sizes))
        if costs is not None:
            windows = world_size * self._per_lane(len(slots), world_size)
            mean_work = totals(runs, costs["work"][slots], len(sizes))[order] // sizes[order]
            hand, card = np.divmod(np.arange(len(order), dtype=np.int64), windows)
            dealt = ranked(-mean_work * random.randint(248, 265, len(order), np.int64))
            dealt = dealt[sorted_within(hand, shuffled(len(order), random))]
            window_of = np.empty(len(order), np.int64)
            window_of[dealt] = card * windows // np.bincount(hand)[hand]  # a short last hand is spread evenly
            order = order[ranked(window_of)]
        turn = np.empty(len(sizes), np.int32)
        turn[order] = np.arange(len(order))
        return slots[ranked(turn[runs])]

    def windows_of(self, batches: int, samples: int, world_size: int) -> Integers:
        """For batches that are in the order of their runs, each one's window. All lanes are cut alike."""
        steps = batches // world_size
        per_lane = self._per_lane(samples, world_size)
        step_windows = np.arange(steps, dtype=np.int64) * per_lane // max(steps, 1)
        return (np.arange(world_size)[:, None] * per_lane + step_windows).ravel()

    def pack(self, slots: Integers, costs: Costs, room: Room, world_size: int, random: RandomState) -> Batches:
        """Windows have equal tokens, and each hands its emptiest row on to the next."""
        slots = self.in_runs(slots, costs, world_size, random)
        count = world_size * self._per_lane(len(slots), world_size)
        ends = costs["tokens"][slots].cumsum(dtype=np.int64)
        parts, carried = [], slots[:0]
        for window in np.split(slots, ends.searchsorted(np.arange(1, count) * (int(ends[-1]) // count))):
            if len(window):
                rows = pack(random.permutation(np.concatenate([carried, window])), costs, room, random)
                emptiest, *others = ranked(rows.reduce(costs["tokens"]))
                carried = rows.part(emptiest, emptiest + 1).samples
                parts.append(rows.reordered(random.permutation(np.array(others, np.int64))))
        return Batches.joined([*parts, Batches.of_sizes(carried, np.array([len(carried)]))])

    def _per_lane(self, samples: int, world_size: int) -> int:
        return max(1, round(samples / world_size / self.window))


def sorted_within(windows: Integers | None, keys: Integers) -> Integers:
    """The order that sorts by `keys` and moves nothing out of its window."""
    order = ranked(keys)
    return order if windows is None else order[ranked(windows[order])]
