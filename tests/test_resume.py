import copy
import json
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support import all_ranks, assert_same_batch, chat, noise, ours, records_in, write_mixed
from torch.utils.data import Subset
from torchvision.transforms import ColorJitter

import vlm_data as vd

SIZES = [{"max_tokens": 400}, {"batch_size": 6}, {"batch_size": 6, "group_by_length": True}]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def two_epochs(loader):
    while loader.epoch < 2:
        yield from loader


def drawn(batches):
    return Counter((origin.source, origin.record) for batch in batches for origin in batch.origins)


@pytest.fixture
def mixture(mixed_file, tiny, shapes):
    jittered = vd.ConversationDataset(mixed_file, tiny, augment=ColorJitter(0.5, 0.5))
    return vd.Mixture([jittered, shapes], [1, 2], epoch_size=70)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("world_size", [1, 2])
def test_it_restores_bit_for_bit_from_every_step(mixture, size, world_size):
    def make(workers):
        return vd.Loader(mixture, rank=world_size - 1, world_size=world_size, accumulate=3, num_workers=workers, **size)

    loader = make(2)
    states, batches = [saved(loader)], []
    for batch in two_epochs(loader):
        batches.append(batch)
        states.append(saved(loader))
    assert max(len(json.dumps(state)) for state in states) < 1500
    for step, state in enumerate(states):
        loader = make(int(step % 8 == 1))
        loader.load_state_dict(state)
        assert saved(loader) == state
        for batch, expected in zip(two_epochs(loader), batches[step:], strict=True):
            assert_same_batch(batch, expected)
            assert batch.origins == expected.origins


@pytest.mark.parametrize("size", [*SIZES, {"max_tokens": 120}, {"batch_size": 1, "shuffle": False}])
@pytest.mark.parametrize("world_sizes", [(1, 3, 2), (4, 1, 4), (2, 2, 5)])
def test_other_world_sizes_neither_lose_nor_repeat_a_sample(mixture, size, world_sizes):
    for source in mixture.sources.values():
        source.limit = type(source.limit)(999, "truncate", 0.25)
    state, batches = None, []
    for world_size, steps in zip(world_sizes, (1, 1, None), strict=True):
        loaders = all_ranks(mixture, world_size, **size)
        for loader in loaders:
            loader.load_state_dict(state or saved(loader))
            left = len(loader) - loader.step
            batches += (taken := list(islice(loader, steps)))
            assert len(taken) == (steps or left)
        state = saved(loaders[0])
        assert all(saved(loader) == state for loader in loaders)
    assert drawn(batches) == drawn(vd.Loader(mixture, num_workers=0, **size))
    assert (state["epoch"], state["legs"]) == (1, [])


def test_a_restored_position_holds_until_a_batch_is_taken(mixed):
    loader = vd.Loader(mixed, max_tokens=400, num_workers=0)
    loader.set_epoch(3)
    first = records_in(islice(loader, 2))
    state, whole = saved(loader), records_in(loader)
    loader.load_state_dict(state)
    iter(loader)
    loader.set_epoch(0)
    loader.set_epoch(3)
    assert (loader.epoch, loader.step) == (3, 2)
    assert records_in(islice(loader, 1))[0] == whole[len(first)]
    assert records_in(loader) == whole


def test_nothing_before_the_position_is_decoded(mixed_file, tiny):
    seen = []
    dataset = vd.ConversationDataset(mixed_file, tiny, augment=lambda image: seen.append(image) or image)
    loader = vd.Loader(dataset, batch_size=4, num_workers=0)
    list(islice(loader, 9))
    loader.load_state_dict(saved(loader))
    seen.clear()
    rest = records_in(loader)
    assert len(seen) == sum(len(dataset[record].media) for record in rest) > 0


def test_a_state_serves_a_copy_of_the_data_with_an_empty_cache(mixed, mixed_file, tmp_path, tiny):
    loader = vd.Loader(mixed, max_tokens=400, num_workers=0)
    next(batches := iter(loader))
    moved = shutil.copytree(mixed_file.parent, tmp_path / "copy", copy_function=shutil.copyfile) / mixed_file.name
    other = vd.Loader(vd.ConversationDataset(moved, tiny, cache_dir=tmp_path / "empty"), max_tokens=400, num_workers=0)
    other.load_state_dict(saved(loader))
    assert records_in(other) == records_in(batches)


def test_numpy_numbers_a_copied_loader_and_weights_in_other_units_resume(mixed):
    def make(weights, number):
        return vd.Loader(vd.Mixture([mixed] * 2, weights), max_tokens=number(400), rank=number(0), world_size=number(2))

    next(batches := iter(loader := make(np.array([1, 3]), np.int64)))
    others = [copy.deepcopy(loader), make([0.25, 0.75], int)]
    for other in others:
        other.load_state_dict(saved(loader))
    assert records_in(others[0]) == records_in(others[1]) == records_in(batches)
    with pytest.raises(ValueError, match=r"weights\[0\] is 0\.25 there and 0\.5 here"):
        make([1, 1], int).load_state_dict(saved(loader))


def test_a_state_from_other_data_or_settings_is_refused_by_name(mixed, mixed_file, tmp_path, tiny):
    loader = vd.Loader(mixed, max_tokens=400, num_workers=0)
    next(iter(loader))
    state = saved(loader)
    others = {
        "seed is 0 there and 1 here": vd.Loader(mixed, max_tokens=400, seed=1),
        "max_tokens is 400 there and 500 here": vd.Loader(mixed, max_tokens=500),
        "accumulate is 1 there and 2 here": vd.Loader(mixed, max_tokens=400, accumulate=2),
        "weights is None there": vd.Loader(vd.Mixture([mixed, mixed], [1, 2]), max_tokens=400),
    }
    datasets = {
        "data is": vd.ConversationDataset(write_mixed(tmp_path, 61, image_share=0), tiny),
        "max_length is": vd.ConversationDataset(mixed_file, tiny, max_length=300),
        "max_pixels is": vd.ConversationDataset(mixed_file, tiny.with_settings(max_pixels=9999)),
    }
    for message, other in (others | {key: vd.Loader(data, max_tokens=400) for key, data in datasets.items()}).items():
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
    for change, message in [({"version": 2}, "has version 2"), ({"epoch": -1}, "damaged"), ({"legs": [[1, 99]]}, "99")]:
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(state | change)
            list(loader)


def stored_run(world_size):
    image = noise(200, 100)
    records = [{"messages": chat("Q", "word " * (n * n % 97)), "images": [image] * (n % 3)} for n in range(60)]
    dataset = vd.ConversationDataset(records, ours("qwen2.5-vl"), max_length=150, overflow="truncate")
    mixture = vd.Mixture([dataset, Subset(dataset, range(7))], [2, 1], by="tokens")
    return vd.Loader(mixture, max_tokens=400, rank=1, world_size=world_size, num_workers=0)


def test_a_stored_version_1_state_goes_on_where_it_stopped():
    (loader := stored_run(3)).load_state_dict(json.loads(Path(__file__).with_name("state_v1.json").read_text()))
    assert records_in(loader) == [58, 41, 5, 10, 52, 46, 23, 26]
