"""Building token files from what people have, and opening them."""

import gzip
import json
import multiprocessing
import os
import pickle
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from support import PROSE, asset, theirs, write_jsonl
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer
from typer.testing import CliRunner

import vlm_data as vd
from vlm_data.cli import app
from vlm_data.text import documents, encoding

TEXTS = [PROSE, "Zwei Zeilen:\nGrüße, 世界\u2028!\n", " <|im_end|> last "]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
CSV = ("id,text\n0,\n" + "".join('1,"{}"\n'.format(text.replace('"', '""')) for text in TEXTS)).encode()


@pytest.fixture(scope="module")
def hf(demo):
    return AutoTokenizer.from_pretrained(demo / "model")


@pytest.fixture
def opened(tiny):
    return lambda paths, tokenizer=tiny, **options: vd.TokenDataset.from_files(paths, tokenizer, 4, 2, **options)


def joined(hf, texts):
    return [id_ for text in texts for id_ in (hf.eos_token_id, *hf.encode(text))][1:]


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), sink := pyarrow.BufferOutputStream(), row_group_size=2)
    return sink.getvalue().to_pybytes()


def feather(**columns):
    pyarrow.feather.write_feather(pyarrow.table(columns), sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def saved(path, content):
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "a.jsonl": LINES,
        "windows.JSONL": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n").rstrip(),
        "a.json.gz": gzip.compress(LINES[:50]) + gzip.compress(LINES[50:]),
        "a.jsonl.zst": zstd(LINES[:50]) + zstd(LINES[50:]),
        "part-00.gz": gzip.compress(LINES),
        "array.jsonl": json.dumps([{"text": text} for text in TEXTS]).encode(),
        "array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
        "array.json.gz": gzip.compress(json.dumps([{"text": text} for text in TEXTS]).encode()),
        "a.csv": CSV,
        "a.csv.zst": zstd(CSV),
        "a.arrow": feather(text=TEXTS),
        "a.feather": feather(id=range(4), text=["", *TEXTS]),
        "a.parquet": parquet(id=range(4), text=["", *TEXTS]),
        "inside.parquet.gzip": parquet(text=pyarrow.array(TEXTS).dictionary_encode()),
        "outside.parquet.zst": zstd(parquet(text=pyarrow.array(TEXTS, pyarrow.large_string()))),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_record_is_a_document_with_an_end_token_between(tmp_path, opened, hf, name, content):
    assert opened(saved(tmp_path / name, content)).tokens.tolist() == joined(hf, TEXTS)


def test_each_text_file_is_a_document_however_it_was_saved(tmp_path, opened, hf, monkeypatch):
    monkeypatch.setattr(documents, "BLOCK", 5)
    (folder := tmp_path / "corpus").mkdir()
    saved(folder / "a.txt.gz", gzip.compress(TEXTS[0].encode()))
    saved(folder / "b.txt", TEXTS[1].replace("\n", "\r\n").encode("utf-8-sig"))
    saved(folder / "c.txt", b"")
    saved(folder / "d.txt.zstd", zstd(TEXTS[2].encode()))
    for paths in (folder, f"{folder}/*", sorted(folder.iterdir())):
        assert opened(paths).tokens.tolist() == joined(hf, TEXTS)


def test_real_books_give_the_ids_of_hf():
    paths, hf = sorted(asset("data/text").iterdir()), theirs("qwen3")
    dataset = vd.TokenDataset.from_files(asset("data/text"), hf, 512, 256)
    assert dataset.tokens.tolist() == joined(hf, [path.read_text("utf-8") for path in paths])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\ntwo\nGr\xfc\xdfe", r"a\.txt:3: the text is not UTF-8"),
        ("a.txt", PROSE.encode("utf-16"), r"a\.txt:1: the text is not UTF-8"),
        ("a.txt.gz", gzip.compress(PROSE.encode())[:-20], r"a\.txt\.gz: the file cannot be read"),
        ("a.txt.gz", PROSE.encode(), r"a\.txt\.gz: the file cannot be read"),
        ("a.jsonl.zst", zstd(LINES)[:-5], r"a\.jsonl\.zst: the file cannot be read"),
        ("a.jsonl", LINES + b'{"text": "cut', r"a\.jsonl:4: not valid JSON"),
        ("a.jsonl", LINES + b'\n{"body": "x"}', r"a\.jsonl:5 \(record 4\): there is no \"text\".*'body'"),
        ("a.jsonl", b'{"text": null}', r'a\.jsonl:1: "text" is null'),
        ("a.jsonl", b'"only text"', r"a\.jsonl:1: a record must be an object"),
        ("a.jsonl", b'{"text": "\xfc"}', r"a\.jsonl:1: the text is not UTF-8"),
        ("a.parquet", parquet(text=["a", "b", None]), r'a\.parquet \(record 3\): "text" is null'),
        ("a.parquet", parquet(body=["a"]), r"a\.parquet: there is no \"text\".*'body'"),
        ("a.parquet", parquet(text=TEXTS)[:-9], r"a\.parquet: the file cannot be read"),
        ("a.json.gz", gzip.compress(b"[\n{}]"), r"a\.json\.gz:2 \(record 1\): there is no \"text\""),
        ("a.csv", b"body\na", r"a\.csv:2 \(record 1\): there is no \"text\".*'body'"),
    ],
    ids=range(15),
)
def test_a_bad_file_is_named_and_leaves_no_token_file(tmp_path, opened, name, content, message):
    with pytest.raises(vd.DataError, match=message):
        opened(saved(tmp_path / name, content), output=tmp_path / "out.tokens")
    assert {path.name for path in tmp_path.iterdir() if path.suffix != ".lock"} == {name}


