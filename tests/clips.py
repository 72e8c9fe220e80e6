"""Small video files whose frames show their own numbers, and plain decoding to compare with."""

from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np

from vlm_data.media.image import decode
from vlm_data.media.pixels import resize
from vlm_data.media.video import probe_video

BITS = 12


def picture(number, width=96, height=64):
    """The number in bars, over a texture that moves, so that frames depend on each other."""
    y, x = np.mgrid[:height, :width]
    pixels = np.stack([128 + 90 * np.sin((x + number + 9 * c) / 7) * np.cos(y / 5) for c in range(3)], -1)
    pixels[: height // 4] = 255 * (number >> (x[0] * BITS // width) & 1)[:, None]
    return pixels.astype(np.uint8)


def number_in(pixels):
    height, width = pixels.shape[:2]
    return sum(int(pixels[height // 8, int((bit + 0.5) * width / BITS), 1] > 127) << bit for bit in range(BITS))


def write_clip(path, frames=50, rate=25, codec="libx264", size=(96, 64), options=None, muxer=None, turn=None):
    """`frames` is a count, or each frame's time in units of 1 / `rate`."""
    with av.open(path, "w", container_options=muxer or {}) as file:
        options = dict(options or {})
        if codec == "libx265":
            options["x265-params"] = "log-level=none:" + options.get("x265-params", "bframes=4")
        stream = file.add_stream(codec, Fraction(rate), options=options)
        stream.cctx.width, stream.cctx.height = size
        stream.cctx.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p", "prores": "yuv422p10le"}.get(codec, "yuv420p")
        stream.cctx.thread_count = 1
        if turn:
            stream.set_display_rotation(*turn)
        packets = []
        for number, time in enumerate(range(frames) if isinstance(frames, int) else frames):
            frame = av.VideoFrame.from_ndarray(picture(number, *size), "rgb24")
            frame.pts, frame.time_base = time, 1 / Fraction(rate)
            packets += stream.encode(frame)
        for number, packet in enumerate(packets + stream.encode()):
            if "temporal-layers" in options.get("x265-params", ""):  # x265's own decoding times are too late there
                packet.dts = number - 8
            file.mux(packet)
    return path


def remux(source, target, change):
    """Copy the packets that `change` returns."""
    with av.open(source) as read, av.open(target, "w") as written:
        stream = written.add_stream_from_template(read.streams.video[0])
        for number, packet in enumerate(read.demux(video=0)):
            if packet.size and change(number, packet) is not False:
                packet.stream = stream
                written.mux(packet)
    return target


@cache
def plainly_decoded(path):
    """Every frame in turn, with nothing skipped, and upright."""
    with av.open(path) as file:
        return [np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90) for frame in file.decode(video=0)]


def probed(source, backend="pyav", **options):
    return probe_video(source, Path(), options, 2.0, backend)


def upright_frames(video, picks):
    return [resize(decode(f), f.orientation, f.height, f.width)[:, :, :3] for f in video.frames(picks)]
