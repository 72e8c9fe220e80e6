"""InternVL's tiles and frame sampling."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data.conversation import Options
from vlm_data.errors import DataError, require_positive
from vlm_data.media.image import ImageInput, ProbedImage, decode
from vlm_data.media.pixels import resize
from vlm_data.media.video import VideoInput
from vlm_data.transforms.base import Joined
from vlm_data.transforms.plans import ImagePlan
from vlm_data.transforms.video import MediaTransform

MAX_TILES = 256
_MOST_STRETCH = 1.51  # what the original rule does to a 3:2 photo on one tile


@dataclass(frozen=True, kw_only=True)
class InternVLTiling(MediaTransform):
    """An image to float32 [tiles, 3, tile_size, tile_size], row by row, with the thumbnail last."""

    min_tiles: int = 1
    max_tiles: int = 12  # not counting the thumbnail
    tile_size: int = 448
    use_thumbnail: bool = True
    dynamic: bool = True  # False: always one tile, whatever an image asks for
    tokens_per_tile: int = 256
    min_frames: int = 8  # these two are the original trainer's
    max_frames: int = 32
    frame_prefix: str = "Frame{}: "  # the text before each frame of a video, around its number
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.frame_prefix, str) or self.frame_prefix.count("{}") != 1:
            raise ValueError(f'frame_prefix must hold one "{{}}", as "Frame{{}}: " does, not {self.frame_prefix!r}.')
        require_positive(min_tiles=self.min_tiles, max_tiles=self.max_tiles, tile_size=self.tile_size)
        if not self.min_tiles <= self.max_tiles <= MAX_TILES:
            raise ValueError(f"max_tiles must be from min_tiles ({self.min_tiles}) to {MAX_TILES}.")

    def __call__(
        self, image: ImageInput, *, max_dynamic_patch: int | None = None, detail: str | None = None
    ) -> torch.Tensor:
        """`detail` is "low", "medium" or "high": at most 6, 12 or 24 tiles."""
        return self._transform(image, {"max_dynamic_patch": max_dynamic_patch, "detail": detail})[0]

    def video(self, video: VideoInput, **options: Any) -> torch.Tensor:
        """One tile a frame. `options` are those of a video in a record."""
        return self._transform_video(video, options)[0]

    @property
    def cell_side(self) -> int:
        return self.tile_size

    @property
    def finished_cell_shape(self) -> tuple[int, ...]:
        return (3, self.tile_size, self.tile_size)

    def plan(self, height: int, width: int, options: Options) -> ImagePlan:
        most = options.get("max_dynamic_patch", self.max_tiles) if self.dynamic else 1
        if most > MAX_TILES:
            raise DataError(f'"max_dynamic_patch" is {most}, over the limit of {MAX_TILES}.')
        best, best_gap = (1, 1), float("inf")
        for columns, rows in _candidate_grids(min(self.min_tiles, most), most):
            gap = abs(width / height - columns / rows)
            # A tie goes to the larger canvas only if the image would cover more than half of it.
            if gap < best_gap or (gap == best_gap and 2 * width * height > rows * columns * self.tile_size**2):
                best, best_gap = (rows, columns), gap
        return self._from_grid(*best)

    def plan_frame(self, height: int, width: int, frames: int, options: Options) -> ImagePlan:
        return self._from_grid(1, 1)

    def spread(self, total: int, count: int) -> NDArray[np.float64]:
        """The middle of each of `count` equal parts, in HF's float32."""
        part = total / count
        return torch.arange(part / 2, total, part, dtype=torch.float32, device="cpu").floor().double().numpy()

    def smaller_plans(self, height: int, width: int, plan: ImagePlan) -> Iterator[ImagePlan]:
        fewer = plan.rows * plan.columns - 1
        for most in range(fewer, 0, -1):
            yield self.plan(height, width, {"max_dynamic_patch": most})
        # Those alone leave gaps: a 3:2 photo goes from six tiles straight to one.
        stretches = {
            (rows, columns): abs(math.log(columns * height / (rows * width)))
            for columns, rows in _candidate_grids(1, fewer)
        }
        for grid in sorted(stretches, key=stretches.__getitem__):
            if stretches[grid] <= math.log(_MOST_STRETCH):
                yield self._from_grid(*grid)

    def cut(self, image: ProbedImage, plan: ImagePlan, out: NDArray[np.uint8]) -> None:
        side, pixels = self.tile_size, decode(image)
        in_grid = plan.rows * plan.columns
        canvas = resize(pixels, image.orientation, plan.rows * side, plan.columns * side)
        ordered = canvas.reshape(plan.rows, side, plan.columns, side, 3).transpose(0, 2, 4, 1, 3)
        out[:in_grid].reshape(ordered.shape)[...] = ordered
        if plan.cells > in_grid:
            out[-1] = resize(pixels, image.orientation, side, side).transpose(2, 0, 1)

    def join(self, cells: NDArray[np.uint8], plan: ImagePlan) -> list[Joined]:
        rows, columns, tiles = plan.rows, plan.columns, cells.transpose(0, 2, 3, 1)
        canvas = np.vstack([np.hstack(list(tiles[row * columns : (row + 1) * columns])) for row in range(rows)])
        thumbnails = [Joined(tile, 1, 1, "its thumbnail") for tile in tiles[rows * columns :]]
        return [Joined(canvas, rows, columns, f"{columns}x{rows} tiles"), *thumbnails]

    def _from_grid(self, rows: int, columns: int) -> ImagePlan:
        tiles = rows * columns + (self.use_thumbnail and rows * columns > 1)
        return ImagePlan(rows, columns, tiles, tiles * self.tokens_per_tile)


@cache
def _candidate_grids(least: int, most: int) -> list[tuple[int, int]]:
    """(columns, rows), fewest tiles first."""
    counts = range(least, most + 1)
    return [(columns, tiles // columns) for tiles in counts for columns in range(1, tiles + 1) if tiles % columns == 0]
