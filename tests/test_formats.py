"""Records, in each of the shapes that people write them."""

import base64
import json
import time
from functools import partial

import pytest
from clips import write_clip
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_batch, chat, encoded, noise, ours, text_of, trained, turn

import vlm_data as vd
from vlm_data.formats.turns import read_turns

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
        with_part({"type": "image_url", "value": "a.png"}),
        with_part({"type": "image", "source": {"type": "base64", "data": DATA_URL.partition(",")[2]}}),
        llava("<img>a.png</img>Q"),
        {"query": "<img>in dir\\100%25.png</img>Q", "response": "A", "history": []},
        {"instruction": "<image>Q", "input": "", "output": "A", "images": ["a.png"], "text": "As one string."},
        {"Question ": "Q", "ANSWER": "A", "Image": "a.png", "system": None},
        {"prompt": "Q", "completion": "A", "images": '["a.png"]'},
        {"prompt": [turn("user", {"type": "image"}, "Q")], "completion": [turn("assistant", "A")], "image": "a.png"},
        {"file_name": "a.png", "question": "Q", "answer": "A"},
        {"messages": [{"Role": "user", "Content": "Q"}], "response": "A", "image": "a.png", "label": 1},
        {"instruction": "Q", "prompt": "### Instruction: Q", "output": "A", "images": "['a.png']"},
        {"texts": [{"user": "Q", "assistant": "A", "source": "notes"}], "images": ["a.png"]},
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


@pytest.mark.parametrize(
    ("name", "kind"), [("a.m4v", "video"), ("a.MPG", "video"), ("a.flv", "video"), ("a.Gif", "image")]
)
def test_no_medium_is_dropped_for_its_ending(from_file, name, kind):
    assert not from_file({"file_name": "index.ts", "question": "Q", "answer": "A"})[0].media
    dataset = from_file(*({key: name, "question": "Q", "answer": "A"} for key in ("file_name", "path")))
    assert [(part.kind, part.source) for part in dataset.conversations(0)[0].media] == [(kind, name)]
    with pytest.raises(vd.DataError, match=f'"path" is not read, so the record has no {kind}'):
        dataset[1]


