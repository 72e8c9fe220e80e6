"""Datasets for the benchmarks, written as JSONL from the real files under VLM_DATA_ASSETS."""

import json
import os
import random
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

from footage import Footage
from pictures import Pictures

BATCH_SIZE = 8
COCO = Pictures("coco")
QWEN_SETTINGS = {"max_pixels": 1280 * 28 * 28}


@dataclass(frozen=True)
class Workload:
    checkpoint: str
    images: Pictures | None
    records: int
    settings: dict[str, int] = field(default_factory=dict)
    footage: Footage | None = None
    device: str = "cpu"
    batch_size: int = BATCH_SIZE
    images_each: int = 1
    exchanges: tuple[int, int] = (1, 3)  # least and most in a record
    sentences: tuple[int, int] = (1, 5)  # and in an answer
    is_chinese: bool = False


def _clips(checkpoint: str, records: int, footage: Footage, **settings: int) -> Workload:
    return Workload(checkpoint, None, records, settings, footage, batch_size=2)


WORKLOADS = {
    "photos": Workload("qwen2.5-vl", COCO, 2976, QWEN_SETTINGS),
    "photos-internvl": Workload("internvl3-hf", COCO, 992),
    "large-photos": Workload("qwen2.5-vl", Pictures("large"), 768, QWEN_SETTINGS),
    "documents": Workload("qwen2.5-vl", Pictures("documents"), 896, QWEN_SETTINGS),
    "text": Workload("qwen2.5-vl", None, 30000),
    "text-qwen3": Workload("qwen3", None, 30000),
    "thumbnails": Workload("qwen2.5-vl", Pictures("coco", 64 * 64, ".jpg"), 12000, QWEN_SETTINGS),
    "50-megapixels": Workload("qwen2.5-vl", Pictures("large", 50_000_000, ".jpg", 4), 64, QWEN_SETTINGS, batch_size=2),
    "webp": Workload("qwen2.5-vl", Pictures("coco", None, ".webp"), 992, QWEN_SETTINGS),
    "30-images": Workload("qwen2.5-vl", COCO, 80, QWEN_SETTINGS, batch_size=1, images_each=30),
    "100-turns": Workload("qwen2.5-vl", None, 4000, exchanges=(50, 50)),
    "chinese": Workload("qwen2.5-vl", None, 30000, is_chinese=True),
    "video-360p": _clips("qwen2.5-vl", 192, Footage()),
    "video-720p": _clips("qwen2.5-vl", 48, Footage("h264", 2, 15)),
    "video-720p-qwen3": _clips("qwen3-vl", 48, Footage("h264", 2, 10)),
    "video-hevc": _clips("qwen2.5-vl", 32, Footage("hevc", 2)),
    "video-vp9": _clips("qwen2.5-vl", 32, Footage("vp9", 2)),
    "video-sparse": _clips("qwen2.5-vl", 32, Footage("h264", 1, 600), max_frames=16),
}


# Share of the records, folder of images, least and most images, and the median sentences in an answer.
MIX = {
    "text": (0.30, None, (0, 0), 10),
    "photo": (0.45, "coco", (1, 1), 2),
    "document": (0.17, "documents", (1, 1), 4),
    "album": (0.08, "large", (2, 5), 3),
}


def assets() -> Path:
    if "VLM_DATA_ASSETS" not in os.environ:
        sys.exit("Set VLM_DATA_ASSETS to the folder that holds checkpoints/ and data/. See docs/benchmarks.md.")
    return Path(os.environ["VLM_DATA_ASSETS"]).absolute()


def write_mix(path: Path, count: int, shares: dict[str, float] | None = None) -> list[str]:
    """Conversations of the kinds in `MIX`, with long-tailed lengths. Returns each one's kind."""
    chance, sentences = random.Random(0), novel_sentences()
    shares = shares or {kind: share for kind, (share, *_) in MIX.items()}
    kinds = chance.choices(list(shares), list(shares.values()), k=count)
    files = {name: sorted((assets() / "data/images" / name).iterdir()) for _, name, *_ in MIX.values() if name}

    def passage(median: int) -> dict[str, str]:
        length = min(round(median * chance.lognormvariate(0, 0.9)) + 1, 140)
        return {"type": "text", "text": " ".join(chance.choices(sentences, k=length))}

    with path.open("w", encoding="utf-8") as out:
        for kind in kinds:
            _, folder, images, median = MIX[kind]
            shown = [
                {"type": "image", "image": str(chance.choice(files[folder]))} for _ in range(chance.randint(*images))
            ]
            turns = [
                {"role": "user", "content": [*shown, passage(1)]},
                {"role": "assistant", "content": [passage(median)]},
            ]
            out.write(json.dumps({"messages": turns}) + "\n")
    return kinds


def write_records(workload: Workload, path: Path) -> None:
    """Media repeat, since no pipeline here caches pixels. No conversation does, since tokenizers cache words."""
    chance = random.Random(0)
    sentences = chinese_sentences() if workload.is_chinese else novel_sentences()
    media, kind = workload.footage or workload.images, "video" if workload.footage else "image"
    files = media and cycle(media.files(assets(), path.parent))

    def passage(least: int, most: int) -> str:
        return " ".join(chance.choices(sentences, k=chance.randint(least, most)))

    def turns() -> Iterator[dict[str, object]]:
        while True:
            yield {"role": "user", "content": passage(1, 2)}
            yield {"role": "assistant", "content": passage(*workload.sentences)}

    with path.open("w", encoding="utf-8") as out:
        for _ in range(workload.records):
            messages = list(islice(turns(), 2 * chance.randint(*workload.exchanges)))
            if files:
                for message in messages:
                    message["content"] = [{"type": "text", "text": message["content"]}]
                messages[0]["content"][:0] = [{"type": kind, kind: str(f)} for f in islice(files, workload.images_each)]
            out.write(json.dumps({"messages": messages}) + "\n")


def chinese_sentences() -> list[str]:
    return re.findall("[^。]+。", "".join((assets() / "data/text/sanguo-yanyi.txt").read_text("utf-8").split()))


def novel_sentences() -> list[str]:
    books = [
        (assets() / "data/text" / name).read_text("utf-8") for name in ("moby-dick.txt", "pride-and-prejudice.txt")
    ]
    return re.split(r"(?<=[.!?]) ", " ".join(" ".join(books).split()))
