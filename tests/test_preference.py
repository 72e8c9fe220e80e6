"""Chosen and rejected answers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import frames, processor_for, tiny_model
from PIL import Image
from support import all_ranks, assert_same_batch, chat, encoded, noise, trained, turn

import vlm_data as vd
from vlm_data.families import qwen

PICTURE = encoded(noise(112, 84))
PROMPT = chat("<image>Hi", "Hello", "Q")
GOOD, BAD = turn("assistant", "Good"), turn("assistant", "Bad, at length")
PAIR = {"prompt": PROMPT, "chosen": "Good", "rejected": "Bad, at length", "images": [PICTURE]}


@pytest.mark.parametrize(
    "record",
    [
        PAIR,
        {"conversations": PROMPT, "chosen": {"from": "gpt", "value": "Good"}, "rejected": BAD},
        {"prompt": "<image>Hi", "messages": [*PROMPT, GOOD], "chosen": [*PROMPT, GOOD], "rejected": [*PROMPT, BAD]},
        {"conversations": str(PROMPT), "chosen": str({"value": "Good", "from": "gpt"}), "rejected": str([BAD])},
        {"prompt": PROMPT, "chosen": [PROMPT[-1], GOOD], "rejected": [PROMPT[-1], BAD]},
        {"chosen_messages": [*PROMPT, GOOD], "rejected_messages": [*PROMPT, BAD]},
        {"messages": [*PROMPT, GOOD], "rejected_response": BAD["content"], "rejected_images": None},
        {"messages": [*PROMPT, GOOD], "rejected_messages": [*PROMPT, BAD], "rejected_images": [PICTURE]},
        {"input": {"messages": PROMPT}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"history": [["<image>Hi", "Hello"]], "question": "Q", "chosen": "Good", "rejected": BAD["content"]},
    ],
)
def test_both_sides_get_the_prompt_and_all_patches_of_an_image_decoded_once(tiny, monkeypatch, record):
    alone = [{"prompt": PROMPT, "completion": [answer], "images": [PICTURE]} for answer in (GOOD, BAD)]
    expected = vd.Collator(tiny)(list(vd.ConversationDataset(alone, tiny)))
    decoded, decode = [], qwen.decode
    monkeypatch.setattr(qwen, "decode", lambda image: decoded.append(image) or decode(image))
    batch = vd.Collator(tiny)([vd.PreferenceDataset([{**record, "images": [PICTURE]}], tiny)[0]])
    assert (len(decoded), batch.chosen, tiny.decode(batch.labels)) == (1, [True, False], ["Good", BAD["content"]])
    assert torch.equal(batch.labels, expected.pop("labels"))
    assert_same_batch(batch, expected)


def test_the_sides_may_differ_in_their_media(tiny):
    other = noise(56, 56, 1)
    record = {"messages": chat("<image>Q", "Earlier", "Q", "A"), "chosen_image": PICTURE, "rejected_images": [other]}
    batch = vd.Collator(tiny)([vd.PreferenceDataset([record], tiny)[0]])
    alone = [tiny(chat("<image>Q", "A"), images=image).pixel_values for image in (PICTURE, other)]
    assert torch.equal(batch.pixel_values, torch.cat(alone)) and tiny.decode(batch.labels) == ["A", "A"]


@given(
    st.integers(1, 60),
    st.integers(1, 60),
    st.integers(60, 400),
    st.integers(120, 700),
    st.sampled_from(["fit", "truncate"]),
)
def test_the_sides_are_fitted_alike(tiny, chosen, rejected, max_length, row, overflow):
    record = {**PAIR, "chosen": "a " * chosen, "rejected": "b " * rejected, "images": [Image.new("1", (420, 420))]}
    dataset = vd.PreferenceDataset([record], tiny, max_length=max_length, overflow=overflow)
    try:
        first, second = dataset.read(0, dataset.limit.within(row, "max_tokens")).sides
    except vd.DataError as error:
        assert "as a pair" in error.cause and (overflow == "fit" or "the prompt alone" in error.cause)
        return
    prompt = first.tokens.answers[0][0]
    assert max(len(first), len(second)) <= max_length and len(first) + len(second) <= row
    assert first.tokens.media == second.tokens.media and prompt == second.tokens.answers[0][0]
    assert first.input_ids[:prompt].tolist() == second.input_ids[:prompt].tolist()
    is_whole = all(trained(tiny, side)[0].endswith("<|im_end|>") for side in (first, second))
    assert is_whole == ("truncated" not in first.fitted) and (is_whole or overflow == "truncate")


@torch.no_grad()
@pytest.mark.parametrize("size", [{"batch_size": 2}, {"max_tokens": 330}])
def test_pairs_stay_together_on_every_rank_and_give_the_models_own_logprobs(size):
    model, processor = tiny_model("qwen2.5-vl"), processor_for("qwen2.5-vl")
    prompts = [chat((noise(60, 90), "Q")), chat("Text"), chat((frames(2), "Q")), chat("More text"), chat("Last")]
    records = [{"prompt": prompt, "chosen": "Yes " * n, "rejected": "No"} for n, prompt in enumerate(prompts, 1)]
    seen = []
    for loader in all_ranks(vd.PreferenceDataset(records, processor), 2, accumulate=9, **size):
        for batch in loader:
            output, numbers = model(**batch), [origin.record for origin in batch.origins]
            assert output.loss is None and numbers[::2] == numbers[1::2] and batch.num_items_in_batch == 5 / 18
            assert batch.input_ids.shape[1] <= 330
            for side, logprobs in zip(
                ["chosen", "rejected"], vd.preference_logprobs(output.logits, batch), strict=True
            ):
                alone = [processor([*prompts[n], turn("assistant", records[n][side])]) for n in numbers[::2]]
                assert logprobs.tolist() == pytest.approx(
                    [-model(**one).loss.item() * one.supervised for one in alone], rel=1e-4
                )
            seen += numbers[::2]
    assert sorted(seen) == list(range(5))


def test_a_bad_side_takes_its_pair_along_and_filler_has_a_gradient(tiny):
    record = {**PAIR, "rejected_images": [encoded(noise(200, 200), "JPEG")[:3000]]}
    batch = vd.Collator(tiny)([vd.PreferenceDataset([record], tiny, on_error="skip")[0]])
    logits = torch.zeros(*batch.input_ids.shape, 5, requires_grad=True)
    chosen, rejected = vd.preference_logprobs(logits, batch)
    (chosen - rejected).sum().backward()
    assert (len(batch.skipped), batch.chosen, "pixel_values" in batch, logits.grad.any()) == (1, [], False, False)


def test_a_rejected_answer_need_not_have_the_chosen_ones_box(tiny):
    record = {**PAIR, "chosen": "<bbox>", "objects": {"bbox": [[0, 0, 56, 28]]}}
    assert [tiny.decode(side.labels) for side in vd.PreferenceDataset([record], tiny)[0].sides] == [
        "[0, 0, 56, 28]",
        BAD["content"],
    ]


def test_unpaired_answers_keep_their_label(tiny):
    records = [{"messages": chat("Q", "Earlier", "Q", "A"), "label": label} for label in (True, "FALSE", 0)]
    batch = vd.Collator(tiny)(list(vd.PreferenceDataset(records, tiny, unpaired=True)))
    assert (batch.chosen, tiny.decode(batch.labels)) == ([True, False, False], ["A"] * 3)
    with pytest.raises(vd.DataError, match="unpaired=True"):
        vd.PreferenceDataset(records, tiny)[0]


def test_a_rejected_answer_is_never_trained_as_a_good_one(tiny, shapes):
    pairs = vd.PreferenceDataset([PAIR], tiny)
    with pytest.raises(ValueError, match="teach the rejected answers"):
        vd.batch_loss(torch.zeros(1), vd.Collator(tiny)([pairs[0]]))
    for mix in (lambda: vd.Mixture([pairs, shapes]), lambda: vd.Collator(tiny)([pairs[0], shapes[0]])):
        with pytest.raises(ValueError, match="cannot share batches"):
            mix()


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "Q", "chosen": "A"}, "no rejected one"),
        ({"prompt": "Q", "rejected": "A"}, "no chosen one"),
        ({"chosen": "A", "rejected": "B"}, "must follow a question"),
        ({"messages": chat("Q", "A")}, "no rejected answer"),
        ({"prompt": "Q", "chosen": {**GOOD, "weight": 0.5}, "rejected": "B"}, "the weight 0.5"),
    ],
)
def test_what_is_no_pair_is_refused(tiny, record, cause):
    with pytest.raises(vd.DataError, match=cause):
        vd.PreferenceDataset([record], tiny)[0]
