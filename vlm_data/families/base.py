"""What a family decides. The defaults are those of a text-only chat model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data.checkpoint import Checkpoint
from vlm_data.transforms import ImagePlan, ImageTransform
from vlm_data.work import Tower

_MEDIA_KEY = re.compile("vision|visual|image|img|audio")


class Family:
    """An instance travels with every batch from a worker, so it holds only a few numbers."""

    settings: ClassVar[tuple[str, ...]] = ()
    image_token: ClassVar[str | None] = None  # what the chat template writes for an image
    image_brackets: ClassVar[tuple[str, str]] = ("", "")  # added around it, where the template does not
    control_tokens: ClassVar[tuple[str, ...]] = ()
    position_axes: ClassVar[tuple[int, ...]] = ()  # in front of [batch, length]
    takes_extra_keys: ClassVar[bool] = True  # a packed row's boundaries, and num_items_in_batch
    needs_pixels: ClassVar[bool] = False  # even in a batch of text
    dummy_text: ClassVar[str] = ""
    dummy_plan: ImagePlan
    transform: ImageTransform | None = None

    def __init__(self, checkpoint: Checkpoint) -> None:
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

    def positions(self, length: int, images: Sequence[tuple[int, ImagePlan]]) -> NDArray[np.int64]:
        """One sample's position ids, or what broadcasts to them. `images` gives each one's first token."""
        return np.arange(length, dtype=np.int64)

    def image_inputs(self, plans: Sequence[ImagePlan], has_dummy: bool) -> dict[str, torch.Tensor]:
        """The keys that go with `pixel_values` in training. A dummy is the last plan."""
        return {}

    def generation_inputs(self, is_image: torch.Tensor, plans: Sequence[ImagePlan]) -> dict[str, torch.Tensor]:
        """The keys that `generate` needs besides ids, mask and pixels."""
        return {}
