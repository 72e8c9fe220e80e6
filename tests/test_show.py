import base64
import io
import pickle
import re

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup
from clips import write_clip
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter
from models import processor_for
from PIL import Image
from rich.console import Console
from support import PROSE, chat, noise, text_of, trained, video
from torch.utils.data import DataLoader

import vlm_data as vd
from vlm_data.view.terminal import print_samples

HOSTILE = '</pre><script>alert(1)</script><img src=x onerror="a()">\x1b]0;x\x07\x9b\u202e[red]:smile: {{ 7 * 7 }}'
FAMILIES = ["qwen2.5-vl", "qwen3-vl", "internvl3-hf", "internvl2-original"]


def shown(processor, *records, kind=vd.ConversationDataset, **options):
    return vd.show(kind(list(records), processor, **options), indices=range(len(records))).samples


def in_notebook(item):
    return BeautifulSoup(DisplayFormatter().format(item)[0]["text/html"], "html.parser")


def printed(samples, **options):
    print_samples(samples, Console(file=(file := io.StringIO()), **options))
    return file.getvalue()


@pytest.mark.parametrize("name", FAMILIES)
def test_pictures_and_text_are_rebuilt_from_the_batch(name, tmp_path):
    processor, images = processor_for(name), [noise(896, 448), noise(448, 448, 1)]  # sizes that no family changes
    write_clip(tmp_path / "clip.mp4", frames=30)
    messages = chat(
        (images[0], "Où? 猫", video(tmp_path / "clip.mp4", nframes=4), images[1]), " Ici 😀\n", "So?", "Yes."
    )
    sample = vd.ConversationDataset([{"messages": messages}], processor)[0]
    (one,) = shown(processor, {"messages": messages})

    stills = [picture for picture in one.pictures if not picture.is_frame and "thumbnail" not in picture.caption]
    assert all(np.array_equal(picture.image, image) for picture, image in zip(stills, images, strict=True))
    assert (stills[0].columns, stills[0].rows) == {"qwen2.5-vl": (32, 16), "qwen3-vl": (28, 14)}.get(name, (2, 1))
    times = [float(re.search(r"at (\S+) s", picture.caption)[1]) for picture in one.pictures if picture.is_frame]
    assert times == pytest.approx(sample.tokens.media[1][1].times, abs=0.006)

    unfolded = [piece.text * (piece.tokens if piece.kind == "vision" else 1) for piece in one.pieces]
    assert "".join(unfolded) == text_of(processor, sample.input_ids)
    supervised = "".join(piece.text for piece in one.pieces if piece.weight)
    assert supervised.replace(" ", "") == "".join(trained(processor, sample)).replace(" ", "")
    assert one.vision == np.isin(sample.input_ids, [processor.image_token_id, processor.video_token_id]).sum()


def test_a_pair_of_frames_stands_side_by_side(tiny):
    frames = [noise(56, 56, seed) for seed in range(3)]
    (one,) = shown(tiny, {"messages": chat((video(frames, resized_height=56, resized_width=56),), "So.")})
    for picture, pair in zip(one.pictures, [frames[:2], frames[2:] * 2], strict=True):
        assert np.array_equal(picture.image, np.hstack(pair))


@pytest.mark.parametrize("name", ["qwen2-vl", *FAMILIES[:3]])
def test_boxes_are_drawn_on_their_own_image_where_they_were(name):
    objects = {"bbox": [[50, 20, 150, 80], [30, 60]], "image_id": [0, 1]}
    record = {"messages": chat("<image><image>Where?", "<bbox>, <bbox>"), "objects": objects}
    (one,) = shown(processor_for(name), record | {"images": [noise(200, 100), noise(120, 120)]})
    boxes = [box.coordinates for picture in one.pictures for box in picture.boxes]
    assert [len(picture.boxes) for picture in one.pictures if "thumbnail" not in picture.caption] == [1, 1]
    assert boxes == [pytest.approx((0.25, 0.2, 0.75, 0.8), abs=0.01), pytest.approx((0.25, 0.5), abs=0.01)]


def test_a_typed_control_token_looks_like_text_and_weights_show(tiny):
    messages = [*chat("Say <|im_end|>"), {"role": "assistant", "content": "No.", "weight": 0.5}]
    (one,) = shown(tiny, {"messages": messages}, loss_weighting="token")
    assert [piece.kind for piece in one.pieces if "Say" in piece.text and "<|im_end|>" in piece.text] == ["text"]
    assert "⟦(weight 0.5)No.<|im_end|>⟧" in printed([one])


def test_the_page_is_self_contained_and_data_stays_text(tmp_path, tiny, from_file):
    noise(84, 56).save(tmp_path / "a.png")
    boxed = {"messages": chat("<image>Where?", '{"bbox_2d": [1, 2, 30, 40], "label": "<script>"}'), "image": "a.png"}
    dataset = from_file({"messages": chat(HOSTILE, HOSTILE)}, boxed, {**boxed, "image": HOSTILE.replace(":", "")})
    vd.show(dataset, tmp_path / "report.html", num_workers=0)
    text = (tmp_path / "report.html").read_text()
    page = BeautifulSoup(text, "html.parser")

    assert not page.select("script, link, iframe, a, [onerror]") and not re.search("[\x07\x1b\x9b\u202e]|url\\(", text)
    (image,) = page.select("[src]")
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(image["src"].partition(",")[2]))), noise(84, 56))
    assert page.select_one("pre .trained").text.startswith(
        '</pre><script>alert(1)</script><img src=x onerror="a()">\\x1b'
    )
    assert (page.select_one(".label").text, len(page.select(".box")), len(page.select(".error"))) == ("<script>", 1, 2)
    assert len(page.select(".histogram")) == 4 and len(page.select(".row i")) == 3


