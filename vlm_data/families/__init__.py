"""Model families, one file each. Nothing outside a family's file asks which one it is serving."""

from vlm_data.checkpoint import Checkpoint
from vlm_data.families.base import Family
from vlm_data.families.internvl import InternVL, OriginalInternVL
from vlm_data.families.qwen import Qwen3VL, Qwen25VL, QwenVL

_FAMILIES = (Qwen3VL, Qwen25VL, QwenVL, InternVL, OriginalInternVL, Family)


def is_vision_model(checkpoint: Checkpoint) -> bool:
    return any(family.serves(checkpoint) for family in _FAMILIES if family is not Family)


def pick_family(checkpoint: Checkpoint) -> type[Family]:
    for family in _FAMILIES:
        if family.serves(checkpoint):
            return family
    raise ValueError(
        f"{checkpoint.name} is a {checkpoint.model_type or checkpoint.processor_class!r} model, which is not "
        "supported. vlm_data serves Qwen-VL, InternVL and text-only chat models."
    )
