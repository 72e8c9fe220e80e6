"""Random records in a mixture's own proportions, for a look at data that is too large to read whole."""

import math

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Subset

from vlm_data.mixture import Mixture
from vlm_data.read_ahead import default_run
from vlm_data.schedule.arrays import Integers


def thinned(mixture: Mixture, count: int, seed: int) -> Mixture:
    """An epoch of about `count` samples, in which records repeat only where there are too few.

    Remote records are taken in the runs that training fetches them in.
    """
    random, run, shares = np.random.default_rng(seed % 2**64), default_run(mixture), _shares(mixture)
    counts, subsets = [math.ceil(count * share) for share in shares], {}
    for (name, dataset), size, wanted in zip(mixture.datasets.items(), mixture.sizes, counts, strict=True):
        runs = np.sort(_some(math.ceil(size / run), math.ceil(wanted / run) or 1, random))
        indices = (runs[:, None] * run + np.arange(run)).ravel()
        subsets[name] = Subset(dataset, indices[indices < size])  # type: ignore[arg-type]
    if mixture.weighs_tokens:  # the counts follow from the lengths, and none may round to 0
        return Mixture(subsets, mixture.weights, by="tokens", epoch_size=max(count, min(len(mixture), 100_000)))
    return Mixture(subsets, counts, epoch_size=sum(counts))


def random_records(mixture: Mixture, count: int, seed: int) -> list[int]:
    """At most `count`, numbered through all sources. They repeat only as weights ask, which count samples here."""
    random, sizes = np.random.default_rng(seed % 2**64), np.array(mixture.sizes)
    if mixture.weights is None:
        return list(map(int, _some(int(sizes.sum()), count, random)))
    sources = zip(sizes.cumsum() - sizes, sizes, random.multinomial(count, _shares(mixture)), strict=True)
    picks = [first + np.resize(_some(int(size), wanted, random), wanted) for first, size, wanted in sources]
    return list(map(int, random.permutation(np.concatenate(picks))))


def _shares(mixture: Mixture) -> NDArray[np.float64]:
    weights = np.array(mixture.weights or mixture.sizes, float)
    return np.asarray(weights / weights.sum())


def _some(size: int, count: int, random: np.random.Generator) -> Integers:
    return random.choice(size, min(count, size), replace=False)
