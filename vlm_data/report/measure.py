"""The speed and memory of any iterable of batches, ours or a peer's. The CUDA case has not been run on a GPU."""

import math
import threading
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import psutil
import torch

from vlm_data.batch import Batch


@dataclass
class Pass:
    seconds: float = 0
    batches: int = 0
    samples: int = 0
    tokens: int = 0


def time_pass(
    batches: Iterable[Mapping[str, Any] | None], device: str = "cpu", seconds: float = math.inf, in_rounds_of: int = 1
) -> Pass:
    """From now until the last batch is on `device`, or until the first round of them that ends after `seconds`.

    Workers deliver in rounds, so a part of one would flatter them or wrong them.
    """
    torch.ones(1, device=device)  # starting a GPU is no part of loading
    timed, start = Pass(), perf_counter()
    # Held until the clock has stopped: letting go of a DataLoader's iterator waits for its workers to end.
    iterator = iter(batches)
    for batch in iterator:
        timed.batches += 1
        if isinstance(batch, Batch):
            timed.samples, timed.tokens = timed.samples + batch.samples, timed.tokens + batch.tokens
        elif batch is not None:
            timed.samples += len(batch["input_ids"])
            timed.tokens += int(np.count_nonzero(batch["attention_mask"].numpy()))
        for value in batch.values() if batch and device != "cpu" else ():
            if torch.is_tensor(value):
                value.to(device, non_blocking=True)
        if timed.batches % in_rounds_of == 0 and perf_counter() - start >= seconds:
            break
    torch.ones(1, device=device).item()  # waits for the copies
    timed.seconds = perf_counter() - start
    return timed


class PeakMemory:
    """Of this process and its children, `without` some, while a `with` block runs. Sampling slows them.

    Attributes:
        shared: the most bytes by which the machine's shared memory has grown since this was made.
        total: the most of that and the processes' proportional set sizes together. Off Linux, of their resident sizes.
    """

    def __init__(self, *, without: Collection[psutil.Process] = (), every: float = 0.02) -> None:
        self.total = self.shared = 0
        self._every = every  # seconds
        self._without, self._shared_before, self._is_over = without, _shared_memory(), threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)

    def __enter__(self) -> PeakMemory:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._sampler.join()

    def _sample(self) -> None:
        own = psutil.Process()
        while True:
            private = sum(map(_private_memory, {own, *own.children(recursive=True)}.difference(self._without)))
            shared = max(_shared_memory() - self._shared_before, 0)
            self.total, self.shared = max(self.total, private + shared), max(self.shared, shared)
            if self._is_over.wait(self._every):
                return


def _shared_memory() -> int:
    """The machine's, since a batch that waits in a queue is mapped by no process."""
    return getattr(psutil.virtual_memory(), "shared", 0)


def _private_memory(process: psutil.Process) -> int:
    with suppress(psutil.Error, OSError):  # it has just ended
        if not (sizes := Path(f"/proc/{process.pid}/smaps_rollup")).exists():
            return process.memory_info().rss
        lines = sizes.read_text().splitlines()
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(("Pss_Anon:", "Pss_File:")))
    return 0
