"""Reasoning in each trained turn, the last turn alone, and one sample for each turn."""

import pytest
from abridged import abridged
from models import processor_for
from support import all_ranks, chat, noise, sample_of, text_of, theirs, trained, turn

import vlm_data as vd

THINKING = ["qwen3", "qwen3.5"]


def inline(number):
    return turn("assistant", f"<think>\nThought {number}.\n</think>\n\nAnswer {number}.")


def as_field(number):
    return {**turn("assistant", f"Answer {number}."), "reasoning_content": f"Thought {number}."}


def as_part(number):
    return turn("assistant", {"type": "reasoning", "value": f"Thought {number}."}, f"Answer {number}.")


def dialogue(answer, count=3):
    return [message for number in range(count) for message in (turn("user", f"Question {number}?"), answer(number))]


@pytest.mark.parametrize("name", [*THINKING, "qwen2.5-vl", "qwen3-vl", "internvl3-hf"])
@pytest.mark.parametrize("answer", [inline, as_field, as_part])
def test_each_trained_turn_keeps_its_reasoning(name, answer):
    processor, opening = processor_for(name), "" if name == "qwen3.5" else "<think>\n"  # its prompt has that
    expected = [f"{opening}Thought {number}.\n</think>\n\nAnswer {number}.<|im_end|>" for number in range(3)]
    assert trained(processor, sample_of(processor, dialogue(answer))) == expected


@pytest.mark.parametrize("name", THINKING)
@pytest.mark.parametrize("answer", [inline, as_field])
def test_one_sample_for_each_turn_is_what_the_template_gives_at_inference(name, answer):
    processor, messages = processor_for(name), dialogue(answer)
    hf_text = theirs(abridged(name)).apply_chat_template
    samples = list(vd.ConversationDataset([{"messages": messages}], processor, split_turns=True))
    assert len(samples) == 3
    for number, sample in enumerate(samples):
        prompt = hf_text(messages[: 2 * number + 1], tokenize=False, add_generation_prompt=True, enable_thinking=True)
        (target,), text = trained(processor, sample), text_of(processor, sample.input_ids)
        assert text == f"{prompt}{target}\n" == hf_text(messages[: 2 * number + 2], tokenize=False)
        assert text.count("Thought") == 1
    assert sample_of(processor, messages, train_on="last").labels.tolist() == samples[-1].labels.tolist()


def test_split_records_go_through_a_loader_with_their_own_media_and_errors(tiny, from_file, tmp_path):
    noise(60, 60).save(tmp_path / "a.png")
    silent = {**turn("assistant", "Not this."), "weight": 0}
    records = [
        {"messages": chat("Q", "A0", "<image>", "A1", "Unanswered"), "image": "a.png"},
        {"messages": "broken"},
        {"messages": [turn("user", "Q"), silent, *chat("Q", "A2")]},
    ]
    dataset = from_file(*records, split_turns=True, on_error="skip")
    assert [(sample.origin.line, len(sample.media)) for sample in dataset] == [(1, 0), (1, 1), (2, 0), (3, 0)]
    batches = [batch for loader in all_ranks(dataset, 2, max_tokens=256) for batch in loader]
    assert sorted("".join(tiny.decode(batch.labels[0]) for batch in batches).split("A")) == ["", "0", "1", "2"]


def test_a_record_may_set_template_variables_and_media_limits(tiny):
    def first(processor, messages, **settings):
        return vd.ConversationDataset([{"messages": messages, "chat_template_kwargs": settings}], processor)[0]

    qwen3 = processor_for("qwen3")
    assert trained(qwen3, first(qwen3, chat("Q", "A"), enable_thinking=False)) == ["A<|im_end|>"]
    assert trained(qwen3, first(qwen3, chat("Q", "A"))) == ["<think>\n\n</think>\n\nA<|im_end|>"]
    assert first(tiny, chat((noise(280, 280),), "A"), max_pixels=56 * 56).tokens.media[0][1].tokens == 4
    with pytest.raises(vd.DataError, match='cannot set the template variable "eos_token"'):
        first(tiny, chat("Q", "A"), eos_token="")
