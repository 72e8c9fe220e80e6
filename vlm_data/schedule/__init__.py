"""Which samples make up each batch: a pure function of costs, seed and epoch, which every rank computes alike.

A plan is a list of batches of slot numbers, and batch `step * world_size + rank` is that rank's. It is made in three
moves: samples into batches (`packing`, or plain counting); the slack into the last step, so that all ranks have as
many batches; and batches of like cost into the same step. With a `Locality`, the first and the last of those happen
within windows.

Saved positions point into plans, so any change to what this package computes needs a new state version.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import RandomState

from vlm_data.schedule.arrays import Batches, Costs, Integers, chance, ranked, shuffled
from vlm_data.schedule.locality import Locality, sorted_within
from vlm_data.schedule.packing import Room, pack, spread

_TRIES = 3  # at packing an epoch afresh
_GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio


@dataclass(frozen=True, eq=False)
class Schedule:
    """Every slot comes once an epoch, and every rank has the same number of steps in every epoch.

    Args:
        size: the number of slots.
        batch: a batch size, or the room in a packed row.
        ceiling: for packed rows, the most that each slot costs in any epoch.
        first_locality: for packed rows, the `Locality` of epoch 0, if there is one.
    """

    size: int
    batch: int | Room
    world_size: int = 1
    shuffle: bool = True
    seed: int = 0
    group_by_length: bool = False
    ceiling: Costs | None = None
    first_locality: Locality | None = None

    @property
    def steps(self) -> int:
        if isinstance(self.batch, int):
            return -(-self.size // (self.batch * self.world_size))
        rows = self._safe_rows.total
        margin = rows // (2000 if self.first_locality is None else 500)  # so that fresh packings fit too
        return -(-(rows + min(margin, self.size - rows)) // self.world_size)

    def plan(self, epoch: int, costs: Costs | None, near: Locality | None = None) -> Batches:
        """`costs` and `near` are the slots' in this epoch. Ungrouped batches for one rank need no costs."""
        epoch *= self.shuffle
        random = chance(self.seed, epoch, 0)
        if isinstance(self.batch, int):
            return self._counted(self._order(random), self.batch, costs, near, random)
        assert costs is not None
        # Trainers ask for the length once, so an epoch that will not fit in it takes rows that are known to.
        fresh = (self._rows(self._order(random), costs, near, random) for _ in range(_TRIES if epoch else 0))
        rows = next((rows for rows in fresh if rows.total <= self.steps * self.world_size), self._safe_rows)
        return self._packed(rows, self.steps, costs, near, random)

    def plan_rest(self, slots: Integers, epoch: int, costs: Costs | None, near: Locality | None = None) -> Batches:
        """Plan what another world size has left of an epoch."""
        random = chance(self.seed, epoch * self.shuffle, len(slots))
        slots = random.permutation(slots) if self.shuffle else np.sort(slots)
        if isinstance(self.batch, int):
            return self._counted(slots, self.batch, costs, near, random)
        assert costs is not None
        rows = self._rows(slots, costs, near, random)
        return self._packed(rows, -(-rows.total // self.world_size), costs, near, random)

    @cached_property
    def _safe_rows(self) -> Batches:
        assert self.ceiling is not None
        random = chance(self.seed)
        return self._rows(self._order(random), self.ceiling, self.first_locality, random)

    def _order(self, random: RandomState) -> Integers:
        keeps_order = not self.shuffle and isinstance(self.batch, int)
        return np.arange(self.size, dtype=np.int32) if keeps_order else shuffled(self.size, random)

    def _rows(self, slots: Integers, costs: Costs, near: Locality | None, random: RandomState) -> Batches:
        assert isinstance(self.batch, Room)
        if near is None:
            return pack(slots, costs, self.batch, random)
        return near.pack(slots, costs, self.batch, self.world_size, random)

    def _counted(
        self, slots: Integers, batch_size: int, costs: Costs | None, near: Locality | None, random: RandomState
    ) -> Batches:
        ranks, windows = self.world_size, None
        full_steps = (len(slots) - 1) // (batch_size * ranks)
        if full_steps and batch_size > 1 and len(slots) - full_steps * batch_size * ranks < ranks:
            full_steps -= 1  # the last step borrows from the one before, or a rank would have nothing
        cut = full_steps * batch_size * ranks
        if near is not None:
            slots = near.in_runs(slots, costs, ranks, random)
            windows = near.windows_of(full_steps * ranks, cut, ranks).repeat(batch_size)
            slots[:cut] = slots[sorted_within(windows, shuffled(cut, random))]
        body = Batches(slots[:cut], np.arange(0, cut + 1, batch_size))
        if self.group_by_length or (self.shuffle and ranks > 1):
            assert costs is not None
            if self.group_by_length:
                noisy = costs["tokens"][body.samples] * random.randint(248, 265, cut, np.int64)
                body = body._replace(samples=body.samples[sorted_within(windows, noisy)])
            body = self._into_steps(body, _work(body, costs, padded=True), near, random)
        left = len(slots) - cut
        count = -(-left // (batch_size * ranks)) * ranks
        return Batches.joined([body, Batches.of_sizes(slots[cut:], left // count + (np.arange(count) < left % count))])

    def _packed(self, rows: Batches, steps: int, costs: Costs, near: Locality | None, random: RandomState) -> Batches:
        """The emptiest rows are spread over the last step, or over more steps if they hold too few samples."""
        assert isinstance(self.batch, Room)
        emptiest = ranked(rows.reduce(costs["tokens"]))
        missing = steps * self.world_size - rows.total
        fewest_steps = 2 * missing // self.world_size if missing >= self.world_size else 1
        taken = np.arange(fewest_steps, steps + 1) * self.world_size - missing
        enough = np.concatenate([[0], rows.sizes[emptiest].cumsum()])[taken] >= taken + missing
        tail = int(taken[enough][0]) if enough.any() else rows.total
        last = spread(rows.reordered(emptiest[:tail]), tail + missing, costs, self.batch, random)
        body = rows.reordered(emptiest[tail:] if near is None else np.sort(emptiest[tail:]))
        return Batches.joined([self._into_steps(body, _work(body, costs, padded=False), near, random), last])

    def _into_steps(self, batches: Batches, work: Integers, near: Locality | None, random: RandomState) -> Batches:
        """Steps of like batches, in golden-ratio order, so that any stretch has its share of light and heavy ones."""
        if near is None:
            steps, windows = ranked(work).reshape(-1, self.world_size), None
        else:
            windows = near.windows_of(batches.total, len(batches.samples), self.world_size)
            steps = sorted_within(windows, work).reshape(self.world_size, -1).T
        places = (np.arange(len(steps), dtype=np.int64) * _GOLDEN + random.randint(2**32, dtype=np.int64)) % 2**32
        return batches.reordered(steps[sorted_within(windows, places)].ravel())


def _work(batches: Batches, costs: Costs, *, padded: bool) -> Integers:
    work = batches.reduce(costs["work"])
    if padded:
        work += batches.reduce(costs["tokens"], np.maximum) * batches.sizes - batches.reduce(costs["tokens"])
    return work
