"""Hugging Face's Trainer on Loaders: packed or padded, weighted by token, and resumed from the loader's state."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from vlm_data.batch import Batch
from vlm_data.files import written_whole
from vlm_data.integrations.accelerate import data_parallel_ranks
from vlm_data.integrations.evaluation import Evaluation
from vlm_data.loader import Loader
from vlm_data.loss import batch_loss

STATE_FILE = "loader_state.json"


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Takes `transformers.Trainer`'s arguments. A dataset is anything that `Loader` takes, or a `Loader`.

    Args:
        max_tokens: pack rows of at most so many tokens. Default: padded batches of `per_device_train_batch_size`.
    """

    loss_is_scaled_for_ga = False  # so Trainer divides each loss by the accumulation count, as a Loader expects

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        *others: Any,
        max_tokens: int | None = None,
        **options: Any,
    ) -> None:
        if data_collator is not None:
            raise ValueError("A Loader makes the batches, so data_collator would not be called. Leave it out.")
        super().__init__(model, args, None, *others, **options)
        if self.args.n_gpu > 1:
            raise ValueError("DataParallel would slice the pixels. Launch with torchrun, or make one GPU visible.")
        if self.args.label_smoothing_factor:
            raise ValueError("Trainer's label smoothing does not shift a VLM's labels. Use compute_loss_func.")
        self.max_tokens = max_tokens
        self._checkpoint: Path | None = None
        self._before_step: tuple[int, dict[str, Any]] | None = None  # a global step, and the position there

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **options: Any) -> Any:
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._checkpoint = Path(folder) if folder and not self.args.ignore_data_skip else None
        return super().train(resume_from_checkpoint, *others, **options)

    def get_train_dataloader(self) -> Loader:
        strategy = self.args.train_sampling_strategy
        size = self._size(self._train_batch_size, can_pack=True)
        if strategy == "group_by_length" and self.max_tokens is None:
            size["group_by_length"] = True
        accumulate = self.args.gradient_accumulation_steps
        return self._loader(self.train_dataset, accumulate, shuffle=strategy != "sequential", **size)

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Loader:
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset if eval_dataset is None else self.eval_dataset[eval_dataset]
        size = self._size(self.args.eval_batch_size, can_pack=self.compute_metrics is None)
        return self._loader(eval_dataset, None, shuffle=False, **size)

    def get_test_dataloader(self, test_dataset: Any) -> Loader:
        return self._loader(test_dataset, None, shuffle=False, **self._size(self.args.eval_batch_size, can_pack=False))

    def set_initial_training_values(self, args: Any, dataloader: Loader) -> tuple[Any, ...]:
        """At another world size, the steps that are left are not those that the global step implies."""
        epochs, per_epoch, *counts, max_steps = super().set_initial_training_values(args, dataloader)
        self._train_loader, self._before_step = dataloader, None
        if self._checkpoint is not None:
            if not (file := self._checkpoint / STATE_FILE).is_file():
                raise ValueError(f"{file} does not exist. Set ignore_data_skip=True to resume without a position.")
            dataloader.load_state_dict(json.loads(file.read_bytes()))
            done = transformers.TrainerState.load_from_json(self._checkpoint / "trainer_state.json").global_step
            left = math.ceil((len(dataloader) - dataloader.step) / dataloader.accumulate)
            extra = done + left - (dataloader.epoch + 1) * per_epoch
            if args.max_steps > 0:
                epochs = math.ceil((max_steps - extra) / per_epoch)
            else:
                max_steps += extra
        return epochs, per_epoch, *counts, max_steps

    def _init_training_state(self, *arguments: Any) -> tuple[int, int]:
        position: tuple[int, int] = super()._init_training_state(*arguments)
        if self._checkpoint is None:
            return position
        loader = self._train_loader
        return loader.epoch, math.ceil(loader.step / loader.accumulate) * loader.accumulate

    def _run_epoch(self, **run: Any) -> None:
        """Count each epoch anew, since one that was begun at another world size has its own length."""
        loader = self._train_loader
        loader.set_epoch(run["epoch"])
        steps = len(loader)
        if self._checkpoint is not None and run["epoch"] == run["epochs_trained"]:
            steps += run["steps_trained_in_current_epoch"] - loader.step
        windows = math.ceil(steps / loader.accumulate)
        super()._run_epoch(**run | {"steps_in_epoch": steps, "num_update_steps_per_epoch": windows})

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], *others: Any) -> Any:
        self._before_step = self.state.global_step, self._train_loader.state_dict()
        return super().get_batch_samples(epoch_iterator, *others)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The position goes first, so that no complete checkpoint lacks it."""
        if self.args.should_save:
            step, position = self._before_step or (None, None)
            if step != self.state.global_step:  # if it is, a signal has asked for a checkpoint within the step
                position = self._train_loader.state_dict()
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            with written_whole(folder / STATE_FILE) as file:
                file.write(json.dumps(position).encode())
        super()._save_checkpoint(model, trial)

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> float | None:
        return batch_samples[0].num_items_in_batch if batch_samples else None

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        self.current_gradient_accumulation_steps = self.args.gradient_accumulation_steps  # in a short window too
        return super().training_step(*arguments, **options)

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        """Trainer makes a new batch of moved tensors, which would lose the attributes."""
        prepared: Batch = super()._prepare_inputs(inputs)
        vars(prepared).update(vars(inputs))
        return prepared

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: float | None = None
    ) -> Any:
        """A batch's count is one rank's share. If Trainer is told a count, it takes it for that of all ranks."""
        if self.compute_loss_func is not None:
            if "labels" in vars(inputs):
                raise ValueError("compute_loss_func is not told of weights or preferences. Override compute_loss.")
            ranks = data_parallel_ranks(self.accelerator)[1] if self.args.average_tokens_across_devices else 1
            return super().compute_loss(model, inputs, return_outputs, ranks * (inputs.num_items_in_batch or 1))
        if "num_items_in_batch" in inputs:
            return super().compute_loss(model, inputs, return_outputs)
        # With weights, or for the original InternVL.
        outputs = model(**{key: value for key, value in inputs.items() if key not in vars(inputs)})
        loss = batch_loss(outputs.logits, inputs)
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(
        self,
        dataloader: Loader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        if self.is_in_train and dataloader is self._train_loader:
            raise ValueError("Evaluating would move the training's position. Give eval_dataset a Loader of its own.")
        dataloader.set_epoch(0)  # the same draw and augmentation each time
        with Evaluation(self.accelerator, dataloader) as self._evaluation:
            self.gather_function = self._evaluation.gather
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        output.metrics[f"{metric_key_prefix}_loss"] = self._evaluation.mean_loss()
        return output

    def prediction_step(self, model: Any, inputs: Batch, *others: Any, **options: Any) -> Any:
        inputs.setdefault("labels", inputs.labels.to(inputs.input_ids.device))  # or Trainer would compute no loss
        loss, logits, labels = super().prediction_step(model, inputs, *others, **options)
        self._evaluation.add(inputs, loss)
        if isinstance(logits, tuple):  # with the vision tower's outputs, which have no row for each sample
            logits = next(output for output in logits if torch.is_tensor(output) and output.ndim == 3)
        return loss, logits, labels

    def _size(self, batch_size: int, *, can_pack: bool) -> dict[str, Any]:
        """Predictions need a row for each sample, so they are never packed."""
        packs = can_pack and self.max_tokens is not None
        return {"max_tokens": self.max_tokens} if packs else {"batch_size": batch_size}

    def _loader(self, data: Any, accumulate: int | None, **options: Any) -> Loader:
        args = self.args
        if not isinstance(data, Loader):
            data = Loader(
                data,
                seed=args.seed if args.data_seed is None else args.data_seed,
                num_workers=args.dataloader_num_workers,
                multiprocessing_context=args.dataloader_multiprocessing_context,
                **options,
            )
        loader: Loader = data
        loader.attach(args.device, data_parallel_ranks(self.accelerator), accumulate)
        return loader
