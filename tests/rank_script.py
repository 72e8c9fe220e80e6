"""What each rank runs under torchrun, for test_distributed.py. Each check asserts, and then notes its name."""

import copy
import datetime
import os
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as distributed
from processes import as_a_host_of_its_own
from support import chat, noise, records_in, supervised, video, write_jsonl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForImageTextToText

import vlm_data as vd
from vlm_data import meeting
from vlm_data.index import build

device, (checkpoint, data, folder) = sys.argv[1], map(Path, sys.argv[2:])
if device == "cuda":
    torch.backends.cudnn.allow_tf32 = False
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    as_a_host_of_its_own(os.environ["RANK"])
torch.multiprocessing.set_start_method("fork")  # this script has no main guard
processor = vd.Processor.from_pretrained(checkpoint)
reference = AutoModelForImageTextToText.from_pretrained(checkpoint).train().to(device)
distributed.init_process_group("nccl" if device == "cuda" else "gloo")
rank = distributed.get_rank()
dataset = vd.ConversationDataset(data, processor, cache_dir=folder / "shared", on_error="skip")


def gathered(value):
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def ddp():
    return DistributedDataParallel(copy.deepcopy(reference))


def fsdp2():
    model, mesh = copy.deepcopy(reference), init_device_mesh(device, (2,))
    for block in (*model.model.visual.blocks, *model.model.language_model.layers, model):
        fully_shard(block, mesh=mesh)
    return model


def check_gradients(wrap, accumulate, dataset=dataset, **size):
    """Each window's gradient is that of one process with all its samples in one padded batch."""
    model, loader = wrap(), vd.Loader(dataset, accumulate=accumulate, num_workers=1, device=device, **size)
    assert accumulate == 1 or len(loader) % accumulate  # the last window is short
    window, seen, text_only = [], [], 0
    for batch in loader:
        (model(**batch).loss / accumulate).backward()
        window += records_in([batch])
        text_only += not any(dataset[record].media for record in records_in([batch]))
        if batch.ends_window:
            records = [record for part in gathered(window) for record in part]
            reference.zero_grad()
            whole = vd.Collator(processor, dummy_media=True)([dataset[i] for i in records])
            reference(**whole.to(device)).loss.backward()
            for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
                grad = ours.grad.full_tensor() if wrap is fsdp2 else ours.grad
                torch.testing.assert_close(grad, expected.grad, rtol=1e-4, atol=2e-6)
            model.zero_grad()
            seen, window = seen + records, []
            first, second = gathered(loader.state_dict())
            assert first == second
    assert sorted(seen) == list(range(len(dataset)))
    assert sum(gathered(text_only)) > 0


def check_ddp():
    check_gradients(ddp, 4, max_tokens=280)
    check_gradients(ddp, 1, batch_size=1)  # an odd count, so one rank ends on filler


def check_fsdp2():
    check_gradients(fsdp2, 4, max_tokens=280)
    check_gradients(fsdp2, 3, batch_size=2, group_by_length=True)


def check_image_and_video_beside_text():
    frames = video([noise(56, 56, seed) for seed in range(3)], max_pixels=56 * 56)
    questions = [(noise(56, 56), frames, "Q"), "Q", (frames, "Q"), "Q", (noise(56, 56), "Q"), (frames, "Q")]
    both = vd.ConversationDataset([{"messages": chat(question, "A")} for question in questions], processor)
    loader = vd.Loader(both, batch_size=1, shuffle=False, num_workers=0)
    assert gathered(records_in([next(iter(loader))])) == [[0], [1]]
    for wrap in (fsdp2, ddp):
        check_gradients(wrap, 1, both, batch_size=1, shuffle=False)
        check_gradients(wrap, 1, both, max_tokens=48)
    model, sampler = fsdp2(), DistributedSampler(both, shuffle=False)
    for batch in DataLoader(both, sampler=sampler, collate_fn=vd.Collator(processor)):
        model(**batch.to(device)).loss.backward()


