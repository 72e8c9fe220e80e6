"""Qwen's sizes, frame sampling and patch layout."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data.conversation import Options
from vlm_data.errors import DataError, require_positive
from vlm_data.media.image import MAX_IMAGE_PIXELS, ImageInput, ProbedImage, decode
from vlm_data.media.pixels import resize
from vlm_data.media.video import VideoInput
from vlm_data.transforms.base import Joined
from vlm_data.transforms.plans import ImagePlan, MediaPlan
from vlm_data.transforms.video import MediaTransform

_HF_MAX_ASPECT = 200
_PATCH_ORDER = 0, 3, 1, 4, 6, 2, 5  # block row, block column, row in block, column in block, channel, y, x
# qwen-vl-utils' limits, in tokens.
_LEAST_FRAME, _MOST_FRAME, _MOST_VIDEO = 128, 768, 0.9 * 128000


@dataclass(frozen=True, kw_only=True)
class QwenPatchify(MediaTransform):
    """An image or video to `(pixel_values, grid_thw)`, for Qwen2-VL and Qwen2.5-VL, with their checkpoints' defaults.

    Videos follow qwen-vl-utils.
    """

    min_pixels: int = 4 * 28 * 28
    max_pixels: int = 16384 * 28 * 28
    max_frame_pixels: int | None = None
    max_video_pixels: int | None = None  # of all frames together
    patch_size: int = 14
    merge_size: int = 2
    temporal_patch_size: int = 2
    mean: Sequence[float] = (0.48145466, 0.4578275, 0.40821073)
    std: Sequence[float] = (0.26862954, 0.26130258, 0.27577711)

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = [name for name in vars(self) if name.endswith(("_pixels", "_size"))]
        require_positive(**{name: size for name in sizes if (size := getattr(self, name)) is not None})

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
        return pixel_values, grids([plan])

    def video(self, video: VideoInput, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `pixel_values_videos` and `video_grid_thw`. `options` are those of a video in a record."""
        pixel_values, plan = self._transform_video(video, options)
        return pixel_values, grids([plan])

    @property
    def frames_per_step(self) -> int:
        return self.temporal_patch_size

    @property
    def frame_multiple(self) -> int:
        return self.temporal_patch_size

    @property
    def cell_side(self) -> int:
        return self.patch_size

    @property
    def finished_cell_shape(self) -> tuple[int, ...]:
        return (3 * self.temporal_patch_size * self.patch_size**2,)

    def plan(self, height: int, width: int, options: Options) -> ImagePlan:
        if asked := self._asked_size(options):
            return asked
        # An image's own limit wins over the processor's opposite one.
        most = options.get("max_pixels", max(self.max_pixels, options.get("min_pixels", 0)))
        least = options.get("min_pixels", min(self.min_pixels, options.get("max_pixels", self.min_pixels)))
        return self._sized(height, width, least, most)

    def plan_frame(self, height: int, width: int, frames: int, options: Options) -> ImagePlan:
        padded = frames + -frames % self.temporal_patch_size
        return self._asked_size(options) or self._frame_size(height, width, frames, padded, options)

    def spread(self, total: int, count: int) -> NDArray[np.float64]:
        """In float32, which decides ties."""
        return torch.linspace(0, total - 1, count, dtype=torch.float32, device="cpu").double().numpy()

    def smaller_plans(self, height: int, width: int, plan: ImagePlan) -> Iterator[ImagePlan]:
        sides = plan.rows // self.merge_size, plan.columns // self.merge_size
        longest = max(sides)
        for length in range(longest - 1, 0, -1):
            yield self._from_tokens(*(max(1, round(side * length / longest)) for side in sides))

    def cut(self, image: ProbedImage, plan: ImagePlan, out: NDArray[np.uint8]) -> None:
        patch, merge = self.patch_size, self.merge_size
        pixels = resize(decode(image), image.orientation, plan.rows * patch, plan.columns * patch)
        blocks = pixels.reshape(plan.rows // merge, merge, patch, plan.columns // merge, merge, patch, 3)
        ordered = blocks.transpose(_PATCH_ORDER)
        out.reshape(ordered.shape)[...] = ordered

    def join(self, cells: NDArray[np.uint8], plan: ImagePlan) -> list[Joined]:
        patch, merge = self.patch_size, self.merge_size
        rows, columns = plan.rows // merge, plan.columns // merge
        blocks = cells.reshape(rows, columns, merge, merge, 3, patch, patch).transpose(*np.argsort(_PATCH_ORDER))
        words = f"{columns}x{rows} tokens of {merge}x{merge} patches"
        return [Joined(blocks.reshape(plan.rows * patch, plan.columns * patch, 3), rows, columns, words)]

    @property
    def _factor(self) -> int:
        """A token's side in pixels."""
        return self.patch_size * self.merge_size

    def _asked_size(self, options: Options) -> ImagePlan | None:
        asked = [options[key] for key in ("resized_height", "resized_width") if key in options]
        if len(asked) == 1:
            raise DataError('"resized_height" and "resized_width" go together. Give both or neither.')
        if max(asked or [options.get("min_pixels", 0)]) > MAX_IMAGE_PIXELS or math.prod(asked) > MAX_IMAGE_PIXELS:
            raise DataError(f"the size asked for is over the limit of {MAX_IMAGE_PIXELS:,} pixels.")
        if asked:
            return self._from_tokens(*(max(1, round(side / self._factor)) for side in asked))
        if options.get("min_pixels", 0) > options.get("max_pixels", math.inf):
            raise DataError(f'"min_pixels" ({options["min_pixels"]}) is above "max_pixels" ({options["max_pixels"]}).')
        return None

    def _frame_size(self, height: int, width: int, frames: int, padded: int, options: Options) -> ImagePlan:
        token = self._factor**2
        least = options.get("min_pixels", _LEAST_FRAME * token)
        frame = options.get("max_frame_pixels", self.max_frame_pixels) or _MOST_FRAME * token
        whole = options.get("max_video_pixels", self.max_video_pixels)
        firm = math.inf if "min_pixels" in options else min(frame, (whole or math.inf) / padded)
        # The limits that qwen-vl-utils names give way to its minimum, and to rounding up. Ours never do.
        share = options.get("total_pixels", whole / 2 if whole else _MOST_VIDEO * token) / padded * 2
        most = min(max(min(frame, share), int(least * 1.05)), options.get("max_pixels", math.inf), firm)
        plan = self._sized(height, width, least, most)
        return self._sized(height, width, 0, most) if most < least or plan.tokens * token > firm else plan

    def _sized(self, height: int, width: int, least: float, most: float, frames: int = 1) -> ImagePlan:
        """The limits are on all frames together. The order of float operations decides ties, and follows Qwen's."""
        factor = self._factor
        rows, columns = round(height / factor), round(width / factor)
        if frames * rows * columns * factor**2 > most:
            shrink = math.sqrt(frames * height * width / most)
            rows, columns = (math.floor(side / shrink / factor) for side in (height, width))
        elif frames * rows * columns * factor**2 < least:
            grow = math.sqrt(least / (frames * height * width))
            rows, columns = (math.ceil(side * grow / factor) for side in (height, width))
        if max(height, width) > _HF_MAX_ASPECT * min(height, width):  # HF refuses such a sliver
            rows, columns = (min(side, int(most // (frames * factor**2))) for side in (rows, columns))
        return self._from_tokens(max(1, rows), max(1, columns))

    def _from_tokens(self, rows: int, columns: int) -> ImagePlan:
        merge = self.merge_size
        return ImagePlan(rows * merge, columns * merge, rows * columns * merge**2, rows * columns)


@dataclass(frozen=True, kw_only=True)
class Qwen3Patchify(QwenPatchify):
    """The same for Qwen3-VL and later, whose videos follow HF's video processor. The defaults are the checkpoints'."""

    min_pixels: int = 64 * 32 * 32
    max_pixels: int = 16384 * 32 * 32
    min_video_pixels: int = 4 * 32 * 32
    max_video_pixels: int = 24576 * 32 * 32
    capped_frame_tokens: int | None = None  # HF's `max_video_tokens`, where `cap_pixels_per_frame` is on
    patch_size: int = 16
    mean: Sequence[float] = (0.5, 0.5, 0.5)
    std: Sequence[float] = (0.5, 0.5, 0.5)

    @property
    def frame_multiple(self) -> int:
        return 1

    def spread(self, total: int, count: int) -> NDArray[np.float64]:
        return np.linspace(0, total - 1, count)

    def _frame_size(self, height: int, width: int, frames: int, padded: int, options: Options) -> ImagePlan:
        if min(height, width) < self._factor:
            scale = self._factor / min(height, width)
            height, width = int(height * scale), int(width * scale)
        whole = 2 * options.get("total_pixels", 0) or options.get("max_video_pixels", self.max_video_pixels)
        if self.capped_frame_tokens is not None:
            capped = min(self.capped_frame_tokens * self._factor**2, whole // frames)
            whole = max(capped, int(self.min_video_pixels * 1.05)) * frames
        frame = options.get("max_pixels") or options.get("max_frame_pixels", self.max_frame_pixels) or math.inf
        least = options.get("min_pixels", 0) * padded
        most = max(min(whole, frame * padded), least)
        return self._sized(height, width, least or min(self.min_video_pixels, most), most, padded)


def grids(plans: Sequence[MediaPlan]) -> torch.Tensor:
    return torch.from_numpy(np.array([(plan.steps, plan.step.rows, plan.step.columns) for plan in plans], np.int64))
