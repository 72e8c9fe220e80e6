"""The arrays that a schedule works on, and operations on them that give the same result on every machine."""

from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

type Integers = NDArray[np.signedinteger[Any]]
type Costs = NDArray[np.void]

# One entry a sample. `patches` are rows of pixel_values, and `work` is estimated compute, in language tokens.
# `kinds` tells whether it has images, videos or both. The schedule does not read it.
COSTS = np.dtype([("tokens", "<i4"), ("supervised", "<i4"), ("patches", "<i4"), ("work", "<i4"), ("kinds", "u1")])


class Batches(NamedTuple):
    """Batch `b` is `samples[bounds[b] : bounds[b + 1]]`."""

    samples: Integers
    bounds: Integers

    @classmethod
    def of_sizes(cls, samples: Integers, sizes: Integers) -> Batches:
        return cls(samples, np.concatenate([[0], sizes.cumsum()]))

    @classmethod
    def joined(cls, parts: list[Batches]) -> Batches:
        samples, sizes = zip(*((part.samples, part.sizes) for part in parts), strict=True)
        return cls.of_sizes(np.concatenate(samples), np.concatenate(sizes))

    @property
    def sizes(self) -> Integers:
        return np.diff(self.bounds)

    @property
    def total(self) -> int:
        return len(self.bounds) - 1

    def part(self, start: int, stop: int) -> Batches:
        bounds = self.bounds[start : stop + 1]
        return Batches(self.samples[bounds[0] : bounds[-1]], bounds - bounds[0])

    def _pieces(self) -> list[Batches]:
        """Runs of batches that are small enough for their temporary arrays not to count."""
        return [self.part(start, start + 4096) for start in range(0, max(self.total, 1), 4096)]

    def reduce(self, values: Integers, operation: np.ufunc = np.add) -> Integers:
        """Each batch's sum, or other reduction, of its samples' `values`. No batch may be empty."""
        return np.concatenate(
            [operation.reduceat(values[piece.samples], piece.bounds[:-1], dtype=np.int64) for piece in self._pieces()]
        )

    def reordered(self, numbers: Integers) -> Batches:
        sizes = self.sizes[numbers]
        result = Batches.of_sizes(np.empty(sizes.sum(), self.samples.dtype), sizes)
        done = 0
        for piece in result._pieces():
            shifts = self.bounds[numbers[done : done + piece.total]] - piece.bounds[:-1]
            piece.samples[:] = self.samples[shifts.repeat(piece.sizes) + np.arange(len(piece.samples))]
            done += piece.total
        return result


def chance(*key: int) -> RandomState:
    """NumPy promises never to change this generator's numbers, and saved positions rely on them."""
    return RandomState([word for number in key for word in divmod(number % 2**64, 2**32)])


def shuffled(count: int, random: RandomState) -> Integers:
    order = np.arange(count, dtype=np.int32)
    random.shuffle(order)
    return order


def ranked(keys: Integers) -> Integers:
    """A stable argsort, several times as fast as NumPy's, since sorting plain integers uses SIMD."""
    bits = len(keys).bit_length()
    if int(np.abs(keys).max(initial=0)).bit_length() + bits > 62:
        return np.argsort(keys, kind="stable")
    tagged = keys.astype(np.int64) << bits
    tagged |= np.arange(len(keys))
    tagged.sort()
    tagged &= (1 << bits) - 1
    return tagged


def totals(groups: Integers, values: Integers, count: int) -> Integers:
    return np.bincount(groups, values, count).astype(np.int64)
