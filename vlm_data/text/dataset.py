"""The map-style dataset of sliding windows."""

import copy
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.utils.data import Dataset

from vlm_data.errors import DataError, Origin, require_positive, require_unicode
from vlm_data.families.base import Family
from vlm_data.files import PathLike
from vlm_data.text.encoding import Encoder
from vlm_data.text.model import TextModel
from vlm_data.text.stacked import Pair, Stacked
from vlm_data.text.token_file import Ids, TokenFile, narrowest_type
from vlm_data.text.windows import Windows
from vlm_data.view import Viewer


class TokenDataset(Dataset[Pair]):
    """An item is `(inputs, targets)`: `max_length` tokens, and the same one token on.

    Args:
        text: one document, or a list of them.
        tokenizer: a hub id, a folder, a tokenizer.json, a Hugging Face tokenizer or a `Processor`.
        stride: the tokens from one window's start to the next one's.
        eos_token: what goes between documents, as text or an id. Default: the one that the tokenizer names.
        score_once: where windows overlap, only the first has a token as a target. The others have `IGNORE_INDEX`.
        isolate_documents: in a `Loader`'s batches, no token attends to anything in an earlier document.
    """

    def __init__(
        self,
        text: str | Sequence[str],
        tokenizer: Any,
        max_length: int,
        stride: int,
        *,
        eos_token: str | int | None = None,
        score_once: bool = False,
        isolate_documents: bool = False,
    ) -> None:
        require_positive(max_length=max_length, stride=stride)
        model = TextModel.of(tokenizer, eos_token)
        if model.tokenizer is None:
            raise TypeError("Text needs a tokenizer.")
        dtype = narrowest_type(model.tokenizer.vocabulary)
        runs = Encoder(model.tokenizer, model.eos_id).encode(_documents(text))
        tokens = np.concatenate([ids.astype(dtype, copy=False) for ids in runs])
        tokens.flags.writeable = False
        self._open(tokens, model, max_length, stride, score_once, isolate_documents)

    @classmethod
    def from_files(
        cls,
        paths: PathLike | Sequence[PathLike],
        tokenizer: Any,
        max_length: int,
        stride: int,
        *,
        text_field: str = "text",
        dtype: DTypeLike | None = None,
        output: PathLike | None = None,
        cache_dir: PathLike | None = None,
        eos_token: str | int | None = None,
        score_once: bool = False,
        isolate_documents: bool = False,
    ) -> TokenDataset:
        """Tokenise text, JSON, CSV, Parquet or Arrow files into a mapped token file, or open a token or `.bin` file.

        Args:
            paths: a file, glob or folder, or a list of those. Files may be packed with gzip or zstd.
            tokenizer: may be None for files that already hold tokens.
            text_field: the field of a record that holds its text.
            dtype: "uint16" or "uint32", for a flat file. Default: found with the tokenizer's help.
            output: where the token file is kept. Default: in `cache_dir`, or the user's cache folder.
        """
        from vlm_data.text.build import token_file_of  # runs without text files are spared pyarrow

        require_positive(max_length=max_length, stride=stride)
        model = TextModel.of(tokenizer, eos_token)
        options: dict[str, Any] = {"text_field": text_field, "dtype": dtype, "output": output, "cache_dir": cache_dir}
        file = token_file_of(paths, model.tokenizer, model.eos_id, **options)
        if eos_token is None and file.footer and file.footer.eos_id is not None:
            model = model._replace(eos_id=file.footer.eos_id)
        self = cls.__new__(cls)
        self._open(file, model, max_length, stride, score_once, isolate_documents)
        return self

    @property
    def tokens(self) -> Ids:
        """All of them, read-only."""
        return self.windows.tokens

    def __len__(self) -> int:
        return len(self.windows.view)

    def __getitem__(self, index: int) -> Pair:
        return self._take(operator.index(index))

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Pair]:
        """A DataLoader calls this, and gets the windows in one piece."""
        if type(self).__getitem__ is not TokenDataset.__getitem__:
            return [self[index] for index in indices]
        return Stacked(arrays=self.windows.take(np.asarray(indices, np.int64)))

    def get_batch(self, start: int, end: int) -> Pair:
        """The windows that `[start:end]` picks, stacked."""
        return self._take(np.arange(*slice(start, end).indices(len(self))))

    def _take(self, numbers: Any) -> Pair:
        inputs, targets = self.windows.take(numbers)
        return torch.from_numpy(inputs), torch.from_numpy(targets)

    def _open(
        self, store: TokenFile | Ids, model: TextModel, max_length: int, stride: int, score_once: bool, isolate: bool
    ) -> None:
        self.max_length, self.stride = int(max_length), int(stride)
        self.windows = Windows(store, self.max_length, self.stride, max(self.max_length - self.stride, 0) * score_once)
        if len(self.tokens) <= max_length:
            raise DataError(
                f"the text has {len(self.tokens)} tokens, and a window needs more than max_length, {max_length}."
            )
        self.processor, self.pad_id = model.processor, model.tokenizer.pad_id if model.tokenizer else 0
        # A tokenizer's copy has no engine, which is most of its memory.
        self.viewer = Viewer(copy.copy(model.tokenizer), Family(None)) if model.tokenizer else None
        stored = store.footer.vocabulary if isinstance(store, TokenFile) and store.footer else None
        self.vocabulary = model.tokenizer.vocabulary if model.tokenizer else stored
        self.document_ends = self._document_ends(model.eos_id) if isolate else ()

    def _document_ends(self, eos_id: int | None) -> tuple[int, ...]:
        """Qwen's chat tokenizers name <|im_end|>, while corpora are joined with <|endoftext|>."""
        if eos_id is None:
            raise ValueError("isolate_documents needs to know where documents end. Give eos_token.")
        added = self.vocabulary.added if self.vocabulary else {}
        ends = tuple({eos_id: None} | {id_: None for id_, token in added.items() if token == "<|endoftext|>"})
        store = self.windows.store
        if isinstance(store, TokenFile) and not store.footer and not any(np.isin(r, ends).any() for r in store.runs()):
            raise DataError(f"{store.path}: id {eos_id} never comes, so no document ends. Give eos_token.")
        return ends


def _documents(text: str | Sequence[str]) -> Iterator[str]:
    if not isinstance(text, str | Sequence) or isinstance(text, bytes):
        raise TypeError(
            f"text must be a string or a list of them, not {type(text).__name__}. For files, use from_files."
        )
    for number, document in enumerate([text] if isinstance(text, str) else text):
        try:
            if not isinstance(document, str):
                raise DataError(f"it is {type(document).__name__}, not text.")
            require_unicode(document)
        except DataError as error:
            raise error.at(None if document is text else Origin(None, number)) from None
        yield document
