"""Data behind URLs: a loopback HTTP server with a network's faults, and a real S3 server."""

import json
import logging
import os
import pickle
import shutil
import time
import traceback
from collections import Counter
from itertools import islice

import pytest
from processes import launch
from servers import running_s3, serving
from support import (
    all_ranks,
    assert_same_batches,
    chat,
    encoded,
    noise,
    plain_batches,
    read_all,
    records_in,
    write_jsonl,
    write_tar,
)
from torch.utils.data import Subset

import vlm_data as vd
from vlm_data.remote import file as remote_file
from vlm_data.remote.urls import redact

RECORDS, RUN = 192, 45  # so many of these records are a MiB
QUICK = {"storage_options": {"retry_wait": 0.001}}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Loose files, our shards of them, and two shards of captions."""
    folder = tmp_path_factory.mktemp("store")
    for name in ("loose", "captions"):
        (folder / name).mkdir()
    records = []
    for number in range(RECORDS):
        noise(56 + number % 3 * 28, 84, number).save(folder / f"loose/{number} a.png")
        records.append({"messages": chat("Q", "The shape is red. " * (1 + number % 4)), "image": f"{number} a.png"})
    vd.write_shards(write_jsonl(folder / "loose/train.jsonl", records), folder / "ours", records_per_shard=64)
    for shard in range(2):
        pairs = [{f"{key}.png": encoded(noise(56, 56, key)), f"{key}.txt": f"{shard} {key}"} for key in range(5)]
        write_tar(folder / f"captions/{shard}.tar", [member for pair in pairs for member in pair.items()])
    return folder


@pytest.fixture
def server(store, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(folder := shutil.copytree(store, tmp_path / "served")) as server:
        server.folder = folder
        yield server


def tar_bytes(store):
    return sum(tar.stat().st_size for tar in store.glob("ours/*.tar"))


def assert_reads_as_local(url, local, processor, loader=None, **options):
    loader = {"max_tokens": 256, "locality": 8, "num_workers": 0} | (loader or {})
    remote, local = vd.ConversationDataset(url, processor, **options), vd.ConversationDataset(local, processor)
    assert_same_batches(vd.Loader(remote, **loader), vd.Loader(local, **loader))


@pytest.mark.parametrize("pattern", ["ours", "ours/", "ours/*.tar", "ours/shard-{000000..000002}.tar", "captions"])
def test_folders_globs_and_brace_patterns(server, store, tiny, pattern):
    assert_reads_as_local(f"{server.url}/{pattern}", f"{store}/{pattern}", tiny)


def test_workers_and_a_stock_loader(server, store, tiny, tmp_path):
    assert_reads_as_local(f"{server.url}/ours", store / "ours", tiny, {"num_workers": 2})
    assert sum(server.tar_requests()) <= tar_bytes(store)
    remote = vd.ConversationDataset(f"{server.url}/ours/shard-000001.tar", tiny, cache_dir=tmp_path / "other")
    local = vd.ConversationDataset(store / "ours/shard-000001.tar", tiny)
    assert_same_batches(plain_batches(pickle.loads(pickle.dumps(remote)), 8), plain_batches(local, 8))


@pytest.mark.parametrize("batching", [{"batch_size": 4}, {"max_tokens": 256}])
def test_a_node_fetches_its_share_in_few_requests_and_then_nothing(server, store, tiny, tmp_path, batching):
    seen, server.delay = [], 0.01
    for rank in range(2):
        dataset = vd.ConversationDataset(f"{server.url}/ours", tiny, cache_dir=tmp_path / f"node{rank}")
        loader = vd.Loader(dataset, rank=rank, world_size=2, num_workers=0, locality=16, **batching)
        server.served.clear()
        len(loader)
        assert not server.tar_requests()  # the cost table comes from the facts
        seen += records_in(loader)
        assert sum(served.size for served in server.served) < 1.2 * tar_bytes(store) / 2
        assert len(server.tar_requests()) < RECORDS / 2 / 3
        server.served.clear()
        loader.set_epoch(0)
        assert len(list(loader)) == len(loader) and not server.served
    assert Counter(seen) == dict.fromkeys(range(64), 3)


def test_a_subset_in_a_mixture_fetches_only_what_is_drawn(server, store, tiny, mixed):
    subset = Subset(vd.ConversationDataset(f"{server.url}/ours", tiny), range(RECORDS - 1, 0, -2))
    loader = vd.Loader(vd.Mixture([mixed, subset], [1, 1], epoch_size=48), max_tokens=256, num_workers=0)
    assert len(records_in(loader)) == 48
    assert sum(server.tar_requests()) < 1.2 * tar_bytes(store) * 24 / RECORDS


def test_resuming_is_exact_and_fetches_nothing_earlier(server, store, tiny, tmp_path):
    def loader(data, cache, **options):
        dataset = vd.ConversationDataset(data, tiny, cache_dir=tmp_path / cache)
        return vd.Loader(dataset, max_tokens=256, num_workers=0, **options)

    first = loader(store / "ours", "local", locality=RUN)
    batches = iter(first)
    list(islice(batches, len(first) * 3 // 4))
    resumed = loader(f"{server.url}/ours", "remote")
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert_same_batches(resumed, batches)
    assert sum(server.tar_requests()) < 0.35 * tar_bytes(store)
    with pytest.raises(ValueError, match=f"locality is {RUN} there and 1 here"):
        loader(store / "ours", "local").load_state_dict(resumed.state_dict())


@pytest.mark.parametrize("data", ["ours", "captions/{0..1}.tar"])
def test_delays_drops_and_503s_change_nothing(server, store, tiny, monkeypatch, data):
    monkeypatch.setattr(remote_file, "SILENCE_SECONDS", 0.3)
    faults, counts = [503, "dropped", None, 429, None, "silent", None, "dropped", 500], Counter()

    def fault(name):
        counts[name] += 1
        return faults[counts[name] - 1] if counts[name] <= len(faults) else None

    server.fault = fault
    assert_reads_as_local(f"{server.url}/{data}", f"{store}/{data}", tiny, {"num_workers": 2}, **QUICK)


@pytest.mark.parametrize("failing", [".json", ".facts", ".tar"])
def test_an_outage_stops_the_run_and_shows_no_secret(server, tiny, caplog, failing):
    caplog.set_level(logging.DEBUG)
    server.fault = lambda name: 503 if name.endswith(failing) else None
    url = server.url.replace("//", "//me:secret@") + "/ours?signature=se%2Bcret"
    with pytest.raises(vd.StorageError, match=rf"cannot read {server.url}/ours/shard.*: HTTP 503") as caught:
        dataset = vd.ConversationDataset(url, tiny, on_error="skip", error_budget=1, **QUICK)
        list(vd.Loader(dataset, max_tokens=256, num_workers=0))
    path, headers = server.asked[-1]
    assert path.endswith("?signature=se%2Bcret") and headers["Authorization"] == "Basic bWU6c2VjcmV0"
    told = caplog.text + "".join(traceback.format_exception(caught.value, limit=0))
    assert "retrying" in told and "cret" not in told and "bWU6" not in told


def test_state_origins_and_the_cache_hold_no_secret(server, tiny, tmp_path):
    for data in ("ours", "captions/0.tar", "loose/train.jsonl"):
        dataset = vd.ConversationDataset(f"{server.url.replace('//', '//me:secret@')}/{data}?key=secret", tiny)
        loader = vd.Loader(Subset(dataset, range(4)), max_tokens=256, num_workers=0)
        origins = next(iter(loader)).origins
        assert origins[0].file.startswith(f"{server.url}/{data}") and "secret" not in repr(
            [origins, loader.state_dict()]
        )
    files = [file for file in (tmp_path / "cache").rglob("*") if file.is_file()]
    assert not any(b"secret" in bytes(file) + file.read_bytes() for file in files)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://KEY:se/cr+et@bucket/a.tar", "s3://bucket/a.tar"),
        ("https://me:p#a?ss@host:8080/a?sig=x", "https://host:8080/a"),
        ("https://token@host/a#x", "https://host/a"),
        ("http://host:80/a@b.tar", "http://host:80/a@b.tar"),
        ("hf://datasets/org/name@main/a.tar", "hf://datasets/org/name@main/a.tar"),
    ],
)
def test_redaction(url, shown):
    assert redact(url) == shown


def test_a_truncated_changed_or_missing_shard_is_named(server, tiny):
    first, second, third = sorted(server.folder.glob("ours/*.tar"))
    dataset = vd.ConversationDataset(f"{server.url}/ours", tiny)
    dataset[64]
    first.write_bytes(first.read_bytes().replace(b"red", b"tan"))
    os.truncate(second, 100_000)
    third.unlink()
    for index, cause in {0: "0.tar has changed", 127: "1.tar: the shard is truncated", 128: "2.tar: .*missing"}.items():
        with pytest.raises(vd.DataError, match=f"{server.url}/ours/shard-00000{cause}"):
            dataset[index]
    with pytest.raises(vd.DataError, match=r"none\.tar: no such file"):
        vd.ConversationDataset(f"{server.url}/none.tar", tiny)


def test_others_shards_are_fetched_once_until_they_change(server, tiny):
    for _ in range(2):
        assert len(plain_batches(vd.ConversationDataset(f"{server.url}/captions/0.tar", tiny), 1)) == 5
    assert server.tar_requests() == [(server.folder / "captions/0.tar").stat().st_size]
    shutil.copyfile(server.folder / "captions/1.tar", server.folder / "captions/0.tar")
    assert_reads_as_local(f"{server.url}/captions/0.tar", server.folder / "captions/1.tar", tiny)


@pytest.mark.parametrize("sends_ranges", [True, False])
def test_an_edit_shows_where_the_server_sends_no_tag(server, sends_ranges):
    server.sends_tags, server.sends_ranges = False, sends_ranges
    for text in ("Old.", "New."):
        write_tar(server.folder / "0.tar", {"k.txt": text})
        assert read_all(f"{server.url}/0.tar") == [{"text": text}]


def test_remote_shards_are_written_anew_in_few_requests(server, store, tmp_path):
    vd.write_shards(f"{server.url}/ours", tmp_path / "out", num_workers=0)
    assert read_all(tmp_path / "out") == read_all(store / "ours") and len(server.tar_requests()) < RECORDS / 2


def test_bad_urls_and_options_are_explained(server, tiny):
    with pytest.raises(vd.DataError, match="must start with its one protocol") as caught:
        read_all(f"simplecache::{server.url}/ours?key=secret")
    assert "secret" not in str(caught.value)
    with pytest.raises(vd.DataError, match="endpoint_url"):
        vd.ConversationDataset(f"{server.url}/ours", tiny, storage_options={"endpoint_url": "x"})
    server.fault = lambda name: 403 if name == "0 a.png" else None
    assert "HTTP 403" in str(vd.ConversationDataset(f"{server.url}/loose/train.jsonl", tiny, on_error="skip")[0].error)


def test_a_server_without_ranges_sends_each_shard_once(server, store, tiny, caplog):
    server.sends_ranges = False
    assert_reads_as_local(f"{server.url}/ours", store / "ours", tiny)
    assert caplog.text.count("fetched whole") == 3
    assert_reads_as_local(f"{server.url}/captions", store / "captions", tiny)


def disk_use(folder):
    return sum(file.stat().st_blocks * 512 for file in folder.glob("*") if file.is_file())


def read_as_a_rank(url, model, cache, size):
    dataset = vd.ConversationDataset(url, vd.Processor.from_pretrained(model), cache_dir=cache, cache_size=size)
    assert len(records_in(vd.Loader(dataset, batch_size=4, num_workers=1, locality=4))) == RECORDS / 2


def test_ranks_share_one_cache_within_its_limit(server, store, demo, tmp_path):
    for size in (tar_bytes(store) // 3, 1 << 30):
        server.served.clear()
        assert launch(read_as_a_rank, f"{server.url}/ours", demo / "model", tmp_path / str(size), size) == [0, 0]
        assert 0 < disk_use(tmp_path / f"{size}/remote") <= size
        assert sum(server.tar_requests()) < 1.2 * tar_bytes(store)
    assert sum(served.name.endswith(".facts") for served in server.served) == 3


def test_a_damaged_cache_mends_itself(server, store, tiny, tmp_path):
    list(all_ranks(vd.ConversationDataset(f"{server.url}/ours", tiny), 1, batch_size=64)[0])
    for file in (tmp_path / "cache/remote").glob("*.*"):
        file.write_bytes(file.read_bytes()[:5000][::-1])
    assert_reads_as_local(f"{server.url}/ours", store / "ours", tiny)


def test_a_data_file_and_its_media_by_url(server, store, tiny):
    server.sends_tags, data = False, server.folder / "loose/train.jsonl"
    lines = data.read_text().splitlines(keepends=True)
    for text in (lines[1] + lines[5], lines[5] + lines[1]):  # of one size
        data.write_text(text)
        assert_reads_as_local(f"{server.url}/loose/train.jsonl", data, tiny)
    assert_reads_as_local(data, data, tiny, media_root=f"{server.url}/loose")
    (server.folder / "loose/5 a.png").unlink()
    with pytest.raises(vd.DataError, match=rf"{server.url}/loose/train.jsonl:1: .*5%20a.png: no such file"):
        vd.ConversationDataset(f"{server.url}/loose/train.jsonl", tiny)[0]


def test_s3(store, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    options = running_s3()
    system = pytest.importorskip("s3fs").S3FileSystem(**options)
    system.mkdir(bucket := f"shards-{time.time_ns()}")
    for file in [*store.glob("ours/shard*"), *store.glob("captions/*"), store / "loose/0 a.png"]:
        system.pipe(f"{bucket}/{file.relative_to(store)}", file.read_bytes())
    for data in ("ours", "ours/shard-0?000[0-2].tar", "captions"):
        assert_reads_as_local(
            f"s3://{bucket}/{data}", f"{store}/{data}", tiny, {"num_workers": 2}, storage_options=options
        )
    data = write_jsonl(tmp_path / "one.jsonl", [{"messages": chat("Q", "A"), "image": f"s3://{bucket}/loose/0 a.png"}])
    assert vd.ConversationDataset(data, tiny, storage_options=options)[0].media[0].width == 56

    system.pipe(f"{bucket}/ours/shard-000001.tar", b"short")
    with pytest.raises(vd.DataError, match=rf"s3://{bucket}/ours/shard-000001.tar: the shard is truncated"):
        vd.ConversationDataset(f"s3://{bucket}/ours", tiny, cache_dir=tmp_path / "new", storage_options=options)[64]
    with pytest.raises(vd.StorageError, match="PermissionError") as caught:
        vd.ConversationDataset(f"s3://{bucket}/ours", tiny, storage_options=options | {"secret": "wrong-secret"})
    assert "wrong-secret" not in str(caught.value)
    system.rm(bucket, recursive=True)
