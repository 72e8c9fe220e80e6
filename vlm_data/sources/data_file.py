"""What every kind of data file shares: a name, a digest, and things derived from it once and kept in the cache."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from xxhash import xxh3_64

from vlm_data.errors import DataError, Origin
from vlm_data.files import made_once, remove_other_versions
from vlm_data.fingerprint import digest_of
from vlm_data.remote.file import RemoteFile

MAX_RECORD_BYTES = 256 << 20
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_BYTES:,} bytes."
MAX_GROWTH, ALWAYS_UNPACKED = 500, 1 << 30  # real data grows 3 to 30 times

_WORTH_CACHING = 8 << 20  # bytes. A smaller file is scanned in milliseconds.
_CACHE_LAYOUT = 1


class DataFile(ABC):
    def __init__(self, path: Path, cache: Path | None, copy_of: RemoteFile | None = None) -> None:
        self.name = str(copy_of or path)
        self._path = path.absolute()
        self.folder = (copy_of or self._path).parent
        self._cache = cache and cache / "files" / digest_of([self._path])
        status = self._path.stat()
        self._size, self._stamp = status.st_size, (status.st_size, status.st_mtime_ns)
        # A copy may keep size and time. The rest changes with a mere chmod too, while a job still reads the file.
        self._version = digest_of([_CACHE_LAYOUT, self._stamp]), digest_of([status.st_ctime_ns, status.st_ino])

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> tuple[Any, Origin]: ...

    @cached_property
    def digest(self) -> str:
        def compute() -> bytes:
            with self._path.open("rb") as file:
                self._check_unchanged(Origin(self.name, 0))
                return hashlib.file_digest(file, xxh3_64).hexdigest().encode()

        kept = self._kept_if_possible("digest", lambda out: out.write(compute()), self._size)
        return (kept.read_bytes() if kept else compute()).decode()

    def _check_unchanged(self, origin: Origin) -> None:
        try:
            status = os.stat(self._path)  # noqa: PTH116 (at every read, and twice as quick)
        except OSError as error:
            raise DataError(f"cannot read the file: {error.strerror}.", origin) from error
        if (status.st_size, status.st_mtime_ns) != self._stamp:
            raise DataError("the file changed after the dataset was opened. Open it again.", origin)

    def _check_growth(self, unpacked: BinaryIO) -> None:
        if unpacked.tell() > max(MAX_GROWTH * self._size, ALWAYS_UNPACKED):
            raise DataError(
                f"{self.name}: it unpacks to over {MAX_GROWTH} times its size. If that is right, save it uncompressed."
            )

    def _kept(self, kind: str, write: Callable[[BinaryIO], object]) -> Path:
        """What was kept of the file's earlier versions goes."""
        assert self._cache is not None
        remove_other_versions(self._cache, self._version[0])
        return made_once(self._cache / f"{'-'.join(self._version)}.{kind}", write)

    def _kept_if_possible(self, kind: str, write: Callable[[BinaryIO], object], size: int) -> Path | None:
        """For what only saves time, so that a read-only cache stops nobody."""
        with suppress(OSError):
            if self._cache is not None and size >= _WORTH_CACHING:
                return self._kept(kind, write)
        return None
