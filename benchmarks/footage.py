"""Video files for the benchmarks, made from the real clips under VLM_DATA_ASSETS."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np

REAL_CLIPS = ("1.mp4", "3.mp4")  # 640x360 H.264, of 9.7 and 6.1 seconds
RATE = 25
ENCODERS = {  # each encoder's own defaults, and for VP9 the quality that its makers advise at 720p
    "h264": ("libx264", "mp4", {}),
    "hevc": ("libx265", "mp4", {"x265-params": "log-level=none"}),
    "vp9": ("libvpx-vp9", "webm", {"crf": "32", "b": "0", "cpu-used": "4", "row-mt": "1"}),
}


@dataclass(frozen=True)
class Footage:
    """Without a codec, the real clips as they are."""

    codec: str | None = None
    tiles: int = 1  # across and down. Enlarging instead would give a picture that is too easy to decode.
    seconds: int = 10

    def files(self, assets: Path, folder: Path) -> list[Path]:
        real = [assets / "data/conversations/llama_factory/mllm_demo_data" / name for name in REAL_CLIPS]
        if self.codec is None:
            return real
        encoder, suffix, options = ENCODERS[self.codec]
        path = folder / f"{self.codec}-{self.tiles}-{self.seconds}.{suffix}"
        if not path.exists():
            with av.open(path, "w") as file:
                stream = file.add_stream(encoder, RATE, options=options)
                stream.cctx.width, stream.cctx.height = 640 * self.tiles, 360 * self.tiles
                for pixels in islice(self._pictures(real), self.seconds * RATE):
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
                file.mux(stream.encode())
        return [path]

    def _pictures(self, real: list[Path]) -> Iterator[np.ndarray]:
        frames = []
        for path in real:
            with av.open(path) as file:
                frames += [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
        count = self.tiles**2
        for shown in zip(*(islice(cycle(frames), n * len(frames) // count, None) for n in range(count)), strict=True):
            yield np.vstack([np.hstack(shown[row : row + self.tiles]) for row in range(0, count, self.tiles)])
