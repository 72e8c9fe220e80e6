"""This process's place in a run: from torch.distributed or, before that starts, from the launcher's environment."""

import operator
import os
import re
from typing import NamedTuple

import torch.distributed as distributed
from torch.distributed.device_mesh import DeviceMesh

from vlm_data.errors import require_positive

type Group = "distributed.ProcessGroup | DeviceMesh"

_DATA_PARALLEL_NAME = re.compile("dp|data|replica|shard")


class Ranks(NamedTuple):
    """Data-parallel ranks. `members` are their processes' global ranks, where a process group tells them."""

    rank: int
    world_size: int
    members: tuple[int, ...] = ()


def launched_world_size() -> int:
    return distributed.get_world_size() if has_group() else int(os.environ.get("WORLD_SIZE", "1"))


def resolve_ranks(rank: int | None, world_size: int | None, group: Group | None) -> Ranks:
    """Fill in what is not given. A rank is never guessed: two processes would train on the same share."""
    if group is not None:
        members = _members(group)
        return Ranks(members.index(distributed.get_rank()), len(members), members)
    if world_size is None:
        world_size = 1 if rank is None and _awaits_lightning() else launched_world_size()
    require_positive(world_size=world_size)
    if rank is None:
        if world_size == 1:
            rank = 0
        elif world_size == launched_world_size() and (has_group() or "RANK" in os.environ):
            rank = distributed.get_rank() if has_group() else int(os.environ["RANK"])
        else:
            raise ValueError(
                f"This process's rank among {world_size} is unknown. Start torch.distributed, or pass rank."
            )
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}.")
    rank, world_size = operator.index(rank), operator.index(world_size)
    is_whole_run = has_group() and (rank, world_size) == (distributed.get_rank(), distributed.get_world_size())
    return Ranks(rank, world_size, tuple(range(world_size)) if is_whole_run else ())


def cores_per_rank() -> int:
    return max(1, (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _awaits_lightning() -> bool:
    """Its first process runs the script alone up to `fit`. The others must get the same answers on their way there."""
    return not has_group() and "RANK" not in os.environ and bool(os.environ.keys() & {"LOCAL_RANK", "NODE_RANK"})


def _members(group: Group) -> tuple[int, ...]:
    if isinstance(group, distributed.ProcessGroup):
        return tuple(distributed.get_process_group_ranks(group))
    if not isinstance(group, DeviceMesh):
        raise TypeError(f"group must be a process group that this process is in, or a device mesh, not {group!r}.")
    names = group.mesh_dim_names or ("",)
    if group.ndim > 1 and not all(_DATA_PARALLEL_NAME.search(name) for name in names):
        raise ValueError('Pass only the data-parallel dimensions of the mesh, such as mesh["dp"].')
    return tuple(group.mesh.flatten().tolist())


def has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()
