"""Which records an epoch holds, when sources are mixed by weight.

An epoch has a fixed number of slots for each source. The slots step evenly through a fixed order of the source, and
move on by one place each epoch. So no record comes again before all have come, and where the order is by length,
every epoch has nearly the same tokens.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from vlm_data.schedule.arrays import COSTS, Costs, Integers, chance, ranked, shuffled


class Draw:
    """Records are numbered through all sources, end to end.

    Args:
        sizes, counts: each source's records, and its slots in an epoch.
        costs: of all records, if sources are to be ordered by length.
    """

    def __init__(self, sizes: Sequence[int], counts: Sequence[int], seed: int, costs: Costs | None = None) -> None:
        self.size = sum(counts)
        self._takes_each_once = list(sizes) == list(counts)
        self._sources: list[tuple[Integers, int]] = []
        for number, (first, size, count) in enumerate(zip(accumulate([0, *sizes]), sizes, counts, strict=False)):
            if count and not self._takes_each_once:
                order = first + shuffled(size, chance(seed, number))
                if costs is not None:
                    order = order[ranked(costs["tokens"][order] + (costs["patches"][order] > 0) * np.int64(2**31))]
                self._sources.append((order, count))

    def records(self, epoch: int) -> Integers | None:
        """The record in each slot, or None where that is the slot's own number."""
        if self._takes_each_once:
            return None
        return np.concatenate([order[_places(order, count, epoch * count)] for order, count in self._sources])

    def ceiling(self, costs: Costs, dummy: int) -> Costs:
        """The most that each slot can cost: rows that hold these hold any epoch."""
        return costs if self._takes_each_once else np.concatenate(list(self._ceilings(costs, dummy)))

    def _ceilings(self, costs: Costs, dummy: int) -> Iterator[Costs]:
        for order, count in self._sources:
            ordered, most = costs.take(order), np.zeros(count, COSTS)
            first, last = _places(order, count, -1), _places(order, count, 0)
            with_dummy = ordered["tokens"] + np.int32(dummy) * (ordered["patches"] == 0)
            for name in ("supervised", "patches", "work", "tokens"):
                values = with_dummy if name == "tokens" else ordered[name]
                most[name] = np.maximum(np.maximum.reduceat(values, first), values[last])
            most["tokens"] -= np.int32(dummy) * (most["patches"] == 0)  # its row leaves that room anyway
            yield most


def _places(order: Integers, count: int, phase: int) -> Integers:
    return (np.arange(1, count + 1, dtype=np.int64) * len(order) - phase % len(order) - 1) // count


def apportion(shares: Sequence[float], total: int) -> list[int]:
    """Whole numbers in proportion to `shares` that add up to `total`, by largest remainder."""
    exact = np.array(shares, np.float64) / sum(shares) * total
    counts = exact.astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return list(map(int, counts))
