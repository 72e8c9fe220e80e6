"""Reading a tar once, to learn its facts. Members are read into memory, and never extracted."""

import io
import re
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from xxhash import xxh3_64_intdigest

from vlm_data.errors import DataError, Origin
from vlm_data.formats.members import is_text, member_kind, read_record, split_sample
from vlm_data.media.image import probe
from vlm_data.media.stored import ImageFacts, Span
from vlm_data.media.video import span_of
from vlm_data.shards.facts import MAX_MEMBER_BYTES, Entry, Member, write_facts
from vlm_data.sources import Record
from vlm_data.sources.data_file import MAX_RECORD_BYTES

_NO_SAMPLE = re.compile(r"(\./)?(__[^/]*__/|__MACOSX/|README\.|LICEN[CS]E\.)")
_MOST_PADDING = 4 << 20  # more zeros than that are an unfinished download


def scan(tar: IO[bytes], name: str, out: IO[bytes]) -> None:
    size = tar.seek(0, io.SEEK_END)
    try:
        samples = _samples(_headers(tar, size))
        write_facts(out, (_entry(tar, number, *sample) for number, sample in enumerate(samples)), size)
    except DataError as error:
        raise DataError(f"{name}: {error}") from None


def _headers(tar: IO[bytes], size: int) -> Iterator[tarfile.TarInfo]:
    tar.seek(0)
    try:
        with tarfile.open(fileobj=tar, mode="r:", errors="backslashreplace") as archive:
            yield from archive
            tar.seek(end := archive.offset)
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise DataError(f"the shard is truncated, or not a plain tar file ({error}).") from None
    # tarfile takes a missing or broken header for the end.
    if not tarfile.BLOCKSIZE <= size - end <= _MOST_PADDING or tar.read().strip(b"\0"):
        raise DataError(f"the shard is truncated or damaged after byte {end:,}.")


def _samples(headers: Iterator[tarfile.TarInfo]) -> list[tuple[str, list[Member]]]:
    """A key ends at the first dot of a base name. Its members need not be neighbours, though readers expect it."""
    samples: list[tuple[str, dict[str, Member]]] = []
    latest: dict[str, dict[str, Member]] = {}
    previous = None
    for header in headers:
        folder, slash, base = header.name.rpartition("/")
        stem, _, name = base.partition(".")
        if header.isdir() or not (stem and name) or _NO_SAMPLE.match(header.name):
            continue  # macOS's "._" files have no stem
        key, name = folder + slash + stem, name.lower()
        if not header.isreg() or header.issparse():
            raise DataError(f"{header.name} is a link or a special file. Make the tar with -h and --hard-dereference.")
        if header.size > (most := MAX_RECORD_BYTES if is_text(name) else MAX_MEMBER_BYTES):
            raise DataError(f"{header.name} is over the limit of {most:,} bytes.")
        if key == previous and name in latest[key]:
            raise DataError(f"it has the member {header.name} twice.")
        if key not in latest or (key != previous and name in latest[key]):
            samples.append((key, {}))
            latest[key] = samples[-1][1]
        latest[key][name], previous = Member(name, header.offset_data, header.size, 0), key
    for key, members in samples:
        _refuse_dotted_key(key, list(members))
    return [(key, list(members.values())) for key, members in samples]


def _refuse_dotted_key(key: str, names: list[str]) -> None:
    """With "a.1.jpg" and "a.1.txt", all of "a.*" would be one sample."""
    media_stems = {name.rpartition(".")[0] for name in names if member_kind(name)}
    for name in filter(is_text, names):
        if (stem := name.rpartition(".")[0]) and (stem in media_stems or not stem.isidentifier()):
            raise DataError(
                f"the member {key}.{name} has a dot in its base name. In WebDataset a key ends at the first dot, so "
                "other samples would be merged with it. Rename the members."
            )


def _entry(tar: IO[bytes], number: int, key: str, members: list[Member]) -> Entry:
    """A medium that cannot be read gets no facts, and its record reports why."""
    for member in members:
        content = read_member(tar, member)
        member.checksum = xxh3_64_intdigest(content)
        if is_text(member.name):
            member.text = content
        elif member_kind(member.name) == "image":
            with suppress(DataError):
                image = probe(content)
                member.image = ImageFacts(image.height, image.width, image.orientation)
    if sum(len(member.text or b"") for member in members) > MAX_RECORD_BYTES:
        raise DataError(f"the text of {key} is over the limit of {MAX_RECORD_BYTES:,} bytes.")
    for member, span in _clips(key, members):
        from vlm_data.media.video.file import read_facts  # shards without video are spared FFmpeg's libraries

        with suppress(DataError):
            if all(facts.span != span for facts in member.videos):
                member.videos.append(read_facts(read_member(tar, member), member.name, span))
    return Entry(number, key, members)


def _clips(key: str, members: list[Member]) -> list[tuple[Member, Span]]:
    """The stretches of video that the record shows, or whole videos if it needs a user's function to be read."""
    videos = [member for member in members if member_kind(member.name) == "video"]
    if not videos and not any(member.name.endswith("gif") for member in members):
        return []
    try:
        fields, own = split_sample(key, {one.name: one if one.text is None else one.text for one in members})
        parts = read_record(Record(fields, Origin(None, 0), Path(), members=own)).media
    except DataError:
        return [(member, span_of({})) for member in videos]
    clips = [part for part in parts if part.kind == "video" and isinstance(part.source, Member)]
    return [(part.source, span_of(part.options)) for part in clips]


def read_member(tar: IO[bytes], member: Member) -> bytes:
    tar.seek(member.start)
    return tar.read(member.size)
