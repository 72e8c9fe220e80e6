"""Documents to one run of ids, in bounded memory, with the very ids that each document gives when tokenised whole.

A long document is cut into pieces at the ends of words, and only where the tokenizer is seen to end a token too. A
piece is tokenised with a little of the text before it, whose ids are then dropped, so that nothing takes the piece
for the start of a text.
"""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vlm_data.errors import DataError
from vlm_data.pool import one_ahead
from vlm_data.tokenizer import Tokenizer

type Document = str | Iterator[str]  # whole, or block by block

MAX_UNCUT = 1 << 24  # characters

_PIECE = 1 << 17
_BATCH = 1 << 21
_MOST_TEXTS = 1 << 14  # in a batch
_CONTEXT = 64
# No split pattern joins a letter or digit to these, or anything to a space after it.
_WORD_END = re.compile(r'(?<=[^\W_])[\s,.;:!?"()/<=\[{，。、]|(?<=\S) ')
_RETRY_AFTER = 256  # characters, where a word's end was no token's end


@dataclass
class _Batch:
    texts: list[str] = field(default_factory=list)
    context_ids: dict[int, int] = field(default_factory=dict)  # how many lead each text that goes on from another
    is_first: bool = False
    is_last: bool = False


class Encoder:
    """`eos_id` goes between documents. Empty ones are left out."""

    def __init__(self, tokenizer: Tokenizer, eos_id: int | None) -> None:
        self._tokenizer, self._eos_id = tokenizer, eos_id
        self._context = _CONTEXT + max(map(len, tokenizer.added_ids), default=0)

    def encode(self, documents: Iterable[Document]) -> Iterator[NDArray[np.uint32]]:
        """The engine works on one batch while the next is read."""
        yield np.array(self._tokenizer.prefix, np.uint32)
        with ThreadPoolExecutor(1) as thread:
            started = (thread.submit(self._encode_batch, batch) for batch in self._batches(documents))
            for future in one_ahead(started):
                yield future.result()
        yield np.array(self._tokenizer.suffix, np.uint32)

    def _batches(self, documents: Iterable[Document]) -> Iterator[_Batch]:
        batch, size, has_document = _Batch(is_first=True), 0, False
        for document in documents:
            for text, context_ids in self._pieces(document):
                if not text:
                    continue
                if context_ids is not None:
                    batch.context_ids[len(batch.texts)] = context_ids
                elif has_document and self._eos_id is None:
                    raise ValueError(
                        "The tokenizer names no end-of-text token to put between documents. Give eos_token."
                    )
                has_document = True
                batch.texts.append(text)
                if (size := size + len(text)) >= _BATCH or len(batch.texts) >= _MOST_TEXTS:
                    yield batch
                    batch, size = _Batch(), 0
        if batch.texts:
            batch.is_last = True
            yield batch

    def _pieces(self, document: Document) -> Iterable[tuple[str, int | None]]:
        """Each with the number of ids that its context gives. The first has none."""
        if not isinstance(document, str):
            return self._cut(document)
        if len(document) <= _PIECE:
            return [(document, None)]
        return self._cut(document[start : start + _PIECE] for start in range(0, len(document), _PIECE))

    def _cut(self, blocks: Iterable[str]) -> Iterator[tuple[str, int | None]]:
        text, context_ids, searched, around = "", None, _PIECE + self._context, self._context
        for block in blocks:
            text += block
            while end := _WORD_END.search(text, searched, max(len(text) - around, 0)):
                cut = end.start()
                before = self._tokenizer.encode(text[cut - around : cut])
                if before and self._tokenizer.encode(text[cut - around : cut + around])[: len(before)] == before:
                    yield text[:cut], context_ids
                    text, context_ids, searched = text[cut - around :], len(before), _PIECE + around
                else:
                    searched = cut + _RETRY_AFTER
            searched = max(searched, len(text) - around)
            if len(text) > MAX_UNCUT:
                raise DataError(
                    f"no word ends within {MAX_UNCUT:,} characters of {text[-20:]!r}, so the text cannot be tokenised "
                    "in pieces. Break it up with spaces."
                )
        yield text, context_ids

    def _encode_batch(self, batch: _Batch) -> NDArray[np.uint32]:
        ids, bounds = self._tokenizer.encode_many(batch.texts, is_all=batch.is_first and batch.is_last)
        starts, opens = bounds[:-1], np.ones(len(batch.texts), bool)
        opens[0] = not batch.is_first
        if batch.context_ids:
            going_on, dropped = list(batch.context_ids), np.zeros_like(starts)
            opens[going_on], dropped[going_on] = False, list(batch.context_ids.values())
            ids = np.concatenate(
                [part[count:] for part, count in zip(np.split(ids, bounds[1:-1]), dropped, strict=True)]
            )
            starts = starts - dropped.cumsum()
        if not opens.any():
            return ids
        joint = np.array([*self._tokenizer.suffix, self._eos_id, *self._tokenizer.prefix], np.uint32)
        return np.insert(ids, starts[opens].repeat(len(joint)), np.tile(joint, opens.sum()))
