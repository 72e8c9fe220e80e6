"""Collator and Loader, in this process and through workers."""

import os
import shutil
import subprocess
import sys
from unittest.mock import MagicMock

import pytest
import torch
from support import assert_same_batch, chat, noise, plain_batches, records_in, sample_of, without_count
from torch.utils.data import DataLoader, Subset

import vlm_data as vd
from vlm_data import device


def test_a_packed_row_has_its_boundaries_and_no_mask(tiny):
    samples = [sample_of(tiny, chat("Q", "A")), sample_of(tiny, chat((noise(56, 56), "Q"), "A"))]
    first, second = map(len, samples)
    batch = vd.Collator(tiny, packed=True)(samples)
    assert "attention_mask" not in batch
    assert batch["use_cache"] is False
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, first, first + second]
    assert batch["cu_seq_lens_q"].dtype == batch["seq_idx"].dtype == torch.int32
    assert batch["max_length_q"] == batch["max_length_k"] == second
    assert batch["seq_idx"].tolist() == [[0] * first + [1] * second]
    assert batch["labels"][0, first] == vd.IGNORE_INDEX
    assert torch.equal(batch["position_ids"][..., first:], vd.Collator(tiny)(samples[1:])["position_ids"])


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_loader_batches_are_right_and_stay_valid_while_held(shapes, context):
    held = list(vd.Loader(shapes, batch_size=3, shuffle=False, num_workers=2, multiprocessing_context=context))
    for batch, expected in zip(held, plain_batches(shapes, 3), strict=True):
        assert_same_batch(without_count(batch), expected)


@pytest.mark.parametrize("packed", [False, True])
def test_a_stock_dataloader_gives_finished_batches(shapes, tiny, packed):
    held = list(DataLoader(shapes, batch_size=3, num_workers=2, collate_fn=vd.Collator(tiny, packed=packed)))
    for batch, expected in zip(held, plain_batches(shapes, 3, packed), strict=True):
        assert type(batch) is vd.Batch
        assert_same_batch(batch, expected)
    assert records_in(held) == list(range(len(shapes)))


@pytest.mark.parametrize("wrap", [lambda batch: {**batch}, lambda batch: batch.update(extra=1) or batch])
def test_a_wrapped_collator_sees_floats_in_the_worker(shapes, tiny, wrap):
    loader = DataLoader(shapes, batch_size=20, num_workers=1, collate_fn=lambda items: wrap(vd.Collator(tiny)(items)))
    for batch, expected in zip(loader, plain_batches(shapes, 20), strict=True):
        assert_same_batch(batch, wrap(expected))


def test_a_view_keeps_its_buffer_and_a_dropped_buffer_is_reused(shapes):
    expected = [batch["pixel_values"][1:2] for batch in plain_batches(shapes, 4)]
    loader = vd.Loader(shapes, batch_size=4, shuffle=False, num_workers=0)
    views = [batch["pixel_values"][1:2].detach().numpy() for batch in loader]
    assert all(torch.equal(torch.from_numpy(view), tensor) for view, tensor in zip(views, expected, strict=True))
    assert len({vd.Collator(shapes.processor)([shapes[0]])["pixel_values"].data_ptr() for _ in range(5)}) == 1


@pytest.mark.parametrize("workers", [0, 2])
def test_a_peek_loses_nothing_and_a_full_pass_reshuffles(shapes, workers):
    loader = vd.Loader(shapes, batch_size=5, num_workers=workers)
    peeked = records_in([next(iter(loader))])
    first = records_in(batch for _, batch in zip(range(len(loader)), loader, strict=False))  # as trainers stop
    second = records_in(loader)
    assert first[:5] == peeked
    assert first != second
    assert sorted(first) == sorted(second) == list(range(len(shapes)))
    loader.set_epoch(1)
    assert records_in(loader) == second


def test_an_older_pass_is_refused_rather_than_mixed_with_a_newer_one(shapes):
    loader = vd.Loader(shapes, batch_size=5, num_workers=1)
    next(older := iter(loader))
    next(iter(loader))
    with pytest.raises(RuntimeError, match="newer pass"):
        next(older)


def test_the_global_random_stream_is_left_alone(shapes):
    state = torch.get_rng_state()
    list(vd.Loader(shapes, batch_size=8, num_workers=1))
    assert torch.equal(state, torch.get_rng_state())


def test_a_subset_loads(shapes):
    assert records_in(vd.Loader(Subset(shapes, [5, 2, 9]), batch_size=2, shuffle=False, num_workers=0)) == [5, 2, 9]


