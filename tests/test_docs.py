"""The examples, commands, records and links of the README and of every page, as a reader would use them."""

import json
import re
import shlex
import shutil
import socket
from collections import defaultdict
from pathlib import Path
from unittest.mock import Mock

import datasets
import lightning
import pyarrow.parquet
import pytest
import torch
import torchvision
import transformers
import webdataset
from accelerate import Accelerator
from clips import write_clip
from servers import serving
from support import PROSE, chat, encoded, noise, supervised, write_jsonl, write_tar
from torch.utils.data import DataLoader, Subset
from typer.testing import CliRunner

import vlm_data as vd
from vlm_data.cli import app
from vlm_data.demo.tiny_model import write_tiny_internvl

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
STAND_INS = {  # for what a test machine lacks: a GPU, a network, and time
    r'f?"cuda[^"]*"': '"cpu"',
    r"s3://bucket|https://example\.com": "{server}/bucket",
    r"/scratch/": "",
    r"\b4(1[12])\b": r"\1",  # a record's number, in a shorter file
    r"(max.tokens[= ])8192": r"\g<1>256",
    r"vlm-data bench": "vlm-data bench --seconds 0.02",
    r"vd\.bench\((.*)\)": r"vd.bench(\1, seconds=0.02)",
}


def blocks_of(page):
    return [(language, code) for _, language, code in FENCE.findall(page.read_text("utf-8"))]


def prose_of(page):
    return FENCE.sub("", page.read_text("utf-8"))


