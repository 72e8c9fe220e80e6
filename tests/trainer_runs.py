"""The same short training, written for each framework as a user would. test_trainers.py runs these as ranks."""

import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import lightning
import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from lightning.pytorch.callbacks import ModelCheckpoint
from support import records_in
from torch.utils.data import Subset

import vlm_data as vd

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
EPOCHS, ACCUMULATE, MAX_TOKENS = 3, 2, 150
SAVED_STEP, KILLED_BATCH = 4, 9  # both within the second epoch
VALIDATION = range(11)


@dataclass
class Run:
    checkpoint: Path
    data: Path
    folder: Path
    name: str  # "whole", "killed", or another for a run that resumes the killed one
    zero: int = 0
    device: str = "cpu"
    context: str = "fork"
    batches: int = 0

    @property
    def saved(self):
        return self.folder / "killed" / "saved"

    @property
    def resumes(self):
        return self.name not in ("whole", "killed")

    @property
    def own_context(self):
        """Workers that are not forked take seconds to start, so the other rank forks its own."""
        return self.context if os.environ.get("RANK", "0") == "0" else "fork"

    @property
    def options(self):
        return {"max_tokens": MAX_TOKENS, "num_workers": 1, "multiprocessing_context": self.own_context}

    @property
    def lightning_hardware(self):
        devices = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        nodes = int(os.environ.get("WORLD_SIZE", "1")) // devices
        return {"accelerator": self.device, "devices": devices, "num_nodes": nodes}

    def dataset(self):
        return vd.ConversationDataset(self.data, vd.Processor.from_pretrained(self.checkpoint), cache_dir=self.folder)

    def model(self):
        return transformers.AutoModelForImageTextToText.from_pretrained(self.checkpoint).train()

    def deepspeed_config(self):
        auto = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
        zero = {"stage": self.zero, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 10_000}
        zero |= {"reduce_bucket_size": 10_000, "stage3_gather_16bit_weights_on_model_save": True}
        return auto | {"zero_optimization": zero, "gradient_clipping": 0, "zero_allow_untested_optimizer": True}

    def note(self, epoch, batch):
        if self.name == "killed" and self.batches == KILLED_BATCH:
            os.kill(os.getpid(), signal.SIGKILL)
        assert {value.device.type for value in batch.values() if torch.is_tensor(value) and value.ndim} == {self.device}
        self.batches += 1
        with (self.folder / f"{self.name}.{_rank()}.jsonl").open("a") as log:
            log.write(json.dumps([epoch, records_in([batch])]) + "\n")

    def finish(self, weights, validation_loss=None):
        if _rank() == 0:
            torch.save((weights, validation_loss), self.folder / f"{self.name}.pt")


def _rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def optimizer_for(model):
    """Unlike Adam it shows a gradient's scale, and it has a state to restore."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def with_accelerate(run):
    plugin = DeepSpeedPlugin(run.deepspeed_config(), zero3_init_flag=False) if run.zero else None
    PartialState(cpu=run.device == "cpu")  # `Accelerator(cpu=True)` would turn DeepSpeed off
    accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATE, deepspeed_plugin=plugin)
    loader = vd.integrations.accelerate.prepare(accelerator, vd.Loader(run.dataset(), **run.options))
    model, optimizer, same = accelerator.prepare(model := run.model(), optimizer_for(model), loader)
    assert same is loader
    if run.resumes:
        accelerator.load_state(run.saved)
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            run.note(epoch, batch)
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            if run.name == "killed" and run.batches == KILLED_BATCH - 1:  # within a window
                accelerator.save_state(run.saved)
    run.finish(accelerator.get_state_dict(model))


class Module(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.model = run, run.model()

    def training_step(self, batch):
        self.run.note(self.current_epoch, batch)
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, batch_size=batch.num_items_in_batch, sync_dist=True)

    def on_train_end(self):
        self.run.finish(self.model.state_dict(), float(self.trainer.callback_metrics["loss"]))

    def configure_optimizers(self):
        return optimizer_for(self)


def _fit(run, data, **options):
    saver = ModelCheckpoint(run.folder / run.name, "saved", every_n_train_steps=SAVED_STEP)
    options |= QUIET | {"enable_checkpointing": True, "max_epochs": EPOCHS, "accumulate_grad_batches": ACCUMULATE}
    trainer = lightning.Trainer(callbacks=[saver], **run.lightning_hardware | options)
    trainer.fit(Module(run), *data, ckpt_path=run.saved.with_suffix(".ckpt") if run.resumes else None)


def with_a_data_module(run):
    dataset = run.dataset()
    data = vd.integrations.lightning.DataModule(dataset, Subset(dataset, VALIDATION), **run.options)
    _fit(run, [data])


def with_bare_loaders(run):
    """One program, which looks at its loaders before Lightning starts the ranks."""
    dataset = run.dataset()
    loaders = [vd.Loader(data, **run.options) for data in (dataset, Subset(dataset, VALIDATION))]
    assert len(loaders[0]) > 1 and next(iter(loaders[0])).origins
    _fit(run, loaders, devices=2, strategy="ddp_fork")
    assert next(iter(loaders[0])).origins  # the forks have left this process's workers alone


def with_fabric(run):
    fabric = lightning.Fabric(**run.lightning_hardware)
    fabric.launch()
    loader = vd.integrations.lightning.prepare(fabric, vd.Loader(run.dataset(), accumulate=ACCUMULATE, **run.options))
    model, optimizer = fabric.setup(model := run.model(), optimizer_for(model))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    if run.resumes:
        fabric.load(run.saved, state)
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            run.note(epoch, batch)
            with fabric.no_backward_sync(model, enabled=not batch.ends_window):
                fabric.backward(model(**batch).loss / ACCUMULATE)
            if batch.ends_window:
                optimizer.step()
                optimizer.zero_grad()
                if run.name == "killed":
                    fabric.save(run.saved, state)
    run.finish(model.state_dict())


def with_trainer(run):
    class Noting(vd.integrations.trainer.Trainer):
        def training_step(self, model, inputs, *others):
            run.note(int(self.state.epoch), inputs)
            return super().training_step(model, inputs, *others)

    args = transformers.TrainingArguments(
        run.folder / run.name,
        num_train_epochs=EPOCHS,
        gradient_accumulation_steps=ACCUMULATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_steps=SAVED_STEP,
        dataloader_num_workers=1,
        dataloader_multiprocessing_context=run.own_context,
        ddp_find_unused_parameters=False,
        use_cpu=run.device == "cpu",
        deepspeed=run.deepspeed_config() if run.zero else None,
        disable_tqdm=True,
        seed=0,
    )
    dataset = run.dataset()
    trainer = Noting(
        run.model(),
        args,
        train_dataset=dataset,
        eval_dataset=Subset(dataset, VALIDATION),
        max_tokens=MAX_TOKENS,
        optimizer_cls_and_kwargs=(torch.optim.SGD, {"lr": 0.05, "momentum": 0.5}),
    )
    trainer.train(str(run.folder / f"killed/checkpoint-{SAVED_STEP}") if run.resumes else None)
    loss = trainer.evaluate()["eval_loss"]
    run.finish(trainer.accelerator.get_state_dict(trainer.model_wrapped), loss)
