"""Map-style datasets."""

import copy
import logging
import operator
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any, Literal, get_args

from torch.utils.data import Dataset

from vlm_data.augment import Augment, augmented
from vlm_data.conversation import Conversation, MediaPart
from vlm_data.errors import DataError, Origin, StorageError
from vlm_data.faults import share_to_skip
from vlm_data.files import Storage, cache_folder
from vlm_data.fitting import LengthLimit, Overflow
from vlm_data.formats import Example
from vlm_data.formats.members import read_record
from vlm_data.media.locate import MediaRoot
from vlm_data.objective import Objective, Weighting
from vlm_data.opening import open_media_root, open_records
from vlm_data.processor import Processor
from vlm_data.record_views import Convert, ConvertedRecords, SplitRecords, version_of
from vlm_data.remote.cache import DEFAULT_SIZE
from vlm_data.remote.file import Place
from vlm_data.sample import Sample, Tokens
from vlm_data.schedule.arrays import Integers
from vlm_data.sources import Record, SelectedRecords

logger = logging.getLogger("vlm_data")

_FITTING_WORDS = {
    "shrunk": "its media were shrunk",
    "shortened": "its last turns or passages were dropped",
    "truncated": "its text was cut",
}


class ConversationDataset(Dataset[Sample]):
    """One record is one `Sample`. Pixels are decoded later, when a `Collator` or `Loader` makes the batch.

    Args:
        data: a JSON, JSONL, CSV, Parquet, Arrow or WebDataset tar file, or a glob, brace pattern or folder of them, as
            a path or URL; a list of those; a list of dicts; or a Hugging Face `Dataset`.
        convert: from a record in no known format to a list of messages, or to a record in a known one.
        train_on: the "answers", only the "last" of them, or "all" the text, questions too.
        split_turns: make one sample of each answer, with the turns before it as they are at inference.
        loss_weighting: let turns have weights, and count each "token" alike, each "sample" alike, or a sample as
            the "sqrt" of its tokens. Batches then have no `labels` key, and their loss is `batch_loss`.
        media_root: where relative media paths start. Default: the data file's folder.
        max_length: the most tokens in a sample. Default: the model's context length.
        overflow: for a longer sample, "fit" shrinks media and then drops trailing turns; "truncate" may also
            cut the first answer; "error" does neither. What still does not fit is a `DataError`.
        min_media_fraction: the least share of its tokens that an image or a video's frame is shrunk to.
        on_error: "raise" a `DataError` for a bad sample, or "skip" and log it.
        error_budget: the share of samples that may be skipped before the run stops. Ten more always may.
        augment: from an upright RGB PIL image or frame to another, which is resized to the original's planned size.
        cache_dir: where cost tables and unpacked files are kept. Default: `vlm_data` in the user's cache folder.
        cache_size: the most bytes of remote shards that are kept there.
        storage_options: for fsspec, such as an endpoint, keys or headers.
    """

    def __init__(
        self,
        data: Any,
        processor: Processor,
        *,
        convert: Convert | None = None,
        train_on: Literal["answers", "last", "all"] = "answers",
        split_turns: bool = False,
        loss_weighting: Weighting | None = None,
        media_root: str | os.PathLike[str] | None = None,
        max_length: int | None = None,
        overflow: Overflow = "fit",
        min_media_fraction: float = 0.25,
        on_error: Literal["raise", "skip"] = "raise",
        error_budget: float = 0.01,
        augment: Augment | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_size: int = DEFAULT_SIZE,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(processor, Processor):
            raise TypeError("processor must be a vlm_data.Processor. Wrap a Hugging Face one with Processor.from_hf.")
        if train_on not in ("answers", "last", "all"):
            raise ValueError(f'train_on must be "answers", "last" or "all", not {train_on!r}.')
        if split_turns and train_on != "answers":
            raise ValueError("split_turns trains one answer a sample, so train_on cannot apply.")
        if loss_weighting not in (None, *get_args(Weighting.__value__)):
            raise ValueError(f'loss_weighting must be "token", "sample", "sqrt" or None, not {loss_weighting!r}.')
        self.processor = processor
        self.objective: Objective = loss_weighting
        self._train_on = train_on
        self.error_budget = share_to_skip(on_error, error_budget)
        self.cache_dir = cache_folder(cache_dir)
        self._augment = augment
        self._source: int | str = 0
        if max_length is None:
            max_length = processor.context_length or sys.maxsize
        self.limit = LengthLimit(max_length, overflow, min_media_fraction)
        self.storage = storage = Storage(self.cache_dir, cache_size, storage_options or {})
        self.media_root = open_media_root(media_root, storage)
        self.records = open_records(data, storage)
        self.code_version = version("vlm-data"), version_of(convert)  # part of the key of what is cached
        if convert is not None:
            self.records = ConvertedRecords(self.records, convert)
        if split_turns:
            self.records = SplitRecords(self.records, self.cache_dir, self.code_version)
        self._fitted: Counter[str] = Counter()

    @property
    def max_length(self) -> int:
        return self.limit.max_length

    @property
    def media_folders(self) -> Sequence[Place]:
        return self.records.folders if self.media_root is None else [self.media_root]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that decides the samples before they are fitted, apart from the media files. It holds no path."""
        trained = {"train_on": None if self._train_on == "answers" else self._train_on, "objective": self.objective}
        return {"records": len(self), "data": self.records.digest(), **trained, **self.processor.identity()}

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Sample:
        return self.sample(range(len(self))[operator.index(index)], self.limit)

    def sample(self, index: int, limit: LengthLimit, seed: tuple[int, ...] | None = None) -> Sample:
        """An item for training. `seed` makes its augmentation repeatable."""
        try:
            sample = self.read(index, limit, verify=True)
        except DataError as error:
            return self.skip(error)
        for action in sample.fitted:
            self._report(action, sample, limit)
        sample.error_budget, sample.viewer = self.error_budget, self.processor.viewer
        if self._augment is not None:
            sample.augment = partial(augmented, self._augment, seed)
        return sample

    def read(self, index: int, limit: LengthLimit | None, *, verify: bool = False) -> Sample:
        """Plan a record from its text and its media's metadata. A bad one raises, whatever `on_error` says."""
        origin = None
        try:
            record = self.records[index]
            origin = self._in_source(record.origin)
            if verify and record.verify is not None:
                record.verify()
            sides = self._sides_of(record)
            root = MediaRoot(self.media_root or record.folder, self.storage.options)
            sample = self.processor.maker.sample(list(sides.values()), root, limit, self._train_on == "all")
            for side, is_chosen in zip(sample.sides, sides, strict=True):
                side.origin, side.objective, side.is_chosen = origin, self.objective, is_chosen
                if side.tokens.weights and self.objective in (None, "preference"):
                    fix = "Pairs have none" if self.objective else 'Pass loss_weighting="token", and use batch_loss'
                    raise DataError(f"it has the weight {side.tokens.weights[0][2]:g}, which would be ignored. {fix}.")
            return sample
        except DataError as error:
            error.origin = error.origin and self._in_source(error.origin)
            raise error.at(origin) from error.__cause__

    def origin(self, index: int) -> Origin:
        try:
            return self._in_source(self.records[index].origin)
        except DataError as error:
            return self._in_source(error.origin or Origin(None, index))

    def conversations(self, index: int) -> list[Conversation]:
        """What a good record's sample is made from: one, or a pair's two."""
        return list(self._sides_of(self.records[index]).values())

    def may_skip(self, error: DataError) -> bool:
        return self.error_budget is not None and not isinstance(error, StorageError)

    def skip(self, error: DataError) -> Sample:
        """Raise `error`, or with `on_error="skip"` give an item that its batch leaves out."""
        if not self.may_skip(error):
            raise error
        error, blank = error.bare(), Tokens.blank(0, 0)
        return Sample(blank, [], error.origin, error_budget=self.error_budget, error=error, objective=self.objective)

    def as_source(self, name: int | str, chosen: Integers | None) -> ConversationDataset:
        """A copy with just the `chosen` records, which carry `name` in their origins."""
        source = copy.copy(self)
        source._source = name
        source.records = self.records if chosen is None else SelectedRecords(self.records, chosen)
        vars(source).pop("identity", None)  # records in memory may have changed, and a Subset has others
        return source

    def _sides_of(self, record: Record) -> dict[bool, Conversation]:
        return self._sides(read_record(record, chats_only=self.processor.chatml is not None), record.answer)

    def _sides(self, example: Example, answer: tuple[int, int] | None) -> dict[bool, Conversation]:
        """What a record's sample is made of, by whether it is a wanted answer."""
        conversation = example.conversation
        if example.rejected is not None:
            raise DataError("it is a preference pair. Open the data with vlm_data.PreferenceDataset.")
        if self.processor.chatml is None:
            require_answer(conversation, example.label)
        if example.label is False:
            raise DataError(
                'a "label" of false or 0 marks an unwanted answer. Use vlm_data.PreferenceDataset(unpaired=True), or '
                "if it is a class, leave it out with convert=."
            )
        if self._train_on == "all" and any(
            turn.weights != (1,) for turn in conversation.turns if turn.role != "document"
        ):
            raise DataError('it has a prompt or weights that say what is trained, which train_on="all" would ignore.')
        if (answer is not None or self._train_on == "last") and (trained := conversation.trained):
            number, count = answer or (-1, len(trained))
            if count != len(trained):
                folder = self.cache_dir / "answers"
                raise DataError(
                    f"it has {len(trained)} answers, but had {count} when they were counted. Delete {folder}."
                )
            conversation = conversation.only(trained[number])
        return {True: conversation}

    def _in_source(self, origin: Origin) -> Origin:
        return origin._replace(source=self._source) if self._source != 0 else origin

    def _report(self, action: str, sample: Sample, limit: LengthLimit) -> None:
        """Log the 1st, 10th, 100th... in each process, so that it is neither silent nor a flood."""
        self._fitted[action] += 1
        if str(count := self._fitted[action]).rstrip("0") == "1":
            logger.warning(
                "%s: %s to fit %s (%d so far in this process).", sample.origin, _FITTING_WORDS[action], limit, count
            )


def require_answer(conversation: Conversation, label: object) -> None:
    first = conversation.turns[0]
    if first.role == "document" and all(isinstance(part, MediaPart) or not str(part).strip() for part in first.parts):
        cause = "it has no text"
    elif conversation.turns[-1].is_trained or conversation.trained:
        return
    elif any(turn.role in ("assistant", "document") for turn in conversation.turns):
        cause = "the loss of every answer is switched off"
    else:
        cause = "it has no assistant turn" if label is None else 'it has a class "label" and no assistant turn'
    raise DataError(f"{cause}, so there is nothing to train on.")