@pytest.fixture(scope="module")
def named_files(demo, tmp_path_factory):
    """What the pages name. A hub id is a folder here, with a tiny checkpoint."""
    folder = tmp_path_factory.mktemp("named")
    for name in ("bucket", "cc3m", "corpus", "data", "images", "Qwen"):
        (folder / name).mkdir()
    shutil.copytree(demo, folder / "demo")
    write_tiny_internvl(folder / "OpenGVLab/InternVL3-2B-hf", [PROSE])
    (folder / "Qwen/Qwen2.5-VL-3B-Instruct").symlink_to(demo / "model")
    transformers.AutoTokenizer.from_pretrained(demo / "model").save_pretrained(folder / "Qwen/Qwen3-0.6B")
    transformers.Qwen3Config().save_pretrained(folder / "Qwen/Qwen3-0.6B")

    for name in ("cat.jpg", "images/cat.jpg", "data/cat.jpg", "b.jpg", "bucket/b.png"):
        noise(90, 60).save(folder / name)
    noise(20, 10).resize((2000, 1000)).save(folder / "a.jpg")
    for name, frames, rate in [("a.mp4", 8, 4), ("baby.mp4", 8, 4), ("match.mkv", 20, 0.25)]:
        write_clip(folder / name, frames, rate)

    texts = [{"messages": chat(f"Question {number}?", "The shape is red.")} for number in range(16)]
    photos = [record | {"images": ["cat.jpg"]} for record in texts]
    pairs = [{"prompt": "Which?", "chosen": "Red.", "rejected": "Blue."}]
    for name in ("train.jsonl", "photos.jsonl", "documents.jsonl", "data/photos.jsonl", "demo/single_images.json"):
        write_jsonl(folder / name, photos)
    for name, records in [("chats.json", texts), ("data/texts.jsonl", texts), ("pairs.jsonl", pairs)]:
        write_jsonl(folder / name, records)
    pyarrow.parquet.write_table(pyarrow.table({"q": ["Which?"], "a": ["Red."]}), folder / "train.parquet")
    with pyarrow.output_stream(folder / "corpus/0.jsonl.zst") as file:
        file.write(json.dumps({"text": PROSE * 20}).encode())
    write_tar(folder / "cc3m/0.tar", {"0.png": encoded(noise(90, 60)), "0.txt": "A cat."})
    vd.write_shards(folder / "train.jsonl", folder / "bucket/shards")

    write_jsonl(folder / "meta.json", [{"photos": {"root": "images", "annotation": "train.jsonl"}}])
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {"formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    entries = {"identity": entry | {"file_name": "texts.jsonl"}, "mllm_demo": entry | {"file_name": "photos.jsonl"}}
    write_jsonl(folder / "data/dataset_info.json", [entries])
    return folder


@pytest.fixture
def offline(monkeypatch):
    def look_up(host, *others, real=socket.getaddrinfo, **options):
        assert host in ("127.0.0.1", "localhost"), f"an example reaches for {host}: give it a stand-in"
        return real(host, *others, **options)

    monkeypatch.setattr("socket.getaddrinfo", look_up)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture
def server(named_files, tmp_path, monkeypatch, offline):
    """The URL of the working directory, which has a copy of the named files."""
    monkeypatch.chdir(shutil.copytree(named_files, tmp_path / "work", symlinks=True))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    with serving(Path.cwd()) as running:
        yield running.url


@pytest.fixture
def names(server, demo, tiny, shapes, fresh_accelerate):
    """What the pages take as known."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(demo / "model").train()
    dataset = Subset(shapes, range(16))
    loader = vd.Loader(dataset, batch_size=8, num_workers=0)
    batch = next(iter(loader))
    modules = (datasets, json, lightning, torch, torchvision, transformers)
    yield {module.__name__: module for module in modules} | {
        "vd": vd,
        "wds": webdataset,
        "wandb": Mock(),
        "Accelerator": Accelerator,
        "DataLoader": DataLoader,
        "TrainingArguments": transformers.TrainingArguments,
        "fabric": lightning.Fabric(devices=1),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "processor": tiny,
        "hf_processor": transformers.AutoProcessor.from_pretrained(demo / "model"),
        "tokenizer": demo / "model",
        "dataset": dataset,
        "validation": Subset(shapes, range(3)),
        "loader": loader,
        "batch": batch,
        "new_ids": tiny.tokenizer.encode("dog[45, 56, 224, 224]"),
        "text": PROSE * 12,
        "urls": ["bucket/shards/shard-000000.tar"],
        "name": "cc3m",
        "path": Path("loader.json"),
        "loss_sum": defaultdict(float),
        "tokens": defaultdict(int),
        "device": "cpu",
        "epochs": 1,
        "step": 0,
        "rank": 0,
        "world_size": 1,
    }
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def run_python(code, names):
    if "torch.distributed." in code and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    before, weight = dict(names), names["model"].lm_head.weight.clone()
    exec(code, names)
    if re.search(r"optimizer\.step\(|\.fit\(|trainer\.train\(", code):
        assert not torch.equal(names["model"].lm_head.weight.cpu(), weight.cpu())
    for made in (value for name, value in names.items() if value is not before.get(name)):
        if isinstance(made, vd.ConversationDataset | vd.PreferenceDataset | vd.TokenDataset | vd.Mixture):
            made = vd.Loader(made, batch_size=1, num_workers=0)
        if isinstance(made, vd.Loader | vd.StreamLoader | DataLoader):
            assert next(iter(made))["input_ids"].numel()  # they read nothing until they are asked


def run_commands(code, names):
    for arguments in re.findall(r"^ *vlm-data (.*)", code.replace("\\\n", ""), re.MULTILINE):
        result = CliRunner().invoke(app, shlex.split(arguments, comments=True), catch_exceptions=False)
        assert result.exit_code == 0, f"{arguments}\n{result.output}"


def read_records(code, names):
    """A list is a turn's parts."""
    while code := code.strip():
        value, end = json.JSONDecoder().raw_decode(code)
        record = (
            {"messages": chat(({"type": "image", "image": "a.jpg"}, *value), "Yes.")}
            if isinstance(value, list)
            else value
        )
        processor = names["processor"].with_settings(max_pixels=448 * 224, max_frame_pixels=112 * 112)
        assert supervised(vd.Collator(processor)([vd.ConversationDataset([record], processor)[0]]))
        code = code[end:]


RUNNERS = {"python": run_python, "sh": run_commands, "json": read_records}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if {language for language, _ in blocks_of(page)} - {"text"}],
    ids=lambda page: page.stem,
)
def test_a_pages_examples_run_in_order(page, server, names):
    for language, code in blocks_of(page):
        for pattern, stand_in in STAND_INS.items():
            code = re.sub(pattern, stand_in.format(server=server), code)
        if language != "text":
            print(code)  # a failure's output ends with its block
            RUNNERS[language](code, names)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_and_the_readme_lists_every_page():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", prose_of(PAGES[0]), re.MULTILINE)
    assert {ROOT / path for path in listed} == set(PAGES[1:])
