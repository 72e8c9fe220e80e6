"""Parquet, Arrow and Hugging Face datasets, written by the libraries that people write them with."""

import pickle
import tracemalloc

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from support import assert_same_batch, chat, encoded, noise, read_all, records_of, turn

import vlm_data as vd
from vlm_data.sources import arrow_file


def with_call(**arguments):
    schema = {"name": "f", "parameters": {"properties": {name: {"type": "integer"} for name in arguments}}}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "args": arguments}}]}
    return {"messages": [turn("user", {"type": "text", "text": "Q"}), call], "images": [], "tools": [schema]}


def with_image(seed):
    messages = chat(({"type": "image"}, "Q"), ({"type": "text", "text": f"A{seed}"},))
    return {"messages": messages, "images": [{"bytes": encoded(noise(60, 90, seed)), "path": "gone.png"}], "tools": []}


RECORDS = [with_image(0), with_call(x=1), with_image(1), with_call(y=2), with_image(2)]
TABLE = pyarrow.Table.from_pylist(RECORDS)  # which fills each row's gaps with nulls


def hf_dataset(**options):
    return datasets.Dataset.from_list(RECORDS, **options).cast_column("images", datasets.List(datasets.Image()))


def saved_after_a_map(path):
    hf_dataset().save_to_disk(path, num_shards=2)
    datasets.load_from_disk(path).map(lambda record: {"note": 1})  # leaves a file of its own in the folder


WRITERS = {
    "a.parquet": lambda path: pyarrow.parquet.write_table(TABLE, path, row_group_size=2),
    "a.parquet.gzip": lambda path: pyarrow.parquet.write_table(TABLE, path, compression="gzip"),
    "hf.parquet": lambda path: hf_dataset().to_parquet(path),
    "json.parquet": lambda path: hf_dataset(on_mixed_types="use_json").to_parquet(path),
    "a.arrow": lambda path: pyarrow.feather.write_feather(TABLE, path, "uncompressed", chunksize=2),
    "a.feather": lambda path: pyarrow.feather.write_feather(TABLE, path, "lz4", chunksize=2),
    "saved": saved_after_a_map,
}


def batch_of(data, processor):
    return vd.Collator(processor)(list(pickle.loads(pickle.dumps(vd.ConversationDataset(data, processor)))))


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_gives_the_batch_of_its_records(tmp_path, tiny, name):
    WRITERS[name](tmp_path / name)
    assert_same_batch(batch_of(tmp_path / name, tiny), batch_of(RECORDS, tiny))
    assert bool(list(tmp_path.glob("cache/files/*/*.arrow"))) == (name not in ("a.arrow", "saved"))


@pytest.mark.parametrize("options", [{}, {"on_mixed_types": "use_json"}])
def test_a_hugging_face_dataset_is_read_in_its_order_and_decodes_nothing(tiny, monkeypatch, options):
    dataset = hf_dataset(**options).add_column("system", ["Hidden."] * 5).select([4, 1, 0])
    dataset.set_format("numpy", columns=["messages", "images", "tools"])
    monkeypatch.delattr(datasets.Image, "decode_example")
    assert_same_batch(batch_of(dataset, tiny), batch_of([RECORDS[4], RECORDS[1], RECORDS[0]], tiny))
    assert len({records_of(dataset.select(rows)).digest() for rows in ([0, 1], [1, 0], range(2))}) == 2


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_broken_or_changed_table_is_named(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    records = records_of(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(vd.DataError, match=rf"{name} \(record 5\): the file changed"):
        records[4]
    with pytest.raises(vd.DataError, match=f"{name}: not a whole Parquet or Arrow file"):
        records_of(path)


def test_a_map_is_an_object(tmp_path):
    column = pyarrow.array([[[("city", "Oslo")]]], pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.string())))
    pyarrow.parquet.write_table(pyarrow.table({"calls": column}), tmp_path / "a.parquet")
    assert read_all(tmp_path / "a.parquet") == [{"calls": [{"city": "Oslo"}]}]


def test_a_row_over_the_limit_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_file, "MAX_RECORD_BYTES", 5000)
    WRITERS["a.arrow"](tmp_path / "a.arrow")
    assert records_of(tmp_path / "a.arrow")[1].fields["tools"][0]["name"] == "f"
    with pytest.raises(vd.DataError, match=r"record 1\): the record is over the limit"):
        read_all(tmp_path / "a.arrow")


def test_a_picture_that_many_rows_repeat_is_unpacked_a_few_rows_at_a_time(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"image": [None] * 8 + [bytes(50_000)] * 500}), tmp_path / "a.parquet")
    batches = arrow_file.parquet_batches(arrow_file.open_parquet(tmp_path / "a.parquet"))
    assert max(batch.nbytes for batch in batches) < 4e6


def test_a_table_is_mapped_not_loaded(tmp_path):
    texts = [f"{number} " * 200 for number in range(30_000)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), tmp_path / "a.parquet")
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    records = records_of(tmp_path / "a.parquet")
    held = tracemalloc.get_traced_memory()[0] + pyarrow.total_allocated_bytes() - before
    tracemalloc.stop()
    assert held < 10 * len(texts) and len(pickle.dumps(records)) < 2000
    assert [records[index].fields["text"] for index in range(29_999, 0, -997)] == texts[:0:-997]
