import logging
from collections import Counter

import pytest
from support import all_ranks, chat, edited_checkpoint, noise
from torch.utils.data import Subset

import vlm_data as vd


@pytest.fixture
def text(tiny):
    def make(count, words=1):
        records = [{"messages": chat("Q", "red " * (words + number % 7))} for number in range(count)]
        return vd.ConversationDataset(records, tiny)

    return make


def drawn(*loaders):
    return Counter((origin.source, origin.record) for loader in loaders for b in loader for origin in b.origins)


@pytest.mark.parametrize("size", [{"max_tokens": 200}, {"batch_size": 8}])
def test_without_weights_it_is_a_concatenation(text, size):
    mixture = vd.Mixture([text(5), Subset(text(9), [8, 1])])
    assert drawn(*all_ranks(mixture, 2, **size)) == Counter([*((0, n) for n in range(5)), (1, 8), (1, 1)])


@pytest.mark.parametrize("size", [{"max_tokens": 500}, {"batch_size": 16}])
def test_a_small_source_repeats_and_a_large_one_is_rotated_through(text, size):
    loaders = all_ranks(vd.Mixture({"few": text(10), "many": text(1000)}, {"many": 1, "few": 1}), 2, **size)
    steps = len(loaders[0])
    first, second = drawn(*loaders), drawn(*loaders)
    for epoch in (first, second):
        assert Counter(source for source, _ in epoch.elements()) == {"few": 505, "many": 505}
        assert {epoch["few", record] for record in range(10)} == {50, 51}
    assert {(first + second)["many", record] for record in range(1000)} == {1, 2}
    assert len(loaders[0]) == steps == len(list(loaders[0]))


@pytest.mark.parametrize("size", [{"max_tokens": 500}, {"batch_size": 16}])
def test_token_weights_give_token_shares_that_are_logged_and_read_back(text, caplog, size):
    mixture = vd.Mixture([text(300), text(200, words=60)], [1, 3], by="tokens", epoch_size=400)
    loader, tokens, samples = vd.Loader(mixture, num_workers=0, **size), Counter(), Counter()
    mix = loader.mix
    with caplog.at_level(logging.INFO, "vlm_data"):
        for origin in (origin for batch in loader for origin in batch.origins):
            tokens[origin.source] += origin.span[1] - origin.span[0]
            samples[origin.source] += 1
    assert samples.total() == 400
    assert mix[1] == (samples[1], samples[1] / 200, samples[1] / 400, tokens[1] / tokens.total())
    assert mix[1].token_share == pytest.approx(0.75, abs=0.005)
    assert f"Epoch 0, source 1: {samples[1]} samples" in caplog.text


def test_token_weights_count_samples_as_they_are_fitted(tiny, text):
    chats = vd.ConversationDataset([{"messages": chat("Q", "A", "Q", "red " * 500)}] * 100, tiny, max_length=400)
    assert vd.Loader(vd.Mixture([chats, text(100)], [1, 1], by="tokens"), max_tokens=500).mix[0].token_share == (
        pytest.approx(0.5, abs=0.01)
    )


def test_each_source_keeps_its_own_pixel_limit(tiny):
    records = [{"messages": chat((noise(280, 280), "Q"), "A")}] * 2
    small = tiny.with_settings(max_pixels=4 * 28 * 28)
    mixture = vd.Mixture([vd.ConversationDataset(records, processor) for processor in (tiny, small)])
    (batch,) = vd.Loader(mixture, max_tokens=999, num_workers=0)
    sides = {(o.source, int(grid[1])) for o, grid in zip(batch.origins, batch["image_grid_thw"], strict=True)}
    assert sides == {(0, 20), (1, 4)}
    with pytest.raises(ValueError, match="max_tiles cannot apply"):
        tiny.with_settings(max_tiles=2)


def test_sources_for_different_models_are_refused(demo, tmp_path, text):
    other = vd.Processor.from_pretrained(edited_checkpoint(demo / "model", tmp_path / "other", text_config={}))
    with pytest.raises(ValueError, match=r"Source 1 is for another model.*model size"):
        vd.Mixture([text(2), vd.ConversationDataset([{}], other)])


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], {"a": 1}, [1, 1e-9]])
def test_unusable_weights_are_refused(text, weights):
    with pytest.raises(ValueError, match="weight"):
        len(vd.Loader(vd.Mixture([text(2), text(2)], weights), batch_size=1))
