"""Which frames of a video a transform takes, and how it makes do with fewer tokens."""

import heapq
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from vlm_data.conversation import Options
from vlm_data.errors import DataError, require_positive
from vlm_data.formats.media import VIDEO_OPTIONS, read_options
from vlm_data.media.locate import Root
from vlm_data.media.video import Backend, ProbedVideo, VideoInput, probe_video
from vlm_data.transforms.base import ImageTransform
from vlm_data.transforms.plans import ImagePlan, VideoPlan

MAX_VIDEO_PIXELS = 1 << 30  # after sampling and resizing. Qwen's own budget is a sixth of this.
_FEWEST_FITTED_FRAMES = 4
_FRAMES_KEPT_A_RUNG = 0.95


@dataclass(frozen=True, kw_only=True)
class MediaTransform(ImageTransform):
    """An image transform that takes videos too."""

    fps: float = 2.0
    min_frames: int = 4
    max_frames: int = 768
    video_backend: Backend = "pyav"

    def __post_init__(self) -> None:
        require_positive(min_frames=self.min_frames, max_frames=self.max_frames)
        if isinstance(self.fps, bool) or not isinstance(self.fps, Real) or not 0 < float(self.fps) < math.inf:
            raise ValueError(f"fps must be a positive number, not {self.fps!r}.")
        object.__setattr__(self, "fps", float(self.fps))  # 2 and 2.0 must name the same cost table
        if self.video_backend not in get_args(Backend.__value__):
            raise ValueError(f"video_backend must be one of {get_args(Backend.__value__)}, not {self.video_backend!r}.")
        if self.video_backend == "decord" and find_spec("decord") is None:
            raise ImportError('video_backend="decord" needs the decord extra: pip install ".[decord]" in a clone.')

    @abstractmethod
    def plan_frame(self, height: int, width: int, frames: int, options: Options) -> ImagePlan:
        """The size of each step, in a video of which so many frames are taken."""

    @abstractmethod
    def spread(self, total: int, count: int) -> NDArray[np.float64]:
        """The places of `count` frames among `total`."""

    @property
    def frame_multiple(self) -> int:
        """What a sampled frame count is rounded to."""
        return 1

    def settings_for_tiles(self, most: int) -> dict[str, int]:
        """Those that limit every image to so many tiles. Empty where images are not tiled."""
        return {}

    def probe_video(self, source: VideoInput, root: Root, options: Options) -> ProbedVideo:
        return probe_video(source, root, options, self.fps, self.video_backend)

    def plan_video(self, video: ProbedVideo, options: Options) -> VideoPlan:
        count = self._frame_count(video, options)
        plan = self._with_frames(video, count, self.plan_frame(video.height, video.width, count, options))
        if (pixels := plan.cells * math.prod(self.cell_shape("video")[1:])) > MAX_VIDEO_PIXELS:
            raise DataError(f"the frames asked for have {pixels:,} pixels, over the limit of {MAX_VIDEO_PIXELS:,}.")
        return plan

    def smaller_video_plans(
        self, video: ProbedVideo, options: Options, plan: VideoPlan, least_share: float
    ) -> Iterator[VideoPlan]:
        """Resolution and frame count fall alike, each down to its own floor.

        The floor of resolution is a share of what a frame gets in a short clip: a long one's are small already.
        """
        frames = count = len(plan.picks)
        fewest = min(frames, options.get("min_frames", _FEWEST_FITTED_FRAMES))
        floor = least_share * self.plan_frame(video.height, video.width, fewest, options).tokens
        sizes = [size for size in self.smaller_plans(video.height, video.width, plan.step) if size.tokens >= floor]
        counts = []
        while count > fewest:
            count = max(fewest, int(count * _FRAMES_KEPT_A_RUNG) // self.frames_per_step * self.frames_per_step)
            counts.append(count)
        full = plan.step.tokens
        rungs: Iterator[tuple[float, ImagePlan | int]] = heapq.merge(
            [(size.tokens / full, size) for size in sizes],
            [(count / frames, count) for count in counts],
            key=lambda rung: -rung[0],
        )
        for _, rung in rungs:
            plan = self._with_frames(video, rung, plan.step) if isinstance(rung, int) else replace(plan, step=rung)
            yield plan

    def _frame_count(self, video: ProbedVideo, options: Options) -> int:
        total, most, multiple = len(video.timeline), options.get("max_frames", self.max_frames), self.frame_multiple
        if "nframes" in options:
            if "fps" in options and not video.is_sampled:
                raise DataError('a video has both "fps" and "nframes". Keep one.')
            count: int = max(round(options["nframes"] / multiple) * multiple, 1)
            return min(count, total, options.get("max_frames", count))
        if video.is_sampled:
            return int(min(total, most))
        least = math.ceil(options.get("min_frames", self.min_frames) / multiple) * multiple
        at_rate = total / video.timeline.rate * options.get("fps", self.fps)
        return int(min(max(at_rate, least), most, total)) // multiple * multiple or 1

    def _with_frames(self, video: ProbedVideo, count: int, size: ImagePlan) -> VideoPlan:
        timeline, depth = video.timeline, self.frames_per_step
        if not video.is_sampled:
            picks = timeline.at(self.spread(len(timeline), count))
        else:
            picks = list(map(round, range(count) if count == len(timeline) else self.spread(len(timeline), count)))
        times = timeline.times[picks + picks[-1:] * (-count % depth)]
        step_times = (times[::depth] + times[depth - 1 :: depth]) / 2
        achieved_rate = count / len(timeline) * timeline.rate
        return VideoPlan(size, tuple(picks), tuple(step_times.tolist()), depth / achieved_rate)

    def _transform_video(self, source: VideoInput, given: dict[str, Any]) -> tuple[torch.Tensor, VideoPlan]:
        if unknown := given.keys() - VIDEO_OPTIONS.keys():
            raise TypeError(f"{', '.join(sorted(unknown))} is not among a video's options: {', '.join(VIDEO_OPTIONS)}.")
        options = read_options(given, "video")
        video = self.probe_video(source, Path(), options)
        plan = self.plan_video(video, options)
        return self._cut_and_finish(video.frames(plan.picks), plan), plan
