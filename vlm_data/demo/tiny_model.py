"""Random-init models with tokenizers of their own, saved as ordinary checkpoint folders."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import save_model

_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_INTERNVL_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}
_QWEN_MEDIUM = '"<|vision_start|><|" + part.type + "_pad|><|vision_end|>"'
_INTERNVL_MEDIUM = '("<IMG_CONTEXT>" if part.type == "image" else "<video>") + "\\n"'
_CHAT_TEMPLATE = """
{%- for turn in messages %}
    {{- "<|im_start|>" + turn.role + "\\n" }}
    {%- for part in ([{"text": turn.content}] if turn.content is string else turn.content) %}
        {{- part.text if "text" in part else MEDIUM }}
    {%- endfor %}
    {{- "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}{% endif %}"""


def write_tiny_qwen(folder: Path, texts: Iterable[str]) -> Any:
    """Learn a vocabulary from `texts`, save the checkpoint, and return its model."""
    tokenizer, template = _tokenizer(texts, _VISION_TOKENS.values()), _CHAT_TEMPLATE.replace("MEDIUM", _QWEN_MEDIUM)
    transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor(), template
    ).save_pretrained(folder)

    config = transformers.Qwen2_5_VLConfig(
        text_config=_text_config(tokenizer, mrope_section=[2, 3, 3]),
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
    return _saved(transformers.Qwen2_5_VLForConditionalGeneration(config), folder)


def write_tiny_internvl(folder: Path, texts: Iterable[str]) -> Any:
    """The same for InternVL in its Hugging Face form. A tile is 56 pixels wide, and 4 tokens."""
    tokenizer = _tokenizer(texts, _INTERNVL_TOKENS.values())
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=_INTERNVL_TOKENS)
    size = {"height": 56, "width": 56}
    transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size=size, max_patches=4),
        tokenizer,
        transformers.InternVLVideoProcessor(size=size),
        image_seq_length=4,
        chat_template=_CHAT_TEMPLATE.replace("MEDIUM", _INTERNVL_MEDIUM),
    ).save_pretrained(folder)

    config = transformers.InternVLConfig(
        text_config=_text_config(tokenizer) | {"model_type": "qwen2"},
        vision_config={
            "num_hidden_layers": 1,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_attention_heads": 2,
            "image_size": 56,
        },
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    return _saved(transformers.InternVLForConditionalGeneration(config), folder)


def _saved(model: Any, folder: Path) -> Any:
    """On any rank, unlike `model.save_pretrained`."""
    model.config.save_pretrained(folder)
    save_model(model, str(folder / "model.safetensors"), {"format": "pt"})
    return model


def _tokenizer(texts: Iterable[str], media_tokens: Iterable[str]) -> Any:
    tokenizer = transformers.Qwen2Tokenizer().train_new_from_iterator(
        texts, 400, new_special_tokens=["<|im_start|>", "<|im_end|>", *media_tokens], show_progress=False
    )
    tokenizer.eos_token = "<|im_end|>"
    return tokenizer


def _text_config(tokenizer: Any, **rope: Any) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, **rope},
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
