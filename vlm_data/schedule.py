"""Which samples make up each batch: a pure function that every rank computes alike."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Schedule:
    """Every sample comes once an epoch, and every rank gets the same number of batches."""

    samples: int
    batch_size: int
    world_size: int
    shuffle: bool
    seed: int

    def __post_init__(self) -> None:
        if self.samples < self.steps * self.world_size:
            raise ValueError(
                f"{self.samples} samples cannot give {self.world_size} ranks {self.steps} batches each without "
                "repeating one. Raise batch_size, or use a number of samples that the ranks divide."
            )

    @property
    def steps(self) -> int:
        return -(-self.samples // (self.batch_size * self.world_size))

    def order(self, epoch: int) -> NDArray[np.int64]:
        if not self.shuffle:
            return np.arange(self.samples, dtype=np.int64)
        return np.random.default_rng([self.seed, epoch]).permutation(self.samples)

    def span(self, step: int, rank: int) -> slice:
        """A batch's part of the order. Batches are full, except for the last few, which share what is left."""
        number = step * self.world_size + rank
        return slice(self._start(number), self._start(number + 1))

    def _start(self, number: int) -> int:
        batches = self.steps * self.world_size
        return min(number * self.batch_size, self.samples - (batches - number))
