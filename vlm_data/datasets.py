"""Map-style datasets."""

import logging
import operator
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from torch.utils.data import Dataset

from vlm_data.errors import DataError
from vlm_data.fitting import LengthLimit, Overflow
from vlm_data.formats import read_conversation
from vlm_data.processor import Processor
from vlm_data.sample import Sample
from vlm_data.sources import open_records

logger = logging.getLogger("vlm_data")

_FITTING_WORDS = {
    "shrunk": "its images were shrunk",
    "shortened": "its last turns were dropped",
    "truncated": "its answer was cut",
}


class ConversationDataset(Dataset[Sample]):
    """One record is one `Sample`. Pixels are decoded later, when a `Collator` or `Loader` makes the batch.

    Args:
        data: a JSON or JSONL file, a glob or folder of them, a list of those, or a list of dicts.
        media_root: where relative image paths start. Default: the data file's folder.
        max_length: the most tokens in a sample. Default: the model's context length.
        overflow: for a longer sample, "fit" shrinks images and then drops trailing turns; "truncate" may also
            cut the first answer; "error" does neither. What still does not fit is a `DataError`.
        min_media_fraction: the least share of its tokens that an image is shrunk to.
        on_error: bad data raises `DataError`.
    """

    def __init__(
        self,
        data: Any,
        processor: Processor,
        *,
        media_root: str | os.PathLike[str] | None = None,
        max_length: int | None = None,
        overflow: Overflow = "fit",
        min_media_fraction: float = 0.25,
        on_error: Literal["raise"] = "raise",
    ) -> None:
        if not isinstance(processor, Processor):
            raise TypeError("processor must be a vlm_data.Processor. Wrap a Hugging Face one with Processor.from_hf.")
        if on_error != "raise":
            raise ValueError(f'on_error must be "raise", not {on_error!r}.')
        self.processor = processor
        if max_length is None:
            max_length = processor.context_length or sys.maxsize
        self._limit = LengthLimit(max_length, overflow, min_media_fraction)
        self._media_root = None if media_root is None else Path(media_root).expanduser().absolute()
        if self._media_root is not None and not self._media_root.is_dir():
            raise DataError(f"media_root {media_root} is not a folder.")
        self._records = open_records(data)
        self._fitted: Counter[str] = Counter()

    @property
    def max_length(self) -> int:
        return self._limit.max_length

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Sample:
        fields, origin, folder = self._records[range(len(self))[operator.index(index)]]
        try:
            conversation = read_conversation(fields)
            roles = [turn.role for turn in conversation.turns]
            if "assistant" not in roles:
                raise DataError("it has no assistant turn, so there is nothing to train on.")
            sample = self.processor.sample(conversation, self._media_root or folder, self._limit, origin)
        except DataError as error:
            raise error.at(origin) from error.__cause__
        for action in sample.fitted:
            self._report(action, sample)
        return sample

    def _report(self, action: str, sample: Sample) -> None:
        """Log the 1st, 10th, 100th... in each process, so that it is neither silent nor a flood."""
        self._fitted[action] += 1
        if str(count := self._fitted[action]).rstrip("0") == "1":
            logger.warning(
                "%s: %s to fit max_length=%d (%d so far in this process).",
                *(sample.origin, _FITTING_WORDS[action], self.max_length, count),
            )
