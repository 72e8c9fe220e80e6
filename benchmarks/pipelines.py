"""The contenders. Each yields batches of the same records, as float32."""

import os
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from stock import hf_processor, read_records, stock_loader, with_labels
from video_peers import hf_torchcodec, qwen_vl_utils
from workloads import Workload

Pipeline = Callable[[Workload, Path, Path, int], Iterable[Any]]  # workload, checkpoint, data, workers

_SWIFT_NAMES = {  # its model type and template
    "qwen2.5-vl": ("qwen2_5_vl", "qwen2_5_vl"),
    "internvl3-hf": ("internvl", "internvl_hf"),
    "qwen3": ("qwen3", "qwen3"),
}


def loader(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    import vlm_data as vd

    dataset = vd.ConversationDataset(data, vd.Processor.from_pretrained(checkpoint, **workload.settings))
    return vd.Loader(
        dataset, batch_size=workload.batch_size, shuffle=False, num_workers=workers, device=workload.device
    )


def packed(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    """With an empty cache, so the pass includes building the cost table."""
    import vlm_data as vd

    processor = vd.Processor.from_pretrained(checkpoint, **workload.settings)
    dataset = vd.ConversationDataset(data, processor, cache_dir=tempfile.mkdtemp(dir=data.parent))
    return vd.Loader(dataset, max_tokens=8192, num_workers=workers, device=workload.device)


def collator(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    import vlm_data as vd

    processor = vd.Processor.from_pretrained(checkpoint, **workload.settings)
    return stock_loader(workload, vd.ConversationDataset(data, processor), vd.Collator(processor), workers)


def hf(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    """The usual collate function."""
    processor = hf_processor(workload, checkpoint)

    def collate(records: list[dict[str, Any]]) -> dict[str, Any]:
        return with_labels(hf_inputs(processor, records, padding=True, padding_side="right", return_tensors="pt"))

    return stock_loader(workload, read_records(data), collate, workers)


def trl(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    trl_collator = DataCollatorForVisionLanguageModeling(hf_processor(workload, checkpoint))

    def example(record: dict[str, Any]) -> dict[str, Any]:
        if not workload.images:
            return {**record, "images": []}
        first, *rest = record["messages"]
        first = {**first, "content": [*[{"type": "image"}] * workload.images_each, first["content"][-1]]}
        return {"messages": [first, *rest], "images": list(map(open_image, image_paths(record)))}

    return stock_loader(
        workload, read_records(data), lambda records: trl_collator([example(record) for record in records]), workers
    )


def swift(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    """Its template's `encode` and collator, as its lazily tokenised dataset calls them."""
    os.environ |= {name.upper(): str(value) for name, value in workload.settings.items()}
    import torch
    from swift import get_processor, get_template

    model_type, template_type = _SWIFT_NAMES[workload.checkpoint]
    processor = get_processor(str(checkpoint), model_type=model_type, torch_dtype=torch.float32)
    (template := get_template(processor, template_type=template_type)).set_mode("train")

    def as_its_own(record: dict[str, Any]) -> dict[str, Any]:
        if not workload.images:
            return record
        turns = [{"role": turn["role"], "content": turn["content"][-1]["text"]} for turn in record["messages"]]
        turns[0]["content"] = "<image>" * workload.images_each + turns[0]["content"]
        return {"messages": turns, "images": image_paths(record)}

    def collate(records: list[dict[str, Any]]) -> dict[str, Any]:
        return template.data_collator(list(map(template.encode, records)))

    return stock_loader(workload, list(map(as_its_own, read_records(data))), collate, workers)


def floor(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    """Decoding and resizing alone, with sizes planned beforehand and nothing sent back."""
    import vlm_data as vd
    from vlm_data.media.image import decode
    from vlm_data.media.pixels import resize

    processor = vd.Processor.from_pretrained(checkpoint, **workload.settings)
    side = processor.transform.cell_side

    def decode_and_resize(samples: list[vd.Sample]) -> None:
        for sample in samples:
            for medium, (_, plan) in zip(sample.media, sample.tokens.media, strict=True):
                size = plan.step
                for image in [medium] if plan.kind == "image" else medium.frames(plan.picks):
                    to_size = partial(resize, decode(image), image.orientation)
                    to_size(size.rows * side, size.columns * side)
                    if size.cells > size.rows * size.columns:
                        to_size(side, side)

    return stock_loader(workload, list(vd.ConversationDataset(data, processor)), decode_and_resize, workers)


PIPELINES: dict[str, Pipeline] = {
    "hf": hf,
    "trl": trl,
    "swift": swift,
    "hf-torchcodec": hf_torchcodec,
    "utils-torchcodec": partial(qwen_vl_utils, "torchcodec"),
    "utils-decord": partial(qwen_vl_utils, "decord"),
    "loader": loader,
    "packed": packed,
    "collator": collator,
    "floor": floor,
}
VIDEO_PEERS = ("hf-torchcodec", "utils-torchcodec", "utils-decord")
PEERS = ("hf", "trl", "swift", *VIDEO_PEERS)


def contenders(workload: Workload) -> list[str]:
    """The floor needs media, and TRL's collator a vision processor. Rows of 8,192 tokens would shrink long records."""
    if workload.footage:
        return [*VIDEO_PEERS, "loader", "collator", "floor"]
    absent = {
        "floor": not workload.images,
        "trl": workload.checkpoint == "qwen3",
        "packed": workload.images_each > 1 or workload.exchanges[0] > 3,
    }
    return [name for name in ("hf", "trl", "swift", "loader", "packed", "collator", "floor") if not absent.get(name)]


def hf_inputs(processor: Any, records: list[dict[str, Any]], **options: Any) -> Any:
    texts = processor.apply_chat_template([record["messages"] for record in records], tokenize=False)
    images = [open_image(path) for record in records for path in image_paths(record)]
    return processor(text=texts, **({"images": images} if images else {}), **options)


def image_paths(record: dict[str, Any]) -> list[str]:
    parts = record["messages"][0]["content"]
    return [part["image"] for part in parts if "image" in part] if isinstance(parts, list) else []


def open_image(path: str) -> Any:
    from PIL import Image, ImageOps

    image = Image.open(path)
    ImageOps.exif_transpose(image, in_place=True)
    return image
