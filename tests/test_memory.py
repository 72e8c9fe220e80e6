"""Memory follows the batch, and not the data."""

import gc
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from clips import write_clip
from support import chat, noise

import vlm_data as vd


def objects_in_this_process(record):
    """Some samples report on the worker that reads them."""
    if record["n"] % 500:
        return chat("Q", "")
    gc.collect()
    return chat("Q", str(sys.getallocatedblocks()))


def test_no_process_holds_an_object_for_each_of_a_million_rows(tmp_path, tiny):
    (path := tmp_path / "a.jsonl").write_bytes(b"".join(b'{"n":%d}\n' % n for n in range(1_000_000)))
    before = sys.getallocatedblocks()
    dataset = vd.ConversationDataset(path, tiny, convert=objects_in_this_process)
    # Small batches, since a worker holds a few of them at a time.
    batches = islice(vd.Loader(dataset, batch_size=20, num_workers=2, shuffle=False), 0, 750, 25)
    reports = [int(tiny.decode(batch.labels[0])) for batch in batches]
    assert max(sys.getallocatedblocks(), *reports) - before < 100_000
    assert min(reports[-5:]) - min(reports[2:7]) < 2000  # over the 5,000 further rows that each worker reads


def peak_mb():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1000


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_ten_minute_video_takes_the_memory_of_the_frames_kept(tmp_path, monkeypatch):
    still = np.array(noise(8, 6).resize((480, 360)))  # 1,200 of them are 620 MB
    monkeypatch.setattr("clips.picture", lambda *_: still)
    write_clip(tmp_path / "a.mp4", frames=1200, rate=2, size=(480, 360), options={"preset": "ultrafast"})
    vd.QwenPatchify().video([still] * 2)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak_mb()
    _, grid = vd.QwenPatchify().video(tmp_path / "a.mp4", nframes=4)
    assert grid[0, 0] == 2 and peak_mb() - before < 100
