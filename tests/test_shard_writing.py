"""`vlm-data shard`: what it writes reads back as its source did, here and in stock webdataset."""

import base64
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from clips import write_clip
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from processes import launch
from servers import serving
from support import (
    assert_same_batches,
    asset,
    chat,
    encoded,
    noise,
    ours,
    plain_batches,
    read_all,
    video,
    write_jsonl,
    write_tar,
)
from typer.testing import CliRunner

import vlm_data as vd
from vlm_data.cli import app
from vlm_data.sharding import job
from vlm_data.shards.shard import LocalShard

SMALL = {"min_pixels": 56 * 56, "max_pixels": 56 * 84}


def stock_samples(folder):
    return list(webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False))


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*")}


def assert_reads_the_same(data, out, processor, kind=vd.ConversationDataset, **options):
    vd.write_shards(data, out, num_workers=0, **options)
    assert_same_batches(plain_batches(kind(data, processor, **options), 3), plain_batches(kind(out, processor), 3))


def test_stock_webdataset_reads_the_records_in_order_with_their_media_unchanged(media_file, tmp_path):
    written = vd.write_shards(media_file, tmp_path / "out", records_per_shard=5, num_workers=2)
    assert (written.shards, written.records, written.skipped, written.pending) == (5, 23, 0, 0)
    for number, (sample, record) in enumerate(zip(stock_samples(tmp_path / "out"), read_all(media_file), strict=True)):
        assert sample["__key__"] == f"{number:09}"
        stored = json.loads(sample["json"])
        for ours_, theirs in zip(stored["messages"][0]["content"], record["messages"][0]["content"], strict=True):
            if isinstance(theirs, dict) and (kind := theirs["type"]) != "text":
                assert sample[ours_[kind]] == (media_file.parent / theirs[kind]).read_bytes()
                ours_[kind] = theirs[kind]
        assert stored == record


def test_a_shard_has_the_bytes_that_webdataset_would_write(media_file, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "webdataset", None)
        vd.write_shards(media_file, tmp_path / "out", num_workers=0)
    with webdataset.TarWriter(str(tmp_path / "stock.tar"), encoder=False, mtime=0) as writer:
        for sample in stock_samples(tmp_path / "out"):
            writer.write(sample)
    assert (tmp_path / "out/shard-000000.tar").read_bytes() == (tmp_path / "stock.tar").read_bytes()


@pytest.mark.parametrize("batching", [{"batch_size": 4}, {"max_tokens": 400, "rank": 1, "world_size": 2}])
def test_a_loader_gives_the_sources_batches(media_file, tiny, tmp_path, batching):
    vd.write_shards(media_file, tmp_path / "out", records_per_shard=7)
    source, shards = (vd.ConversationDataset(data, tiny) for data in (media_file, tmp_path / "out"))
    assert_same_batches(vd.Loader(source, num_workers=0, **batching), vd.Loader(shards, num_workers=2, **batching))


def test_a_cost_table_reads_no_media(media_file, tiny, tmp_path, monkeypatch):
    vd.write_shards(media_file, tmp_path / "out")
    steps = len(vd.Loader(vd.ConversationDataset(media_file, tiny), max_tokens=300, num_workers=0))
    monkeypatch.setattr(LocalShard, "read", lambda *_: pytest.fail("A member was read."))
    assert len(vd.Loader(vd.ConversationDataset(tmp_path / "out", tiny), max_tokens=300, num_workers=0)) == steps


