"""What Lightning does with a Loader, beyond the training that test_trainers.py proves."""

import logging

import lightning
import pytest
import pytorch_lightning
import torch
from processes import launch
from support import chat, records_in
from trainer_runs import QUIET

import vlm_data as vd

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
pytestmark = pytest.mark.filterwarnings("ignore")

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
        assert self.trainer.estimated_stepping_batches > 0  # as for a scheduler; it sets the loaders up early
        return torch.optim.SGD(self.parameters(), lr=1)


class SaveAt(lightning.pytorch.callbacks.Checkpoint):
    def __init__(self, moment, folder):
        self.saved = []

        def save(trainer, module, *_):
            if not trainer.sanity_checking:
                trainer.save_checkpoint(file := folder / f"{len(self.saved)}.ckpt")
                self.saved.append((file, trainer.global_step))

        setattr(self, moment, save)


def numbered(processor, **options):
    return vd.ConversationDataset([{"messages": chat("Q", f"{number}")} for number in range(5)], processor, **options)


def trainer_with(**options):
    return lightning.Trainer(**{"accelerator": "cpu", "accumulate_grad_batches": 2} | QUIET | options)


@pytest.fixture
def fit(tiny):
    def fit(checkpoint=None, **options):
        loaders = [vd.Loader(numbered(tiny), batch_size=size, num_workers=0) for size in (1, 3)]
        trainer_with(**options).fit(module := Recorder(), *loaders, ckpt_path=checkpoint)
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
    whole = fit(callbacks=[saver := SaveAt(moment, tmp_path)], enable_checkpointing=True, **run)
    assert saver.saved or "validation" in moment
    for file, step in saver.saved:
        assert fit(file, **run) == whole[step:], file.name


@pytest.mark.parametrize("longer", [{"max_steps": 6}, {"max_epochs": 2}], ids=str)
@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_run_that_stopped_at_max_steps_goes_on_where_it_was(fit, tmp_path, stop, longer):
    first = fit(callbacks=[saver := SaveAt("on_train_end", tmp_path)], enable_checkpointing=True, max_steps=stop)
    assert first + fit(saver.saved[0][0], **longer) == fit(**longer)


def test_a_resumed_run_can_be_resumed(fit, tmp_path):
    whole = fit(callbacks=[first := SaveAt("on_train_batch_end", tmp_path)], enable_checkpointing=True, max_epochs=2)
    (folder := tmp_path / "again").mkdir()
    for file, _ in first.saved[1:5]:
        fit(file, callbacks=[second := SaveAt("on_train_batch_end", folder)], enable_checkpointing=True, max_epochs=2)
        for again, step in second.saved[:2]:
            assert fit(again, max_epochs=2) == whole[step:]


@pytest.mark.parametrize("step", [1, 2])
def test_a_resumed_epoch_that_is_longer_than_a_new_one_is_whole(fit, tiny, tmp_path, step):
    fit(callbacks=[saver := SaveAt("on_train_end", tmp_path)], enable_checkpointing=True, max_steps=step)
    loader = vd.Loader(numbered(tiny), batch_size=1, num_workers=0, rank=0, world_size=3)
    trainer_with(max_epochs=2).fit(module := Recorder(), loader, ckpt_path=saver.saved[0][0])
    assert [(epoch, len(window)) for epoch, window in module.steps] == [(0, 1), (1, 2)]


def test_a_limited_epoch_is_new_each_time_unless_it_overfits(fit):
    first, second = (window for _, window in fit(max_epochs=2, limit_train_batches=2))
    assert first != second
    assert [window for _, window in fit(max_epochs=2, overfit_batches=2)] == [first, first]


def test_the_accumulation_count_follows_the_trainer(tiny):
    class Checking(Recorder):
        def train_dataloader(self):
            return vd.Loader(numbered(tiny), batch_size=1, num_workers=0)

        def training_step(self, batch, index):
            assert batch.ends_window != self.trainer.fit_loop._should_accumulate()
            return super().training_step(batch, index)

    schedule = lightning.pytorch.callbacks.GradientAccumulationScheduler({0: 3, 1: 2})
    trainer_with(max_epochs=2, accumulate_grad_batches=1, callbacks=[schedule]).fit(module := Checking())
    assert [len(window) for _, window in module.steps] == [3, 2, 2, 2, 1]


def test_mismatches_are_refused(fit, tiny, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="accumulate=3 and the trainer 2"):
        trainer_with().fit(Recorder(), vd.integrations.lightning.DataModule(numbered(tiny), batch_size=1, accumulate=3))
    fit(callbacks=[saver := SaveAt("on_train_end", tmp_path)], enable_checkpointing=True, max_steps=1)
    with pytest.raises(ValueError, match="a window"):
        fit(saver.saved[0][0], accumulate_grad_batches=3)
    with pytest.raises(ValueError, match="Join the data in a Mixture"):
        trainer_with().fit(Recorder(), [vd.Loader(numbered(tiny), batch_size=size) for size in (1, 2)])
    checkpoint = torch.load(saver.saved[0][0])
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(checkpoint, tmp_path / "other.ckpt")
    with pytest.raises(ValueError, match="no Loader's position"):
        fit(tmp_path / "other.ckpt")
    monkeypatch.setattr(lightning.pytorch.strategies.Strategy, "handles_gradient_accumulation", True)  # as DeepSpeed
    with pytest.raises(ValueError, match="limit_train_batches=4"):
        fit()


