"""Fitting a sample to a length: media shrink, then trailing turns go, and only on request is an answer cut."""

import heapq
import sys
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, get_args

from vlm_data.chat import EncodedChat
from vlm_data.errors import DataError, require_positive
from vlm_data.transforms.plans import MediaPlan

type Overflow = Literal["fit", "truncate", "error"]


@dataclass(frozen=True)
class LengthLimit:
    max_length: int
    overflow: Overflow
    min_media_fraction: float
    max_patches: int = sys.maxsize
    name: str = "max_length"  # what set the length, for messages

    def __post_init__(self) -> None:
        require_positive(max_length=self.max_length)
        if self.overflow not in get_args(Overflow.__value__):
            raise ValueError(f"overflow must be one of {get_args(Overflow.__value__)}, not {self.overflow!r}.")
        if not 0 < self.min_media_fraction <= 1:
            raise ValueError(f"min_media_fraction must be above 0 and at most 1, not {self.min_media_fraction!r}.")

    def __str__(self) -> str:
        length = f"max_length={self.max_length}" if self.name == "max_length" else f"{self.name} ({self.max_length})"
        return length + (f" and max_patches={self.max_patches}" if self.max_patches < sys.maxsize else "")

    def is_exceeded(self, chat: EncodedChat, plans: Sequence[MediaPlan]) -> bool:
        tokens, patches = _size(len(chat.ids), plans)
        return tokens > self.max_length or patches > self.max_patches

    def fit(
        self, chat: EncodedChat, choices: Sequence[Sequence[MediaPlan]], closing_ids: list[int]
    ) -> tuple[EncodedChat, list[MediaPlan], tuple[str, ...]]:
        """Fit a chat that is too long. `choices` holds each medium's plans down to its floor, the full one first.

        Returns the chat, a plan for each medium that is left, and what was done.
        """
        ladders = [_ladder(plans) for plans in choices]
        if self.overflow == "error":
            raise DataError(
                f'it has {self._excess(len(chat.ids), [ladder[0] for ladder in ladders])} (overflow="error").'
            )
        least_growth = [0, *accumulate(ladder[-1].tokens - 1 for ladder in ladders)]
        least_patches = [0, *accumulate(ladder[-1].cells for ladder in ladders)]

        # Where the chat may end: as it is, or after any answer that has later turns.
        endings: list[tuple[int, list[int]]] = [(len(chat.ids), [])]
        endings += [(end, closing_ids) for _, end in chat.answers[::-1] if end + len(closing_ids) < len(chat.ids)]
        for end, closing in endings:
            media = bisect_left(chat.media_slots, end)
            shortest = end + len(closing) + least_growth[media]
            if shortest <= self.max_length and least_patches[media] <= self.max_patches:
                break
        shortened, truncated = end < len(chat.ids), shortest > self.max_length
        if truncated or least_patches[media] > self.max_patches:
            # Only the first answer is left, and all media lie before it.
            excess = self._excess(end + len(closing), [ladder[-1] for ladder in ladders[:media]])
            end, closing = self.max_length - least_growth[media], []
            if least_patches[media] > self.max_patches:
                raise self._refusal(excess, media, "Raise max_patches")
            if end <= chat.answers[0][0]:
                raise self._refusal(excess, media, f"Raise {self.name}; the prompt alone fills it")
            if self.overflow != "truncate":
                raise self._refusal(excess, media, f'Raise {self.name}, or cut the answer with overflow="truncate"')

        kept = chat.cut(end)._replace(ids=chat.ids[:end] + closing)
        plans = _shrink(ladders[:media], self.max_length - len(kept.ids) + media, self.max_patches)
        done = {
            "shrunk": any(plan is not ladder[0] for plan, ladder in zip(plans, ladders, strict=False)),
            "shortened": shortened,
            "truncated": truncated,
        }
        return kept, plans, tuple(name for name, happened in done.items() if happened)

    def _excess(self, unexpanded: int, plans: Sequence[MediaPlan]) -> str:
        tokens, patches = _size(unexpanded, plans)
        if patches > self.max_patches:
            return f"{patches:,} patches, and max_patches is {self.max_patches:,}"
        verb = "is" if self.name == "max_length" else "leaves"
        return f"{tokens:,} tokens, and {self.name} {verb} {self.max_length:,}"

    def _refusal(self, excess: str, media: int, fix: str) -> DataError:
        shrunk = f", with media shrunk as far as min_media_fraction={self.min_media_fraction:g} allows,"
        return DataError(f"up to its first answer{shrunk if media else ''} it needs {excess}. {fix}.")


def _ladder(plans: Sequence[MediaPlan]) -> list[MediaPlan]:
    """The full plan, then ever smaller ones."""
    allowed = {plan.tokens: plan for plan in plans[::-1] if plan.tokens <= plans[0].tokens}
    return [allowed[tokens] for tokens in sorted(allowed, reverse=True)]


def _size(unexpanded: int, plans: Sequence[MediaPlan]) -> tuple[int, int]:
    """Tokens and patches, once each medium's one placeholder is expanded."""
    return unexpanded + sum([plan.tokens - 1 for plan in plans]), sum([plan.cells for plan in plans])


def _shrink(ladders: Sequence[Sequence[MediaPlan]], tokens: int, patches: int) -> list[MediaPlan]:
    """Take the step that leaves a medium the largest share of its tokens, until they fit."""
    steps = [
        [(-plan.tokens / ladder[0].tokens, medium, plan) for plan in ladder[1:]]
        for medium, ladder in enumerate(ladders)
    ]
    plans = [ladder[0] for ladder in ladders]
    tokens -= sum(plan.tokens for plan in plans)
    patches -= sum(plan.cells for plan in plans)
    for _, medium, smaller in heapq.merge(*steps):
        if tokens >= 0 and patches >= 0:
            break
        tokens += plans[medium].tokens - smaller.tokens
        patches += plans[medium].cells - smaller.cells
        plans[medium] = smaller
    return plans
