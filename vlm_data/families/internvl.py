"""InternVL, in its Hugging Face form and in its original one."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from vlm_data.chat import Markup
from vlm_data.checkpoint import Checkpoint
from vlm_data.conversation import Kind
from vlm_data.families.base import Family
from vlm_data.grounding import Notation
from vlm_data.transforms.base import check_plain_pipeline
from vlm_data.transforms.internvl import InternVLTiling
from vlm_data.transforms.plans import ImagePlan, MediaPlan, VideoPlan
from vlm_data.work import Tower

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
