"""Every file of other trainers in `data/conversations`: its answers and media, or the true reason why it has none."""

import csv
import json
import re
from collections import Counter

import pytest
from models import processor_for
from support import asset, encoded, noise, text_of, trained

import vlm_data as vd
from vlm_data.media import locate

MISSING, EVALUATION = "does not exist", "not training data, but one question or answer"
META, INFO = "not training data, but InternVL's list", "not training data, but LLaMA-Factory's list"
SWIFT = "alpaca.csv alpaca.jsonl alpaca2.csv chatml.jsonl conversations.jsonl sharegpt.jsonl swift_multi.json"
SWIFT += " swift_multi.jsonl swift_pre.csv swift_pre.jsonl swift_single.csv swift_single.jsonl"

FILES = {  # its media's folder, the images and videos in what loads, and how many records are refused for each cause
    "internvl/doc_examples.jsonl": (None, 0, {MISSING: 12}),
    "internvl/llava_bench_coco.jsonl": ("llava/images", 30, {}),
    "internvl/meta_coco_caption.json": (None, 0, {META: 1}),
    "internvl/meta_internvl_1_2_finetune.json": (None, 0, {META: 1}),
    "internvl/meta_local.json": (None, 0, {META: 1}),
    **{
        f"llama_factory/{name}_{language}_demo.json": (None, 0, {})
        for name in ("alpaca", "dpo", "glaive_toolcall")
        for language in ("en", "zh")
    },
    "llama_factory/c4_demo.jsonl": (None, 0, {}),
    "llama_factory/dataset_info.json": (None, 0, {INFO: 1}),
    "llama_factory/identity.json": (None, 0, {}),
    "llama_factory/kto_en_demo.json": (None, 0, {}),
    "llama_factory/mllm_demo.json": (None, 8, {}),
    "llama_factory/mllm_video_demo.json": (None, 3, {}),
    "llama_factory/reason_tool_use_demo_50.jsonl": (None, 0, {}),
    "llama_factory/v1_dpo_demo.jsonl": (None, 0, {}),
    "llama_factory/v1_multimodal_demo.jsonl": ("its parent", 32, {}),
    "llama_factory/v1_sft_demo.jsonl": (None, 0, {}),
    "llava/coco2014_val_gpt4_qa_30x3.jsonl": ("llava/images", 90, {}),
    "llava/llava_bench_coco_conversations.json": ("llava/images", 30, {}),
    "llava/qa90_gpt4_answer.jsonl": (None, 0, {EVALUATION: 90}),
    "llava/qa90_questions.jsonl": (None, 0, {EVALUATION: 90}),
    **{f"ms_swift/{name}": (None, 0, {}) for name in SWIFT.split()},
    "ms_swift/multi_modal_1.jsonl": (None, 3, {}),
    "ms_swift/multi_modal_2.jsonl": (None, 5, {}),
    "ms_swift/multi_modal_3.jsonl": (None, 3, {}),
    "openai/chartqa_image_url.jsonl": (None, 100, {}),
    "openai/gsm8k_chat.jsonl": (None, 0, {}),
    "openai/orca_dpo.jsonl": (None, 0, {}),
    "openai/stock_toolcall.jsonl": (None, 0, {}),
    "qwen_vl_finetune/demo/single_images.json": ("qwen_vl_finetune", 3, {}),
    "qwen_vl_finetune/demo/video.json": ("qwen_vl_finetune/demo/videos", 2, {MISSING: 1}),
    "qwen_vl_v1/readme_example_en.json": (None, 1, {MISSING: 1}),
    "qwen_vl_v1/readme_example_zh.json": (None, 1, {MISSING: 1}),
    "sharegpt/dummy_conversation.json": (None, 0, {}),
}


@pytest.fixture(autouse=True)
def nothing_is_fetched(monkeypatch):
    picture = encoded(noise(64, 64))
    monkeypatch.setattr(locate, "_download", lambda url: picture)


def raw_records(path):
    text = path.read_text("utf-8")
    if path.suffix == ".csv":
        return list(csv.DictReader(text.splitlines()))
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in text.split("\n") if line]
    return records if isinstance(records := json.loads(text), list) else [records]


