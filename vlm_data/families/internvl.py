"""InternVL, in its Hugging Face form and in its original one."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data.checkpoint import Checkpoint
from vlm_data.errors import DataError, require_positive
from vlm_data.families.base import Family
from vlm_data.media.image import ImageInput, ProbedImage, decode
from vlm_data.media.pixels import resize
from vlm_data.transforms import ImagePlan, ImageTransform, check_plain_pipeline
from vlm_data.work import Tower

MAX_TILES = 256
_MOST_STRETCH = 1.51  # what the original rule does to a 3:2 photo on one tile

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
        {{- part["text"] if "text" in part else "<IMG_CONTEXT>" if part["tagged"] else "<IMG_CONTEXT>\\n" }}
    {%- endfor %}
    {{- separator }}
{%- endfor %}
{%- if add_generation_prompt %}{{ headers["assistant"] }}{% endif %}"""


@dataclass(frozen=True, kw_only=True)
class InternVLTiling(ImageTransform):
    """An image to float32 [tiles, 3, tile_size, tile_size], row by row, with the thumbnail last."""

    min_tiles: int = 1
    max_tiles: int = 12  # not counting the thumbnail
    tile_size: int = 448
    use_thumbnail: bool = True
    dynamic: bool = True  # False: always one tile, whatever an image asks for
    tokens_per_tile: int = 256
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        require_positive(min_tiles=self.min_tiles, max_tiles=self.max_tiles, tile_size=self.tile_size)
        if not self.min_tiles <= self.max_tiles <= MAX_TILES:
            raise ValueError(f"max_tiles must be from min_tiles ({self.min_tiles}) to {MAX_TILES}.")

    def __call__(
        self, image: ImageInput, *, max_dynamic_patch: int | None = None, detail: str | None = None
    ) -> torch.Tensor:
        """`detail` is "low", "medium" or "high": at most 6, 12 or 24 tiles."""
        return self._transform(image, {"max_dynamic_patch": max_dynamic_patch, "detail": detail})[0]

    @property
    def cell_side(self) -> int:
        return self.tile_size

    @property
    def finished_cell_shape(self) -> tuple[int, ...]:
        return (3, self.tile_size, self.tile_size)

    def plan(self, height: int, width: int, options: Mapping[str, int]) -> ImagePlan:
        most = options.get("max_dynamic_patch", self.max_tiles) if self.dynamic else 1
        if most > MAX_TILES:
            raise DataError(f'"max_dynamic_patch" is {most}, over the limit of {MAX_TILES}.')
        best, best_gap = (1, 1), float("inf")
        for columns, rows in _candidate_grids(min(self.min_tiles, most), most):
            gap = abs(width / height - columns / rows)
            # A tie goes to the larger canvas only if the image would cover more than half of it.
            if gap < best_gap or (gap == best_gap and 2 * width * height > rows * columns * self.tile_size**2):
                best, best_gap = (rows, columns), gap
        return self._from_grid(*best)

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
        canvas = resize(pixels, image.orientation, plan.rows * side, plan.columns * side)
        ordered = canvas.reshape(plan.rows, side, plan.columns, side, 3).transpose(0, 2, 4, 1, 3)
        out[:in_grid].reshape(ordered.shape)[...] = ordered
        if plan.cells > in_grid:
            out[-1] = resize(pixels, image.orientation, side, side).transpose(2, 0, 1)

    def _from_grid(self, rows: int, columns: int) -> ImagePlan:
        tiles = rows * columns + (self.use_thumbnail and rows * columns > 1)
        return ImagePlan(rows, columns, tiles, tiles * self.tokens_per_tile)


@cache
def _candidate_grids(least: int, most: int) -> list[tuple[int, int]]:
    """(columns, rows), fewest tiles first."""
    counts = range(least, most + 1)
    return [(columns, tiles // columns) for tiles in counts for columns in range(1, tiles + 1) if tiles % columns == 0]


class InternVL(Family):
    settings = ("min_tiles", "max_tiles")
    image_token = "<IMG_CONTEXT>"
    image_brackets = ("<img>", "</img>")
    control_tokens = ("<img>", "<IMG_CONTEXT>", "</img>")
    dummy_text = "<IMG_CONTEXT>"
    transform: InternVLTiling

    def __init__(self, checkpoint: Checkpoint) -> None:
        found = {key: value for key, value in self._read_tiling(checkpoint).items() if value is not None}
        self.transform = InternVLTiling(**found)
        self.dummy_plan = ImagePlan(1, 1, 1, self.transform.tokens_per_tile)

    def apply(self, settings: Mapping[str, Any]) -> None:
        if settings and not self.transform.dynamic:
            raise ValueError("This checkpoint has tiling switched off, so tile limits cannot apply.")
        super().apply(settings)

    def tower(self, vision_config: Mapping[str, Any]) -> Tower:
        width, layers = vision_config.get("hidden_size", 1024), vision_config.get("num_hidden_layers", 24)
        return Tower(width, layers, patches_per_cell=(self.transform.tile_size // 14) ** 2, whole_image_layers=0)

    @classmethod
    def serves(cls, checkpoint: Checkpoint) -> bool:
        return (checkpoint.model_type or checkpoint.processor_class) in ("internvl", "InternVLProcessor")

    def _read_tiling(self, checkpoint: Checkpoint) -> dict[str, Any]:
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
    dummy_text = ""  # `image_flags` tells the model to drop the tile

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

    def image_inputs(self, plans: Sequence[ImagePlan], has_dummy: bool) -> dict[str, torch.Tensor]:
        flags = np.ones(sum(plan.cells for plan in plans), np.int64)
        flags[-1] = not has_dummy
        return {"image_flags": torch.from_numpy(flags)}

    def _read_tiling(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """From config.json alone: the preprocessor_config.json beside it is a leftover that the model ignores."""
        config, vision = checkpoint.config, checkpoint.config["vision_config"]
        side = config.get("force_image_size") or vision["image_size"]
        return {  # the fallbacks are those of the original config class
            "tile_size": side,
            "min_tiles": config.get("min_dynamic_patch", 1),
            "max_tiles": config.get("max_dynamic_patch", 6),
            "dynamic": config.get("dynamic_image_size", False),
            "use_thumbnail": config.get("use_thumbnail", False),
            "tokens_per_tile": int((side // vision["patch_size"]) ** 2 * config.get("downsample_ratio", 0.5) ** 2),
        }
