"""Two real ranks under torchrun, on loopback, with gloo or NCCL. One launch serves all checks, as starting is slow."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import needs_gpu


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def run(request, demo, mixed_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    script = [Path(__file__).with_name("rank_script.py"), request.param, demo / "model", mixed_file, folder]
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", *script]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder)}
    if request.param == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return folder, subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)


@pytest.mark.parametrize(
    "check",
    [
        "ddp",
        "fsdp2",
        "image_and_video_beside_text",
        "evaluation",
        "collator",
        "groups",
        "shared_indexing",
        "waiting_for_a_slow_node",
        "a_store_that_outlived_a_restart",
        "differing_ranks_all_stop",
    ],
)
def test_both_ranks_pass(run, check):
    folder, process = run
    assert len(list(folder.glob(f"check_{check}.*"))) == 2, process.stderr[-6000:]
