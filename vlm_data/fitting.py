"""Fitting a sample to a length: media shrink, then trailing turns go, and only on request is an answer cut."""

import heapq
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal, NamedTuple, get_args

from vlm_data.chat import EncodedChat
from vlm_data.errors import DataError, require_positive
from vlm_data.transforms.plans import MediaPlan

type Overflow = Literal["fit", "truncate", "error"]


class Side(NamedTuple):
    """A chat, or one of a preference pair's two."""

    chat: EncodedChat
    media: list[int]  # each one's number among the plans, which the two sides share

    def size(self, plans: Sequence[MediaPlan]) -> tuple[int, int]:
        """Tokens and patches, once each medium's one placeholder is expanded."""
        tokens, patches = len(self.chat.ids), 0
        for number in self.media:
            tokens, patches = tokens + plans[number].tokens - 1, patches + plans[number].cells
        return tokens, patches


@dataclass(frozen=True)
class LengthLimit:
    max_length: int
    overflow: Overflow
    min_media_fraction: float
    max_patches: int = sys.maxsize
    name: str = "max_length"  # what set the length, for messages
    max_pair_length: int | None = None  # of both sides together. None where there are no pairs.

    def __post_init__(self) -> None:
        require_positive(max_length=self.max_length)
        if self.overflow not in get_args(Overflow.__value__):
            raise ValueError(f"overflow must be one of {get_args(Overflow.__value__)}, not {self.overflow!r}.")
        if not 0 < self.min_media_fraction <= 1:
            raise ValueError(f"min_media_fraction must be above 0 and at most 1, not {self.min_media_fraction!r}.")

    def __str__(self) -> str:
        length = f"max_length={self.max_length}" if self.name == "max_length" else f"{self.name} ({self.max_length})"
        return length + (f" and max_patches={self.max_patches}" if self.max_patches < sys.maxsize else "")

    def within(self, tokens: int, name: str) -> LengthLimit:
        """The limit for a sample, or both sides of a pair together, that has only so much room."""
        limit = replace(self, max_length=tokens, name=name) if tokens < self.max_length else self
        return limit if self.max_pair_length is None else replace(limit, max_pair_length=tokens)

    def is_exceeded(self, sides: Sequence[Side], plans: Sequence[MediaPlan]) -> bool:
        if not plans and len(sides) == 1:  # the quick way, for text
            return len(sides[0].chat.ids) > self.max_length
        return self._excess(sides, plans) is not None

    def fit(
        self, sides: Sequence[Side], choices: Sequence[Sequence[MediaPlan]]
    ) -> tuple[list[Side], list[MediaPlan], tuple[str, ...]]:
        """Fit a chat or a pair. `choices` holds each medium's plans down to its floor, the full one first.

        Returns what is kept, a plan for each medium, and what was done.
        """
        ladders = [_ladder(plans) for plans in choices]
        if self.overflow == "error":
            raise DataError(f'it has {self._excess(sides, [ladder[0] for ladder in ladders])} (overflow="error").')
        least = [ladder[-1] for ladder in ladders]
        # A pair keeps all its turns, since the preference lies in the last.
        kept = [self._shortened(sides[0], least)] if len(sides) == 1 else list(sides)
        shortened = len(kept[0].chat.ids) < len(sides[0].chat.ids)
        if truncated := self.is_exceeded(kept, least):
            kept = self._truncated(kept, least)
        plans = self._shrink(kept, ladders)
        done = {
            "shrunk": any(plan is not ladder[0] for plan, ladder in zip(plans, ladders, strict=True)),
            "shortened": shortened,
            "truncated": truncated,
        }
        return kept, plans, tuple(name for name, happened in done.items() if happened)

    def _shortened(self, side: Side, least: Sequence[MediaPlan]) -> Side:
        """As it is, or up to the last answer that fits, or else up to the first."""
        chat, closing = side.chat, len(side.chat.closing_ids)
        growth = [0, *accumulate(least[number].tokens - 1 for number in side.media)]
        patches = [0, *accumulate(least[number].cells for number in side.media)]
        endings = [(len(chat.ids), 0), *((end, closing) for end in chat.endings[::-1] if end + closing < len(chat.ids))]
        for end, added in endings:
            media = bisect_left(chat.media_slots, end)
            if end + added + growth[media] <= self.max_length and patches[media] <= self.max_patches:
                break
        return side if end == len(chat.ids) else Side(chat.cut(end, closed=True), side.media[:media])

    def _truncated(self, sides: Sequence[Side], least: Sequence[MediaPlan]) -> list[Side]:
        """Both sides of a pair are cut to one length."""
        lengths, patches = zip(*(side.size(least) for side in sides), strict=True)
        together = self.max_pair_length or sys.maxsize
        most = min(self.max_length, max(together // 2, together - min(lengths)) if len(sides) > 1 else together)
        ends = [len(side.chat.ids) - max(length - most, 0) for side, length in zip(sides, lengths, strict=True)]
        # The token that closes the last medium stays, and so does one that is trained.
        firsts = [next(start or 1 for start, end in chat.answers if end > 1) for chat, _ in sides]
        needed = [
            max([first, *(slot + 1 for slot in chat.media_slots)])
            for first, (chat, _) in zip(firsts, sides, strict=True)
        ]
        if sum(patches) > self.max_patches:
            fix = "Raise max_patches"
        elif any(end <= length for end, length in zip(ends, needed, strict=True)):
            fix = f"Raise {self.name}; the prompt alone fills it"
        elif self.overflow != "truncate":
            fix = f'Raise {self.name}, or cut the answer with overflow="truncate"'
        else:
            return [Side(chat.cut(end), media) for (chat, media), end in zip(sides, ends, strict=True)]
        shrunk = f", with media shrunk as far as min_media_fraction={self.min_media_fraction:g} allows,"
        what = "up to its first answer" if len(sides) == 1 else "as a pair"
        raise DataError(f"{what}{shrunk * any(patches)} it needs {self._excess(sides, least)}. {fix}.")

    def _shrink(self, sides: Sequence[Side], ladders: Sequence[Sequence[MediaPlan]]) -> list[MediaPlan]:
        """Take the step that leaves a medium the largest share of its tokens, until they fit."""
        uses = [Counter(side.media) for side in sides]
        steps = [
            [(-plan.tokens / ladder[0].tokens, medium, plan) for plan in ladder[1:]]
            for medium, ladder in enumerate(ladders)
            if any(medium in counts for counts in uses)
        ]
        plans = [ladder[0] for ladder in ladders]
        sizes = [side.size(plans) for side in sides]
        for _, medium, smaller in heapq.merge(*steps):
            if self._too_large(sizes) is None:
                break
            tokens, cells = plans[medium].tokens - smaller.tokens, plans[medium].cells - smaller.cells
            sizes = [
                (a - tokens * use[medium], b - cells * use[medium]) for (a, b), use in zip(sizes, uses, strict=True)
            ]
            plans[medium] = smaller
        return plans

    def _excess(self, sides: Sequence[Side], plans: Sequence[MediaPlan]) -> str | None:
        return self._too_large([side.size(plans) for side in sides])

    def _too_large(self, sizes: Sequence[tuple[int, int]]) -> str | None:
        """In words, what is over the limit, given each side's tokens and patches."""
        lengths, patches = zip(*sizes, strict=True)
        if sum(patches) > self.max_patches:
            return f"{sum(patches):,} patches, and max_patches is {self.max_patches:,}"
        if max(lengths) > self.max_length:
            verb = "is" if self.name == "max_length" else "leaves"
            return f"{max(lengths):,} tokens, and {self.name} {verb} {self.max_length:,}"
        if self.max_pair_length is not None and sum(lengths) > self.max_pair_length:
            return f"{sum(lengths):,} tokens on its two sides, and max_tokens leaves {self.max_pair_length:,}"
        return None


def _ladder(plans: Sequence[MediaPlan]) -> list[MediaPlan]:
    """The full plan, then ever smaller ones."""
    allowed = {plan.tokens: plan for plan in plans[::-1] if plan.tokens <= plans[0].tokens}
    return [allowed[tokens] for tokens in sorted(allowed, reverse=True)]
