"""Opening shards: patterns, other people's layouts, and shards that are damaged or hostile."""

import gzip
import json
import os
import pickle
import shutil
import subprocess
import tarfile

import pytest
import webdataset
from clips import write_clip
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

import vlm_data as vd
from vlm_data.shards import opening

A, B, C = (encoded(noise(56 + 28 * seed, 56, seed), "JPEG") for seed in range(3))
QA = {"messages": chat("Q", "A")}
TURNS = [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "A"}]
CLIP = {"messages": chat("<video>Q", "A")}
TWO = {"messages": chat("<image> or <image>?", "A")}


@pytest.fixture
def out(mixed_file, tmp_path):
    vd.write_shards(mixed_file, tmp_path / "out", records_per_shard=20, num_workers=0)
    return tmp_path / "out"


def assert_same_data(first, second, processor, **options):
    datasets = vd.ConversationDataset(first, processor, **options), vd.ConversationDataset(second, processor)
    assert_same_batches(*(plain_batches(dataset, 4) for dataset in datasets))


def test_a_folder_glob_brace_pattern_and_list_open_alike(out, tiny):
    whole = read_all(out)
    tars = sorted(out.glob("*.tar"))
    for data in (f"{out}/*.tar", f"{out}/shard-{{000000..000003}}.tar", tars, f"file://{out}"):
        assert read_all(data) == whole
    assert read_all(f"{out}/shard-00000{{3,1}}.tar") == whole[60:] + whole[20:40]
    assert vd.ConversationDataset(out, tiny)[21].origin[:2] == (str(tars[1]), 1)
    with pytest.raises(vd.DataError, match=r"shard-000004.tar: no such file"):
        read_all(f"{out}/shard-{{000000..000004}}.tar")
    with pytest.raises(vd.DataError, match="over the limit of 1,000,000 files"):
        read_all(f"{out}/{{0..999999999999}}.tar")


def test_our_tars_alone_are_the_same_data(out, tiny, tmp_path):
    shutil.copytree(out, tmp_path / "bare", ignore=shutil.ignore_patterns("*.json", "*.facts"))
    bare, whole = (vd.ConversationDataset(folder, tiny) for folder in (tmp_path / "bare", out))
    assert bare.identity == whole.identity
    assert_same_data(tmp_path / "bare", out, tiny)


def test_one_shard_on_two_ranks(mixed_file, tiny, tmp_path):
    assert vd.write_shards(mixed_file, tmp_path / "one").shards == 1
    dataset = vd.ConversationDataset(tmp_path / "one", tiny)
    first, second = (list(loader) for loader in all_ranks(dataset, 2, max_tokens=256, locality=4))
    assert len(first) == len(second) and sorted(records_in(first + second)) == list(range(61))


def test_img2dataset_folders_are_captions_and_are_indexed_once(tiny, tmp_path, monkeypatch):
    (folder := tmp_path / "cc3m").mkdir()
    notes = {"url": "http://a/b.jpg", "status": "success", "error_message": None, "exif": "{}", "width": 56}
    with webdataset.TarWriter(str(folder / "00000.tar")) as writer:
        for key, image, text in (("000000007", A, "A cat."), ("000000002", B, "Un chien é.")):
            metadata = json.dumps({**notes, "key": key, "caption": text, "similarity": float("nan")}, indent=4)
            writer.write({"__key__": key, "jpg": image, "txt": text, "json": metadata.encode()})
    (folder / "00000.parquet").write_bytes(b"")
    (folder / "00000_stats.json").write_text("{}")
    plain = [{"image": A, "caption": "A cat."}, {"image": B, "caption": "Un chien é."}]
    assert_same_data(folder, plain, tiny)
    with monkeypatch.context() as patch:
        patch.setattr(opening, "scan", lambda *_: pytest.fail("It was indexed again."))
        chats = [{"messages": chat("Describe it.", row["caption"]), "image": row["image"]} for row in plain]
        assert_same_data(folder, chats, tiny, convert=lambda row: chat("Describe it.", row["caption"]))
    write_tar(folder / "00000.tar", {"a.jpg": C, "a.txt": "New."})
    assert_same_data(folder, [{"image": C, "caption": "New."}], tiny)
    assert len(list((tmp_path / "cache/shards").rglob("*.facts"))) == 1


