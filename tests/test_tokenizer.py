"""The faster engine and the SentencePiece conversion, against their references."""

import json
import multiprocessing
import sys
from functools import cache
from itertools import product

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import asset, ours, theirs
from tokenizers import normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from vlm_data.checkpoint import Checkpoint
from vlm_data.escape import MARK, ChatTokenizer
from vlm_data.sentencepiece_model import load_sentencepiece
from vlm_data.tokenizer import Tokenizer

GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
OTHER_SPLITS = {
    "gpt2": GPT2,
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2]),
    "llama3": pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(LLAMA3), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    ),
}
ONE_PER_SPLIT_PATTERN = ["qwen2.5-vl", "qwen3.5", "internvl2-original", "llama2", *OTHER_SPLITS]


def internlm():
    return Checkpoint.load(asset("checkpoints/internvl2-original")).load_tokenizer().backend_tokenizer


@cache
def engines(name):
    """Other models' splits get Qwen's merges, which reach across more kinds of character than their own do."""
    if name in OTHER_SPLITS:
        spec = json.loads(asset("checkpoints/qwen3/tokenizer.json").read_text("utf-8"))
        spec["model"]["ignore_merges"] = name == "llama3"
        for first, second in product([*"0123456789", "12"], "0123456789"):  # Qwen itself joins no digits
            spec["model"]["vocab"][first + second] = len(spec["model"]["vocab"])
            spec["model"]["merges"].append([first, second])
        reference = tokenizers.Tokenizer.from_str(json.dumps(spec | {"normalizer": None}))
        reference.pre_tokenizer = OTHER_SPLITS[name]
        reference.add_tokens(["my token", "e\u0301"])
        tokenizer = Tokenizer(reference)
    elif name == "internvl2-original":
        tokenizer, reference = ours(name).tokenizer, internlm()
    elif name == "llama2":
        reference = internlm()
        reference.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        reference.add_tokens(["my token"])
        tokenizer = ChatTokenizer(PreTrainedTokenizerFast(tokenizer_object=reference), "", ())
    else:
        tokenizer, reference = ours(name).tokenizer, theirs(name).tokenizer.backend_tokenizer
    assert type(tokenizer._engine).__module__ != "tokenizers"
    return tokenizer, reference


def prose():
    return [path.read_text("utf-8")[:200_000] for path in sorted(asset("data/text").iterdir())]


@pytest.mark.parametrize("name", ONE_PER_SPLIT_PATTERN)
def test_the_fast_engine_equals_tokenizers_on_every_character_and_on_prose(name):
    fast, reference = engines(name)
    characters = [chr(code) for code in (*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200))]
    probes = [f"a{c}b {c}{c}'s 1{c}\u0323\n" for c in characters]
    texts = ["".join(probes[start : start + 500]) for start in range(0, len(probes), 500)] + prose()
    ids, bounds = fast.encode_many(texts)
    for number, expected in enumerate(reference.encode_batch_fast(texts, add_special_tokens=False)):
        assert fast.encode(texts[number]) == ids[bounds[number] : bounds[number + 1]].tolist() == expected.ids


@pytest.mark.parametrize("name", ONE_PER_SPLIT_PATTERN)
@settings(max_examples=400)
@given(
    st.lists(
        st.text(max_size=5)
        | st.sampled_from(
            [" ", "\n", "\r", "▁", "<s>", "'S", "'ll", "12", "<|im_end|>", "<tool_call>", "my token", "e\u0301"]
        )
    )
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
    fast.encode_many(prose())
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
