"""Cost tables: what they hold, when they are used again, and when they must not be."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import datasets
import pytest
from PIL import Image, ImageFile
from support import chat, encoded, noise, records_in, supervised, write_jsonl, write_mixed
from torch.utils.data import Subset
from typer.testing import CliRunner

import vlm_data as vd
from vlm_data.cli import app
from vlm_data.fingerprint import spread
from vlm_data.index import Index, build
from vlm_data.pool import Workers
from vlm_data.record_views import version_of


def costs_of(dataset, workers=0):
    return Index(dataset, Workers(workers)).costs(dataset.limit)


def tables_in(folder):
    return sorted(folder.rglob("*.npy"))


@pytest.fixture
def reads(monkeypatch):
    """The records measured in this process."""
    indices, measure = [], build.measure
    monkeypatch.setattr(build, "measure", lambda data, limit, part: indices.extend(part) or measure(data, limit, part))
    return indices


@pytest.fixture
def pictures(tmp_path):
    for number in range(6):
        noise(112, 112, number).save(tmp_path / f"{number}.png")
    return write_jsonl(tmp_path / "train.jsonl", [{"messages": chat("Q", "A"), "image": f"{n}.png"} for n in range(6)])


@pytest.mark.parametrize("max_length", [None, 100])
def test_costs_are_exact_and_decode_no_pixel(mixed_file, tiny, monkeypatch, max_length):
    dataset = vd.ConversationDataset(mixed_file, tiny, max_length=max_length, overflow="truncate")
    batches = [vd.Collator(tiny)([sample]) for sample in dataset]
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert [entry[:3] for entry in costs_of(dataset).tolist()] == [
        (batch["input_ids"].shape[1], supervised(batch), len(batch.get("pixel_values", ()))) for batch in batches
    ]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_plain_batches_on_one_process_need_no_table(mixed, tmp_path, accumulate):
    loader = vd.Loader(vd.Mixture([mixed, mixed], [1, 2]), batch_size=8, accumulate=accumulate, num_workers=0)
    assert len(list(loader)) == len(loader) and loader.state_dict()["tables"] == [{}, {}]
    assert not (tmp_path / "cache").exists()


def test_the_command_builds_a_table_that_loaders_use(demo, tiny, tmp_path, reads):
    data = write_mixed(tmp_path / "data", 700, image_share=0.05)
    before = sorted(data.parent.iterdir())
    result = CliRunner().invoke(app, ["index", str(data), "--model", str(demo / "model"), "--workers", "2"])
    assert "700 records, 0 bad" in result.stdout and "Indexing 700 records" in result.stderr
    reads.clear()
    dataset = vd.ConversationDataset(data, tiny)
    assert len(vd.Loader(dataset, max_tokens=999, num_workers=0)) > 0
    assert len(reads) <= 64
    assert costs_of(dataset)["tokens"].tolist() == list(map(len, dataset))
    assert sorted(data.parent.iterdir()) == before
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file()] == tables_in(tmp_path / "cache")


@pytest.mark.parametrize(
    ("flags", "kind", "options"),
    [
        (["--preference"], vd.PreferenceDataset, {}),
        (
            ["--split-turns", "--loss-weighting=sqrt"],
            vd.ConversationDataset,
            {"split_turns": True, "loss_weighting": "sqrt"},
        ),
    ],
)
def test_the_command_builds_the_table_of_pairs_or_split_turns(demo, tiny, tmp_path, flags, kind, options):
    record = {"messages": chat("Q", "A", "Q", "B"), "rejected_response": None if options else "C"}
    data = write_jsonl(tmp_path / "a.jsonl", [record] * 3)
    assert CliRunner().invoke(app, ["index", str(data), "--model", str(demo / "model"), *flags]).exit_code == 0
    dataset = kind(data, tiny, **options)
    assert costs_of(dataset)["tokens"].tolist() == [sum(map(len, sample.sides)) for sample in dataset]
    assert len(tables_in(tmp_path / "cache")) == 1


def test_the_command_reports_bad_data_without_a_traceback(demo, pictures):
    (pictures.parent / "3.png").unlink()
    result = CliRunner().invoke(app, arguments := ["index", str(pictures), "--model", str(demo / "model")])
    assert result.exit_code == 1 and result.stderr.startswith(f"{pictures}:4: the image")
    assert "6 records, 1 bad" in CliRunner().invoke(app, [*arguments, "--on-error", "skip"]).stdout


def test_any_change_of_data_template_or_settings_gets_its_own_table(demo, tiny, pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(Index, "_is_stale", lambda *_: False)  # the key alone must do it
    (other_root := tmp_path / "other").mkdir()
    for number in range(6):
        noise(56, 56).save(other_root / f"{number}.png")
    template = "Hello" + (demo / "model/chat_template.jinja").read_text()

    def check(processor=tiny, **options):
        dataset = vd.ConversationDataset(pictures, processor, **options)
        assert costs_of(dataset)["tokens"].tolist() == list(map(len, dataset))

    check()
    check(tiny.with_settings(max_pixels=56 * 56))
    check(vd.Processor.from_pretrained(demo / "model", chat_template=template))
    check(media_root=other_root)
    stamp = pictures.stat()
    pictures.write_text(pictures.read_text().replace('"content": "A"', '"content":"AB"'))
    os.utime(pictures, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    check()
    assert len(tables_in(tmp_path / "cache")) == 5


def test_a_damaged_table_is_built_again(mixed, tmp_path):
    expected = costs_of(mixed).tolist()
    for damage in (lambda content: content[:-9], lambda content: content[:-1] + b"\1", lambda content: b""):
        (table,) = tables_in(tmp_path / "cache")
        table.write_bytes(damage(table.read_bytes()))
        assert costs_of(mixed).tolist() == expected


def test_concurrent_jobs_share_the_work(tiny, tmp_path, reads):
    dataset = vd.ConversationDataset(write_mixed(tmp_path / "data", 250), tiny)
    with ThreadPoolExecutor(3) as pool:
        tables = [costs.tolist() for costs in pool.map(costs_of, [dataset] * 3)]
    assert tables[0] == tables[1] == tables[2] and len(tables_in(tmp_path / "cache")) == 1
    assert len(reads) <= 250 + 3 * 64


def test_a_stopped_build_leaves_no_table_and_goes_on_later(tiny, tmp_path, reads):
    records = [{"messages": chat("Q", "A")}] * 200 + [{"messages": chat("Q", "A"), "image": "late.png"}]
    dataset = vd.ConversationDataset(write_jsonl(tmp_path / "train.jsonl", records), tiny)
    with pytest.raises(vd.DataError, match=r"train\.jsonl:201"):
        costs_of(dataset)
    assert tables_in(tmp_path / "cache") == []
    noise(56, 56).save(tmp_path / "late.png")
    reads.clear()
    assert costs_of(dataset)["tokens"].all() and len(reads) < 100


def test_a_passing_error_does_not_stay_in_the_table(tiny, pictures, monkeypatch):
    def make():
        return vd.Loader(vd.ConversationDataset(pictures, tiny, on_error="skip"), max_tokens=80, num_workers=0)

    def flaky_open(file, *args, open_=Image.open, **options):
        if getattr(file, "name", "") == "2.png":
            raise OSError(5, "Input/output error")
        return open_(file, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", flaky_open)
        batches = iter(loader := make())
        first, state = next(batches), loader.state_dict()
        rest = records_in(batches)
        assert sorted(records_in([first]) + rest) == [0, 1, 3, 4, 5]
    assert sorted(records_in(make())) == [0, 1, 2, 3, 4, 5]
    (resumed := make()).load_state_dict(state)  # its epoch ends on the table that the position points into
    assert [record for record in records_in(resumed) if record != 2] == rest
    assert sorted(records_in(resumed)) == [0, 1, 2, 3, 4, 5]


def test_a_bad_record_outside_a_subset_does_not_matter(tiny, pictures):
    (pictures.parent / "3.png").unlink()
    subset = Subset(Subset(vd.ConversationDataset(pictures, tiny), [5, 3, 1]), [0, 2])
    assert sorted(records_in(vd.Loader(subset, max_tokens=99))) == [1, 5]


def test_media_changed_between_runs_are_indexed_again(tiny, pictures, tmp_path):
    def make(**options):
        return vd.Loader(vd.ConversationDataset(pictures, tiny, **options), max_tokens=150, num_workers=0)

    next(iter(before := make()))
    noise(280, 280).save(pictures.parent / "3.png")
    batches = list(make())
    assert sorted(records_in(batches)) == list(range(6)) and not any(batch.fitted for batch in batches)
    with pytest.raises(ValueError, match="media files differ"):
        make(cache_dir=tmp_path / "empty").load_state_dict(before.state_dict())


@pytest.mark.parametrize("max_patches", [None, 128])
def test_media_changed_during_a_run_never_break_a_rows_limit(tiny, pictures, max_patches):
    dataset = vd.ConversationDataset(pictures, tiny)
    limit = 2 * len(dataset[0]) if max_patches is None else 999
    loader = vd.Loader(dataset, max_tokens=limit, max_patches=max_patches, num_workers=0)
    list(islice(loader, 1))
    noise(196, 196).save(pictures.parent / "3.png")
    batches = list(loader)
    assert sorted(records_in(batches)) == list(range(6)) and loader.stats["shrunk"] == 1
    assert all(batch["input_ids"].shape[1] <= limit and len(batch["pixel_values"]) <= 128 for batch in batches)
    noise(252, 252).save(pictures.parent / "3.png")
    with pytest.raises(vd.DataError, match=r"train\.jsonl:4: .*vlm-data index --rebuild"):
        list(loader)


def test_a_hugging_face_dataset_is_indexed_undecoded_and_known_by_its_content(tiny, tmp_path, monkeypatch):
    whole = encoded(noise(90, 90), "JPEG")
    rows = [{"messages": chat("Q", "A"), "images": [{"bytes": content}]} for content in (whole, whole[:2000], whole)]
    first = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    first.save_to_disk(tmp_path / "copy")
    copy, other = datasets.load_from_disk(tmp_path / "copy"), first.map(lambda _: {"messages": chat("Q", "B")})
    loaders = [
        vd.Loader(vd.ConversationDataset(data, tiny, on_error="skip"), max_tokens=99, num_workers=0)
        for data in (first, copy, other)
    ]
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", None)
        assert loaders[0].state_dict() == loaders[1].state_dict() != loaders[2].state_dict()
    assert sorted(records_in(loaders[1])) == [0, 2]
    assert isinstance(first[0]["images"][0], Image.Image)  # the user's own object is left as it was


def test_an_unwritable_cache_says_what_to_change(tiny, pictures):
    with pytest.raises(OSError, match="another cache_dir"):
        costs_of(vd.ConversationDataset(pictures, tiny, cache_dir=pictures))


def test_records_in_memory_have_one_digest_in_every_process():
    code = (
        "from vlm_data.fingerprint import *; print(digest_of([{'a': Image.new('L', (2, 3)), 'b': np.zeros((4, 4))}]))"
    )
    digests = {subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": seed}) for seed in "12"}
    assert len(digests) == 1


def test_a_functions_version_follows_its_sets_and_patterns_but_not_a_sets_order():
    def version(value):
        return version_of(lambda record: value)

    assert list({0, 8}) != list({8, 0})  # as sets of strings differ between processes
    assert version({"skip": [{0, 8}]}) == version({"skip": [{8, 0}]}) != version({"skip": [{0, 9}]})
    patterns = [re.compile("a"), re.compile("b"), re.compile("a", re.IGNORECASE)]
    assert len({version(value) for pattern in patterns for value in (pattern, {pattern: ""})}) == 6
    (loop := []).append(loop)
    assert version(loop) == version(loop)


def test_spot_checks_see_both_kinds_in_data_that_takes_turns(from_file, tmp_path):
    records = [{"messages": chat("Q", "A")}, {"messages": chat("Q", "A"), "image": "a.png"}] * 64
    for side in (56, 112):
        noise(side, side).save(tmp_path / "a.png")
        assert costs_of(dataset := from_file(*records))["tokens"][1] == len(dataset[1])
    converts = dict, lambda record: record | ({"image": "b.png"} if "image" in record else {})
    assert len({from_file(*records, convert=convert).identity["data"] for convert in converts}) == 2


def test_a_spread_has_all_of_a_few_records_and_no_period_in_many():
    assert all(spread(count, 64) == list(range(count)) for count in range(65))
    assert all({spot % 2 for spot in spread(count, 32)} == {0, 1} for count in range(2, 3000))
