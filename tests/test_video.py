"""Videos in records: their forms, times, positions, limits and fitting, and their way through a Loader."""

import base64
import random
import re

import numpy as np
import pytest
import torch
from clips import number_in, picture, plainly_decoded, upright_frames, write_clip
from datasets import Dataset, Video
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import (
    all_ranks,
    assert_same_batch,
    asset,
    chat,
    encoded,
    noise,
    ours,
    records_in,
    sample_of,
    text_of,
    video,
    write_jsonl,
)
from typer.testing import CliRunner

import vlm_data as vd
from vlm_data.cli import app
from vlm_data.index import Index
from vlm_data.pool import Workers

SMALL = {"resized_height": 56, "resized_width": 56}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Ten seconds at 25 frames a second."""
    return write_clip(tmp_path_factory.mktemp("clip") / "clip.mp4", 250, options={"g": "50"})


def stills(count):
    return [Image.fromarray(picture(number)) for number in range(count)]


def planned(processor, source, **options):
    sample = sample_of(processor, chat((video(source, **options), "Q"), "A"))
    return sample.media[0], sample.tokens.media[0][1]


def numbers(processor, source, **options):
    medium, plan = planned(processor, source, **options)
    return list(map(number_in, upright_frames(medium, plan.picks)))


def stamps(source, **options):
    sample = sample_of(ours("qwen3-vl"), chat((video(source, **options), "Q"), "A"))
    return list(map(float, re.findall(r"<([\d.]+) seconds>", text_of(ours("qwen3-vl"), sample.input_ids))))


def test_all_forms_of_a_video_give_the_same_batch(tiny, clip):
    def tagged(**fields):
        return {"conversations": [{"from": "human", "value": "<video>Q"}, {"from": "gpt", "value": "A"}], **fields}

    url = "data:video/mp4;base64," + base64.b64encode(clip.read_bytes()).decode()
    parts = [
        video(clip.name, fps=1),
        video(clip.read_bytes(), fps=1),
        {"type": "video_url", "video_url": {"url": url}, "fps": 1.0, "nframes": None},
        {"type": "video", "url": clip.as_uri(), "fps": 1},
        {"video": {"path": clip, "fps": 1}},
    ]
    records = [
        *({"messages": chat((part, "Q"), "A")} for part in parts),
        {"messages": chat(({"type": "video", "fps": 1}, "Q"), "A"), "videos": [clip]},
        {"messages": chat("Q", "A"), "video": {"path": clip.name, "fps": 1}, "images": None},
        tagged(videos=[{"video": clip.name, "fps": 1}]),
        {"messages": chat("<image>Q", "A"), "video": {"path": clip.name, "fps": 1}},
        {"messages": chat((video(clip.name), "Q"), "A"), "videos": [{"video": clip.name, "fps": 1}]},
    ]
    first, *others = (vd.Collator(tiny)([one]) for one in vd.ConversationDataset(records, tiny, media_root=clip.parent))
    assert first["video_grid_thw"][0, 0] == 5
    for batch in [*others, tiny.with_settings(fps=1)(chat("<video>Q", "A"), videos=clip)]:
        assert_same_batch(batch, first)
    assert torch.equal(tiny.transform.video(clip, fps=1)[0], first["pixel_values_videos"])


def test_a_video_column_of_a_hugging_face_dataset(tiny, clip):
    table = Dataset.from_list([{"messages": chat("<video>Q", "A"), "video": str(clip)}]).cast_column("video", Video())
    assert_same_batch(vd.Collator(tiny)([vd.ConversationDataset(table, tiny)[0]]), tiny(chat("Q", "A"), videos=clip))


def test_all_forms_of_a_frame_list_give_the_same_batch(tiny, from_file, tmp_path):
    images, names = stills(11), [f"frames/shot_{number}.png" for number in range(11)]
    (tmp_path / "frames").mkdir()
    for image, name in zip(images, names, strict=True):
        image.save(tmp_path / name)
    for litter in ("._shot_1.png", "Thumbs.db", "notes.txt"):
        (tmp_path / "frames" / litter).write_text("not a frame")
    expected = tiny(chat((video(images), "Q"), "A"))
    for fields in ({"video": "frames"}, {"video": names}, {"videos": [names]}, {"videos": [{"frames": names}]}):
        assert_same_batch(vd.Collator(tiny)([from_file({"messages": chat("<video>Q", "A"), **fields})[0]]), expected)
    array = np.stack(images)
    for source in (array, torch.from_numpy(array).permute(0, 3, 1, 2), images, [{"bytes": encoded(i)} for i in images]):
        assert_same_batch(tiny(chat("Q", "A"), videos=source), expected)


def test_a_folder_whose_order_is_in_doubt_is_refused(tmp_path):
    for name in ("clip1.9.png", "clip1.10.png"):
        noise(9, 9).save(tmp_path / name)
    with pytest.raises(vd.DataError, match="decimal points"):
        vd.InternVLTiling().video(tmp_path)


def test_a_records_start_time_holds_for_its_listed_videos(tiny, clip, from_file):
    listed, typed, half_typed = from_file(
        {"messages": chat("Q", "A"), "video": str(clip), "video_start": 8},
        {"messages": chat((video(clip), "Q"), "A"), "video_start": 8},
        {"messages": chat((video(clip, video_start=8), "Q"), "A"), "video_start": 8, "video_end": 9},
        on_error="skip",
    )
    assert '"video_end" is read only' in str(half_typed.error)
    assert listed.media[0].timeline.times[0] == 8 and "Put it in the part" in str(typed.error)


def test_images_and_videos_keep_their_order_and_a_typed_tag_stays_text(tiny):
    batch = tiny(
        chat("<video> <image> <video>", "<video> <|video_pad|>"), images=[noise(56, 56)], videos=[stills(2)] * 2
    )
    assert re.findall(r"start\|><\|(\w+)_pad", text_of(tiny, batch["input_ids"][0])) == ["video", "image", "video"]
    assert tiny.decode(batch["labels"][0]) == "<video> <|video_pad|>"
    for name in ("internvl3-hf", "internvl2-original"):
        assert ours(name).decode(ours(name)(chat((noise(9, 9), "<video>"), "<video>"))["labels"][0]) == "<video>"


@pytest.mark.parametrize(("total", "taken"), [(1, [0]), (2, [0, 1]), (3, [0, 2]), (9, [0, 3, 5, 8])])
def test_a_short_clip_is_clamped(tiny, tmp_path, total, taken):
    assert numbers(tiny, write_clip(tmp_path / "a.mp4", total)) == taken


@pytest.mark.parametrize("transform", [vd.QwenPatchify(), vd.Qwen3Patchify()])
@pytest.mark.parametrize("count", [1, 3])
def test_the_last_frame_fills_its_pair(transform, count):
    odd, even = (transform.video(frames, **SMALL) for frames in (stills(count), [*stills(count), stills(count)[-1]]))
    assert torch.equal(odd[0], even[0])
    assert odd[1].tolist() == [[(count + 1) // 2, 4, 4]]


def test_internvl_takes_one_tile_a_frame(clip):
    tiling = vd.InternVLTiling(max_tiles=1)
    expected = [tiling(plainly_decoded(clip)[number]) for number in (31, 93, 156, 218)]
    assert torch.equal(vd.InternVLTiling().video(clip, nframes=4), torch.cat(expected))


def test_frame_lists_have_their_true_times(tiny):
    assert stamps(stills(4), fps=0.5) == stamps(stills(4), sample_fps=0.5) == [1.0, 5.0]
    assert stamps(stills(5), timestamps=[3, 3.2, 10, 11, 60]) == [3.1, 10.5, 60.0]
    assert stamps(stills(4), timestamps=[0, 4, 6, 9], video_start=1, video_end=7) == [5.0]
    assert stamps(stills(4)) == [0.2, 1.2]
    assert stamps(stills(40), sample_fps=10, fps=1) == [0.7, 3.2]  # frames 0, 13, 26 and 39
    assert stamps(stills(9), fps=1, max_frames=2, start=2, end=6) == [4.0]
    assert planned(tiny, stills(5), fps=0.5)[1].seconds_per_step == 4


def test_a_clip_that_hits_the_frame_cap_has_its_true_times(tiny, clip):
    assert stamps(clip, max_frames=4) == [1.7, 8.3]  # frames 0, 83, 166 and 249
    assert stamps(clip, max_frames=2, video_start=4, video_end=6) == [5.0]
    assert planned(tiny, clip, max_frames=4)[1].seconds_per_step == pytest.approx(5)


def test_a_variable_rate_is_sampled_and_stamped_by_presentation_time(tiny, tmp_path):
    times = [*range(100, 200), *range(200, 600, 10)]  # 4 s at 25 a second, then 16 s at 2.5
    path = write_clip(tmp_path / "a.mkv", times)
    shown = (np.array(times)[numbers(tiny, path, fps=1)] - 100) / 25
    assert len(shown) == 18
    assert np.abs(shown - np.linspace(0, 19.6, 18)).max() < 0.4
    medium, plan = planned(ours("qwen3-vl"), path, nframes=10)
    shown = (np.array(times)[list(map(number_in, upright_frames(medium, plan.picks)))] - 100) / 25
    assert stamps(path, nframes=10) == pytest.approx(shown.reshape(-1, 2).mean(1), abs=0.051)


def test_a_frame_that_stays_on_screen_is_shown_for_its_whole_time(tiny, tmp_path):
    path = write_clip(tmp_path / "a.mp4", [*range(10), *range(240, 250)], options={"bf": "0"})
    assert numbers(tiny, path, nframes=6) == [0, 9, 9, 9, 9, 19]
    assert numbers(tiny, path, video_start=3, video_end=5) == [9]
    assert planned(tiny, path, nframes=6)[1].seconds_per_step == pytest.approx(10 / 3)


def test_no_slide_is_taken_before_it_is_shown(tiny, tmp_path):
    path = write_clip(tmp_path / "a.mkv", [0, 10, 20, 27, 47, 59], rate=1, options={"bf": "0"})
    assert numbers(tiny, path) == [0, 1, 2, 3, 4, 5]


def test_the_real_variable_clip_covers_its_time_evenly():
    assert stamps(asset("data/videos/derived/h264_vfr_10s.mp4"), nframes=8) == pytest.approx(
        [0.7, 3.4, 6.2, 8.9], abs=0.3
    )


@pytest.mark.parametrize(
    ("name", "fps", "times", "next_text"),
    [
        ("qwen2-vl", 4, [0, 1, 2, 3], 4),
        ("qwen2.5-vl", 4, [0, 1, 2, 3], 4),
        ("qwen2.5-vl", 8, [0, 0, 1, 1], 2),
        ("qwen2.5-vl", 2 / 1.3, [0, 2, 5, 7], 8),
        ("qwen2.5-vl", 0.5, [0, 8, 16, 24], 25),
    ],
)
def test_qwen2_positions_by_hand(name, fps, times, next_text):
    batch = ours(name)(chat((video(stills(8), fps=fps, **SMALL), "Q"), "A"))
    start = batch["input_ids"][0].tolist().index(ours(name).video_token_id)
    time, row, column = (batch["position_ids"][1:, 0, start : start + 18] - start).tolist()
    text = [next_text, next_text + 1]
    assert (time, row, column) == ([*np.repeat(times, 4), *text], [0, 0, 1, 1] * 4 + text, [0, 1] * 8 + text)


def test_qwen3_positions_by_hand():
    batch = ours("qwen3-vl")(chat((video(stills(4), **SMALL), "Q"), "A"))
    start = batch["input_ids"][0].tolist().index(ours("qwen3-vl").video_token_id)
    text = list(range(2, 10))  # the end token, "<", "1", ".", "2", " seconds", ">" and the start token
    assert (batch["position_ids"][1:, 0, start : start + 17] - start).tolist() == [
        [0, 0, 0, 0, *text, 10, 10, 10, 10, 12],
        [0, 0, 1, 1, *text, 10, 10, 11, 11, 12],
        [0, 1, 0, 1, *text, 10, 11, 10, 11, 12],
    ]


def test_a_dtype_leaves_the_seconds_exact(tiny):
    batch = tiny(chat((video(stills(2), fps=1.8), "Q"), "A")).to(torch.bfloat16)
    assert (batch["pixel_values_videos"].dtype, batch["second_per_grid_ts"].dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("kind", [vd.QwenPatchify, vd.Qwen3Patchify])
@given(st.integers(100, 2000), st.integers(100, 2000), st.integers(1, 60), st.integers(20_000, 2_000_000))
def test_pixel_limits_are_never_passed(kind, height, width, frames, limit):
    padded = frames + frames % 2
    for transform, options in [
        (kind(max_frame_pixels=limit), {}),
        (kind(max_video_pixels=limit * padded), {}),
        (kind(), {"max_frame_pixels": limit}),
        (kind(), {"max_video_pixels": limit * padded}),
    ]:
        assert transform.plan_frame(height, width, frames, options).cells * transform.patch_size**2 <= limit


def test_video_settings_take_effect_and_image_settings_do_not(tiny, clip):
    def grid(**settings):
        return tiny.with_settings(**settings).transform.video([noise(1400, 700)] * 8)[1][0].tolist()

    assert grid() == grid(max_pixels=56 * 56) == [4, 38, 78]
    assert grid(max_frame_pixels=10**6) == [4, 50, 100]
    assert grid(max_video_pixels=8 * 56 * 112, max_frames=8) == [4, 4, 8]
    assert grid(max_frames=2)[0] == 1


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2.5-vl", {"fps": 0}),
        ("qwen2.5-vl", {"max_frames": 2.5}),
        ("qwen2.5-vl", {"max_video_pixels": -1}),
        ("qwen2.5-vl", {"video_backend": "opencv"}),
        ("qwen2.5-vl", {"frame_prefix": "{}"}),
        ("internvl3-hf", {"max_frame_pixels": 1000}),
        ("internvl3-hf", {"frame_prefix": "Frame: "}),
        ("qwen3", {"fps": 1}),
    ],
)
def test_a_setting_that_cannot_apply_raises(name, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ours(name).with_settings(**settings)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (None, {"fps": "2"}, '"fps" must be a positive number'),
        (None, {"fps": float("nan")}, '"fps" must be a positive number'),
        (None, {"fps": 1, "nframes": 4}, "Keep one"),
        (None, {"video_start": -1}, "from 0 on"),
        (None, {"video_start": 11}, "past the video's end at 10 s"),
        (None, {"video_start": 5, "video_end": 2}, "not before the end time"),
        (None, {"timestamps": [0, 1]}, "has its own"),
        (None, {"resized_height": 9000, "resized_width": 9000}, "over the limit"),
        (stills(2), {"timestamps": [0]}, '2 frames but 1 "timestamps"'),
        (stills(2), {"timestamps": [1, 1]}, "rising"),
        ([noise(90, 60), noise(60, 90)], {}, "one shape"),
        ([noise(90, 60), "absent.png"], {}, "absent.png does not exist"),
        (stills(2), {"timestamps": [0, 9], "start": 2, "end": 3}, "no frame lies between"),
        ([], {}, "list of frames is empty"),
        (np.zeros((9, 9, 3), np.uint8), {}, r"\[T, H, W, C\]"),
        (7, {}, "a video must be"),
    ],
)
def test_a_bad_video_names_its_record_and_cause(tiny, clip, source, options, cause):
    with pytest.raises(vd.DataError, match=rf"record data\[0\]: .*{cause}"):
        vd.Collator(tiny)([sample_of(tiny, chat((video(clip if source is None else source, **options), "Q"), "A"))])


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl", "internvl3-hf"])
@pytest.mark.parametrize("share", [0.9, 0.5, 0.3])
def test_fitting_gives_the_very_sample_of_a_smaller_video(name, share):
    processor, path = ours(name), asset("data/videos/h264_640x360_10s.mp4")
    full = sample_of(processor, chat((video(path), "Q"), "A"))
    fitted = sample_of(processor, chat((video(path), "Q"), "A"), max_length=int(share * len(full)))
    assert 0.8 * share * len(full) < len(fitted) <= share * len(full)
    (_, before), (_, after) = full.tokens.media[0], fitted.tokens.media[0]
    if share < 0.9:
        assert len(after.picks) < len(before.picks)
        assert after.step.tokens < before.step.tokens or name == "internvl3-hf"
    side = processor.transform.cell_side
    size = {"resized_height": after.step.rows * side, "resized_width": after.step.columns * side}
    expected = processor(chat((video(path, nframes=len(after.picks), **size), "Q"), "A"))
    assert_same_batch(vd.Collator(processor)([fitted]), expected)


def test_fitting_stops_at_four_frames_of_a_quarter_of_the_size(tiny, clip):
    messages = chat((video(clip), "Q"), "A")
    full, least = (sample_of(tiny, messages, max_length=length).tokens.media[0][1] for length in (None, 110))
    assert len(least.picks) == 4 and least.step.tokens >= full.step.tokens / 4
    for refused, length in [(messages, 70), (chat((video(clip, min_frames=12), "Q"), "A"), 110)]:
        with pytest.raises(vd.DataError, match="shrunk as far as"):
            sample_of(tiny, refused, max_length=length)


def test_every_frame_of_a_video_is_augmented_alike(tiny):
    def shade(image):
        return Image.new("RGB", image.size, (random.randrange(256),) * 3)

    dataset = vd.ConversationDataset([{"messages": chat((video(stills(4)), "Q"), "A")}] * 2, tiny, augment=shade)
    for batch in (vd.Collator(tiny)(list(dataset)), next(iter(vd.Loader(dataset, batch_size=2, num_workers=0)))):
        assert [len(pixels.unique()) for pixels in batch["pixel_values_videos"].chunk(2)] == [3, 3]
        assert len(batch["pixel_values_videos"].unique()) == 6


@pytest.fixture
def all_kinds(tiny, clip):
    chance = random.Random(0)
    media = [(), (noise(90, 60),), (video(clip, nframes=4, **SMALL),), (video(clip, fps=0.6), noise(56, 56))]
    records = [{"messages": chat((*media[n % 4], "Q"), "red " * chance.randint(1, 40))} for n in range(40)]
    return vd.ConversationDataset(records, tiny)


def test_the_cost_table_is_exact(all_kinds):
    costs = Index(all_kinds, Workers(0)).costs()
    for cost, sample in zip(costs[:4], all_kinds, strict=False):
        batch = vd.Collator(all_kinds.processor)([sample])
        patches = sum(len(value) for key, value in batch.items() if key.startswith("pixel_values"))
        assert (cost["tokens"], cost["patches"]) == (batch["input_ids"].shape[1], patches)
    assert costs["kinds"][:4].tolist() == [0, 1, 2, 3]


def test_the_index_command_builds_the_table_that_training_uses(demo, tiny, clip, tmp_path):
    data = write_jsonl(tmp_path / "train.jsonl", [{"messages": chat("Q", "A"), "video": str(clip)}])
    arguments = ["index", str(data), "--model", str(demo / "model"), "--fps", "1", "--max-frame-pixels", "6272"]
    assert "120 patches" in CliRunner().invoke(app, arguments).output  # 5 pairs of 56x84 pixels
    len(vd.Loader(vd.ConversationDataset(data, tiny.with_settings(fps=1, max_frame_pixels=6272)), max_tokens=999))
    assert len(list((tmp_path / "cache/costs").iterdir())) == 1


@pytest.mark.parametrize("limits", [{"max_tokens": 300}, {"max_tokens": 200, "max_patches": 400, "pad_rows": True}])
def test_packed_rows_on_ranks_hold_both_kinds_within_their_limits(all_kinds, limits):
    batches = [batch for step in zip(*all_ranks(all_kinds, 3, **limits), strict=True) for batch in step]
    assert sorted(records_in(batches)) == list(range(40))
    for batch in batches:
        length = batch["input_ids"].shape[1]
        assert length == 200 if "pad_rows" in limits else length <= 300
        assert len(batch["pixel_values"]) + len(batch["pixel_values_videos"]) <= limits.get("max_patches", 9999)
        assert (batch["input_ids"] == all_kinds.processor.video_token_id).sum() * 4 == len(batch["pixel_values_videos"])


def test_data_with_one_kind_calls_the_tower_once(all_kinds):
    videos_and_text = torch.utils.data.Subset(all_kinds, range(0, 40, 2))
    for batch in all_ranks(videos_and_text, 2, batch_size=1)[0]:
        assert ("pixel_values" in batch) != ("pixel_values_videos" in batch)


def test_a_video_that_indexing_could_not_read_cannot_put_ranks_out_of_step(tiny, clip, tmp_path):
    questions = [(noise(56, 56), "Q"), (noise(56, 56), video(tmp_path / "late.mp4"), "Q")]
    dataset = vd.ConversationDataset([{"messages": chat(q, "A")} for q in questions], tiny, on_error="skip")
    len(loader := all_ranks(dataset, 2, batch_size=1, shuffle=False)[1])
    (tmp_path / "late.mp4").write_bytes(clip.read_bytes())
    (batch,) = loader
    assert "pixel_values_videos" not in batch and "index --rebuild" in str(batch.skipped[0])


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_give_the_same_batches_after_the_parent_has_decoded(all_kinds, context):
    alone = list(vd.Loader(all_kinds, batch_size=8, num_workers=0))
    for batch, expected in zip(
        vd.Loader(all_kinds, batch_size=8, num_workers=1, multiprocessing_context=context), alone, strict=True
    ):
        assert_same_batch(batch, expected)


def test_a_video_that_fails_while_decoding_is_skipped_cleanly(tiny):
    good, bad = video(stills(4)), video([*stills(3), "absent.png"])
    records = [{"messages": chat((noise(56, 56, n), part, "Q"), "A")} for n, part in enumerate([good, bad, good])]
    dataset = vd.ConversationDataset(records, tiny, on_error="skip")
    assert_same_batch(vd.Collator(tiny)(list(dataset)), vd.Collator(tiny)([dataset[0], dataset[2]]))
