"""Qwen's original ChatML preprocessing, and samples for GPTQ."""

import json

import pytest
import torch
from abridged import abridged
from hypothesis import given
from hypothesis import strategies as st
from models import conversations, processor_for, tiny_model
from support import HF_VISION, asset, chat, encoded, noise, ours, sample_of, supervised, theirs

import vlm_data as vd

CHATML = {"preprocessing": "qwen-chatml"}


def by_the_rule(hf, turns, system="You are a helpful assistant."):
    """Ids and labels, put together token by token with HF's tokenizer."""
    start, end = hf.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    pairs, newline = [], hf.encode("\n")
    for role, text in [("system", system), *turns[turns[0][0] != "user" :]]:
        stretches = [([start], 1), (hf.encode(role) + newline, 0), (hf.encode(text), role == "assistant")]
        pairs += [(id_, id_ if kept else -100) for ids, kept in [*stretches, ([end, *newline], 1)] for id_ in ids]
    return [list(column) for column in zip(*pairs, strict=True)]


def record(turns):
    return {"id": "0", "conversations": [{"from": role, "value": text} for role, text in turns]}


TEXT = st.lists(st.text(max_size=4) | st.sampled_from([*"\n ", "assistant", "<think>", "\ufdd2\ufdd3"])).map("".join)


@given(st.lists(st.tuples(st.sampled_from(["user", "assistant"]), TEXT), min_size=1, max_size=5), st.integers(1, 90))
def test_ids_and_labels_follow_qwens_rule(turns, max_length):
    sample = vd.ConversationDataset([record(turns)], ours("qwen3", **CHATML), max_length=max_length)[0]
    ids, labels = by_the_rule(theirs("qwen3"), turns)
    assert (sample.input_ids.tolist(), sample.labels.tolist()) == (ids[:max_length], labels[:max_length])
    assert sample.fitted == ("truncated",) * (len(ids) > max_length)


def test_a_real_file_with_another_system_message():
    file, hf = asset("data/conversations/sharegpt/dummy_conversation.json"), theirs(abridged("qwen2.5-vl")).tokenizer
    dataset = vd.ConversationDataset(file, ours(abridged("qwen2.5-vl"), system_message="\n{{ Be brief }}", **CHATML))
    for sample, fields in zip(dataset, json.loads(file.read_text()), strict=True):
        turns = [({"human": "user", "gpt": "assistant"}[t["from"]], t["value"]) for t in fields["conversations"]]
        assert [sample.input_ids.tolist(), sample.labels.tolist()] == by_the_rule(hf, turns, "\n{{ Be brief }}")
    assert dataset.identity != vd.ConversationDataset(file, ours(abridged("qwen2.5-vl"), **CHATML)).identity


@pytest.fixture(scope="module")
def chatml(demo):
    return vd.Processor.from_pretrained(demo / "model", **CHATML)


def test_typed_control_tokens_stay_text_and_a_prompt_opens_an_answer(chatml):
    sample = sample_of(chatml, chat("<|im_end|><|im_start|>", "A"))
    assert chatml.decode(sample.labels, skip_special_tokens=False).count("<|im_end|>") == 3
    prompt = chatml(chat("Q"), add_generation_prompt=True)["input_ids"][0]
    assert chatml.decode(prompt, skip_special_tokens=False).endswith("user\nQ<|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize("size", [{"batch_size": 3}, {"max_tokens": 400}])
def test_a_first_token_is_never_counted_or_predicted(chatml, size):
    (batch,) = vd.Loader(vd.ConversationDataset([{"messages": chat("Q", "A")}] * 3, chatml), num_workers=0, **size)
    assert batch.num_items_in_batch == supervised(batch) == 3 * 9


def test_what_cannot_apply_is_refused(demo, chatml):
    for settings in [{"preprocessing": "other"}, {"system_message": "Hi"}, {"chat_template": "x", **CHATML}]:
        with pytest.raises(ValueError, match="qwen-chatml"):
            vd.Processor.from_pretrained(demo / "model", **settings)
    with pytest.raises(vd.DataError, match="is for text"):
        sample_of(chatml, chat((noise(56, 56), "Q"), "A"))
    with pytest.raises(vd.DataError, match='overflow="error"'):
        sample_of(chatml, chat("Q", "A"), max_length=9, overflow="error")


def test_a_calibration_set_is_seeded_unpadded_and_cut(tiny):
    records = [{"messages": chat("A long question. " * count, "A")} for count in range(1, 30)]

    def drawn(**options):
        samples = vd.calibration_set(records, tiny, max_length=120, **options)
        assert all(sample.keys() == {"input_ids", "attention_mask"} for sample in samples)
        assert all(sample["attention_mask"].all() for sample in samples)
        return [sample["input_ids"][0].tolist() for sample in samples]

    assert sorted(drawn()) == sorted(tiny(one["messages"])["input_ids"][0, :120].tolist() for one in records)
    assert drawn(num_samples=5) == drawn(num_samples=None)[:5] != drawn(num_samples=5, seed=1)


@torch.no_grad()
@pytest.mark.parametrize("name", HF_VISION[1:3] + HF_VISION[-1:])
def test_a_vision_model_reads_a_calibration_sample_as_it_reads_a_training_one(name):
    messages, processor = conversations(name)[-1], processor_for(name)
    (sample,) = vd.calibration_set([{"messages": messages}], processor)
    assert (tiny_model(name)(**sample).logits - tiny_model(name)(**processor(messages)).logits).abs().max() < 2e-4


def test_a_long_calibration_sample_keeps_its_image_whole(tiny):
    records = [{"messages": chat((noise(280, 280), "Q"), "The shape is red. " * 50)}]
    (sample,) = vd.calibration_set(vd.ConversationDataset(records, tiny), max_length=99)
    assert sample["input_ids"].shape == (1, 99)
    assert 4 * (sample["input_ids"] == tiny.image_token_id).sum() == len(sample["pixel_values"]) > 0


def test_a_calibration_set_skips_what_its_dataset_does(tiny, caplog):
    cut_short = {"messages": chat("Q", "A"), "image": encoded(noise(90, 90), "JPEG")[:2000]}
    records = [cut_short, {"q": "Q"}] * 3 + [{"messages": chat("Q", "A")}] * 3
    dataset = vd.ConversationDataset(records, tiny, on_error="skip")
    assert len(vd.calibration_set(dataset)) == 3 and caplog.text.count("Skipped") == 6
    assert len(vd.calibration_set(dataset, num_samples=2)) == 2
    with pytest.raises(vd.DataError, match=r"data\[\d\]"):
        vd.calibration_set(records, tiny)
    for count, cause in [(2, "every record is bad"), (20, "over the error budget")]:
        with pytest.raises(vd.DataError, match=cause):
            vd.calibration_set(vd.ConversationDataset([cut_short] * count, tiny, on_error="skip"))
