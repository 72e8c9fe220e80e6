"""Stretches of remote files on the local disk, within a size limit that all processes keep together.

A file here has holes where nothing was fetched. Readers check what they get against a checksum, so a hole, a killed
writer and an eviction all look the same: like something to fetch.
"""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

DEFAULT_SIZE = 16 << 30

_KEPT_SHARE = 0.8  # of the limit, after an eviction
_PAGE = 4096


class Cache:
    def __init__(self, folder: Path, size: int) -> None:
        self._folder, self.size = folder, size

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

    def write(self, pieces: Iterable[tuple[str, int, bytes | memoryview]]) -> None:
        """Each is a file's name, a place in it, and the bytes. The least recently read files make room."""
        with self.lock("size"), self._opened("locks/used") as count:
            used = int.from_bytes(kept) if (kept := count.read(8)) else self.size
            for name, start, content in pieces:
                if (used := used + (needed := len(content) + 2 * _PAGE)) > self.size:
                    used = self._evict(int(self.size * _KEPT_SHARE) - needed) + needed
                with self._opened(name) as file:
                    file.seek(start)
                    file.write(content)
            count.seek(0)
            count.write(used.to_bytes(8))

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        try:
            with FileLock(self._folder / "locks" / name).acquire(poll_interval=0.002):
                yield
        except OSError as error:
            error.add_note(f"Remote data is kept in {self._folder}. Give another cache_dir, or a lower cache_size.")
            raise

    def _opened(self, name: str) -> IO[bytes]:
        return os.fdopen(os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o666), "r+b")

    def _evict(self, most: int) -> int:
        """Returns what is left."""
        with os.scandir(self._folder) as entries:
            files = [(entry.stat(), entry.path) for entry in entries if entry.is_file()]
        used = sum(status.st_blocks * 512 for status, _ in files)
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if used <= most:
                break
            Path(path).unlink(missing_ok=True)
            used -= status.st_blocks * 512
        return used
