"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL, and the later Qwen models that share their processor.

The transforms come first, with sizes, frame sampling and patches. Then the families, with tokens, positions and keys.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data.chat import Markup
from vlm_data.checkpoint import Checkpoint
from vlm_data.conversation import Kind, Options
from vlm_data.errors import DataError, require_positive
from vlm_data.families.base import Family
from vlm_data.grounding import Notation, Size
from vlm_data.media.image import MAX_IMAGE_PIXELS, ImageInput, ProbedImage, decode
from vlm_data.media.pixels import cut_squares, resize
from vlm_data.media.video import VideoInput
from vlm_data.transforms.base import Joined, check_plain_pipeline
from vlm_data.transforms.plans import ImagePlan, MediaPlan, VideoPlan
from vlm_data.transforms.video import MediaTransform
from vlm_data.work import Tower

_HF_MAX_ASPECT = 200
# qwen-vl-utils' limits, in tokens.
_LEAST_FRAME, _MOST_FRAME, _MOST_VIDEO = 128, 768, 0.9 * 128000
_PROCESSORS = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
_MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen4", "qwen4_exp")
_START, _IMAGE, _VIDEO, _END = "<|vision_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_end|>"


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
        pixels = resize(decode(image), image.orientation, plan.rows * self.patch_size, plan.columns * self.patch_size)
        cut_squares(pixels, self.merge_size, out)

    def join(self, cells: NDArray[np.uint8], plan: ImagePlan) -> list[Joined]:
        patch, merge = self.patch_size, self.merge_size
        rows, columns = plan.rows // merge, plan.columns // merge
        blocks = cells.reshape(rows, columns, merge, merge, 3, patch, patch).transpose(0, 2, 5, 1, 3, 6, 4)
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