def test_the_launchers_environment_shards_and_adds_dummies(tiny, monkeypatch):
    dataset = vd.ConversationDataset([{"messages": chat("Q", "A")}] * 5, tiny)
    assert "pixel_values" not in vd.Collator(tiny)([dataset[0]])
    made_early = [vd.Loader(dataset, batch_size=2, num_workers=0) for _ in range(2)]
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "pixel_values" in vd.Collator(tiny)([dataset[0]])
    with pytest.raises(ValueError, match="rank among 2 is unknown"):
        list(made_early[0])
    batches = []
    for rank, loader in enumerate(made_early):
        monkeypatch.setenv("RANK", str(rank))
        batches += loader
    assert sorted(records_in(batches)) == [0, 1, 2, 3, 4]
    assert len(batches) == 4 and all("pixel_values" in batch for batch in batches)


def test_a_workers_data_error_arrives_as_itself(tmp_path, from_file, tiny):
    dataset = from_file({"messages": chat("Q", "A")}, {"messages": chat("Q", "A"), "image": "absent.png"})
    with pytest.raises(vd.DataError) as caught:
        list(vd.Loader(dataset, batch_size=1, num_workers=1))
    assert str(caught.value).startswith(f"{tmp_path / 'train.jsonl'}:2: the image")
    with pytest.raises(vd.DataError, match=r"train\.jsonl:2: the image"):
        list(DataLoader(dataset, num_workers=1, collate_fn=vd.Collator(tiny)))


def test_dtype_and_device_apply(shapes):
    expected = plain_batches(shapes, 4)[0]
    options = {"batch_size": 4, "shuffle": False, "num_workers": 0, "dtype": torch.bfloat16}
    batch = without_count(next(iter(vd.Loader(shapes, **options))))
    assert_same_batch(batch, vd.Batch(expected).to("cpu", torch.bfloat16))
    batch = next(iter(vd.Loader(shapes, device="meta", **options)))
    del batch["num_items_in_batch"]
    assert {key: (value.shape, value.device.type) for key, value in batch.items()} == {
        key: (value.shape, "meta") for key, value in expected.items()
    }


def test_the_cuda_branch_works_one_batch_ahead_and_raises_in_turn(monkeypatch):
    """With CUDA's streams mocked: this checks the order of the calls, and nothing about a GPU."""
    cuda = MagicMock()
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(device, "_side_stream", cuda.Stream)
    drafts = [MagicMock(**{"finish.return_value": vd.Batch(number=number)}) for number in range(2)]
    assert list(device.finish_on(torch.device("cuda:0"), torch.float32, drafts)) == [{"number": 0}, {"number": 1}]
    batches = device.finish_on(torch.device("cuda:0"), torch.float32, [*drafts, vd.DataError("third")])
    assert next(batches) == {"number": 0}
    assert drafts[1].finish.call_count == 2
    assert next(batches) == {"number": 1}
    with pytest.raises(vd.DataError, match="third"):
        next(batches)
    assert cuda.current_stream().wait_event.call_count == 5


SMALL_SHM_SCRIPT = """
import sys, numpy as np, torch, vlm_data as vd
processor = vd.Processor.from_pretrained(sys.argv[1])
image = np.random.default_rng(0).integers(0, 256, (980, 980, 3), np.uint8)
messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
dataset = vd.ConversationDataset([{"messages": messages, "image": image}] * 12, processor)
expected = processor.transform(image)[0].repeat(2, 1)
stock = torch.utils.data.DataLoader(dataset, 2, num_workers=2, collate_fn=vd.Collator(processor))
print(sum(torch.equal(b["pixel_values"], expected) for l in (vd.Loader(dataset, batch_size=2), stock) for b in l))
"""


def test_a_small_dev_shm_works(demo):
    private_mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=10m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or os.geteuid() or subprocess.run([*private_mount, "true"]).returncode:
        pytest.skip("needs the right to mount a private /dev/shm")
    command = [*private_mount, sys.executable, "-c", SMALL_SHM_SCRIPT, demo / "model"]
    assert subprocess.check_output(command, text=True, timeout=200).split()[-1] == "12"


def test_images_after_a_long_run_of_text_come_whole_and_in_order(tiny):
    """Workers take text several batches at a time, and hand back what follows an image."""
    questions = [(noise(60, 60, number), "Q") if 70 <= number < 90 else "Q" for number in range(110)]
    records = [{"messages": chat(question, f"A{number}")} for number, question in enumerate(questions)]
    dataset = vd.ConversationDataset(records, tiny)
    loader = vd.Loader(dataset, batch_size=1, shuffle=False, num_workers=2)
    for _ in range(2):
        for batch, expected in zip(loader, plain_batches(dataset, 1), strict=True):
            assert_same_batch(without_count(batch), expected)


def test_a_moved_batch_keeps_its_attributes_when_a_trainer_makes_it_anew(shapes):
    batch = next(iter(vd.Loader(shapes, batch_size=2, num_workers=0))).to("meta")
    assert len(vd.Batch(dict(batch)).origins) == 2
