"""Which tokens are trained, and how much each weighs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import frames, processor_for, tiny_model
from support import PROSE, VISION, all_ranks, chat, noise, sample_of, text_of, trained, turn
from transformers import AutoModelForImageTextToText, TrainingArguments

import vlm_data as vd
from vlm_data.integrations.trainer import Trainer

POWERS = {"token": 0, "sqrt": 0.5, "sample": 1}  # InternVL's weights are 1, 1 / sqrt(n) and 1 / n


def weighted(*weights, key="weight"):
    answers = [{**turn("assistant", "It is red. " * n + str(n)), key: weight} for n, weight in enumerate(weights)]
    return [message for answer in answers for message in (turn("user", "Q"), answer)]


@given(st.lists(st.booleans(), min_size=1, max_size=5).filter(any), st.sampled_from(["weight", "loss", "loss_weight"]))
def test_a_switch_takes_an_answers_labels_and_leaves_its_text(tiny, switches, key):
    whole = sample_of(tiny, weighted(*[1] * len(switches)))
    sample = sample_of(tiny, weighted(*(switch if key == "loss" else int(switch) for switch in switches), key=key))
    assert sample.input_ids.tolist() == whole.input_ids.tolist()
    assert trained(tiny, sample) == [text for text, is_on in zip(trained(tiny, whole), switches, strict=True) if is_on]


def test_fitting_never_leaves_only_an_answer_that_is_not_trained(tiny):
    messages = weighted(0, 1, 0, 1)
    assert trained(tiny, sample_of(tiny, messages, max_length=len(sample_of(tiny, messages)) - 1)) == [
        "It is red. 1<|im_end|>"
    ]
    with pytest.raises(vd.DataError, match="the prompt alone fills it"):
        sample_of(tiny, messages, max_length=len(sample_of(tiny, weighted(1))))


def test_a_weight_is_never_ignored(tiny, from_file):
    with pytest.raises(vd.DataError, match=r":1: it has the weight 0\.5, which would be ignored"):
        from_file({"messages": weighted(1, 0.5)})[0]
    with pytest.raises(vd.DataError, match="the weight 2,"):
        from_file({"messages": chat("Q", "A"), "weight": "2"})[0]
    with pytest.raises(vd.DataError, match="would be ignored"):
        tiny(weighted(0.5))
    with pytest.raises(vd.DataError, match='train_on="all" would ignore'):
        sample_of(tiny, weighted(0, 1), train_on="all")
    sources = [from_file({"messages": chat("Q", "A")}, loss_weighting=weighting) for weighting in (None, "sqrt")]
    with pytest.raises(ValueError, match="one loss_weighting"):
        vd.Mixture(sources)


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3"])
def test_an_answer_in_several_messages_has_a_weight_for_each(name):
    processor, texts = processor_for(name), {"<think>\nHm.\n</think>\n\n": 0.5, "Skip this,": 0, " not that.": 2}
    answers = [{**turn("assistant", text), "loss_scale": weight} for text, weight in texts.items()]
    sample = sample_of(processor, [turn("user", "Q"), *answers], loss_weighting="token")
    assert sample.input_ids.tolist() == sample_of(processor, chat("Q", "".join(texts))).input_ids.tolist()
    batch = vd.Collator(processor)([sample])
    found = [text_of(processor, batch.input_ids[batch.loss_weights == weight]).strip() for weight in (0.5, 2)]
    assert (
        found == ["<think>\nHm.\n</think>", "not that.<|im_end|>"] == list(map(str.strip, trained(processor, sample)))
    )


def weighted_records():
    with_image = chat((noise(90, 60), "What?"), "Noise, " * 9)
    return [
        {"messages": messages}
        for messages in (weighted(1, 0.25, 2), with_image, weighted(0, 3), weighted(1), weighted(1, 1))
    ]


def expected_loss(model, processor, weighting):
    """From the model's own loss of each answer alone."""
    total = count = 0
    for record in weighted_records():
        messages, parts = record["messages"], []
        for place in range(1, len(messages), 2):
            if weight := messages[place].get("weight", 1):
                batch = processor([{**message, "weight": int(at == place)} for at, message in enumerate(messages)])
                parts.append((weight * model(**batch).loss * batch.supervised, batch.supervised))
        tokens = sum(tokens for _, tokens in parts)
        total += sum(loss for loss, _ in parts) / tokens ** POWERS[weighting]
        count += tokens / tokens ** POWERS[weighting]
    return float(total / count)


