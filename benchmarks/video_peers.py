"""The usual ways to load video for Qwen-VL, each made to take the frames and sizes that vlm_data takes."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stock import hf_processor, read_records, stock_loader, with_labels
from workloads import Workload

PADDING = {"padding": True, "padding_side": "right", "return_tensors": "pt"}


def hf_torchcodec(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    """The HF processor given paths, which it decodes with torchcodec."""
    import torch
    from qwen_vl_utils.vision_process import smart_nframes

    processor, options = hf_processor(workload, checkpoint), {"do_sample_frames": True, "cap_pixels_per_frame": False}
    if workload.checkpoint == "qwen2.5-vl":

        def as_documented(metadata: Any, **_: Any) -> Any:
            count = smart_nframes(workload.settings, metadata.total_num_frames, metadata.fps)
            return torch.linspace(0, metadata.total_num_frames - 1, count).round().long()

        processor.video_processor.sample_frames = as_documented
        options["size"] = {"shortest_edge": 128 * 28 * 28, "longest_edge": 768 * 28 * 28}

    def collate(records: list[dict[str, Any]]) -> dict[str, Any]:
        texts = processor.apply_chat_template([record["messages"] for record in records], tokenize=False)
        paths = [_video_part(record)["video"] for record in records]
        return with_labels(processor(text=texts, videos=paths, videos_kwargs=dict(options), **PADDING))

    return stock_loader(workload, read_records(data), collate, workers)


def qwen_vl_utils(reader: str, workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    """Qwen's documented path, with no second resize, and with torchcodec's threads suited to the workers."""
    os.environ["TORCHCODEC_NUM_THREADS"] = str(max(1, os.cpu_count() // max(workers, 1)))
    from qwen_vl_utils import vision_process

    vision_process.get_video_reader_backend = lambda: reader
    processor = hf_processor(workload, checkpoint)
    patch = processor.video_processor.patch_size
    options = {"do_sample_frames": False, "do_resize": False, "cap_pixels_per_frame": False}
    # It would otherwise cap Qwen3-VL's frames at a size that the checkpoint's own processor does not.
    if workload.checkpoint == "qwen3-vl":
        vision_process.VIDEO_MAX_TOKEN_NUM = 16384

    def collate(records: list[dict[str, Any]]) -> dict[str, Any]:
        texts = processor.apply_chat_template([record["messages"] for record in records], tokenize=False)
        parts = [_video_part(record) | workload.settings for record in records]
        videos, metadata = zip(*(vision_process.fetch_video(part, patch, False, True) for part in parts), strict=True)
        arguments = options | {"video_metadata": list(metadata)}
        return with_labels(processor(text=texts, videos=list(videos), videos_kwargs=arguments, **PADDING))

    return stock_loader(workload, read_records(data), collate, workers)


def _video_part(record: dict[str, Any]) -> dict[str, Any]:
    return record["messages"][0]["content"][0]