class QwenVL(Family):
    """Qwen2-VL, and all that the later ones have in common with it."""

    settings = (
        "min_pixels",
        "max_pixels",
        "fps",
        "max_frames",
        "max_frame_pixels",
        "max_video_pixels",
        "video_backend",
    )
    image_token, video_token = _IMAGE, _VIDEO
    control_tokens = (_START, _IMAGE, _VIDEO, _END)
    video_key = "pixel_values_videos"
    position_axes = (4,)
    media_text: ClassVar[Mapping[Kind, str]] = {"image": _START + _IMAGE + _END, "video": _START + _VIDEO + _END}
    dummy_texts = tuple(media_text.values())
    box_markup = Notation(
        ref="<|object_ref_start|>{}<|object_ref_end|>",
        box="<|box_start|>({},{}),({},{})<|box_end|>",
        point="<|box_start|>({},{})<|box_end|>",
        seam=("", "", ""),
    )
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
            **{key: checkpoint.video_settings.get(key) for key in ("fps", "min_frames", "max_frames")},
        }
        self.transform = self._make_transform(checkpoint, {key: value for key, value in found.items() if value})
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
        return _is_qwen_vl(checkpoint)

    def hf_image_options(self) -> dict[str, Any]:
        return {"size": {"shortest_edge": self.transform.min_pixels, "longest_edge": self.transform.max_pixels}}

    def positions(self, length: int, media: Sequence[tuple[int, MediaPlan]]) -> NDArray[np.int64]:
        """Row 0 counts tokens. Rows 1 to 3 are M-RoPE's time, row and column."""
        plain = super().positions(length, media)
        if not media:
            return plain
        positions = np.tile(plain, (4, 1))
        blocks = [(start + at, size, times) for start, plan in media for at, size, times in self._blocks(plan)]
        ends = [start for start, *_ in blocks[1:]] + [length]
        lag = 0  # a block's positions and its tokens differ in number
        for (start, size, times), end in zip(blocks, ends, strict=True):
            rows, columns = (side // self.transform.merge_size for side in (size.rows, size.columns))
            cells = np.indices((len(times), rows, columns))
            cells[0] = np.reshape(times, (-1, 1, 1))
            stop = start + len(times) * size.tokens
            positions[1:, start:stop] = start - lag + cells.reshape(3, -1)
            lag += stop - start - max(times[-1] + 1, rows, columns)
            positions[1:, stop:end] -= lag
        return positions

    def media_inputs(self, plans: Sequence[MediaPlan], has_dummy: bool) -> dict[str, torch.Tensor]:
        kinds = {kind: [plan for plan in plans if plan.kind == kind] for kind in ("image", "video")}
        return {f"{kind}_grid_thw": grids(of_kind) for kind, of_kind in kinds.items() if of_kind}

    def generation_inputs(self, token_kinds: torch.Tensor, plans: Sequence[MediaPlan]) -> dict[str, torch.Tensor]:
        # `generate` derives the positions from these, and extends them as it goes.
        return {"mm_token_type_ids": token_kinds, **self.media_inputs(plans, False)}

    def _make_transform(self, checkpoint: Checkpoint, found: dict[str, Any]) -> QwenPatchify:
        """The video processor's sizes are passed over: without a file of its own, it has the images' limits."""
        return QwenPatchify(**found)

    def _blocks(self, plan: MediaPlan) -> list[tuple[int, ImagePlan, list[int]]]:
        """Each run of placeholders: its offset, its size, and the time position of each of its steps."""
        return [(0, plan.step, list(range(plan.steps)))]


class Qwen25VL(QwenVL):
    """A video's time positions follow its seconds, and boxes are in pixels of the resized image."""

    box_format = "plain"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        # Released checkpoints have 2, and the config class's default is 4.
        vision = checkpoint.config.get("vision_config", {"tokens_per_second": 2})
        self._tokens_per_second: float = vision.get("tokens_per_second", 4)

    @classmethod
    def serves(cls, checkpoint: Checkpoint) -> bool:
        return _is_qwen_vl(checkpoint) and _generation(checkpoint) in ("qwen2_5_vl", "Qwen2_5_VLProcessor")

    def box_sides(self, plan: ImagePlan) -> Size:
        return plan.columns * self.transform.patch_size, plan.rows * self.transform.patch_size

    def media_inputs(self, plans: Sequence[MediaPlan], has_dummy: bool) -> dict[str, torch.Tensor]:
        inputs = super().media_inputs(plans, has_dummy)
        if seconds := [plan.seconds_per_step for plan in plans if isinstance(plan, VideoPlan)]:
            inputs["second_per_grid_ts"] = torch.from_numpy(np.array(seconds, np.float32))
        return inputs

    def _blocks(self, plan: MediaPlan) -> list[tuple[int, ImagePlan, list[int]]]:
        if not isinstance(plan, VideoPlan):
            return super()._blocks(plan)
        # In float32, as the model does, and a fraction until the last moment.
        interval = np.float32(self._tokens_per_second) * np.float32(plan.seconds_per_step)
        return [(0, plan.step, (np.arange(plan.steps, dtype=np.float32) * interval).astype(np.int64).tolist())]


class Qwen3VL(QwenVL):
    """Each step of a video is like an image, with its time written before it."""

    box_format = "plain"

    @classmethod
    def serves(cls, checkpoint: Checkpoint) -> bool:
        earlier = ("qwen2_vl", "qwen2_5_vl", *_PROCESSORS[:2])
        return _is_qwen_vl(checkpoint) and _generation(checkpoint) not in earlier

    @property
    def markup(self) -> Markup:
        # The first "<" may share a token with the text before it, so it is tokenised with that text.
        return (_START + _VIDEO + _END, _VIDEO), (_VIDEO, "<" + _VIDEO + _END)

    def video_text(self, plan: VideoPlan) -> str:
        return f"{_END}<".join(f"{time:.1f} seconds>{_START}{_VIDEO}" for time in plan.times)

    def _make_transform(self, checkpoint: Checkpoint, found: dict[str, Any]) -> QwenPatchify:
        saved = checkpoint.video_settings
        check_plain_pipeline(saved)
        size = saved.get("size") or {"shortest_edge": 131072, "longest_edge": 786432}  # HF's class's
        return Qwen3Patchify(
            # Where the image processor's file is silent, HF takes Qwen2-VL's values.
            **vars(QwenPatchify(**found)) | {"max_video_pixels": size["longest_edge"]},
            min_video_pixels=size["shortest_edge"],
            capped_frame_tokens=saved.get("max_video_tokens", 768) if saved.get("cap_pixels_per_frame") else None,
        )

    def _blocks(self, plan: MediaPlan) -> list[tuple[int, ImagePlan, list[int]]]:
        return [(start, plan.step, [0]) for start in plan.step_starts]


def _generation(checkpoint: Checkpoint) -> str | None:
    return checkpoint.model_type or checkpoint.processor_class


def _is_qwen_vl(checkpoint: Checkpoint) -> bool:
    model_type = checkpoint.model_type or "qwen"
    later = model_type.startswith("qwen") and checkpoint.processor_class in _PROCESSORS
    return (later or model_type.removesuffix("_moe") in _MODEL_TYPES) and not Family.serves(checkpoint)
