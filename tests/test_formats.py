"""Records, in each of the shapes that people write them."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_batch, asset, chat, encoded, noise, ours, text_of, turn

import vlm_data as vd

PICTURE = noise(56, 84)
DATA_URL = "data:image/png;base64," + base64.b64encode(encoded(PICTURE)).decode()


def llava(question, **fields):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "A"}], **fields}


def with_part(part, **fields):
    return {"messages": chat((part, "Q"), "A"), **fields}


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    (tmp_path / "in dir").mkdir()
    for name in ("a.png", "in dir/100%25.png"):
        PICTURE.save(tmp_path / name)


@pytest.mark.parametrize(
    "record",
    [
        llava("<image>Q", image="a.png"),
        llava("<image>Q", image=["a.png"], images=None, id=7, tools=[], video=None),
        llava("Q", images="a.png", image_url="a note of where it came from"),
        llava("Q", image="in dir\\100%25.png"),
        {"messages": chat("<image>Q", "A"), "images": [{"path": "a.png", "bytes": None}]},
        {"messages": [turn("User", "<image>Q"), {**turn("ASSISTANT", "A"), "weight": 1}], "images": [DATA_URL]},
        with_part({"type": "image"}, images=["a.png"]),
        with_part({"type": "image", "image": "a.png", "text": None}),
        with_part({"type": "image", "image": "a.png"}, images=["a.png"]),
        with_part({"type": "image", "url": "file://./a.png"}),
        with_part({"type": "image", "path": "file://in dir/100%25.png"}),
        with_part({"image": "a.png"}),
        with_part({"type": "image_url", "image_url": "a.png"}),
        with_part({"type": "image_url", "image_url": {"url": DATA_URL, "detail": "auto"}}),
        {"messages": chat(({"image": "a.png"}, {"type": "text", "text": "Q", "image": None}), "A")},
    ],
)
def test_every_spelling_gives_the_same_batch(tiny, from_file, record):
    assert_same_batch(vd.Collator(tiny)([from_file(record)[0]]), tiny(chat((PICTURE, "Q"), "A")))


def test_media_root_and_absolute_file_urls(tmp_path, from_file):
    assert from_file(llava("Q", image="100%25.png"), media_root=tmp_path / "in dir")[0].media[0].width == 56
    assert from_file(llava("Q", image=(tmp_path / "in dir/100%25.png").as_uri()))[0].media[0].width == 56


def test_tags_take_the_images_in_order_across_turns(tiny):
    a, b, c = (noise(56, 28 * n, n) for n in (2, 3, 4))
    tagged = tiny(chat("<image>x<image>", "A", "y\n<image>\nz", "B"), images=[a, b, c])
    assert_same_batch(tagged, tiny(chat((a, "x", b), "A", ("y\n", c, "\nz"), "B")))


def test_internvl_gets_one_line_break_after_a_tag():
    processor = ours("internvl3-hf")
    for question in ("<image>\nQ", "<image>Q", "Q"):
        assert_same_batch(processor(chat(question, "A"), images=[PICTURE]), processor(chat((PICTURE, "Q"), "A")))


def test_a_tag_in_an_answer_or_without_media_stays_text(tiny, from_file):
    records = [{"messages": chat("<image>", "Use <image>."), **media} for media in ({"image": "a.png"}, {})]
    with_image, without = from_file(*records)
    assert (len(with_image.media), tiny.decode(with_image.labels)) == (1, "Use <image>.")
    assert tiny.decode(without.input_ids).count("<image>") == 2


def test_an_answer_may_mention_the_tag_when_the_question_has_none(tiny):
    assert_same_batch(tiny(chat("Q", "An <image>."), images=PICTURE), tiny(chat((PICTURE, "Q"), "An <image>.")))


def test_a_system_field_becomes_the_first_turn(tiny, from_file):
    assert text_of(tiny, from_file(llava("Q", system="Rules."))[0].input_ids).startswith("<|im_start|>system\nRules.")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (llava("<image><image>", images=["a.png"]), 'the text has 2 <image> tags but "images" lists 1 file. Add the'),
        (llava("<image>", images=["a.png"] * 2), 'the text has 1 <image> tag but "images" lists 2 files'),
        (with_part({"type": "image"}), 'has 1 image part but "images" lists 0 files'),
        (with_part({"image": "a.png"}, images=["b.png"]), "name their own images"),
        ({"messages": chat("Draw.", "<image>"), "image": "a.png"}, "have no place"),
        (llava("Q", image="absent.png"), "absent.png does not exist"),
        (llava("Q", image="s3://key:secret@bucket/a.png"), "cannot read s3://bucket/a.png"),
        (llava("Q", image="data:image/png;base64,A"), "not valid base64"),
        (llava("Q", image="a.png", images=["b.png"]), 'both "images" and "image"'),
        (llava("Q", audio="a.wav"), '"audio" is not supported'),
        (llava("Q", video="a.mp4"), "a.mp4 does not exist"),
        (llava("Q", video_path="a.mp4"), 'Rename it "videos"'),
        (llava("<video><video>", video="a.mp4"), '2 <video> tags but "videos" lists 1 file. Add the file or remove a'),
        (llava("Q", tools=[{"name": "f"}]), '"tools" is not supported'),
        (llava("Q", rejected_response="B"), '"rejected_response" is not supported'),
        (llava("<image>Q", image_path="a.png"), '"image_path" is not read'),
        (llava("Q", system_prompt="Rules."), '"system_prompt" is not read'),
        (llava("Q", history=[["Q", "A"]]), '"history" is not supported'),
        (llava("Q", image="QUJD" * 2000), "too long for a path"),
        (llava("Q", image="file://" + "a%20" * 200), "cannot read"),
        (with_part({"type": "image", "image": "a.png", "text": "Lost?"}), 'both "text" and "image"'),
        (with_part({"type": "text", "image": "a.png"}), 'a text part holds "image"'),
        ({"messages": [{**turn("user", "Q"), "image_url": "a.png"}]}, '"image_url" is not supported'),
        (llava(None), 'turn 1: it has no "content"'),
        (llava(5), "turn 1: content must be text"),
        (with_part({"type": "audio", "audio": "a.wav"}), "type 'audio' is not supported"),
        ({"messages": [turn("user", "Q"), {**turn("assistant", "A"), "weight": 0}]}, 'turn 2: "weight": 0'),
        ({"messages": [turn("user", "Q"), {**turn("assistant", "A"), "reasoning_content": "R"}]}, "reasoning_content"),
        ({"messages": [turn("tool", "Q")]}, "is 'tool'"),
        ({"messages": chat("Q", ({"image": "a.png"}, "A"))}, "an answer holds an image"),
        ({"messages": chat("Q")}, "no assistant turn"),
        ({"question": "Q"}, "Its keys are ['question']"),
        ([1], "must be an object"),
    ],
)
def test_a_bad_record_names_file_line_and_cause(tmp_path, from_file, record, cause):
    dataset = from_file(llava("Fine"), record)
    with pytest.raises(vd.DataError) as caught:
        dataset[1]
    assert str(caught.value).startswith(f"{tmp_path / 'train.jsonl'}:2: ")
    assert cause in str(caught.value)


keys = st.sampled_from(["role", "content", "type", "text", "image", "images", "image_url", "url", "detail", "weight"])
leaves = st.sampled_from([None, True, 0, 1.5, float("inf"), "", "user", "assistant", "text", "image", "<image>", "\0"])
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))
turns = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant"]), "content": values}, optional={"weight": values}
)


@settings(max_examples=500)
@given(st.fixed_dictionaries({"messages": st.lists(turns | values)}, optional={"images": values, "system": values}))
def test_any_json_gives_a_trainable_sample_or_a_data_error(tiny, record):
    try:
        sample = vd.ConversationDataset([record], tiny)[0]
    except vd.DataError as error:
        assert str(error).startswith("record data[0]: ")
    else:
        assert (sample.labels != vd.IGNORE_INDEX).any()


@pytest.mark.parametrize(
    ("file", "media_root", "records", "images"),
    [
        ("llava/llava_bench_coco_conversations.json", "llava/images", 30, 30),
        ("internvl/llava_bench_coco.jsonl", "llava/images", 30, 30),
        ("llama_factory/mllm_demo.json", "llama_factory", 6, 8),
        ("qwen_vl_finetune/demo/single_images.json", "qwen_vl_finetune", 3, 3),
        ("llama_factory/mllm_video_demo.json", "llama_factory", 3, 3),
        ("sharegpt/dummy_conversation.json", ".", 300, 0),
        ("openai/gsm8k_chat.jsonl", ".", 50, 0),
        ("ms_swift/conversations.jsonl", ".", 3, 0),
    ],
)
def test_real_files_load_whole(file, media_root, records, images):

    folder, processor = asset("data/conversations"), ours("qwen2.5-vl")
    text = (folder / file).read_text("utf-8")
    expected = json.loads(text) if file.endswith(".json") else [json.loads(line) for line in text.splitlines()]
    samples = list(vd.ConversationDataset(folder / file, processor, media_root=folder / media_root))
    assert (len(samples), sum(len(sample.media) for sample in samples)) == (records, images)
    for sample, record in zip(samples, expected, strict=True):
        turns = [
            (t.get("role", t.get("from")), t.get("content", t.get("value")))
            for t in record.get("messages") or record["conversations"]
        ]
        assert processor.decode(sample.labels) == "".join(text for role, text in turns if role in ("assistant", "gpt"))
