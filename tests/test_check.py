import csv
import gzip
import json
import tracemalloc

import datasets
import pyarrow.parquet
import pytest
from clips import write_clip
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import serving
from support import PROSE, all_ranks, chat, encoded, noise, read_all, supervised, video, write_jsonl
from torch.utils.data import Subset

import vlm_data as vd

GOOD = {"messages": chat("What is it?", "The shape is red.")}


def check(dataset, **options):
    return vd.check(dataset, **{"num_workers": 0} | options)


def numbered(count):
    return [{"messages": chat(f"Question {number}?", "Red.")} for number in range(count)]


def test_every_bad_record_is_listed_under_its_kind(tmp_path, tiny):
    noise(60, 60).save(tmp_path / "good.png")
    (tmp_path / "words.png").write_text("no picture")
    (tmp_path / "words.mp4").write_text("no film")
    asked = chat("<image>Where?", "<bbox>")
    bad = {
        "unreadable record": ['{"messages": ['],
        "wrong format": [{"messages": [{"role": "robot", "content": "Hi"}]}, {"colour": "red"}],
        "misplaced media": [{"messages": chat("<image><image>", "Two."), "images": ["good.png"]}],
        "missing media": [{**GOOD, "image": "gone.png"}, {**GOOD, "video": "gone.mp4"}, {**GOOD, "image": "a b.jpg"}],
        "unreachable media": [{**GOOD, "image": "ftp://host/a.png"}],
        "bad image": [{**GOOD, "image": "words.png"}],
        "bad video": [{**GOOD, "video": "words.mp4"}],
        "bad box": [{"messages": asked, "image": "good.png", "objects": {"bbox": [[0, 0, 900, 900]]}}],
        "media that do not suit the model": [{"messages": chat(({"image": "good.png", "resized_width": 56},), "So.")}],
        "text that does not suit the model": [{"text": "<|im_start|>assistant\nHello"}],
        "nothing to train on": [{"messages": chat("Anyone?")}],
        "not trainable with these settings": [{"prompt": "Which?", "chosen": "This.", "rejected": "That."}],
        "too long": [{"messages": chat(PROSE * 3, "So.")}],
    }
    lines = [(kind, record) for kind, records in bad.items() for one in records for record in (one, GOOD)]
    (data := tmp_path / "train.jsonl").write_text(
        "\n".join(r if isinstance(r, str) else json.dumps(r) for _, r in lines)
    )
    report = check(vd.ConversationDataset(data, tiny, max_length=128))

    assert {(fault.origin.line, fault.kind) for fault in report.faults} == {
        (line, kind) for line, (kind, record) in enumerate(lines, 1) if record is not GOOD
    }
    assert list(report.faults.counts)[:2] == ["missing media", "wrong format"]
    assert (report.records, report.bad, report.contents["text"].samples) == (32, 16, 16)
    for fault in report.faults:
        with pytest.raises(vd.DataError) as raised:
            vd.ConversationDataset(data, tiny, max_length=128)[fault.origin.record]
        assert str(fault) == str(raised.value)


def test_only_decoding_finds_a_half_written_image_and_a_changed_shard(tmp_path, tiny, from_file):
    (tmp_path / "half.jpg").write_bytes(encoded(noise(200, 200), "JPEG")[:9000])
    dataset = from_file(GOOD, {**GOOD, "image": "half.jpg"}, {"messages": chat("Why?", "Because.")})
    assert check(dataset).bad == 0
    assert [(fault.kind, fault.origin.line) for fault in check(dataset, decode=True).faults] == [("bad image", 2)]

    vd.write_shards(tmp_path / "train.jsonl", tmp_path / "shards", num_workers=0)
    tar = tmp_path / "shards/shard-000000.tar"
    tar.write_bytes(tar.read_bytes().replace(b"Because", b"Becaus!"))
    report = check(vd.ConversationDataset(tmp_path / "shards", tiny), decode=True)
    assert sorted(fault.origin.record for fault in report.faults) == [1, 2] and report.tokens == len(dataset[0])


def test_workers_find_the_same(from_file):
    dataset = from_file(*[{"colour": "red"} if n % 50 == 7 else record for n, record in enumerate(numbered(400))])
    alone, shared = check(dataset), check(dataset, num_workers=2, decode=True)
    assert list(alone.faults) == list(shared.faults) and alone.bad == 8
    assert alone.as_dict() == shared.as_dict() | {"decoded": False}


