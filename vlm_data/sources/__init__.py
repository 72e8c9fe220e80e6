"""Random access to records, wherever they are kept."""

import os
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from vlm_data.errors import DataError, Origin
from vlm_data.files import PathLike, find_files
from vlm_data.fingerprint import digest_of
from vlm_data.schedule.arrays import Integers
from vlm_data.sources.arrow_file import ArrowFile
from vlm_data.sources.csv_file import CsvFile
from vlm_data.sources.data_file import DataFile
from vlm_data.sources.hf_dataset import HuggingFaceRows, is_plain_hf_dataset
from vlm_data.sources.json_file import JsonFile
from vlm_data.sources.text_file import CODECS

_KINDS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    **dict.fromkeys((".arrow", ".feather"), "Arrow"),
    ".parquet": "Parquet",
}
_ENDINGS = tuple(kind + codec for kind in _KINDS for codec in ("", *CODECS))
_BOOKKEEPING = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow")  # of Hugging Face's datasets


class Record(NamedTuple):
    fields: Any
    origin: Origin
    folder: Path  # where its relative media paths start by default
    answer: tuple[int, int] | None = None  # which of its trained answers is meant, and of how many


class Records(Protocol):
    folders: list[Path]  # every `Record.folder`

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Record: ...

    def digest(self) -> str:
        """Of the content, so it is the same wherever a copy lies."""


class FileRecords:
    """The records of several files, end to end."""

    def __init__(self, paths: Sequence[Path], cache: Path) -> None:
        self._files = [_open_file(path, cache) for path in paths]
        self._firsts = [0, *accumulate(map(len, self._files))]
        self.folders = [file.folder for file in self._files]
        if not len(self):
            raise DataError(f"{paths[0]}: the file holds no records.")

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


def open_records(data: Any, cache: Path) -> Records:
    """Open a path, glob or folder, a list of those, or records in memory."""
    if isinstance(data, str | os.PathLike):
        data = [data]
    if hasattr(data, "iloc"):
        raise TypeError('Give a DataFrame as its records: frame.to_dict("records").')
    if isinstance(data, Mapping) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(f"data must be a path, a list of paths or a list of records, not {type(data).__name__}.")
    if len(data) == 0:
        raise DataError("the data holds no records.")
    if isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data):
        return FileRecords([path for item in data for path in _find(item)], cache)
    return HuggingFaceRecords(data, cache) if is_plain_hf_dataset(data) else MemoryRecords(data)


def _find(pattern: PathLike) -> list[Path]:
    paths = find_files(pattern, _ENDINGS, "JSON, CSV, Parquet or Arrow")
    if Path(pattern).expanduser().is_dir():
        paths = [path for path in paths if not _BOOKKEEPING.fullmatch(path.name)] or paths
        # Files of two kinds are more often two copies of the data than two parts of it.
        examples = {(_kind(path), path.suffix.lower() in CODECS): path.name for path in paths}
        if len(examples) > 1:
            names = " and ".join(examples.values())
            raise DataError(f"{pattern}: the folder has files of several kinds, such as {names}. Give a glob or list.")
    return paths


def _kind(path: Path) -> str:
    return _KINDS.get((path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower(), "JSON")


def _open_file(path: Path, cache: Path) -> DataFile:
    return {"JSON": JsonFile, "CSV": CsvFile}.get(_kind(path), ArrowFile)(path, cache)
