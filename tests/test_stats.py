import json

import pytest
from support import PROSE, chat, supervised

import vlm_data as vd


@pytest.mark.parametrize("kind", [vd.Loader, vd.StreamLoader])
def test_stats_count_what_the_tensors_hold(kind, mixed, tiny, mixed_file):
    if kind is vd.Loader:
        loader = kind(mixed, batch_size=8, num_workers=0, dummy_media=True)
    else:
        records = map(json.loads, mixed_file.read_text().splitlines())
        loader = kind(records, tiny, batch_size=8, num_workers=0, dummy_media=True, media_root=mixed_file.parent)
    before, batches = loader.stats, list(loader)
    tokens = sum(int(batch["attention_mask"].sum()) for batch in batches)
    assert before == dict.fromkeys(loader.stats, 0)
    assert (loader.stats["batches"], loader.stats["samples"], loader.stats["tokens"]) == (8, 61, tokens)
    assert loader.stats["supervised"] == sum(map(supervised, batches))
    assert loader.stats["fill"] == tokens / sum(batch["input_ids"].numel() for batch in batches)
    loader.reset_stats()
    assert loader.stats == before


def test_packed_rows_are_filled_against_max_tokens_and_windows_are_full(mixed, tiny):
    rows = len(list(loader := vd.Loader(mixed, max_tokens=256, num_workers=0)))
    assert loader.stats["fill"] == sum(map(len, mixed)) / (256 * rows)
    list(loader := vd.Loader(vd.TokenDataset(PROSE, tiny, 8, 8), batch_size=4))
    assert loader.stats["fill"] == 1


def test_only_the_time_inside_the_loader_is_waiting(tiny, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("vlm_data.tally.perf_counter", lambda: clock[0])

    def slow(record):
        clock[0] += 1
        return record

    dataset = vd.ConversationDataset([{"messages": chat("Why?", "So.")}] * 4, tiny, convert=slow)
    for _ in (loader := vd.Loader(dataset, batch_size=2, num_workers=0)):
        clock[0] += 6
    assert (loader.stats["wait_seconds"], loader.stats["wait_share"]) == (4, 0.25)
