"""From what a user gives as data to its records: paths, globs, brace patterns, folders, URLs, or rows in memory."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from vlm_data.errors import DataError
from vlm_data.files import PathLike, Storage, find_files
from vlm_data.remote.file import Place, RemoteFile
from vlm_data.remote.urls import is_url, path_in_file_url, redact, redact_all
from vlm_data.shards import ShardRecords
from vlm_data.shards.opening import ShardOpener
from vlm_data.sources import ENDINGS, FileRecords, HuggingFaceRecords, MemoryRecords, Records, container_of
from vlm_data.sources.hf_dataset import is_plain_hf_dataset

MAX_FILES = 1_000_000  # in a brace pattern

_TARS = (".tar", ".tgz", *(f".tar.{codec}" for codec in ("gz", "zst", "bz2", "xz")))
_KINDS = "JSON, CSV, Parquet, Arrow or tar"
_BOOKKEEPING = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow")  # of Hugging Face's datasets
_SHARD_NOTES = re.compile(r"(.*_stats|sizes|_?info|dataset_infos?|.*index)\.json")


def open_records(data: Any, storage: Storage) -> Records:
    if isinstance(data, Records):
        return data
    if isinstance(data, str | os.PathLike):
        data = [data]
    if hasattr(data, "iloc"):
        raise TypeError('Give a DataFrame as its records: frame.to_dict("records").')
    if isinstance(data, Mapping) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")) or _streams(data):
        hint = " StreamLoader takes an iterable." if hasattr(data, "__iter__") and not isinstance(data, Mapping) else ""
        raise TypeError(f"data must be a path, a list of paths or a list of records, not {type(data).__name__}.{hint}")
    if len(data) == 0:
        raise DataError("the data holds no records.")
    if not (isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data)):
        return HuggingFaceRecords(data, storage.cache) if is_plain_hf_dataset(data) else MemoryRecords(data)
    opener = ShardOpener(storage)
    files = [file for item in data for one in _expanded(item) for file in _find(place_of(one, storage), opener)]
    if not (tars := list(filter(_is_tar, files))):
        return FileRecords(files, storage.cache)
    if other := next((file for file in files if not _is_tar(file)), None):
        raise DataError(f"{tars[0]} is a shard and {other} is not. Name one kind, or join two datasets in a Mixture.")
    return ShardRecords(opener.open(tars))


def open_media_root(media_root: PathLike | Place | None, storage: Storage) -> Place | None:
    root = media_root if media_root is None or isinstance(media_root, RemoteFile) else place_of(media_root, storage)
    if isinstance(root, Path) and not (root := root.expanduser().absolute()).is_dir():
        raise DataError(f"media_root {media_root} is not a folder.")
    return root


def place_of(name: PathLike, storage: Storage) -> Place:
    text = os.fspath(name)
    if text.startswith("pipe:"):
        raise DataError('"pipe:" commands are never run. Give the URL itself, with any keys in storage_options.')
    if not isinstance(name, str) and (joined := re.match(r"(https?|s3|gs|gcs|hf):/", text)):
        raise DataError(f"a Path has spoiled this {joined[1]}:// URL. Give it as a string.")
    if (path := path_in_file_url(text, Path())) is not None:
        return Path(path)
    if "://" in text and not is_url(text):
        raise DataError(f"{redact_all(text)!r}: a URL must start with its one protocol, as in s3://bucket/folder.")
    return RemoteFile(text, storage.options) if is_url(text) else Path(text)


def _streams(data: Any) -> bool:
    return any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)


def _expanded(pattern: PathLike) -> Sequence[PathLike]:
    if "{" not in (text := os.fspath(pattern)) or os.path.exists(text):  # noqa: PTH110 (Path.exists can raise)
        return [pattern]
    ranges = [abs(int(last) - int(first)) + 1 for first, last in re.findall(r"\{(-?\d{1,99})\.\.(-?\d{1,99})", text)]
    try:
        names = [] if math.prod(ranges) > MAX_FILES else list(islice(braceexpand(text, escape=False), MAX_FILES + 1))
    except ValueError:  # unbalanced, so they are part of a name
        return [pattern]
    if not 0 < len(names) <= MAX_FILES:
        raise DataError(f"{redact(text)}: the pattern is over the limit of {MAX_FILES:,} files.")
    return names


def _find(place: Place, opener: ShardOpener) -> list[Place]:
    if isinstance(place, Path):
        if not place.expanduser().is_dir():
            return list(find_files(place, (), _KINDS))
        place = place.expanduser()
    elif place.is_glob:
        if not (matches := place.matches()):
            raise DataError(f"{place}: no such file.")
        return list(matches)
    elif place.name.lower().endswith((*ENDINGS, *_TARS)):
        return [place]
    if (listed := opener.listed_in(place)) is None:
        return _data_in(place)
    if isinstance(place, Path) and (more := sorted({tar.name for tar in place.glob("[!.]*.tar")} - listed.keys())):
        raise DataError(f"{place}: its index does not list {more[0]}. To read that too, give a glob.")
    return [place / name for name in listed]


def _data_in(folder: Place) -> list[Place]:
    endings = (*ENDINGS, *_TARS)
    listing: Sequence[Place] = find_files(folder, endings, _KINDS) if isinstance(folder, Path) else folder.files()
    if not (files := [file for file in listing if file.name.lower().endswith(endings) and file.name[0] != "."]):
        raise DataError(f"{folder}: no {_KINDS} file is listed there. Name the files, as in shard-{{000..009}}.tar.")
    tars, others = list(filter(_is_tar, files)), [file for file in files if not _is_tar(file)]
    tables = {f"{tar.name.removesuffix('.tar')}.parquet" for tar in tars}  # img2dataset's copy of the metadata
    if tars and all(file.name in tables or _SHARD_NOTES.fullmatch(file.name) for file in others):
        return tars
    others = [file for file in others if not _BOOKKEEPING.fullmatch(file.name)] or others
    # Files of two kinds are more often two copies of the data than two parts of it.
    if len(examples := {container_of(file.name): file.name for file in others}) > 1:
        names = " and ".join(examples.values())
        raise DataError(f"{folder}: the folder has files of several kinds, such as {names}. Give a glob or list.")
    return others


def _is_tar(file: Place) -> bool:
    return file.name.lower().endswith(_TARS)
