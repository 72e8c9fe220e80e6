"""Samples over max_length."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import chat, noise, ours, sample_of, text_of, video

import vlm_data as vd


def image_tokens(sample):
    return [plan.tokens for _, plan in sample.tokens.media]


def test_two_images_shrink_alike_and_no_more_than_needed(tiny):
    sample = sample_of(tiny, chat((noise(448, 448), noise(448, 448), "Q"), "A"), max_length=400)
    assert sorted(image_tokens(sample)) == [169, 196]
    assert sample.fitted == ("shrunk",)
    batch = vd.Collator(tiny)([sample])
    assert (batch["input_ids"] == tiny.image_token_id).sum() * 4 == len(batch["pixel_values"])
    assert tiny.decode(batch["labels"]) == ["A"]


def test_a_page_is_never_shrunk_to_a_smudge_unless_asked(tiny):
    messages = chat((noise(840, 1120), "Q"), "A")
    limit = len(sample_of(tiny, messages)) - 1200 + 4
    for overflow in ("fit", "truncate"):
        with pytest.raises(vd.DataError, match=r"data\[0\].*min_media_fraction=0.25"):
            sample_of(tiny, messages, max_length=limit, overflow=overflow)
    assert image_tokens(sample_of(tiny, messages, max_length=limit, min_media_fraction=0.001)) == [4]


@pytest.mark.parametrize("name", ["internvl3-hf", "internvl2-original"])
def test_13_tiles_become_fewer(name):
    batch = vd.Collator(ours(name))([sample_of(ours(name), chat((noise(640, 480), "Q"), "A"), max_length=2048)])
    assert len(batch["pixel_values"]) == 7
    assert (batch["input_ids"] == ours(name).image_token_id).sum() == 7 * 256


@pytest.mark.parametrize("size", [(640, 427), (640, 480), (427, 640)])
def test_ordinary_photos_lose_tiles_before_any_turn_goes(size):
    sample = sample_of(
        ours("internvl3-hf"),
        chat((noise(*size), "Q"), "A", "More", "B " * 100),
        max_length=1430,
    )
    assert sample.fitted == ("shrunk",)
    assert image_tokens(sample) == [5 * 256]


def test_trailing_turns_go_with_their_images_and_the_rest_keeps_its_size(tiny):
    first = ((noise(112, 112), "Q"), "A")
    expected = sample_of(tiny, chat(*first))
    sample = sample_of(tiny, chat(*first, (noise(56, 56), "Z" * 300), "B"), max_length=len(expected) + 5)
    assert np.array_equal(sample.input_ids, expected.input_ids)
    assert np.array_equal(sample.labels, expected.labels)
    assert (len(sample.media), sample.fitted) == (1, ("shortened",))


def test_an_answer_is_cut_only_on_request(tiny):
    messages = chat("Q", "Z" * 100)
    with pytest.raises(vd.DataError, match='overflow="truncate"'):
        sample_of(tiny, messages, max_length=40)
    sample = sample_of(tiny, messages, max_length=40, overflow="truncate")
    assert (len(sample), sample.fitted) == (40, ("truncated",))
    assert set(text_of(tiny, sample.labels)) == {"Z"}


@pytest.mark.parametrize("overflow", ["fit", "truncate"])
def test_a_prompt_that_fills_the_limit_is_reported(tiny, overflow):
    prompt = tiny(chat("Q"), add_generation_prompt=True)["input_ids"].shape[1]
    with pytest.raises(vd.DataError, match="prompt alone"):
        sample_of(tiny, chat("Q", "A"), max_length=prompt, overflow=overflow)


def test_overflow_error_changes_nothing(tiny):
    with pytest.raises(vd.DataError, match="max_length is 200"):
        sample_of(tiny, chat((noise(448, 448), "Q"), "A"), max_length=200, overflow="error")


def test_the_default_limit_is_the_context_length(shapes):
    assert shapes.max_length == 32768


def test_fitting_is_logged_and_counted_across_workers(tiny, caplog):
    records = [{"messages": chat((noise(448, 448), "Q"), "A")}] * 11 + [{"messages": chat("Q", "A", "Z" * 300, "B")}]
    dataset = vd.ConversationDataset(records, tiny, max_length=200)
    list(loader := vd.Loader(dataset, batch_size=4, num_workers=2))
    assert loader.stats.items() >= {"samples": 12, "shrunk": 11, "shortened": 1, "truncated": 0}.items()
    list(dataset)
    assert [message.split(":")[0] for message in caplog.messages] == [f"record data[{n}]" for n in (0, 9, 11)]


exchanges = st.tuples(st.lists(st.tuples(st.integers(20, 400), st.integers(20, 400)), max_size=2), st.integers(1, 40))


@settings(max_examples=250)
@given(st.lists(exchanges, min_size=1, max_size=4), st.integers(10, 400), st.sampled_from(["fit", "truncate"]))
def test_a_fitted_sample_is_whole_in_every_way(tiny, shape, limit, overflow):
    turns = [t for sizes, n in shape for t in ((*(np.zeros((*s, 3), np.uint8) for s in sizes), "Q"), "Z" * n)]
    full = sample_of(tiny, chat(*turns))
    try:
        sample = sample_of(tiny, chat(*turns), max_length=limit, overflow=overflow)
    except vd.DataError:
        assert len(sample_of(tiny, chat(*turns[:2]))) > limit
        return
    assert len(sample) <= limit
    assert bool(sample.fitted) == (len(full) > limit)
    assert all(was / 4 <= now <= was for now, was in zip(image_tokens(sample), image_tokens(full), strict=False))
    text, answers = text_of(tiny, sample.input_ids), text_of(tiny, sample.labels)
    assert text.count("<|image_pad|>") == sum(image_tokens(sample))
    assert text.count("<|vision_start|>") == text.count("<|vision_end|>") == len(sample.media)
    assert answers and text_of(tiny, full.labels).startswith(answers)
    assert answers.endswith("<|im_end|>") or sample.fitted[-1] == "truncated"


def test_a_videos_text_is_not_tokenised_again_for_each_size(tiny, monkeypatch):
    messages, kind = chat((video([noise(448, 448)] * 4), "Q"), "A"), type(tiny.maker.tokenizer)
    limit, texts, encode = len(sample_of(tiny, messages)) - 100, [], kind.encode
    monkeypatch.setattr(kind, "encode", lambda self, text: texts.append(text) or encode(self, text))
    assert sample_of(tiny, messages, max_length=limit).fitted == ("shrunk",)
    assert 0 < texts.count("<|video_pad|>" * 2) <= 2
