"""Any pixel format to 8-bit RGB on white, and the one resize."""

import warnings
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn.functional import interpolate

from vlm_data.errors import DataError

# [height, width, 3], or 4 where the last channel is opaque alpha: resizing and cutting are faster with it.
type Pixels = NDArray[np.uint8]

_CACHE_SIZED = 1 << 19  # bytes

# Pillow's arrays are read-only, and this module only reads them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


def from_pillow(image: Image.Image) -> Pixels:
    """Convert to RGB, compositing transparency on white."""
    if image.mode.startswith("I") or image.mode == "F":
        return _from_deep_grey(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    pixels = np.asarray(image)
    if mode == "RGB" or pixels.view("<u4").min() >= 0xFF000000:
        return pixels
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image))


def from_array(array: NDArray[Any] | torch.Tensor) -> Pixels:
    """Arrays are [H, W] or [H, W, C] and tensors [H, W] or [C, H, W]: the shape is never used to guess."""
    given = tuple(array.shape)
    if isinstance(array, torch.Tensor):
        tensor = array.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() else tensor
        array = (tensor.permute(1, 2, 0) if tensor.ndim == 3 else tensor).numpy()
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise DataError(f"an array must be [H, W, C] and a tensor [C, H, W], with 1 to 4 channels; got {given}.")
    pixels = _to_8_bits(array)
    return pixels if pixels.shape[2:] == (3,) else from_pillow(Image.fromarray(pixels))


def resize(pixels: Pixels, orientation: int, height: int, width: int) -> Pixels:
    """Turn upright by EXIF `orientation` and resize, to the very values that HF's default backend gives."""
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    if orientation >= 5:
        # The resize is a horizontal pass and then a vertical one. Running the first before the turn
        # gives the same values and leaves fewer pixels to turn.
        if width < len(pixels):
            pixels = _interpolate(pixels, width, pixels.shape[1])
        turned = _whole_pixels(pixels).swapaxes(0, 1)
        pixels = np.ascontiguousarray(turned[::-1] if orientation in (7, 8) else turned).view(np.uint8)
    elif orientation in (2, 3):
        pixels = np.ascontiguousarray(_whole_pixels(pixels)[:, ::-1]).view(np.uint8)
    return _interpolate(pixels, height, width)


def cut_squares(pixels: Pixels, merge: int, out: NDArray[np.uint8]) -> None:
    """Into [squares, 3, side, side], row by row, but with each block of `merge` x `merge` squares kept together."""
    side, (height, width, channels) = out.shape[-1], pixels.shape
    # Moving a square's rows whole and then parting the channels is twice as fast as one transposition.
    rows = np.ascontiguousarray(pixels).reshape(height, -1).view(f"V{side * channels}")
    blocks = rows.reshape(-1, merge, side, width // (side * merge), merge).transpose(0, 3, 1, 4, 2)
    out = out.reshape(*blocks.shape[:2], merge * merge, *out.shape[1:])
    down, across = _CACHE_SIZED // blocks[0].nbytes + 1, _CACHE_SIZED // blocks[0, 0].nbytes + 1
    for top, left in product(range(0, blocks.shape[0], down), range(0, blocks.shape[1], across)):
        planes = np.moveaxis(out[part := np.s_[top : top + down, left : left + across]], 3, 0)
        squares = blocks[part].copy().view(np.uint8).reshape(*planes.shape[1:], channels)
        if channels == 3:
            planes[...] = np.moveaxis(squares, -1, 0)
            continue
        words = squares.view("<u4")[..., 0]
        planes[0] = words  # the cast keeps the lowest byte, and unlike a strided copy it is vectorised
        for channel in (1, 2):
            planes[channel] = np.right_shift(words, 8, out=words)


def _whole_pixels(pixels: Pixels) -> NDArray[np.void]:
    """View each pixel as one item, which NumPy moves several times faster than its channels."""
    return np.ascontiguousarray(pixels).view(f"V{pixels.shape[2]}")


def _interpolate(pixels: Pixels, height: int, width: int) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels
    if not pixels.flags.c_contiguous or min(pixels.strides) < 0:  # a flipped axis of length 1 passes as contiguous
        pixels = pixels.copy()
    # Adding the batch axis before permuting gives the channels-last strides that torch's fast path asks for.
    batch = torch.from_numpy(pixels).unsqueeze(0).permute(0, 3, 1, 2)
    resized: Pixels = interpolate(batch, (height, width), mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()
    return resized


def _from_deep_grey(image: Image.Image) -> Pixels:
    """Pillow's own conversion would clip these to white."""
    values = np.asarray(image)
    if image.mode == "I" and image.format == "PPM":
        values = values.astype(np.uint16)  # Pillow opens 16-bit PGM as 32-bit integers
    grey = _to_8_bits(values)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return from_pillow(Image.fromarray(grey))


def _to_8_bits(values: NDArray[Any]) -> Pixels:
    kind, size = values.dtype.kind, values.dtype.itemsize
    if (kind, size) == ("u", 1):
        return values
    if (kind, size) == ("u", 2):
        return np.asarray(values >> 8, np.uint8)
    low, high = values.min(), values.max()
    if kind in "iu" and low >= 0 and high <= 255:
        return values.astype(np.uint8)
    if kind in "fb" and low >= 0 and high <= 1:
        return np.asarray(np.rint(values * np.float32(255)), np.uint8)
    raise DataError(
        f"the scale of {values.dtype} pixels from {low} to {high} is unknown. "
        "Give uint8, uint16, or floats from 0 to 1."
    )
