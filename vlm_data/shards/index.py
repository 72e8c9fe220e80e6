"""The index of a folder that `vlm-data shard` wrote. It is a stored format, which `docs/shards.md` describes."""

from pathlib import Path
from typing import Annotated

import msgspec

from vlm_data.errors import DataError
from vlm_data.files import written_whole
from vlm_data.remote.file import MissingError, Place
from vlm_data.shards.facts import VERSION, Summary

INDEX_NAME = "shards.index.json"

_MAX_BYTES = 256 << 20  # two million shards
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Listed(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=r"\A[\w-]+\.tar\Z")]  # so it cannot point out of the folder
    records: _Count
    size: _Count
    digest: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]

    @property
    def summary(self) -> Summary:
        return Summary(self.records, self.size, self.digest)


class Source(msgspec.Struct):
    """What the shards are made from, so that a writer goes on only with the same work."""

    records: int
    digest: str
    records_per_shard: Annotated[int, msgspec.Meta(ge=1)]
    spot_checks: dict[int, str]  # digests of a spread of records, media included


class ShardIndex(msgspec.Struct):
    version: int
    source: Source
    shards: list[Listed] | None  # None until all are written


class _Versioned(msgspec.Struct):
    version: int


def facts_name(tar: str) -> str:
    return f"{tar.removesuffix('.tar')}.facts"


def read_index(folder: Place) -> ShardIndex | None:
    file = folder / INDEX_NAME
    try:
        content = file.read_bytes() if isinstance(file, Path) else file.read_whole(_MAX_BYTES)
    except FileNotFoundError, MissingError:
        return None
    try:
        text = content.decode("utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise DataError(f"{file}: these shards have version {version}, and this vlm_data reads version {VERSION}.")
        return msgspec.json.decode(text, type=ShardIndex)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise DataError(f"{file}: the index is damaged ({error}). Copy it again.") from None


def write_index(folder: Path, index: ShardIndex) -> None:
    with written_whole(folder / INDEX_NAME) as file:
        file.write(msgspec.json.format(msgspec.json.encode(index), indent=1) + b"\n")
