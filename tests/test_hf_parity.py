"""Ids, grids and pixels against the Hugging Face processors."""

import pytest
import torch
from abridged import abridged
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import HF_VISION, QWEN_VL, asset, chat, noise, ours, theirs, turn
from transformers import GotOcr2ImageProcessor, Qwen2VLImageProcessor
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

import vlm_data as vd

sizes = st.tuples(st.integers(5, 900), st.integers(5, 900))


def assert_equals_hf(processor, hf, messages, hf_messages=None, **options):
    expected = hf.apply_chat_template(
        hf_messages or messages, tokenize=True, return_dict=True, return_tensors="pt", **options
    )
    batch = processor(messages, **options)
    for key in {"input_ids", "attention_mask", "image_grid_thw", "pixel_values"} & (expected.keys() | batch.keys()):
        torch.testing.assert_close(batch[key], expected[key], rtol=0, atol=1e-5, msg=key)


def typed(messages):
    return [
        turn(m["role"], {"type": "text", "text": m["content"]}) if isinstance(m["content"], str) else m
        for m in messages
    ]


@pytest.mark.parametrize("name", HF_VISION)
@settings(max_examples=12)
@given(st.lists(sizes, max_size=3), st.booleans())
def test_random_sizes_equal_hf(name, image_sizes, system):
    images = [noise(*size) for size in image_sizes]
    messages = [turn("system", "Be brief.")] * system + chat((*images[:1], "What differs? ", *images[1:]), "Little.")
    assert_equals_hf(ours(name), theirs(name), typed(messages))


@pytest.mark.parametrize("name", HF_VISION)
def test_a_generation_prompt_equals_hf(name):
    messages = chat((noise(90, 60), "One?"), "<think>\nHm.\n</think>\n\nYes.", ("And 这个?", noise(50, 300)))
    assert_equals_hf(ours(name), theirs(name), typed(messages), add_generation_prompt=True)


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "internvl3-hf"])
@given(st.lists(st.text(" \n\tab1.'é中", max_size=8), min_size=2, max_size=7))
def test_awkward_whitespace_over_many_turns_equals_hf(name, texts):
    assert_equals_hf(ours(name), theirs(name), typed(chat(*texts)))


@pytest.mark.parametrize("name", ["qwen2.5-vl", "internvl3-hf"])
@pytest.mark.parametrize("folder", ["images/coco", "images/large", "images/documents", "formats/exif"])
def test_real_images_equal_hf(name, folder):
    limits, name = {"max_pixels": 1003520} if name in QWEN_VL else {}, abridged(name)
    for path in sorted(asset(f"data/{folder}").iterdir())[:14]:
        upright = ImageOps.exif_transpose(Image.open(path))  # older transformers releases do not turn it
        messages = [typed(chat((image, "Describe."), "No.")) for image in (path, upright)]
        assert_equals_hf(ours(name, **limits), theirs(name, **limits), *messages)


@pytest.mark.parametrize("name", QWEN_VL)
def test_pixel_limits_given_at_load_take_effect(name):
    folder = abridged(name)
    limits = {"min_pixels": 20_000, "max_pixels": 100_000}
    messages = typed(chat((noise(1000, 700), noise(30, 20), "Both?"), "Yes."))
    assert_equals_hf(ours(folder, **limits), theirs(folder, **limits), messages)
    areas = ours(folder, **limits)(messages)["image_grid_thw"].prod(1) * ours(folder).transform.patch_size ** 2
    assert 20_000 <= areas.min() <= areas.max() <= 100_000


@given(sizes)
@settings(max_examples=25)
def test_the_stand_alone_transforms_equal_hf(size):
    image = noise(*size)
    expected = Qwen2VLImageProcessor(size={"shortest_edge": 3136, "longest_edge": 1003520})(image, return_tensors="pt")
    pixel_values, grid = vd.QwenPatchify(max_pixels=1003520)(image)
    assert torch.equal(grid, expected["image_grid_thw"])
    torch.testing.assert_close(pixel_values, expected["pixel_values"], rtol=0, atol=1e-5)

    tiling = vd.InternVLTiling(tile_size=112)
    hf = GotOcr2ImageProcessor(size={"height": 112, "width": 112}, image_mean=tiling.mean, image_std=tiling.std)
    expected = hf(image, crop_to_patches=True, return_tensors="pt")
    torch.testing.assert_close(tiling(image), expected["pixel_values"], rtol=0, atol=1e-5)


@given(st.integers(40, 8000), st.integers(40, 8000), st.integers(1, 300), st.integers(4, 20000), st.integers(1, 40))
@settings(max_examples=1500)
def test_size_plans_equal_hf(height, width, least, most, tiles):
    plan = vd.QwenPatchify(min_pixels=least * 784, max_pixels=most * 784).plan(height, width, {})
    assert (plan.rows * 14, plan.columns * 14) == smart_resize(height, width, 28, least * 784, most * 784)
    fewest = 1 + least % tiles
    plan = vd.InternVLTiling(min_tiles=fewest, max_tiles=tiles).plan(height, width, {})
    assert (plan.columns, plan.rows) == get_optimal_tiled_canvas((height, width), (448, 448), fewest, tiles)


@pytest.mark.parametrize(("side", "tiles"), [(633, 1), (634, 5), (950, 5), (951, 10)])
def test_a_tie_goes_to_the_larger_grid_once_the_image_covers_half_of_it(side, tiles):
    assert vd.InternVLTiling().plan(side, side, {}).cells == tiles
