"""Stretches of remote files on the local disk, within a size limit that all processes keep together.

A file here has holes where nothing was fetched. Readers check what they get against a checksum, so a hole, a killed
writer and an eviction all look the same: like something to fetch.
"""

import io
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from vlm_data.errors import StorageError

DEFAULT_SIZE = 16 << 30

_KEPT_SHARE = 0.75  # of the limit, after an eviction
_UNWRITTEN_SHARE = 0.125  # that others may have reserved and not yet written
_PAGE = 4096

_thread_locks: dict[Path, threading.Lock] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_thread_locks.clear)  # their holders do not come along


class Cache:
    def __init__(self, folder: Path, size: int) -> None:
        self._folder, self.size = folder, size
        self.region = min(max(size >> 12, 1 << 16), 1 << 22)  # about how many bytes are evicted at a time

    def open(self, name: str) -> IO[bytes]:
        """For reading. A missing file is an empty one."""
        path = f"{self._folder}/{name}"
        try:
            with suppress(PermissionError):
                os.utime(path)
            return open(path, "rb", buffering=0)  # noqa: PTH123 (at every read)
        except FileNotFoundError:
            return io.BytesIO()

    def scratch_file(self) -> IO[bytes]:
        """It has no name, so it goes when it is closed or its process dies."""
        self._folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=self._folder)

    def write(self, pieces: Sequence[tuple[str, int, bytes | memoryview]]) -> None:
        """Each is a file's name, a place in it, and the bytes. The least recently read files make room."""
        try:
            self._reserve(sum(len(content) + 2 * _PAGE for _, _, content in pieces))
            for name, start, content in pieces:
                with self._opened(name) as file:
                    file.seek(start)
                    file.write(content)  # if that is short, the reader's checksum tells
        except OSError as error:
            cause = f"cannot keep remote data in {self._folder}: {error.strerror}."
            raise StorageError(f"{cause} Give another cache_dir, or a lower cache_size.") from None

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Threads queue first, since all of them polling the file would take a core."""
        path = self._folder / "locks" / name
        with _thread_locks.setdefault(path, threading.Lock()), FileLock(path).acquire(poll_interval=0.002):
            yield

    def _reserve(self, needed: int) -> None:
        """The count runs high, since it only grows between evictions. Each brings it back near what is on disk."""
        with self.lock("size"), self._opened("locks/used") as count:
            used = int.from_bytes(kept) if (kept := count.read(8)) else self._evict(self.size)[1]
            if used + needed > self.size:
                evicted, left = self._evict(int(self.size * _KEPT_SHARE) - needed)
                used = min(max(used - evicted, left), left + int(self.size * _UNWRITTEN_SHARE))
            count.seek(0)
            count.write((used + needed).to_bytes(8))

    def _opened(self, name: str) -> IO[bytes]:
        return os.fdopen(os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)

    def _evict(self, most: int) -> tuple[int, int]:
        """Returns the bytes that went, and those that are left."""
        with os.scandir(self._folder) as entries:
            files = [(entry.stat(), entry.path) for entry in entries if entry.is_file()]
        used = before = sum(status.st_blocks * 512 for status, _ in files)
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if used <= most:
                break
            Path(path).unlink(missing_ok=True)
            used -= status.st_blocks * 512
        return before - used, used
