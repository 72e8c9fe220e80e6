"""The contenders. Each yields batches of the same records, as float32 on the CPU."""

import json
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader
from workloads import BATCH_SIZE, Workload

Pipeline = Callable[[Workload, Path, Path, int], Iterable[Any]]  # workload, checkpoint, data, workers


def loader(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    import vlm_data as vd

    dataset = vd.ConversationDataset(data, vd.Processor.from_pretrained(checkpoint, **workload.settings))
    return vd.Loader(dataset, batch_size=BATCH_SIZE, shuffle=False, num_workers=workers)


def packed(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    """With an empty cache, so the pass includes building the cost table."""
    import vlm_data as vd

    processor = vd.Processor.from_pretrained(checkpoint, **workload.settings)
    dataset = vd.ConversationDataset(data, processor, cache_dir=tempfile.mkdtemp(dir=data.parent))
    return vd.Loader(dataset, max_tokens=8192, num_workers=workers)


def collator(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    import vlm_data as vd

    processor = vd.Processor.from_pretrained(checkpoint, **workload.settings)
    return stock_loader(vd.ConversationDataset(data, processor), vd.Collator(processor), workers)


def hf(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    """The usual collate function. It masks only padding, which is less work than finding the answers."""
    processor = hf_processor(workload, checkpoint)

    def collate(records: list[dict[str, Any]]) -> dict[str, Any]:
        batch = hf_inputs(processor, records, padding=True, padding_side="right", return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    return stock_loader(read_records(data), collate, workers)


def trl(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    trl_collator = DataCollatorForVisionLanguageModeling(hf_processor(workload, checkpoint))

    def example(record: dict[str, Any]) -> dict[str, Any]:
        if not workload.images:
            return {**record, "images": []}
        first, *rest = record["messages"]
        first = {**first, "content": [{"type": "image"}, *first["content"][1:]]}
        return {"messages": [first, *rest], "images": [_open(_image_path(record))]}

    return stock_loader(
        read_records(data), lambda records: trl_collator([example(record) for record in records]), workers
    )


def floor(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    """Decoding and resizing alone, with sizes planned beforehand and nothing sent back."""
    import vlm_data as vd
    from vlm_data.media.image import decode
    from vlm_data.media.pixels import resize

    processor = vd.Processor.from_pretrained(checkpoint, **workload.settings)
    side = processor.transform.cell_side

    def decode_and_resize(samples: list[vd.Sample]) -> None:
        for sample in samples:
            for image, (_, plan) in zip(sample.media, sample.tokens.media, strict=True):
                to_size = partial(resize, decode(image), image.orientation)
                to_size(plan.rows * side, plan.columns * side)
                if plan.cells > plan.rows * plan.columns:
                    to_size(side, side)

    return stock_loader(list(vd.ConversationDataset(data, processor)), decode_and_resize, workers)


PIPELINES: dict[str, Pipeline] = {
    "hf": hf,
    "trl": trl,
    "loader": loader,
    "packed": packed,
    "collator": collator,
    "floor": floor,
}
PEERS = ("hf", "trl")


def stock_loader(dataset: Any, collate: Callable[[Any], Any], workers: int) -> Iterable[Any]:
    return DataLoader(dataset, batch_size=BATCH_SIZE, num_workers=workers, collate_fn=collate)


def hf_processor(workload: Workload, checkpoint: Path) -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(checkpoint, **workload.settings)


def hf_inputs(processor: Any, records: list[dict[str, Any]], **options: Any) -> Any:
    texts = processor.apply_chat_template([record["messages"] for record in records], tokenize=False)
    questions = [record["messages"][0]["content"] for record in records]
    images = [
        _open(part["image"]) for parts in questions if isinstance(parts, list) for part in parts if "image" in part
    ]
    return processor(text=texts, **({"images": images} if images else {}), **options)


def read_records(data: Path) -> list[dict[str, Any]]:
    """Parsed before the clock starts, which favours the peers."""
    return [json.loads(line) for line in data.read_text("utf-8").splitlines()]


def _image_path(record: dict[str, Any]) -> str:
    return record["messages"][0]["content"][0]["image"]


def _open(path: str) -> Any:
    from PIL import Image, ImageOps

    image = Image.open(path)
    ImageOps.exif_transpose(image, in_place=True)
    return image
