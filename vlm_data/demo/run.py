"""The demo's training run, and what it prints."""

import json
import time
from itertools import chain, islice, repeat
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.progress import Progress

from vlm_data.datasets import ConversationDataset
from vlm_data.demo.shapes import texts_in, write_shapes
from vlm_data.demo.tiny_model import write_tiny_qwen
from vlm_data.loader import Loader
from vlm_data.processor import Processor

_MOST_SECONDS = 40
_REPORTS = 6


def run_demo(folder: Path, steps: int) -> None:
    console = Console(highlight=False, markup=False)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is too small to gain from more
    data = write_shapes(folder)
    records = [json.loads(line) for line in data.read_text("utf-8").splitlines()]
    model = write_tiny_qwen(folder / "model", texts_in(data))
    console.print(f"Made {len(records)} conversations and a Qwen2.5-VL of {model.num_parameters():,} parameters.")

    processor = Processor.from_pretrained(folder / "model")
    loader = Loader(ConversationDataset(data, processor), batch_size=16, num_workers=1)
    losses = _train(model, loader, steps, console)
    model.save_pretrained(folder / "model")
    console.print(f"The loss went from {losses[0]:.2f} to {fmean(losses[-10:]):.2f} in {len(losses)} steps.")

    start = time.perf_counter()
    samples = sum(len(batch.origins) for batch in loader)
    console.print(f"The loader alone, with one worker: {samples / (time.perf_counter() - start):,.0f} samples/s.")

    question = [{"role": "user", "content": "<image>Describe the picture."}]
    inputs = processor(question, images=[folder / records[0]["images"][0]], add_generation_prompt=True)
    output = model.eval().generate(**inputs, max_new_tokens=12, do_sample=False)
    console.print(
        f"Asked about {records[0]['images'][0]}: {processor.decode(output[0, inputs['input_ids'].shape[1] :])}"
    )


def _train(model: Any, loader: Loader, steps: int, console: Console) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    deadline = time.monotonic() + _MOST_SECONDS
    losses: list[float] = []
    batches = islice(chain.from_iterable(repeat(loader)), steps)
    with Progress(console=console, auto_refresh=False) as progress:  # no thread of its own while workers fork
        task = progress.add_task("Training", total=steps)
        for step, batch in enumerate(batches, 1):
            loss = model(**batch).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            progress.update(task, advance=1, refresh=True)
            if step == 1 or step % max(1, steps // _REPORTS) == 0:
                console.print(f"step {step:4}  loss {fmean(losses[-10:]):.3f}")
            if time.monotonic() > deadline:
                break
    return losses