def test_a_manual_optimization_keeps_its_own_count(tiny):
    (module := Recorder()).automatic_optimization = False
    loader = vd.Loader(numbered(tiny), batch_size=1, accumulate=3, num_workers=0)
    trainer_with(max_epochs=1, accumulate_grad_batches=1).fit(module, loader)
    assert (loader.accumulate, sorted(module.window)) == (3, [0, 1, 2, 3, 4])


def test_a_batch_that_lightning_casts_keeps_its_attributes(shapes):
    class Checking(Recorder):
        def training_step(self, batch, index):
            assert batch["pixel_values"].dtype == torch.bfloat16 and batch.num_items_in_batch > 0
            return super().training_step(batch, index)

    data = vd.integrations.lightning.DataModule(shapes, batch_size=19, num_workers=0)
    (trainer := trainer_with(max_epochs=1, precision="bf16-true")).callbacks = []
    trainer.fit(module := Checking(), data)
    assert data.train_loader.accumulate == 2
    assert sorted(module.steps[0][1]) == list(range(37))


def test_each_evaluation_has_the_same_draw(shapes):
    class Validating(Recorder):
        def validation_step(self, batch):
            self.window.append(records_in([batch]))

        test_step = validation_step

    drawn = vd.Mixture([shapes], epoch_size=4)
    data, module = vd.integrations.lightning.DataModule(None, drawn, drawn, batch_size=4, num_workers=0), Validating()
    for run in (trainer_with().validate, trainer_with().validate, trainer_with().test):
        run(module, data)
    assert module.window == [module.window[0]] * 3


def test_the_pytorch_lightning_package_is_served_too(tiny):
    class Module(pytorch_lightning.LightningModule):
        configure_optimizers = Recorder.configure_optimizers

        def training_step(self, batch):
            return self.weight * 1

    (module := Module()).weight = torch.nn.Parameter(torch.zeros(()))
    trainer = pytorch_lightning.Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, **QUIET)
    trainer.fit(module, loader := vd.Loader(numbered(tiny), batch_size=1, num_workers=0))
    assert loader.accumulate == 2


def test_other_loaders_checkpoints_are_left_alone(tmp_path):
    class Plain(Recorder):
        def training_step(self, batch):
            return self.weight * 1

    saver = SaveAt("on_train_batch_end", tmp_path)
    trainer_with(max_epochs=1, callbacks=[saver], enable_checkpointing=True).fit(Plain(), torch.zeros(3))
    assert torch.load(saver.saved[0][0])["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["ready"] == 1
    torch.save(torch.load(saver.saved[0][0]) | {"loops": None}, tmp_path / "weights.ckpt")
    trainer_with().validate(Plain(), torch.zeros(3), ckpt_path=tmp_path / "weights.ckpt")


def test_before_fit_every_process_of_lightnings_launcher_counts_like_the_first(tiny, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    loader = vd.Loader(numbered(tiny), batch_size=1, num_workers=0)
    assert len(loader) == 5
    next(iter(loader))
    monkeypatch.setenv("RANK", "1")
    assert (len(loader), loader.step) == (3, 0)


class Gathering(Recorder):
    def on_train_end(self):
        torch.distributed.all_gather_object(parts := [None, None], self.steps)
        if self.global_rank == 0:
            torch.save(parts, f"{self.trainer.default_root_dir}/steps.pt")


def fit_on_two_ranks(checkpoint, folder, strategy):
    dataset = numbered(vd.Processor.from_pretrained(checkpoint), cache_dir=folder)
    next(iter(data := vd.Loader(dataset, batch_size=1, num_workers=1, multiprocessing_context="fork")))
    module = Gathering()
    if strategy == "tensor-parallel":
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
        Gathering.configure_model = lambda self: None
    trainer_with(devices=2, strategy=strategy, max_epochs=1, default_root_dir=folder).fit(module, data)


@pytest.mark.parametrize(("strategy", "ranks", "copies"), [("ddp_spawn", 1, 1), ("tensor-parallel", 2, 2)])
def test_the_strategy_decides_the_ranks(demo, tmp_path, strategy, ranks, copies):
    assert launch(fit_on_two_ranks, demo / "model", tmp_path, strategy, ranks=ranks) == [0] * ranks
    records = [record for steps in torch.load(tmp_path / "steps.pt") for _, window in steps for record in window]
    assert sorted(records) == sorted([0, 1, 2, 3, 4] * copies)
