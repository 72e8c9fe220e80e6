"""A user's own webdataset pipeline or Hugging Face stream, through our processor and packer."""

import json
from itertools import count, islice

import datasets
import pytest
import torch
import torch.distributed as distributed
import webdataset
from processes import launch
from support import assert_same_batches, chat, encoded, noise, read_all, records_in, supervised, text_of, write_mixed

import vlm_data as vd


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream")
    vd.write_shards(write_mixed(folder / "loose", 30), folder / "out", records_per_shard=12)
    return sorted(map(str, folder.glob("out/*.tar")))


def pipeline(tars, **options):
    return webdataset.WebDataset(tars, shardshuffle=False, **options)


@pytest.mark.parametrize("kind", ["raw", "decoded", "mapped", "hf"])
def test_a_pipeline_gives_the_loaders_batches(tars, tiny, tmp_path, kind):
    def as_record(sample):
        return {"messages": sample["json"]["messages"], "image": sample.get("0.png")}

    stream = {
        "raw": lambda: pipeline(tars),
        "decoded": lambda: pipeline(tars).decode("pil"),
        "mapped": lambda: pipeline(tars).decode("rgb8").map(as_record),
        "hf": lambda: datasets.Dataset.from_list(
            [as_record(sample) for sample in pipeline(tars).decode("pil")]
        ).to_iterable_dataset(),
    }[kind]()
    options = {"batch_size": 4, "accumulate": 3}
    loader = vd.Loader(vd.ConversationDataset(tars, tiny), shuffle=False, num_workers=0, **options)
    assert_same_batches(vd.StreamLoader(stream, tiny, num_workers=2 * (kind == "raw"), **options), loader)


def test_renamed_members_and_rows_that_are_samples(tiny):
    picture, options = encoded(noise(56, 56)), {"batch_size": 1, "num_workers": 0}
    plain = vd.Loader(vd.ConversationDataset([{"image": picture, "caption": "New."}], tiny), **options)
    for row in (
        {"__key__": "k", "json": {"caption": "Old."}, "image": picture, "caption": b"New."},
        {"__key__": "k", "__url__": "a.tar", "png": {"bytes": picture, "path": "k.png"}, "jpg": None, "txt": "New."},
    ):
        assert_same_batches(vd.StreamLoader([row], tiny, **options), plain)
        assert_same_batches(vd.Loader(vd.ConversationDataset([row], tiny), **options), plain)
    with pytest.raises(vd.DataError, match=r"k\.image_bytes is not read"):
        list(vd.StreamLoader([{"__key__": "k", "messages": chat("Q", "A"), "image_bytes": picture}], tiny, **options))


def test_a_streamed_hugging_face_file(mixed, mixed_file, tiny, tmp_path):
    stream = datasets.IterableDataset.from_json(str(mixed_file), cache_dir=str(tmp_path))
    streamed = vd.StreamLoader(stream, tiny, batch_size=8, num_workers=0, media_root=mixed_file.parent)
    assert_same_batches(streamed, vd.Loader(mixed, batch_size=8, shuffle=False, num_workers=0))
    with pytest.raises(TypeError, match="StreamLoader takes an iterable"):
        vd.ConversationDataset(stream, tiny)


@pytest.mark.parametrize("buffer_size", [1, 7, 40, 512])
def test_packed_rows_hold_every_record_once(mixed_file, tiny, buffer_size):
    options = {"max_tokens": 300, "num_workers": 0, "media_root": mixed_file.parent, "buffer_size": buffer_size}
    loader = vd.StreamLoader(read_all(mixed_file) * 3, tiny, **options)
    batches = list(loader)
    lengths = [batch["input_ids"].shape[1] for batch in batches]
    assert sorted(records_in(batches)) == list(range(183)) and loader.stats["samples"] == 183
    assert max(lengths) <= 300 and sum(lengths) / len(lengths) > (285 if buffer_size > 7 else 200)


def test_an_endless_stream_is_read_only_a_buffer_ahead(tiny):
    numbers = count()
    stream = ({"messages": chat(f"Q{number}", "A")} for number in numbers)
    taken = records_in(islice(vd.StreamLoader(stream, tiny, max_tokens=200, buffer_size=50, num_workers=0), 30))
    assert next(numbers) <= len(taken) + 50


def test_bad_records_and_spent_generators(tiny):
    good, options = {"messages": chat("Q", "A")}, {"max_tokens": 200, "num_workers": 0}
    with pytest.raises(vd.DataError, match=r"the stream's sample k \(record 2\): k\.json is not valid JSON"):
        list(vd.StreamLoader([good, {"__key__": "k", "json": b"{"}], tiny, **options))
    loader = vd.StreamLoader(iter([good, {}, good]), tiny, on_error="skip", **options)
    assert sorted(records_in(loader)) == [0, 2] and loader.stats["skipped"] == 1
    with pytest.raises(vd.DataError, match="gave no records"):
        list(loader)
    with pytest.raises(vd.DataError, match="over the error budget"):
        list(vd.StreamLoader(({} for _ in count()), tiny, on_error="skip", **options))


def stream_on_a_rank(tars, model, out):
    distributed.init_process_group("gloo")
    rank, processor = distributed.get_rank(), vd.Processor.from_pretrained(model)
    options, steps = {"max_tokens": 200, "num_workers": 0, "accumulate": 2}, {}
    for name, shards in {"three": tars, "one": tars[:1]}.items():
        steps[name] = []
        stream = pipeline(shards, nodesplitter=webdataset.split_by_node, empty_check=False)
        for batch in vd.StreamLoader(stream, processor, **options):
            distributed.all_reduce(torch.ones(1))  # as a training step does
            assert {"pixel_values", "pixel_values_videos"} <= batch.keys()
            questions = text_of(processor, batch["input_ids"][0]).count("Question")
            steps[name].append([questions, supervised(batch), batch.num_items_in_batch, batch.ends_window])
    (out / f"{rank}.json").write_text(json.dumps(steps))

    good = [{"messages": chat(f"Q{rank}", "A")}] * 9
    with pytest.raises(vd.DataError if rank else RuntimeError, match=r"the stream \(record 10\)"):
        list(vd.StreamLoader([*good, {} if rank else good[0]], processor, batch_size=2, num_workers=0))
    with pytest.raises(ValueError, match="Every rank's stream gives the same records"):
        list(vd.StreamLoader(pipeline(tars, nodesplitter=None), processor, **options))


def test_uneven_ranks_stay_in_step_and_lose_nothing(tars, demo, tmp_path):
    assert launch(stream_on_a_rank, tars, demo / "model", tmp_path) == [0, 0]
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name, records in {"three": 30, "one": 12}.items():
        first, second = (steps[name] for steps in ranks)
        assert len(first) == len(second) and sum(step[0] for step in first + second) == records
        for start in range(0, len(first), 2):
            window = first[start : start + 2] + second[start : start + 2]
            assert {step[2] for step in window} == {sum(step[1] for step in window) / 4} and window[-1][3]