def test_the_field_and_the_end_token_can_be_named(tmp_path, opened, hf):
    file = write_jsonl(tmp_path / "a.jsonl", [{"body": text, "text": "abcde"} for text in TEXTS[:2]])
    with pytest.raises(ValueError, match="eos_token"):
        opened(file, hf.backend_tokenizer)
    assert opened(file).tokens.tolist() == joined(hf, ["abcde"] * 2)
    tokens = opened(file, hf.backend_tokenizer, text_field="body", eos_token="<|im_start|>").tokens
    assert tokens.tolist() == hf.encode("<|im_start|>".join(TEXTS[:2]))


def test_the_cache_is_used_again_until_a_file_changes(tmp_path, opened, hf, monkeypatch):
    first = opened(file := saved(tmp_path / "a.txt", PROSE.encode()))
    with monkeypatch.context() as patch:
        patch.delattr(encoding.Encoder, "encode")
        assert opened(file).tokens.tolist() == hf.encode(PROSE)
    sent, before = pickle.dumps(first), file.stat()
    assert pickle.loads(sent).tokens.tolist() == hf.encode(PROSE)
    os.utime(saved(file, PROSE[::-1].encode()), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert opened(file).tokens.tolist() == hf.encode(PROSE[::-1])
    assert first.tokens.tolist() == hf.encode(PROSE)
    assert len(list(tmp_path.rglob("*.tokens"))) == 1
    with pytest.raises(vd.DataError, match="changed after the dataset was opened"):
        pickle.loads(sent)


def test_the_command_writes_a_file_that_opens_anywhere_and_overwrites_nothing(tmp_path, demo, opened, hf):
    file, output = saved(tmp_path / "a.jsonl", LINES), tmp_path / "new/train.bin"
    command = ["tokenize", str(file), "--tokenizer", str(demo / "model"), "--output"]
    for mode in (0o600, 0o644):
        file.chmod(mode)
        assert f"{len(joined(hf, TEXTS))} tokens" in CliRunner().invoke(app, [*command, str(output)]).output
    refused = CliRunner().invoke(app, [*command, str(file)])
    assert (refused.exit_code, file.read_bytes()) == (2, LINES) and "Delete it" in refused.output
    file.unlink()
    moved = output.rename(tmp_path / "moved")
    assert opened(moved).tokens.tolist() == opened(moved, None).tokens.tolist() == joined(hf, TEXTS)
    assert opened(moved, None, isolate_documents=True).document_ends[0] == hf.eos_token_id
    with pytest.raises(vd.DataError, match="another vocabulary"):
        opened(moved, Tokenizer(models.WordLevel({"a": 0}, "a")))


def test_a_file_of_format_version_1_opens():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    tokenizer.add_special_tokens(["<eot>"])
    dataset = vd.TokenDataset.from_files(Path(__file__).with_name("tokens_v1.bin"), tokenizer, 2, 1)
    assert dataset.tokens.tolist() == [2, 3, 1, 3, 0]


def test_a_cut_damaged_or_newer_token_file_is_refused(tmp_path, opened):
    opened(saved(tmp_path / "a.jsonl", LINES), output=(file := tmp_path / "a.tokens"))
    whole = file.read_bytes()
    for content in [*(whole[:size] for size in range(8, len(whole), 37)), whole[:-1], whole[:20] + whole[22:]]:
        with pytest.raises(vd.DataError, match=r"cut short|damaged"):
            opened(saved(file, content))
    with pytest.raises(vd.DataError, match="has version 2"):
        opened(saved(file, whole.replace(b'"version":1', b'"version":2')))


def test_a_killed_build_never_passes_for_a_finished_one(tmp_path, opened, hf):
    file, output = saved(tmp_path / "a.jsonl", LINES * 300), tmp_path / "out/a.tokens"

    def die_half_way():
        encode = encoding.Encoder.encode
        encoding.Encoder.encode = lambda *given: (ids if ids.any() else os._exit(9) for ids in [*encode(*given)][1:])
        opened(file, output=output)

    (child := multiprocessing.get_context("fork").Process(target=die_half_way)).start()
    child.join(60)
    assert child.exitcode == 9 and not output.exists()
    with pytest.raises(vd.DataError, match="unfinished"):
        opened(*output.parent.glob(".*.tmp"))
    assert opened(file, output=output).tokens.tolist() == joined(hf, TEXTS * 300)
    assert not list(output.parent.glob(".*.tmp"))


def test_processes_that_start_together_build_once(tmp_path, opened):
    file, context = saved(tmp_path / "a.jsonl", LINES * 300), multiprocessing.get_context("fork")
    inodes = context.SimpleQueue()
    children = [
        context.Process(target=lambda: inodes.put(opened(file).windows.store.path.stat().st_ino)) for _ in "abc"
    ]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
        assert child.exitcode == 0
    assert len({inodes.get() for _ in children}) == 1


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
@pytest.mark.parametrize("header", [False, True])
def test_flat_files_open_in_place_and_shards_join(tmp_path, opened, hf, dtype, header):
    ids = np.array(hf.encode(PROSE)[:100], dtype)
    for name, part in {"all.bin": ids, "shard_0.bin": ids[:33], "shard_1.bin": ids[33:]}.items():
        numbers = np.array([20240520 if dtype == "uint16" else 20240801, 1, len(part)] + [0] * 253, "<i4")
        saved(tmp_path / name, numbers.tobytes() * header + part.tobytes())
    assert opened(tmp_path / "all.bin").tokens.tolist() == ids.tolist()
    assert opened(tmp_path / "all.bin", None, dtype=dtype).tokens.tolist() == ids.tolist()
    assert not (tmp_path / "cache").exists()
    assert opened(tmp_path / "shard_*.bin").tokens.tolist() == ids.tolist()


def test_a_flat_file_is_never_read_too_narrowly(tmp_path, opened, hf):
    for written, given in [("<i8", None), ("<u4", "uint16")]:
        file = saved(tmp_path / "a.bin", np.array(hf.encode(PROSE) * 4099, written).tobytes())
        with pytest.raises(vd.DataError, match="every second id is 0"):
            opened(file, dtype=given)


def test_a_flat_files_documents_end_at_endoftext_too_and_must_end_somewhere(tmp_path, opened, hf):
    ids = np.array(hf.encode(f"A<|endoftext|>{PROSE}"), "<u2")
    dataset = opened(saved(tmp_path / "a.bin", ids.tobytes()), isolate_documents=True)
    batch = next(iter(vd.Loader(dataset, batch_size=1, shuffle=False)))
    assert batch["cu_seq_lens_q"].tolist() == [0, 2, 4]
    with pytest.raises(vd.DataError, match="no document ends"):
        opened(saved(tmp_path / "b.bin", ids[2:].tobytes()), isolate_documents=True)


def test_a_flat_file_that_cannot_be_told_is_refused(tmp_path, opened):
    file = saved(tmp_path / "a.bin", np.arange(50_000, dtype="<u2").tobytes())
    with pytest.raises(vd.DataError, match="Give dtype"):
        opened(file, None)
    with pytest.raises(vd.DataError, match="not uint32 or uint16 ids below"):
        opened(file)
    with pytest.raises(vd.DataError, match="not uint32 ids below the tokenizer's 151,669"):
        opened(file, theirs("qwen3"))
    assert opened(file, theirs("qwen3"), dtype=np.uint16).tokens[-1] == 49_999
    with pytest.raises(vd.DataError, match="opened alone"):
        opened([file, saved(tmp_path / "a.txt", b"text")], None, dtype="uint16")