def call_text(call):
    arguments = json.loads(call["arguments"]) if isinstance(call["arguments"], str) else call["arguments"]
    return (
        f"<tool_call>\n{json.dumps({'name': call['name'], 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def as_turn(message):
    """Whether it is an answer, and its texts."""
    role, content = message.get("role") or message["from"], message.get("content") or message.get("value") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    texts = [call_text(call["function"]) for call in message.get("tool_calls", ())]
    for part in parts:
        text = part.get("text", part.get("value"))
        if part["type"] == "tool_call" or role == "function_call":
            texts.append(call_text(json.loads(text)))
        elif part["type"] != "image_url":
            texts.append(f"<think>{text}</think>" if part["type"] == "reasoning" else text)
    return role in ("assistant", "gpt", "function_call"), "".join(texts)


def sides_of(record):
    """A second, naive reading of just the shapes that these files have."""
    if "chosen_messages" in record:
        return [list(map(as_turn, record[f"{side}_messages"])) for side in ("chosen", "rejected")]
    if "preferred_output" in record:
        return [
            list(map(as_turn, record["input"]["messages"] + record[f"{side}preferred_output"])) for side in ("", "non_")
        ]
    if messages := record.get("messages") or record.get("conversations"):
        endings = [[record[side]] for side in ("chosen", "rejected") if side in record] or [[]]
        return [list(map(as_turn, messages + ending)) for ending in endings]
    question = record.get("query") or record.get("instruction", "") + (record.get("input") or "")
    last = [question, record.get("output") or record.get("response") or record.get("text")]
    exchanges = [list(one.values()) for one in record.get("conversation", ())] or [*record.get("history", ()), last]
    turns = [(bool(place), text) for exchange in exchanges for place, text in enumerate(exchange)]
    return [[(False, record.get("system") or ""), *turns]]


def squeezed(text):
    """Without media, white space, and the marks that a box's notation changes."""
    text = re.sub(r"<image>|<video>|<img>.*?</img>|(<[\d.]+ seconds>)?<\|vision_start\|>.*?<\|vision_end\|>", "", text)
    return re.sub(r"\s|</?ref>|</?box>|[\[\]()]", "", text)


@pytest.mark.parametrize("name", FILES)
def test_a_file_loads_as_written_or_is_refused_with_the_true_reason(name, tmp_path):
    folder, processor, (root, media, refusals) = asset("data/conversations"), processor_for("qwen3-vl"), FILES[name]
    if root == "its parent":  # its paths start with data/
        (tmp_path / "data").symlink_to(folder / "llama_factory")
    root = tmp_path if root == "its parent" else root and folder / root
    is_preference = "dpo" in name or "kto" in name
    kind, options = (vd.PreferenceDataset, {"unpaired": True}) if is_preference else (vd.ConversationDataset, {})
    dataset, records = kind(folder / name, processor, media_root=root, **options), raw_records(folder / name)
    assert len(dataset) == len(records)
    refused, found = Counter(), 0
    for index, record in enumerate(records):
        try:
            sample = dataset[index]
        except vd.DataError as error:
            assert str(error).startswith(f"{folder / name}:")
            refused[next((cause for cause in refusals if cause in error.cause), error.cause)] += 1
            continue
        found += len(sample.media)
        assert sample.is_chosen == record.get("label", True)
        for side, turns in zip(sample.sides, sides_of(record), strict=True):
            answers = [squeezed(text) + "<|im_end|>" for is_answer, text in turns if is_answer]
            assert list(map(squeezed, trained(processor, side))) == answers[-1 if is_preference else 0 :]
            rest = squeezed(text_of(processor, side.input_ids))
            tools = json.loads(tools or "[]") if isinstance(tools := record.get("tools", []), str) else tools
            assert all(squeezed(json.dumps(tool, ensure_ascii=False)) in rest for tool in tools)
            for _, text in turns:
                rest = rest[rest.index(squeezed(text)) :]
    assert (found, refused) == (media, refusals)


def test_no_file_is_left_out():
    folder = asset("data/conversations")
    names = {
        path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.suffix in (".json", ".jsonl", ".csv")
    }
    assert names == {*FILES, "ms_swift/doc_examples.jsonl", "internvl/meta_debug_mpo.json"}


def test_the_meta_file_that_is_not_json_is_named_with_its_line():
    with pytest.raises(vd.DataError, match=r"meta_debug_mpo\.json:16: not valid JSON: trailing comma"):
        vd.from_internvl_meta(asset("data/conversations/internvl/meta_debug_mpo.json"), processor_for("internvl3-hf"))


SWIFT_REFUSALS = {
    "not valid base64": [4, 6],
    "switched off": [16],
    "it has no assistant turn": [17, 30, 32, 35],
    'a class "label"': range(37, 45),
    "it has audio": [47, 51],
    "an answer holds an image": [56],
}
SWIFT_ANSWERS = {  # by line: how each trained stretch starts. A bar stands between a pair's sides.
    (1, 2, 7): "<response1> <response2>",
    (3,): '<tool_call>{"name":"get_weather","arguments":{"city":"Beijing"}}',
    (5,): 'Iwillcheck.<tool_call>{"name":"get_weather"',
    (8,): "<response>",
    (9,): "Ilovemusic",
    (10,): "Coach,",
    (11,): "Which",
    (12, 18, 33): "Tomorrow's",
    (13, 19, 29, 34): "Itequals2 Itequals3",
    (14, 31, 36): "Itequals2",
    (15,): "<think>...</think>hi!",
    (20,): "Tomorrow's | Idon't",
    (21,): "Itequals3 | Idon't",
    (22, 24, 26): "Thisisakitten. | Thisisapuppy.",
    (23, 25): "Thisisakitten. | Thisisakitten.",
    (27,): "<tool_call> According | Idon't",
    (28,): "Idon't",
    (45,): "Pre-trained",
    (46,): "isapuppy, isakitten",
    (48,): "isanelephant, isalion",
    (49,): "Thecapital",
    (50,): "Thefirstone",
    (52,): "Theimageshows",
    (53,): '{"bbox_2d":91,161,135,213,"label":"sheep"},{"bbox_2d":361,481,495,533,"label":"sheep"}',
    (54,): "<tool_call> According",
    (55,): '<think>Icancheckthecurrenttimebyopeningthecalendarapp.</think><tool_call>{"name":"click" Successfully',
}


def test_each_example_of_ms_swifts_manual(tmp_path):
    """It comes without media, so stand-ins take their places."""
    text, processor = (
        asset("data/conversations/ms_swift/doc_examples.jsonl").read_text("utf-8"),
        processor_for("qwen2.5-vl"),
    )
    noise(560, 560).save(tmp_path / "a.png")
    noise(56, 56).save(tmp_path / "puppy.png")
    text = re.sub(r'"[\w/]+(?<!puppy)\.(jpg|png)"', '"a.png"', text).replace('"/xxx/x.mp4"', '["a.png", "a.png"]')
    (path := tmp_path / "examples.jsonl").write_text(text, "utf-8")
    chats, pairs = (
        vd.ConversationDataset(path, processor, loss_weighting="token"),
        vd.PreferenceDataset(path, processor, unpaired=True),
    )
    assert sorted(line for lines in [*SWIFT_REFUSALS.values(), *SWIFT_ANSWERS] for line in lines) == list(range(1, 57))
    for cause, lines in SWIFT_REFUSALS.items():
        for line in lines:
            with pytest.raises(vd.DataError, match=f":{line}: .*{cause}"):
                chats[line - 1]
    for lines, expected in SWIFT_ANSWERS.items():
        for line in lines:
            sample = (pairs if 20 <= line <= 28 else chats)[line - 1]
            for side, starts in zip(sample.sides, expected.split("|"), strict=True):
                found = map(squeezed, trained(processor, side))
                assert all(text.startswith(start) for text, start in zip(found, starts.split(), strict=True)), line
    assert [side.media[0].width for side in pairs[24].sides] == [560, 56]
