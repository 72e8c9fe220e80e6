"""InternVL, in its Hugging Face form and in its original one.

The transform comes first, with tiles and frame sampling. Then the families, with prompts, tokens and keys.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data.chat import Markup
from vlm_data.checkpoint import Checkpoint
from vlm_data.conversation import Kind, Options
from vlm_data.errors import DataError, require_positive
from vlm_data.families.base import Family
from vlm_data.grounding import Notation
from vlm_data.media.image import ImageInput, ProbedImage, decode
from vlm_data.media.pixels import cut_squares, resize
from vlm_data.media.video import VideoInput
from vlm_data.transforms.base import Joined, check_plain_pipeline
from vlm_data.transforms.plans import ImagePlan, MediaPlan, VideoPlan
from vlm_data.transforms.video import MediaTransform
from vlm_data.work import Tower

MAX_TILES = 256
_DETAIL_TILES = {"low": 6, "medium": 12, "high": 24}
_MOST_STRETCH = 1.51  # what the original rule does to a 3:2 photo on one tile
_START, _CONTEXT, _END = "<img>", "<IMG_CONTEXT>", "</img>"

# The original models were trained on these exact strings.
_SYSTEM_A = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
_SYSTEM_B = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)
_PROMPTS = {  # header, separator, default system message
    "internlm2-chat": ("<|im_start|>{}\n", "<|im_end|>", _SYSTEM_A),
    "Hermes-2": ("<|im_start|>{}\n", "<|im_end|>", _SYSTEM_A),
    "phi3-chat": ("<|{}|>\n", "<|end|>", _SYSTEM_A),
    "internvl2_5": ("<|im_start|>{}\n", "<|im_end|>\n", _SYSTEM_B),
}
_ORIGINAL_TEMPLATE = """
{{- own_bos }}
{%- if messages[0]["role"] != "system" %}{{ headers["system"] + system + separator }}{% endif %}
{%- for message in messages %}
    {{- headers[message["role"]] }}
    {%- for part in ([{"text": message["content"]}] if message["content"] is string else message["content"]) %}
        {%- if "text" in part %}{{ part["text"] }}
        {%- else %}{{ ("<video>" if part["type"] == "video" else "<IMG_CONTEXT>") + ("" if part["tagged"] else "\\n") }}
        {%- endif %}
    {%- endfor %}
    {{- separator }}
{%- endfor %}
{%- if add_generation_prompt %}{{ headers["assistant"] }}{% endif %}"""


@dataclass(frozen=True, kw_only=True)
class InternVLTiling(MediaTransform):
    """An image to float32 [tiles, 3, tile_size, tile_size], row by row, with the thumbnail last."""

    min_tiles: int = 1
    max_tiles: int = 12  # not counting the thumbnail
    tile_size: int = 448
    use_thumbnail: bool = True
    dynamic: bool = True  # False: always one tile, whatever an image asks for
    tokens_per_tile: int = 256
    min_frames: int = 8  # these two are the original trainer's
    max_frames: int = 32
    frame_prefix: str = "Frame{}: "  # the text before each frame of a video, around its number
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.frame_prefix, str) or self.frame_prefix.count("{}") != 1:
            raise ValueError(f'frame_prefix must hold one "{{}}", as "Frame{{}}: " does, not {self.frame_prefix!r}.')
        require_positive(min_tiles=self.min_tiles, max_tiles=self.max_tiles, tile_size=self.tile_size)
        if not self.min_tiles <= self.max_tiles <= MAX_TILES:
            raise ValueError(f"max_tiles must be from min_tiles ({self.min_tiles}) to {MAX_TILES}.")

    def __call__(
        self, image: ImageInput, *, max_dynamic_patch: int | None = None, detail: str | None = None
    ) -> torch.Tensor:
        """`detail` is "low", "medium" or "high": at most 6, 12 or 24 tiles."""
        return self._transform(image, {"max_dynamic_patch": max_dynamic_patch, "detail": detail})[0]

    def video(self, video: VideoInput, **options: Any) -> torch.Tensor:
        """One tile a frame. `options` are those of a video in a record."""
        return self._transform_video(video, options)[0]

    @property
    def cell_side(self) -> int:
        return self.tile_size

    @property
    def finished_cell_shape(self) -> tuple[int, ...]:
        return (3, self.tile_size, self.tile_size)

    def plan(self, height: int, width: int, options: Options) -> ImagePlan:
        most = _DETAIL_TILES[options["detail"]] if "detail" in options else self.max_tiles
        most = options.get("max_dynamic_patch", most) if self.dynamic else 1
        if most > MAX_TILES:
            raise DataError(f'"max_dynamic_patch" is {most}, over the limit of {MAX_TILES}.')
        best, best_gap = (1, 1), float("inf")
        for columns, rows in _candidate_grids(min(self.min_tiles, most), most):
            gap = abs(width / height - columns / rows)
            # A tie goes to the larger canvas only if the image would cover more than half of it.
            if gap < best_gap or (gap == best_gap and 2 * width * height > rows * columns * self.tile_size**2):
                best, best_gap = (rows, columns), gap
        return self._from_grid(*best)

    def settings_for_tiles(self, most: int) -> dict[str, int]:
        return {"min_tiles": min(self.min_tiles, most), "max_tiles": most} if self.dynamic else {}

    def plan_frame(self, height: int, width: int, frames: int, options: Options) -> ImagePlan:
        return self._from_grid(1, 1)

    def spread(self, total: int, count: int) -> NDArray[np.float64]:
        """The middle of each of `count` equal parts, in HF's float32."""
        part = total / count
        return torch.arange(part / 2, total, part, dtype=torch.float32, device="cpu").floor().double().numpy()

    def smaller_plans(self, height: int, width: int, plan: ImagePlan) -> Iterator[ImagePlan]:
        fewer = plan.rows * plan.columns - 1
        for most in range(fewer, 0, -1):
            yield self.plan(height, width, {"max_dynamic_patch": most})
        # Those alone leave gaps: a 3:2 photo goes from six tiles straight to one.
        stretches = {
            (rows, columns): abs(math.log(columns * height / (rows * width)))
            for columns, rows in _candidate_grids(1, fewer)
        }
        for grid in sorted(stretches, key=stretches.__getitem__):
            if stretches[grid] <= math.log(_MOST_STRETCH):
                yield self._from_grid(*grid)

    def cut(self, image: ProbedImage, plan: ImagePlan, out: NDArray[np.uint8]) -> None:
        side, pixels = self.tile_size, decode(image)
        in_grid = plan.rows * plan.columns
        cut_squares(resize(pixels, image.orientation, plan.rows * side, plan.columns * side), 1, out[:in_grid])
        if plan.cells > in_grid:
            cut_squares(resize(pixels, image.orientation, side, side), 1, out[in_grid:])

    def join(self, cells: NDArray[np.uint8], plan: ImagePlan) -> list[Joined]:
        rows, columns, tiles = plan.rows, plan.columns, cells.transpose(0, 2, 3, 1)
        canvas = np.vstack([np.hstack(list(tiles[row * columns : (row + 1) * columns])) for row in range(rows)])
        thumbnails = [Joined(tile, 1, 1, "its thumbnail") for tile in tiles[rows * columns :]]
        return [Joined(canvas, rows, columns, f"{columns}x{rows} tiles"), *thumbnails]

    def _from_grid(self, rows: int, columns: int) -> ImagePlan:
        tiles = rows * columns + (self.use_thumbnail and rows * columns > 1)
        return ImagePlan(rows, columns, tiles, tiles * self.tokens_per_tile)


