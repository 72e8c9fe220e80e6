import errno
import json
import re
import sys

import pytest
from servers import serving
from support import PROSE, asset, chat, noise, read_all, write_jsonl
from typer.testing import CliRunner

from vlm_data.cli import app

GOOD = {"messages": chat("What is it?", "The shape is red.")}


@pytest.fixture
def command(demo, tiny, tmp_path, monkeypatch):
    """Run in tmp_path, with a checkpoint that is loaded once unless it gets settings."""
    monkeypatch.chdir(tmp_path)
    load = type(tiny).from_pretrained
    monkeypatch.setattr(
        type(tiny), "from_pretrained", lambda name, **given: load(name, **given) if given or name != "m" else tiny
    )
    (tmp_path / "m").symlink_to(demo / "model")

    def run(name, *arguments):
        result = CliRunner().invoke(app, [name, "--model", "m", *map(str, arguments)], catch_exceptions=False)
        assert "Traceback" not in result.output
        return result

    return run


def test_check_lists_faults_by_kind_and_exits_with_1(command, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [{**GOOD, "image": "a\x1b[2J\n.png"}, GOOD, {"a": 1}, {**GOOD, "image": "b"}])
    result = command("check", "train.jsonl", "-o", "clean.jsonl")
    lines = result.stdout.splitlines()
    assert result.exit_code == 1 and "\x1b" not in result.output
    assert [line.partition(": ")[0] for line in lines[:6]] == [
        *("Missing media (2)", "train.jsonl:1", "train.jsonl:4", ""),
        *("Wrong format (1)", "train.jsonl:3"),
    ]
    assert "4 records, 3 bad" in lines[-2] and read_all("clean.jsonl") == [GOOD]
    assert command("check", "clean.jsonl").exit_code == 0

    found = json.loads(command("check", "train.jsonl", "--json", "-o", "again.jsonl").stdout)
    assert [(fault["kind"], fault["file"], fault["line"]) for fault in found["faults"]][1:] == [
        ("missing media", "train.jsonl", 4),
        ("wrong format", "train.jsonl", 3),
    ]
    assert (found["records"], found["bad"], found["epoch"]["steps"]) == (4, 3, 1)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("check broken.json", 1, "broken.json:2: not valid JSON"),
        ("check gone.jsonl", 2, "no such file"),
        ("check train.jsonl --media-root gone", 2, "not a folder"),
        ("check train.jsonl --model ./gone", 2, "not a checkpoint folder"),
        ("check train.jsonl --max-tiles 2", 2, "max_tiles cannot apply"),
        ("check train.jsonl --max-tokens 99 --batch-size 2", 2, "Give either"),
        ("check train.jsonl --chat-template-kwargs no", 2, "JSON object"),
        ("check train.jsonl -o train.jsonl", 2, "never written over"),
        ("check t*.jsonl -o tidy.jsonl", 2, "would become a part"),
        ("check story.txt --split-turns", 2, "cannot apply to windows"),
        ("show train.jsonl -o train.jsonl", 2, ".html file"),
        ("show train.jsonl --record 2", 2, "not among the 1"),
        ("bench train.jsonl --step-time 0", 2, "above 0"),
        ("bench train.jsonl --device cuda:99", 2, "no device"),
    ],
)
def test_misuse_exits_with_2_and_a_bad_file_with_1(arguments, status, cause, command, tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [GOOD])
    (tmp_path / "broken.json").write_text("[{},\n{,}]")
    result = command(*arguments.split(), "--json")
    assert result.exit_code == status and cause in result.stderr and cause in json.loads(result.stdout)["error"]
    assert read_all("train.jsonl") == [GOOD]


def test_settings_reach_the_processor_and_the_dataset(command, tmp_path):
    noise(280, 280).save(tmp_path / "a.png")
    write_jsonl(tmp_path / "train.jsonl", [{"messages": chat("A?", "B.", "C?", "D."), "image": "a.png"}])
    arguments = "--max-pixels", 56 * 56, "--split-turns", "--record", 2, "--json"
    (sample,) = json.loads(command("show", "train.jsonl", *arguments).stdout)["samples"]
    assert "56x56" in sample["pictures"][0]["caption"]
    assert [piece["text"] for piece in sample["pieces"] if piece["weight"]] == ["D.", "<|im_end|>"]


