"""Finding input files, and writing a file so that nobody ever sees half of it."""

import glob
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock
from platformdirs import user_cache_path

from vlm_data.errors import DataError
from vlm_data.media.locate import redact

type PathLike = str | os.PathLike[str]


def cache_folder(chosen: PathLike | None) -> Path:
    return Path(chosen or user_cache_path("vlm_data")).expanduser().absolute()


def find_files(pattern: PathLike, endings: tuple[str, ...], kinds: str) -> list[Path]:
    """A file, the matches of a glob, or a folder's files with one of `endings`, which `kinds` puts into words."""
    if "://" in (pattern := os.fspath(pattern)):
        raise DataError(f"{redact(pattern)}: data files are read from disk. Download it first.")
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


def remove_unfinished(path: Path) -> None:
    """What killed writers of `path` have left."""
    for unfinished in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 32}.tmp"):
        unfinished.unlink(missing_ok=True)
