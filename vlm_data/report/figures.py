"""What a survey's entries add up to."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlm_data.schedule.arrays import Batches, Costs, Integers
from vlm_data.tally import FITTINGS
from vlm_data.view.shown import CONTENTS

PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}

_EXAMPLES = 5

type Namer = Callable[[int], str]  # from a record's number to its origin


@dataclass(frozen=True)
class Portion:
    samples: int
    tokens: int


@dataclass(frozen=True)
class Fitting:
    """What the length limit does to the good records."""

    shrunk: int
    shortened: int
    truncated: int
    text_tokens_lost: int
    vision_tokens_lost: int
    supervised_lost: int
    examples: list[str]


@dataclass(frozen=True)
class Duplicates:
    repeats: int  # records that equal an earlier one
    most_repeated: list[Repeated]


@dataclass(frozen=True)
class Repeated:
    times: int
    first: list[str]


@dataclass(frozen=True)
class Epoch:
    world_size: int
    max_tokens: int | None
    batch_size: int | None
    steps: int  # batches for each rank
    fill: float
    balance: float  # the ranks' mean work, over that of each step's slowest


def lengths_of(entries: Costs) -> dict[str, Integers]:
    """Text and vision lengths are of the samples that have any."""
    tokens, vision = entries["tokens"], entries["vision"]
    every = {"all": tokens, "text": tokens - vision, "vision": vision, "supervised": entries["supervised"]}
    return {name: values[values > 0] for name, values in every.items() if values.any()}


def percentiles(values: Integers) -> dict[str, int]:
    found = np.percentile(values, list(PERCENTILES.values()), method="inverted_cdf")
    return dict(zip(PERCENTILES, map(int, found), strict=True))


def total(values: Integers, where: NDArray[np.bool]) -> int:
    return int(values.sum(dtype=np.int64, where=where))


def contents_of(entries: Costs, is_good: NDArray[np.bool]) -> dict[str, Portion]:
    masks = ((name, is_good & (entries["kinds"] == code)) for code, name in enumerate(CONTENTS))
    return {name: Portion(int(mask.sum()), total(entries["tokens"], mask)) for name, mask in masks if mask.any()}


def fitting_of(whole: Costs, fitted: Costs, is_good: NDArray[np.bool], name: Namer) -> Fitting:
    done = fitted["fitted"] * is_good
    shrunk, shortened, truncated = (int(np.count_nonzero(done & 1 << bit)) for bit in range(len(FITTINGS)))
    tokens, vision, supervised = (
        total(whole[field], is_good) - total(fitted[field], is_good) for field in ("tokens", "vision", "supervised")
    )
    examples = list(map(name, np.flatnonzero(done)[:_EXAMPLES].tolist()))
    return Fitting(shrunk, shortened, truncated, tokens - vision, vision, supervised, examples)


def duplicates_of(whole: Costs, is_good: NDArray[np.bool], name: Namer) -> Duplicates:
    ordered = whole["digest"][is_good]
    ordered.sort()
    digests, repeats = np.unique(ordered[1:][ordered[1:] == ordered[:-1]], return_counts=True)
    most = []
    for group in np.argsort(-repeats, kind="stable")[:_EXAMPLES]:
        first = np.flatnonzero(is_good & (whole["digest"] == digests[group]))[:3]
        most.append(Repeated(int(repeats[group]) + 1, list(map(name, first.tolist()))))
    return Duplicates(int(repeats.sum()), most)


def loads_of(batches: Batches, costs: Costs, *, padded: bool) -> tuple[Integers, Integers, Integers]:
    """Each batch's tokens, its places, and its work with that of the padding. A rank's last batch may be empty."""
    tokens, places, work = np.zeros((3, batches.total), np.int64)
    is_used = batches.sizes > 0
    used = Batches.of_sizes(batches.samples, batches.sizes[is_used])
    tokens[is_used], work[is_used] = used.reduce(costs["tokens"]), used.reduce(costs["work"])
    places[is_used] = tokens[is_used]
    if padded:  # a pair has two rows, and a bad record none
        second = costs["rejected"] if "rejected" in (costs.dtype.names or ()) else np.zeros(len(costs), np.int32)
        longest, rows = np.maximum(costs["tokens"] - second, second), np.sign(costs["tokens"]) + np.sign(second)
        places[is_used] = used.reduce(longest, np.maximum) * used.reduce(rows)
    return tokens, places, work + places - tokens


def epoch_of(batches: Batches, costs: Costs, world_size: int, max_tokens: int | None, batch_size: int | None) -> Epoch:
    tokens, places, work = loads_of(batches, costs, padded=max_tokens is None)
    fill = tokens.sum() / (places.sum() if max_tokens is None else max_tokens * batches.total)
    steps = np.pad(work, (0, -len(work) % world_size)).reshape(-1, world_size)
    balance = steps.mean(1).sum() / steps.max(1).sum()
    return Epoch(world_size, max_tokens, batch_size, len(steps), float(fill), float(balance))