def test_file_urls_mean_the_same_for_data_and_media(tiny, tmp_path, from_file, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for start in ("file://.", f"FILE://localhost{tmp_path}"):
        from_file(llava("Q", image=f"{start}/a.png"))
        assert vd.ConversationDataset(f"{start}/train.jsonl", tiny)[0].media[0].width == 56
    with pytest.raises(vd.DataError, match='names the host "nas"'):
        from_file(llava("Q", image="file://nas/a.png"))[0]
    with pytest.raises(vd.DataError, match='names the host "nas"'):
        vd.ConversationDataset("file://nas/train.jsonl", tiny)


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
        ({"messages": chat("Draw.", "<image>"), "image": "a.png"}, "an answer holds an image"),
        (llava("Q", image="absent.png"), "absent.png does not exist"),
        (llava("Q", image="s3://key:secret@bucket/a.png"), "cannot read s3://bucket/a.png"),
        (llava("Q", image="data:image/png;base64,A"), "not valid base64"),
        (llava("Q", image="a.png", images=["b.png"]), 'both "images" and "image"'),
        (llava("Q", audio="a.wav"), "it has audio"),
        (llava("Q", video="a.mp4"), "a.mp4 does not exist"),
        (llava("Q", video_path="a.mp4"), 'Rename it "videos"'),
        (llava("<video><video>", video="a.mp4"), '2 <video> tags but "videos" lists 1 file. Add the file or remove a'),
        (llava("Q", rejected_response="B"), "PreferenceDataset"),
        (llava("Q", label="FALSE"), "unwanted answer"),
        (llava("<image>Q", image_path="a.png"), '"image_path" is not read'),
        (llava("Q", history=[["Q", "A"]]), 'both "history" and a list'),
        (llava("Q", image="QUJD" * 2000), "too long for a path"),
        (llava("Q", image="file://" + "a%20" * 200), "cannot read"),
        (with_part({"type": "image", "image": "a.png", "text": "Lost?"}), 'both "text" and "image"'),
        (with_part({"type": "text", "image": "a.png"}), 'a text part holds "image"'),
        ({"messages": [{**turn("user", "Q"), "image_url": "a.png"}]}, '"image_url" is not read on a turn'),
        (llava(None), 'turn 1: it has no "content"'),
        (llava(5), "turn 1: content must be text"),
        (with_part({"type": "audio", "audio": "a.wav"}), "it has audio"),
        ({"messages": [turn("user", "Q"), {**turn("assistant", "A"), "weight": -1}]}, 'turn 2: "weight" must be'),
        ({"messages": [turn("narrator", "Q")]}, "is 'narrator'"),
        ({"messages": "Q and A"}, "not valid JSON"),
        ({"messages": chat("Q", "A") * 5001}, "10,002 turns, over the limit"),
        (llava("Q", images=["a.png"] * 2049), "2,049 images and videos, over the limit"),
        (llava("x" * (2**24 + 1)), "characters or more, over the limit"),
        ({"Frage": "Q", "answer": "A"}, "an answer but no question"),
        ({"question": "Q", "choices": ["A", "B"], "answer": "A"}, 'where "choices" goes'),
        ({"question": "Q", "answer": "A", "solution": "B"}, 'both "answer" and "solution"'),
        ({"query": "Q", "response": ["A", "B"]}, "a list of 2 texts"),
        ({"text": "Dull.", "label": 0}, 'class "label"'),
        ({"text": " ", "image": "a.png"}, "no text"),
        (llava("Q", label=0), "unwanted answer"),
        ({"url": "https://example.com/a.jpg", "text": "A puppy."}, '"url" is not read'),
        ({"url": "https://example.com/7", "caption": "A puppy."}, 'a "caption" but no "image"'),
        (llava("Q", image_1="a"), '"image_1" is not read'),
        ({"text": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA"}, "a chat template's marks"),
        ({"text": '{"chosen": "A", "rejected": "B"}'}, "a preference pair, written as JSON"),
        ({"instruction": "Q", "input": {"name": "Oslo"}, "output": "A"}, '"input" must be text'),
        ({"instruction": "Q", "output": [{"text": "Oslo", "label": "city"}]}, "is no text part"),
        ({"question": "Q", "A": "Yes", "B": "No", "answer": "B"}, 'where "b" goes'),
        ({"messages": chat("Q"), "solution": "A"}, "no assistant turn"),
        ({"messages": [turn("user", "Q"), {**turn("assistant", "A"), "Weight": 0}]}, "switched off"),
        ({"messages": [turn("user", "Q"), {**turn("assistant", "A"), "masked": True}]}, "switched off"),
        ({"messages": chat("Q", ({"type": "text", "text": "A", "loss_weight": 0},))}, "not read on a part"),
        ({"q": "Q", "a": "A"}, "no known format"),
        ({"messages": chat("Q", ({"image": "a.png"}, "A"))}, "an answer holds an image"),
        ({"messages": chat("Q")}, "no assistant turn"),
        ({"question": "Q"}, "Its keys are ['question']"),
        ([1], "must be an object"),
        ([llava("Q"), llava("Q")], "give the unpacked one, and pack with Loader(max_tokens="),
    ],
)
def test_a_bad_record_names_file_line_and_cause(tmp_path, from_file, record, cause):
    dataset = from_file(llava("Fine"), record)
    with pytest.raises(vd.DataError) as caught:
        dataset[1]
    assert str(caught.value).startswith(f"{tmp_path / 'train.jsonl'}:2: ")
    assert cause in str(caught.value)


texts = st.text("ab \né<>{}[]\"'", max_size=6).map("x{}".format)


@given(st.none() | texts, st.lists(st.tuples(texts, texts), min_size=1, max_size=3))
def test_every_text_format_gives_the_sample_of_its_messages(tiny, system, exchanges):
    *history, (question, answer) = exchanges
    messages = chat(*(text for exchange in exchanges for text in exchange))
    names = {"user": "Human", "assistant": "GPT"}
    records = [
        {"conversations": [{"from": names[message["role"]], "value": message["content"]} for message in messages]},
        {"conversation": [{"human": human, "assistant": assistant} for human, assistant in exchanges]},
        {"conversation": messages},
        {"messages": json.dumps(messages)},
        {"instruction": question, "output": answer, "history": history},
        {"query": question, "response": answer, "history": json.dumps(history)},
    ]
    expected = tiny([turn("system", system)] * bool(system) + messages)
    for sample in vd.ConversationDataset([{**record, "system": system} for record in records], tiny):
        assert_same_batch(vd.Collator(tiny)([sample]), expected)


@given(st.lists(st.lists(texts, min_size=1, max_size=3), min_size=1, max_size=3), st.sampled_from(["<image>", "<img>"]))
def test_tags_anywhere_in_the_questions_equal_typed_parts(tiny, from_file, questions, tag):
    written, part = "<img>a.png</img>" if tag == "<img>" else tag, {"type": "image", "image": "a.png"}
    tagged = chat(*(text for pieces in questions for text in (written.join(pieces), "A")))
    typed = chat(*(t for pieces in questions for t in (tuple(p for piece in pieces for p in (part, piece))[1:], "A")))
    images = ["a.png"] * (sum(map(len, questions)) - len(questions)) * (tag == "<image>")
    first, second = from_file({"conversations": tagged, "images": images}, {"messages": typed})
    assert first.input_ids.tolist() == second.input_ids.tolist()


def test_alpacas_input_follows_its_instruction_and_a_prompts_answers_are_not_trained(tiny, from_file):
    alpaca, completion = from_file(
        {"instruction": "Add.", "input": "1, 2", "output": "3", "history": [["Hi", "Hello"]]},
        {"prompt": chat("Hi", "Hello", "Add.\n1, 2"), "completion": "3"},
    )
    assert alpaca.input_ids.tolist() == completion.input_ids.tolist()
    assert trained(tiny, alpaca) == ["Hello<|im_end|>", *trained(tiny, completion)]


def test_what_a_record_has_beside_its_question_and_answer_is_kept(tiny, from_file):
    record = {"instruction": "Solve.", "problem": "2+2", "thinking": "Hm.", "answer": 4}
    expected = tiny(chat("Solve.\n2+2", "<think>\nHm.\n</think>\n\n4"))
    assert from_file(record)[0].input_ids.tolist() == expected.input_ids[0].tolist()
    email = '[{"from": "Ann", "to": "Bo"}]'
    assert tiny.decode(from_file({"prompt": "Q", "completion": email})[0].labels) == email


def test_bare_parts_may_number_their_images(tiny):
    first, second = noise(56, 56), noise(56, 84)
    numbered = chat(({"type": "image", "index": 1}, {"type": "image", "index": 0}), "A")
    assert_same_batch(tiny(numbered, images=[first, second]), tiny(chat((second, first), "A")))


def test_internvls_clip_is_a_stretch_of_the_video(tmp_path, from_file):
    write_clip(tmp_path / "a.mp4", frames=50, rate=5)
    clip, stretch, whole = from_file(
        *(llava("Q", video="a.mp4", **times) for times in ({"clip": [2, 4]}, {"video_start": 2, "video_end": 4}, {}))
    )
    assert clip.tokens.media == stretch.tokens.media != whole.tokens.media


def test_an_img_tag_stays_text_in_html_and_in_messages(tiny, from_file):
    samples = from_file(llava("Is <img>alt</img> valid?"), {"messages": chat("<img>a.png</img>", "A")})
    assert [(sample.media, "</img>" in text_of(tiny, sample.input_ids)) for sample in samples] == [([], True)] * 2


@pytest.mark.parametrize(
    "convert",
    [
        lambda record: chat(record["q"], record["a"]),
        lambda record: chat(({"type": "image"}, record.pop("q")), record["a"]),
        lambda record: chat((record["image"], record["q"]), record["a"]),
        lambda record: {"query": record["q"], "response": record["a"], "image": record["image"]},
    ],
)
def test_a_users_function_reads_any_record(tiny, convert):
    dataset = vd.ConversationDataset([{"q": "Q", "a": "A", "image": PICTURE}, {"a": "A"}], tiny, convert=convert)
    for _ in range(2):
        assert_same_batch(vd.Collator(tiny)([dataset[0]]), tiny(chat((PICTURE, "Q"), "A")))
    with pytest.raises(vd.DataError, match=r"data\[1\]: convert raised KeyError"):
        dataset[1]


def test_another_function_has_another_cost_table_and_state(tiny):
    def loader(convert):
        return vd.Loader(vd.ConversationDataset([{"a": "A"}] * 8, tiny, convert=convert), max_tokens=128, num_workers=0)

    short, long = loader(lambda record: chat("Q", record["a"])), loader(lambda record: chat("Q", record["a"] * 40))
    assert len(short) < len(long)
    loader(lambda renamed: chat("Q", renamed["a"])).load_state_dict(short.state_dict())
    with pytest.raises(ValueError, match="data is"):
        long.load_state_dict(short.state_dict())


def test_a_value_that_a_function_is_bound_to_counts_even_for_a_rare_record(tiny):
    def convert(record, both):
        return chat("Q", "A") * (2 if both or record["number"] != 1 else 1)

    records = [{"number": number} for number in range(200)]
    for bind in (lambda both: partial(convert, both=both), lambda both: lambda record: convert(record, both)):
        datasets = [
            vd.ConversationDataset(records, tiny, convert=bind(both), split_turns=True) for both in (False, True)
        ]
        assert list(map(len, datasets)) == [399, 400]


words = "role from content value type text image images image_url url detail weight loss_scale tool_calls function name"
words += " arguments reasoning_content box point ref bbox label image_id tool_call_id source human assistant"
keys = st.sampled_from(words.split())
kinds = ["text", "image", "box", "ref", "tool_use", "tool_result", "reasoning", "<image>", "<bbox>", "<img>a.png</img>"]
roles = ["user", "assistant", "system", "tool", "tool_call"]
leaves = st.sampled_from([None, True, 0, 1.5, float("inf"), "", "\0", "[1]", '{"name": "f"}', *kinds, *roles])
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))
turns = st.builds(
    lambda role, content, rest: rest | {"role": role, "content": content},
    *(st.sampled_from(roles), leaves | values, st.dictionaries(keys, values, max_size=1)),
)
fields = "images videos system tools objects history chat_template_kwargs label weight chosen rejected rejected_images"
fields += " messages conversations texts instruction input output prompt completion text"
records = st.builds(
    lambda messages, rest: messages | rest,
    st.fixed_dictionaries({}, optional={"messages": st.lists(turns, max_size=4)}),
    st.dictionaries(st.sampled_from(fields.split()), leaves | values | st.lists(turns, max_size=2), max_size=3),
)


@settings(max_examples=300)
@given(records, st.sampled_from([vd.ConversationDataset, vd.PreferenceDataset]))
def test_any_json_gives_a_trainable_sample_or_a_data_error(tiny, record, kind):
    try:
        sample = kind([record], tiny)[0]
    except vd.DataError as error:
        assert str(error).startswith("record data[0]: ")
    else:
        assert (sample.labels != vd.IGNORE_INDEX).any()


def test_thousands_of_messages_join_into_one_answer_quickly():
    thought, start = f"<think>{'x' * 1000}</think>", time.process_time()
    (answer,) = read_turns([turn("assistant", thought)] * 9000)
    assert answer.parts == [thought * 9000] and time.process_time() - start < 1
