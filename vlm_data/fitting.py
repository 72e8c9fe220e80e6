"""Fitting a sample to a length: images shrink, then trailing turns go, and only on request is an answer cut."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, TypeAlias, get_args

from vlm_data.chat import EncodedChat
from vlm_data.errors import DataError, require_positive
from vlm_data.transforms import ImagePlan

Overflow: TypeAlias = Literal["fit", "truncate", "error"]


@dataclass(frozen=True)
class LengthLimit:
    max_length: int
    overflow: Overflow
    min_media_fraction: float

    def __post_init__(self) -> None:
        require_positive(max_length=self.max_length)
        if self.overflow not in get_args(Overflow):
            raise ValueError(f"overflow must be one of {get_args(Overflow)}, not {self.overflow!r}.")
        if not 0 < self.min_media_fraction <= 1:
            raise ValueError(f"min_media_fraction must be above 0 and at most 1, not {self.min_media_fraction!r}.")

    def fit(
        self, chat: EncodedChat, choices: Sequence[Sequence[ImagePlan]], closing_ids: list[int]
    ) -> tuple[EncodedChat, list[ImagePlan], tuple[str, ...]]:
        """Fit a chat that is too long. `choices` holds each image's plans, its full one first.

        Returns the chat, a plan for each image that is left, and what was done.
        """
        ladders = [self._ladder(plans) for plans in choices]
        if self.overflow == "error":
            length = len(chat.ids) + sum(ladder[0].tokens - 1 for ladder in ladders)
            raise DataError(f'it has {length:,} tokens and max_length is {self.max_length:,} (overflow="error").')
        least_growth = [0, *accumulate(ladder[-1].tokens - 1 for ladder in ladders)]

        # Where the chat may end: as it is, or after any answer that has later turns.
        endings: list[tuple[int, list[int]]] = [(len(chat.ids), [])]
        endings += [(end, closing_ids) for _, end in chat.answers[::-1] if end + len(closing_ids) < len(chat.ids)]
        for end, closing in endings:
            images = bisect_left(chat.image_slots, end)
            shortest = end + len(closing) + least_growth[images]
            if shortest <= self.max_length:
                break
        shortened, truncated = end < len(chat.ids), shortest > self.max_length
        if truncated:  # only the first answer is left, and every image lies before it
            end, closing = self.max_length - least_growth[images], []
            can_truncate = end > chat.answers[0][0]
            if self.overflow != "truncate" or not can_truncate:
                raise DataError(self._explain(shortest, images > 0, can_truncate))

        kept = EncodedChat(
            chat.ids[:end] + closing,
            [(start, min(stop, end)) for start, stop in chat.answers if start < end],
            chat.image_slots[:images],
        )
        plans = _shrink(ladders[:images], self.max_length - len(kept.ids) + images)
        done = {
            "shrunk": any(plan != ladder[0] for plan, ladder in zip(plans, ladders, strict=False)),
            "shortened": shortened,
            "truncated": truncated,
        }
        return kept, plans, tuple(name for name, happened in done.items() if happened)

    def _ladder(self, plans: Sequence[ImagePlan]) -> list[ImagePlan]:
        """The full plan, then ever smaller ones down to the floor."""
        full = plans[0].tokens
        allowed = {plan.tokens: plan for plan in plans[::-1] if full * self.min_media_fraction <= plan.tokens <= full}
        return [allowed[tokens] for tokens in sorted(allowed, reverse=True)]

    def _explain(self, shortest: int, has_images: bool, can_truncate: bool) -> str:
        shrunk = (
            f", with images shrunk as far as min_media_fraction={self.min_media_fraction:g} allows,"
            if has_images
            else ""
        )
        fix = ', or cut the answer with overflow="truncate"' if can_truncate else "; the prompt alone fills it"
        return (
            f"up to its first answer{shrunk} it needs {shortest:,} tokens, and max_length is {self.max_length:,}. "
            f"Raise max_length{fix}."
        )


def _shrink(ladders: Sequence[Sequence[ImagePlan]], budget: int) -> list[ImagePlan]:
    """Take the step that leaves an image the largest share of its tokens, until they fit."""
    steps = [
        [(-plan.tokens / ladder[0].tokens, image, plan) for plan in ladder[1:]] for image, ladder in enumerate(ladders)
    ]
    plans = [ladder[0] for ladder in ladders]
    total = sum(plan.tokens for plan in plans)
    for _, image, smaller in heapq.merge(*steps):
        if total <= budget:
            break
        total -= plans[image].tokens - smaller.tokens
        plans[image] = smaller
    return plans
