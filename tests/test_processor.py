"""Loading checkpoints."""

import json
import pickle

import pytest
import torch
from abridged import abridged
from support import CHECKPOINTS, HF_VISION, assert_same_batch, asset, chat, edited_checkpoint, noise, ours, theirs
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

import vlm_data as vd

MESSAGES = chat((noise(300, 200), "Q"), "A")


@pytest.mark.parametrize("name", HF_VISION)
def test_from_hf_and_a_resaved_checkpoint_equal_from_pretrained(tmp_path, name):
    folder = abridged(name)
    theirs(folder).save_pretrained(tmp_path)
    AutoConfig.from_pretrained(folder).save_pretrained(tmp_path)
    for processor in (vd.Processor.from_hf(theirs(folder)), vd.Processor.from_pretrained(tmp_path)):
        assert_same_batch(processor(MESSAGES), ours(folder)(MESSAGES))
        assert processor.context_length == ours(folder).context_length
        assert processor.identity() == ours(folder).identity()  # or a run could not resume from its own checkpoint


@pytest.mark.parametrize(
    ("name", "length"), list(zip(CHECKPOINTS, [32768, 128000, 262144, 262144, 32768, 32768, 40960], strict=True))
)
def test_the_context_length_is_the_language_models(name, length):
    assert ours(name).context_length == length


def test_from_hf_keeps_added_tokens_and_settings_and_changes_nothing(demo):
    hf = AutoProcessor.from_pretrained(demo / "model", max_pixels=6 * 784)
    hf.tokenizer.add_tokens(["<obj>"])
    hf.tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_seg|>"]})
    hf.chat_template = "Hello." + hf.chat_template
    before = hf.tokenizer.backend_tokenizer.to_str()
    processor = vd.Processor.from_hf(hf)
    batch = processor(chat((noise(300, 200), "Q"), "<obj><|im_seg|>"))
    added = hf.tokenizer.convert_tokens_to_ids(["<obj>", "<|im_seg|>", "<|im_end|>"])
    assert batch["labels"][batch["labels"] >= 0].tolist() == added
    assert batch["image_grid_thw"].tolist() == [[1, 4, 6]]
    assert processor.decode(batch["input_ids"][0]).startswith("Hello.")
    assert hf.tokenizer.backend_tokenizer.to_str() == before


def test_from_hf_keeps_tiling_switched_off():
    processor = vd.Processor.from_hf(theirs(abridged("internvl3-hf"), crop_to_patches=False))
    assert len(processor(chat((noise(640, 480), "Q"), "A"))["pixel_values"]) == 1


def test_from_hf_works_without_the_files(demo, tiny):
    hf = AutoProcessor.from_pretrained(demo / "model")
    hf.tokenizer.name_or_path = ""
    assert_same_batch(vd.Processor.from_hf(hf)(MESSAGES), tiny(MESSAGES))


@pytest.mark.parametrize("name", ["qwen3", "qwen2.5-vl", "internvl2-original"])
def test_from_hf_takes_a_bare_tokenizer(name):
    folder = asset(f"checkpoints/{name}") if name == "internvl2-original" else abridged(name)
    processor = vd.Processor.from_hf(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    messages = chat("Q", "A") if name == "qwen3" else MESSAGES
    assert_same_batch(processor(messages), ours(name if name == "internvl2-original" else folder)(messages))


def test_smollm2_from_the_hub_equals_its_tokenizer():
    asset(".")  # only the full suite may use the network
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        hf = AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("the hub cannot be reached")
    messages = chat("What is 12+3?", "15", "Thanks", " Welcome.")
    for processor in (vd.Processor.from_pretrained(name), vd.Processor.from_hf(hf)):
        batch = processor(messages)
        assert batch["input_ids"][0].tolist() == hf.apply_chat_template(messages, return_dict=True)["input_ids"]
        assert processor.decode(batch["labels"][0], skip_special_tokens=False) == "15<|im_end|> Welcome.<|im_end|>"
        assert processor.context_length == 8192


def test_a_later_qwen_with_the_same_processor_is_served(tmp_path, demo, tiny):
    folder = edited_checkpoint(demo / "model", tmp_path, model_type="qwen9_moe")
    assert_same_batch(vd.Processor.from_pretrained(folder)(MESSAGES), tiny(MESSAGES))


@pytest.mark.parametrize("model_type", ["llava", "glm4v", "gemma3"])
def test_another_vision_model_is_refused_by_name(tmp_path, demo, model_type):
    with pytest.raises(ValueError, match=model_type):
        vd.Processor.from_pretrained(edited_checkpoint(demo / "model", tmp_path, model_type=model_type))
    for file in tmp_path.iterdir():
        file.unlink()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "vision_config": {"depth": 2}}))
    with pytest.raises(ValueError, match=model_type):
        vd.Processor.from_pretrained(tmp_path)


def test_remote_code_never_runs(tmp_path, demo, tiny):
    edited_checkpoint(demo / "model", tmp_path, auto_map={"AutoConfig": "evil.Config"})
    edited_checkpoint(
        tmp_path,
        folder := tmp_path.with_name("remote"),
        "tokenizer_config.json",
        auto_map={"AutoTokenizer": ["evil.T", "evil.T"]},
    )
    for checkpoint in (tmp_path, folder):
        (checkpoint / "evil.py").write_text("raise SystemExit('remote code ran')")
        assert_same_batch(vd.Processor.from_pretrained(checkpoint)(MESSAGES), tiny(MESSAGES))


@pytest.mark.parametrize(
    "escape",
    [
        "messages.__class__.__mro__",
        "messages[0].__class__.__name__",
        "'{0.__class__.__mro__}'.format(messages)",
        "messages.append(1)",
    ],
)
def test_a_template_stays_in_its_sandbox(demo, escape):
    template = (demo / "model/chat_template.jinja").read_text() + f"{{{{ {escape} }}}}"
    for _ in range(2):  # the second time, any remembered check would be used
        with pytest.raises(ValueError, match="unsafe"):
            vd.Processor.from_pretrained(demo / "model", chat_template=template)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2.5-vl", {"max_tiles": 4}),
        ("qwen2.5-vl", {"max_pixel": 4}),
        ("qwen2.5-vl", {"max_pixels": 0}),
        ("qwen2.5-vl", {"min_pixels": 9000, "max_pixels": 4000}),
        ("internvl3-hf", {"max_pixels": 4000}),
        ("internvl3-hf", {"min_tiles": 13}),
        ("qwen3", {"max_pixels": 4000}),
    ],
)
def test_a_setting_that_cannot_apply_raises(name, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ours(name, **settings)


def test_tile_limits_given_at_load_take_effect():
    assert len(ours(abridged("internvl3-hf"), max_tiles=6)(chat((noise(640, 480), "Q"), "A"))["pixel_values"]) == 7


def test_a_language_model_saved_beside_processor_files_is_text_only(tmp_path, demo):
    assert (
        vd.Processor.from_pretrained(edited_checkpoint(demo / "model", tmp_path, model_type="qwen3_5_text")).transform
        is None
    )


def test_hf_idioms_work_on_the_result(tiny):
    inputs = tiny(MESSAGES).to(torch.bfloat16)
    assert (inputs.pixel_values.dtype, inputs.input_ids.dtype) == (torch.bfloat16, torch.int64)
    assert tiny.decode([inputs.labels[0], inputs.labels[0, :1]]) == ["A", ""]
    assert "labels" not in tiny(chat("No answer yet"))


def test_a_processor_survives_pickling(tiny):
    assert_same_batch(pickle.loads(pickle.dumps(tiny))(MESSAGES), tiny(MESSAGES))
