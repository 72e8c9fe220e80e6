"""A shard's file of facts: a header, the offsets of its entries, and one compressed entry for each record.

It is a stored format. `docs/shards.md` describes it, and a change to the structs here needs a new `VERSION`.
"""

import struct
from collections.abc import Iterable, Sequence
from compression import zstd
from itertools import accumulate
from typing import IO, Annotated, NamedTuple

import msgspec
from xxhash import xxh3_64, xxh3_64_intdigest

from vlm_data.media.stored import ImageFacts, VideoFacts
from vlm_data.sources.data_file import MAX_RECORD_BYTES

VERSION = 1
MAX_MEMBER_BYTES = MAX_FACTS_BYTES = 2 * 10**9  # each may be read whole

_MAGIC = b"VLMFACTS"
_HEADER = struct.Struct("<8sIIQ8s")  # magic, version, records, the tar's bytes, digest
_CHECKED: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


class Member(msgspec.Struct, array_like=True):
    name: str  # what follows the key and its dot
    start: Annotated[int, msgspec.Meta(ge=0)]
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_MEMBER_BYTES)]
    checksum: int
    text: bytes | None = None
    image: ImageFacts | None = None
    videos: list[VideoFacts] = []

    @property
    def end(self) -> int:
        return self.start + self.size

    def is_whole(self, content: bytes | memoryview) -> bool:
        return len(content) == self.size and xxh3_64_intdigest(content) == self.checksum


class Entry(msgspec.Struct, array_like=True):
    number: int
    key: str
    members: list[Member]


class Summary(NamedTuple):
    records: int
    size: int  # of the tar
    digest: str  # of its members' names and bytes


class DamagedError(Exception):
    pass


_decode = msgspec.msgpack.Decoder(Entry).decode


def write_facts(out: IO[bytes], entries: Iterable[Entry], tar_size: int) -> None:
    frames, digest, compressor = [], xxh3_64(), zstd.ZstdCompressor(options=_CHECKED)
    for entry in entries:
        digest.update(msgspec.json.encode([entry.key, [(member.name, member.checksum) for member in entry.members]]))
        frames.append(compressor.compress(msgspec.msgpack.encode(entry), compressor.FLUSH_FRAME))
    offsets = accumulate(map(len, frames), initial=_HEADER.size + 8 * (len(frames) + 1))
    out.write(_HEADER.pack(_MAGIC, VERSION, len(frames), tar_size, digest.digest()))
    out.writelines([struct.pack(f"<{len(frames) + 1}Q", *offsets), *frames])


def read_summary(file: IO[bytes]) -> Summary:
    header = file.read(_HEADER.size).ljust(_HEADER.size)
    magic, version, records, size, digest = _HEADER.unpack(header)
    if (magic, version) != (_MAGIC, VERSION):
        raise DamagedError
    return Summary(records, size, digest.hex())


def read_entries(file: IO[bytes], summary: Summary, numbers: Sequence[int]) -> list[Entry]:
    """`numbers` rise, and lie close together: all between them is read too."""
    first, count = numbers[0], numbers[-1] - numbers[0] + 2
    try:
        if read_summary(file) != summary:
            raise DamagedError
        file.seek(_HEADER.size + 8 * first)
        offsets = struct.unpack(f"<{count}Q", file.read(8 * count))
        file.seek(start := offsets[0])
        frames = memoryview(file.read(min(abs(offsets[-1] - start), MAX_FACTS_BYTES)))
        return [_unpacked(frames[offsets[n - first] - start : offsets[n - first + 1] - start], n) for n in numbers]
    except struct.error, zstd.ZstdError, msgspec.DecodeError, ValueError, OverflowError:
        raise DamagedError from None


def _unpacked(frame: memoryview, number: int) -> Entry:
    unpacker = zstd.ZstdDecompressor()
    entry = _decode(unpacker.decompress(frame, 2 * MAX_RECORD_BYTES))
    if entry.number != number or not unpacker.eof:
        raise DamagedError
    return entry
