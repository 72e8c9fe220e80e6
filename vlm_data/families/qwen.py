"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL, and the later Qwen models that share their processor."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data.chat import Markup
from vlm_data.checkpoint import Checkpoint
from vlm_data.conversation import Kind
from vlm_data.families.base import Family
from vlm_data.grounding import Notation, Size
from vlm_data.transforms.base import check_plain_pipeline
from vlm_data.transforms.plans import ImagePlan, MediaPlan, VideoPlan
from vlm_data.transforms.qwen import Qwen3Patchify, QwenPatchify, grids
from vlm_data.work import Tower

_PROCESSORS = ("Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor")
_MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen4", "qwen4_exp")
_START, _IMAGE, _VIDEO, _END = "<|vision_start|>", "<|image_pad|>", "<|video_pad|>", "<|vision_end|>"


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
