"""Boxes and points, from source pixels to each family's text and back."""

import pytest
from abridged import abridged
from hypothesis import given
from hypothesis import strategies as st
from models import processor_for
from PIL import Image
from support import chat, encoded, noise, sample_of, text_of, theirs, trained

import vlm_data as vd

WIDE = Image.new("RGB", (2000, 1000))
BOX, POINT = {"type": "box", "box": [200, 250, 1000, 1000], "label": "dog"}, {"type": "point", "point": [500, 100]}
LOW = {"max_pixels": 128 * 28 * 28}
WRITTEN = {
    "qwen2-vl": "<|object_ref_start|>dog<|object_ref_end|><|box_start|>(100,250),(500,1000)<|box_end|>"
    " at <|box_start|>(250,100)<|box_end|>",
    "qwen2.5-vl": "dog[45, 56, 224, 224] at [112, 22]",  # of 448 x 224
    "qwen3-vl": "dog[100, 250, 500, 1000] at [250, 100]",
    "qwen3.5": "dog[100, 250, 500, 1000] at [250, 100]",
    "internvl3-hf": "<ref>dog</ref><box>[[100, 250, 500, 1000]]</box> at <box>[[250, 100]]</box>",
}


@pytest.mark.parametrize("name", WRITTEN)
def test_each_family_gets_its_own_convention(name):
    processor = processor_for(name).with_settings(**LOW if "qwen" in name else {})
    objects = {"ref": ["dog"], "bbox": [BOX["box"], POINT["point"]]}
    shares = {"ref": "dog", "bbox": [[0.1, 0.25, 0.5, 1], [0.25, 0.1]], "bbox_type": "norm1"}
    tagged = {"messages": chat("<image>Find it.", "<ref-object><bbox> at <bbox>"), "images": [WIDE]}
    records = [
        {"messages": chat((WIDE, "Find it."), (BOX, " at ", POINT))},
        *({**tagged, "objects": o} for o in (objects, shares)),
    ]
    for sample in vd.ConversationDataset(records, processor):
        assert trained(processor, sample) == [f"{WRITTEN[name]}<|im_end|>"]
    box, point = processor.read_boxes(WRITTEN[name], WIDE)
    assert box.coordinates + point.coordinates == pytest.approx(BOX["box"] + POINT["point"], abs=2.3)


def test_qwen25s_pixels_are_those_of_the_image_that_hf_makes():
    _, rows, columns = theirs(abridged("qwen2.5-vl"), **LOW)(images=[WIDE], text="<|image_pad|>")["image_grid_thw"][0]
    assert (columns * 14, rows * 14) == (448, 224)


sides = st.integers(30, 3000)


@given(sides, sides, st.lists(st.floats(0, 1), min_size=4, max_size=4), st.floats(0.4, 1))
def test_a_box_comes_back_from_a_fitted_sample(tiny, width, height, shares, room):
    (left, right), (top, bottom) = sorted(shares[:2]), sorted(shares[2:])
    box = [round(left * width), round(top * height), round(right * width), round(bottom * height)]
    messages = chat((Image.new("1", (width, height)), "Where?"), ({"type": "box", "box": box},))
    whole = sample_of(tiny, messages)
    limit = len(whole) - int(whole.tokens.media[0][1].tokens * (1 - room))
    sample = sample_of(tiny, messages, max_length=limit, min_media_fraction=0.01)
    plan = sample.tokens.media[0][1]
    sizes = [plan.columns * 14 / width, plan.rows * 14 / height] * 2
    assert len(sample) <= limit and sample.fitted == ("shrunk",) * (limit < len(whole))
    written = tiny.decode(sample.labels)
    assert list(map(int, written[1:-1].split(","))) == pytest.approx(
        [a * b for a, b in zip(box, sizes, strict=True)], abs=0.501
    )
    assert tiny.read_boxes(written, sample)[0].coordinates == pytest.approx(box, abs=0.501 / min(sizes))


def test_a_box_is_for_the_latest_image_upright_unless_it_names_another():
    processor, exif = processor_for("internvl3-hf"), Image.Exif()
    exif[0x0112] = 6
    turned = {"type": "image", "image": encoded(noise(100, 50), "JPEG", exif=exif)}
    box = {"type": "box", "box": [0, 0, 50, 50]}
    sample = sample_of(processor, chat((WIDE, turned, "Is", box, "it?"), (box, {**box, "image_id": 0})))
    assert "Is<box>[[0, 0, 1000, 500]]</box>it?" in text_of(processor, sample.input_ids)
    assert trained(processor, sample) == ["<box>[[0, 0, 1000, 500], [0, 0, 25, 50]]</box><|im_end|>"]


def test_the_first_qwen_vls_boxes_are_converted(tmp_path, tiny, from_file):
    noise(280, 560).save(tmp_path / "a.png")
    turns = chat("Picture 1: <img>a.png</img>\nFind it.", "<ref>dog</ref><box>(100,250),(500,1000)</box>")
    assert tiny.decode(from_file({"conversations": turns})[0].labels) == "dog[28, 140, 140, 560]"


def test_box_format_chooses_markup_or_json(demo):
    answer = ('{"bbox_2d": ', {"type": "box", "box": BOX["box"]}, ', "label": "', {"type": "ref", "text": "dog"}, '"}')
    plain = processor_for("qwen2-vl", box_format="plain")
    text = plain.decode(sample_of(plain, chat((WIDE,), answer)).labels)
    assert text == '{"bbox_2d": [100, 250, 500, 1000], "label": "dog"}'
    found = plain.read_boxes(
        f'[{text}, {{"label": "cat", "point_2d": [1, 2]}}, {{"bbox_2d": [0, 0, 5, 5]}}] (3, 4)', WIDE
    )
    assert found == [((200, 250, 1000, 1000), "dog"), ((2, 2), "cat"), ((0, 0, 10, 5), None)]


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ({"bbox": [[0, 0, 2100, 10]]}, "lies outside its image, which counts 2000x1000"),
        ({"bbox": [[500, 500, 100, 100]]}, "not its width and height"),
        ({"bbox": [[0.1, 0.2, 0.5, 0.9]]}, "looks like shares"),
        ({"bbox": [[1, 2, 3]]}, r"a box is \[left, top"),
        ({"bbox": [[1, 2], [3, 4]]}, "1 of the tag <bbox>, but .* lists 2"),
        ({"bbox": [[1, 2]], "image_id": [1]}, "for image 1"),
        ({"bbox": [[1, 2]], "bbox_type": "xywh"}, '"bbox_type" must be'),
    ],
)
def test_a_box_that_cannot_be_right_is_refused(tiny, objects, cause):
    with pytest.raises(vd.DataError, match=cause):
        vd.ConversationDataset([{"messages": chat((WIDE,), "<bbox>"), "objects": objects}], tiny)[0]
