"""What every transform shares for images, and for a video's frames once they are chosen."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data.buffers import recycled_empty
from vlm_data.conversation import Kind, Options
from vlm_data.formats.media import read_options
from vlm_data.media.image import ImageInput, ProbedImage, probe
from vlm_data.transforms.plans import ImagePlan, MediaPlan

_CACHE_SIZED = 150_000  # floats


class Joined(NamedTuple):
    """Cells as a picture again, with the grid that the model sees it in."""

    pixels: NDArray[np.uint8]
    rows: int
    columns: int
    words: str


@dataclass(frozen=True, kw_only=True)
class ImageTransform(ABC):
    mean: Sequence[float]
    std: Sequence[float]

    @abstractmethod
    def plan(self, height: int, width: int, options: Options) -> ImagePlan:
        """`options` are one image's own limits. Those meant for another family are passed over."""

    @abstractmethod
    def smaller_plans(self, height: int, width: int, plan: ImagePlan) -> Iterator[ImagePlan]:
        """Ways to show the image in no more tokens than `plan`, down to the smallest. Of equals, the best first."""

    @abstractmethod
    def cut(self, image: ProbedImage, plan: ImagePlan, out: NDArray[np.uint8]) -> None:
        """Decode and resize into `out`, which is [cells, 3, side, side]."""

    @abstractmethod
    def join(self, cells: NDArray[np.uint8], plan: ImagePlan) -> list[Joined]:
        """Undo the cutting."""

    @property
    @abstractmethod
    def cell_side(self) -> int: ...

    @property
    @abstractmethod
    def finished_cell_shape(self) -> tuple[int, ...]:
        """Where this holds more values than a cell, each channel is repeated in time."""

    @property
    def frames_per_step(self) -> int:
        return 1

    def cell_shape(self, kind: Kind) -> tuple[int, int, int, int]:
        """Channels, frames, height and width, while a cell is still uint8."""
        return 3, self.frames_per_step if kind == "video" else 1, self.cell_side, self.cell_side

    def cut_frames(self, frames: Iterable[ProbedImage], plan: MediaPlan, out: NDArray[np.uint8]) -> None:
        """An image is one frame. A video's last frame is repeated to fill its step."""
        steps, depth = out.reshape(plan.steps, plan.step.cells, *out.shape[1:]), out.shape[2]
        for number, frame in enumerate(frames):
            self.cut(frame, plan.step, steps[number // depth, :, :, number % depth])
        for missing in range(number % depth + 1, depth):
            steps[-1, :, :, missing] = steps[-1, :, :, missing - 1]

    def finish(self, cells: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Normalise uint8 cells on the device that they are on, with HF's float32 arithmetic."""
        count, area = len(cells), math.prod(cells.shape[2:])
        shape = (count, *self.finished_cell_shape)
        on_cpu = cells.device.type == "cpu"
        finished = recycled_empty(shape, dtype, pool=area) if on_cpu else cells.new_empty(shape, dtype=dtype)
        width = min(area, _CACHE_SIZED // 3) if on_cpu else area
        step = min(count, _CACHE_SIZED // (3 * width)) if on_cpu else count
        arrays: list[Any] = [
            cells.view(count, 3, 1, area),
            finished.view(count, 3, -1, area),
            cells.new_empty((step, 3, 1, width), dtype=torch.float32),
            *_scaled((*self.mean, *self.std), area).to(cells.device, non_blocking=cells.is_cuda),
        ]
        if in_numpy := on_cpu and dtype == torch.float32:
            # NumPy keeps to one thread. Torch's would spin between chunks, on cores that the workers need.
            arrays = [array.numpy() for array in arrays]
        source, target, scratch, mean, std = arrays
        in_place = in_numpy and source.shape == target.shape
        for start, left in product(range(0, count, step), range(0, area, width)):
            part = np.s_[start : start + step, ..., left : left + width]
            chunk = target[part] if in_place else scratch[: count - start, ..., : area - left]
            chunk[...] = source[part]
            chunk -= mean
            chunk /= std
            if not in_place:
                target[part] = chunk
        return finished

    def unfinish(self, finished: torch.Tensor) -> NDArray[np.uint8]:
        """Back to uint8 [cells, 3, frames, side, side]."""
        mean, std = (255 * np.array(values, np.float32).reshape(3, 1, 1, 1) for values in (self.mean, self.std))
        cells = finished.detach().float().cpu().numpy().reshape(len(finished), 3, -1, self.cell_side, self.cell_side)
        return np.asarray(np.rint(cells * std + mean).clip(0, 255), np.uint8)

    def _transform(self, image: ImageInput, options: Mapping[str, Any]) -> tuple[torch.Tensor, ImagePlan]:
        probed = probe(image)
        plan = self.plan(probed.height, probed.width, read_options(options, "image"))
        return self._cut_and_finish([probed], plan), plan

    def _cut_and_finish(self, frames: Iterable[ProbedImage], plan: MediaPlan) -> torch.Tensor:
        cells = np.empty((plan.cells, *self.cell_shape(plan.kind)), np.uint8)
        self.cut_frames(frames, plan, cells)
        return self.finish(torch.from_numpy(cells), torch.float32)


def check_plain_pipeline(settings: Mapping[str, Any]) -> None:
    """Refuse an HF image processor that does not resize bicubically, rescale and normalise."""
    expected = {"do_resize": True, "do_rescale": True, "do_normalize": True, "resample": 3, "rescale_factor": 1 / 255}
    for key, value in expected.items():
        if settings.get(key) is not None and not math.isclose(settings[key], value):
            raise ValueError(f"The image processor has {key}={settings[key]!r}; only {value!r} is supported.")


@lru_cache(maxsize=16)
def _scaled(mean_and_std: tuple[float, ...], area: int) -> torch.Tensor:
    """Spread over a whole cell where that is small, since short rows make NumPy's loops slow."""
    scaled = (torch.tensor(mean_and_std, dtype=torch.float32, device="cpu") * 255).view(2, 3, 1, 1)
    return scaled.repeat(1, 1, 1, area if 3 * area < _CACHE_SIZED else 1)
