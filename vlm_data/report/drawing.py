"""Random records in a mixture's own proportions, for a look at data that is too large to read whole."""

import math

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Subset

from vlm_data.errors import passing_bad_record
from vlm_data.mixture import Mixture
from vlm_data.read_ahead import default_run
from vlm_data.schedule.arrays import Integers

_MEASURED = 200  # records of each source


def by_samples(mixture: Mixture) -> Mixture:
    """With weights by tokens turned into ones by samples, as the other functions here take them, from a few lengths."""
    if mixture.weights is None or not mixture.weighs_tokens:
        return mixture
    random, weights = np.random.default_rng(0), []
    for source, weight in zip(mixture.sources.values(), mixture.weights, strict=True):
        lengths = []
        for index in _some(len(source), _MEASURED, random).tolist():
            with passing_bad_record():
                lengths.append(sum(map(len, source.read(index, source.limit).sides)))
        weights.append(weight / np.mean(lengths or [source.limit.max_length]))
    return Mixture(mixture.datasets, weights, epoch_size=mixture.epoch_size)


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
    return Mixture(subsets, counts, epoch_size=sum(counts))


def random_records(mixture: Mixture, count: int, seed: int) -> list[int]:
    """At most `count`, numbered through all sources. They repeat only as weights ask."""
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
