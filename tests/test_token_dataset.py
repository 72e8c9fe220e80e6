"""Windows, and the ids that they are cut from."""

import pickle
import tracemalloc
from functools import cache

import pytest
import tokenizers
import torch
from abridged import abridged
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PROSE, asset, ours, theirs
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers
from torch.utils.data import DataLoader, Subset, default_collate
from transformers import AutoTokenizer

import vlm_data as vd
from vlm_data.text import encoding
from vlm_data.tokenizer import Tokenizer


def verdict():
    return asset("data/text/the-verdict.txt").read_text("utf-8")


@cache
def trained(kind):
    """Tokenizers of every build, each of which treats the start of a text or its spaces in its own way."""
    model, trainer = {
        "unigram": (models.Unigram(), trainers.UnigramTrainer),
        "wordpiece": (models.WordPiece(unk_token="<unk>"), trainers.WordPieceTrainer),
    }.get(kind, (models.BPE(unk_token="<unk>"), trainers.BpeTrainer))
    tokenizer = tokenizers.Tokenizer(model)
    if kind == "whole-text":  # no split at all, so merges reach across words
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind == "unigram":
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    elif kind == "wordpiece":
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefix-space")
    options = {"unk_token": "<unk>"} if kind == "unigram" else {}
    special = ["<unk>", "<s>", "</s>", "<eot>"]
    tokenizer.train_from_iterator([PROSE, *BITS], trainer(vocab_size=200, special_tokens=special, **options))
    tokenizer.add_tokens(["two words", tokenizers.AddedToken("mask", lstrip=kind != "gpt2", rstrip=kind != "gpt2")])
    own = {"whole-text": "<s> $A", "wordpiece": "<s> $A </s>"}.get(kind, "$A")
    tokenizer.post_processor = processors.TemplateProcessing(own, special_tokens=[("<s>", 1), ("</s>", 2)])
    return tokenizer


BITS = [
    *" \n,.\"'",
    "  ",
    "\n\n",
    "'s",
    "12345",
    "-" * 150,
    "\u093e",
    "e",
    "\u0301",
    "中文，",
    "two words",
    "mask",
    "<eot>",
    " " * 90,
]
KINDS = ["gpt2", "prefix-space", "whole-text", "unigram", "wordpiece"]


def test_the_reference_case():
    folder = asset("checkpoints/qwen3")
    dataset, ids = vd.TokenDataset(verdict(), folder, 512, 256), theirs("qwen3").encode(verdict())
    assert (len(ids), len(dataset)) == (4943, 18)
    for number, (inputs, targets) in enumerate(dataset):
        assert inputs.dtype == targets.dtype == torch.int64
        assert (inputs.tolist(), targets.tolist()) == (ids[256 * number :][:512], ids[256 * number + 1 :][:512])
    batches = list(DataLoader(Subset(dataset, range(17)), batch_size=6, shuffle=True, num_workers=2))
    assert [tuple(inputs.shape) for inputs, _ in batches] == [(6, 512), (6, 512), (5, 512)]


@given(st.integers(1, 50), st.integers(1, 70), st.booleans(), st.integers(-80, 80), st.integers(-80, 80))
def test_windows_start_at_every_stride_below_tokens_minus_max_length(length, stride, score_once, start, end):
    ids = trained("gpt2").encode(PROSE).ids
    dataset = vd.TokenDataset(PROSE, trained("gpt2"), length, stride, score_once=score_once)
    expected, scored = [], set()
    for first in range(0, len(ids) - length, stride):
        places = range(first + 1, first + length + 1)
        expected.append([ids[first : first + length], [-100 if at in scored else ids[at] for at in places]])
        scored.update(places if score_once else ())
    assert [[part.tolist() for part in item] for item in dataset] == expected
    assert [part.tolist() for part in dataset[-len(dataset)]] == expected[0]
    assert torch.stack(dataset.get_batch(start, end), 1).tolist() == expected[start:end]
    assert [row for batch in DataLoader(dataset, 7) for row in torch.stack(batch, 1).tolist()] == expected


