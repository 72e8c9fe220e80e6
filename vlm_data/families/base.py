"""What a family decides. The defaults are those of a text-only chat model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data.chat import Markup
from vlm_data.checkpoint import Checkpoint
from vlm_data.conversation import Kind
from vlm_data.grounding import Notation, Size
from vlm_data.transforms.plans import ImagePlan, MediaPlan, VideoPlan
from vlm_data.transforms.video import MediaTransform
from vlm_data.work import Tower

_MEDIA_KEY = re.compile("vision|visual|image|img|audio")


class Family:
    """An instance travels with every batch from a worker, so it holds only a few numbers."""

    settings: ClassVar[tuple[str, ...]] = ()
    image_token: ClassVar[str] = ""  # the placeholders
    video_token: ClassVar[str] = ""
    video_key: ClassVar[str] = "pixel_values"  # the model calls its vision tower once for each key
    control_tokens: ClassVar[tuple[str, ...]] = ()
    position_axes: ClassVar[tuple[int, ...]] = ()  # in front of [batch, length]
    takes_extra_keys: ClassVar[bool] = True  # a packed row's boundaries, num_items_in_batch and shift_labels
    needs_pixels: ClassVar[bool] = False  # even in a batch of text
    dummy_texts: ClassVar[tuple[str, ...]] = ()  # one for each such key, the images' first
    media_text: ClassVar[Mapping[Kind, str]] = {}  # what stands for each, before `markup`
    box_markup: ClassVar[Notation] = Notation()
    box_format: ClassVar[str] = "markup"  # what it was trained on: that, or "plain" lists of numbers
    dummy_plan: ImagePlan
    transform: MediaTransform | None = None

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        pass

    def apply(self, settings: Mapping[str, Any]) -> None:
        """Put the user's size limits in place of the present ones."""
        if self.transform is not None:
            self.transform = replace(self.transform, **settings)

    def tower(self, vision_config: Mapping[str, Any]) -> Tower:
        return Tower(width=0, layers=0, patches_per_cell=0, whole_image_layers=0)

    @classmethod
    def serves(cls, checkpoint: Checkpoint) -> bool:
        if (checkpoint.model_type or "").endswith("_text"):  # a language model saved out of a vision checkpoint
            return True
        has_media = checkpoint.image_settings or checkpoint.processor_class
        return not has_media and not any(value and _MEDIA_KEY.search(key) for key, value in checkpoint.config.items())

    def chat_template(self, checkpoint: Checkpoint) -> str | None:
        return checkpoint.chat_template

    @property
    def markup(self) -> Markup:
        return ()

    def video_text(self, plan: VideoPlan) -> str:
        """What a video's one placeholder stands for, with a placeholder for each step."""
        return self.video_token * plan.steps

    def box_sides(self, plan: ImagePlan) -> Size:
        """What an image's width and height count as in a box."""
        return 1000, 1000

    def hf_image_options(self) -> dict[str, Any]:
        """The `images_kwargs` that give the Hugging Face processor this one's limits."""
        return {}

    def pixel_key(self, plan: MediaPlan) -> str:
        return self.video_key if plan.kind == "video" else "pixel_values"

    def positions(self, length: int, media: Sequence[tuple[int, MediaPlan]]) -> NDArray[np.int64]:
        """One sample's position ids, or what broadcasts to them. `media` gives each one's first token."""
        return np.arange(length, dtype=np.int64)

    def media_inputs(self, plans: Sequence[MediaPlan], has_dummy: bool) -> dict[str, torch.Tensor]:
        """The keys that go with the pixels in training. Dummies are the last plans."""
        return {}

    def generation_inputs(self, token_kinds: torch.Tensor, plans: Sequence[MediaPlan]) -> dict[str, torch.Tensor]:
        """The keys that `generate` needs besides ids, mask and pixels. A kind is 0 for text, 1 image and 2 video."""
        return {}
