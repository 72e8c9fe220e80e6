"""What a batch's loss is a mean over."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

type Weighting = Literal["token", "sample", "sqrt"]
# None is the model's own loss. For any other, a batch has no `labels` key, so the model cannot compute that instead.
type Objective = Weighting | Literal["preference"] | None

# A sample with n supervised tokens counts as n to this power.
POWERS: dict[Objective, float] = {None: 1, "token": 1, "sqrt": 0.5, "sample": 0, "preference": 0}


def count_items(objective: Objective, supervised: ArrayLike) -> float:
    """What the summed loss of samples with so many supervised tokens each is divided by."""
    counts = np.asarray(supervised, np.float64)
    return float((counts[counts > 0] ** POWERS[objective]).sum())


def common_objective(objectives: Iterable[Objective]) -> Objective:
    found = set(objectives)
    if found == {None, "token"}:
        return "token"
    if len(found) > 1:
        if "preference" in found:
            raise ValueError("A PreferenceDataset cannot share batches with other data. Give each its own loader.")
        raise ValueError(f"Data that shares batches must have one loss_weighting, not {sorted(map(str, found))}.")
    return found.pop() if found else None
