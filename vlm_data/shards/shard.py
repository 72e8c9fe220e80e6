"""One shard's entries and members. Every member that is read is checked against its checksum."""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from vlm_data.errors import DataError, StorageError
from vlm_data.remote.file import MissingError, Place
from vlm_data.shards.facts import DamagedError, Entry, Member, Summary, read_entries
from vlm_data.shards.scan import read_member


class Shard(ABC):
    folder: Place

    def __init__(self, name: str, info: Summary, facts: Place) -> None:
        self.name, self.info, self._facts = name, info, facts

    def entries(self, numbers: Sequence[int]) -> list[Entry]:
        try:
            return self._entries(numbers)
        except DamagedError:
            cause = "it is damaged, or belongs to another shard"
        except (OSError, MissingError) as error:
            cause = getattr(error, "strerror", None) or "it is missing"
        raise StorageError(f"{self.name}: cannot read {self._facts}, which holds the shard's facts: {cause}.")

    @abstractmethod
    def read(self, entry: Entry, member: Member) -> bytes: ...

    def _entries(self, numbers: Sequence[int]) -> list[Entry]:
        assert isinstance(self._facts, Path)
        with io.FileIO(self._facts) as file:
            return read_entries(file, self.info, numbers)

    def _check_size(self, size: int | None) -> None:
        if size is not None and size != self.info.size:
            state = "is truncated" if size < self.info.size else "has changed"
            raise StorageError(f"{self.name}: the shard {state}. It has {size:,} bytes, and had {self.info.size:,}.")

    def _changed(self, entry: Entry, member: Member) -> DataError:
        return DataError(f"the shard {self.name} has changed or is damaged: {entry.key}.{member.name} has other bytes.")


class LocalShard(Shard):
    def __init__(self, path: Path, info: Summary, facts: Path) -> None:
        super().__init__(str(path), info, facts.absolute())
        self._path = path.absolute()
        self.folder = self._path.parent
        with self._opened() as file:
            self._check_size(file.seek(0, io.SEEK_END))

    def read(self, entry: Entry, member: Member) -> bytes:
        with self._opened() as file:  # for each read, so that forked workers share no position
            if member.is_whole(content := read_member(file, member)):
                return content
            self._check_size(file.seek(0, io.SEEK_END))
        raise self._changed(entry, member)

    def _opened(self) -> IO[bytes]:
        try:
            return io.FileIO(self._path)
        except OSError as error:
            raise StorageError(f"{self.name}: cannot read the shard: {error.strerror}.") from None