def test_every_way_to_name_a_medium_on_disk(tiny, tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(12):
        noise(56, 56, number).save(tmp_path / f"frames/{number}.jpg")
    noise(60, 90).save(tmp_path / "a.v2.final.PNG")
    noise(70, 70).save(tmp_path / "0.jpg")
    shutil.copy(write_clip(tmp_path / "clip.mp4", frames=40), tmp_path / "no-ending")
    noise(56, 56).save(tmp_path / "moving.gif", save_all=True, append_images=[noise(56, 56, 1)] * 3, duration=500)
    picture = base64.b64encode(encoded(noise(56, 84), "WEBP")).decode()
    turns = [{"from": "human", "value": "<img>a.v2.final.PNG</img><img>0.jpg</img>Hm?"}, {"from": "gpt", "value": "A"}]
    records = [
        {"messages": chat("<image><image><image>", "Two."), "images": ["a.v2.final.PNG", "0.jpg", "a.v2.final.PNG"]},
        {"messages": chat("<image>Its name?", "a.v2.final.PNG"), "image": "a.v2.final.PNG"},
        {"messages": chat("Many", "Yes"), "images": [f"frames/{11 - number}.jpg" for number in range(12)]},
        {"messages": json.dumps(chat("<image>Q", "A")), "images": "['0.jpg']"},
        {"conversations": turns},
        {"messages": chat(({"type": "image_url", "image_url": {"url": f"data:;base64,{picture}"}}, "Q"), "A")},
        {"messages": chat(({"type": "image", "source": {"type": "base64", "data": picture}}, "Q"), "A")},
        {"messages": chat((video("frames", **SMALL), "Q"), "A")},
        {"messages": chat("<video>Q", "frames"), "video": "frames"},
        {"messages": chat("<video>Q", "A"), "videos": ["frames/3.jpg", "frames/1.jpg"]},
        {"messages": chat((video("clip.mp4", video_start=1, **SMALL), video("clip.mp4", video_end=1, **SMALL)), "A")},
        {"messages": chat((video("no-ending", **SMALL), video("moving.gif", **SMALL), "Q"), "A")},
        {"image": f"file://{tmp_path}/0.jpg", "caption": "A <b>cat</b>."},
        {"messages": chat("No <image> here", "None."), "id": 2**40, "note": {"any": [1.5, None]}},
    ]
    assert_reads_the_same(write_jsonl(tmp_path / "train.jsonl", records), tmp_path / "out", tiny)
    samples = stock_samples(tmp_path / "out")
    assert all(re.fullmatch(r"json|\d+\.[a-z0-9]+|__\w+__", name) for sample in samples for name in sample)
    assert {"0.png", "1.jpg"} == {name for name in samples[0] if name[0].isdigit()}
    assert picture.encode() not in samples[5]["json"] + samples[6]["json"]
    assert json.loads(samples[-1]["json"]) == records[-1]
    assert_reads_the_same(tmp_path / "out", tmp_path / "again", tiny)


def test_media_in_memory(tiny, tmp_path):
    turned = noise(56, 112)
    turned.getexif()[0x0112] = 6
    png, frames = encoded(noise(56, 56)), np.stack([noise(56, 56, seed) for seed in range(4)])
    noise(60, 60).save(tmp_path / "a.jpg")
    images = [png, {"bytes": png, "path": "x.png"}, turned, noise(60, 60).convert("LA"), np.array(noise(84, 56))]
    images += [torch.rand(3, 56, 56), tmp_path / "a.jpg", Image.open(tmp_path / "a.jpg")]
    records = [{"messages": chat("Q", "A"), "image": image, "score": np.float32("nan")} for image in images]
    records += [{"messages": chat("<image>?", "A"), "blob": b"\0\1"}]
    records += [{"messages": chat("Q", "A"), "video": frames, "blob": b"\0\1"}]
    assert_reads_the_same(records, tmp_path / "out", tiny)
    samples = stock_samples(tmp_path / "out")
    assert (samples[7]["0.jpg"], samples[-1]["4.bin"]) == ((tmp_path / "a.jpg").read_bytes(), b"\0\1")


def test_pairs_and_a_users_function(tiny, tmp_path):
    noise(56, 56).save(tmp_path / "a.png")
    noise(84, 56).save(tmp_path / "b.png")
    pair = {"prompt": "<image>Q", "chosen": "A", "rejected": "B", "images": ["a.png"], "rejected_images": ["b.png"]}
    assert_reads_the_same([pair], tmp_path / "pairs", tiny, vd.PreferenceDataset, media_root=tmp_path)
    options = {"media_root": tmp_path, "convert": lambda row: {"messages": chat(row["q"], "A"), "image": row["pic"]}}
    assert_reads_the_same([{"q": "Q", "pic": "a.png"}], tmp_path / "own", tiny, **options)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(["a.png", "0.png", "1.png", "json"]), st.booleans()), min_size=1, max_size=4))