@torch.no_grad()
def check_evaluation():
    totals = torch.zeros(2, device=device)
    for batch in vd.Loader(dataset, max_tokens=280, shuffle=False, num_workers=0, device=device):
        totals += totals.new_tensor([reference(**batch).loss * batch.num_items_in_batch, supervised(batch)])
    distributed.all_reduce(totals)
    whole = vd.Collator(processor)(list(dataset)).to(device)
    torch.testing.assert_close(totals[0] / totals[1], reference(**whole).loss)


def check_collator():
    model = ddp()
    for batch in DataLoader(
        dataset, sampler=DistributedSampler(dataset), num_workers=1, collate_fn=vd.Collator(processor)
    ):
        model(**batch.to(device)).loss.backward()
        assert "pixel_values" in batch


def check_groups():
    expected = records_in(vd.Loader(dataset, max_tokens=280, num_workers=0))
    mesh = init_device_mesh(device, (1, 2), mesh_dim_names=("dp_replicate", "dp_shard"))
    for group in (distributed.group.WORLD, mesh, mesh["dp_shard"]):
        assert records_in(vd.Loader(dataset, max_tokens=280, num_workers=0, group=group)) == expected
    mesh = init_device_mesh(device, (1, 2), mesh_dim_names=("dp", "tp"))
    first, second = gathered(records_in(vd.Loader(dataset, max_tokens=280, num_workers=0, group=mesh["dp"])))
    assert first == second and len(first) == len(dataset)
    with pytest.raises(ValueError, match="only the data-parallel"):
        vd.Loader(dataset, max_tokens=280, group=mesh)


def slow_index(cache, seconds_a_part):
    """Returns how many parts this rank measured. A collective right after it has two seconds."""
    impatient = distributed.new_group(backend="gloo", timeout=datetime.timedelta(seconds=2))
    parts, measure = [], build.Job._measure

    def slow(job, number):
        if isinstance(job.indices, range):
            parts.append(number)
            time.sleep(seconds_a_part)
        return measure(job, number)

    records = [{"messages": chat("Q", f"A {number}")} for number in range(512)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build.Job, "_measure", slow)
        vd.Loader(vd.ConversationDataset(records, processor, cache_dir=cache), max_tokens=280, num_workers=0)
    distributed.barrier(impatient)
    return len(parts)


def check_shared_indexing():
    counts = gathered(slow_index(folder / "node0", 0.2))
    assert sum(counts) == 8 and min(counts) > 0


def check_waiting_for_a_slow_node():
    assert gathered(slow_index(folder / f"node{rank}", 0.5)) == [0, 8]


def check_a_store_that_outlived_a_restart():
    for seed in (0, 1):
        meeting._meetings.clear()
        distributed.barrier()
        time.sleep(0.2 * (rank == seed))
        assert len(vd.Loader(dataset, max_tokens=280, seed=seed)) > 0


def check_differing_ranks_all_stop():
    (node := folder / f"disk{rank}").mkdir()
    noise(56 + 56 * rank, 56).save(node / "a.png")
    file = write_jsonl(node / "train.jsonl", [{"messages": chat("Q", "A"), "image": "a.png"}] * 4)
    local = vd.ConversationDataset(file, processor, cache_dir=node)
    with pytest.raises((ValueError, RuntimeError), match="media files differ"):
        vd.Loader(local, max_tokens=280)
    with pytest.raises((ValueError, RuntimeError), match="seed is 0 there and 1 here"):
        vd.Loader(dataset, max_tokens=280, seed=rank)
    with pytest.raises((ValueError, RuntimeError), match="data is"):
        vd.Loader(vd.ConversationDataset([{"messages": chat("Q", f"{rank}")}], processor), batch_size=1)
    if rank == 1:
        (node / "a.png").unlink()
    with pytest.raises((vd.DataError, RuntimeError), match=r"disk1/a\.png does not exist"):
        vd.Loader(vd.ConversationDataset(file, processor, cache_dir=node / "new"), max_tokens=280)


for name, check in list(globals().items()):
    if name.startswith("check_") and check is not check_gradients:
        check()
        (folder / f"{name}.{rank}").touch()
distributed.destroy_process_group()
