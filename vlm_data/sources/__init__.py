"""Random access to records, wherever they are kept."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlm_data.errors import DataError, Origin
from vlm_data.fingerprint import digest_of
from vlm_data.remote.file import Place
from vlm_data.schedule.arrays import Integers
from vlm_data.sources.arrow_file import ArrowFile
from vlm_data.sources.csv_file import CsvFile
from vlm_data.sources.data_file import DataFile
from vlm_data.sources.download import local_copy
from vlm_data.sources.hf_dataset import HuggingFaceRows
from vlm_data.sources.json_file import JsonFile
from vlm_data.sources.text_file import CODECS

ENDINGS_OF = {
    "JSON": (".jsonl", ".json", ".ndjson"),
    "CSV": (".csv", ".tsv"),
    "Arrow": (".arrow", ".feather"),
    "Parquet": (".parquet",),
}
_KINDS = {ending: kind for kind, endings in ENDINGS_OF.items() for ending in endings}
ENDINGS = tuple(kind + codec for kind in _KINDS for codec in ("", *CODECS))
_FETCHED_FACTS = 256  # shards', at most
_FETCHED_BYTES = 16 << 20


class Members(NamedTuple):
    """The media that a WebDataset sample holds beside its record."""

    key: str
    media: Mapping[str, Any]  # by what follows the key, such as "0.jpg"
    aliases: Mapping[str, Any]  # from the record's own names to those


class Record(NamedTuple):
    fields: Any
    origin: Origin
    folder: Place  # where its relative media paths start by default
    answer: tuple[int, int] | None = None  # which of its trained answers is meant, and of how many
    members: Members | None = None
    verify: Callable[[], None] | None = None  # before it is trained on, where the fields came from an index


class Fetcher(NamedTuple):
    """Of remote records."""

    fetch: Callable[[Sequence[int]], None]  # brings those at some `Records.places` into the cache
    fetch_facts: Callable[[Sequence[int]], None]  # only what measuring them needs
    record_bytes: float  # on average
    cache_size: int


class Records(ABC):
    folders: Sequence[Place]  # every `Record.folder`
    fetcher: Fetcher | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Record: ...

    @abstractmethod
    def digest(self) -> str:
        """Of the content, so it is the same wherever a copy lies."""

    def places(self, indices: Integers) -> Integers:
        """Where these lie among the records as they are stored."""
        return indices

    @property
    def stored(self) -> Records:
        return self

    def fetch_facts(self, indices: Integers | range) -> None:
        """Of many remote shards at once, so that workers need not wait for each."""
        if self.fetcher is not None and len(indices):
            spread = np.asarray(indices[:: -(-len(indices) // _FETCHED_FACTS)])
            self.fetcher.fetch_facts(self.places(spread).tolist())

    def fetching(self, indices: Sequence[int]) -> Iterator[int]:
        """Remote records are fetched many to a request."""
        if self.fetcher is None:
            yield from indices
            return
        for some in batched(indices, math.ceil(_FETCHED_BYTES / self.fetcher.record_bytes), strict=False):
            self.fetcher.fetch(self.places(np.array(some)).tolist())
            yield from some


class RecordView(Records):
    def __init__(self, records: Records) -> None:
        self._records, self.folders, self.fetcher = records, records.folders, records.fetcher

    def places(self, indices: Integers) -> Integers:
        return self._records.places(indices)

    @property
    def stored(self) -> Records:
        return self._records.stored


class FileRecords(Records):
    """The records of several files, end to end."""

    def __init__(self, paths: Sequence[Place], cache: Path) -> None:
        self.files = [open_file(path, cache) for path in paths]
        self._firsts = [0, *accumulate(map(len, self.files))]
        self.folders = [file.folder for file in self.files]
        if not len(self):
            raise DataError(f"{paths[0]}: the file holds no records.")

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Record:
        number = bisect_right(self._firsts, index) - 1
        file = self.files[number]
        return Record(*file.read(index - self._firsts[number]), file.folder)

    def digest(self) -> str:
        return digest_of([file.digest for file in self.files])


class MemoryRecords(Records):
    """A list of dicts, or anything indexed like one."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self.folders = [Path.cwd()]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Record:
        origin = Origin(None, index)
        try:
            return Record(self._rows[index], origin, self.folders[0])
        except DataError as error:
            raise error.at(origin) from None

    def digest(self) -> str:
        return digest_of(self._rows[row] for row in range(len(self)))


class HuggingFaceRecords(MemoryRecords):
    def __init__(self, dataset: Any, cache: Path) -> None:
        super().__init__(HuggingFaceRows(dataset))
        self._cache = cache

    def digest(self) -> str:
        return str(self._rows.digest(self._cache))


class SelectedRecords(RecordView):
    def __init__(self, records: Records, indices: Integers) -> None:
        super().__init__(records)
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Record:
        return self._records[int(self._indices[index])]

    def digest(self) -> str:
        return digest_of([self._records.digest(), self._indices])

    def places(self, indices: Integers) -> Integers:
        return super().places(self._indices[indices])


def container_of(name: str) -> tuple[str, bool]:
    """Its kind, and whether it is compressed."""
    path = Path(name.lower())
    is_packed = path.suffix in CODECS
    return _KINDS.get((path.with_suffix("") if is_packed else path).suffix, "JSON"), is_packed


def open_file(file: Place, cache: Path) -> DataFile:
    kind = {"JSON": JsonFile, "CSV": CsvFile}.get(container_of(file.name)[0], ArrowFile)
    if isinstance(file, Path):
        return kind(file, cache)
    ending = next((ending for ending in ENDINGS if file.name.lower().endswith(ending)), "")
    return kind(local_copy(file, cache, ending), cache, file)
