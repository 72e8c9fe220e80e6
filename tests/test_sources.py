"""JSON, JSONL and CSV files, plain and compressed, as people save them."""

import csv
import gzip
import io
import json
import pickle
import tracemalloc
from compression import zstd

import pandas
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from support import assert_same_batch, chat, noise, read_all, records_of, write_jsonl

import vlm_data as vd
from vlm_data.sources import csv_file, data_file, json_file, text_file

RECORDS = [{"messages": chat("Q", answer)} for answer in ("é", "two\u2028lines", '"],{')]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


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
        (b'{"a": ' + b"[" * 5_000_000, r"data\.json:1: .*nested too deeply"),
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
        records_of(tmp_path / "absent.jsonl")


def test_a_file_rewritten_during_a_run_is_noticed(tmp_path):
    records = records_of(write_jsonl(tmp_path / "data.jsonl", RECORDS))
    write_jsonl(tmp_path / "data.jsonl", RECORDS[1:])
    with pytest.raises(vd.DataError, match="changed"):
        records[0]


def test_a_record_over_the_limit_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_RECORD_BYTES", 10)
    with pytest.raises(vd.DataError, match="over the limit"):
        read_all(write_jsonl(tmp_path / "data.jsonl", RECORDS))


def test_jsonl_is_indexed_not_loaded(tmp_path):
    path = write_jsonl(tmp_path / "data.jsonl", [{"text": "x" * 200}] * 100_000)
    tracemalloc.start()
    records = records_of(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * len(records)
    assert pickle.loads(pickle.dumps(records))[99_999].origin.line == 100_000


@pytest.mark.parametrize(("ending", "compress"), [(".gz", gzip.compress), (".zst", zstd.compress)])
def test_compressed_files_are_read_in_any_order(tmp_path, ending, compress):
    (lines := tmp_path / f"a.jsonl{ending}").write_bytes(b"".join(compress(f"{line}\n".encode()) for line in LINES))
    (array := tmp_path / f"b.json{ending}").write_bytes(compress(json.dumps(RECORDS).encode("utf-8-sig")))
    (table := tmp_path / f"c.csv{ending}").write_bytes(compress(b"text\nHello"))
    assert read_all([lines, array, table]) == [*RECORDS, *RECORDS, {"text": "Hello"}]
    assert records_of(lines)[2].origin[:3] == (str(lines), 2, 3)
    running = records_of(array)
    array.chmod(0o600)
    assert records_of(array)[0].fields == running[0].fields
    lines.write_bytes(lines.read_bytes()[:-9])
    with pytest.raises(vd.DataError, match=r"a\.jsonl\.\w+: the file cannot be unpacked"):
        records_of(lines)
    kept = {path.read_bytes()[:1] for path in tmp_path.glob("cache/files/*/*") if path.suffix != ".lock"}
    assert b"{" not in kept and len(kept) == 2  # neither the old version nor half of the new


def test_a_file_that_unpacks_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(data_file, "ALWAYS_UNPACKED", 1 << 20)
    (tmp_path / "a.jsonl.zst").write_bytes(zstd.compress(bytes(50 << 20)))
    with pytest.raises(vd.DataError, match="over 500 times its size"):
        records_of(tmp_path / "a.jsonl.zst")


def test_a_large_file_is_scanned_once_and_again_after_an_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(data_file, "_WORTH_CACHING", 0)
    digest = records_of(path := write_jsonl(tmp_path / "data.jsonl", RECORDS)).digest()
    with monkeypatch.context() as without_scanning:
        without_scanning.delattr(json_file, "line_spans")
        without_scanning.delattr(data_file, "hashlib")
        assert (read_all(path), records_of(path).digest()) == (RECORDS, digest)
    write_jsonl(path, RECORDS[::-1])
    assert read_all(path) == RECORDS[::-1] and records_of(path).digest() != digest


def test_only_a_file_that_must_be_unpacked_needs_a_cache(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(data_file, "_WORTH_CACHING", 0)
    path = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    assert vd.ConversationDataset(path, tiny, cache_dir=path).identity["records"] == 3
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(OSError, match="give another cache_dir"):
        vd.ConversationDataset(tmp_path / "a.jsonl.gz", tiny, cache_dir=path)
    with pytest.raises(vd.DataError, match=r"several kinds, such as a\.jsonl and a\.jsonl\.gz"):
        records_of(tmp_path)


cells = st.text(st.sampled_from('ab é,;\t"\n'), max_size=8)


@given(
    st.lists(st.fixed_dictionaries({"query": cells.map("Q{}".format), "response": cells}), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_table_that_the_csv_module_writes_comes_back(tmp_path, rows, delimiter, newline, quoting):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter, lineterminator="\n", quoting=quoting)
    writer.writeheader()
    lines = []
    for row in rows:
        text.write(f"\n{delimiter}\n")
        lines.append(text.getvalue().count("\n") + 1)
        writer.writerow(row)
    (path := tmp_path / "data.csv").write_text(text.getvalue(), "utf-8-sig", newline=newline)
    assert read_all(path) == [{key: cell for key, cell in row.items() if cell} for row in rows]
    assert [records_of(path)[index].origin.line for index in range(len(rows))] == lines


@settings(max_examples=500)
@given(st.text('a,"\n\r', max_size=24), st.integers(1, 9))
def test_rows_end_where_the_csv_module_ends_them(tmp_path, monkeypatch, text, block):
    try:
        rows = list(csv.reader(io.StringIO(text, newline=""), strict=True))
    except csv.Error:
        reject()
    monkeypatch.setattr(text_file, "BLOCK", block)
    monkeypatch.setattr(csv_file.CsvFile, "_parse", csv_file.CsvFile._cells)
    (tmp_path / "a.csv").write_bytes(f"x,y\nfirst\n{text}".encode())
    expected = [[cell.replace("\r\n", "\n") for cell in row] for row in rows if "a" in "".join(row)]
    assert read_all(tmp_path / "a.csv") == [["first"], *expected]


def test_a_space_after_each_comma_is_no_part_of_a_cell_if_the_header_has_it_too(tmp_path):
    (tmp_path / "a.csv").write_text('a, b\n1, "2, 3"')
    (tmp_path / "b.csv").write_text("a,b\n1, 2")
    assert read_all(tmp_path) == [{"a": "1", "b": "2, 3"}, {"a": "1", "b": " 2"}]


def test_cells_stay_text_whatever_they_look_like(tmp_path):
    long = "x" * 200_000
    (tmp_path / "a.csv").write_text(f'sep=;\n query ;response;\n007;NA;\na 5" disk;=1+1;\n3.10;{long};')
    cells = [["007", "NA"], ['a 5" disk', "=1+1"], ["3.10", long]]
    assert read_all(tmp_path / "a.csv") == [dict(zip(["query", "response"], row, strict=True)) for row in cells]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'a,b\n"1\n2",3\n4,5,6', r"a\.csv:4 .*3 cells and the header 2"),
        (b"a,b\n1", r"a\.csv:2 .*1 cells"),
        (b"My table\na,b\n1,2", "header must be the first row"),
        (b"My table,\na,b\n1,2", r"a\.csv:2 .*a column has no name"),
        (b'a,b\n1,2\n3,"4\n5,6', r"a\.csv:3: a quote opens a cell and is never closed"),
        (b'a,b\n1,"Hi," she said', r"a\.csv:2 .*not valid CSV"),
        (b"a,b\n1,caf\xe9", r"a\.csv:2 .*not UTF-8"),
        (b"\na,a\n1,2", r"a\.csv:2: .*'a' twice"),
        (b"a,b\n,\n", "no records"),
    ],
)
def test_a_broken_table_names_line_and_cause(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(vd.DataError, match=message):
        read_all(tmp_path / "a.csv")


def test_lists_that_pandas_wrote_into_cells_are_lists(tmp_path, tiny):
    noise(56, 56).save(tmp_path / "it's.png")
    records = [
        {"Messages": chat("<image>Q<image>", 'It\'s "A"\n.'), "images": ["it's.png"] * 2},
        {"Messages": chat("Q", "A")},
    ]
    pandas.DataFrame(records).to_csv(tmp_path / "a.csv")
    pandas.DataFrame(records).to_parquet(tmp_path / "a.parquet")
    with_arrays = pandas.read_parquet(tmp_path / "a.parquet")
    with_arrays.to_csv(tmp_path / "numpy.csv")  # as `datasets` does: with no commas between a list's items
    in_memory = pandas.DataFrame(records).to_dict("records")  # with NaN for the missing list
    batches = [
        vd.Collator(tiny)(list(vd.ConversationDataset(data, tiny, media_root=tmp_path)))
        for data in (records, tmp_path / "a.csv", tmp_path / "numpy.csv", in_memory, with_arrays.to_dict("records"))
    ]
    for batch in batches[1:]:
        assert_same_batch(batch, batches[0])
