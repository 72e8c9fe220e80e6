"""Images in two steps: `probe` reads the header, and `decode` reads the pixels."""

import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from vlm_data.errors import DataError
from vlm_data.media.locate import MAX_MEDIA_BYTES, REFERENCES, Root, locate, regular_size
from vlm_data.media.pixels import Pixels, from_array, from_pillow
from vlm_data.media.stored import StoredMedium, loaded

type ImageInput = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any] | torch.Tensor

MAX_IMAGE_PIXELS = 178_956_970  # where Pillow also stops
# A fixed list, because Pillow would hand some other formats (EPS) to an outside interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
# libjpeg only warns of these, and paints the lost blocks grey.
_LOST_JPEG_DATA = re.compile("premature end|bad Huffman code|bad arithmetic code|instead of RST", re.IGNORECASE)
_HERE = Path()


@dataclass(frozen=True, slots=True)
class ProbedImage:
    """An image whose upright size is known and whose pixels have not been read."""

    content: Path | bytes | StoredMedium | Image.Image | Pixels
    name: str
    height: int
    width: int
    orientation: int = 1  # EXIF's, 1 to 8


def probe(source: ImageInput | StoredMedium, root: Root = _HERE) -> ProbedImage:
    """Read an image's size. Relative paths start at `root`."""
    if isinstance(source, ImageFile.ImageFile) and source.filename and source.tile and source.tell() == 0:
        # Opened but not loaded: forked workers would share its file position.
        source = Path(os.fsdecode(source.filename)).absolute()
    content: Path | bytes | Image.Image
    if isinstance(source, StoredMedium):
        if (facts := source.image) is not None:
            check_size(facts.height, facts.width)
            return ProbedImage(source, source.name, facts.height, facts.width, facts.orientation)
        content, name = source.read(), source.name
    elif isinstance(source, REFERENCES):
        content, name = locate(source, root, "image")
    elif isinstance(source, Image.Image):
        content, name = source, "the PIL image"
    elif isinstance(source, np.ndarray | torch.Tensor):
        pixels = from_array(source)
        check_size(*pixels.shape[:2])
        return ProbedImage(pixels, "the image given as an array", *pixels.shape[:2])
    else:
        raise DataError(f"an image must be a path, URL, bytes, PIL image, array or tensor, not {source!r:.80}.")
    with _reading(name):
        if isinstance(content, Image.Image):
            return _describe(content, content, name)
        if isinstance(content, Path) and regular_size(content) > MAX_MEDIA_BYTES:
            raise DataError(f"it is over the limit of {MAX_MEDIA_BYTES:,} bytes.")
        with Image.open(content if isinstance(content, Path) else io.BytesIO(content), formats=_FORMATS) as image:
            return _describe(image, content, name)


def decode(image: ProbedImage) -> Pixels:
    """Read the pixels as stored. `resize` turns them upright."""
    content = loaded(image.content)
    if isinstance(content, np.ndarray):
        return content
    with _reading(image.name):
        if isinstance(content, Image.Image):
            return from_pillow(_load_whole(content))
        data = content.read_bytes() if isinstance(content, Path) else content
        pixels = _decode_plain_jpeg(data)
        return from_pillow(_load_whole(Image.open(io.BytesIO(data), formats=_FORMATS))) if pixels is None else pixels


def format_of(content: bytes) -> str:
    """Pillow's name for it."""
    with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        return str(image.format)


def check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_IMAGE_PIXELS:
        raise DataError(f"an image may have 1 to {MAX_IMAGE_PIXELS:,} pixels, not {width}x{height}.")


def _load_whole(image: Image.Image) -> Image.Image:
    """Many training scripts switch on Pillow's global filling-in of truncated files. It does not apply here."""
    if lenient := ImageFile.LOAD_TRUNCATED_IMAGES:
        ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        image.load()
    finally:
        if lenient:
            ImageFile.LOAD_TRUNCATED_IMAGES = True
    return image


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"the image {name} does not exist. Check the path and media_root.") from None
    except UnidentifiedImageError:
        raise DataError(f"{name} is not an image in a known format ({', '.join(_FORMATS)}).") from None
    except MemoryError:
        raise
    except Exception as error:  # decoders report damage with many types of exception
        raise DataError(f"cannot read {name}: {error}") from error


def _describe(image: Image.Image, content: Path | bytes | Image.Image, name: str) -> ProbedImage:
    orientation = _orientation(image)
    height, width = image.size if orientation >= 5 else image.size[::-1]
    check_size(height, width)
    return ProbedImage(content, name, height, width, orientation)


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":
        return 1  # Pillow's TIFF reader turns both size and pixels itself
    try:
        if image.format == "PNG" and isinstance(image, ImageFile.ImageFile) and image.tile:
            _find_late_png_exif(image)
        # The PNG reader's own getexif() would decode the whole file.
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except SyntaxError, ValueError, struct.error:
        return 1  # viewers, too, show a picture with broken metadata as stored
    return int(value) if value in range(1, 9) else 1


def _find_late_png_exif(image: ImageFile.ImageFile) -> None:
    """Some writers put the eXIf chunk after the pixels, where Pillow has not looked yet."""
    file = image.fp
    assert file is not None
    file.seek(image.tile[0].offset - 8)
    while len(header := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", header)
        if kind == b"eXIf":
            image.info["exif"] = file.read(length)
        if kind == b"eXIf" or not kind.isalpha():
            return
        file.seek(length + 4, os.SEEK_CUR)


def _decode_plain_jpeg(data: bytes) -> Pixels | None:
    """Decode straight into an array, with Pillow's exact pixels. None leaves the file to Pillow."""
    if not data.startswith(b"\xff\xd8"):
        return None
    try:
        colorspace = simplejpeg.decode_jpeg_header(data)[2]
        pixels: Pixels = simplejpeg.decode_jpeg(data, "RGBA", strict=True)
    except (ValueError, KeyError) as error:  # KeyError: a subsampling that simplejpeg has no name for
        # Only the first warning is reported, so a harmless one may hide a file that ends in unwritten zeros.
        unwritten = data.endswith(bytes(64)) and not data.rstrip(b"\0").endswith(b"\xff\xd9")
        if unwritten or _LOST_JPEG_DATA.search(str(error)):
            raise DataError(f"the file is truncated or damaged ({error}).") from None
        return None
    return None if colorspace in ("CMYK", "YCCK") else pixels
