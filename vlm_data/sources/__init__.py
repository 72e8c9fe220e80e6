"""Random access to records, wherever they are kept."""

import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from vlm_data.errors import DataError, Origin
from vlm_data.files import find_files
from vlm_data.fingerprint import digest_of
from vlm_data.schedule.arrays import Integers
from vlm_data.sources.hf_dataset import is_plain_hf_dataset, rows_without_media, without_decoding
from vlm_data.sources.json_file import JsonFile

_SUFFIXES = (".json", ".jsonl")


class Record(NamedTuple):
    fields: Any
    origin: Origin
    folder: Path  # where its relative media paths start by default


class Records(Protocol):
    folders: list[Path]  # every `Record.folder`

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Record: ...

    def digest(self) -> str:
        """Of the content, so it is the same wherever a copy lies."""


class FileRecords:
    """The records of several files, end to end."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files = [JsonFile(path) for path in paths]
        self._firsts = [0, *accumulate(map(len, self._files))]
        self.folders = [file.folder for file in self._files]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Record:
        number = bisect_right(self._firsts, index) - 1
        file = self._files[number]
        return Record(*file.read(index - self._firsts[number]), file.folder)

    def digest(self) -> str:
        return digest_of([file.digest for file in self._files])


class MemoryRecords:
    """A list of dicts, or anything indexed like one."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self._rows = rows
        self.folders = [Path.cwd()]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Record:
        return Record(self._rows[index], Origin(None, index), self.folders[0])

    def digest(self) -> str:
        return digest_of(self._rows[row] for row in range(len(self)))


class HuggingFaceRecords(MemoryRecords):
    def __init__(self, dataset: Any) -> None:
        super().__init__(without_decoding(dataset))

    def digest(self) -> str:
        return digest_of(rows_without_media(self._rows))


class SelectedRecords:
    def __init__(self, records: Records, indices: Integers) -> None:
        self._records, self.folders = records, records.folders
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Record:
        return self._records[int(self._indices[index])]

    def digest(self) -> str:
        return digest_of([self._records.digest(), self._indices])


def open_records(data: Any) -> Records:
    """Open a path, glob or folder, a list of those, or records in memory."""
    if isinstance(data, str | os.PathLike):
        data = [data]
    if isinstance(data, Mapping) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(f"data must be a path, a list of paths or a list of records, not {type(data).__name__}.")
    if len(data) == 0:
        raise DataError("the data holds no records.")
    if isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data):
        return FileRecords([path for item in data for path in find_files(item, _SUFFIXES, " or ".join(_SUFFIXES))])
    return HuggingFaceRecords(data) if is_plain_hf_dataset(data) else MemoryRecords(data)
