"""Decoding: every format that people bring, and the transforms' own options."""

import io
import os
import struct
import zlib

import numpy as np
import png
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps
from support import asset, chat, encoded, noise, sample_of

import vlm_data as vd
from vlm_data.media.image import decode, probe
from vlm_data.media.pixels import resize


def upright(source):
    image = probe(source)
    pixels = resize(decode(image), image.orientation, image.height, image.width)
    assert decode(image).size // decode(image).shape[2] == image.height * image.width
    return pixels[:, :, :3]


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def test_pngsuite_equals_an_independent_decoder():
    paths = sorted(asset("data/formats/pngsuite").glob("*.png"))
    assert len(paths) == 161
    for path in paths:
        reader = png.Reader(bytes=path.read_bytes())
        reader.preamble()
        reader.sbit = None  # a hint that viewers ignore
        width, height, rows, info = reader.asRGBA()
        rgba = np.array(list(rows), float).reshape(height, width, 4) / (2 ** info["bitdepth"] - 1)
        expected = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
        assert np.abs(upright(path) - expected).max() <= 2, path.name


def test_every_other_format_file_loads_as_pillow_shows_it():
    paths = [path for path in sorted(asset("data/formats").glob("*/*")) if path.parent.name != "pngsuite"]
    assert len(paths) >= 41
    for path in paths:
        image = ImageOps.exif_transpose(Image.open(path))
        if image.mode.startswith("I;16"):
            expected = np.repeat(np.asarray(image)[..., None] >> 8, 3, 2)
        else:
            image = (image if image.has_transparency_data else image.convert("RGB")).convert("RGBA")
            expected = np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))[..., :3]
        assert np.array_equal(upright(path), expected), path.name
        pixel_values, grid = vd.QwenPatchify()(path)
        assert len(pixel_values) == grid.prod()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@given(st.integers(1, 8), st.integers(1, 150), st.integers(1, 150))
