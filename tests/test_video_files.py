"""Containers, codecs and backends: the right frames at the right times, or a clear error."""

import os
import pickle
import shutil
import struct
import time
import wave
from contextlib import suppress
from fractions import Fraction
from importlib.util import find_spec

import av
import numpy as np
import pytest
import torch
from clips import number_in, picture, plainly_decoded, probed, remux, upright_frames, write_clip
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import asset, chat, encoded, noise, video

import vlm_data as vd
from vlm_data.media.video import decord_backend, packets, pyav_backend

needs_decord = pytest.mark.skipif(find_spec("decord") is None, reason="decord has no wheel for this platform")
GOP = {"g": "24"}
CLIPS = {
    "h264.mp4": {"options": GOP},
    "open_gop.mp4": {"options": {"x264-params": "keyint=24:open-gop=1:b-adapt=0:bframes=3:scenecut=0"}},
    "baseline.mp4": {"options": {**GOP, "profile": "baseline"}},
    "intra_refresh.mp4": {"options": {"x264-params": "keyint=24:intra-refresh=1"}},
    "intra_refresh.ts": {"options": {"tune": "zerolatency", "x264-params": "keyint=24:intra-refresh=1"}},
    "all_keys.mp4": {"options": {"g": "1"}},
    "dense_keys.mp4": {"options": {"g": "2"}, "rate": 1},
    "interlaced.mp4": {"options": {"x264-params": "keyint=24:interlaced=1"}},
    "fragmented.mp4": {"options": GOP, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "ntsc.mkv": {"options": GOP, "rate": Fraction(30000, 1001)},
    "live.mkv": {"options": GOP, "muxer": {"live": "1"}},
    "h264.ts": {"options": GOP},
    "h264.flv": {"options": GOP},
    "h264.avi": {"options": GOP},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": "keyint=24"}},
    "hevc_layers.mkv": {"codec": "libx265", "options": {"x265-params": "keyint=48:temporal-layers=4"}},
    "hevc.ts": {"codec": "libx265", "options": {"x265-params": "keyint=24"}},
    "vp8.webm": {"codec": "libvpx", "options": {**GOP, "b": "200k"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {**GOP, "cpu-used": "8"}},
    "mpeg4.avi": {"codec": "mpeg4"},
    "mpeg4_b.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg4_b.mp4": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mpeg1.mpg": {"codec": "mpeg1video"},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg"},
    "prores.mov": {"codec": "prores"},
    "wmv2.wmv": {"codec": "wmv2"},
    "animation.gif": {"codec": "gif"},
}
REAL = {  # frames, upright width and height, and the last frame's time
    "av1_1080x720.mp4": (30, 1080, 720, 0.968),
    "derived/h264_rot90_10s.mp4": (243, 360, 640, 9.68),
    "derived/h264_vfr_10s.mp4": (89, 640, 360, 9.6),
    "h264_320x240_9s.avi": (270, 320, 240, 8.992),
    "h264_426x240_10s.mkv": (310, 426, 240, 10.3),
    "h264_640x360_10s.mp4": (243, 640, 360, 9.68),
    "h264_fragmented_1080x720.mp4": (30, 1080, 720, 0.968),
    "hevc_10bit_rot90_1080p.mp4": (9, 1080, 1920, 0.267),
    "mpeg4_960x400.avi": (96, 960, 400, 4.046),
    "rotation/video_0.mov": (3, 568, 320, 0.067),
    "rotation/video_90.mov": (3, 320, 568, 0.067),
    "rotation/video_180.mov": (3, 568, 320, 0.067),
    "rotation/video_270.mov": (3, 320, 568, 0.067),
    "vp9_odd_161x121.webm": (30, 161, 121, 0.968),
}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for name, recipe in CLIPS.items():
        write_clip(folder / name, 100, **recipe)
    return folder


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", CLIPS)
@pytest.mark.parametrize("threads", ["one", "several"])
@settings(max_examples=12)
@given(picks=st.lists(st.integers(0, 99), min_size=1, max_size=12).map(sorted))
def test_skipping_gives_the_very_frames_of_a_plain_decode(request, clips, name, threads, picks):
    if threads == "one":
        request.getfixturevalue("one_thread")
    clip = probed(clips / name)
    assert clip.timeline.times == pytest.approx(np.arange(100) / float(CLIPS[name].get("rate", 25)))
    frames = upright_frames(clip, picks)
    assert list(map(number_in, frames)) == picks
    assert np.array_equal(frames, [plainly_decoded(clips / name)[pick] for pick in picks])


@pytest.mark.parametrize("name", CLIPS)
@settings(max_examples=8)
@given(first=st.integers(0, 99), count=st.integers(1, 60))
def test_a_start_and_an_end_keep_the_frames_between_them(clips, name, first, count):
    rate, numbers = float(CLIPS[name].get("rate", 25)), list(range(first, min(first + count, 100)))
    clip = probed(clips / name, video_start=max(first - 0.5, 0) / rate, video_end=(first + count - 0.5) / rate)
    assert clip.timeline.times == pytest.approx(np.array(numbers) / rate)
    assert list(map(number_in, upright_frames(clip, range(len(numbers))))) == numbers


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("backend", ["pyav", pytest.param("decord", marks=needs_decord)])
def test_real_clips_load_upright_with_the_right_frames(name, backend):
    path, (count, width, height, last) = asset(f"data/videos/{name}"), REAL[name]
    clip = probed(path, backend)
    assert (len(clip.timeline), clip.width, clip.height) == (count, width, height)
    assert clip.timeline.times[[0, -1]] == pytest.approx([0, last], abs=1e-3)
    picks = np.linspace(0, count - 1, 7).astype(int).tolist()
    if backend == "decord" and name.startswith("av1"):
        with pytest.raises(vd.DataError, match="decord does not read AV1"):
            upright_frames(clip, picks)
        return
    everything = plainly_decoded.__wrapped__(path)
    difference = np.abs(np.array(upright_frames(clip, picks), int) - [everything[pick] for pick in picks])
    # decord's older FFmpeg rounds 10-bit and odd-sized colours in another way.
    assert difference.max() == 0 if backend == "pyav" or "h264" in name else difference.mean() < 1.5


def test_every_real_clip_is_listed():
    folder = asset("data/videos")
    assert {str(path.relative_to(folder)) for path in folder.rglob("*.*")} == set(REAL)


@needs_decord
@pytest.mark.parametrize("name", ["open_gop.mp4", "ntsc.mkv", "h264.avi", "mpeg4_b.avi", "hevc.mp4", "vp9.webm"])
def test_decord_gives_the_same_frames(clips, name):
    data, picks = (clips / name).read_bytes(), [0, 1, 2, 2, 26, 27, 50, 70]
    both = [probed(data, backend, video_start=0.81) for backend in ("pyav", "decord")]
    ours, theirs = (np.array(upright_frames(clip, picks), int) for clip in both)
    assert list(map(number_in, theirs)) == [pick + 100 - len(both[0].timeline) for pick in picks]
    assert np.abs(ours - theirs).mean() < 1


@needs_decord
def test_a_spinning_decord_is_stopped(clips, tmp_path, monkeypatch):
    (tmp_path / "decord.py").write_text("import re\ndef VideoReader(*_, **__): re.match('(a+)+b', 'a' * 99)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(decord_backend, "PATIENCE_SECONDS", 0.5)
    with pytest.raises(vd.DataError, match=r"h264\.mp4: decord failed on it, or made no progress"):
        upright_frames(probed(clips / "h264.mp4", "decord"), [0])


@pytest.mark.parametrize(
    ("backend", "claimed"),
    [("pyav", 0), ("pyav", 40), ("pyav", 5000), pytest.param("decord", 5000, marks=needs_decord)],
)
def test_packets_decide_where_the_header_lies(clips, backend, claimed):
    data = bytearray((clips / "mpeg4.avi").read_bytes())
    for chunk, offset in ((b"avih", 24), (b"strh", 40)):
        struct.pack_into("<I", data, data.index(chunk) + offset, claimed)
    clip = probed(bytes(data), backend)
    assert len(clip.timeline) == 100
    assert list(map(number_in, upright_frames(clip, [0, 50, 99]))) == [0, 50, 99]


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_every_display_matrix_is_applied(tmp_path, degrees, mirrored):
    clip = probed(write_clip(tmp_path / "a.mp4", 2, turn=(degrees, mirrored), options={"qp": "0"}))
    expected = np.rot90(picture(1), degrees // 90)
    (frame,) = upright_frames(clip, [1])
    assert np.abs(frame - (expected[:, ::-1] if mirrored else expected).astype(int)).mean() < 6


@pytest.mark.parametrize("backend", ["pyav", pytest.param("decord", marks=needs_decord)])
def test_what_an_edit_list_hides_is_left_out(clips, tmp_path, backend):
    def start_earlier(number, packet):
        packet.pts, packet.dts = packet.pts - 10 * packet.duration, packet.dts - 10 * packet.duration

    clip = probed(remux(clips / "h264.mp4", tmp_path / "cut.mp4", start_earlier), backend)
    assert (len(clip.timeline), clip.timeline.times[0]) == (90, 0)
    assert list(map(number_in, upright_frames(clip, [0, 5, 40, 89]))) == [10, 15, 50, 99]


@pytest.mark.parametrize("name", ["h264.ts", "hevc.ts"])
def test_a_stream_that_begins_between_key_frames_starts_at_the_next(clips, tmp_path, name):
    clip = probed(remux(clips / name, tmp_path / "late.ts", lambda number, packet: number > 5))
    assert (len(clip.timeline), clip.timeline.times[0]) == (76, 0)
    assert list(map(number_in, upright_frames(clip, [0, 1, 75]))) == [24, 25, 99]


def test_an_intra_refresh_stream_without_its_start_is_not_miscounted(clips, tmp_path):
    clip = probed(remux(clips / "intra_refresh.ts", tmp_path / "late.ts", lambda number, packet: number > 5))
    with pytest.raises(vd.DataError, match=r"damaged near 0\.0 s"):
        upright_frames(clip, [0, 10])


def test_a_cut_that_kept_frames_from_before_its_start(clips, tmp_path):
    def from_the_second_key_frame(number, packet):
        first.extend([packet.pts] * (number > 0 and packet.is_keyframe))
        if first:
            packet.pts, packet.dts = packet.pts - first[0], packet.dts - first[0]
        return bool(first)

    first = []
    clip = probed(remux(clips / "hevc.mp4", tmp_path / "cut.mkv", from_the_second_key_frame))
    assert list(map(number_in, upright_frames(clip, [0, 1, 40, len(clip.timeline) - 1]))) == [24, 25, 64, 99]


def test_a_stream_that_turns_on_its_side_is_not_stretched(tmp_path):
    wide = write_clip(tmp_path / "wide.ts", range(20), options={"bf": "0"})
    tall = write_clip(tmp_path / "tall.ts", range(20, 40), size=(64, 96), options={"bf": "0"})
    with pytest.raises(vd.DataError, match="one shape"):
        upright_frames(probed(wide.read_bytes() + tall.read_bytes()), [0, 39])


@pytest.mark.parametrize("name", ["fragmented.mp4", "live.mkv", "h264.avi", "h264.flv", "wmv2.wmv", "mpeg2.mpg"])
@settings(max_examples=40)
@given(st.lists(st.tuples(st.floats(0, 0.99), st.integers(0, 255)), max_size=4), st.sampled_from([1500, 10**9]))
def test_changed_bytes_give_frames_or_a_data_error(clips, name, changes, within):
    data = bytearray((clips / name).read_bytes())
    for place, value in changes:
        data[int(place * min(len(data), within))] = value
    with suppress(vd.DataError):
        assert vd.Qwen3Patchify(max_frame_pixels=4096).video(bytes(data))[0].isfinite().all()


def test_a_raw_stream_wrapped_without_presentation_times(clips, tmp_path):
    def in_decoding_order(number, packet):
        packet.pts = packet.dts = number * packet.duration

    clip = probed(remux(clips / "h264.mp4", tmp_path / "wrapped.mp4", in_decoding_order))
    assert list(map(number_in, upright_frames(clip, [1, 2, 30, 77, 99]))) == [1, 2, 30, 77, 99]


def test_a_transparent_gif_is_laid_on_white(tmp_path):
    frames = [Image.new("RGBA", (32, 32), (0, 0, 0, 0)) for _ in range(2)]
    frames[1].paste((255, 0, 0, 255), (0, 0, 8, 8))
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:], duration=100)
    (frame,) = upright_frames(probed(tmp_path / "a.gif"), [1])
    assert (frame[0, 0].tolist(), frame[-1, -1].tolist()) == ([255, 0, 0], [255, 255, 255])


def test_planning_decodes_nothing_and_leaves_nothing_open(clips, tiny, monkeypatch):
    monkeypatch.setattr(pyav_backend, "_Decoder", None)
    sample = vd.ConversationDataset([{"messages": chat((video(clips / "h264.mp4"), "Q"), "A")}], tiny)[0]
    assert sample.tokens.media[0][1].steps == 4
    assert len(pickle.dumps(sample)) < 10_000  # an open container cannot be pickled


def test_only_the_needed_packets_are_read_and_decoded(tmp_path, monkeypatch, one_thread):
    path, read = write_clip(tmp_path / "long.mp4", 3000, options={"g": "50", "preset": "veryfast"}), []
    plain = packets.Container._read
    monkeypatch.setattr(packets.Container, "_read", lambda self: (read.append(1) or item for item in plain(self)))
    clip = probed(path, video_start=100, video_end=102)
    assert list(map(number_in, upright_frames(clip, [0, 50]))) == [2500, 2550]
    assert len(read) < 300


def sound(path):
    with wave.open(str(path.with_suffix(".wav")), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16000))
    with av.open(path.with_suffix(".wav")) as source, av.open(path, "w") as file:
        stream = file.add_stream("aac", 8000)
        for frame in [*source.decode(audio=0), None]:
            file.mux(stream.encode(frame))