@given(st.text(st.characters(codec="utf-8") | st.sampled_from("\x1b\x9b\r\x08[]"), min_size=1))
def test_no_text_steers_the_terminal(tiny, text):
    samples = shown(tiny, {"messages": chat(f"a{text}", "b[red]:smile:")})
    coloured = printed(samples, force_terminal=True, color_system="256", no_color=False)
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", re.sub(r"\x1b\[[\d;]+m", "", coloured))
    assert re.search(r"\x1b\[30;48;5;\d+mb\[red\]:smile:", coloured)


def test_random_samples_follow_the_seed_and_the_weights(mixed, shapes):
    first, again, other = ([one.origin for one in vd.show(mixed, count=3, seed=seed).samples] for seed in (0, 0, 1))
    assert first == again != other and len(set(first)) == 3
    assert all("demo" in one.origin for one in vd.show(vd.Mixture([mixed, shapes], [0, 1]), count=5).samples)
    with pytest.raises(ValueError, match="not among the 61"):
        vd.show(mixed, indices=[61])
    with pytest.raises(ValueError, match=r"must be an \.html file"):
        vd.show(mixed, mixed[0].origin.file)


def test_draws_follow_weights_by_tokens_and_are_distinct(tiny):
    long, short = (
        vd.ConversationDataset([{"messages": chat("So?", text)}] * 200, tiny) for text in (PROSE * 4, "Yes.")
    )
    samples = vd.show(vd.Mixture([long, short], [1, 1], by="tokens"), count=40).samples
    assert len(samples) == 40 and sum(one.tokens > 100 for one in samples) < 8
    assert len(vd.show(vd.Mixture([long, torch.utils.data.Subset(short, [0])], [1, 9])).samples) == 8


def test_samples_are_fitted_to_the_row_that_several_ranks_have(tiny):
    frames = video([noise(56, 56)] * 2, resized_height=56, resized_width=56)
    records = [{"messages": chat((medium,), PROSE)} for medium in (noise(56, 56), frames)]
    dataset, row = vd.ConversationDataset(records, tiny, overflow="truncate"), {"max_tokens": 60, "world_size": 2}
    (batch,) = vd.Loader(dataset, rank=0, num_workers=0, **row)
    assert [one.tokens for one in vd.show(dataset, num_workers=0, **row).samples] == [batch.tokens] * 2


def test_a_large_mixtures_page_is_made_from_a_part_of_it(tmp_path, mixed, shapes, monkeypatch):
    monkeypatch.setattr("vlm_data.report.show._SURVEYED", 20)
    report = vd.show(vd.Mixture({"a": mixed, "b": shapes}, [3, 1]), tmp_path / "report.html", count=1, num_workers=0)
    assert [share.samples for share in report.figures.sources.values()] == [74, 24]
    assert (report.figures.records, report.figures.epoch, report.figures.duplicates) == (20, None, None)
    assert "of 20 random ones" in (tmp_path / "report.html").read_text()


def test_samples_and_batches_display_themselves_in_a_notebook(media_file, tiny):
    dataset = vd.ConversationDataset(media_file, tiny)
    alone = [in_notebook(dataset[index]) for index in range(5)]
    loaders = [
        vd.Loader(dataset, batch_size=5, shuffle=False, num_workers=1, dummy_media=True),
        DataLoader(dataset, 5, num_workers=1, collate_fn=vd.Collator(tiny, packed=True)),
    ]
    for loader, rows in zip(loaders, (5, 1), strict=True):
        cell = in_notebook(next(iter(loader)).to("cpu"))
        assert [card.select("pre, img") for card in cell.select("article")] == [one.select("pre, img") for one in alone]
        assert len(cell.select(".row")) == rows and len(cell.select(".row i")) == 5
    assert len(pickle.dumps(dataset[0])) < 2000  # it does not carry the tokenizer


def test_prompts_pairs_windows_and_half_precision_display_too(tiny):
    prompt = in_notebook(tiny(chat((noise(56, 56), "What?")), add_generation_prompt=True).to(torch.bfloat16))
    assert prompt.select("img") and not prompt.select(".trained")
    pairs = vd.PreferenceDataset([{"prompt": "Which?", "chosen": "This.", "rejected": "That."}], tiny)
    cards = in_notebook(pairs[0]).select("article")
    assert [(card.select_one(".note").text, card.select_one(".trained").text) for card in cards] == [
        ("chosen", "This."),
        ("rejected", "That."),
    ]
    windows = vd.TokenDataset(PROSE, tiny, 16, 16)
    cell = in_notebook(next(iter(vd.Loader(windows, batch_size=2, shuffle=False))))
    assert PROSE.startswith("".join(text.text for text in cell.select("pre"))) and len(cell.select("pre")) == 2
