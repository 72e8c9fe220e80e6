"""InternVL's meta file and LLaMA-Factory's dataset_info.json."""

import json
from collections import Counter

import pytest
from models import processor_for
from support import asset, chat, noise, text_of, write_jsonl

import vlm_data as vd


def saved(path, entries):
    path.write_text(json.dumps(entries, indent=2), "utf-8-sig")
    return path


def test_a_meta_file_gives_roots_repeats_and_tile_limits(tmp_path):
    (tmp_path / "pictures").mkdir()
    noise(1344, 448).save(tmp_path / "pictures/a.jpg")
    write_jsonl(tmp_path / "text.jsonl", [{"conversations": chat("Q", "A")}] * 8)
    write_jsonl(tmp_path / "wide.jsonl", [{"conversations": chat("<image>\nQ", "A"), "image": "a.jpg"}])
    wide = {"root": "pictures/", "annotation": "wide.jsonl", "length": 1}
    entries = {
        "half": {"root": None, "annotation": "text.jsonl", "repeat_time": 0.5},
        "twice": {**wide, "repeat_time": 2},
        "small": {**wide, "repeat_time": None, "max_dynamic_patch": 1, "data_augment": True},
    }
    mixture = vd.from_internvl_meta(saved(tmp_path / "meta.json", entries), processor_for("internvl3-hf"))
    loader = vd.Loader(mixture, batch_size=1, num_workers=0)
    tiles = Counter((batch.origins[0].source, len(batch.get("pixel_values", ()))) for batch in loader)
    assert tiles == {("half", 0): 4, ("twice", 4): 2, ("small", 1): 1}
    assert [bool(source[0].augment) for source in mixture.sources.values()] == [False, False, True]


def test_real_meta_files_open_or_name_what_is_missing():
    folder, processor = asset("data/conversations/internvl"), processor_for("internvl3-hf")
    mixture = vd.from_internvl_meta(folder / "meta_local.json", processor)
    assert (len(mixture), len(mixture.sources["llava_bench_coco"][29].media)) == (30, 1)
    with pytest.raises(vd.DataError, match=r"entry 'coco_karpathy_train_567k': media_root .*data/coco is not a folder"):
        vd.from_internvl_meta(folder / "meta_coco_caption.json", processor)


def test_each_local_entry_of_the_real_dataset_info_equals_its_file_read_alone():
    folder, processor = asset("data/conversations/llama_factory"), processor_for("qwen2.5-vl")
    entries = json.loads((folder / "dataset_info.json").read_text())
    names = [name for name, entry in entries.items() if (folder / entry.get("file_name", "none")).exists()]
    assert len(names) == 11
    for name in names:
        (source,) = vd.from_dataset_info(folder, name, processor).sources.values()
        kind, options = (
            (vd.PreferenceDataset, {"unpaired": True}) if name[:3] in ("dpo", "kto") else (vd.ConversationDataset, {})
        )
        alone = kind(folder / entries[name]["file_name"], processor, **options)
        for index in range(0, len(alone), len(alone) // 3):
            ours, theirs = (
                [(side.labels.tolist(), side.is_chosen) for side in data[index].sides] for data in (source, alone)
            )
            assert ours == theirs


def test_dataset_info_renames_columns_and_roles(tmp_path, tiny):
    said = [{"who": "me", "said": "Q"}, {"who": "it", "said": "A"}]
    write_jsonl(
        tmp_path / "a.jsonl", [{"dialogue": said, "rules": "S", "ask": "Q", "reply": "A", "input": "Left out"}] * 2
    )
    (tmp_path / "on-the-hub").mkdir()
    write_jsonl(tmp_path / "on-the-hub/train.jsonl", [{"code": "x = 1"}])
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"}
    entries = {
        "chat": {
            "file_name": "a.jsonl",
            "formatting": "sharegpt",
            "columns": {"messages": "dialogue", "system": "rules"},
            "tags": tags,
        },
        "alpaca": {
            "file_name": "a.jsonl",
            "columns": {"prompt": "ask", "query": None, "response": "reply", "system": "rules"},
            "num_samples": 5,
        },
        "code": {"hf_hub_url": str(tmp_path / "on-the-hub"), "columns": {"prompt": "code"}},
        "bad": {"file_name": "a.jsonl", "num_samples": "many"},
    }
    info = saved(tmp_path / "dataset_info.json", entries)
    loader = vd.Loader(vd.from_dataset_info(info, "chat, alpaca,code", tiny), batch_size=1, num_workers=0)
    expected = text_of(tiny, tiny([{"role": "system", "content": "S"}, *chat("Q", "A")]).input_ids[0])
    assert Counter(text_of(tiny, batch.input_ids[0]) for batch in loader) == {expected: 7, "x = 1<|im_end|>": 1}
    for name, cause in {"bad": "num_samples", "absent": "there is none"}.items():
        with pytest.raises(vd.DataError, match=rf"dataset_info\.json, entry '{name}': .*{cause}"):
            vd.from_dataset_info(info, [name], tiny)
