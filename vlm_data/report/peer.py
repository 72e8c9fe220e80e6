"""The Hugging Face processor as a collate function, given the same records, limits and frames as ours.

Records are parsed into messages beforehand and only padding is masked, which both favour it.
"""

import io
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from vlm_data.batch import IGNORE_INDEX
from vlm_data.datasets import ConversationDataset
from vlm_data.layout import Layout
from vlm_data.media.image import ProbedImage
from vlm_data.media.stored import loaded
from vlm_data.media.video import ProbedVideo
from vlm_data.media.video.frame_list import FrameList
from vlm_data.processor import Processor
from vlm_data.sample import Sample
from vlm_data.transforms.plans import VideoPlan


class Parsed(NamedTuple):
    """A sample, or one side of a pair."""

    chat: dict[str, Any] | str  # arguments for the template, or a document's text
    side: Sample


def parsed(dataset: ConversationDataset, index: int, sample: Sample) -> list[Parsed]:
    maker, sides = dataset.processor.maker, []
    for conversation, side in zip(dataset.conversations(index), sample.sides, strict=True):
        plans = [plan for _, plan in side.tokens.media]
        sides.append(
            Parsed(maker.chat.for_hf(maker.with_boxes(conversation, range(len(plans)), side.media, plans)), side)
        )
    return sides


class Peer:
    def __init__(self, ours: Processor) -> None:
        from transformers import AutoProcessor

        self._ours, self._image_options = ours, ours.maker.family.hf_image_options()
        self._hf: Any = AutoProcessor.from_pretrained(ours.folder or ours.name, trust_remote_code=False)
        if hasattr(getattr(self._hf, "video_processor", None), "cap_pixels_per_frame"):
            self._hf.video_processor.cap_pixels_per_frame = False  # frames come resized, and the default warns
        self.video_decoder = "torchcodec" if find_spec("torchcodec") else "pyav"

    def __call__(self, sides: Sequence[Parsed]) -> dict[str, Any]:
        end = getattr(self._hf, "tokenizer", self._hf).eos_token or ""
        texts = [
            chat + end if isinstance(chat, str) else self._hf.apply_chat_template(**chat, tokenize=False)
            for chat, _ in sides
        ]
        images, videos, options = [], [], dict[str, Any]()
        for _, side in sides:
            for medium, (_, plan) in zip(side.media, side.tokens.media, strict=True):
                if isinstance(medium, ProbedImage):
                    images.append(_opened(medium))
                elif isinstance(plan, VideoPlan):
                    videos.append(self._video(medium, plan))
        if images:
            options |= {"images": images, "images_kwargs": dict(self._image_options)}
        if videos:
            frames, metadata = map(list, zip(*videos, strict=True))
            settings = {"video_metadata": metadata, "do_sample_frames": False, "do_resize": False}
            options |= {"videos": frames, "videos_kwargs": settings}
        batch = self._hf(text=texts, padding=True, padding_side="right", return_tensors="pt", **options)
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORE_INDEX)}

    def can_match(self, sample: Sample) -> bool:
        """It does not fit samples to a length, and has one set of limits for all images."""
        transform = self._ours.transform
        return not sample.fitted and all(
            transform is not None and transform.plan(medium.height, medium.width, {}) == plan
            for side in sample.sides
            for medium, (_, plan) in zip(side.media, side.tokens.media, strict=True)
            if isinstance(medium, ProbedImage)
        )

    def agreement(self, one: Parsed) -> tuple[bool, bool]:
        """Whether its ids equal ours, and whether its pixels do."""
        try:
            theirs = self([one])
        except Exception:  # timing it will tell why
            return False, False
        one.side.rejected = None
        ours = self._ours.draft([one.side], Layout("padded")).finish()
        pairs = [(ours[key], theirs.get(key, torch.empty(0))) for key in ours if key.startswith("pixel_values")]
        same_pixels = all(a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=1e-4) for a, b in pairs)
        return torch.equal(ours["input_ids"], theirs["input_ids"]), same_pixels

    def _video(self, video: ProbedVideo, plan: VideoPlan) -> tuple[torch.Tensor, Any]:
        """With its own decoders and its own resize, but our choice of frames and size."""
        from torchvision.transforms.v2.functional import InterpolationMode, pil_to_tensor, resize
        from transformers.video_utils import VIDEO_DECODERS, VideoMetadata

        timeline, picks = video.timeline, np.array(plan.picks) + video.timeline.first
        if isinstance(video, FrameList):
            frames = [pil_to_tensor(_opened(frame).convert("RGB")) for frame in video.frames(plan.picks)]
        else:
            content = loaded(video.identity[0])
            file = str(content) if isinstance(content, Path) else io.BytesIO(content)
            decoded = VIDEO_DECODERS[self.video_decoder](file, lambda metadata, **_: picks)[0]
            frames = list(torch.from_numpy(decoded).permute(0, 3, 1, 2) if isinstance(decoded, np.ndarray) else decoded)
        assert self._ours.transform is not None
        size = [cells * self._ours.transform.cell_side for cells in (plan.step.rows, plan.step.columns)]
        resized = torch.stack([resize(frame, size, InterpolationMode.BICUBIC) for frame in frames])
        return resized, VideoMetadata(len(timeline), timeline.rate, frames_indices=picks.tolist())


def _opened(image: ProbedImage) -> Image.Image:
    content = loaded(image.content)
    if isinstance(content, np.ndarray):
        return Image.fromarray(content)
    if isinstance(content, Image.Image):
        return ImageOps.exif_transpose(content)
    opened = Image.open(content if isinstance(content, Path) else io.BytesIO(content))
    ImageOps.exif_transpose(opened, in_place=True)
    return opened
