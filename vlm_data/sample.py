"""One conversation as token ids and a plan per image or video. No pixel has been decoded yet."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_data.batch import IGNORE_INDEX, Displays
from vlm_data.chat import EncodedChat, Weighted
from vlm_data.errors import DataError, Origin
from vlm_data.grounding import Placed
from vlm_data.media.image import ProbedImage
from vlm_data.media.video import ProbedVideo
from vlm_data.objective import Objective
from vlm_data.transforms.plans import MediaPlan, VideoPlan

type Medium = ProbedImage | ProbedVideo

KIND_CODES = {"image": 1, "video": 2}  # as in Qwen's mm_token_type_ids
BOTH_KINDS = 3


def frames_of(medium: Medium, plan: MediaPlan) -> Iterable[ProbedImage]:
    if isinstance(medium, ProbedImage):
        return [medium]
    assert isinstance(plan, VideoPlan)
    return medium.frames(plan.picks)


class Tokens(NamedTuple):
    """The part of a sample that a batch is laid out from."""

    ids: NDArray[np.int32]
    answers: list[tuple[int, int]]  # start and end of each supervised span
    media: list[tuple[int, MediaPlan]]  # with the first token of each
    next_id: int | None = None  # a window's last target, which is not among its ids
    documents: tuple[int, ...] = ()  # the starts of those after the first, where they must not see each other
    weights: Sequence[Weighted] = ()  # the stretches of `answers` whose weight is not 1
    boxes: Sequence[Placed] = ()  # for display, where there are several images that each could be for

    @property
    def supervised(self) -> int:
        """Nothing predicts the first token, so it never counts."""
        return sum([end - (start or 1) for start, end in self.answers]) + (self.next_id is not None)

    @property
    def patches(self) -> int:
        return sum([plan.cells for _, plan in self.media])

    @property
    def kinds(self) -> int:
        """The sum of the `KIND_CODES` of the kinds of media that it has."""
        return sum({KIND_CODES[plan.kind] for _, plan in self.media})

    @classmethod
    def blank(cls, length: int, pad_id: int) -> Tokens:
        return cls(np.full(length, pad_id, np.int32), [], [])

    @classmethod
    def expand(cls, chat: EncodedChat, plans: list[MediaPlan]) -> Tokens:
        """Put what each plan says in the place of its one placeholder."""
        ids = np.fromiter(chat.ids, np.int32, len(chat.ids))
        if not plans:
            return cls(ids, chat.answers, [], weights=chat.weights)
        repeats = np.ones(len(ids), np.intp)
        repeats[chat.media_slots] = [plan.tokens for plan in plans]
        moved = np.concatenate([[0], repeats.cumsum()])
        ids, media = ids.repeat(repeats), list(zip(moved[chat.media_slots].tolist(), plans, strict=True))
        for start, plan in media:
            if isinstance(plan, VideoPlan):
                ids[start : start + plan.tokens] = plan.ids()
        weights = [(int(moved[start]), int(moved[end]), weight) for start, end, weight in chat.weights]
        return cls(ids, [(int(moved[start]), int(moved[end])) for start, end in chat.answers], media, weights=weights)


@dataclass(slots=True, eq=False)
class Sample:
    """An item of a `ConversationDataset`. A `Collator` turns samples into a batch."""

    tokens: Tokens
    media: list[Medium]
    origin: Origin | None = None
    fitted: tuple[str, ...] = ()  # any of "shrunk", "shortened" and "truncated"
    augment: Callable[[Iterable[ProbedImage], int], Iterable[ProbedImage]] | None = None  # frames, medium's number
    error_budget: float | None = None  # set if the sample is to be skipped when it is bad
    error: DataError | None = None  # set if it is known to be bad, and then it has no tokens
    objective: Objective = None
    rejected: Sample | None = None  # the other side of a preference pair
    is_chosen: bool = True  # false for the rejected side, and for an unwanted answer that has no pair
    viewer: Displays | None = field(default=None, repr=False)

    @property
    def sides(self) -> list[Sample]:
        return [self] if self.rejected is None else [self, self.rejected]

    def __len__(self) -> int:
        return len(self.tokens.ids)

    def _repr_html_(self) -> str | None:
        return None if self.viewer is None else self.viewer.html(self)

    @property
    def input_ids(self) -> NDArray[np.int32]:
        return self.tokens.ids

    @property
    def labels(self) -> NDArray[np.int32]:
        labels = np.full_like(self.tokens.ids, IGNORE_INDEX)
        for start, end in self.tokens.answers:
            labels[start:end] = self.tokens.ids[start:end]
        return labels
