"""Loader's packed rows, ranks and loss weights, with the ranks played in one process."""

import pytest
import torch
from support import all_ranks, assert_same_batch, chat, noise, ours, records_in, supervised
from transformers import AutoModelForImageTextToText

import vlm_data as vd


@pytest.fixture(scope="module")
def model(demo):
    return AutoModelForImageTextToText.from_pretrained(demo / "model").eval()


def width(batch):
    return batch["input_ids"].shape[1]


def test_a_row_is_what_the_collator_makes_of_its_samples(mixed):
    batches = list(vd.Loader(mixed, max_tokens=300, num_workers=2))
    assert sorted(records_in(batches)) == list(range(len(mixed)))
    for batch in batches:
        assert width(batch) <= 300
        assert batch.pop("num_items_in_batch") == supervised(batch)
        assert_same_batch(batch, vd.Collator(mixed.processor, packed=True)([mixed[i] for i in records_in([batch])]))


@pytest.mark.parametrize("size", [{"max_tokens": 300}, {"batch_size": 4}])
def test_origins_locate_each_samples_tokens(mixed, size):
    for batch in vd.Loader(mixed, num_workers=0, **size):
        for origin in batch.origins:
            assert (
                batch["input_ids"][origin.row, slice(*origin.span)].tolist() == mixed[origin.record].input_ids.tolist()
            )


@pytest.mark.parametrize("world_size", [2, 7])
@pytest.mark.parametrize("size", [{"max_tokens": 300}, {"batch_size": 1}, {"batch_size": 3, "group_by_length": True}])
def test_ranks_share_an_epoch_in_equal_steps_and_all_run_the_tower(mixed, world_size, size):
    loaders = all_ranks(mixed, world_size, **size)
    (steps,) = {len(loader) for loader in loaders}
    for _ in range(2):
        passes = [list(loader) for loader in loaders]
        assert {len(batches) for batches in passes} == {steps}
        batches = [batch for batches in passes for batch in batches]
        assert sorted(records_in(batches)) == list(range(len(mixed)))
        assert all("pixel_values" in batch and width(batch) <= size.get("max_tokens", 999) for batch in batches)
    frozen = [batch for loader in all_ranks(mixed, world_size, dummy_media=False, **size) for batch in loader]
    assert all(("pixel_values" in b) == any(mixed[i].media for i in records_in([b])) for b in frozen)


def test_a_sample_is_fitted_to_the_row_less_the_dummy(tiny):
    dataset = vd.ConversationDataset([{"messages": chat("Q", "red " * 90)}] * 2, tiny, overflow="truncate")
    for world_size, tokens in [(1, 50), (2, 47)]:
        batch = next(iter(all_ranks(dataset, world_size, max_tokens=50)[0]))
        assert (width(batch), batch.origins[0].span, batch.fitted["truncated"]) == (50, (0, tokens), 1)
        assert batch["num_items_in_batch"] == supervised(batch)
    with pytest.raises(vd.DataError, match=r"data\[0\].*max_tokens leaves 50\. Raise max_tokens"):
        len(vd.Loader(vd.ConversationDataset([{"messages": chat("Q", "red " * 90)}], tiny), max_tokens=50))


def test_a_row_with_an_image_keeps_no_room_for_a_dummy():
    dataset = vd.ConversationDataset([{"messages": chat((noise(60, 60), "Q"), "A")}] * 8, ours("internvl3-hf"))
    loader = all_ranks(dataset, 2, max_tokens=2 * len(dataset[0]))[0]
    assert [len(batch.origins) for batch in loader] == [2, 2]


def test_max_patches_caps_rows_and_shrinks_a_larger_sample(mixed):
    batches = list(vd.Loader(mixed, max_tokens=900, max_patches=100, num_workers=0))
    assert max(len(batch.get("pixel_values", ())) for batch in batches) <= 100
    assert sorted(records_in(batches)) == list(range(len(mixed)))
    assert sum(batch.fitted["shrunk"] for batch in batches) == sum(s.tokens.patches > 100 for s in mixed) > 0
    with pytest.raises(vd.DataError, match=r"max_patches is 8\. Raise max_patches"):
        len(vd.Loader(mixed, max_tokens=900, max_patches=8))


