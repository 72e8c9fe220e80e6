"""Large buffers that are used again once nobody holds them: fresh pages cost more than the arithmetic on them."""

import ctypes
import math
import os
import sys
import weakref
from collections import defaultdict, deque
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_HEADROOM = 1.25  # batches vary in size
_WORTH_KEEPING = 1 << 15  # bytes. A dummy has fewer, and must not push out the large buffers.
_idle: defaultdict[int, deque[NDArray[np.uint8]]] = defaultdict(lambda: deque(maxlen=2))
_slots: list[torch.Tensor] = []
_smallest_refused = math.inf
_HEADER = 64  # a shared slot's first byte is 1 while it is in use; the rest keeps the pixels aligned


def recycled_empty(shape: tuple[int, ...], dtype: torch.dtype, pool: int) -> torch.Tensor:
    """Like `torch.empty`. The memory is handed out again only when the tensor and all its views are gone.

    Tensors that are needed side by side, such as a batch's images and its videos, each have a `pool`.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _WORTH_KEEPING:
        return torch.empty(shape, dtype=dtype, device="cpu")
    try:
        while not size <= (buffer := _idle[pool].pop()).size <= 4 * size:
            pass
    except IndexError:
        buffer = np.empty(int(size * _HEADROOM), np.uint8)  # NumPy asks for huge pages, and torch does not
    lease = buffer[:size]
    weakref.finalize(lease, _idle[pool].append, buffer)  # the tensor's storage holds the lease
    return torch.from_numpy(lease).view(dtype).view(shape)


def release_freed_memory() -> None:
    """glibc keeps freed heap to itself, and forked workers would then copy it as they reuse it."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


class PixelBuffer:
    """uint8 pixels that can cross to another process without being copied."""

    def __init__(self, array: NDArray[np.uint8], slot: torch.Tensor | None = None) -> None:
        self.array = array
        self._slot = slot
        self._release = None if slot is None else weakref.finalize(self, _free_slot, slot, os.getpid())

    @classmethod
    def empty(cls, shape: tuple[int, ...], *, shared: bool) -> PixelBuffer:
        slot = _claim_slot(_HEADER + math.prod(shape)) if shared else None
        return cls(np.empty(shape, np.uint8)) if slot is None else _from_slot(slot, shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return PixelBuffer, (self.array,)

    def _hand_over(self) -> tuple[Any, ...]:
        """The receiver takes over the duty of freeing the slot."""
        if self._release is not None and self._release.detach():
            return _from_slot, (self._slot, self.array.shape)
        return self.__reduce__()


def _from_slot(slot: torch.Tensor, shape: tuple[int, ...]) -> PixelBuffer:
    return PixelBuffer(slot.numpy()[_HEADER : _HEADER + math.prod(shape)].reshape(shape), slot)


def _free_slot(slot: torch.Tensor, holder: int) -> None:
    if os.getpid() == holder:  # a forked child's copy of the buffer does not count
        slot.numpy()[0] = 0


def _claim_slot(size: int) -> torch.Tensor | None:
    """None where shared memory is short, as in a default container. The pixels then go through the pipe."""
    global _smallest_refused
    free = [slot for slot in _slots if not slot.numpy()[0]]
    slot = next((slot for slot in free if len(slot) >= size), None)
    if slot is None:
        if size >= _smallest_refused:
            return None
        _slots[:] = [slot for slot in _slots if not any(slot is small for small in free)]
        del free
        try:
            slot = torch.empty(int(size * _HEADROOM), dtype=torch.uint8).share_memory_()
        except RuntimeError:
            _smallest_refused = size
            return None
        _slots.append(slot)
    slot.numpy()[0] = 1
    return slot


ForkingPickler.register(PixelBuffer, PixelBuffer._hand_over)
if hasattr(os, "register_at_fork"):
    # A child would keep a dead copy of idle buffers, and would race its parent for slots.
    os.register_at_fork(before=_idle.clear, after_in_child=_slots.clear)