def test_names_never_get_mixed_up_with_text_or_each_other(tiny, tmp_path_factory, shown):
    folder = tmp_path_factory.mktemp("names")
    for seed, name in enumerate(["a.png", "0.png", "1.png", "json"]):
        noise(56, 56, seed).save(folder / name, "PNG")
    names = [name for name, _ in shown]
    answer = next((name for name, is_said in shown if is_said), "A")
    assert_reads_the_same([{"messages": chat("Q", answer), "images": names}], folder / "out", tiny, media_root=folder)


def test_a_signed_url_is_fetched_and_left_out(tiny, tmp_path):
    noise(56, 56).save(tmp_path / "a.png")
    with serving(tmp_path) as server:
        vd.write_shards([{"messages": chat("Q", "A"), "image": f"{server.url}/a.png?key=secret"}], tmp_path / "out")
    assert b"secret" not in b"".join(files_in(tmp_path / "out").values())
    assert len(vd.ConversationDataset(tmp_path / "out", tiny)[0].media) == 1


def test_real_videos_keep_their_frames_and_times(tmp_path):
    clips = [path for path in sorted(asset("data/videos").rglob("*.*")) if path.stat().st_size < 600_000]
    records = [{"messages": chat((video(clip, nframes=2, **SMALL), "Q"), "A")} for clip in clips]
    assert len(records) > 5
    assert_reads_the_same(records, tmp_path / "out", ours("qwen3-vl"))


def test_a_bad_record_stops_it_or_is_left_out(tiny, tmp_path, caplog):
    good = {"messages": chat("Q", "A")}
    data = write_jsonl(tmp_path / "train.jsonl", [good, good, {**good, "image": "gone.png"}, good])
    with pytest.raises(vd.DataError, match=r"train.jsonl:3: the image .*gone.png does not exist"):
        vd.write_shards(data, tmp_path / "out", records_per_shard=1, num_workers=2)
    with pytest.raises(vd.DataError, match="not all its shards are written"):
        vd.ConversationDataset(tmp_path / "out/*.tar", tiny)
    assert vd.write_shards(data, tmp_path / "out", on_error="skip")[:2] == (4, 3)
    assert caplog.text.count("train.jsonl:3") == 1
    assert [sample["__key__"][-1] for sample in stock_samples(tmp_path / "out")] == ["0", "1", "3"]
    assert len(list(vd.ConversationDataset(tmp_path / "out", tiny))) == 3
    with pytest.raises(vd.DataError, match="over the error budget"):
        vd.write_shards([{**good, "image": "gone.png"}] * 20, tmp_path / "none", on_error="skip")


def test_a_rerun_counts_what_was_left_out_and_takes_what_is_mended(tmp_path):
    records = [{"messages": chat("Q", "A"), "image": None if number % 10 else "a.png"} for number in range(200)]
    options = {"media_root": tmp_path, "records_per_shard": 20, "num_workers": 0}
    for _ in range(3):
        with pytest.raises(vd.DataError, match="over the error budget"):
            vd.write_shards(records, tmp_path / "out", on_error="skip", **options)
    assert vd.write_shards(records, tmp_path / "out", on_error="skip", error_budget=1, **options).skipped == 20
    with pytest.raises(vd.DataError, match="does not exist"):
        vd.write_shards(records, tmp_path / "out", **options)
    noise(56, 56).save(tmp_path / "a.png")
    assert vd.write_shards(records, tmp_path / "out", **options).records == len(read_all(tmp_path / "out")) == 200