@torch.no_grad()
def test_padded_rows_have_one_length_and_the_same_loss(mixed, model):
    plain, padded = (all_ranks(mixed, 2, max_tokens=700, pad_rows=flag)[0] for flag in (False, True))
    for short, batch in zip(plain, padded, strict=True):
        assert width(batch) == batch["cu_seq_lens_q"][-1] == 700
        torch.testing.assert_close(model(**batch).loss, model(**short).loss)


@pytest.mark.parametrize("size", [{"max_tokens": 300}, {"batch_size": 4}])
@pytest.mark.parametrize("dummy_media", [None, False])
def test_filler_has_zero_loss_and_zero_gradients(from_file, model, size, dummy_media):
    dataset = from_file({"messages": chat("Q", "A")})
    (filler,) = all_ranks(dataset, 2, dummy_media=dummy_media, **size)[1]
    model.zero_grad()
    (output := model(**filler)).loss.backward()
    assert filler.origins == [] and output.loss == vd.batch_loss(output.logits, filler) == 0
    assert not any(parameter.grad.any() for parameter in model.parameters() if parameter.grad is not None)


@pytest.mark.parametrize(("world_size", "accumulate"), [(1, 1), (1, 3), (3, 1), (3, 4)])
@pytest.mark.parametrize("size", [{"max_tokens": 300}, {"batch_size": 4}])
def test_num_items_is_the_windows_supervised_tokens_over_ranks_and_accumulation(mixed, world_size, accumulate, size):
    steps = list(zip(*all_ranks(mixed, world_size, accumulate=accumulate, **size), strict=True))
    for start in range(0, len(steps), accumulate):
        window = steps[start : start + accumulate]
        batches = [batch for step in window for batch in step]
        assert {b["num_items_in_batch"] for b in batches} == {sum(map(supervised, batches)) / (world_size * accumulate)}
        assert [step[0].ends_window for step in window] == [False] * (len(window) - 1) + [True]


@torch.no_grad()
def test_the_loss_helpers_equal_the_models_loss_and_split_it_by_sample(mixed, model):
    batch = next(iter(all_ranks(mixed, 2, max_tokens=400, accumulate=2)[0]))
    output = model(**batch)
    torch.testing.assert_close(vd.batch_loss(output.logits, batch), output.loss)
    losses = vd.token_losses(output.logits, batch)
    for origin in batch.origins:
        alone = vd.Collator(mixed.processor)([mixed[origin.record]])
        expected = model(**alone)
        torch.testing.assert_close(vd.batch_loss(expected.logits, alone), expected.loss)
        torch.testing.assert_close(losses[origin.row, slice(*origin.span)].sum() / supervised(alone), expected.loss)


def test_the_original_internvl_gets_the_count_as_an_attribute_only(mixed_file):
    batch = next(iter(vd.Loader(vd.ConversationDataset(mixed_file, ours("internvl2-original")), max_tokens=4096)))
    assert batch.keys() == {"input_ids", "labels", "position_ids", "use_cache", "pixel_values", "image_flags"}
    assert batch.to("cpu").num_items_in_batch == supervised(batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either batch_size"),
        ({"batch_size": 2, "max_tokens": 99}, "either batch_size"),
        ({"batch_size": 2, "max_patches": 99}, "needs max_tokens"),
        ({"batch_size": 2, "pad_rows": True}, "needs max_tokens"),
        ({"max_tokens": 99, "group_by_length": True}, "needs batch_size"),
        ({"max_tokens": 4, "dummy_media": True}, "must hold 5"),
        ({"max_tokens": 99, "accumulate": 0}, "accumulate must be"),
    ],
)
def test_settings_that_cannot_apply_are_refused(mixed, options, message):
    with pytest.raises(ValueError, match=message):
        len(vd.Loader(mixed, **options))
