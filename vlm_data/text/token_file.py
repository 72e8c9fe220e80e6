"""Tokens on disk, memory-mapped: our own versioned file, and the flat `.bin` files of nanoGPT and llm.c.

Ours is `MAGIC`, the ids, a JSON `Footer`, its length in 8 bytes, and `MAGIC` again. All numbers are little-endian.
The footer comes last, so neither an interrupted build nor a broken copy has one.
"""

import mmap
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_64

from vlm_data.errors import DataError
from vlm_data.fingerprint import digest, digest_of
from vlm_data.tokenizer import Vocabulary

MAGIC = b"VLMTOKEN"
VERSION = 1

Ids = NDArray[np.unsignedinteger[Any]]

_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first of its header's 256 numbers
_SPOTS, _SPOT_SIZE = 256, 1024
_RUN = 1 << 22


class Footer(msgspec.Struct, kw_only=True):
    version: int = VERSION
    dtype: Literal["<u2", "<u4"]
    tokens: int
    digest: str  # of the ids as they are stored
    eos_id: int | None
    vocabulary: Vocabulary | None
    made_from: str  # a digest of the files and settings


def narrowest_type(vocabulary: Vocabulary) -> Literal["<u2", "<u4"]:
    return "<u2" if vocabulary.size <= 1 << 16 else "<u4"


def is_token_file(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".bin" or file.read(len(MAGIC)) == MAGIC


def write_tokens(file: BinaryIO, runs: Iterable[Ids], **facts: Any) -> None:
    """`facts` are the fields of the footer that the ids do not give."""
    file.write(MAGIC)
    state, count = xxh3_64(), 0
    for run in runs:
        stored = np.ascontiguousarray(run, facts["dtype"])
        state.update(stored.data)
        file.write(stored.data)
        count += len(stored)
    footer = msgspec.json.encode(Footer(tokens=count, digest=state.hexdigest(), **facts))
    file.write(footer + len(footer).to_bytes(8, "little") + MAGIC)


class TokenFile:
    """It is pickled without its tokens. `vocabulary` and `dtype` tell how to read a flat file."""

    def __init__(self, path: Path, vocabulary: Vocabulary | None = None, dtype: DTypeLike | None = None) -> None:
        self.path, self._reading = path.absolute(), (vocabulary, dtype)
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""
        self.footer = self._read_footer(data) if data[: len(MAGIC)] == MAGIC else None
        if self.footer is None:
            self.tokens = self._read_flat(data, vocabulary, dtype)
            return
        self.tokens = np.frombuffer(data, self.footer.dtype, self.footer.tokens, len(MAGIC))
        if vocabulary and self.footer.vocabulary and not vocabulary.agrees_with(self.footer.vocabulary):
            raise DataError(f"{path}: the tokens are from a tokenizer with another vocabulary.")

    @cached_property
    def digest(self) -> str:
        """A flat file's is of a sample, since it may hold a terabyte."""
        return self.footer.digest if self.footer else digest_of([len(self.tokens), digest(_sample(self.tokens))])

    def runs(self) -> Iterator[Ids]:
        return (self.tokens[start : start + _RUN] for start in range(0, len(self.tokens), _RUN))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.digest, self.path, *self._reading)

    def _read_footer(self, data: mmap.mmap | bytes) -> Footer:
        end = len(data) - 8 - len(MAGIC)
        start = end - int.from_bytes(data[end : end + 8], "little")
        if data[-len(MAGIC) :] != MAGIC or start < len(MAGIC):
            raise DataError(f"{self.path}: the token file is unfinished or cut short. Build or copy it again.")
        try:
            fields = msgspec.json.decode(data[start:end], type=dict[str, Any])
            if (version := fields.get("version")) != VERSION:
                raise DataError(
                    f"{self.path}: the token file has version {version}, and this vlm_data reads {VERSION}."
                )
            footer = msgspec.convert(fields, Footer, str_keys=True)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DataError(f"{self.path}: the token file is damaged: {error}.") from None
        if start != len(MAGIC) + footer.tokens * np.dtype(footer.dtype).itemsize:
            raise DataError(
                f"{self.path}: the token file is damaged: its size is not that of {footer.tokens:,} tokens."
            )
        return footer

    def _read_flat(self, data: mmap.mmap | bytes, vocabulary: Vocabulary | None, dtype: DTypeLike | None) -> Ids:
        body = memoryview(data)
        if (named := _LLM_C_TYPES.get(int.from_bytes(data[:4], "little"))) and data[12:1024] == bytes(1012):
            body, types = body[1024:], [named]
            if len(body) != (count := int.from_bytes(data[8:12], "little")) * np.dtype(named).itemsize:
                raise DataError(f"{self.path}: the file's size is not that of the {count:,} tokens in its header.")
        elif dtype is not None:
            if np.dtype(dtype) not in (np.uint16, np.uint32):
                raise ValueError(f'dtype must be "uint16" or "uint32", not {dtype!r}.')
            types = [np.dtype(dtype).str]
        elif vocabulary is None:
            raise DataError(f"{self.path}: a flat file does not say how wide its ids are. Give dtype or a tokenizer.")
        else:
            # Two 16-bit ids read as one are far too large. The other way round, nothing would look wrong.
            types = ["<u4", "<u2"] if narrowest_type(vocabulary) == "<u2" else ["<u4"]
        for kind in types:
            if len(body) % np.dtype(kind).itemsize == 0:
                tokens: Ids = np.frombuffer(body, kind)
                if len(sample := _sample(tokens)) > 1 and sample.any() and not sample[1::2].any():
                    raise DataError(f"{self.path}: every second id is 0, so the ids are wider than {tokens.dtype}.")
                if vocabulary is None or sample.max(initial=0) < vocabulary.size:
                    return tokens
        names = " or ".join(np.dtype(kind).name for kind in types)
        below = f" below the tokenizer's {vocabulary.size:,}" if vocabulary else ""
        raise DataError(f"{self.path}: the file is not {names} ids{below}. Check the tokenizer and dtype.")


def _sample(tokens: Ids) -> Ids:
    step = max(len(tokens) // _SPOTS // 2 * 2, _SPOT_SIZE)
    return np.concatenate([tokens[start : start + _SPOT_SIZE] for start in range(0, len(tokens) + 1, step)])


def _reopen(expected: str, *arguments: Any) -> TokenFile:
    if (file := TokenFile(*arguments)).digest != expected:
        raise DataError(f"{file.path}: the file changed after the dataset was opened. Open it again.")
    return file