def write_until_killed(data, out, at):
    stow = job.stow

    def dying(record, root):
        if record.origin.record == at and (out / "shard-000001.facts").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return stow(record, root)

    job.stow = dying
    vd.write_shards(data, out, records_per_shard=10, num_workers=0)


def test_it_goes_on_after_a_kill(mixed_file, tiny, tmp_path):
    out = tmp_path / "out"
    assert launch(write_until_killed, mixed_file, out, 25, ranks=1) == [-signal.SIGKILL]
    assert len(stock_samples(out)) == 20
    with pytest.raises(vd.DataError, match="not all its shards are written"):
        vd.ConversationDataset(out, tiny)
    first = (out / "shard-000000.tar").stat().st_mtime_ns
    os.truncate(out / "shard-000001.tar", 2048)
    vd.write_shards(mixed_file, out)
    vd.write_shards(mixed_file, tmp_path / "whole", records_per_shard=10)
    assert files_in(out) == files_in(tmp_path / "whole")
    assert (out / "shard-000000.tar").stat().st_mtime_ns == first and not list(out.glob("*.tmp"))


def test_the_folder_is_not_searched_for_each_shard(tmp_path, monkeypatch):
    monkeypatch.delattr(job, "remove_unfinished")
    assert vd.write_shards([{"text": "A"}] * 3, tmp_path / "out", records_per_shard=1, num_workers=0).shards == 3


def shard_command(*arguments):
    result = CliRunner().invoke(app, ["shard", *map(str, arguments)])
    assert result.exit_code == 0, result.output


def test_ranks_share_the_work(mixed_file, tmp_path):
    assert launch(shard_command, mixed_file, tmp_path / "out", "--shard-size", 0.2) == [0, 0]
    alone = vd.write_shards(mixed_file, tmp_path / "alone", shard_size=200_000, rank=1, world_size=2)
    assert alone.pending >= alone.shards > 2
    vd.write_shards(mixed_file, tmp_path / "alone", rank=0, world_size=2)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "alone")


def test_it_never_writes_over_other_data(tmp_path):
    noise(56, 56).save(tmp_path / "a.png")
    data = write_jsonl(tmp_path / "train.jsonl", [{"messages": chat("Q", "A"), "image": "a.png"}])
    vd.write_shards(data, tmp_path / "out")
    noise(56, 56, 1).save(tmp_path / "a.png")
    for other in (data, [{"messages": chat("Q", "B")}]):
        with pytest.raises(vd.DataError, match="shards of other data"):
            vd.write_shards(other, tmp_path / "out")
    result = CliRunner().invoke(app, ["shard", str(data), str(tmp_path)])
    assert result.exit_code == 1 and "Name a new folder" in result.output
    with pytest.raises(ValueError, match="written to a disk, not to s3://bucket/x"):
        vd.write_shards(data, "s3://me:secret@bucket/x")


def test_others_shards_are_written_anew_with_all_their_members(tiny, tmp_path):
    members = {"a.jpg": encoded(noise(56, 56), "JPEG"), "a.txt": "A cat.", "a.emb.npy": b"vector"}
    assert_reads_the_same(write_tar(tmp_path / "0.tar", members), tmp_path / "out", tiny)
    assert stock_samples(tmp_path / "out")[0]["1.emb.npy"] == b"vector"


def test_shards_of_version_1_open(tiny):
    dataset = vd.ConversationDataset(Path(__file__).with_name("shards_v1"), tiny)
    image, clip = (sample.media[0] for sample in (dataset[0], dataset[1]))
    assert (image.height, image.width, image.orientation, len(clip.timeline), clip.timeline.rate) == (56, 28, 6, 6, 10)
    assert dataset.identity["data"] == "1caebc5dca9d68f0"
    assert [len(batch["input_ids"]) for batch in plain_batches(dataset, 3)] == [3]
