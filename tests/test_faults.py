"""Skipping, the error budget, dead workers and augmentation."""

import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import all_ranks, assert_same_batch, chat, encoded, noise, records_in
from torch.utils.data import DataLoader

import vlm_data as vd
from vlm_data.layout import Layout

GOOD = {"messages": chat("Q", "A")}
MISSING = GOOD | {"image": "absent.png"}


@pytest.fixture
def faulty(tmp_path, tiny):
    """Records 1, 3 and 4 are bad: in the text, in the header, and only in the pixels."""
    noise(90, 90).save(tmp_path / "good.png")
    (tmp_path / "cut.jpg").write_bytes(encoded(noise(90, 90), "JPEG")[:2000])
    lines = [GOOD, None, GOOD | {"image": "good.png"}, MISSING, GOOD | {"image": "cut.jpg"}, GOOD]
    text = "\n".join("{oops" if line is None else str(line).replace("'", '"') for line in lines)
    (tmp_path / "train.jsonl").write_text(text)
    return vd.ConversationDataset(tmp_path / "train.jsonl", tiny, on_error="skip")


@pytest.mark.parametrize("size", [{"max_tokens": 60}, {"batch_size": 1}, {"batch_size": 3}])
@pytest.mark.parametrize("world_size", [1, 2])
def test_bad_samples_are_dropped_and_logged_and_ranks_stay_in_step(faulty, caplog, size, world_size):
    loaders = all_ranks(faulty, world_size, **size)
    batches = [batch for step in zip(*loaders, strict=True) for batch in step]
    assert len(batches) == len(loaders[0]) * world_size
    assert sorted(records_in(batches)) == [0, 2, 5]
    assert sorted(error.origin.record for batch in batches for error in batch.skipped) == [1, 3, 4]
    assert sum(loader.stats["skipped"] for loader in loaders) == 3
    for cause in ("train.jsonl:2: not valid JSON", "train.jsonl:4: the image", "train.jsonl:5: cannot read"):
        assert cause in caplog.text
    form, dummies = "packed" if "max_tokens" in size else "padded", faulty.processor.dummies(world_size > 1, False)
    for batch in batches:
        assert batch.pop("num_items_in_batch") > 0
        assert world_size == 1 or "pixel_values" in batch
        if batch.origins:
            good = [faulty[record] for record in records_in([batch])]
            assert_same_batch(batch, faulty.processor.draft(good, Layout(form), dummies).finish())


def test_skips_in_workers_are_logged_in_the_training_process(faulty, caplog):
    assert sorted(records_in(vd.Loader(faulty, batch_size=2, num_workers=2))) == [0, 2, 5]
    assert caplog.text.count("Skipped") == 3


def test_a_stock_dataloader_skips_too_and_its_filler_has_a_count(faulty):
    batches = list(DataLoader(faulty, num_workers=1, collate_fn=vd.Collator(faulty.processor)))
    assert records_in(batches) == [0, 2, 5]
    assert [batch.get("num_items_in_batch") for batch in batches] == [None, 1, None, 1, 1, None]


@pytest.mark.parametrize(
    "load",
    [
        lambda data: vd.Loader(data, batch_size=4, num_workers=0),
        lambda data: vd.Loader(data, max_tokens=99, num_workers=0),
        lambda data: DataLoader(data, 4, collate_fn=vd.Collator(data.processor)),
    ],
)
def test_the_run_stops_past_the_error_budget(from_file, load):
    within = load(from_file(*[GOOD, MISSING] * 10, on_error="skip"))
    assert len(records_in(within)) == len(records_in(within)) == 10
    with pytest.raises(vd.DataError, match=r"train\.jsonl:\d+: .* 11 bad records, which is over the error budget"):
        list(load(from_file(*[GOOD, GOOD, MISSING] * 20, on_error="skip")))
    assert len(records_in(load(from_file(*[GOOD, GOOD, MISSING] * 20, on_error="skip", error_budget=0.6)))) == 40


@pytest.mark.parametrize(
    "options", [{"max_tokens": 200, "rank": 0, "world_size": 8}, {"batch_size": 32, "shuffle": False}]
)
def test_a_run_of_bad_records_within_the_budget_does_not_stop_the_run(from_file, options):
    dataset = from_file(*[MISSING] * 30, *[GOOD] * 4000, on_error="skip")
    batches = list(vd.Loader(dataset, num_workers=0, **options))
    assert max(len(batch.skipped) for batch in batches) == (1 if "max_tokens" in options else 30)


def test_a_killed_worker_gives_an_error_and_the_next_pass_works(mixed):
    before = set(multiprocessing.active_children())
    loader = vd.Loader(mixed, batch_size=1, num_workers=2)
    next(batches := iter(loader))
    with pytest.raises(RuntimeError, match="worker"):
        os.kill((set(multiprocessing.active_children()) - before).pop().pid, signal.SIGKILL)
        list(batches)
    assert sorted(records_in(loader)) == list(range(len(mixed)))


def random_colour(image):
    return Image.new("RGB", (9, 9), (random.randrange(256), np.random.randint(256), int(torch.randint(256, ()))))


def test_augmentation_follows_seed_and_epoch_alone(tiny):
    dataset = vd.ConversationDataset([GOOD | {"images": [noise(56, 56)] * 2}] * 3, tiny, augment=random_colour)

    def colours(*loaders):
        images = [image for loader in loaders for batch in loader for image in batch["pixel_values"].split(16)]
        return {tuple(image[0].unique().tolist()) for image in images}

    streams = random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()
    first = colours(loader := vd.Loader(dataset, batch_size=2, num_workers=0))
    assert streams == (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist())
    assert len(first) == 6
    assert first == colours(vd.Loader(dataset, batch_size=1, num_workers=2))
    assert first == colours(*all_ranks(dataset, 3, max_tokens=99))
    assert not first & (colours(loader) | colours(vd.Loader(dataset, batch_size=2, seed=1, num_workers=0)))


def test_augment_is_given_the_upright_image(tiny):
    (exif := Image.Exif())[0x0112] = 6
    image = noise(112, 56)
    turned = encoded(image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    dataset = vd.ConversationDataset([GOOD | {"image": turned}], tiny, augment=ImageOps.mirror)
    assert torch.equal(vd.Collator(tiny)([dataset[0]])["pixel_values"], tiny.transform(ImageOps.mirror(image))[0])