def halved(name):
    def write(path, clips):
        data = (clips / name).read_bytes()
        path.write_bytes(data[: len(data) // 2 + 1])

    return write


def with_a_hole(path, clips):
    data = bytearray((clips / "h264.mp4").read_bytes())
    data[len(data) // 3 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 3)
    path.write_bytes(data)


def halved_with_its_index_first(path, clips):
    data = write_clip(path, 100, muxer={"movflags": "faststart"}).read_bytes()
    path.write_bytes(data[: len(data) * 3 // 4])


BAD = {
    **{name: (halved(name), "truncated") for name in ("h264.mp4", "fragmented.mp4", "ntsc.mkv", "vp9.webm")},
    **{name: (halved(name), "truncated") for name in ("h264.avi", "mpeg4.avi", "h264.ts", "h264.flv", "mpeg2.mpg")},
    **{name: (halved(name), "truncated") for name in ("live.mkv", "wmv2.wmv", "animation.gif")},
    "faststart": (halved_with_its_index_first, "truncated"),
    "hole": (with_a_hole, "damaged near"),
    "joined": (lambda path, clips: path.write_bytes((clips / "h264.ts").read_bytes() * 2), "times jump back"),
    "sound": (lambda path, _: sound(path), "no video stream, only sound"),
    "empty": (lambda path, _: path.touch(), "not a video"),
    "text": (lambda path, _: path.write_text("<html>Not found</html>"), "not a video"),
    "photo": (lambda path, _: path.write_bytes(encoded(noise(64, 64), "JPEG")), "not a video"),
    "pipe": (lambda path, _: os.mkfifo(path), "not a regular file"),
    "folder": (lambda path, _: path.mkdir(), "holds no images"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_its_record_and_cause(clips, tiny, from_file, tmp_path, name):
    write, cause = BAD[name]
    write(tmp_path / "bad.mp4", clips)
    dataset, start = from_file({"messages": chat("Q", "A"), "video": "bad.mp4"}), time.monotonic()
    with pytest.raises(vd.DataError, match=rf"train\.jsonl:1: .*bad\.mp4.*{cause}"):
        vd.Collator(tiny)([dataset[0]])
    assert time.monotonic() - start < 5


@pytest.mark.parametrize("suffix", [".mp4", ".m3u8", ".ffconcat"])
@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile secret.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:4,\nsecret.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_other_file(clips, tmp_path, suffix, text):
    shutil.copy(clips / "h264.ts", tmp_path / "secret.ts")
    (path := tmp_path / f"list{suffix}").write_text(text)
    for source in (path, path.read_bytes()):
        with pytest.raises(vd.DataError, match="not a video in a known container"):
            probed(source)


@pytest.mark.parametrize("name", ["concat:a.mp4", "pipe:0", "%03d.mp4", "a b&c.mp4"])
def test_a_name_is_only_a_name(clips, tmp_path, monkeypatch, name):
    shutil.copy(clips / "h264.mp4", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert list(map(number_in, upright_frames(probed(name), [7]))) == [7]


def test_a_file_of_too_many_frames_is_refused(clips, monkeypatch):
    monkeypatch.setattr(packets, "MAX_SOURCE_FRAMES", 50)
    with pytest.raises(vd.DataError, match="over the limit of 50 frames"):
        probed(clips / "h264.mp4")
