"""Reading every record of a source as indexing does, but going on past bad ones and keeping a few more numbers."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from vlm_data.datasets import ConversationDataset
from vlm_data.errors import DataError, StorageError, raising
from vlm_data.fingerprint import digest, digest_of
from vlm_data.fitting import LengthLimit
from vlm_data.index import exceeding
from vlm_data.index.build import cost_of
from vlm_data.media.image import ProbedImage, decode, probe
from vlm_data.media.stored import StoredMedium
from vlm_data.mixture import OpenSource
from vlm_data.pool import Parts, Workers, mapped, tracked
from vlm_data.report.faults import Fault, Faults
from vlm_data.sample import Sample, frames_of
from vlm_data.schedule.arrays import COSTS, Costs
from vlm_data.tally import FITTINGS
from vlm_data.visible import counted
from vlm_data.work import WorkModel

# `rejected` are the tokens of a pair's second side, and `fitted` has a bit for each of FITTINGS.
# A bad record's entry is all 0.
ENTRY = np.dtype([*COSTS.descr, ("vision", "<i4"), ("rejected", "<i4"), ("fitted", "u1"), ("digest", "<u8")])

_NOTHING = (0,) * len(ENTRY.descr)
_FEW_TO_DECODE = 4  # records in a part

type Entry = tuple[int, ...]


class Survey:
    """To a `Planner` it is a source's `Index`. Nothing comes from the cache of tables, so it tells of today's files.

    Attributes:
        whole: the entries before fitting.
        is_bad: for each record.
    """

    def __init__(self, source: OpenSource, work: WorkModel, workers: Workers, faults: Faults) -> None:
        self.source, self._work, self._workers, self._faults = source, work, workers, faults
        self.digests: dict[str, str] = {}
        self.whole, self.is_bad = np.zeros(len(source), ENTRY), np.zeros(len(source), bool)
        self._fitted: dict[LengthLimit, Costs] = {}
        self._run("Checking", Parts(range(len(source))), partial(self._measure, None), self.whole)

    def costs(self, limit: LengthLimit | None = None) -> Costs:
        """What does not fit is left out, and is not thereby bad."""
        if limit is not None and limit not in self._fitted:
            self.fit(limit, reports=False)
        return (self.whole if limit is None else self._fitted[limit])[list(COSTS.names or ())]

    def fit(self, limit: LengthLimit, *, reports: bool = True) -> Costs:
        over = exceeding(self.whole, limit)
        self._fitted[limit] = entries = self.whole.copy() if len(over) else self.whole
        self._run("Fitting", Parts(over), partial(self._measure, limit), entries, reports)
        return entries

    def decode(self, limit: LengthLimit) -> None:
        self._run("Decoding", Parts(np.flatnonzero(~self.is_bad), _FEW_TO_DECODE), partial(self._decode, limit), None)

    def _run(
        self, verb: str, parts: Parts, task: Callable[[int], Entry], entries: Costs | None, reports: bool = True
    ) -> None:
        if isinstance(self.source, ConversationDataset):
            self.source.records.fetch_facts(parts.indices)
        each = partial(self._on_part, parts, task, entries is None)
        results = raising(mapped(each, range(len(parts)), self._workers.for_parts(len(parts))))
        label = f"{verb} {counted(len(parts.indices), 'record')}"
        for number, (found, faults) in enumerate(tracked(results, label, len(parts), shown=len(parts) > 0)):
            if entries is not None:
                entries[np.asarray(parts[number])] = found
            for index, fault in faults.items() if reports else ():
                self.is_bad[index] = True
                self._faults.add(fault)

    def _on_part(
        self, parts: Parts, task: Callable[[int], Entry], needs_media: bool, number: int
    ) -> tuple[Costs, dict[int, Fault]] | DataError:
        indices = list(map(int, parts[number]))
        found, faults, fetched = [], {}, iter(indices)
        if needs_media and isinstance(self.source, ConversationDataset):
            fetched = self.source.records.fetching(indices)
        try:
            for index in fetched:
                try:
                    found.append(task(index))
                except StorageError:
                    raise
                except DataError as error:
                    found.append(_NOTHING)
                    faults[index] = Fault.of(error)
        except DataError as error:
            return error.bare()
        return np.array(found, ENTRY), faults

    def _measure(self, limit: LengthLimit | None, index: int) -> Entry:
        sample = self.source.read(index, limit)
        vision = sum([plan.steps * plan.step.tokens for side in sample.sides for _, plan in side.tokens.media])
        fitted = sum([1 << FITTINGS.index(action) for action in sample.fitted])
        try:
            return *cost_of(sample, self._work), vision, len(sample.rejected or ()), fitted, _digest(sample)
        except DataError as error:
            raise error.at(sample.origin) from None

    def _decode(self, limit: LengthLimit, index: int) -> Entry:
        """Of a video, the frames that training takes. A shard's text is compared with its checksum too."""
        decode_media(self.source.read(index, limit, verify=True))
        return _NOTHING


def decode_media(sample: Sample) -> None:
    shown = [zip(side.media, side.tokens.media, strict=True) for side in sample.sides]
    try:
        for medium, plan in {id(medium): (medium, plan) for side in shown for medium, (_, plan) in side}.values():
            for frame in frames_of(medium, plan):
                decode(frame)
    except DataError as error:
        raise error.at(sample.origin) from None


def _digest(sample: Sample) -> int:
    """Equal for samples with the same tokens, labels and media, in whatever format their records are."""
    parts: list[object] = []
    for side in sample.sides:
        parts += [digest(side.tokens.ids), side.tokens.answers, side.tokens.weights, side.is_chosen]
        for medium in side.media:
            contents: Iterable[Any] = [medium.content] if isinstance(medium, ProbedImage) else medium.identity
            parts += map(_identity, contents)
    return int(digest_of([parts]), 16)


def _identity(content: Any) -> object:
    """A file goes by its path, since only its header has been read."""
    if isinstance(content, str | os.PathLike | int):
        return digest(str(content).encode(errors="surrogatepass"))
    if isinstance(content, StoredMedium):
        return content.checksum
    is_bytes = isinstance(content, bytes | bytearray | memoryview)
    return digest(content if is_bytes else np.ascontiguousarray(decode(probe(content))))