@torch.no_grad()
@pytest.mark.parametrize("weighting", POWERS)
def test_the_weighted_loss_is_the_same_however_it_is_batched(weighting):
    model, processor = tiny_model("qwen2.5-vl"), processor_for("qwen2.5-vl")
    dataset = vd.ConversationDataset(weighted_records(), processor, loss_weighting=weighting)
    expected = expected_loss(model, processor, weighting)
    ways = [[[vd.Collator(processor, packed=packed)(list(dataset))]] for packed in (False, True)]
    ways += [all_ranks(dataset, 1, batch_size=2, accumulate=3), all_ranks(dataset, 2, max_tokens=140, accumulate=4)]
    for ranks, accumulate in zip(ways, [1, 1, 3, 4], strict=True):
        outputs = [(model(**batch), batch.to("cpu")) for loader in ranks for batch in loader]
        assert all(output.loss is None for output, _ in outputs)
        loss = sum(vd.batch_loss(output.logits, batch) for output, batch in outputs) / accumulate / len(ranks)
        assert float(loss) == pytest.approx(expected, rel=1e-5)


@torch.no_grad()
def test_windows_of_text_beside_weighted_turns_weigh_one(tiny):
    chats = vd.ConversationDataset([{"messages": weighted(0.5)}], tiny, loss_weighting="token")
    batch = next(
        iter(vd.Loader(vd.Mixture([chats, vd.TokenDataset(PROSE, tiny, 60, 999)]), max_tokens=256, num_workers=0))
    )
    assert not {"labels", "shift_labels", "num_items_in_batch"} & batch.keys()
    assert torch.equal(batch.loss_weights > 0, batch.shift_labels != vd.IGNORE_INDEX)
    assert batch.loss_weights.sum() == 60 + 0.5 * (batch.supervised - 60)


def test_our_trainer_applies_the_weights(demo, tiny, tmp_path, fresh_accelerate):
    model = AutoModelForImageTextToText.from_pretrained(demo / "model")
    with torch.no_grad():
        expected = expected_loss(model, tiny, "sqrt")
    dataset = vd.ConversationDataset(weighted_records(), tiny, loss_weighting="sqrt")
    sizes = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
    args = TrainingArguments(tmp_path, use_cpu=True, max_steps=1, save_strategy="no", **sizes)
    trainer = Trainer(model, args, train_dataset=dataset, eval_dataset=dataset)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", VISION[1:])
def test_a_document_is_trained_whole_without_a_chat_or_its_media(name):
    processor, picture = processor_for(name), noise(64, 64)
    end = text_of(processor, processor.tokenizer.eos_id)
    records = [
        {"messages": [turn("assistant", "A <image> is noise, <image>too <|im_end|>.")], "images": [picture] * 2},
        {"texts": ["A ", None, " is noise, ", None, "too <|im_end|>."], "images": [None, picture, None, picture, None]},
        {"text": "A <image> is noise, <image>too <|im_end|>.", "images": [picture] * 2},
        {"caption": "Noise.", "image": picture},
        {"messages": [turn("assistant", frames(2), "Noise.")]},
    ]
    *interleaved, caption, clip = vd.ConversationDataset(records, processor)
    start = text_of(processor, processor.tokenizer.prefix)
    for sample in interleaved:
        assert trained(processor, sample) == [f"{start}A ", " is noise, ", f"too <|im_end|>.{end}"]
        assert sample.input_ids.tolist().count(processor.tokenizer.added_ids["<|im_end|>"]) == (end == "<|im_end|>")
    assert trained(processor, caption) == trained(processor, clip) == [*filter(None, [start]), f"Noise.{end}"]
    assert "assistant" not in text_of(processor, caption.input_ids)


def test_a_long_document_ends_before_an_image_and_is_cut_only_on_request(tiny):
    record = {"text": f"{PROSE}<image>{PROSE}", "image": noise(56, 56)}
    whole = vd.ConversationDataset([record], tiny)[0]
    shortened = vd.ConversationDataset([record], tiny, max_length=len(whole) - 9)[0]
    assert (text_of(tiny, shortened.input_ids), shortened.media, shortened.fitted) == (PROSE, [], ("shortened",))
    assert len(vd.ConversationDataset([record], tiny, max_length=20, overflow="truncate")[0]) == 20
    with pytest.raises(vd.DataError, match='overflow="truncate"'):
        vd.ConversationDataset([record], tiny, max_length=20)[0]


def test_a_document_is_never_fitted_down_to_its_first_words(tiny):
    record = {"text": f"A<image>{PROSE}", "image": noise(56, 56)}
    options = {"min_media_fraction": 1, "overflow": "truncate"}
    with pytest.raises(vd.DataError, match="cut the answer"):
        vd.ConversationDataset([record], tiny, max_length=20)[0]
    with pytest.raises(vd.DataError, match="the prompt alone"):
        vd.ConversationDataset([record], tiny, max_length=7, **options)[0]
    assert vd.ConversationDataset([record], tiny, max_length=8, **options)[0].tokens.supervised == 1


def test_a_chat_may_be_trained_whole(tiny):
    sample = sample_of(tiny, chat(("See ", noise(56, 56), "Q"), "A"), train_on="all")
    before, _, rest = text_of(tiny, sample.input_ids).partition("<|vision_start|>")
    assert trained(tiny, sample) == [before, rest.partition("<|vision_end|>")[2]]