@pytest.mark.parametrize("how", ["same", "sliced"])
def test_a_users_own_collate_function_or_subclass_gets_plain_items(how):
    class Reversed(vd.TokenDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[::-1]

    def collate(items):
        items.sort(key=len)
        items.reverse()
        return default_collate(items) if how == "same" else default_collate(items[:1] + list(items[1:]))

    dataset, flipped = (kind(PROSE, trained("gpt2"), 8, 3) for kind in (vd.TokenDataset, Reversed))
    expected = list(dataset.get_batch(0, 5))
    torch.testing.assert_close(next(iter(DataLoader(dataset, 5, collate_fn=collate))), [x.flip(0) for x in expected])
    torch.testing.assert_close(next(iter(DataLoader(flipped, 5))), expected[::-1])


def test_a_text_of_at_most_max_length_tokens_is_refused_with_both_numbers():
    count = len(trained("gpt2").encode(PROSE))
    assert len(vd.TokenDataset(PROSE, trained("gpt2"), count - 1, 1)) == 1
    for length in (count, count + 7):
        with pytest.raises(vd.DataError, match=rf"has {count} tokens.*max_length, {length}"):
            vd.TokenDataset(PROSE, trained("gpt2"), length, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stride": 0}, "stride must be"),
        ({"max_length": 2.5}, "max_length must be"),
        ({"text": ""}, "has 0 tokens"),
        ({"text": b"bytes"}, "use from_files"),
        ({"text": ["a", None], "eos_token": "<eot>"}, r"data\[1\]: it is NoneType"),
        ({"text": "a\ud83d"}, "surrogate"),
        ({"text": [PROSE, PROSE]}, "Give eos_token"),
        ({"isolate_documents": True}, "Give eos_token"),
        ({"eos_token": "no such token"}, "not one token"),
        ({"eos_token": 10**6}, "not one token"),
        ({"tokenizer": str.split}, "fast tokenizer"),
        ({"tokenizer": __file__}, "not a tokenizer.json"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        vd.TokenDataset(**{"text": PROSE, "tokenizer": trained("gpt2"), "max_length": 4, "stride": 2} | arguments)


def test_tokens_are_stored_once_whatever_the_stride_and_items_cannot_change_them():
    tracemalloc.start()
    dataset = vd.TokenDataset(PROSE * 100, trained("gpt2"), 2048, 1)
    first = dataset[0][0].clone()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert max(held, len(pickle.dumps(dataset))) < 2 * len(dataset.tokens) + 200_000
    inputs, targets = dataset[0]
    targets.fill_(-100)
    assert torch.equal(inputs, first) and torch.equal(dataset[0][0], first)


@pytest.mark.parametrize("name", ["qwen3", "qwen2.5-vl", "internvl3-hf"])
def test_every_way_to_name_a_tokenizer_gives_hfs_ids(name):
    folder, text = abridged(name), f"{PROSE}<|endoftext|> 中文\ufdd0\ufdd1 <|im_start|>"
    hf = AutoTokenizer.from_pretrained(folder)
    datasets = [vd.TokenDataset(text, given, 8, 8) for given in (hf, str(folder / "tokenizer.json"), ours(folder))]
    for dataset in datasets:
        assert dataset.tokens.tolist() == hf.encode(text)
        assert dataset.vocabulary.agrees_with(datasets[0].vocabulary)
    assert hf.convert_tokens_to_ids("<|endoftext|>") in datasets[0].tokens


def test_a_sentencepiece_checkpoint_gets_its_bos_for_each_document():
    processor = ours("internvl2-original")
    tokens = vd.TokenDataset(["One text.", "", "Two"], processor, 2, 1).tokens
    assert processor.decode(tokens, skip_special_tokens=False) == "<s>One text.</s><s>Two"


def test_a_folder_with_only_a_tokenizer_works_and_its_limits_do_not_apply(tmp_path, demo):
    hf = AutoTokenizer.from_pretrained(demo / "model")
    expected = hf.encode(PROSE)
    hf(PROSE, truncation=True, padding="max_length", max_length=9)  # leaves these set in its backend
    hf.save_pretrained(tmp_path)
    for given_tokenizer in (hf, hf.backend_tokenizer, tmp_path, tmp_path / "tokenizer.json"):
        assert vd.TokenDataset(PROSE, given_tokenizer, 8, 8).tokens.tolist() == expected


def in_small_pieces(documents, tokenizer, eos_id, piece):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_PIECE": piece, "_BATCH": 5 * piece, "_RETRY_AFTER": 1}.items():
            patch.setattr(encoding, name, value)
        encoder = encoding.Encoder(tokenizer, eos_id)
        return [id_ for ids in encoder.encode(documents) for id_ in ids.tolist()]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=120)
@given(
    st.lists(st.lists(st.sampled_from([*BITS, *PROSE.split(",")]), min_size=1, max_size=60), min_size=1, max_size=3),
    st.integers(1, 99),
)
def test_ids_equal_those_of_whole_documents_wherever_they_are_cut(kind, documents, piece):
    reference, documents = trained(kind), list(map("".join, documents))
    expected = [id_ for document in documents for id_ in (3, *reference.encode(document).ids)][1:]
    assert in_small_pieces(documents, Tokenizer(reference), 3, piece) == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "internvl2-original"])
def test_real_books_in_small_pieces_give_the_ids_of_whole_ones(name):
    tokenizer = ours(name).tokenizer
    for path in [*asset("data/text").iterdir(), asset("data/conversations/llama_factory/glaive_toolcall_zh_demo.json")]:
        text = path.read_bytes().decode()[:100_000]
        expected = tokenizer._reference.encode(text, add_special_tokens=False).ids
        assert in_small_pieces([text], tokenizer, None, 40) == tokenizer.prefix + expected


def test_a_text_that_cannot_be_cut_is_whole_up_to_a_limit(monkeypatch):
    text = "ab" * 100_000
    assert vd.TokenDataset(text, trained("gpt2"), 8, 8).tokens.tolist() == trained("gpt2").encode(text).ids
    monkeypatch.setattr(encoding, "MAX_UNCUT", 150_000)
    with pytest.raises(vd.DataError, match="no word ends within 150,000"):
        vd.TokenDataset(text, trained("gpt2"), 8, 8)
