"""One shard's entries and members. Every member that is read is checked against its checksum."""

import io
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import IO

from vlm_data.errors import DataError, StorageError
from vlm_data.remote.cache import Cache
from vlm_data.remote.file import REQUEST_BYTES, MissingError, NoRangesError, RemoteFile
from vlm_data.shards.facts import DamagedError, Entry, Member, Summary, read_entry
from vlm_data.shards.scan import read_member

logger = logging.getLogger("vlm_data")

_REGION = 256 << 10  # the members that start in so many bytes of a tar are one file in the cache
_MOST_GAP = 4096  # between members that one request fetches: padding and headers
_MAX_FACTS_BYTES = 2 << 30


class Shard(ABC):
    folder: Path | RemoteFile

    def __init__(self, name: str, info: Summary, facts: Path | RemoteFile) -> None:
        self.name, self.info, self._facts = name, info, facts

    def entry(self, number: int) -> Entry:
        try:
            return self._entry(number)
        except DamagedError:
            cause = "it is damaged, or belongs to another shard"
        except (OSError, MissingError) as error:
            cause = getattr(error, "strerror", None) or "it is missing"
        raise StorageError(f"{self.name}: cannot read {self._facts}, which holds the shard's facts: {cause}.")

    @abstractmethod
    def read(self, entry: Entry, member: Member) -> bytes: ...

    def _entry(self, number: int) -> Entry:
        assert isinstance(self._facts, Path)
        with self._facts.open("rb", buffering=0) as file:
            return read_entry(file, self.info, number)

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
            return self._path.open("rb", buffering=0)
        except OSError as error:
            raise StorageError(f"{self.name}: cannot read the shard: {error.strerror}.") from None


class RemoteShard(Shard):
    def __init__(self, file: RemoteFile, info: Summary, facts: Path | RemoteFile, cache: Cache) -> None:
        super().__init__(str(file), info, facts)
        self._file, self.folder, self.cache = file, file.parent, cache
        self._cached_name = f"{info.digest}-{info.size}"

    def read(self, entry: Entry, member: Member) -> bytes:
        content = self._cached(member) or self.fetch([entry]).get(member.start)
        if content is None:
            raise self._changed(entry, member)
        return bytes(content)

    def fetch(self, entries: Sequence[Entry]) -> dict[int, bytes | memoryview]:
        """Bring what is missing of them into the cache. Returns their whole members, by where they start."""
        found, missing = self._sorted_out(entries)
        try:
            for run in _runs(missing):
                found |= self._keep(run, self._read(run[0].start, run[-1].end))
        except NoRangesError:
            with self.cache.lock("whole"):  # one at a time, since each is in memory
                found, missing = self._sorted_out(entries)
                if missing:
                    logger.warning("%s is fetched whole, since its server sends no ranges.", self.name)
                    with self.cache.scratch_file() as copy:
                        self._file.copy_to(copy, None)
                        self._check_size(copy.tell())
                        self.keep_all(copy)
                        found |= {m.start: content for _, m in missing if m.is_whole(content := read_member(copy, m))}
        return found

    def keep_all(self, copy: IO[bytes]) -> None:
        entries = map(self.entry, range(self.info.records))
        for run in _runs((entry.number, member) for entry in entries for member in entry.members):
            copy.seek(run[0].start)
            self._keep(run, copy.read(run[-1].end - run[0].start))

    def _entry(self, number: int) -> Entry:
        if isinstance(self._facts, Path):
            return super()._entry(number)
        name = f"{self._cached_name}.facts"
        with suppress(DamagedError), self.cache.open(name) as file:
            return read_entry(file, self.info, number)
        with self.cache.lock(name[:2]):  # so that one fetches it, and the others find it
            with suppress(DamagedError), self.cache.open(name) as file:
                return read_entry(file, self.info, number)
            self._check_remote_size()
            content = self._facts.read_whole(_MAX_FACTS_BYTES)
            entry = read_entry(io.BytesIO(content), self.info, number)
            self.cache.write([(name, 0, content)])
        return entry

    def _sorted_out(self, entries: Sequence[Entry]) -> tuple[dict[int, bytes | memoryview], list[tuple[int, Member]]]:
        found: dict[int, bytes | memoryview] = {}
        missing = []
        for entry in entries:
            for member in entry.members:
                if (content := self._cached(member)) is None:
                    missing.append((entry.number, member))
                else:
                    found[member.start] = content
        return found, missing

    def _cached(self, member: Member) -> bytes | None:
        region, start = divmod(member.start, _REGION)
        with self.cache.open(f"{self._cached_name}.{region}") as file:
            file.seek(start)
            content = file.read(member.size)
        return content if member.is_whole(content) else None

    def _read(self, start: int, stop: int) -> bytes:
        try:
            content = self._file.read(start, stop)
        except DataError:
            self._check_remote_size()  # a server may refuse a range past the end
            raise
        if len(content) != stop - start:
            self._check_remote_size()
        return content

    def _keep(self, run: Sequence[Member], content: bytes) -> dict[int, bytes | memoryview]:
        view, first = memoryview(content), run[0].start
        pieces = []
        for region, group in groupby(run, lambda member: member.start // _REGION):
            members = list(group)
            start, end = members[0].start, members[-1].end
            pieces.append((f"{self._cached_name}.{region}", start % _REGION, view[start - first : end - first]))
        self.cache.write(pieces)
        parts = ((member, view[member.start - first : member.end - first]) for member in run)
        return {member.start: part for member, part in parts if member.is_whole(part)}

    def _check_remote_size(self) -> None:
        try:
            self._check_size(self._file.status().size)
        except MissingError:
            raise StorageError(f"{self.name}: the shard is missing.") from None


def _runs(members: Iterable[tuple[int, Member]]) -> Iterator[list[Member]]:
    """Of members, with their records' numbers, those that one request fetches with nothing else between them."""
    run: list[Member] = []
    last = 0
    for number, member in sorted(members, key=lambda item: item[1].start):
        is_next = run and abs(number - last) <= 1 and member.start - run[-1].end <= _MOST_GAP
        if run and not (is_next and member.end - run[0].start <= REQUEST_BYTES):
            yield run
            run = []
        run.append(member)
        last = number
    if run:
        yield run
