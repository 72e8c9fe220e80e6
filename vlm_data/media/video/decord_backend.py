"""Frames from decord. It runs in a process of its own, which ends itself if decord spins on a bad file."""

import json
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from vlm_data.errors import DataError
from vlm_data.media.pixels import Pixels
from vlm_data.media.video.container import Container
from vlm_data.media.video.packets import PacketTable, scan

PATIENCE_SECONDS = 30.0  # for one frame, and for each 100,000 frames that opening a file reads
_PROGRAM = Path(__file__).with_name("decord_process.py")
_INSTEAD = 'Use video_backend="pyav".'


def decode(container: Container, table: PacketTable, ticks: Sequence[int]) -> Iterator[tuple[Pixels, int]]:
    """The frame at each of the rising `ticks`, with its EXIF orientation."""
    content, whole = container.content, scan(container)  # decord counts frames from the file's start
    limits = {
        "AV1": container.stream.cctx.codec.canonical_name == "av1",
        "MPEG-TS, where it misses frames": container.format == "mpegts",
        "frames without times of their own": not whole.is_complete,
        "mirrored video": container.orientation in (2, 4, 5, 7),
    }
    for what, applies in limits.items():
        if applies:
            raise DataError(f"decord does not read {what}. {_INSTEAD}")
    job = {
        "path": str(content.absolute()) if isinstance(content, Path) else None,
        "frames": np.searchsorted(whole.shown, ticks).tolist(),
        "count": len(whole.shown),
        "patience": PATIENCE_SECONDS,
    }
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, "-P", _PROGRAM], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
    ) as child:
        assert child.stdin is not None and child.stdout is not None
        try:
            with suppress(BrokenPipeError), child.stdin:
                child.stdin.writelines([json.dumps(job).encode(), b"\n", b"" if isinstance(content, Path) else content])
            for _ in ticks:
                if len(header := child.stdout.read(8)) < 8:
                    raise DataError(f"decord failed on it, or made no progress for {PATIENCE_SECONDS:g} s. {_INSTEAD}")
                height, width = struct.unpack("=2I", header)
                pixels = np.frombuffer(child.stdout.read(height * width * 3), np.uint8)
                yield pixels.reshape(height, width, 3), 1  # decord has turned it
        finally:
            child.kill()
