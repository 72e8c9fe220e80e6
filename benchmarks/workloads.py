"""Datasets for the benchmarks, written as JSONL from the real files under VLM_DATA_ASSETS."""

import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

BATCH_SIZE = 8
QWEN_SETTINGS = {"max_pixels": 1280 * 28 * 28}


@dataclass(frozen=True)
class Workload:
    checkpoint: str
    images: str | None  # a folder under data/images
    records: int
    settings: dict[str, int] = field(default_factory=dict)


WORKLOADS = {
    "photos": Workload("qwen2.5-vl", "coco", 2976, QWEN_SETTINGS),
    "photos-internvl": Workload("internvl3-hf", "coco", 992),
    "large-photos": Workload("qwen2.5-vl", "large", 768, QWEN_SETTINGS),
    "documents": Workload("qwen2.5-vl", "documents", 896, QWEN_SETTINGS),
    "text": Workload("qwen2.5-vl", None, 30000),
    "text-qwen3": Workload("qwen3", None, 30000),
}


def write_records(workload: Workload, assets: Path, path: Path) -> None:
    """Images repeat, since no pipeline here caches pixels. No conversation does, since tokenizers cache words."""
    chance = random.Random(0)
    sentences = _sentences(assets)
    files = cycle(sorted((assets / "data/images" / workload.images).iterdir())) if workload.images else None

    def passage(most: int) -> str:
        return " ".join(chance.choices(sentences, k=chance.randint(1, most)))

    def turns() -> Iterator[dict[str, object]]:
        while True:
            yield {"role": "user", "content": passage(2)}
            yield {"role": "assistant", "content": passage(5)}

    with path.open("w", encoding="utf-8") as out:
        for _ in range(workload.records):
            messages = list(islice(turns(), 2 * chance.randint(1, 3)))
            if files:
                for message in messages:
                    message["content"] = [{"type": "text", "text": message["content"]}]
                messages[0]["content"].insert(0, {"type": "image", "image": str(next(files))})
            out.write(json.dumps({"messages": messages}) + "\n")


def _sentences(assets: Path) -> list[str]:
    books = [(assets / "data/text" / name).read_text("utf-8") for name in ("moby-dick.txt", "pride-and-prejudice.txt")]
    return re.split(r"(?<=[.!?]) ", " ".join(" ".join(books).split()))
