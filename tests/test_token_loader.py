"""Windows through a Loader, alone and among conversations, into real model classes."""

import json

import pytest
import torch
from abridged import KEPT, abridged
from models import conversations, processor_for, tiny_model
from support import PROSE, all_ranks, assert_same_batch, ours, records_in
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

import vlm_data as vd

DOCUMENTS = [*PROSE.split(". "), "A", "B"]


@pytest.fixture
def windows(demo):
    bare = demo / "model/tokenizer.json"
    return lambda **options: vd.TokenDataset(DOCUMENTS, bare, 16, 6, eos_token="<|im_end|>", **options)


def expected_loss(model, dataset):
    inputs, targets = dataset.get_batch(0, len(dataset))
    return cross_entropy(model(input_ids=inputs).logits.flatten(0, 1), targets.flatten())


@torch.no_grad()
@pytest.mark.parametrize("name", ["qwen3", "qwen2.5-vl", "qwen3-vl", "internvl3-hf"])
@pytest.mark.parametrize("size", [{"batch_size": 9}, {"max_tokens": 400}, {"batch_size": 9, "dummy_media": True}])
def test_the_loss_is_the_cross_entropy_of_inputs_against_targets(name, size):
    dataset = vd.TokenDataset(PROSE[:130], processor_for(name), 12, 5, score_once=name == "qwen3")
    (batch,) = vd.Loader(dataset, **size)
    output = tiny_model(name)(**batch)
    torch.testing.assert_close(output.loss, expected_loss(tiny_model(name), dataset))
    torch.testing.assert_close(vd.batch_loss(output.logits, batch), output.loss)
    assert ("pixel_values" in batch) == ("dummy_media" in size and name != "qwen3")


