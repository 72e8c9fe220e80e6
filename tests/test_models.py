"""Batches through tiny random-init instances of the real model classes."""

from itertools import pairwise

import pytest
import torch
from abridged import abridged
from models import conversations, frames, processor_for, tiny_model
from support import HF_VISION, QWEN_VL, asset, chat, noise, sample_of, theirs

import vlm_data as vd


def token_kinds(processor, ids):
    return (ids == processor.image_token_id) + 2 * (ids == processor.video_token_id)


def separate_logits(name, processor, messages):
    """The model derives its own positions here, so ours are checked too."""
    inputs = dict(processor(messages))
    del inputs["position_ids"], inputs["labels"]
    if name in QWEN_VL:
        inputs["mm_token_type_ids"] = token_kinds(processor, inputs["input_ids"])
    return tiny_model(name)(**inputs).logits[0]


@pytest.fixture
def linear_attention_by_segment(monkeypatch):
    """Qwen3.5 needs CUDA kernels to respect boundaries. This runs its CPU code once a segment instead."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    convolve, recur = modeling.causal_conv1d_fn, modeling.torch_chunk_gated_delta_rule

    def convolve_each(x, *args, seq_idx=None, **kwargs):
        lengths = [x.shape[-1]] if seq_idx is None else seq_idx[0].bincount().tolist()
        plain = {key: kwargs[key] for key in ("weight", "bias", "activation") if key in kwargs}
        return torch.cat([convolve(part, *args, **plain) for part in x.split(lengths, -1)], -1)

    def recur_each(query, key, value, *, g, beta, cu_seqlens=None, **kwargs):
        if cu_seqlens is None:
            return recur(query, key, value, g=g, beta=beta, **kwargs)
        spans = [slice(*pair) for pair in pairwise(cu_seqlens.tolist())]
        plain = {"use_qk_l2norm_in_kernel": kwargs["use_qk_l2norm_in_kernel"]}
        outputs = [recur(query[:, s], key[:, s], value[:, s], g=g[:, s], beta=beta[:, s], **plain)[0] for s in spans]
        return torch.cat(outputs, 1), None

    monkeypatch.setattr(modeling, "causal_conv1d_fn", convolve_each)
    monkeypatch.setattr(modeling, "torch_chunk_gated_delta_rule", recur_each)


@torch.no_grad()
@pytest.mark.parametrize("name", [*HF_VISION, "qwen3"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_batch_gives_the_logits_of_separate_samples(request, name, packed):
    if name == "qwen3.5" and packed:
        request.getfixturevalue("linear_attention_by_segment")
    processor = processor_for(name)
    samples = [sample_of(processor, messages) for messages in conversations(name)]
    output = tiny_model(name)(**vd.Collator(processor, packed=packed)(samples))
    rows = output.logits[0].split([len(sample) for sample in samples]) if packed else output.logits
    losses = []
    for row, sample, messages in zip(rows, samples, conversations(name), strict=True):
        expected = separate_logits(name, processor, messages)
        assert (row[: len(sample)] - expected).abs().max() < 2e-4
        labels = torch.from_numpy(sample.labels[1:]).long()
        losses.append(
            torch.nn.functional.cross_entropy(expected[:-1][labels >= 0], labels[labels >= 0], reduction="none")
        )
    torch.testing.assert_close(output.loss, torch.cat(losses).mean())


@torch.no_grad()
@pytest.mark.parametrize("name", ["qwen2.5-vl", "internvl3-hf"])
def test_changing_a_sample_does_not_move_the_logits_of_the_next_in_its_row(name):
    processor = processor_for(name)
    second, collate = sample_of(processor, chat((noise(60, 60), "B?"), "B.")), vd.Collator(processor, packed=True)
    firsts = [sample_of(processor, chat((noise(60, 60, seed), "A?"), answer)) for seed, answer in [(1, "1"), (2, "2")]]
    one, other = (tiny_model(name)(**collate([first, second])).logits[0] for first in firsts)
    assert torch.equal(one[-len(second) :], other[-len(second) :]) and not torch.equal(one, other)


@pytest.mark.parametrize("name", QWEN_VL)
@pytest.mark.parametrize("number", [2, 3])
def test_positions_equal_the_models_own(name, number):
    batch = processor_for(name)(conversations(name)[number])
    sizes = {key: value for key, value in batch.items() if "grid" in key}
    kinds = token_kinds(processor_for(name), batch["input_ids"])
    expected, _ = tiny_model(name).model.get_rope_index(batch["input_ids"], mm_token_type_ids=kinds, **sizes)
    assert torch.equal(batch["position_ids"][1:], expected)
    assert batch["position_ids"][0, 0].tolist() == list(range(expected.shape[-1]))


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl", "internvl3-hf"])
@pytest.mark.parametrize("packed", [False, True])
def test_a_dummy_image_runs_the_tower_and_changes_no_loss(name, packed):
    model, processor = tiny_model(name), processor_for(name)
    samples = [sample_of(processor, chat("Q", answer)) for answer in ("A.", "A longer one.")]
    plain, dummied = (vd.Collator(processor, packed=packed, dummy_media=flag)(samples) for flag in (False, True))
    assert "pixel_values" not in plain
    model.zero_grad()
    (loss := model(**dummied).loss).backward()
    torch.testing.assert_close(loss, model(**plain).loss)
    tower = [p.grad for key, p in model.named_parameters() if "visual" in key or "vision_tower" in key]
    assert tower and all(grad is not None and not grad.any() for grad in tower)


@pytest.mark.parametrize("name", HF_VISION)
@pytest.mark.parametrize("beams", [1, 2])
def test_generate_gives_what_it_gives_from_the_hf_processor(name, beams):
    messages = chat((noise(60, 60), "What is this?"))
    hf_inputs = theirs(abridged(name)).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    outputs = [
        tiny_model(name).generate(**inputs, max_new_tokens=4, do_sample=False, num_beams=beams)
        for inputs in (processor_for(name)(messages, add_generation_prompt=True), hf_inputs)
    ]
    assert torch.equal(*outputs)
    assert processor_for(name).decode(outputs[0][:, -4:]) == theirs(abridged(name)).batch_decode(outputs[1][:, -4:])


@torch.no_grad()
@pytest.mark.parametrize("name", HF_VISION)
def test_generate_from_a_video_goes_on_as_training_would(name):
    processor, question = processor_for(name), (frames(4, fps=0.8), noise(60, 60), "What is this?")
    inputs = processor(chat(question), add_generation_prompt=True)
    output = tiny_model(name).generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    trained = tiny_model(name)(**processor(chat(question, "A"))).logits
    assert (output.logits[0] - trained[:, inputs["input_ids"].shape[1] - 1]).abs().max() < 2e-4


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("medium", ["text", noise(60, 60), frames(3)], ids=["text", "image", "video"])
def test_with_dummies_the_tower_runs_twice_and_the_loss_stays(name, packed, medium):
    model, processor, calls = tiny_model(name), processor_for(name), []
    samples = [sample_of(processor, chat((medium, "Q"), "A.")), sample_of(processor, chat("Q", "Longer. " * 99))]
    plain, dummied = (vd.Collator(processor, packed=packed, dummy_media=flag)(samples) for flag in (False, True))
    with torch.no_grad(), model.model.visual.register_forward_hook(lambda *_: calls.append(1)):
        loss = model(**dummied).loss
    assert len(calls) == 2
    torch.testing.assert_close(loss, model(**plain).loss)


def test_a_real_conversation_file_trains():
    processor = processor_for("qwen2.5-vl", max_pixels=16 * 28 * 28)
    dataset = vd.ConversationDataset(asset("data/conversations/llama_factory/mllm_demo.json"), processor)
    model = tiny_model.__wrapped__("qwen2.5-vl").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader, losses = vd.Loader(dataset, batch_size=3, num_workers=1), []
    for _ in range(3):
        for batch in loader:
            (loss := model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert sum(losses[-2:]) < sum(losses[:2]) - 1
