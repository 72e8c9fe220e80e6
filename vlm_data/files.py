"""Finding input files, and writing a file so that nobody ever sees half of it."""

import glob
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock
from platformdirs import user_cache_path

from vlm_data.errors import DataError, require_positive
from vlm_data.remote.cache import DEFAULT_SIZE, Cache
from vlm_data.remote.urls import redact

type PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Storage:
    """Where things derived from data are kept, and how remote data is reached."""

    cache: Path
    cache_size: int = DEFAULT_SIZE
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        require_positive(cache_size=self.cache_size)

    @property
    def remote_cache(self) -> Cache:
        return Cache(self.cache / "remote", self.cache_size)


def cache_folder(chosen: PathLike | None) -> Path:
    return Path(chosen or user_cache_path("vlm_data")).expanduser().absolute()


def find_files(pattern: PathLike, endings: tuple[str, ...], kinds: str) -> list[Path]:
    """A file, the matches of a glob, or a folder's files with one of `endings`, which `kinds` puts into words."""
    if "://" in (pattern := os.fspath(pattern)):
        raise DataError(f"{redact(pattern)}: text files are read from disk. Download it first.")
    path = Path(pattern).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        found = [file for file in path.iterdir() if file.name.lower().endswith(endings) and file.name[0] != "."]
        if not found:
            raise DataError(f"{pattern}: the folder has no {kinds} file.")
    else:
        found = [Path(name) for name in glob.glob(str(path), recursive=True) if Path(name).is_file()]  # noqa: PTH207
        if not found:
            raise DataError(f"{pattern}: no such file.")
    return sorted(found)


@contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """The file gets its name only once it is complete and on disk."""
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def made_once(path: Path, write: Callable[[BinaryIO], object]) -> Path:
    """A file in the cache. Of several processes that want it at once, one writes it and the others wait."""
    try:
        if not path.exists():
            with FileLock(path.with_name(f"{path.name}.lock")):
                if not path.exists():
                    remove_unfinished(path)
                    with written_whole(path) as file:
                        write(file)
    except OSError as error:
        error.add_note(f"This was to be kept in {path.parent}. If that is full or read-only, give another cache_dir.")
        raise
    return path


def remove_other_versions(folder: Path, version: str) -> None:
    for old in folder.glob("*.*"):
        if version not in old.name:
            old.unlink(missing_ok=True)


def remove_unfinished(path: Path) -> None:
    """What killed writers of `path` have left."""
    for unfinished in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 32}.tmp"):
        unfinished.unlink(missing_ok=True)