@pytest.mark.parametrize("score_once", [False, True])
def test_the_quick_path_gives_what_the_general_one_gives(windows, score_once):
    dataset = windows(score_once=score_once)
    halves = vd.Mixture([Subset(dataset, range(4)), Subset(dataset, range(4, len(dataset)))])
    loaders = [vd.Loader(data, batch_size=5, shuffle=False) for data in (dataset, halves)]
    for number, (quick, general) in enumerate(zip(*loaders, strict=True)):
        assert general.pop("attention_mask").all() and (general.pop("position_ids") == torch.arange(16)).all()
        assert_same_batch(quick, general)
        assert [origin._replace(source=0) for origin in general.origins] == quick.origins
        inputs, targets = dataset.get_batch(5 * number, 5 * number + 5)
        assert torch.equal(quick["input_ids"], inputs) and torch.equal(quick["shift_labels"], targets)
        assert torch.equal(quick["labels"][:, 1:], targets[:, :-1])


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("size", [{"batch_size": 4}, {"max_tokens": 50, "pad_rows": True}])
def test_ranks_share_the_windows_and_the_count_of_targets(windows, world_size, size):
    dataset = windows(score_once=True)
    passes = [list(loader) for loader in all_ranks(dataset, world_size, accumulate=2, **size)]
    assert sorted(record for batches in passes for record in records_in(batches)) == list(range(len(dataset)))
    counts = [sum(int((batch["shift_labels"] >= 0).sum()) for batch in step) for step in zip(*passes, strict=True)]
    assert sum(counts) == 16 + 6 * (len(dataset) - 1)
    for step, batch in enumerate(passes[0]):
        assert batch.num_items_in_batch == sum(counts[step // 2 * 2 :][:2]) / (2 * world_size)


@pytest.mark.parametrize("context", [None, "spawn"])
def test_a_position_is_restored_on_a_copy_of_the_file_and_refused_on_other_windows(tmp_path, tiny, context):
    for name, text in {"a": PROSE, "copy": PROSE, "other": PROSE[::-1]}.items():
        (tmp_path / name).write_text(text)

    def loader(name, stride=5, **options):
        return vd.Loader(vd.TokenDataset.from_files(tmp_path / name, tiny, 8, stride), batch_size=3, **options)

    batches = iter(first := loader("a"))
    next(batches)
    state = json.loads(json.dumps(first.state_dict()))
    second = loader("copy", num_workers=1, multiprocessing_context=context)
    second.load_state_dict(state)
    for resumed, expected in zip(second, batches, strict=True):
        assert_same_batch(resumed, expected)
    for other, cause in [(loader("other"), "data is"), (loader("a", 4), "stride is")]:
        with pytest.raises(ValueError, match=cause):
            other.load_state_dict(state)


@torch.no_grad()
@pytest.mark.parametrize("name", ["qwen3", "qwen2.5-vl", "qwen3-vl", "internvl3-hf"])
@pytest.mark.parametrize("size", [{"batch_size": 9}, {"max_tokens": 2000}])
@pytest.mark.parametrize("isolate", [False, True])
def test_among_conversations_each_sample_has_the_loss_that_it_has_alone(name, size, isolate):
    model, processor = tiny_model(name), processor_for(name)
    chats = conversations(name)[:2]
    text = vd.TokenDataset(DOCUMENTS[-4:], processor, 14, 14, isolate_documents=isolate)
    mixture = vd.Mixture({"text": text, "chat": vd.ConversationDataset([{"messages": m} for m in chats], processor)})
    (batch,) = vd.Loader(mixture, num_workers=0, **size)
    output = model(**batch)
    losses = vd.token_losses(output.logits, batch)
    torch.testing.assert_close(output.loss, losses.sum() / (batch["shift_labels"] >= 0).sum())
    for origin in batch.origins:
        if origin.source == "chat":
            alone = processor(chats[origin.record])
            expected = vd.token_losses(model(**alone).logits, alone).sum()
        else:
            inputs, targets = text[origin.record]
            documents = (
                inputs.tensor_split((inputs[:-1] == text.document_ends[0]).nonzero()[:, 0] + 1) if isolate else [inputs]
            )
            logits = torch.cat([model(input_ids=ids[None]).logits[0] for ids in documents])
            expected = cross_entropy(logits, targets, reduction="sum")
        torch.testing.assert_close(losses[origin.row, slice(*origin.span)].sum(), expected)


@torch.no_grad()
@pytest.mark.parametrize("name", ["gpt2", "qwen2.5-vl"])
def test_a_document_does_not_see_the_one_before(name):
    """A vision model leaks with plain positions, so its folder must be enough to get it its own."""
    folder = abridged("qwen3" if name == "gpt2" else name)
    config = GPT2Config(vocab_size=2 * KEPT, n_embd=16, n_layer=1, n_head=2)
    model = AutoModelForCausalLM.from_config(config).eval() if name == "gpt2" else tiny_model(name)
    hf, logits = AutoTokenizer.from_pretrained(folder), []
    for first in ("a b c", "d e f"):
        dataset = vd.TokenDataset([first, PROSE[:90]], hf, 8, 2, isolate_documents=True)
        batch = next(iter(vd.Loader(dataset, batch_size=3, shuffle=False)))
        logits.append(model(**batch).logits[0])
    assert batch["cu_seq_lens_q"].tolist() == [0, 4, 8, 10, 16, 24] and "attention_mask" not in batch
    assert torch.equal(logits[0][4:], logits[1][4:]) and not torch.equal(logits[0][3], logits[1][3])


def test_a_mixture_weighs_windows_against_conversations(windows, mixed):
    mixture = vd.Mixture([windows(), mixed], [1, 3], by="tokens", epoch_size=200)
    tokens = [0, 0]
    for batch in (batch for loader in all_ranks(mixture, 2, max_tokens=400) for batch in loader):
        assert "shift_labels" in batch and "pixel_values" in batch
        for origin in batch.origins:
            tokens[origin.source] += origin.span[1] - origin.span[0]
    assert tokens[0] / sum(tokens) == pytest.approx(0.25, abs=0.02)


def test_a_model_that_takes_no_extra_keys_gets_its_targets_as_an_attribute():
    dataset = vd.TokenDataset(PROSE, ours("internvl2-original"), 8, 8)
    batch = next(iter(vd.Loader(dataset, batch_size=2, shuffle=False))).to("cpu")
    assert "shift_labels" not in batch and "image_flags" in batch
    logits = torch.randn(2, 8, dataset.vocabulary.size)
    expected = cross_entropy(logits.flatten(0, 1), dataset.get_batch(0, 2)[1].flatten())
    torch.testing.assert_close(vd.batch_loss(logits, batch), expected)


def test_what_cannot_work_is_refused(windows, mixed, tiny):
    with pytest.raises(ValueError, match="A window has 16 tokens, and max_tokens leaves 15"):
        len(vd.Loader(windows(), max_tokens=15))
    placeholder = vd.TokenDataset("Some <|image_pad|> in a text", tiny, 4, 4)
    with pytest.raises(vd.DataError, match="image or video placeholder"):
        list(vd.Loader(vd.Mixture([placeholder, mixed]), batch_size=4, num_workers=0))
    with pytest.raises(ValueError, match="another vocabulary"):
        vd.Mixture([vd.TokenDataset(PROSE, ours("qwen3"), 8, 8), mixed])
