"""Map-style datasets."""

import copy
import logging
import operator
import os
import sys
from collections import Counter
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from torch.utils.data import Dataset

from vlm_data.augment import Augment, augmented
from vlm_data.errors import DataError, Origin
from vlm_data.files import cache_folder
from vlm_data.fitting import LengthLimit, Overflow
from vlm_data.formats import read_conversation
from vlm_data.processor import Processor
from vlm_data.sample import Sample, Tokens
from vlm_data.schedule.arrays import Integers
from vlm_data.sources import SelectedRecords, open_records

logger = logging.getLogger("vlm_data")

_FITTING_WORDS = {
    "shrunk": "its media were shrunk",
    "shortened": "its last turns were dropped",
    "truncated": "its text was cut",
}


class ConversationDataset(Dataset[Sample]):
    """One record is one `Sample`. Pixels are decoded later, when a `Collator` or `Loader` makes the batch.

    Args:
        data: a JSON or JSONL file, a glob or folder of them, a list of those, or a list of dicts.
        media_root: where relative media paths start. Default: the data file's folder.
        max_length: the most tokens in a sample. Default: the model's context length.
        overflow: for a longer sample, "fit" shrinks media and then drops trailing turns; "truncate" may also
            cut the first answer; "error" does neither. What still does not fit is a `DataError`.
        min_media_fraction: the least share of its tokens that an image or a video's frame is shrunk to.
        on_error: "raise" a `DataError` for a bad sample, or "skip" and log it.
        error_budget: the share of samples that may be skipped before the run stops. Ten more always may.
        augment: from an upright RGB PIL image or frame to another, which is resized to the original's planned size.
        cache_dir: where cost tables are kept. Default: `vlm_data` in the user's cache folder.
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
        on_error: Literal["raise", "skip"] = "raise",
        error_budget: float = 0.01,
        augment: Augment | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(processor, Processor):
            raise TypeError("processor must be a vlm_data.Processor. Wrap a Hugging Face one with Processor.from_hf.")
        if on_error not in ("raise", "skip"):
            raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}.')
        if not 0 <= error_budget <= 1:
            raise ValueError(f"error_budget is a share of the samples, from 0 to 1, not {error_budget!r}.")
        self.processor = processor
        self.error_budget = error_budget if on_error == "skip" else None
        self.cache_dir = cache_folder(cache_dir)
        self._augment = augment
        self._source: int | str = 0
        if max_length is None:
            max_length = processor.context_length or sys.maxsize
        self.limit = LengthLimit(max_length, overflow, min_media_fraction)
        self._media_root = None if media_root is None else Path(media_root).expanduser().absolute()
        if self._media_root is not None and not self._media_root.is_dir():
            raise DataError(f"media_root {media_root} is not a folder.")
        self._records = open_records(data)
        self._fitted: Counter[str] = Counter()

    @property
    def max_length(self) -> int:
        return self.limit.max_length

    @property
    def media_folders(self) -> list[Path]:
        return self._records.folders if self._media_root is None else [self._media_root]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides the samples before they are fitted, apart from the media files. It holds no path."""
        return {"records": len(self), "data": self._records.digest(), **self.processor.identity()}

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Sample:
        return self.sample(range(len(self))[operator.index(index)], self.limit)

    def sample(self, index: int, limit: LengthLimit, seed: tuple[int, ...] | None = None) -> Sample:
        """An item for training. `seed` makes its augmentation repeatable."""
        try:
            sample = self.read(index, limit)
        except DataError as error:
            return self.skip(error)
        for action in sample.fitted:
            self._report(action, sample, limit)
        sample.error_budget = self.error_budget
        if self._augment is not None:
            sample.augment = partial(augmented, self._augment, seed)
        return sample

    def read(self, index: int, limit: LengthLimit | None) -> Sample:
        """Plan a record from its text and its media's metadata. A bad one raises, whatever `on_error` says."""
        origin = None
        try:
            fields, origin, folder = self._records[index]
            origin = self._in_source(origin)
            conversation = read_conversation(fields)
            roles = [turn.role for turn in conversation.turns]
            if "assistant" not in roles and not self.processor.chatml:
                raise DataError("it has no assistant turn, so there is nothing to train on.")
            return self.processor.sample(conversation, self._media_root or folder, limit, origin)
        except DataError as error:
            error.origin = error.origin and self._in_source(error.origin)
            raise error.at(origin) from error.__cause__

    def skip(self, error: DataError) -> Sample:
        """Raise `error`, or with `on_error="skip"` give an item that its batch leaves out."""
        if self.error_budget is None:
            raise error
        error = DataError(error.cause, error.origin)  # without the traceback and all that it holds
        return Sample(Tokens.blank(0, 0), [], error.origin, error_budget=self.error_budget, error=error)

    def as_source(self, name: int | str, chosen: Integers | None) -> ConversationDataset:
        """A copy with just the `chosen` records, which carry `name` in their origins."""
        source = copy.copy(self)
        source._source = name
        source._records = self._records if chosen is None else SelectedRecords(self._records, chosen)
        vars(source).pop("identity", None)  # records in memory may have changed, and a Subset has others
        return source

    def _in_source(self, origin: Origin) -> Origin:
        return origin._replace(source=self._source) if self._source != 0 else origin

    def _report(self, action: str, sample: Sample, limit: LengthLimit) -> None:
        """Log the 1st, 10th, 100th... in each process, so that it is neither silent nor a flood."""
        self._fitted[action] += 1
        if str(count := self._fitted[action]).rstrip("0") == "1":
            logger.warning(
                "%s: %s to fit %s (%d so far in this process).", sample.origin, _FITTING_WORDS[action], limit, count
            )
