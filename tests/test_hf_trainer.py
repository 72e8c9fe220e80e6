"""HF's Trainer, ours and plain, beyond the training that test_trainers.py proves."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from models import conversations, processor_for, tiny_model
from processes import launch
from support import PROSE, assert_same_batch, chat, records_in
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset

import vlm_data as vd
from vlm_data.integrations.trainer import STATE_FILE, Trainer

pytestmark = [pytest.mark.usefixtures("fresh_accelerate"), pytest.mark.filterwarnings("ignore:'pin_memory'")]


def settings(folder, **changes):
    plain_sgd = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "num_train_epochs": 1}
    return transformers.TrainingArguments(folder, **plain_sgd | quiet | changes)


def load(checkpoint):
    return transformers.AutoModelForImageTextToText.from_pretrained(checkpoint)


@pytest.fixture
def model(demo):
    return load(demo / "model")


class Noting(Trainer):
    def train(self, *arguments):
        self.batches = []
        super().train(*arguments)
        return self.batches

    def compute_loss(self, model, inputs, *arguments, **options):
        self.batches.append(inputs)
        return super().compute_loss(model, inputs, *arguments, **options)


def assert_one_step_on_all(trainer, start, whole):
    """At a learning rate of 1, the change in the weights is the gradient."""
    (loss := start(**whole).loss).backward()
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    for before, after in zip(start.parameters(), trainer.model.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl", "internvl3-hf"])
def test_the_loss_is_weighted_by_token_in_a_short_window(name, tmp_path):
    processor = processor_for(name)
    dataset = vd.ConversationDataset([{"messages": messages} for messages in conversations(name)], processor)
    args = settings(tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=5)
    trainer = Trainer(copy.deepcopy(tiny_model(name)), args, train_dataset=dataset)
    assert_one_step_on_all(trainer, copy.deepcopy(tiny_model(name)), vd.Collator(processor)(list(dataset)))


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).loss


def summed_loss(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch


@pytest.mark.parametrize("way", ["subclass", "function", "no extra keys"])
def test_other_ways_to_the_loss_are_weighted_too(model, mixed, tiny, tmp_path, monkeypatch, way):
    start, whole = copy.deepcopy(model), vd.Collator(tiny)(list(mixed))
    if way == "no extra keys":  # as for the original InternVL
        monkeypatch.setattr(tiny._family, "takes_extra_keys", False)
        model.accepts_loss_kwargs = False
    trainer = (OwnLoss if way == "subclass" else Trainer)(
        model,
        settings(tmp_path, gradient_accumulation_steps=99),
        train_dataset=mixed,
        max_tokens=400,
        compute_loss_func=summed_loss if way == "function" else None,
    )
    assert_one_step_on_all(trainer, start, whole)


def test_the_arguments_decide_the_batches(model, mixed, tmp_path):
    def order(**changes):
        return records_in(Trainer(model, settings(tmp_path, **changes), train_dataset=mixed).get_train_dataloader())

    assert order(seed=3) == order(data_seed=3) == records_in(vd.Loader(mixed, batch_size=8, seed=3, num_workers=0))
    assert order(train_sampling_strategy="sequential") == list(range(len(mixed)))
    grouped = vd.Loader(mixed, batch_size=8, seed=42, group_by_length=True, num_workers=0)
    assert order(train_sampling_strategy="group_by_length") == records_in(grouped)


def test_loaders_mixtures_and_several_evaluation_sets_are_taken(model, mixed, tiny, tmp_path):
    windows = vd.TokenDataset(PROSE, tiny, 16, 16)
    loader = vd.Loader(vd.Mixture([mixed, windows]), max_tokens=400, pad_rows=True, num_workers=0)
    drawn = vd.Loader(vd.Mixture([mixed], epoch_size=5), batch_size=2, num_workers=0)
    args = settings(tmp_path, gradient_accumulation_steps=2, learning_rate=0.01)
    trainer = Noting(model, args, train_dataset=loader, eval_dataset={"drawn": drawn, "text": windows})
    assert {batch["input_ids"].shape for batch in trainer.train()} == {(1, 400)} and loader.accumulate == 2
    first, second = trainer.evaluate(), trainer.evaluate()
    assert first["eval_drawn_loss"] == second["eval_drawn_loss"]
    whole = next(iter(vd.Loader(windows, batch_size=99)))
    assert first["eval_text_loss"] == pytest.approx(model(**whole).loss.item(), rel=1e-5)


@pytest.mark.parametrize("length", [{"num_train_epochs": 2}, {"max_steps": 7}, {"num_train_epochs": 1.5}], ids=str)
def test_every_checkpoint_resumes_with_the_batches_that_are_left(model, shapes, tmp_path, length):
    def train(checkpoint=None, **changes):
        args = settings(tmp_path, gradient_accumulation_steps=2, learning_rate=0.01, **length, **changes)
        return Noting(model, args, train_dataset=Subset(shapes, range(9)), max_tokens=100).train(checkpoint)

    whole = train(save_strategy="steps", save_steps=1)
    ends = [number for number, batch in enumerate(whole, 1) if batch.ends_window]
    assert len(ends) > 3
    for step, taken in enumerate(ends[:-1], 1):
        assert records_in(train(tmp_path / f"checkpoint-{step}")) == records_in(whole[taken:])


def test_a_checkpoint_on_a_signal_holds_the_position_before_the_step(model, shapes, tmp_path):
    class Signalled(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            trainer._save_checkpoint(model, None)  # as with enable_jit_checkpoint

    args = settings(tmp_path, gradient_accumulation_steps=2)
    (trainer := Trainer(model, args, train_dataset=shapes, callbacks=[Signalled()])).train()
    assert json.loads((tmp_path / "checkpoint-2" / STATE_FILE).read_text())["legs"] == [[1, 4]]


def test_resuming_at_another_world_size_and_accumulation_loses_nothing(model, shapes, tmp_path):
    args = settings(tmp_path, per_device_train_batch_size=3, save_strategy="steps", save_steps=1, max_steps=3)
    halves = [vd.Loader(shapes, batch_size=3, seed=42, rank=rank, world_size=2, num_workers=0) for rank in (0, 1)]
    before = records_in(Noting(model, args, train_dataset=halves[0]).train()) + records_in(list(halves[1])[:3])
    args = settings(tmp_path, per_device_train_batch_size=3, gradient_accumulation_steps=2, num_train_epochs=2)
    rest = records_in(Noting(model, args, train_dataset=shapes).train(True))
    assert sorted((before + rest)[:37]) == sorted((before + rest)[37:]) == list(range(37))


def test_what_cannot_be_right_is_refused(model, shapes, tmp_path):
    with pytest.raises(ValueError, match="data_collator would not be called"):
        Trainer(model, settings(tmp_path), vd.Collator(shapes.processor))
    with pytest.raises(ValueError, match="label smoothing"):
        Trainer(model, settings(tmp_path, label_smoothing_factor=0.1))
    (args := settings(tmp_path))._n_gpu = 2
    with pytest.raises(ValueError, match="DataParallel would slice"):
        Trainer(model, args)
    with pytest.raises(ValueError, match="accumulate=3 and the trainer 1"):
        Trainer(model, settings(tmp_path), train_dataset=vd.Loader(shapes, batch_size=2, accumulate=3)).train()
    loader = vd.Loader(shapes, batch_size=2, num_workers=0)
    with pytest.raises(ValueError, match="a Loader of its own"):
        Trainer(model, settings(tmp_path, eval_on_start=True), train_dataset=loader, eval_dataset=loader).train()
    args = settings(tmp_path, save_strategy="steps", save_steps=1, max_steps=1)
    transformers.Trainer(model, args, vd.Collator(shapes.processor), shapes).train()
    with pytest.raises(ValueError, match="ignore_data_skip=True"):
        Trainer(model, settings(tmp_path), train_dataset=shapes).train(True)
    assert len(Noting(model, settings(tmp_path, ignore_data_skip=True), train_dataset=shapes).train(True)) > 0


def predict_on_two_ranks(checkpoint, folder):
    processor, model = vd.Processor.from_pretrained(checkpoint), load(checkpoint)
    records = [{"messages": chat("Q", "The shape is red. " * (number % 3) + str(number))} for number in range(7)]
    dataset = vd.ConversationDataset(records, processor, cache_dir=folder)
    whole = vd.Collator(processor)(list(dataset))
    expected, seen = model(**whole), []

    def note(prediction, compute_result=True):
        seen.append(len(prediction.label_ids))
        return {"rows": sum(seen)} if compute_result else None

    # The last step has filler, or a smaller batch on one rank.
    for size, by_batch, own_loss in ((1, False, None), (2, True, None), (3, False, summed_loss)):
        args = settings(folder, per_device_eval_batch_size=size, batch_eval_metrics=by_batch)
        trainer = Trainer(model, args, max_tokens=100, compute_metrics=note, compute_loss_func=own_loss)
        seen.clear()
        metrics = trainer.evaluate(dataset)
        assert (metrics["eval_rows"], metrics["eval_loss"]) == (7, pytest.approx(expected.loss.item(), rel=1e-5))
        logits, labels, _ = trainer.predict(dataset)
        assert np.array_equal(labels[labels >= 0], whole["labels"][whole["labels"] >= 0])
        np.testing.assert_allclose(logits[labels >= 0], expected.logits[whole["labels"] >= 0].detach(), atol=1e-5)


def test_predictions_have_each_sample_once_and_in_order_on_two_ranks(demo, tmp_path):
    assert launch(predict_on_two_ranks, demo / "model", tmp_path) == [0, 0]


def train_plainly(checkpoint, data, folder, packed):
    dataset = vd.ConversationDataset(data, vd.Processor.from_pretrained(checkpoint))
    collator, seen = vd.Collator(dataset.processor, packed=packed), []

    class Checking(transformers.Trainer):
        def training_step(self, model, inputs, *arguments):
            seen.append(records_in([inputs]))
            return super().training_step(model, inputs, *arguments)

        def compute_loss(self, model, inputs, *arguments, **options):
            assert_same_batch(inputs, collator([dataset[record] for record in seen[-1]]))
            return super().compute_loss(model, inputs, *arguments, **options)

    args = transformers.TrainingArguments(folder, use_cpu=True, dataloader_num_workers=int(packed))
    Checking(load(checkpoint), args, train_dataset=dataset, data_collator=collator).train()
    torch.distributed.all_gather_object(parts := [None, None], [record for batch in seen for record in batch])
    assert {*parts[0], *parts[1]} == set(range(len(dataset)))


@pytest.mark.parametrize("packed", [False, True])
def test_the_plain_trainer_gets_whole_batches_from_a_collator(demo, media_file, tmp_path, packed):
    assert launch(train_plainly, demo / "model", media_file, tmp_path, packed) == [0, 0]
