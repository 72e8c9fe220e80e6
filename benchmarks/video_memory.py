"""How much a process grows while it takes some frames from a 10-minute clip.

VLM_DATA_ASSETS=... python benchmarks/video_memory.py
"""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from workloads import WORKLOADS, assets


def measure(clip: Path, frames: int) -> tuple[float, float]:
    """MB of growth at the peak, and of the result."""
    import vlm_data as vd

    transform = vd.QwenPatchify()
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before = _peak()
    pixel_values, _ = transform.video(clip, nframes=frames)
    return _peak() - before, pixel_values.nbytes / 1e6


def _peak() -> float:
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def main() -> None:
    print("| Frames kept | Result, MB | Peak growth, MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (clip,) = WORKLOADS["video-sparse"].footage.files(assets(), Path(folder))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            for frames in (4, 16, 64, 256):
                growth, result = pool.submit(measure, clip, frames).result()
                print(f"| {frames} | {result:,.0f} | {growth:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
