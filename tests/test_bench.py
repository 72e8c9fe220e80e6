"""No test here compares speeds. Where time matters, the data is made slow by a known amount."""

import multiprocessing
import time

import numpy as np
import pytest
import torch
from clips import write_clip
from models import processor_for
from support import PROSE, chat, encoded, noise, video, write_jsonl

import vlm_data as vd
from vlm_data.report.measure import PeakMemory, time_pass
from vlm_data.report.peer import Peer, parsed
from vlm_data.report.runs import Run, advise

QUICK = {"seconds": 0.05, "device": "cpu"}


@pytest.fixture(autouse=True)
def no_full_collections(monkeypatch):
    monkeypatch.setattr(
        "vlm_data.report.runs.gc.collect", lambda: None
    )  # each takes a second beside other tests' objects


def test_a_pass_counts_ours_and_a_peers_batches_alike(mixed):
    batches = list(vd.Loader(mixed, batch_size=8, num_workers=0))
    for timed in (time_pass(batches), time_pass(map(dict, batches))):
        assert (timed.batches, timed.samples, timed.tokens) == (8, 61, sum(map(len, mixed)))
    assert time_pass(batches, seconds=0, in_rounds_of=3).batches == 3


def test_the_clock_stops_before_a_loader_is_shut_down(monkeypatch):
    events = []

    class SlowToEnd:
        def __iter__(self):
            try:
                yield None
            finally:
                events.append("ended")

    monkeypatch.setattr("vlm_data.report.measure.perf_counter", lambda: events.append("clock") or 0)
    time_pass(SlowToEnd(), seconds=0)
    assert events[-2:] == ["clock", "ended"]


def test_memory_counts_private_and_shared_bytes():
    with PeakMemory() as before:
        pass
    peak = PeakMemory()
    held = np.ones(100_000_000, np.uint8), torch.ones(40_000_000, dtype=torch.uint8).share_memory_()
    with peak:
        pass
    assert peak.total - before.total > held[0].nbytes / 2 and peak.shared > 0


def test_time_goes_to_the_stage_and_the_record_that_took_it(tmp_path, tiny):
    noise(60, 60).save(tmp_path / "a.png")
    records = [{"messages": chat(f"{number}?", "So."), "slow": number == 2} for number in range(4)]
    records[1]["image"], records[3]["image"] = "a.png", "gone.png"
    dataset = vd.ConversationDataset(
        write_jsonl(tmp_path / "train.jsonl", records),
        tiny,
        convert=lambda record: time.sleep(0.09 * record["slow"]) or record,
        augment=lambda image: time.sleep(0.045) or image,
    )
    report = vd.bench(dataset, batch_size=4, workers=[0], step_time=0.01, **QUICK)

    assert [(slow.origin[-2:], slow.stage) for slow in report.slowest[:2]] == [(":3", "read"), (":2", "augment")]
    assert report.stages["read"] >= 0.03 and report.stages["augment"] >= 0.015 and min(report.stages.values()) > 0
    assert (report.timed, report.skipped, report.repeats) == (4, 1, True)
    assert report.advice.waits and report.advice.workers_needed >= 2
    with pytest.raises(vd.DataError):
        dataset[3]  # it is still as strict as it was


def test_packed_rows_beside_the_hf_processor_leave_nothing_behind(media_file, tiny, tmp_path):
    dataset, children = vd.ConversationDataset(media_file, tiny), multiprocessing.active_children()
    report = vd.bench(dataset, max_tokens=512, workers=[1], compare=True, **QUICK)
    comparison = report.comparison
    assert comparison.failure is None and (comparison.checked, comparison.same_ids, comparison.same_pixels) == (8, 8, 8)
    assert comparison.ratio == comparison.ours.samples_per_second / comparison.theirs[0].samples_per_second
    assert 0 < report.padding < 0.5 and report.runs[0].peak_memory > 100e6
    assert not (tmp_path / "cache/costs").exists() and multiprocessing.active_children() == children


def test_both_sides_of_a_comparison_do_the_same_work(tmp_path, demo):
    (tmp_path / "half.jpg").write_bytes(encoded(noise(200, 200), "JPEG")[:9000])
    noise(200, 200).save(tmp_path / "a.png")
    images = [{"image": "half.jpg"}, {"image": "a.png", "max_pixels": 56 * 56}, {"image": "a.png"}]
    records = [*({"messages": chat((image, "What?"), "So.")} for image in images), {"messages": chat("Why?", PROSE)}]
    template = "Hello. " + (demo / "model/chat_template.jinja").read_text()
    processor = vd.Processor.from_pretrained(demo / "model", chat_template=template)
    dataset = vd.ConversationDataset(write_jsonl(tmp_path / "train.jsonl", records), processor)
    comparison = vd.bench(dataset, workers=[0], compare=True, **QUICK).comparison
    assert (comparison.records, comparison.left_out, comparison.same_ids, comparison.same_pixels) == (2, 2, 2, 2)
    ours, theirs = (run.tokens_per_second / run.samples_per_second for run in (comparison.ours, *comparison.theirs))
    assert ours == pytest.approx(theirs)


def test_windows_are_timed_and_what_cannot_be_is_refused(tiny, from_file):
    windows = vd.TokenDataset(PROSE, tiny, 8, 8)
    (run,) = (report := vd.bench(windows, workers=[0], **QUICK)).runs
    assert run.tokens_per_second == pytest.approx(8 * run.samples_per_second) and report.padding == 0
    with pytest.raises(ValueError, match="nothing to compare"):
        vd.bench(windows, compare=True)
    with pytest.raises(vd.DataError, match="most records that were tried"):
        vd.bench(from_file(*[{"colour": "red"}] * 2, {"text": PROSE}), **QUICK)


@pytest.mark.parametrize(
    ("name", "settings"), [("qwen3-vl", {"max_pixels": 90_000}), ("internvl3-hf", {"max_tiles": 2})]
)
def test_the_peer_gets_our_limits_and_frames(name, settings, tmp_path):
    write_clip(tmp_path / "clip.mp4", frames=30)
    processor = processor_for(name).with_settings(**settings)
    records = [{"messages": chat((noise(1300, 400), "What?"), "So.")}, {"text": PROSE}]
    records += [{"messages": chat((video(tmp_path / "clip.mp4", nframes=4), "What?"), "So.")}]
    dataset, peer = vd.ConversationDataset(records, processor), Peer(processor)
    found = [peer.agreement(*parsed(dataset, index, dataset[index])) for index in range(3)]
    assert found[:2] == [(True, True)] * 2 and found[2][0] is True


def test_the_original_internvl_has_no_peer():
    with pytest.raises(ValueError, match="no Hugging Face processor"):
        Peer(processor_for("internvl2-original"))


@pytest.mark.parametrize(
    ("step_time", "own", "workers", "wait_share", "needed"),
    [
        (100, 0, 0, 0.01, None),
        (2, 0, 1, 0, None),
        (0.55, 0, 4, 0, None),
        (0.125, 0, 4, 0.5, 10),
        (1, 0.25, 1, 0.2, None),
    ],
)
def test_advice_names_the_fewest_workers_that_keep_up(step_time, own, workers, wait_share, needed):
    runs = [Run(count, 0, 0, 1 / (count or 1.25), 0, 0, 0) for count in (0, 1, 2, 4)]
    advice = advise(runs, step_time, own, 1)
    assert (advice.workers, advice.workers_needed, advice.waits) == (workers, needed, wait_share > 0.02)
    assert advice.least_wait_share == own / (step_time + own)
    assert advice.wait_share == pytest.approx(wait_share, abs=0.003)
