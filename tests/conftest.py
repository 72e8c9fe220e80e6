import gc
import logging
import multiprocessing
import random

import pytest
import torch
from clips import write_clip
from hypothesis import HealthCheck, settings
from support import MEDIA_RECORDS, chat, noise, video, write_jsonl, write_mixed

import vlm_data as vd
from vlm_data.demo.shapes import write_shapes
from vlm_data.demo.tiny_model import write_tiny_qwen

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
logging.getLogger("transformers").setLevel(logging.ERROR)
if "fork" in multiprocessing.get_all_start_methods():
    multiprocessing.set_start_method("fork", force=True)  # other ways take seconds a worker, and have their own tests


def pytest_collection_modifyitems(items):
    """The long files go first, so that both test processes end at about the same time."""
    items.sort(key=lambda item: item.path.name not in ("test_programs.py", "test_trainers.py"))


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks the imported libraries


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_data.files.user_cache_path", lambda name: tmp_path / "cache")


@pytest.fixture(autouse=True)
def same_random_weights():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A dataset and a checkpoint that need no assets."""
    folder = tmp_path_factory.mktemp("demo")
    data = write_shapes(folder, count=37)
    torch.manual_seed(0)
    write_tiny_qwen(folder / "model", [data.read_text()])
    return folder


@pytest.fixture(scope="session")
def tiny(demo):
    return vd.Processor.from_pretrained(demo / "model")


@pytest.fixture
def shapes(demo, tiny):
    return vd.ConversationDataset(demo / "train.jsonl", tiny)


@pytest.fixture(scope="session")
def mixed_file(tmp_path_factory):
    return write_mixed(tmp_path_factory.mktemp("mixed"), 61)


@pytest.fixture
def mixed(mixed_file, tiny):
    """Text and image conversations of very different lengths."""
    return vd.ConversationDataset(mixed_file, tiny)


@pytest.fixture(scope="session")
def media_file(tmp_path_factory):
    """Text, an image, a video or both, with answers of very different lengths."""
    folder, chance, records = tmp_path_factory.mktemp("media"), random.Random(0), []
    write_clip(folder / "clip.mp4", frames=30)
    noise(90, 60).save(folder / "image.png")
    image, clip = {"type": "image", "image": "image.png"}, video("clip.mp4", min_pixels=56 * 56, max_pixels=56 * 84)
    for number in range(MEDIA_RECORDS):
        media = [(), (), (image,), (clip,), (clip, image)][number % 5]
        answer = "The shape is red. " * chance.choice([1, 1, 2, 5, 12]) + str(number)
        records.append({"messages": chat((*media, "What is it?"), answer)})
    return write_jsonl(folder / "train.jsonl", records)


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps its settings in the process."""
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def from_file(tmp_path, tiny):
    """Records to a dataset, by way of tmp_path/train.jsonl."""
    return lambda *records, **options: vd.ConversationDataset(
        write_jsonl(tmp_path / "train.jsonl", records), tiny, **options
    )
