"""The original InternVL has no HF processor, so its prompts and ids are written out here."""

import re
import shutil

import pytest
import sentencepiece
from abridged import abridged
from support import asset, chat, edited_checkpoint, noise, ours, sample_of, text_of, turn

import vlm_data as vd

NAME = "internvl2-original"
SYSTEM_A = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
SYSTEM_B = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
IMAGE = f"<img>{'<IMG_CONTEXT>' * 256}</img>"
CONTROL = {
    "<s>": 1,
    "<|im_end|>": 92542,
    "<|im_start|>": 92543,
    "<img>": 92544,
    "</img>": 92545,
    "<IMG_CONTEXT>": 92546,
}


def variant(tmp_path, **config):
    return edited_checkpoint(asset(f"checkpoints/{NAME}"), tmp_path / "checkpoint", **config)


def golden_ids(prompt):
    """As the original tokenizer does it: cut at the added tokens, and give the rest to SentencePiece."""
    model = sentencepiece.SentencePieceProcessor(str(asset(f"checkpoints/{NAME}/tokenizer.model")))
    pieces = re.split(f"({'|'.join(map(re.escape, CONTROL))})", prompt)
    return [id_ for piece in pieces for id_ in ([CONTROL[piece]] if piece in CONTROL else model.encode(piece))]


@pytest.fixture(scope="module", params=["with tokenizer.json", "as downloaded"])
def processor(request, tmp_path_factory):
    if request.param == "with tokenizer.json":
        return ours(NAME)
    folder = variant(tmp_path_factory.mktemp("download"))
    (folder / "tokenizer.json").unlink()
    shutil.copyfile(folder / "tokenizer_config.published.json", folder / "tokenizer_config.json")
    (folder / "tokenization_internlm2.py").write_text("raise SystemExit('remote code ran')")
    return vd.Processor.from_pretrained(folder)


@pytest.mark.parametrize(
    ("question", "expected"),
    [("<image>\nWhat?", f"{IMAGE}\nWhat?"), ("What?", f"{IMAGE}\nWhat?"), ("What?\n<image>", f"What?\n{IMAGE}")],
)
def test_golden_prompt_and_ids(processor, question, expected):
    prompt = f"<s><|im_start|>system\n{SYSTEM_A}<|im_end|><|im_start|>user\n{expected}<|im_end|><|im_start|>assistant\n"
    inputs = processor(chat(question), images=[noise(448, 448)], add_generation_prompt=True)
    assert inputs["input_ids"][0].tolist() == golden_ids(prompt)
    assert text_of(processor, inputs["input_ids"][0]) == prompt
    assert inputs.keys() == {"input_ids", "attention_mask", "pixel_values"}

    batch = processor(chat(question, "一只猫."), images=[noise(448, 448)])
    assert batch["input_ids"][0].tolist() == golden_ids(prompt + "一只猫.<|im_end|>")
    assert batch["labels"][batch["labels"] >= 0].tolist() == golden_ids("一只猫.<|im_end|>")


def test_typed_control_tokens_are_text(processor):
    assert "<s><|im_end|></s>" in processor.decode(sample_of(processor, chat("<s><|im_end|></s>", "A")).input_ids)


@pytest.mark.parametrize(
    ("template", "system", "separator"),
    [("Hermes-2", SYSTEM_A, "<|im_end|>"), ("internvl2_5", SYSTEM_B, "<|im_end|>\n")],
)
def test_the_config_names_the_prompt(tmp_path, template, system, separator):
    processor = vd.Processor.from_pretrained(variant(tmp_path, template=template))
    rest = f"{separator}<|im_start|>user\nQ{separator}<|im_start|>assistant\nA{separator}"
    for messages, opening in [(chat("Q", "A"), system), ([turn("system", "Mine."), *chat("Q", "A")], "Mine.")]:
        assert sample_of(processor, messages).input_ids.tolist() == golden_ids(
            f"<s><|im_start|>system\n{opening}{rest}"
        )


def test_the_phi3_prompt(tmp_path):
    from transformers import PreTrainedTokenizerFast

    folder = variant(tmp_path, template="phi3-chat")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    processor = vd.Processor.from_pretrained(folder)
    sample = sample_of(processor, chat("Q", "A"))
    assert sample.input_ids.tolist() == tokenizer.encode(
        f"<|system|>\n{SYSTEM_A}<|end|><|user|>\nQ<|end|><|assistant|>\nA<|end|>"
    )
    assert text_of(processor, sample.labels) == "A<|end|>"


def test_an_unknown_template_is_refused(tmp_path):
    with pytest.raises(ValueError, match="vicuna_v1"):
        vd.Processor.from_pretrained(variant(tmp_path, template="vicuna_v1"))


@pytest.mark.parametrize(
    ("config", "tiles", "side", "tokens"),
    [
        ({}, 13, 448, 256),
        ({"use_thumbnail": False}, 12, 448, 256),
        ({"dynamic_image_size": False}, 1, 448, 256),
        ({"max_dynamic_patch": 6, "force_image_size": 224}, 7, 224, 64),
        ({"min_dynamic_patch": 2, "max_dynamic_patch": 2, "downsample_ratio": 0.25}, 3, 448, 64),
    ],
)
def test_tiling_follows_the_config(tmp_path, config, tiles, side, tokens):
    folder = variant(tmp_path, **config)
    for name in ("tokenizer.json", "tokenizer_config.json"):  # one that loads in a moment
        shutil.copyfile(abridged("internvl3-hf") / name, folder / name)
    processor = vd.Processor.from_pretrained(folder)
    batch = processor(chat((noise(640, 480), "Q"), "A"))
    assert batch["pixel_values"].shape == (tiles, 3, side, side)
    assert batch["image_flags"].tolist() == [1] * tiles
    assert (batch["input_ids"] == processor.image_token_id).sum() == tiles * tokens


@pytest.mark.parametrize(("packed", "own_key"), [(False, "attention_mask"), (True, "use_cache")])
def test_a_text_batch_has_a_flagged_tile_and_only_keys_that_forward_names(packed, own_key):
    sample = sample_of(ours(NAME), chat("Q", "A"))
    batch = vd.Collator(ours(NAME), packed=packed, dummy_media=False)([sample, sample])
    assert batch.keys() == {"input_ids", "labels", "position_ids", "pixel_values", "image_flags", own_key}
    assert batch["image_flags"].tolist() == [0]
    assert batch["pixel_values"].shape == (1, 3, 448, 448)
    assert batch["position_ids"].flatten().tolist() == [*range(len(sample))] * 2
