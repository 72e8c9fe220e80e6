import logging

import pytest
from hypothesis import HealthCheck, settings
from support import write_jsonl, write_mixed

import vlm_data as vd
from vlm_data.demo.shapes import write_shapes
from vlm_data.demo.tiny_model import write_tiny_qwen

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
logging.getLogger("transformers").setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("vlm_data.files.user_cache_path", lambda name: tmp_path / "cache")


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A dataset and a checkpoint that need no assets."""
    folder = tmp_path_factory.mktemp("demo")
    data = write_shapes(folder, count=37)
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


@pytest.fixture
def from_file(tmp_path, tiny):
    """Records to a dataset, by way of tmp_path/train.jsonl."""
    return lambda *records, **options: vd.ConversationDataset(
        write_jsonl(tmp_path / "train.jsonl", records), tiny, **options
    )
