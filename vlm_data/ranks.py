"""This process's place in a run: from torch.distributed or, before that starts, from the launcher's environment."""

import os

import torch.distributed as distributed

from vlm_data.errors import require_positive


def launched_world_size() -> int:
    return distributed.get_world_size() if _has_group() else int(os.environ.get("WORLD_SIZE", "1"))


def resolve_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in what is not given. A rank is never guessed: two processes would train on the same share."""
    world_size = launched_world_size() if world_size is None else world_size
    require_positive(world_size=world_size)
    if rank is None:
        if world_size == 1:
            rank = 0
        elif world_size == launched_world_size() and (_has_group() or "RANK" in os.environ):
            rank = distributed.get_rank() if _has_group() else int(os.environ["RANK"])
        else:
            raise ValueError(
                f"This process's rank among {world_size} is unknown. Start torch.distributed, or pass rank."
            )
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}.")
    return rank, world_size


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()