@settings(max_examples=12)
@given(st.integers(1, 5), st.sampled_from([{"max_tokens": 128}, {"max_tokens": 700}, {"batch_size": 4}]), st.booleans())
def test_the_figures_are_those_of_real_loaders(mixed_file, media_file, tiny, world_size, size, is_mixture):
    dataset = vd.ConversationDataset(mixed_file, tiny, overflow="truncate")
    if is_mixture:
        dataset = vd.Mixture([dataset, Subset(vd.ConversationDataset(media_file, tiny, overflow="truncate"), range(5))])
    report, loaders = check(dataset, world_size=world_size, **size), all_ranks(dataset, world_size, **size)
    batches = [batch for loader in loaders for batch in loader]
    tokens = sum(batch.tokens for batch in batches)
    assert (report.bad, report.epoch.steps, report.tokens) == (0, len(loaders[0]), tokens)
    assert report.supervised == sum(map(supervised, batches))
    for action in ("shrunk", "shortened", "truncated"):
        assert getattr(report.fitting, action) == sum(loader.stats[action] for loader in loaders)
    longest = [len(b.origins) * max(origin.span[1] for origin in b.origins) for b in batches if b.origins]
    places = size["max_tokens"] * len(batches) if "max_tokens" in size else sum(longest)
    assert report.epoch.fill == pytest.approx(tokens / places)


def test_weights_pairs_and_skipped_records_count_as_in_a_loader(mixed, shapes, tiny):
    pairs = [{"prompt": "Which?", "chosen": "This. " * n, "rejected": "That one. " * (9 - n)} for n in range(1, 9)]
    pairs = vd.PreferenceDataset([*pairs, {"colour": "red"}], tiny, on_error="skip")
    for dataset in (pairs, vd.Mixture([mixed, shapes], [1, 4], epoch_size=30)):
        report, loader = check(dataset, batch_size=4), vd.Loader(dataset, batch_size=4, num_workers=0)
        assert report.epoch.steps == len(list(loader)) and report.epoch.fill == pytest.approx(loader.stats["fill"])
        assert (report.tokens, report.supervised) == (loader.stats["tokens"], loader.stats["supervised"])


def test_lengths_are_of_whole_samples_and_losses_of_the_fitted_ones(mixed, mixed_file, tiny):
    short = vd.ConversationDataset(mixed_file, tiny, max_length=70, overflow="truncate")
    report = check(short)
    vision = [[int((sample.input_ids == tiny.image_token_id).sum()) for sample in data] for data in (mixed, short)]
    lengths = sorted(map(len, mixed))
    assert report.lengths["all"] == {"min": lengths[0], "p50": lengths[30], "p90": lengths[54]} | dict.fromkeys(
        ("p99", "max"), lengths[-1]
    )
    assert report.lengths["vision"]["min"] == min(filter(None, vision[0]))
    assert report.fitting.vision_tokens_lost == sum(vision[0]) - sum(vision[1]) > 0
    lost = report.fitting.vision_tokens_lost + report.fitting.text_tokens_lost
    assert lost == sum(lengths) - sum(map(len, short))


def test_balance_is_the_ranks_mean_work_over_the_slowest(from_file):
    dataset = from_file(GOOD, {"messages": chat("What?", PROSE)})
    work = [dataset.processor.work.estimate(len(sample), []) for sample in dataset]
    assert check(dataset, batch_size=1, world_size=4).epoch.balance == pytest.approx(sum(work) / 4 / max(work))


def test_the_default_row_makes_no_record_bad(tmp_path, tiny):
    dataset = vd.ConversationDataset([GOOD, {"messages": chat(PROSE * 50, "So.")}], tiny, max_length=50_000)
    report = check(dataset, world_size=2)
    assert report.bad == 0 and report.epoch.max_tokens > len(dataset[1]) > 8192
    assert check(dataset, max_tokens=8192).faults.counts == {"too long": 1}


def test_duplicates_have_the_same_tokens_and_the_same_media(tmp_path, from_file, tiny):
    for seed in range(2):
        noise(60, 60, seed).save(tmp_path / f"{seed}.png")
    write_clip(tmp_path / "clip.mp4", frames=30)
    clips = [video("clip.mp4", video_start=start, video_end=start + 0.4, max_pixels=56 * 56) for start in (0, 0.4, 0)]
    records = [GOOD, {"instruction": "What is it?", "output": "The shape is red."}, {**GOOD, "id": 3}]
    records += [{**GOOD, "image": name} for name in ("0.png", "1.png", "./0.png")]
    records += [{"messages": chat((clip,), "Red.")} for clip in clips]
    on_disk = from_file(*records)
    vd.write_shards(tmp_path / "train.jsonl", tmp_path / "shards", num_workers=0)
    for dataset in (on_disk, vd.ConversationDataset(tmp_path / "shards", tiny)):
        groups = [(group.times, group.first) for group in check(dataset).duplicates.most_repeated]
        wanted = [[str(dataset[index].origin) for index in group] for group in ([0, 1, 2], [3, 5], [6, 8])]
        assert sorted(groups) == sorted((len(names), names) for names in wanted)
    in_memory = [{**GOOD, "image": noise(60, 60, seed)} for seed in (0, 1, 0)]
    assert check(vd.ConversationDataset(in_memory, tiny)).duplicates.repeats == 1


def test_windows_pairs_and_data_with_no_good_record(tiny, from_file):
    windows = vd.TokenDataset(PROSE, tiny, 16, 16)
    assert check(windows, max_tokens=32).epoch.steps == len(vd.Loader(windows, max_tokens=32))
    with pytest.raises(ValueError, match="A window has 16 tokens"):
        check(windows, max_tokens=8)
    pairs = vd.PreferenceDataset([{"prompt": "Which?", "chosen": "This.", "rejected": "That."}], tiny)
    assert check(pairs).tokens == sum(map(len, pairs[0].sides))
    report = check(from_file({"colour": "red"}))
    assert (report.bad, report.epoch, report.lengths) == (1, None, {})


