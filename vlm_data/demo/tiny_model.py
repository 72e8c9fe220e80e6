"""A random-init Qwen2.5-VL with a tokenizer of its own, saved as an ordinary checkpoint folder."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_CHAT_TEMPLATE = """
{%- for turn in messages %}
    {{- "<|im_start|>" + turn.role + "\\n" }}
    {%- for part in ([{"text": turn.content}] if turn.content is string else turn.content) %}
        {{- part.text if "text" in part else "<|vision_start|><|" + part.type + "_pad|><|vision_end|>" }}
    {%- endfor %}
    {{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}{% endif %}"""


def write_tiny_qwen(folder: Path, texts: Iterable[str]) -> Any:
    """Learn a vocabulary from `texts`, save the checkpoint, and return its model."""
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(
        texts, 400, new_special_tokens=["<|im_start|>", "<|im_end|>", *_VISION_TOKENS.values()], show_progress=False
    )
    tokenizer.eos_token = "<|im_end|>"
    transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor(), _CHAT_TEMPLATE
    ).save_pretrained(folder)

    config = transformers.Qwen2_5_VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "max_position_embeddings": 32768,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]},
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": tokenizer.pad_token_id,
        },
        vision_config={
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 64,
            "fullatt_block_indexes": [0],
        },
        **{name: tokenizer.convert_tokens_to_ids(token) for name, token in _VISION_TOKENS.items()},
    )
    model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    model.save_pretrained(folder)
    return model
