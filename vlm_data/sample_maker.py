"""A conversation to a `Sample`: its media are planned, its boxes written, its text encoded, and the whole fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vlm_data.chat import ChatEncoder
from vlm_data.conversation import Conversation, MediaPart
from vlm_data.errors import DataError
from vlm_data.escape import ChatTokenizer
from vlm_data.families.base import Family
from vlm_data.fitting import LengthLimit, Side
from vlm_data.grounding import Canvas, Notation, is_grounded, place_boxes, write_boxes
from vlm_data.media.image import ProbedImage, probe
from vlm_data.media.locate import Root
from vlm_data.sample import Medium, Sample, Tokens
from vlm_data.transforms.plans import ImagePlan, MediaPlan, VideoPlan

type _VideoTexts = dict[str, tuple[tuple[int, ...], tuple[int, ...]]]  # to a plan's `text` and `slots`


@dataclass(frozen=True)
class SampleMaker:
    family: Family
    tokenizer: ChatTokenizer
    chat: ChatEncoder
    notation: Notation
    cuts_anywhere: bool  # as Qwen's original preprocessing does

    def prompt(self, conversation: Conversation, root: Path) -> Sample:
        media, plans = self.plan(conversation.media, root)
        chat = self.chat.encode_for_generation(self.with_boxes(conversation, range(len(media)), media, plans))
        return Sample(Tokens.expand(chat, plans), media)

    def sample(
        self, sides: Sequence[Conversation], root: Root, limit: LengthLimit | None = None, whole: bool = False
    ) -> Sample:
        """Of one conversation, or of a preference pair. With `whole`, the questions are trained too."""
        parts, numbers = _distinct_media(sides)
        media, plans = self.plan(parts, root)

        encoded, fitted = self._encode(sides, numbers, media, plans), dict[str, None]()
        if limit is not None and limit.is_exceeded(encoded, plans):
            if self.cuts_anywhere and limit.overflow != "error" and len(sides) == 1:
                return Sample(Tokens.expand(encoded[0].chat.cut(limit.max_length), []), [], None, ("truncated",))
            choices = [self._choices(*one, limit.min_media_fraction) for one in zip(parts, media, plans, strict=True)]
            # A box in pixels of the resized image changes with the fitting, and its digits change the length.
            while True:
                before, (kept, plans, done) = plans, limit.fit(encoded, choices)
                if plans == before or not any(map(is_grounded, sides)):
                    break
                encoded, fitted = self._encode(sides, numbers, media, plans), {"shrunk": None}
                choices = [[plan, *rest] for plan, rest in zip(plans, choices, strict=True)]
            encoded, fitted = kept, fitted | dict.fromkeys(done)

        samples = []
        for (chat, own), side, every in zip(encoded, sides, numbers, strict=True):
            own = own[: len(chat.media_slots)]
            chat = self.chat.trained_whole(chat, [parts[n] for n in own]) if whole else chat
            tokens = Tokens.expand(chat, [plans[n] for n in own])
            if len(own) > 1 and is_grounded(side):
                canvases = self.canvases([media[n] for n in every], [plans[n] for n in every])
                tokens = tokens._replace(boxes=list(place_boxes(side, canvases)))
            samples.append(Sample(tokens, [media[n] for n in own]))
        samples[0].fitted, samples[0].rejected = tuple(fitted), samples[1] if len(samples) > 1 else None
        return samples[0]

    def plan(self, parts: Sequence[MediaPart], root: Root) -> tuple[list[Medium], list[MediaPlan]]:
        media: list[Medium] = []
        plans: list[MediaPlan] = []
        transform = self.family.transform
        for part in parts:
            if transform is None:
                raise DataError(
                    f"it has {'an image' if part.kind == 'image' else 'a video'}, but the model is text-only."
                )
            if part.kind == "image":
                media.append(image := probe(part.source, root))
                plans.append(transform.plan(image.height, image.width, part.options))
            else:
                media.append(video := transform.probe_video(part.source, root, part.options))
                plans.append(self._with_text(transform.plan_video(video, part.options)))
        return media, plans

    def canvases(self, media: Sequence[Medium], plans: Sequence[MediaPlan]) -> list[Canvas]:
        return [
            Canvas((image.width, image.height), self.family.box_sides(plan))
            for image, plan in zip(media, plans, strict=True)
            if isinstance(plan, ImagePlan)
        ]

    def _encode(
        self, sides: Sequence[Conversation], numbers: list[list[int]], media: list[Medium], plans: list[MediaPlan]
    ) -> list[Side]:
        return [
            Side(self.chat.encode_for_training(self.with_boxes(side, own, media, plans)), own)
            for side, own in zip(sides, numbers, strict=True)
        ]

    def with_boxes(
        self, conversation: Conversation, own: Sequence[int], media: list[Medium], plans: list[MediaPlan]
    ) -> Conversation:
        if not is_grounded(conversation):
            return conversation
        return write_boxes(conversation, self.notation, self.canvases([media[n] for n in own], [plans[n] for n in own]))

    def _choices(self, part: MediaPart, medium: Medium, plan: MediaPlan, least_share: float) -> list[MediaPlan]:
        transform = self.family.transform
        assert transform is not None
        if isinstance(plan, ImagePlan):
            smaller = transform.smaller_plans(medium.height, medium.width, plan)
            return [plan, *(choice for choice in smaller if choice.tokens >= plan.tokens * least_share)]
        assert not isinstance(medium, ProbedImage)
        known: _VideoTexts = {}  # plans that differ only in size have one text
        videos = transform.smaller_video_plans(medium, part.options, plan, least_share)
        return [plan, *(self._with_text(video, known) for video in videos)]

    def _with_text(self, plan: VideoPlan, known: _VideoTexts | None = None) -> VideoPlan:
        known = {} if known is None else known
        if (text := self.family.video_text(plan)) not in known:
            ids, placeholder = self.tokenizer.encode(text), self.tokenizer.added_ids[self.family.video_token]
            known[text] = tuple(ids), tuple(at for at, id_ in enumerate(ids) if id_ == placeholder)
        return replace(plan, text=known[text][0], slots=known[text][1])


def _distinct_media(sides: Sequence[Conversation]) -> tuple[list[MediaPart], list[list[int]]]:
    """The media, and each side's as numbers among those. What a pair shares is read, planned and decoded once."""
    if len(sides) == 1:
        parts = sides[0].media
        return parts, [list(range(len(parts)))]
    known: dict[MediaPart, int] = {}
    numbers = [[known.setdefault(part, len(known)) for part in side.media] for side in sides]
    return list(known), numbers
