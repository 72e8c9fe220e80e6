"""Single calls beside Hugging Face's, the time to a first batch, and how time grows with the input.

VLM_DATA_ASSETS=... python benchmarks/calls.py [calls] [start] [growth]
"""

import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import Any

from footage import Footage
from pictures import Pictures
from pipelines import hf_inputs, image_paths, open_image
from stock import hf_processor, read_records
from workloads import WORKLOADS, Workload, assets, write_records

import vlm_data as vd

ROUNDS = 3
CALLS = {  # a workload, and the records in a round
    "thumbnails": 200,
    "photos": 31,
    "photos-internvl": 12,
    "webp": 31,
    "documents": 14,
    "50-megapixels": 2,
    "30-images": 1,
    "text": 300,
    "100-turns": 20,
    "chinese": 300,
}
_OPENING = "import sys; checkpoint, data = sys.argv[1:]"
STARTS = {
    "`import`, with the transform": (
        "from transformers import Qwen2VLImageProcessor",
        "from vlm_data import QwenPatchify",
    ),
    "The first batch of photos": (
        "import json, transformers; processor = transformers.AutoProcessor.from_pretrained(checkpoint)\n"
        "chats = [json.loads(line)['messages'] for line, _ in zip(open(data), range(8))]\n"
        "processor.apply_chat_template(chats, tokenize=True, return_dict=True, return_tensors='pt', "
        "processor_kwargs={'padding': True})",
        "import vlm_data as vd; dataset = vd.ConversationDataset(data, vd.Processor.from_pretrained(checkpoint))\n"
        "next(iter(vd.Loader(dataset, batch_size=8)))",
    ),
}
_TEXT, _PHOTOS = WORKLOADS["text"], WORKLOADS["photos"]
GROWTH: dict[str, Callable[[int], Workload]] = {  # from a factor of 1 or 10
    "Records, from 1,000": lambda n: replace(_TEXT, records=1000 * n),
    "Turns, from 200": lambda n: replace(_TEXT, records=16, exchanges=(100 * n, 100 * n)),
    "Turns under Qwen3's template": lambda n: replace(
        _TEXT, checkpoint="qwen3", records=16, exchanges=(20 * n, 20 * n)
    ),
    "Sentences in an answer, from 100": lambda n: replace(_TEXT, records=32, sentences=(100 * n, 100 * n)),
    "Images in a record, from 6": lambda n: replace(_PHOTOS, records=4, batch_size=1, images_each=6 * n),
    "Megapixels, from 5": lambda n: replace(_PHOTOS, records=4, images=Pictures("large", 5_000_000 * n, ".jpg", 4)),
    "Seconds of video, from 6": lambda n: replace(
        WORKLOADS["video-360p"], records=2, footage=Footage("h264", 1, 6 * n)
    ),
}
_numbers = count()


def opened(workload: Workload, folder: Path) -> tuple[Path, Path]:
    write_records(workload, data := folder / f"{next(_numbers)}.jsonl")
    return assets() / "checkpoints" / workload.checkpoint, data


def seconds(function: Callable[[Any], object], inputs: Iterable[Any]) -> float:
    start = perf_counter()
    for one in inputs:
        function(one)
    return perf_counter() - start


def compare(theirs: Callable[[Any], object], ours: Callable[[Any], object], inputs: list[Any]) -> str:
    """Each round has inputs of its own, and the first only warms up."""
    parts = [inputs[number :: ROUNDS + 1] for number in range(ROUNDS + 1)]
    _, *rounds = [[seconds(way, part) * 1000 / len(part) for way in (theirs, ours)] for part in parts]
    peer, own = map(statistics.median, zip(*rounds, strict=True))
    return f"{peer:,.2f} | {own:,.2f} | {statistics.median(a / b for a, b in rounds):.1f}x"


def calls(folder: Path) -> None:
    print("| Input | HF processor, ms | `processor(messages)` | Ratio | HF image processor | Transform | Ratio |")
    print("|---" * 7 + "|")
    for name, records in CALLS.items():
        workload = replace(WORKLOADS[name], records=records * (ROUNDS + 1))
        print(f"| {name} | {_calls(workload, *opened(workload, folder))} |", flush=True)


def _calls(workload: Workload, checkpoint: Path, data: Path) -> str:
    theirs, ours = hf_processor(workload, checkpoint), vd.Processor.from_pretrained(checkpoint, **workload.settings)
    records = read_records(data)
    whole = compare(
        lambda one: hf_inputs(theirs, [one], return_tensors="pt"), lambda one: ours(one["messages"]), records
    )
    if not workload.images or workload.images_each > 1:
        return f"{whole} | | |"
    tiles = {"crop_to_patches": True} if "internvl" in workload.checkpoint else {}
    transform = partial(theirs.image_processor, return_tensors="pt", **tiles)
    paths = [path for record in records for path in image_paths(record)]
    return f"{whole} | {compare(lambda path: transform(open_image(path)), ours.transform, paths)}"


def start(folder: Path) -> None:
    print("| From starting Python to | HF, ms | Ours | Ratio |\n" + "|---" * 4 + "|")
    arguments = opened(_PHOTOS, folder)

    def run(program: str, _: object) -> None:
        subprocess.run([sys.executable, "-W", "ignore", "-c", f"{_OPENING}\n{program}", *arguments], check=True)

    for name, programs in STARTS.items():
        print(f"| {name} | {compare(*(partial(run, program) for program in programs), [None] * (ROUNDS + 1))} |")


def growth(folder: Path) -> None:
    print("| Ten times the | Seconds | Then | Ratio |\n" + "|---" * 4 + "|")
    for name, make in GROWTH.items():
        processor = vd.Processor.from_pretrained(assets() / "checkpoints" / make(1).checkpoint, **make(1).settings)
        passes = [partial(_whole_pass, processor, opened(make(n), folder)[1], make(n).batch_size) for n in (1, 10)]
        rounds = [[one() for one in passes] for _ in range(ROUNDS)]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {small:.3f} | {large:.3f} | {large / small:.1f}x |", flush=True)


def _whole_pass(processor: vd.Processor, data: Path, batch_size: int) -> float:
    start = perf_counter()
    dataset = vd.ConversationDataset(data, processor, max_length=10**7, cache_dir=tempfile.mkdtemp(dir=data.parent))
    for _ in vd.Loader(dataset, batch_size=batch_size, num_workers=0):
        pass
    return perf_counter() - start


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as temporary:
        for part in (calls, start, growth):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(Path(temporary))
