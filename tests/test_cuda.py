"""Batches that are finished on a GPU."""

import pytest
import torch
from support import PROSE, assert_same_batch, chat, needs_gpu, noise, plain_batches, video, without_count
from torch.utils.data import DataLoader
from transformers import AutoModelForImageTextToText

import vlm_data as vd

pytestmark = needs_gpu


@pytest.fixture
def large_media(tiny):
    """Large enough for buffers to be reused, and for a copy to take time."""
    media = [noise(700 + seed, 600, seed) for seed in range(24)]
    media[::6] = [video([frame] * 3) for frame in media[::6]]
    return vd.ConversationDataset([{"messages": chat((medium, "Q"), "A")} for medium in media], tiny)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_finishing_on_cuda_equals_the_cpu(large_media, workers, dtype):
    held = list(vd.Loader(large_media, batch_size=2, shuffle=False, num_workers=workers, device="cuda", dtype=dtype))
    for batch, expected in zip(held, plain_batches(large_media, 2), strict=True):
        assert all(value.is_cuda for value in without_count(batch).values())
        assert_same_batch(batch.to("cpu"), vd.Batch(expected).to(dtype))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_model_far_behind_the_loader_still_reads_its_own_batch(large_media, workers):
    """Each batch is let go while the work on it is only queued."""
    copies = []
    for batch in vd.Loader(large_media, batch_size=2, shuffle=False, num_workers=workers, device="cuda"):
        torch.cuda._sleep(300_000_000)
        copies.append(vd.Batch({key: value.clone() for key, value in batch.items() if torch.is_tensor(value)}))
    for batch, expected in zip(copies, plain_batches(large_media, 2), strict=True):
        assert_same_batch(batch.to("cpu"), expected)


def test_a_stock_loader_pins_finished_batches(large_media, tiny):
    loader = DataLoader(large_media, batch_size=2, num_workers=2, collate_fn=vd.Collator(tiny), pin_memory=True)
    for batch, expected in zip(list(loader), plain_batches(large_media, 2), strict=True):
        assert all(value.is_pinned() for value in batch.values())
        assert len(batch.origins) == 2
        assert_same_batch(batch, expected)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("isolate", [False, True])
def test_windows_of_text_arrive_on_cuda(tiny, workers, isolate):
    dataset = vd.TokenDataset(PROSE.split(","), tiny, 16, 4, isolate_documents=isolate)
    on_cuda = list(vd.Loader(dataset, batch_size=3, num_workers=workers, device="cuda"))
    for batch, expected in zip(on_cuda, vd.Loader(dataset, batch_size=3), strict=True):
        assert batch["shift_labels"].is_cuda
        assert_same_batch(batch.to("cpu"), expected)


@torch.no_grad()
def test_packed_rows_on_cuda_give_the_loss_of_one_padded_batch_on_the_cpu(demo, mixed, tiny):
    model = AutoModelForImageTextToText.from_pretrained(demo / "model")
    expected = model(**vd.Collator(tiny)(list(mixed))).loss
    model.cuda()
    rows = [(model(**row).loss, row.num_items_in_batch) for row in vd.Loader(mixed, max_tokens=512, device="cuda")]
    loss = sum(loss * count for loss, count in rows) / sum(count for _, count in rows)
    torch.testing.assert_close(loss.cpu(), expected, rtol=1e-4, atol=0)