def test_remote_shards_are_checked_without_their_media_and_a_failing_server_stops_it(tmp_path, mixed_file, mixed, tiny):
    vd.write_shards(mixed_file, tmp_path / "shards", num_workers=0)
    with serving(tmp_path) as server:
        dataset = vd.ConversationDataset(f"{server.url}/shards", tiny)
        assert check(dataset).tokens == sum(map(len, mixed))
        (tmp_path / "shards/shard-000000.tar").unlink()
        assert check(dataset).bad == 0
        with pytest.raises(vd.StorageError):
            check(dataset, decode=True)


def test_faults_are_not_kept_in_memory(tiny):
    dataset = vd.ConversationDataset([{"colour" * 30: "red"}] * 5000, tiny)
    tracemalloc.start()
    report = check(dataset)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert [fault.origin.record for fault in report.faults] == list(range(5000)) and held < 100 * 5000


RAW = [
    '{"instruction": "Caf\\u00e9?",  "output": "1", "n": 1.10}',
    '{"input": "2"}',
    '{"instruction":"é","output":"3"}',
]


def test_a_copy_of_lines_has_the_same_bytes(tmp_path, tiny):
    (data := tmp_path / "train.jsonl").write_text("\ufeff" + "\n\n".join(RAW))
    report = check(vd.ConversationDataset(data, tiny))
    assert report.write_copy(tmp_path / "clean.jsonl").read_text() == f"{RAW[0]}\n{RAW[2]}\n"
    packed = report.write_copy(tmp_path / "clean.json.gz").read_bytes()
    assert json.loads(gzip.decompress(packed)) == [json.loads(RAW[0]), json.loads(RAW[2])]


@pytest.mark.parametrize("kind", ["json", "csv", "parquet", "arrow", "shards", "memory"])
def test_a_copy_holds_just_the_good_records(kind, tmp_path, tiny):
    rows = [{"instruction": f'Is "{n}",\nso?' if n % 3 else PROSE * 9, "output": "=1+1"} for n in range(9)]
    table, data = datasets.Dataset.from_list(rows), tmp_path / f"train.{kind}"
    if kind == "json":
        data.write_text(json.dumps(rows, indent=2))
    elif kind == "csv":
        table.to_pandas().to_csv(data, index=False, sep=";", lineterminator="\r\n")
    elif kind in ("parquet", "arrow"):
        table.to_parquet(data := data.with_suffix(".parquet"))
    elif kind == "shards":
        vd.write_shards(rows, data := tmp_path / "shards", num_workers=0)
    report = check(vd.ConversationDataset(rows if kind == "memory" else data, tiny, max_length=99))
    name = {"json": "clean.jsonl", "shards": "clean", "memory": "clean"}.get(kind, f"clean.{kind}")
    good = [row for row in rows if len(row["instruction"]) < 20]
    assert read_all(copy := report.write_copy(tmp_path / name)) == good
    if kind == "csv":
        assert list(csv.DictReader(copy.open(newline=""), delimiter=";")) == good
    if kind == "parquet":
        assert pyarrow.parquet.read_schema(copy).metadata == pyarrow.parquet.read_schema(data).metadata


def test_a_copy_keeps_stored_records_under_views(tmp_path, tiny):
    rows = [{"said": chat("A?", "B.", "C?", answer)} for answer in ("D.", PROSE * 3, "E.")]
    data = write_jsonl(tmp_path / "train.jsonl", rows)
    dataset = vd.ConversationDataset(data, tiny, convert=lambda row: row["said"], split_turns=True, max_length=99)
    assert read_all(check(dataset).write_copy(tmp_path / "clean.jsonl")) == [rows[0], rows[2]]
    assert read_all(check(Subset(dataset, [4])).write_copy(tmp_path / "last.jsonl")) == [rows[2]]


def test_a_copy_that_would_lose_or_mislead_is_refused(tmp_path, tiny, from_file):
    report, data = check(from_file(GOOD, {"colour": "red"})), tmp_path / "train.jsonl"
    before = data.read_bytes()
    (tmp_path / "link.jsonl").symlink_to(data)
    for name, cause in {"train.jsonl": "exists", "link.jsonl": "exists", "clean.csv": r"a \.jsonl or"}.items():
        with pytest.raises((OSError, ValueError), match=cause):
            report.write_copy(tmp_path / name)
    assert data.read_bytes() == before

    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        noise(60, 60).save(folder / "0.png")
        write_jsonl(folder / "train.jsonl", [{**GOOD, "image": "0.png"}])
    with pytest.raises(ValueError, match="different folders"):
        check(vd.ConversationDataset(tmp_path / "?/train.jsonl", tiny)).write_copy(tmp_path / "both.jsonl")