LAYOUTS = {
    "a list of turns": ({"k.json": TURNS, "k.jpg": A}, {"conversations": TURNS, "image": A}),
    "its old path": ({"k.json": {**QA, "image": "coco/12.jpg"}, "k.JPG": A}, {**QA, "image": A}),
    "member names": ({"k.json": {**TWO, "images": ["r.jpg", "l.jpg"]}, "k.l.jpg": A, "k.r.jpg": B}, {"images": [B, A]}),
    "whole names": (
        {"./d.v1/k.json": {**TWO, "images": ["k.1.jpg", "d.v1/k.0.jpg"]}, "./d.v1/k.0.jpg": A, "./d.v1/k.1.jpg": B},
        {"images": [B, A]},
    ),
    "numbered members": ({"k.img10.jpg": A, "k.img9.png": B, "k.json": TWO}, {"images": [B, A]}),
    "numbered for paths": ({"k.json": {**TWO, "images": ["z", "y"]}, "k.0.jpg": A, "k.1.jpg": B}, {"images": [A, B]}),
    "bare parts": ({"k.json": chat(({"type": "image"}, "Q"), "A"), "k.jpg": A}, {"messages": chat((A, "Q"), "A")}),
    "one is named": ({"k.json": {**QA, "image": "jpg"}, "k.jpg": A, "k.mask.png": B}, {**QA, "image": A}),
    "frames": ({"k.json": CLIP, "k.0.jpg": A, "k.1.jpg": A}, {**CLIP, "video": [A, A]}),
    "text members": ({"k.question.txt": "Q", "k.answer.txt": "A", "k.jpg": A}, {**QA, "image": A}),
    "text from Windows": ({"k.txt": "\ufeffOne.\r\nTwo.\r\n", "k.jpg": A}, {"caption": "One.\nTwo.", "image": A}),
    "JSON from Windows": ({"k.json": json.dumps(QA).encode("utf-16")}, QA),
    "odd names": ({"__k.txt": "x", "__k.jfif": A, "README.md": b"?"}, {"caption": "x", "image": A}),
    "an embedding": ({"k.json": {**QA, "images": []}, "k.npy": b"?"}, QA),
    "plain text": ({"k.txt": "Once upon a time."}, {"text": "Once upon a time."}),
    "litter": ({"._k.jpg": b"?", ".DS_Store": b"?", "README": b"?", "__meta__/a.txt": b"?", "k.json": QA}, QA),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_conversations_with_their_members(tiny, tmp_path, layout):
    members, record = LAYOUTS[layout]
    assert_same_data(write_tar(tmp_path / "0.tar", members), [TWO | record if record.get("images") else record], tiny)


def test_a_video_member_and_not_its_thumbnail(tiny, tmp_path):
    clip, record = write_clip(tmp_path / "a.mp4").read_bytes(), {"messages": chat("<video>Q", "A")}
    shard = write_tar(tmp_path / "0.tar", {"k.json": record, "k.mp4": clip, "k.jpg": A, "k.m4a": b"?"})
    assert_same_data(shard, [{**record, "video": clip}], tiny)


def test_split_turns_and_media_outside_the_shard(tiny, tmp_path):
    (tmp_path / "a.jpg").write_bytes(A)
    turns = chat(({"type": "image"}, "Q"), "A", "R", "B")
    shard = write_tar(tmp_path / "0.tar", {"k.json": turns, "k.jpg": B, "l.json": {**QA, "image": "a.jpg"}})
    assert [sample.media[0].width for sample in vd.ConversationDataset(shard, tiny, split_turns=True)] == [84, 84, 56]


@pytest.mark.skipif(not shutil.which("tar"), reason="needs the tar program")
def test_a_tar_made_in_any_order_or_with_keys_used_again(tiny, tmp_path):
    for name, content in {"a.jpg": A, "b.jpg": B, "a.txt": b"One.", "b.txt": b"Two."}.items():
        (tmp_path / name).write_bytes(content)
    subprocess.run(["tar", "cf", "0.tar", "a.jpg", "b.jpg", "b.txt", "a.txt"], cwd=tmp_path, check=True)
    plain = [{"image": A, "caption": "One."}, {"image": B, "caption": "Two."}]
    assert_same_data(tmp_path / "0.tar", plain, tiny)
    again = write_tar(tmp_path / "1.tar", [("a.jpg", A), ("a.txt", "One."), ("b.jpg", B), ("b.txt", "Two.")] * 2)
    assert_same_data(again, plain * 2, tiny)


BAD_LAYOUTS = {
    r"the member cat\.1\.txt has a dot": {"cat.1.jpg": A, "cat.1.txt": "x", "cat.2.jpg": B, "cat.2.txt": "y"},
    r"the member a\.b\.json has a dot": {"a.jpg": A, "a.json": QA, "a.b.jpg": B, "a.b.json": QA},
    r"member k\.jpg twice": [("k.jpg", A), ("k.jpg", B)],
    "in which order": {"k.json": TWO, "k.left.jpg": A, "k.right.jpg": B},
    "but the members of k are": {"k.json": {**TWO, "images": ["x.jpg", "y.jpg"]}, "k.jpg": A},
    r"k\.heic is not read": {"k.txt": "x", "k.heic": b"?"},
    "by name or place": {"k.json": {**TWO, "images": ["d/2.jpg", "d/1.jpg"]}, "k.1.jpg": A, "k.2.jpg": B},
    "another of its members differ": {"k.txt": "x", "k.caption": "y", "k.jpg": A},
    "its text is empty": {"k.txt": "", "k.jpg": A},
    r"k\.json is not valid JSON": {"k.json": "{"},
    r"k\.txt is not UTF-8": {"k.txt": "é".encode("latin-1"), "k.jpg": A},
    r"k\.jpg is not an image": {"k.txt": "x", "k.jpg": b"<html>"},
    "audio": {"k.txt": "x", "k.wav": b"RIFF"},
    "holds no records": {},
}


@pytest.mark.parametrize("cause", BAD_LAYOUTS)
def test_what_is_unclear_is_named(tiny, tmp_path, cause):
    with pytest.raises(vd.DataError, match=rf"0\.tar.*{cause}"):
        vd.ConversationDataset(write_tar(tmp_path / "0.tar", BAD_LAYOUTS[cause]), tiny)[0]


def test_a_tar_cut_anywhere_is_refused(tmp_path):
    whole = write_tar(tmp_path / "whole.tar", {"a.txt": "x" * 700, "b.txt": "y" * 700}).read_bytes()
    broken_header = whole[:1536] + b"?" + whole[1537:]
    for content in [*(whole[:size] for size in range(0, 3073, 256)), broken_header, whole[:1000] + bytes(5 << 20)]:
        (tmp_path / "cut.tar").write_bytes(content)
        with pytest.raises(vd.DataError, match=r"cut\.tar: the shard is truncated"):
            read_all(tmp_path / "cut.tar")


def test_our_shard_that_is_truncated_or_gone_is_named_even_when_skipping(out, tiny):
    dataset = vd.ConversationDataset(out, tiny, on_error="skip")
    os.truncate(out / "shard-000001.tar", 3000)
    for read in (lambda: dataset[39], lambda: vd.ConversationDataset(out, tiny)):
        with pytest.raises(vd.DataError, match=r"shard-000001\.tar: the shard is truncated"):
            read()
    (out / "shard-000000.tar").unlink()
    with pytest.raises(vd.DataError, match=r"shard-000000\.tar: cannot read the shard"):
        vd.ConversationDataset(out, tiny)


@pytest.mark.parametrize("content", [b"Question 1?", b"IDAT"])
def test_one_changed_byte_is_named(out, tiny, content):
    tar = out / "shard-000000.tar"
    tar.write_bytes(tar.read_bytes().replace(content, content[:-1] + b"!", 1))
    with pytest.raises(vd.DataError, match=r"shard-000000\.tar has changed or is damaged: 0000000\d\d\."):
        list(vd.Loader(vd.ConversationDataset(out, tiny), batch_size=4, num_workers=0))


def test_damaged_facts_and_indexes_are_named(out, tiny):
    facts, index = out / "shard-000000.facts", out / "shards.index.json"
    whole = facts.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :] for at in (3, 30, 39, 41, 400, len(whole) - 1)]
    for content in (b"", whole[:-9], (out / "shard-000001.facts").read_bytes(), *flipped):
        facts.write_bytes(content)
        with pytest.raises(vd.DataError, match=r"shard-000000\.tar: cannot read .*facts"):
            read_all(out)
    shutil.copy(out / "shard-000001.tar", out / "more.tar")
    with pytest.raises(vd.DataError, match=r"does not list more\.tar"):
        read_all(out)
    text = index.read_text()
    for cause, edited in {
        "version 2": text.replace('"version": 1', '"version": 2'),
        "damaged": text.replace("shard-000000", "../shard"),
    }.items():
        index.write_text(edited)
        with pytest.raises(vd.DataError, match=rf"shards\.index\.json: .*{cause}"):
            read_all(out)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_nothing_is_unpickled_extracted_or_run(tiny, tmp_path):
    mark = tmp_path / "mark"
    members = {"k.json": QA, "k.jpg": A, "k.pyd": pickle.dumps(Trap(mark)), "k.pth": pickle.dumps(Trap(mark))}
    members |= {"../mark.json": QA, f"{mark}.txt": "x", "$(mkdir mark).json": QA}
    assert len(plain_batches(vd.ConversationDataset(write_tar(tmp_path / "0.tar", members), tiny), 1)) == 4
    with pytest.raises(vd.DataError, match="never run") as caught:
        read_all(f"pipe:mkdir {mark}; cat secret.tar")
    assert not list(tmp_path.rglob("mark*")) and "secret" not in str(caught.value)
    with tarfile.open(tmp_path / "1.tar", "w") as tar:
        link = tarfile.TarInfo("k.txt")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "0.tar")
        tar.addfile(link)
    with pytest.raises(vd.DataError, match=r"k\.txt is a link"):
        read_all(tmp_path / "1.tar")


def test_compressed_tars_and_tars_beside_data_files(tmp_path):
    tar = write_tar(tmp_path / "images.tar", {"a.jpg": A})
    (tmp_path / "0.tar.gz").write_bytes(gzip.compress(tar.read_bytes()))
    with pytest.raises(vd.DataError, match="no random access"):
        read_all(tmp_path / "0.tar.gz")
    data = write_jsonl(tmp_path / "train.jsonl", [QA])
    assert read_all(tmp_path) == [QA]
    with pytest.raises(vd.DataError, match="is a shard and"):
        read_all([tar, data])
