"""A batch's pixels as pictures again, with the boxes that its text gives."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from PIL import Image

from vlm_data.families.base import Family
from vlm_data.grounding import Canvas, Located, read_boxes
from vlm_data.sample import Tokens
from vlm_data.transforms.base import ImageTransform
from vlm_data.transforms.plans import ImagePlan, VideoPlan
from vlm_data.view.shown import Picture, Piece

_MOST_STEPS = 12  # of one video
_LONGEST_SIDE, _LONGEST_FOR_FRAMES = 2048, 1024
_AS_WRITTEN = Canvas((1, 1), (1, 1))


def pictures_of(family: Family, tokens: Tokens, pixels: Sequence[torch.Tensor], pieces: list[Piece]) -> list[Picture]:
    """`pixels` has each medium's rows of the batch's tensor."""
    pictures: list[Picture] = []
    boxes = _boxes(family, tokens, pieces)
    for number, ((_, plan), finished) in enumerate(zip(tokens.media, pixels, strict=True)):
        assert family.transform is not None
        name = f"{plan.kind} {number + 1}"
        if isinstance(plan, VideoPlan):
            pictures += _video(family.transform, plan, finished, name)
        else:
            pictures += _image(family.transform, plan, finished, name, boxes[number])
    return pictures


def _image(
    transform: ImageTransform, plan: ImagePlan, finished: torch.Tensor, name: str, boxes: list[Located]
) -> Iterator[Picture]:
    for view in transform.join(transform.unfinish(finished)[:, :, 0], plan):
        height, width = view.pixels.shape[:2]
        caption = f"{name}: {width}x{height}, {view.words}"
        if outside := sum(not all(0 <= share <= 1 for share in box.coordinates) for box in boxes):
            caption += f". Boxes that reach outside it: {outside}"
        image = Image.fromarray(view.pixels)
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        yield Picture(image, caption, view.rows, view.columns, boxes, False)
        boxes = []


def _video(transform: ImageTransform, plan: VideoPlan, finished: torch.Tensor, name: str) -> Iterator[Picture]:
    """The frames of a step, which share their tokens and their time, stand side by side."""
    steps, depth = finished.unflatten(0, (plan.steps, -1)), transform.frames_per_step
    for step in np.linspace(0, plan.steps - 1, min(plan.steps, _MOST_STEPS)).round().astype(int).tolist():
        cells = transform.unfinish(steps[step])
        views = [transform.join(cells[:, :, frame], plan.step)[0] for frame in range(depth)]
        height, width = views[0].pixels.shape[:2]
        first, last = step * depth + 1, min((step + 1) * depth, len(plan.picks))
        frames = f"frame {first}" if first == last else f"frames {first}-{last}"
        caption = f"{name} at {plan.times[step]:.2f} s: {frames} of {len(plan.picks)}, {width}x{height}"
        image = Image.fromarray(np.hstack([view.pixels for view in views]))
        image.thumbnail((_LONGEST_FOR_FRAMES, _LONGEST_FOR_FRAMES))
        yield Picture(image, caption, views[0].rows, views[0].columns * depth, [], True)


def _boxes(family: Family, tokens: Tokens, pieces: list[Piece]) -> defaultdict[int, list[Located]]:
    """By medium. Unless the record said which image a box is for, it is the latest before it."""
    images = {number: plan for number, (_, plan) in enumerate(tokens.media) if isinstance(plan, ImagePlan)}
    found, numbers, placed = defaultdict[int, list[Located]](list), list(images), defaultdict(list)
    for image, written in reversed(tokens.boxes):
        placed[written].append(image)
    for (kind, begun), run in groupby(pieces if images else [], lambda piece: (piece.kind, piece.medium)):
        for box in read_boxes("".join(piece.text for piece in run), _AS_WRITTEN) if kind == "text" else ():
            named = placed[box.coordinates]
            image = named.pop() if named else max(sum(number < begun for number in numbers) - 1, 0)
            if image < len(numbers):  # or fitting has dropped it
                sides = family.box_sides(images[numbers[image]])
                shares = tuple(value / sides[at % 2] for at, value in enumerate(box.coordinates))
                if len(shares) == 4 or all(0 <= share <= 1 for share in shares):  # other pairs of numbers are no points
                    found[numbers[image]].append(box._replace(coordinates=shares))
    return found