def test_exif_orientation_is_applied_in_probe_and_decode(kind, orientation, width, height):
    data = encoded(noise(width, height), kind, exif=exif(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert (probe(data).width, probe(data).height) == expected.size
    transform = vd.QwenPatchify(max_pixels=84 * 84)
    for source in (data, Image.open(io.BytesIO(data))):
        assert torch.equal(transform(source)[0], transform(np.asarray(expected))[0])


def test_png_exif_after_the_pixels_is_found_without_decoding(monkeypatch):
    data = encoded(noise(30, 20))
    data = data[:-12] + chunk(b"eXIf", exif(6).tobytes()[6:]) + data[-12:]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    assert (probe(data).width, probe(data).height) == (20, 30)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_text_on_transparent_black_lands_on_white(mode):
    image = Image.new("RGBA", (4, 4), (0, 0, 0, 0))
    image.putpixel((1, 1), (0, 0, 0, 255))
    pixels = upright(encoded(image.convert(mode)))
    assert pixels[1, 1].tolist() == [0, 0, 0]
    assert pixels.sum() == 15 * 3 * 255


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("values", [[0, 257, 32896, 65535], [0, 200]])
def test_16_bit_grey_is_scaled_not_clipped(kind, values):
    data = encoded(Image.fromarray(np.array([values], np.uint16)), kind)
    assert upright(data)[0, :, 0].tolist() == [value >> 8 for value in values]


def test_an_animation_gives_its_first_frame():
    red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    assert upright(encoded(red, "GIF", save_all=True, append_images=[blue]))[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("size", [(1, 1), (3, 50), (50, 3), (3, 3), (4, 3), (2048, 9), (1, 30000)])
@pytest.mark.parametrize("transform", [vd.QwenPatchify(max_pixels=64 * 784), vd.InternVLTiling(tile_size=28)])
def test_every_kind_of_input_gives_the_same_at_any_shape(tmp_path, size, transform):
    image = noise(*size)
    image.save(path := tmp_path / "image.jpg", "PNG")  # the suffix lies
    array = np.array(image)
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    expected = transform(image)
    for source in (path, str(path), path.read_bytes(), Image.open(path), array, array / 255, tensor, tensor / 255):
        torch.testing.assert_close(transform(source), expected, rtol=0, atol=0)
    assert transform.plan(*size[::-1], {}).cells <= 256


@pytest.mark.parametrize("array", [np.zeros((3, 9, 9), np.uint8), torch.zeros(9, 9, 3), np.full((4, 4, 3), 200.0)])
def test_an_ambiguous_array_is_refused(array):
    with pytest.raises(vd.DataError, match=r"\[H, W, C\]|scale"):
        vd.QwenPatchify()(array)


@pytest.mark.parametrize("lenient_pillow", [False, True])
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9", bytes(9000)])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_half_written_jpeg_names_record_and_file(
    tmp_path, tiny, from_file, monkeypatch, mode, ending, lenient_pillow
):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_pillow)
    data = encoded(noise(200, 200).convert(mode), "JPEG")
    (tmp_path / "half.jpg").write_bytes(data[: len(data) // 2] + ending)
    dataset = from_file({"messages": chat("Q", "A")}, {"messages": chat("Q", "A"), "image": "half.jpg"})
    with pytest.raises(vd.DataError, match=r"train\.jsonl:2: .*half\.jpg.*truncated"):
        vd.Collator(tiny)([dataset[0], dataset[1]])


@pytest.mark.parametrize("lenient_pillow", [False, True])
@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "BMP"])
def test_other_half_written_files_are_refused(monkeypatch, kind, lenient_pillow):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_pillow)
    data = encoded(noise(200, 200), kind)
    with pytest.raises(vd.DataError):
        vd.QwenPatchify()(data[: len(data) // 2])
    assert lenient_pillow == ImageFile.LOAD_TRUNCATED_IMAGES


def test_harmless_bytes_between_jpeg_markers_are_accepted():
    data = encoded(noise(40, 40), "JPEG")
    assert np.array_equal(upright(data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)), upright(data))


def test_a_harmless_warning_does_not_hide_an_unwritten_half():
    data = encoded(noise(200, 200), "JPEG").replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)
    with pytest.raises(vd.DataError, match="truncated"):
        upright(data[: len(data) // 2] + bytes(10 * len(data)))


def test_files_that_are_no_images_are_refused_quickly(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 50000, 50000, 8, 2, 0, 0, 0))
    for source, cause in [
        (tmp_path / "pipe.png", "not a regular file"),
        (tmp_path / "absent.png", "does not exist"),
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""), "limit"),
        (7, "must be a path"),
    ]:
        with pytest.raises(vd.DataError, match=cause):
            vd.QwenPatchify()(source)


@pytest.mark.parametrize(
    ("options", "grid"),
    [
        ({}, [1, 20, 40]),
        ({"max_pixels": np.int64(8 * 784)}, [1, 4, 8]),
        ({"min_pixels": 800 * 784}, [1, 40, 80]),
        ({"resized_height": 100, "resized_width": 56}, [1, 8, 4]),
    ],
)
def test_an_image_may_have_its_own_qwen_size(tiny, options, grid):
    image = noise(560, 280)
    assert vd.QwenPatchify()(image, **options)[1].tolist() == [grid]
    assert tiny(chat(({"type": "image", "image": image, **options}, "Q"), "A"))["image_grid_thw"].tolist() == [grid]


@pytest.mark.parametrize(
    "options",
    [
        {"resized_height": 56},
        {"max_pixels": 0},
        {"max_pixels": "big"},
        {"min_pixels": 10**12},
        {"min_pixels": 9000, "max_pixels": 4000},
        {"resized_height": 10**5, "resized_width": 10**5},
        {"detail": "huge"},
    ],
)
def test_a_senseless_size_is_refused(tiny, options):
    with pytest.raises(vd.DataError):
        sample_of(tiny, chat(({"type": "image", "image": noise(56, 56), **options}, "Q"), "A"))


@pytest.mark.parametrize(
    ("options", "tiles"),
    [({"detail": "low"}, 7), ({"detail": "medium"}, 7), ({"detail": "high"}, 25), ({"max_dynamic_patch": 1}, 1)],
)
def test_an_image_may_have_its_own_tile_limit(options, tiles):
    assert vd.InternVLTiling(tile_size=28)(noise(300, 200), **options).shape == (tiles, 3, 28, 28)
