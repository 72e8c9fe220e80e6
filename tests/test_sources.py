"""JSON and JSONL files, as people save them."""

import json
import pickle
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import chat, write_jsonl

import vlm_data as vd
from vlm_data.sources import json_file, open_records

RECORDS = [{"messages": chat("Q", answer)} for answer in ("é", "two\u2028lines", '"],{')]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read_all(path):
    records = open_records(path)
    return [records[index].fields for index in range(len(records))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\n \n" + "\n\n".join(LINES) + "\n\n",
        json.dumps(RECORDS),
        "\n" + json.dumps(RECORDS, indent=2),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_records(tmp_path, text, newline, encoding):
    (tmp_path / "data.json").write_text(text, encoding, newline=newline)
    assert read_all(tmp_path / "data.json") == RECORDS


@given(st.lists(st.dictionaries(st.text(), st.text() | st.lists(st.text())), min_size=1), st.sampled_from([None, 0, 2]))
def test_offsets_find_every_record_of_an_array(tmp_path, records, indent):
    (tmp_path / "data.json").write_text(json.dumps(records, indent=indent, ensure_ascii=False), "utf-8")
    assert read_all(tmp_path / "data.json") == records


def test_one_indented_object_is_one_record(tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(RECORDS[0], indent=2))
    assert read_all(tmp_path / "data.json") == RECORDS[:1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": \n', r"data\.json:3 .*not valid JSON"),
        (b'[\n{"a": 1},\n{"a" 2}\n]', r"data\.json:3: not valid JSON"),
        (b'[\n{"a": 1},\n{"a"', r"data\.json:3: not valid JSON.*truncated"),
        (b'{\n "a": 1\n}\n{\n "a": 1\n}', r"data\.json:4: .*one record to a line"),
        (b'{"a": 1}\n{"a": "caf\xe9"}', r"data\.json:2: .*not UTF-8"),
        (b'{"a": ' + b"[" * 100_000, r"data\.json:1: .*nested too deeply"),
        ('{"a": 1}'.encode("utf-16"), "UTF-16"),
        (b"question,answer", "not JSON or JSONL"),
        (b"", "no records"),
        (b"[]", "no records"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_names_line_and_cause(tmp_path, content, message):
    (tmp_path / "data.json").write_bytes(content)
    with pytest.raises(vd.DataError, match=message):
        read_all(tmp_path / "data.json")


def test_a_record_in_an_array_is_named_by_line_and_number(tmp_path, tiny):
    (tmp_path / "data.json").write_text(f"[\n{LINES[0]},\n\n{LINES[1]}, {{}}]", "utf-8")
    with pytest.raises(vd.DataError, match=r"data\.json:4 \(record 3\): "):
        vd.ConversationDataset(tmp_path / "data.json", tiny)[-1]


def test_folders_globs_and_lists_join_files_in_order(tmp_path):
    paths = [write_jsonl(tmp_path / f"part[{number}].jsonl", [record]) for number, record in enumerate(RECORDS)]
    for data in (tmp_path, str(tmp_path / "part*.jsonl"), paths, RECORDS):
        assert read_all(data) == RECORDS
    with pytest.raises(vd.DataError, match="no such file"):
        open_records(tmp_path / "absent.jsonl")


def test_a_file_rewritten_during_a_run_is_noticed(tmp_path):
    records = open_records(write_jsonl(tmp_path / "data.jsonl", RECORDS))
    write_jsonl(tmp_path / "data.jsonl", RECORDS[1:])
    with pytest.raises(vd.DataError, match="changed"):
        records[0]


def test_a_record_over_the_limit_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(json_file, "MAX_RECORD_BYTES", 10)
    with pytest.raises(vd.DataError, match="over the limit"):
        read_all(write_jsonl(tmp_path / "data.jsonl", RECORDS))


def test_jsonl_is_indexed_not_loaded(tmp_path):
    path = write_jsonl(tmp_path / "data.jsonl", [{"text": "x" * 1000}] * 20_000)
    tracemalloc.start()
    records = open_records(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * len(records)
    assert pickle.loads(pickle.dumps(records))[19_999].origin.line == 20_000
