"""A JSON file with an entry for each dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from vlm_data.errors import DataError
from vlm_data.files import PathLike
from vlm_data.remote.urls import is_url, redact
from vlm_data.sources.json_file import JsonFile


def on_disk(name: PathLike) -> Path:
    if is_url(name):
        raise DataError(f"{redact(str(name))}: a list of datasets is read from disk. Download it first.")
    return Path(name).expanduser()


def read_entries(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise DataError(f"{path}: no such file.")
    if len(file := JsonFile(path, None)) != 1 or not isinstance(entries := file.read(0)[0], dict):
        raise DataError(f"{path}: it must be one JSON object, with an entry for each dataset.")
    return entries


@contextmanager
def reading_entry(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (DataError, msgspec.ValidationError) as error:
        raise DataError(f"{path}, entry {name!r}: {error}") from None
