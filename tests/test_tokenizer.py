"""The faster engine and the SentencePiece conversion, against their references."""

import json
import multiprocessing
import sys

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from support import asset, ours, theirs

from vlm_data.sentencepiece_model import load_sentencepiece
from vlm_data.tokenizer import MARK

ONE_PER_SPLIT_PATTERN = ["qwen2.5-vl", "qwen3.5"]


def engines(name):
    tokenizer = ours(name)._tokenizer
    assert type(tokenizer._engine).__module__ != "tokenizers"
    return tokenizer, theirs(name).tokenizer.backend_tokenizer


def prose():
    return [path.read_text("utf-8")[:200_000] for path in sorted(asset("data/text").iterdir())]


@pytest.mark.parametrize("name", ONE_PER_SPLIT_PATTERN)
def test_the_fast_engine_equals_tokenizers_on_every_character_and_on_prose(name):
    fast, reference = engines(name)
    characters = [chr(code) for code in (*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200))]
    probes = [f"a{c}b {c}{c}'s 1{c}\u0323\n" for c in characters]
    texts = ["".join(probes[start : start + 500]) for start in range(0, len(probes), 500)] + prose()
    for text, expected in zip(texts, reference.encode_batch_fast(texts, add_special_tokens=False), strict=True):
        assert fast.encode(text) == expected.ids


@pytest.mark.parametrize("name", ONE_PER_SPLIT_PATTERN)
@settings(max_examples=400)
@given(
    st.lists(st.text(max_size=5) | st.sampled_from([" ", "\n", "\r", "'S", "'ll", "12", "<|im_end|>", "<tool_call>"]))
)
def test_the_fast_engine_equals_tokenizers_on_any_text(name, pieces):
    fast, reference = engines(name)
    text = "".join(pieces).replace(MARK, "")
    assert fast.encode(text) == reference.encode(text, add_special_tokens=False).ids


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("name", ONE_PER_SPLIT_PATTERN)
def test_a_long_text_in_the_parent_does_not_hang_a_forked_worker(name):
    fast, _ = engines(name)
    text = "".join(prose())
    fast.encode(text)
    child = multiprocessing.get_context("fork").Process(target=fast.encode, args=(text[1:],), daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_the_converted_sentencepiece_model_equals_the_library():
    folder = asset("checkpoints/internvl2-original")
    settings = json.loads((folder / "tokenizer_config.published.json").read_text())
    converted = load_sentencepiece(folder / "tokenizer.model", settings)
    reference = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    code = asset("data/conversations/llama_factory/glaive_toolcall_zh_demo.json").read_text("utf-8")[:50_000]
    for text in [*(text[:50_000] for text in prose()), code, "  two  spaces\t\n\n🙂 \uff45——……", " " * 70 + "x"]:
        ids = converted.encode(text, add_special_tokens=False)
        assert ids == reference.encode(text)
        assert converted.decode(ids) == text
