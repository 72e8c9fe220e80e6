"""Frames, ids, grids and pixels beside qwen-vl-utils and the HF processors."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from abridged import abridged
from clips import plainly_decoded, write_clip
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from qwen_vl_utils import vision_process
from support import asset, chat, edited_checkpoint, noise, ours, text_of, theirs, video
from transformers import AutoProcessor, InternVLVideoProcessor, Qwen3VLVideoProcessor
from transformers.video_utils import VideoMetadata

import vlm_data as vd
from vlm_data.media.video.timeline import Timeline

RATES = st.sampled_from([1, 3, 12.5, 24000 / 1001, 25, 30000 / 1001, 30, 60])
SIDES = st.integers(28, 2200)
CONSTANT = {  # the real clips at a constant rate, with that rate
    "h264_640x360_10s.mp4": 25,
    "derived/h264_rot90_10s.mp4": 25,
    "h264_320x240_9s.avi": 359 / 12,
    "h264_426x240_10s.mkv": 30,
    "av1_1080x720.mp4": 30000 / 1001,
    "rotation/video_270.mov": 30,
    "vp9_odd_161x121.webm": 29.97,
}


class Steady:
    """All that planning knows of a file."""

    is_sampled = False

    def __init__(self, total, rate, height=360, width=640, start=0.0, end=math.inf):
        self.height, self.width = height, width
        self.timeline = Timeline.of(np.arange(total) / rate, total / rate, [rate], start, end)


def hf_inputs(name, messages, **arguments):
    text = theirs(name).apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return theirs(name)(text=text, return_tensors="pt", **arguments)


def assert_same_inputs(inputs, expected, tolerance=1e-6):
    assert inputs.keys() == expected.keys()
    for key, value in inputs.items():
        atol = tolerance if key.startswith("pixel_values") else 0
        torch.testing.assert_close(value, expected[key], rtol=0, atol=atol, msg=lambda text, key=key: f"{key}: {text}")


def with_metadata(path, rate):
    frames = np.stack(plainly_decoded.__wrapped__(path))
    return {"videos": [frames], "video_metadata": [VideoMetadata(len(frames), rate)]}


@settings(max_examples=400)
@given(
    total=st.integers(2, 100_000),
    rate=RATES,
    size=st.tuples(SIDES, SIDES),
    count=st.one_of(
        st.fixed_dictionaries({"nframes": st.integers(2, 99)}),
        st.fixed_dictionaries(
            {}, optional={"fps": st.floats(0.1, 9), "min_frames": st.integers(1, 9), "max_frames": st.integers(2, 99)}
        ),
    ),
    pixels=st.fixed_dictionaries(
        {},
        optional={
            "min_pixels": st.integers(3136, 800_000),
            "max_pixels": st.integers(100_352, 2_000_000),
            "total_pixels": st.integers(10**5, 10**8),
        },
    ),
    span=st.fixed_dictionaries({}, optional={"video_start": st.floats(0, 20), "video_end": st.floats(20, 99)}),
)
def test_qwen2_plans_are_those_of_qwen_vl_utils(total, rate, size, count, pixels, span):
    options, patch = count | pixels | span, pytest.MonkeyPatch()

    def reader(element):
        first, last, kept = vision_process.calculate_video_frame_range(element, total, rate)
        taken = vision_process.smart_nframes(element, kept, rate)
        picks = torch.linspace(first, last, taken).round().long().tolist()
        return torch.empty(taken, 3, *size, device="meta"), picks, taken / kept * rate

    patch.setitem(vision_process.VIDEO_READER_BACKENDS, vision_process.get_video_reader_backend(), reader)
    patch.setitem(vision_process.VIDEO_READER_BACKENDS, "torchvision", reader)
    try:
        (frames, picks), achieved = vision_process.fetch_video({"video": "", **options}, 14, True, True)
    except ValueError, AssertionError, RuntimeError:  # it refuses, or plans a height of 0
        assume(False)
    finally:
        patch.undo()
    assume(0 < frames.numel() < 3 * 2**30)
    clip = Steady(total, rate, *size, span.get("video_start", 0), span.get("video_end", math.inf))
    plan = vd.QwenPatchify().plan_video(clip, options)
    assert [clip.timeline.first + pick for pick in plan.picks] == picks
    assert (plan.step.rows * 14, plan.step.columns * 14, plan.seconds_per_step) == (*frames.shape[2:], 2 / achieved)


@settings(max_examples=300)
@given(st.integers(2, 100_000), RATES, st.integers(12, 2200), SIDES, st.floats(0.1, 9), st.booleans())
def test_qwen3_plans_are_those_of_the_hf_video_processor(total, rate, height, width, fps, capped):
    limits = {"shortest_edge": 4096, "longest_edge": 25165824}
    reference = Qwen3VLVideoProcessor(size=limits, cap_pixels_per_frame=capped)
    picks = reference.sample_frames(VideoMetadata(total, rate), fps=fps).tolist()
    transform = vd.Qwen3Patchify(fps=fps, capped_frame_tokens=768 if capped else None)
    plan = transform.plan_video(Steady(total, rate, height, width), {})
    assert (list(plan.picks), plan.cells) == (picks, reference.get_num_of_video_patches(len(picks), height, width))


@settings(max_examples=300)
@given(st.integers(1, 100_000), RATES)
def test_internvl_frames_are_those_of_the_hf_video_processor(total, rate):
    picks = vd.InternVLTiling().plan_video(Steady(total, rate), {}).picks
    assert len(picks) == min(max(int(total / rate * 2), 8), 32, total)
    assert list(picks) == InternVLVideoProcessor().sample_frames(VideoMetadata(total, rate), len(picks)).tolist()


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl"])
@pytest.mark.parametrize(
    ("clip", "options"),
    [
        ("h264_640x360_10s.mp4", {}),
        ("derived/h264_rot90_10s.mp4", {"fps": 1, "max_pixels": 360 * 420, "video_start": 2.5, "video_end": 8}),
        ("h264_426x240_10s.mkv", {"nframes": 6}),
        ("h264_fragmented_1080x720.mp4", {}),
    ],
)
def test_qwen2_inputs_are_those_of_the_documented_path(name, clip, options, monkeypatch):
    pytest.importorskip("decord")  # torchcodec misjudges one clip's rate with some FFmpeg releases
    monkeypatch.setattr(vision_process, "get_video_reader_backend", lambda: "decord")
    messages = chat(("Look: ", video(asset(f"data/videos/{clip}"), **options), "What happens?"))
    _, [(frames, metadata)] = vision_process.process_vision_info(messages, return_video_metadata=True)
    expected = hf_inputs(name, messages, videos=[frames], video_metadata=[metadata], do_resize=False)
    inputs = ours(name)(messages, add_generation_prompt=True)
    # It resizes in floats, and we as HF does, in uint8.
    assert_same_inputs(inputs, expected, tolerance=0.3)
    assert (inputs["pixel_values_videos"] - expected["pixel_values_videos"]).abs().mean() < 0.004


@pytest.mark.parametrize(
    ("name", "clip"), [*(("qwen3-vl", clip) for clip in CONSTANT), ("qwen3.5", "av1_1080x720.mp4")]
)
def test_qwen3_inputs_are_those_of_the_hf_processor(name, clip):
    path, image = asset(f"data/videos/{clip}"), noise(300, 300)
    messages = chat((image, "Which is it?", video(path), " Say."))
    expected = hf_inputs(name, messages, images=[image], **with_metadata(path, CONSTANT[clip]))
    assert_same_inputs(ours(name)(messages, add_generation_prompt=True), expected)


def test_qwen3_inputs_are_those_that_hf_makes_with_torchcodec():
    try:
        from torchcodec.decoders import VideoDecoder

        VideoDecoder(path := asset("data/videos/h264_320x240_9s.avi"))
    except ImportError, RuntimeError, OSError:
        pytest.skip("torchcodec needs the system's FFmpeg")
    messages = chat((video(path), "What happens?"))
    expected = hf_inputs("qwen3-vl", messages, videos=[str(path)])
    assert_same_inputs(ours("qwen3-vl")(messages, add_generation_prompt=True), expected)


@pytest.mark.parametrize("before", ["", "Look ", "What?", "a\n", "1", "<"])
@pytest.mark.parametrize("name", ["qwen3-vl", "internvl3-hf"])
def test_text_around_two_videos_is_tokenised_as_hf_does(tmp_path, name, before):
    path = write_clip(tmp_path / "a.mp4", 11, Fraction(1, 2))
    messages = chat((before, video(path), video(path), before))
    twice = {key: value * 2 for key, value in with_metadata(path, 0.5).items()}
    assert torch.equal(
        ours(name)(messages, add_generation_prompt=True)["input_ids"], hf_inputs(name, messages, **twice)["input_ids"]
    )


def test_internvl_inputs_are_those_of_the_hf_processor():
    path, image = asset("data/videos/derived/h264_rot90_10s.mp4"), noise(500, 300)
    messages = chat((video(path, nframes=5), image, "What happens?"))
    sampling = {"do_sample_frames": True, "num_frames": 5, **with_metadata(path, 25)}
    expected = hf_inputs("internvl3-hf", messages, images=[image], **sampling)
    assert_same_inputs(ours("internvl3-hf")(messages, add_generation_prompt=True), expected)


def test_the_original_internvl_has_its_trainers_prefix_or_the_one_given():
    processor, frames = ours("internvl2-original"), [noise(30, 30)] * 2
    tile = f"<img>{'<IMG_CONTEXT>' * 256}</img>"
    for each, prefix in [(processor, "Frame-"), (processor.with_settings(frame_prefix="Frame{}: "), "Frame")]:
        batch = each(chat("<video>\nWhat?", "Noise."), videos=[frames])
        question = f"user\n{prefix}1: {tile}\n{prefix}2: {tile}\nWhat?<|im_end|>"
        text = text_of(each, batch["input_ids"][0])
        assert question in text
        assert batch["input_ids"][0].tolist() == theirs("internvl2-original").encode(text.removeprefix("<s>"))
        assert (batch["pixel_values"].shape, batch["image_flags"].tolist()) == ((2, 3, 448, 448), [1, 1])


def test_a_checkpoints_and_a_live_processors_video_settings_are_read(tmp_path):
    changes = {"fps": 1, "max_frames": 7, "size": {"shortest_edge": 4096, "longest_edge": 500_000}}
    folder = edited_checkpoint(abridged("qwen3-vl"), tmp_path, "video_preprocessor_config.json", **changes)
    reference, path = AutoProcessor.from_pretrained(folder), asset("data/videos/h264_640x360_10s.mp4")
    expected = reference.video_processor(return_tensors="pt", **with_metadata(path, 25))
    for processor in (vd.Processor.from_pretrained(folder), vd.Processor.from_hf(reference)):
        pixel_values, grid = processor.transform.video(path)
        assert torch.equal(grid, expected["video_grid_thw"])
        assert torch.equal(pixel_values, expected["pixel_values_videos"])
