"""Each framework on two real ranks, on text, images and video, against one process with the plain model."""

import json
import signal
from dataclasses import replace

import pytest
import torch
import trainer_runs as runs
from processes import launch
from support import MEDIA_RECORDS, needs_deepspeed, needs_gpu

import vlm_data as vd

FRAMEWORKS = {  # a program, its ranks at launch, ZeRO's stage, and how the unbroken run starts its workers
    "accelerate": (runs.with_accelerate, 2, 0, "spawn"),
    "accelerate-zero2": (runs.with_accelerate, 2, 2, "fork"),
    "accelerate-zero3": (runs.with_accelerate, 2, 3, "fork"),
    "lightning": (runs.with_a_data_module, 2, 0, "forkserver"),
    "lightning-bare": (runs.with_bare_loaders, 1, 0, "fork"),
    "fabric": (runs.with_fabric, 2, 0, "fork"),
    "trainer": (runs.with_trainer, 2, 0, "forkserver"),
    "trainer-zero2": (runs.with_trainer, 2, 2, "fork"),
    "trainer-zero3": (runs.with_trainer, 2, 3, "fork"),
}
FRAMEWORKS |= {f"{name}-cuda": FRAMEWORKS[name] for name in ("accelerate", "lightning", "fabric", "trainer")}
MARKS = {name: [needs_deepspeed] * ("zero" in name) + [needs_gpu] * ("cuda" in name) for name in FRAMEWORKS}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=marks) for name, marks in MARKS.items()])
def framework(request):
    return request.param


@pytest.fixture(scope="module")
def whole(framework, demo, media_file, tmp_path_factory):
    program, ranks, zero, context = FRAMEWORKS[framework]
    device = "cuda" if "cuda" in framework else "cpu"
    run = runs.Run(demo / "model", media_file, tmp_path_factory.mktemp(framework), "whole", zero, device)
    assert launch(program, replace(run, context=context), ranks=ranks, device=device) == [0] * ranks
    return run


@pytest.fixture(scope="module")
def killed(framework, whole):
    program, ranks, *_ = FRAMEWORKS[framework]
    codes = launch(program, run := replace(whole, name="killed"), ranks=ranks, device=whole.device)
    assert -signal.SIGKILL in codes or (ranks, codes) == (1, [1])
    assert not (run.folder / "killed.pt").exists()
    return run


def steps_of(run):
    """For each epoch, the records of each step, from all ranks."""
    logs = [map(json.loads, log.read_text().splitlines()) for log in sorted(run.folder.glob(f"{run.name}.?.jsonl"))]
    epochs = [[] for _ in range(runs.EPOCHS)]
    for batches in zip(*logs, strict=True):
        epochs[batches[0][0]].append([record for _, records in batches for record in records])
    return epochs


def joined(steps):
    return [record for step in steps for record in step]


def result_of(run):
    return torch.load(run.folder / f"{run.name}.pt", map_location="cpu")


def test_every_sample_comes_once_an_epoch_and_in_a_new_order(whole):
    assert len(list(whole.folder.glob("whole.?.jsonl"))) == 2
    orders = [tuple(joined(steps)) for steps in steps_of(whole)]
    assert [sorted(order) for order in orders] == [list(range(MEDIA_RECORDS))] * runs.EPOCHS
    assert len(set(orders)) == runs.EPOCHS


def test_the_updates_and_the_validation_loss_are_those_of_one_process(whole):
    model, start, dataset = whole.model(), whole.model().state_dict(), whole.dataset()
    optimizer, collate = runs.optimizer_for(model), vd.Collator(dataset.processor, dummy_media=True)
    for steps in steps_of(whole):
        assert len(steps) == 5  # so the last window is short, and the kill is in the second epoch
        for first in range(0, len(steps), runs.ACCUMULATE):
            model(**collate([dataset[i] for i in joined(steps[first : first + runs.ACCUMULATE])])).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    weights, loss = result_of(whole)
    for name, expected in model.state_dict().items():
        torch.testing.assert_close(weights[name] - start[name], expected - start[name], rtol=1e-3, atol=2e-6)
    if loss is not None:
        model.load_state_dict(weights)  # so that the rounding of training does not count
        assert loss == pytest.approx(model(**collate([dataset[i] for i in runs.VALIDATION])).loss.item(), rel=1e-5)


def test_a_killed_run_resumes_to_the_same_weights(framework, whole, killed):
    program, ranks, *_ = FRAMEWORKS[framework]
    resumed = replace(killed, name="resumed")
    assert launch(program, resumed, ranks=ranks, device=whole.device) == [0] * ranks
    first, second, third = steps_of(resumed)
    assert not first and 0 < len(second) < len(third)
    torch.testing.assert_close(result_of(resumed)[0], result_of(whole)[0], rtol=0, atol=0)


def test_a_killed_run_resumes_on_one_rank_without_losing_a_sample(framework, whole, killed):
    if framework.removesuffix("-cuda") not in ("accelerate", "lightning", "trainer"):
        pytest.skip("DeepSpeed's checkpoints are for one world size, and the other programs name theirs")
    alone = replace(killed, name="alone")
    assert launch(FRAMEWORKS[framework][0], alone, ranks=1, device=whole.device) == [0]
    _, rest, last = map(joined, steps_of(alone))
    assert sorted(joined(steps_of(whole)[1][: runs.ACCUMULATE]) + rest) == sorted(last) == list(range(MEDIA_RECORDS))
