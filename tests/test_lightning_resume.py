"""Lightning checkpoints from every moment of a run, on one process. Each resumes with just the steps that are left."""

import io
import logging

import lightning
import pytest
import torch
from support import chat, records_in

import vlm_data as vd

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
MOMENTS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_after_backward",
    "on_train_batch_end",
    "on_validation_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
]


class Recorder(lightning.LightningModule):
    """Notes the epoch and records of each optimizer step."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.steps, self.window = [], []

    def training_step(self, batch, index):
        self.window += records_in([batch])
        return self.weight * 1

    def validation_step(self, batch, index):
        pass

    def on_before_optimizer_step(self, optimizer):
        self.steps.append((self.current_epoch, self.window))
        self.window = []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class SaveAt(lightning.pytorch.callbacks.Checkpoint):
    def __init__(self, moment, folder):
        self.saved = []

        def save(trainer, module, *_):
            if not trainer.sanity_checking:
                trainer.save_checkpoint(file := folder / f"{len(self.saved)}.ckpt")
                self.saved.append((file, trainer.global_step))

        setattr(self, moment, save)


@pytest.fixture
def fit(tiny):
    dataset = vd.ConversationDataset([{"messages": chat("Q", f"{number}")} for number in range(5)], tiny)

    def fit(checkpoint=None, **options):
        trainer = lightning.Trainer(**{"accelerator": "cpu", "accumulate_grad_batches": 2} | QUIET | options | {"enable_checkpointing": "callbacks" in options})
        loaders = [vd.Loader(dataset, batch_size=size, num_workers=0) for size in (1, 3)]
        trainer.fit(module := Recorder(), *loaders, ckpt_path=checkpoint)
        return module.steps

    return fit


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize(
    "run",
    [
        {"max_epochs": 3},
        {"max_steps": 8},
        {"max_epochs": 2, "val_check_interval": 2},
        {"max_epochs": 2, "val_check_interval": 3},
        {"max_epochs": 3, "limit_train_batches": 4},
        {"max_steps": 8, "limit_val_batches": 0},
    ],
    ids=str,
)
def test_every_checkpoint_resumes_with_the_steps_that_are_left(fit, tmp_path, moment, run):
    whole = fit(callbacks=[saver := SaveAt(moment, tmp_path)], **run)
    for file, step in saver.saved:
        assert fit(file, **run) == whole[step:], file.name
