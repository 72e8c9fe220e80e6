"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL, and the later Qwen models that share their processor."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data.checkpoint import Checkpoint
from vlm_data.errors import DataError, require_positive
from vlm_data.families.base import Family
from vlm_data.media.image import MAX_IMAGE_PIXELS, ImageInput, ProbedImage, decode
from vlm_data.media.pixels import resize
from vlm_data.transforms import ImagePlan, ImageTransform, check_plain_pipeline
from vlm_data.work import Tower

_PROCESSORS = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
_MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen4", "qwen4_exp")
_HF_MAX_ASPECT = 200


@dataclass(frozen=True, kw_only=True)
class QwenPatchify(ImageTransform):
    """An image to `(pixel_values, grid_thw)`. The defaults are those of the Qwen2-VL and Qwen2.5-VL checkpoints."""

    min_pixels: int = 4 * 28 * 28
    max_pixels: int = 16384 * 28 * 28
    patch_size: int = 14
    merge_size: int = 2
    temporal_patch_size: int = 2
    mean: Sequence[float] = (0.48145466, 0.4578275, 0.40821073)
    std: Sequence[float] = (0.26862954, 0.26130258, 0.27577711)

    def __post_init__(self) -> None:
        require_positive(**{name: value for name, value in vars(self).items() if name not in ("mean", "std")})

    def __call__(
        self,
        image: ImageInput,
        *,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        resized_height: int | None = None,
        resized_width: int | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return float32 [patches, 3 * temporal * patch * patch] and int64 [1, 3]."""
        limits = {"min_pixels": min_pixels, "max_pixels": max_pixels}
        size = {"resized_height": resized_height, "resized_width": resized_width}
        pixel_values, plan = self._transform(image, limits | size)
        return pixel_values, _grids([plan])

    @property
    def cell_side(self) -> int:
        return self.patch_size

    @property
    def finished_cell_shape(self) -> tuple[int, ...]:
        return (3 * self.temporal_patch_size * self.patch_size**2,)

    def plan(self, height: int, width: int, options: Mapping[str, int]) -> ImagePlan:
        factor = self.patch_size * self.merge_size
        asked = [options[key] for key in ("resized_height", "resized_width") if key in options]
        if len(asked) == 1:
            raise DataError('"resized_height" and "resized_width" go together. Give both or neither.')
        if max(asked or [options.get("min_pixels", 0)]) > MAX_IMAGE_PIXELS or math.prod(asked) > MAX_IMAGE_PIXELS:
            raise DataError(f"the size asked for is over the limit of {MAX_IMAGE_PIXELS:,} pixels.")
        if asked:
            return self._from_tokens(*(max(1, round(side / factor)) for side in asked))
        # An image's own limit wins over the processor's opposite one.
        most = options.get("max_pixels", max(self.max_pixels, options.get("min_pixels", 0)))
        least = options.get("min_pixels", min(self.min_pixels, options.get("max_pixels", self.min_pixels)))
        if options.get("min_pixels", 0) > most:
            raise DataError(f'"min_pixels" ({least}) is above "max_pixels" ({most}).')

        # The order of these float operations decides ties, and follows Qwen's smart_resize.
        rows, columns = round(height / factor), round(width / factor)
        if rows * columns * factor**2 > most:
            shrink = math.sqrt(height * width / most)
            rows, columns = (max(1, math.floor(side / shrink / factor)) for side in (height, width))
        elif rows * columns * factor**2 < least:
            grow = math.sqrt(least / (height * width))
            rows, columns = (math.ceil(side * grow / factor) for side in (height, width))
        if max(height, width) > _HF_MAX_ASPECT * min(height, width):  # HF refuses such a sliver
            rows, columns = (min(side, max(1, most // factor**2)) for side in (rows, columns))
        return self._from_tokens(rows, columns)

    def smaller_plans(self, height: int, width: int, plan: ImagePlan) -> Iterator[ImagePlan]:
        sides = plan.rows // self.merge_size, plan.columns // self.merge_size
        longest = max(sides)
        for length in range(longest - 1, 0, -1):
            yield self._from_tokens(*(max(1, round(side * length / longest)) for side in sides))

    def cut(self, image: ProbedImage, plan: ImagePlan, out: NDArray[np.uint8]) -> None:
        patch, merge = self.patch_size, self.merge_size
        pixels = resize(decode(image), image.orientation, plan.rows * patch, plan.columns * patch)
        blocks = pixels.reshape(plan.rows // merge, merge, patch, plan.columns // merge, merge, patch, 3)
        # To block row, block column, row in block, column in block, channel, y, x.
        ordered = blocks.transpose(0, 3, 1, 4, 6, 2, 5)
        out.reshape(ordered.shape)[...] = ordered

    def _from_tokens(self, rows: int, columns: int) -> ImagePlan:
        merge = self.merge_size
        return ImagePlan(rows * merge, columns * merge, rows * columns * merge**2, rows * columns)


class QwenVL(Family):
    settings = ("min_pixels", "max_pixels")
    image_token = "<|image_pad|>"
    control_tokens = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
    position_axes = (4,)
    dummy_text = "".join(control_tokens)
    transform: QwenPatchify

    def __init__(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.image_settings
        if not saved:
            raise FileNotFoundError(f"{checkpoint.name} has no preprocessor_config.json. Copy its base model's.")
        check_plain_pipeline(saved)
        size = saved.get("size") or {}
        found: dict[str, Any] = {
            # Where the file is silent, HF takes its class's limit and not the released checkpoints'.
            "min_pixels": saved.get("min_pixels") or size.get("shortest_edge") or size.get("min_pixels"),
            "max_pixels": saved.get("max_pixels") or size.get("longest_edge") or size.get("max_pixels") or 1003520,
            "mean": saved.get("image_mean"),
            "std": saved.get("image_std"),
            **{key: saved.get(key) for key in ("patch_size", "merge_size", "temporal_patch_size")},
        }
        self.transform = QwenPatchify(**{key: value for key, value in found.items() if value})
        self.dummy_plan = self.transform._from_tokens(1, 1)

    def apply(self, settings: Mapping[str, Any]) -> None:
        if settings.get("min_pixels", 0) > settings.get("max_pixels", math.inf):
            raise ValueError("min_pixels is above max_pixels.")
        super().apply(settings)

    def tower(self, vision_config: Mapping[str, Any]) -> Tower:
        # In Qwen2-VL, "hidden_size" is the output's.
        width = vision_config.get("hidden_size" if "out_hidden_size" in vision_config else "embed_dim", 1280)
        layers = vision_config.get("depth", 32)
        unwindowed = vision_config.get("fullatt_block_indexes", range(layers))
        return Tower(width, layers, patches_per_cell=1, whole_image_layers=len(unwindowed))

    @classmethod
    def serves(cls, checkpoint: Checkpoint) -> bool:
        model_type = checkpoint.model_type or "qwen"
        later = model_type.startswith("qwen") and checkpoint.processor_class in _PROCESSORS
        return (later or model_type.removesuffix("_moe") in _MODEL_TYPES) and not Family.serves(checkpoint)

    def positions(self, length: int, images: Sequence[tuple[int, ImagePlan]]) -> NDArray[np.int64]:
        """Row 0 counts tokens. Rows 1 to 3 are M-RoPE's time, row and column."""
        plain = super().positions(length, images)
        if not images:
            return plain
        positions = np.tile(plain, (4, 1))
        ends = [start for start, _ in images[1:]] + [length]
        lag = 0  # an image takes up fewer positions than tokens
        for (start, plan), end in zip(images, ends, strict=True):
            rows, columns = (side // self.transform.merge_size for side in (plan.rows, plan.columns))
            positions[1:, start : start + plan.tokens] = start - lag + np.indices((1, rows, columns)).reshape(3, -1)
            lag += plan.tokens - max(rows, columns)
            positions[1:, start + plan.tokens : end] -= lag
        return positions

    def image_inputs(self, plans: Sequence[ImagePlan], has_dummy: bool) -> dict[str, torch.Tensor]:
        return {"image_grid_thw": _grids(plans)}

    def generation_inputs(self, is_image: torch.Tensor, plans: Sequence[ImagePlan]) -> dict[str, torch.Tensor]:
        # `generate` derives the positions from these, and extends them as it goes.
        return {"mm_token_type_ids": is_image.long(), **(self.image_inputs(plans, False) if plans else {})}


def _grids(plans: Sequence[ImagePlan]) -> torch.Tensor:
    return torch.from_numpy(np.array([(1, plan.rows, plan.columns) for plan in plans], np.int64))
