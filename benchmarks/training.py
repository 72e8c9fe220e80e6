"""Supervised tokens per second and time spent waiting for data, while training a random-init Qwen2.5-VL.

    VLM_DATA_ASSETS=... python benchmarks/training.py [--size 3b --device cuda]

Packed rows from `Loader` stand beside padded batches from the HF processor. Both train on the very same tokens.
"""

import argparse
import gc
import json
import statistics
import tempfile
import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
import transformers
from pipelines import hf_inputs
from stock import hf_processor, read_records, stock_loader
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from workloads import QWEN_SETTINGS, Workload, assets, write_mix

import vlm_data as vd
from vlm_data.pool import default_workers

MAX_TOKENS = 8192
SAMPLES_A_STEP = 8  # for the peer. At the 3B size, a packed row holds about as many.


class Size(NamedTuple):
    workload: Workload
    text: dict[str, Any]  # changes to the checkpoint's config
    vision: dict[str, Any]


_NARROW = {"hidden_size": 128, "intermediate_size": 256}
SIZES = {
    "small": Size(
        Workload("qwen2.5-vl", None, 128, {"max_pixels": 256 * 28 * 28}),
        _NARROW | {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1},
        _NARROW | {"depth": 2, "num_heads": 2, "out_hidden_size": 128, "fullatt_block_indexes": [1]},
    ),
    "3b": Size(Workload("qwen2.5-vl", None, 256, QWEN_SETTINGS), {}, {}),
}


class Result(NamedTuple):
    supervised: int
    seconds: float
    waited: float


def make_model(size: Size, checkpoint: Path, device: str) -> Any:
    config = json.loads((checkpoint / "config.json").read_text()) | size.text
    config["vision_config"] |= size.vision
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.for_model(**config), dtype=dtype
        )
    if size.text:  # or the vocabulary would be most of the work
        model.get_input_embeddings().requires_grad_(False)
        model.lm_head = torch.nn.Linear(size.text["hidden_size"], 1024, device=device, dtype=dtype)
    else:
        model.gradient_checkpointing_enable()
    transformers.AttentionInterface.register("torch_flash", flash_attention)
    model.config._attn_implementation = "torch_flash"
    return model.train()


def flash_attention(module: Any, *states: torch.Tensor, scaling: float, **given: Any) -> tuple[torch.Tensor, None]:
    """Torch's own FlashAttention kernels, where users would install flash-attn. Padding on the right needs no mask."""
    query, is_causal = states[0], given.get("is_causal", True)
    states = query, *(state.repeat_interleave(query.shape[1] // state.shape[1], 1) for state in states[1:3])
    attend = partial(scaled_dot_product_attention, is_causal=is_causal, scale=scaling)
    if (bounds := given.get("cu_seq_lens_q")) is None:
        return attend(*states).transpose(1, 2), None
    if not query.is_cuda:
        segments = (state.split(bounds.diff().tolist(), 2) for state in states)
        return torch.cat([attend(*segment) for segment in zip(*segments, strict=True)], 2).transpose(1, 2), None
    rows, longest = (state[0].transpose(0, 1) for state in states), int(given["max_length_q"])
    window = (-1, 0 if is_causal else -1)
    return varlen_attn(*rows, bounds, bounds, longest, longest, scale=scaling, window_size=window)[None], None


def padded(workload: Workload, checkpoint: Path, data: Path, workers: int) -> Iterable[Any]:
    processor = hf_processor(workload, checkpoint)
    opening = processor.tokenizer.convert_tokens_to_ids("<|im_start|>")
    header = len(processor.tokenizer.encode("<|im_start|>assistant\n"))

    def collate(records: list[dict[str, Any]]) -> dict[str, Any]:
        batch = hf_inputs(processor, records, padding=True, padding_side="right", return_tensors="pt")
        labels = torch.full_like(batch["input_ids"], vd.IGNORE_INDEX)
        for row, (ids, length) in enumerate(zip(batch["input_ids"], batch["attention_mask"].sum(1), strict=True)):
            answer = slice((ids == opening).nonzero().max() + header, length - 1)  # a record has one
            labels[row, answer] = ids[answer]
        return {**batch, "labels": labels, "use_cache": False}

    return stock_loader(workload, read_records(data), collate, workers)


def packed(size: Size, checkpoint: Path, data: Path, workers: int, model: Any) -> Iterable[Any]:
    """With an empty cache, so the pass includes building the cost table."""
    processor = vd.Processor.from_pretrained(checkpoint, **size.workload.settings)
    dataset = vd.ConversationDataset(data, processor, cache_dir=tempfile.mkdtemp(dir=data.parent))
    return vd.Loader(dataset, max_tokens=MAX_TOKENS, num_workers=workers, device=model.device, dtype=model.dtype)


def train(model: Any, optimizer: Any, batches: Iterable[Any], accumulate: int) -> Result:
    """Logits are made for the supervised tokens alone, which spares the padded batches most."""
    gc.collect()  # ends the workers of the pass before
    supervised, waited = 0, 0.0
    start = asked = perf_counter()
    for number, batch in enumerate(batches, 1):
        inputs = {key: value.to(model.device) if torch.is_tensor(value) else value for key, value in batch.items()}
        waited += perf_counter() - asked
        targets = inputs.pop("labels")[:, 1:]
        counts = targets != vd.IGNORE_INDEX
        logits = model.lm_head(model.model(**inputs).last_hidden_state[:, :-1][counts])
        (loss := cross_entropy(logits.float(), targets[counts] % logits.shape[1])).backward()
        if number % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        assert loss.isfinite()  # which also waits for the device
        supervised, asked = supervised + len(logits), perf_counter()
    return Result(supervised, asked - start, waited)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=default_workers())
    parser.add_argument("--batch-sizes", nargs="+", type=int, choices=(1, 2, 4, 8), default=[8, 4, 2, 1])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.backends.cuda.enable_cudnn_sdp(False)  # so that padded batches get FlashAttention too
    size, workers = SIZES[options.size], options.workers
    checkpoint = assets() / "checkpoints" / size.workload.checkpoint
    model = make_model(size, checkpoint, options.device)
    run = partial(train, model, torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True))

    def one_round(data: Path) -> dict[str, Result]:
        results = {f"`max_tokens={MAX_TOKENS}`": run(packed(size, checkpoint, data, workers, model), 1)}
        for count in options.batch_sizes:
            workload = replace(size.workload, device=options.device, batch_size=count)
            results[f"HF, batches of {count}"] = run(
                padded(workload, checkpoint, data, workers), SAMPLES_A_STEP // count
            )
        assert len({result.supervised for result in results.values()}) == 1, results
        return results

    with tempfile.TemporaryDirectory() as folder:
        write_mix(warm_up := Path(folder, "warm-up.jsonl"), SAMPLES_A_STEP)
        write_mix(data := Path(folder, "train.jsonl"), size.workload.records)
        one_round(warm_up)
        rounds = [one_round(data) for _ in range(options.repeats)]
    speeds = {name: statistics.median(r[name].supervised / r[name].seconds for r in rounds) for name in rounds[0]}
    _, *peers = speeds.values()
    print("| Batches | Supervised tokens/s | To the best peer | Waiting for data |\n" + "|---" * 4 + "|")
    for name, speed in speeds.items():
        waiting = statistics.median(r[name].waited / r[name].seconds for r in rounds)
        print(f"| {name} | {speed:,.0f} | {speed / max(peers):.2f}x | {waiting:.1%} |")


if __name__ == "__main__":
    main()
