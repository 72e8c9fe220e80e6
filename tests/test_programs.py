"""The demo, the recipes and the README's example, run as a user would."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from processes import free_port, run_script
from safetensors.torch import load_file
from support import asset, needs_deepspeed

ROOT = Path(__file__).parent.parent
TORCHRUN = ["torch.distributed.run", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]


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
    assert "step 8/8" in run_script(*arguments, "--model", "demo/model", "--output", "tuned", cwd=demo_run[0])
    assert "'samples': 256" in run_script(*arguments, "--model", "tuned", cwd=demo_run[0])


def test_the_torchrun_recipe_runs_on_two_nodes_and_resumes_under_fsdp(tmp_path):
    recipe = [ROOT / "recipes/train_torchrun.py", "--output", tmp_path / "run"]
    agent = [*TORCHRUN, "--nnodes=2", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=job", *recipe]
    nodes = [tmp_path / "first", tmp_path / "second"]  # each with its own cache
    for node in nodes:
        node.mkdir()
    with ThreadPoolExecutor() as pool:
        output = "".join(pool.map(lambda node: run_script(*agent, cwd=node), nodes))
    assert re.findall(r"step (\d+)", output) == ["1", "2"]
    output = run_script(*recipe, "--fsdp", "--epochs=2", cwd=nodes[0], ranks=2)
    assert re.findall(r"step (\d+)", output) == ["3", "4"]


@needs_deepspeed
def test_the_accelerate_recipe_runs_with_its_deepspeed_config(demo, tmp_path):
    launch = ["accelerate.commands.launch", "--num_processes=2", f"--main_process_port={free_port()}"]
    deepspeed = ["--use_deepspeed", "--deepspeed_config_file", ROOT / "recipes/deepspeed.json"]
    recipe = [ROOT / "recipes/train_accelerate.py", "--data", demo / "train.jsonl", "--max-tokens=256", "--output=run"]
    output = run_script(*launch, *deepspeed, *recipe, cwd=tmp_path)  # few records, as bfloat16 is slow on a CPU
    assert len(re.findall(r"^loss 5\.", output, re.MULTILINE)) == 2
    assert (tmp_path / "run/epoch-1-batch-0/custom_checkpoint_0.pkl").exists()


def test_the_lightning_recipe_trains_internvl_on_ranks_that_it_starts(tmp_path):
    run_script(ROOT / "recipes/train_lightning.py", "--devices=2", cwd=tmp_path)
    checkpoint = torch.load(next(tmp_path.glob("output/**/epoch=0.ckpt")))
    assert checkpoint["global_step"] == 2 and any("vision_tower" in name for name in checkpoint["state_dict"])


def test_the_lora_recipe_trains_an_adapter(tmp_path):
    assert "'eval_loss': '5." in run_script(ROOT / "recipes/train_lora.py", cwd=tmp_path, ranks=2)
    adapter = load_file(tmp_path / "output/adapter_model.safetensors")
    assert [bool(weight.any()) for name, weight in adapter.items() if "lora_B" in name] == [True] * 8


def test_the_dpo_recipe_raises_the_margin(tmp_path):
    output = run_script(ROOT / "recipes/train_dpo.py", "--epochs=2", "--output=tuned", cwd=tmp_path)
    first, second = map(float, re.findall(r"margin (\S+),", output))
    assert 0 < 2 * first < second and (tmp_path / "tuned/model.safetensors").exists()


def test_the_readme_example_runs(demo_run):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    (script := demo_run[0] / "example.py").write_text(f"{example}\nprint(model(**batch).loss.item())")
    assert float(run_script(script, cwd=demo_run[0]).split()[-1]) < 1


def test_the_windows_recipe_serves_the_reference_case(tmp_path):
    story, tokenizer = asset("data/text/the-verdict.txt"), asset("checkpoints/qwen3")
    output = run_script(ROOT / "recipes/text_windows.py", story, "--tokenizer", tokenizer, cwd=tmp_path)
    assert "4943 tokens, 18 windows" in output and output.count("inputs [6, 512]") == 3


def test_frameworks_are_imported_only_when_used():
    used = "import sys, vlm_data as vd; vd.Loader, vd.Collator, vd.integrations; print(*sys.modules)"
    assert not {"accelerate", "deepspeed", "lightning"} & set(run("-c", used, cwd=ROOT).split())
    hooks = "import sys, vlm_data.integrations.lightning_hooks; print('torch' in sys.modules)"
    assert run("-c", hooks, cwd=ROOT) == "False\n"


def test_the_command_line_starts_without_torch():
    assert run("-c", "import sys, vlm_data.cli; print('torch' in sys.modules)", cwd=ROOT).strip() == "False"
