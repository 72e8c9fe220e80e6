"""Plans are binding: the decoder delivers exactly what they say, so placeholders always match features."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlm_data.conversation import Kind


class ImagePlan(NamedTuple):
    """A cell is a patch or tile."""

    rows: int
    columns: int
    cells: int
    tokens: int

    @property
    def kind(self) -> Kind:
        return "image"

    @property
    def steps(self) -> int:
        return 1

    @property
    def step(self) -> ImagePlan:
        return self

    @property
    def step_starts(self) -> list[int]:
        return [0]


@dataclass(frozen=True, slots=True)
class VideoPlan:
    """A step is the frames that share cells: a pair for Qwen, and one for InternVL."""

    kind: ClassVar[Kind] = "video"
    step: ImagePlan
    picks: tuple[int, ...]  # frames of the video's timeline
    times: tuple[float, ...]  # of each step
    seconds_per_step: float  # at the rate achieved
    text: tuple[int, ...] = ()  # ids, with one placeholder a step
    slots: tuple[int, ...] = ()  # of the placeholders in `text`

    @property
    def steps(self) -> int:
        return len(self.times)

    @property
    def cells(self) -> int:
        return self.steps * self.step.cells

    @property
    def tokens(self) -> int:
        return len(self.text) + self.steps * (self.step.tokens - 1)

    @property
    def step_starts(self) -> list[int]:
        """Counted from the video's first token."""
        return [slot + number * (self.step.tokens - 1) for number, slot in enumerate(self.slots)]

    def ids(self) -> NDArray[np.int32]:
        repeats = np.ones(len(self.text), np.intp)
        repeats[list(self.slots)] = self.step.tokens
        return np.array(self.text, np.int32).repeat(repeats)


type MediaPlan = ImagePlan | VideoPlan
