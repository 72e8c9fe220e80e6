"""Several datasets as one, in set proportions."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
from torch.utils.data import Subset

from vlm_data.batcher import Batcher
from vlm_data.datasets import ConversationDataset
from vlm_data.errors import DataError, require_positive
from vlm_data.fingerprint import differences
from vlm_data.objective import common_objective
from vlm_data.schedule.arrays import Integers, ranked
from vlm_data.schedule.draw import apportion
from vlm_data.text.dataset import TokenDataset
from vlm_data.text.source import WindowSource

type Source = ConversationDataset | TokenDataset | Subset[Any]
type OpenSource = ConversationDataset | WindowSource


class Share(NamedTuple):
    """One source's part of an epoch, over all ranks."""

    samples: int
    repeats: float  # draws for each of its records
    sample_share: float
    token_share: float | None  # known where the Loader has a cost table

    def __str__(self) -> str:
        tokens = "" if self.token_share is None else f", {self.token_share:.1%} of tokens"
        return f"{self.samples:,} samples ({self.sample_share:.1%}{tokens}), each record {self.repeats:.2f} times"


class Mixture:
    """Goes wherever a dataset goes in `Loader`. Each epoch is drawn anew, and large sources are rotated through.

    Args:
        datasets: a list, or a dict by name. Their processors may differ in pixel or tile limits and chat template.
        weights: each source's share, in any unit, as a list or by name. Default: in proportion to their sizes.
        by: whether the shares are of "samples" or of "tokens".
        epoch_size: the samples in an epoch. Default: the sum of the sizes.
    """

    def __init__(
        self,
        datasets: Sequence[Source] | Mapping[str, Source],
        weights: Sequence[float] | Mapping[Any, float] | None = None,
        *,
        by: Literal["samples", "tokens"] = "samples",
        epoch_size: int | None = None,
    ) -> None:
        if not isinstance(datasets, Sequence | Mapping):
            raise TypeError(f"Mixture takes a list or dict of datasets, not {type(datasets).__name__}.")
        named = datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets)
        self.datasets: dict[Any, Source] = dict(named)
        self.sources: dict[int | str, OpenSource] = {name: _open(data, name) for name, data in self.datasets.items()}
        self.sizes = [len(source) for source in self.sources.values()]
        self._firsts, self._listed = [0, *accumulate(self.sizes)], list(self.sources.values())
        if not self.sizes or not all(self.sizes):
            raise DataError("a dataset holds no records.")
        if by not in ("samples", "tokens"):
            raise ValueError(f'by must be "samples" or "tokens", not {by!r}.')
        self.by = by
        self.weights = None if weights is None else self._read_weights(weights)
        require_positive(epoch_size=(epoch_size := sum(self.sizes) if epoch_size is None else epoch_size))
        self.epoch_size = int(epoch_size)

        self.windows = [source for source in self.sources.values() if isinstance(source, WindowSource)]
        self.fetchers = [
            source.records.fetcher if isinstance(source, ConversationDataset) else None
            for source in self.sources.values()
        ]
        self.batcher = _common_batcher(self.sources)
        self.objective = common_objective(source.objective for source in self.sources.values())
        for source in self.windows:
            source.batcher = self.batcher

    @classmethod
    def of(cls, dataset: Source | Mixture) -> Mixture:
        return dataset if isinstance(dataset, Mixture) else cls([dataset])

    def __len__(self) -> int:
        return self.epoch_size

    @property
    def weighs_tokens(self) -> bool:
        return self.by == "tokens" and self.weights is not None

    def locate(self, record: int) -> tuple[OpenSource, int]:
        """For a record numbered through all sources, its source and its number there."""
        number = bisect_right(self._firsts, record) - 1
        return self._listed[number], record - self._firsts[number]

    def places(self, records: Integers) -> tuple[Integers, Integers]:
        """For records numbered through all sources, each one's source and its place as that is stored."""
        firsts, sources = np.array(self._firsts), self._listed
        numbers = firsts.searchsorted(records, "right") - 1
        places = records - firsts[numbers]
        order = ranked(numbers)
        for own in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            if len(own) and isinstance(source := sources[numbers[own[0]]], ConversationDataset):
                places[own] = source.records.places(places[own])
        return numbers, places

    def counts(self, mean_tokens: Sequence[float] | None) -> list[int]:
        """How many samples each source gives to an epoch."""
        shares: Sequence[float] = self.weights or self.sizes
        if mean_tokens is not None:
            shares = [share / mean for share, mean in zip(shares, mean_tokens, strict=True)]
        counts = apportion(shares, self.epoch_size)
        for name, share, count in zip(self.sources, shares, counts, strict=True):
            if share and not count:
                raise ValueError(f"Source {name!r} would never be drawn. Raise its weight or epoch_size.")
        return counts

    def _read_weights(self, weights: Sequence[float] | Mapping[Any, float]) -> list[float]:
        if isinstance(weights, Mapping):
            if weights.keys() != self.sources.keys():
                raise ValueError(f"weights names {list(weights)}, but the sources are {list(self.sources)}.")
            weights = [weights[name] for name in self.sources]
        shares = [float(weight) for weight in weights]
        if len(shares) != len(self.sizes) or not all(0 <= share < math.inf for share in shares) or not any(shares):
            raise ValueError(f"weights must be {len(self.sizes)} numbers, none negative and not all 0; got {shares}.")
        return [round(share / sum(shares), 12) for share in shares]  # the same in any unit


def _open(dataset: object, name: int | str) -> OpenSource:
    chosen: Integers | None = None
    while isinstance(dataset, Subset):
        indices, dataset = np.asarray(dataset.indices, np.int64), dataset.dataset
        size = len(dataset)  # type: ignore[arg-type]
        if len(indices) and not -size <= indices.min() <= indices.max() < size:
            raise IndexError(f"A Subset has an index outside its dataset of {size:,}.")
        chosen = (indices if chosen is None else indices[chosen]) % size
    if not isinstance(dataset, ConversationDataset | TokenDataset):
        raise TypeError(
            f"Give a ConversationDataset, a TokenDataset or a Subset of one, not {type(dataset).__name__}. "
            "Mixture joins several."
        )
    if type(dataset).__getitem__ not in (ConversationDataset.__getitem__, TokenDataset.__getitem__):
        raise TypeError(
            f"Loader would not call the __getitem__ of {type(dataset).__name__}. Change the records instead."
        )
    return WindowSource(dataset, name, chosen) if isinstance(dataset, TokenDataset) else dataset.as_source(name, chosen)


def _common_batcher(sources: Mapping[int | str, OpenSource]) -> Batcher:
    """The first conversations' processor. Windows only need its vocabulary."""
    processors = {name: data.processor for name, data in sources.items() if isinstance(data, ConversationDataset)}
    texts = {name: source.dataset for name, source in sources.items() if isinstance(source, WindowSource)}
    first = next(filter(None, [*processors.values(), *(text.processor for text in texts.values())]), None)
    for name, processor in processors.items():
        assert first is not None
        if found := differences(processor.identity(with_limits=False), first.identity(with_limits=False)):
            raise ValueError(f"Source {name!r} is for another model than the first source: {found}.")
    vocabularies = [first.tokenizer.vocabulary] if first and texts else []
    for name, text in texts.items():
        if text.vocabulary is not None:
            if not all(map(text.vocabulary.agrees_with, vocabularies)):
                raise ValueError(f"The tokens of source {name!r} are from another vocabulary than the other sources'.")
            vocabularies.append(text.vocabulary)
    return first or next(Batcher(text.pad_id, text.viewer) for text in texts.values())
