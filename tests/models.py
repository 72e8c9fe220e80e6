"""Tiny random-init instances of the real model classes, and conversations for them."""

import json
from functools import cache

import torch
from abridged import abridged
from support import QWEN_VL, chat, noise, ours, video
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SMALL_TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def processor_for(name, **settings):
    """The one that goes with `tiny_model(name)`."""
    return ours(name if name == "internvl2-original" else abridged(name), **settings)  # that has no such model


@cache
def tiny_model(name):
    config = json.loads((abridged(name) / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(SMALL_TEXT, num_key_value_heads=1, head_dim=16, initializer_range=0.2)
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if "mrope_section" in rope:
        rope.update(mrope_section=[2, 3, 3], **({"partial_rotary_factor": 1.0} if name == "qwen3.5" else {}))
    if name == "qwen3.5":
        text.update(layer_types=["linear_attention", "full_attention"], linear_key_head_dim=8, linear_value_head_dim=8)
    vision = config.get("vision_config", {})
    if name in QWEN_VL:
        vision.update(depth=2, hidden_size=32, num_heads=2, intermediate_size=32, out_hidden_size=32, embed_dim=32)
        vision.update(fullatt_block_indexes=[1], deepstack_visual_indexes=[0] * (name == "qwen3-vl"))
    else:
        vision.update(SMALL_TEXT)
    torch.manual_seed(0)
    model_class = AutoModelForCausalLM if name == "qwen3" else AutoModelForImageTextToText
    return model_class.from_config(AutoConfig.for_model(**config), dtype=torch.float32).eval()


def frames(count, **options):
    return video([noise(70, 130, seed) for seed in range(count)], min_pixels=64 * 64, **options)


def conversations(name):
    text_only = chat("No picture, one turn.", "Fine.")
    if name == "qwen3":
        return [chat("One", "A.", "Two", "B, at length."), text_only]
    if name == "internvl3-hf":  # a tile is 256 tokens, and logits are large
        return [text_only, chat((noise(60, 60), "What?"), "Noise."), chat((frames(2), noise(50, 50)), "Both.")]
    return [
        chat((noise(120, 70), "What?"), "Noise.", "Sure?", "Yes."),
        text_only,
        chat(("First ", noise(60, 150, 1), noise(90, 90, 2), " and last"), "Alike."),
        chat((frames(7, fps=0.7), "then", noise(60, 60), frames(2)), "All kinds."),
    ]
