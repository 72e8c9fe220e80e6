import io
import json
import os
import random
import shutil
import tarfile
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from transformers import AutoProcessor

import vlm_data as vd
from vlm_data.files import Storage, cache_folder
from vlm_data.opening import open_records

QWEN_VL = ["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "qwen3.5"]
HF_VISION = [*QWEN_VL, "internvl3-hf"]
VISION = [*HF_VISION, "internvl2-original"]
CHECKPOINTS = [*VISION, "qwen3"]

PROSE = (
    "The ferry left at dawn, and nobody on the quay looked up. A gull, grey as the water, followed it for 12 miles. "
    "By noon the island's one road was hot, white and empty.\n\nWe walked it, slowly, and we did not talk. It rained"
)

MEDIA_RECORDS = 23  # in the media_file fixture

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def asset(path):
    if not os.environ.get("VLM_DATA_ASSETS"):
        pytest.skip("needs real checkpoints and data: set VLM_DATA_ASSETS")
    return Path(os.environ["VLM_DATA_ASSETS"]) / path


def _folder(checkpoint):
    return checkpoint if isinstance(checkpoint, Path) else asset(f"checkpoints/{checkpoint}")


@cache
def ours(checkpoint, **settings):
    return vd.Processor.from_pretrained(_folder(checkpoint), **settings)


@cache
def theirs(checkpoint, **settings):
    return AutoProcessor.from_pretrained(_folder(checkpoint), trust_remote_code=False, **settings)


def edited_checkpoint(source, target, file="config.json", **changes):
    shutil.copytree(source, target, copy_function=shutil.copyfile, dirs_exist_ok=True)
    target.chmod(0o755)
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | changes))
    return target


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turn(role, *parts):
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"role": role, "content": parts[0]}
    return {"role": role, "content": [_typed(part) for part in parts]}


def _typed(part):
    if isinstance(part, dict):
        return part
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}


def chat(*turns):
    """Alternate user and assistant turns. A tuple is a turn of several parts."""
    roles = ["user", "assistant"] * len(turns)
    return [turn(role, *(t if isinstance(t, tuple) else (t,))) for role, t in zip(roles, turns, strict=False)]


def video(source, **options):
    return {"type": "video", "video": str(source) if isinstance(source, Path) else source, **options}


def sample_of(processor, messages, **options):
    return vd.ConversationDataset([{"messages": messages}], processor, **options)[0]


def text_of(processor, ids):
    return processor.decode(ids, skip_special_tokens=False)


def trained(processor, sample):
    """The text of each run of labels."""
    runs = groupby(sample.labels.tolist(), lambda label: label != vd.IGNORE_INDEX)
    return [text_of(processor, list(run)) for is_trained, run in runs if is_trained]


def records_of(data):
    return open_records(data, Storage(cache_folder(None)))


def read_all(data):
    records = records_of(data)
    return [records[index].fields for index in range(len(records))]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_mixed(folder, count, image_share=0.4):
    chance, records = random.Random(count), []
    folder.mkdir(exist_ok=True)
    for number in range(count):
        record = {"messages": chat(f"Question {number}?", "The shape is red. " * chance.choice([1, 1, 2, 3, 9]))}
        if chance.random() < image_share:
            noise(chance.randint(56, 200), chance.randint(56, 200), number).save(folder / f"{number}.png")
            record["image"] = f"{number}.png"
        records.append(record)
    return write_jsonl(folder / "train.jsonl", records)


def records_in(batches):
    return [origin.record for batch in batches for origin in batch.origins]


def all_ranks(dataset, world_size, **options):
    return [
        vd.Loader(dataset, rank=rank, world_size=world_size, num_workers=0, **options) for rank in range(world_size)
    ]


def supervised(batch):
    return int((batch["labels"][:, 1:] != vd.IGNORE_INDEX).sum())


def plain_batches(dataset, size, packed=False):
    """Copied at once, so that a reused buffer cannot hide in the reference."""
    collator = vd.Collator(dataset.processor, packed=packed)
    return [
        {key: value.clone() if torch.is_tensor(value) else value for key, value in batch.items()}
        for batch in DataLoader(dataset, batch_size=size, collate_fn=collator)
    ]


def without_count(batch):
    """A Loader's batch as a Collator would give it."""
    assert batch.pop("num_items_in_batch") == supervised(batch)
    return batch


def assert_same_batch(first, second):
    assert first.keys() == second.keys()
    for key, value in first.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(value, second[key], rtol=0, atol=0, msg=key)
        else:
            assert value == second[key], key


def assert_same_batches(first, second):
    """One at a time, since a batch's buffers are used again."""
    for one, other in zip(first, second, strict=True):
        assert_same_batch(one, other)


def write_tar(path, members):
    """`members` are names with bytes, text or JSON, as a dict or a list of pairs."""
    with tarfile.open(path, "w") as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            content = json.dumps(content) if isinstance(content, dict | list) else content
            content = content.encode() if isinstance(content, str) else content
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return path
