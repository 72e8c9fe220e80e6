"""The demo, the recipe and the README's example, run as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import asset

ROOT = Path(__file__).parent.parent


def run(*arguments, cwd):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "XDG_CACHE_HOME": str(cwd)}
    return subprocess.check_output([sys.executable, *arguments], cwd=cwd, env=environment, text=True, timeout=300)


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    return folder, run("-c", "from vlm_data.cli import app; app()", "demo", "--output", "demo", cwd=folder)


def test_the_demo_learns_from_the_pictures(demo_run):
    first, last = map(float, re.search(r"from (\S+) to (\S+) in", demo_run[1]).groups())
    assert first > 4
    assert last < 0.1  # ignoring the pictures, the best loss is above 0.15
    assert "samples/s" in demo_run[1]


def test_the_recipe_trains_and_saves_a_checkpoint_that_loads(demo_run):
    arguments = [ROOT / "recipes/train.py", "--data", "demo/train.jsonl", "--batch-size", "32"]
    assert "step 8/8" in run(*arguments, "--model", "demo/model", "--output", "tuned", cwd=demo_run[0])
    assert "'samples': 256" in run(*arguments, "--model", "tuned", cwd=demo_run[0])


def test_the_readme_example_runs(demo_run):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    assert float(run("-c", f"{example}\nprint(loss.item())", cwd=demo_run[0]).split()[-1]) < 1


def test_the_windows_recipe_serves_the_reference_case(tmp_path):
    story, tokenizer = asset("data/text/the-verdict.txt"), asset("checkpoints/qwen3")
    output = run(ROOT / "recipes/text_windows.py", story, "--tokenizer", tokenizer, cwd=tmp_path)
    assert "4943 tokens, 18 windows" in output and output.count("inputs [6, 512]") == 3


def test_the_command_line_starts_without_torch():
    assert run("-c", "import sys, vlm_data.cli; print('torch' in sys.modules)", cwd=ROOT).strip() == "False"
