"""One conversation as token ids and a size plan per image. No pixel has been decoded yet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_data.batch import IGNORE_INDEX
from vlm_data.chat import EncodedChat
from vlm_data.errors import DataError, Origin
from vlm_data.media.image import ProbedImage
from vlm_data.transforms import ImagePlan


class Tokens(NamedTuple):
    """The part of a sample that a batch is laid out from."""

    ids: NDArray[np.int32]
    answers: list[tuple[int, int]]  # start and end of each supervised span
    images: list[tuple[int, ImagePlan]]  # with the first token of each

    @property
    def supervised(self) -> int:
        return sum([end - start for start, end in self.answers])

    @property
    def patches(self) -> int:
        return sum([plan.cells for _, plan in self.images])

    @classmethod
    def blank(cls, length: int, pad_id: int) -> "Tokens":
        return cls(np.full(length, pad_id, np.int32), [], [])

    @classmethod
    def expand(cls, chat: EncodedChat, plans: list[ImagePlan]) -> "Tokens":
        """Repeat each image's placeholder as often as its plan says."""
        ids = np.array(chat.ids, np.int32)
        if not plans:
            return cls(ids, chat.answers, [])
        repeats = np.ones(len(ids), np.intp)
        repeats[chat.image_slots] = [plan.tokens for plan in plans]
        moved = np.concatenate([[0], repeats.cumsum()])
        return cls(
            ids.repeat(repeats),
            [(int(moved[start]), int(moved[end])) for start, end in chat.answers],
            list(zip(moved[chat.image_slots].tolist(), plans, strict=True)),
        )


@dataclass(slots=True, eq=False)
class Sample:
    """An item of a `ConversationDataset`. A `Collator` turns samples into a batch."""

    tokens: Tokens
    images: list[ProbedImage]
    origin: Origin | None = None
    fitted: tuple[str, ...] = ()  # any of "shrunk", "shortened" and "truncated"
    augment: Callable[[ProbedImage, int], ProbedImage] | None = None  # given each image and its number
    error_budget: float | None = None  # set if the sample is to be skipped when it is bad
    error: DataError | None = None  # set if it is known to be bad, and then it has no tokens

    def __len__(self) -> int:
        return len(self.tokens.ids)

    @property
    def input_ids(self) -> NDArray[np.int32]:
        return self.tokens.ids

    @property
    def labels(self) -> NDArray[np.int32]:
        labels = np.full_like(self.tokens.ids, IGNORE_INDEX)
        for start, end in self.tokens.answers:
            labels[start:end] = self.tokens.ids[start:end]
        return labels
