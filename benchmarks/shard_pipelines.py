"""The contenders for one shuffled pass over shards. Each returns what opens the data and gives its batches."""

import io
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pipelines import hf_inputs
from stock import hf_processor, stock_loader, with_labels
from workloads import Workload

type Opener = Callable[[], Iterable[Any]]

SHUFFLE_BUFFER = 1000


def ours(workload: Workload, checkpoint: Path, data: str, workers: int, cache: str, **options: Any) -> Opener:
    import vlm_data as vd

    processor, dataset_of, loader_of = (
        vd.Processor.from_pretrained(checkpoint, **workload.settings),
        vd.ConversationDataset,
        vd.Loader,
    )
    options = options if "max_tokens" in options else {"batch_size": workload.batch_size, **options}
    return lambda: loader_of(dataset_of(data, processor, cache_dir=cache), num_workers=workers, **options)


def stream(workload: Workload, checkpoint: Path, data: str, workers: int, cache: str) -> Opener:
    import vlm_data as vd

    processor, samples = vd.Processor.from_pretrained(checkpoint, **workload.settings), _shuffled_samples(data)
    loader = vd.StreamLoader(samples, processor, batch_size=workload.batch_size, num_workers=workers)
    return lambda: loader


def webdataset_hf(workload: Workload, checkpoint: Path, data: str, workers: int, cache: str) -> Opener:
    collate, samples = _hf_collate(workload, checkpoint), _shuffled_samples(data)
    return lambda: stock_loader(workload, samples, collate, workers)


def energon_hf(workload: Workload, checkpoint: Path, data: str, workers: int, cache: str) -> Opener:
    from megatron import energon

    collate = _hf_collate(workload, checkpoint)

    @energon.edataclass
    class Raw(energon.Sample):
        members: dict[str, Any]

    @energon.stateless
    def cook(sample: dict[str, Any]) -> Raw:
        return Raw(**energon.basic_sample_keys(sample), members=sample)

    class Encoder(energon.TaskEncoder):
        cookers, decoder = [energon.Cooker(cook)], None

        @energon.stateless
        def batch(self, samples: list[Raw]) -> dict[str, Any]:
            return collate([sample.members for sample in samples])

    config = energon.WorkerConfig(rank=0, world_size=1, num_workers=workers)
    options = {"shuffle_buffer_size": SHUFFLE_BUFFER, "max_samples_per_sequence": 100, "repeat": False}
    dataset = energon.get_train_dataset(
        data, worker_config=config, batch_size=workload.batch_size, task_encoder=Encoder(), **options
    )
    return lambda: energon.get_loader(dataset)


def _shuffled_samples(folder: str) -> Any:
    import webdataset

    tars = sorted(map(str, Path(folder).glob("*.tar")))
    return webdataset.WebDataset(tars, shardshuffle=len(tars), empty_check=False).shuffle(SHUFFLE_BUFFER)


def _hf_collate(workload: Workload, checkpoint: Path) -> Callable[[list[dict[str, Any]]], dict[str, Any]]:
    processor = hf_processor(workload, checkpoint)

    def record(sample: dict[str, Any]) -> dict[str, Any]:
        fields = json.loads(sample["json"])
        if workload.images:
            image = fields["messages"][0]["content"][0]
            image["image"] = io.BytesIO(sample[image["image"]])
        return fields

    def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
        records = list(map(record, samples))
        return with_labels(hf_inputs(processor, records, padding=True, padding_side="right", return_tensors="pt"))

    return collate
