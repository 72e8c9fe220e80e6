"""Accelerate on one process. test_trainers.py has the two ranks."""

from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, ParallelismConfig
from support import assert_same_batch, records_in, supervised
from torch.utils.data import DataLoader

import vlm_data as vd
from vlm_data.integrations.accelerate import data_parallel_ranks, prepare

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def syncs(accelerator, batches):
    for _ in batches:
        with accelerator.accumulate():
            yield accelerator.sync_gradients


def test_accelerates_own_prepare_changes_no_batch(shapes):
    loaders = [vd.Loader(shapes, max_tokens=300, num_workers=0) for _ in range(2)]
    for ours, expected in zip(Accelerator(cpu=True).prepare(loaders[0]), loaders[1], strict=True):
        assert_same_batch(ours, expected)


def test_batches_arrive_on_the_accelerators_device(shapes, monkeypatch):
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))
    for placement, device in ((True, "meta"), (False, "cpu")):
        loader = prepare(Accelerator(placement, cpu=True), vd.Loader(shapes, batch_size=8, num_workers=0))
        assert {value.device.type for value in next(iter(loader)).values() if torch.is_tensor(value)} == {device}


def test_each_epoch_ends_on_a_step_whatever_came_before(shapes):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    loader = prepare(accelerator, vd.Loader(shapes, batch_size=8, num_workers=0))
    assert next(syncs(accelerator, loader)) is False  # a pass that is broken off
    for _ in range(2):
        assert list(syncs(accelerator, loader)) == [False, False, True, False, True]
    accelerator.gradient_accumulation_steps = 2
    assert list(syncs(accelerator, loader)) == [False, True, False, True, True]


def test_an_evaluation_within_a_step_leaves_the_windows_alone(shapes):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    train, validation = (prepare(accelerator, vd.Loader(shapes, batch_size=size, num_workers=0)) for size in (8, 20))
    assert list(syncs(accelerator, (list(validation) for _ in train))) == [False, True, False, True, True]


def test_a_loop_that_reads_a_window_ahead_syncs_at_its_end(shapes):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    batches = iter(prepare(accelerator, vd.Loader(shapes, batch_size=8, num_workers=0)))
    windows = [list(syncs(accelerator, list(islice(batches, 3)))) for _ in range(2)]
    assert windows == [[False, False, True], [False, True]]


def test_an_evaluation_loader_has_no_windows_and_no_checkpoint(shapes, tmp_path):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=8)
    loader = prepare(accelerator, vd.Loader(shapes, batch_size=8, num_workers=0), train=False)
    assert [batch.num_items_in_batch == batch.supervised == supervised(batch) for batch in loader] == [True] * 5
    accelerator.save_state(tmp_path)
    assert not list(tmp_path.glob("custom*"))


@pytest.mark.parametrize(("taken", "again"), [(1, 0), (2, 2), (3, 2), (4, 4)])
def test_a_checkpoint_within_a_window_resumes_at_its_start(shapes, tmp_path, taken, again):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    batches = []
    for batch in (loader := prepare(accelerator, vd.Loader(shapes, batch_size=8, num_workers=0))):
        batches.append(batch)
        if len(batches) == taken:
            accelerator.save_state(tmp_path)
    accelerator.load_state(tmp_path)
    assert records_in(loader) == records_in(batches[again:])


def test_mismatches_are_refused(shapes):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    with pytest.raises(ValueError, match="accumulate=3 and the trainer 2"):
        prepare(accelerator, vd.Loader(shapes, batch_size=8, accumulate=3))
    with pytest.raises(TypeError, match=r"DataLoader to accelerator\.prepare"):
        prepare(accelerator, DataLoader(shapes))
    next(iter(loader := vd.Loader(shapes, batch_size=8, num_workers=0)))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="cuts a window"):
        prepare(accelerator, loader)


def test_deepspeeds_config_gets_the_micro_batch_and_gives_the_accumulation(shapes, monkeypatch):
    for size, expected in (({"batch_size": 6}, 6), ({"max_tokens": 300}, 1)):
        config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": 4}
        monkeypatch.setattr(Accelerator, "deepspeed_plugin", SimpleNamespace(deepspeed_config=config))
        assert prepare(Accelerator(cpu=True), vd.Loader(shapes, **size)).accumulate == 4
        assert config["train_micro_batch_size_per_gpu"] == expected


def test_tensor_parallel_neighbours_share_a_rank():
    def ranks(index, **sizes):
        place = {"process_index": index, "num_processes": 4, "deepspeed_plugin": None}
        return data_parallel_ranks(SimpleNamespace(parallelism_config=ParallelismConfig(**sizes), **place))

    assert [ranks(index, dp_shard_size=2, tp_size=2) for index in range(4)] == [(0, 2), (0, 2), (1, 2), (1, 2)]
    with pytest.raises(ValueError, match="Context and sequence parallelism"):
        ranks(0, dp_shard_size=2, cp_size=2)