@cache
def _candidate_grids(least: int, most: int) -> list[tuple[int, int]]:
    """(columns, rows), fewest tiles first."""
    counts = range(least, most + 1)
    return [(columns, tiles // columns) for tiles in counts for columns in range(1, tiles + 1) if tiles % columns == 0]


class InternVL(Family):
    settings = ("min_tiles", "max_tiles", "fps", "max_frames", "frame_prefix", "video_backend")
    image_token = video_token = _CONTEXT
    control_tokens = (_START, _CONTEXT, _END)
    media_text: ClassVar[Mapping[Kind, str]] = {"image": _CONTEXT, "video": "<video>"}
    dummy_texts = (_CONTEXT,)
    box_markup = Notation(
        "<ref>{}</ref>", "<box>[[{}, {}, {}, {}]]</box>", "<box>[[{}, {}]]</box>", ("]</box>", "<box>[", ", ")
    )
    transform: InternVLTiling

    def __init__(self, checkpoint: Checkpoint) -> None:
        found = {key: value for key, value in self._read_tiling(checkpoint).items() if value is not None}
        self.transform = InternVLTiling(**found)
        self.dummy_plan = ImagePlan(1, 1, 1, self.transform.tokens_per_tile)

    def apply(self, settings: Mapping[str, Any]) -> None:
        if settings.keys() & {"min_tiles", "max_tiles"} and not self.transform.dynamic:
            raise ValueError("This checkpoint has tiling switched off, so tile limits cannot apply.")
        super().apply(settings)

    @property
    def markup(self) -> Markup:
        # The first prefix may share a token with the text before it, so it is tokenised with that text.
        image = _START + _CONTEXT + _END
        return (_CONTEXT, image), ("<video>", self._prefix(1) + image)

    def video_text(self, plan: VideoPlan) -> str:
        later = (f"{_END}\n{self._prefix(number)}{_START}{_CONTEXT}" for number in range(2, plan.steps + 1))
        return _CONTEXT + "".join(later)

    def tower(self, vision_config: Mapping[str, Any]) -> Tower:
        width, layers = vision_config.get("hidden_size", 1024), vision_config.get("num_hidden_layers", 24)
        return Tower(width, layers, patches_per_cell=(self.transform.tile_size // 14) ** 2, whole_image_layers=0)

    @classmethod
    def serves(cls, checkpoint: Checkpoint) -> bool:
        return (checkpoint.model_type or checkpoint.processor_class) in ("internvl", "InternVLProcessor")

    def hf_image_options(self) -> dict[str, Any]:
        tiling = self.transform
        return {"min_patches": tiling.min_tiles, "max_patches": tiling.max_tiles, "crop_to_patches": tiling.dynamic}

    def _prefix(self, number: int) -> str:
        return self.transform.frame_prefix.replace("{}", str(number))

    def _read_tiling(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Frames take the images' size and colours: the video processor's file is absent or wrong in releases."""
        saved = checkpoint.image_settings
        size = saved.get("size") or {}
        if not size.get("height") or size["height"] != size.get("width"):
            raise ValueError(f"{checkpoint.name} needs a preprocessor_config.json with a square tile size.")
        check_plain_pipeline(saved)
        return {
            "tile_size": size["height"],
            "min_tiles": saved.get("min_patches"),
            "max_tiles": saved.get("max_patches"),
            # HF's processor overrides the image processor's flag, unless the user set it when loading.
            "dynamic": checkpoint.tokenizer_settings.get("crop_to_patches"),
            "tokens_per_tile": (checkpoint.config | checkpoint.processor_settings).get("image_seq_length"),
            "mean": saved.get("image_mean"),
            "std": saved.get("image_std"),
        }


class OriginalInternVL(InternVL):
    """`InternVLChatModel`: its forward() always wants pixels, and takes no key that it does not name."""

    takes_extra_keys = False
    needs_pixels = True
    dummy_texts = ("",)  # `image_flags` tells the model to drop the tile

    @classmethod
    def serves(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.model_type == "internvl_chat"

    def chat_template(self, checkpoint: Checkpoint) -> str:
        """The prompt that `model.chat` builds, which is not the tokenizer's."""
        name = checkpoint.config.get("template")
        if name not in _PROMPTS:
            raise ValueError(f"{checkpoint.name} names the template {name!r}. Known ones: {', '.join(_PROMPTS)}.")
        header, separator, system = _PROMPTS[name]
        headers = {role: header.format(role) for role in ("system", "user", "assistant")}
        values = json.dumps([headers, separator, system], ensure_ascii=False)
        return f"{{% set headers, separator, system = {values} %}}{_ORIGINAL_TEMPLATE}"

    def hf_image_options(self) -> dict[str, Any]:
        raise ValueError("The original InternVL has no Hugging Face processor. Compare with the model's -hf form.")

    def media_inputs(self, plans: Sequence[MediaPlan], has_dummy: bool) -> dict[str, torch.Tensor]:
        flags = np.ones(sum(plan.cells for plan in plans), np.int64)
        flags[-1] = not has_dummy
        return {"image_flags": torch.from_numpy(flags)}

    def _read_tiling(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """From config.json alone: the preprocessor_config.json beside it is a leftover that the model ignores."""
        config, vision = checkpoint.config, checkpoint.config["vision_config"]
        side = config.get("force_image_size") or vision["image_size"]
        return {  # the fallbacks are those of the original config class
            "tile_size": side,
            "frame_prefix": "Frame-{}: ",  # its pretraining and fine-tuning scripts'
            "min_tiles": config.get("min_dynamic_patch", 1),
            "max_tiles": config.get("max_dynamic_patch", 6),
            "dynamic": config.get("dynamic_image_size", False),
            "use_thumbnail": config.get("use_thumbnail", False),
            "tokens_per_tile": int((side // vision["patch_size"]) ** 2 * config.get("downsample_ratio", 0.5) ** 2),
        }