def test_the_copy_is_written_even_if_nobody_reads_the_list(command, tmp_path, monkeypatch):
    def closed(*_):
        raise BrokenPipeError(errno.EPIPE, "closed")

    monkeypatch.setattr("vlm_data.report.terminal.print_check", closed)
    write_jsonl(tmp_path / "train.jsonl", [GOOD, {"a": 1}])
    assert command("check", "train.jsonl", "-o", "clean.jsonl").exit_code == 1 and read_all("clean.jsonl") == [GOOD]


def test_a_function_in_the_working_directory_converts_records(command, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "my_format.py").write_text("def read(row): return {'prompt': row['q'], 'chosen': 'A', 'rejected': 'B'}")
    write_jsonl(tmp_path / "train.jsonl", [{"q": "Which?"}])
    result = command("check", "train.jsonl", "--convert", "my_format:read")
    assert result.exit_code == 0 and "preference pairs" in result.stderr


def test_a_remote_list_of_datasets_is_refused_without_its_secrets(command, tmp_path):
    (tmp_path / "dataset_info.json").write_text('{"mine": {"file_name": "train.jsonl"}}')
    with serving(tmp_path) as server:
        for flags, cause in [((), "Name some with --entries: mine"), (("--entries", "mine"), "Download it first")]:
            result = command("check", f"{server.url}/dataset_info.json?sig=SECRET", *flags)
            assert result.exit_code == 2 and cause in result.stderr and "SECRET" not in result.output


def test_show_prints_samples_or_writes_a_page(command, tmp_path, demo):
    assert len(re.findall(r"train.jsonl:\d+ .* supervised", command("show", demo / "train.jsonl", "-n", 3).stdout)) == 3
    assert command("show", demo / "train.jsonl", "-o", "report.html").stdout == "The page is report.html\n"
    assert (tmp_path / "report.html").read_text().count("<img") == 8


def test_bench_prints_its_tables(command, demo):
    result = command("bench", demo / "train.jsonl", "--seconds", 0.02, "--workers", "0", "--step-time", 60, "--compare")
    assert result.exit_code == 0 and "it would not wait. Use num_workers=0." in result.stdout
    for start in ("read", "tokenise", "decode", "resize", "collate", "transfer", "Hugging Face, 0", "Padding"):
        assert re.search(rf"^{start} +\d", result.stdout, re.MULTILINE)


def test_plain_text_is_read_as_windows(command, tmp_path):
    (tmp_path / "story.txt").write_text(PROSE)
    assert json.loads(command("check", "story.txt", "--max-length", 16, "--json").stdout)["lengths"]["all"]["max"] == 16
    write_jsonl(tmp_path / "corpus.jsonl", [{"text": PROSE}])
    assert "The⟦ ferry" in command("show", "corpus.jsonl", "--max-length", 16, "--stride", 8, "--record", 1).stdout


@pytest.mark.parametrize(
    ("file", "flags", "status", "said"),
    [
        ("llama_factory/mllm_video_demo.json", "--decode --max-frames 4", 0, "3 records, none bad"),
        ("llama_factory/v1_dpo_demo.jsonl", "--max-length 99999", 0, "as preference pairs"),
        ("llama_factory/kto_en_demo.json", "--unpaired --max-length 99999", 0, "none bad"),
        ("llama_factory/dataset_info.json", "", 2, "Name some with --entries: identity"),
        ("llama_factory/dataset_info.json", "--entries identity,mllm_demo", 0, "mllm_demo: 6 samples"),
        ("internvl/meta_local.json", "", 0, "30 records, none bad"),
        ("llava/llava_bench_coco_conversations.json", "", 1, "30 bad (missing media 30)"),
    ],
)
def test_other_trainers_files_are_checked_as_they_are(file, flags, status, said, command):
    result = command("check", asset(f"data/conversations/{file}"), *flags.split())
    assert result.exit_code == status and said in result.output
