"""Fine-tune and validate with Lightning. By default the model is an InternVL.

python recipes/train_lightning.py [--devices 2] [--model MODEL --data DATA] [--output FOLDER] [--resume FILE]
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import random_split
from transformers import AutoModelForImageTextToText

import vlm_data as vd
from vlm_data.demo import demo_data, demo_model


class FineTuner(lightning.LightningModule):
    def __init__(self, name: str, lr: float) -> None:
        super().__init__()
        self.model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).train()
        self.lr = lr

    def training_step(self, batch: vd.Batch) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss * batch.num_items_in_batch / max(batch.supervised, 1), prog_bar=True)
        return loss

    def validation_step(self, batch: vd.Batch) -> None:
        loss = self.model(**batch).loss  # with this batch_size, the epoch's value is the mean over its tokens
        self.log("val_loss", loss, batch_size=batch.num_items_in_batch, sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a hub id or a folder (default: a tiny InternVL)")
    parser.add_argument("--data", help="a file of conversations (default: drawn shapes)")
    parser.add_argument("--output", default="output", help="a folder for logs and checkpoints")
    parser.add_argument("--resume", help="a checkpoint file")
    parser.add_argument("--devices", default="auto", help="on each node")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=2048)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--save-steps", type=int, default=500)
    parser.add_argument("--lr", type=float, default=1e-5)
    args = parser.parse_args()

    name = args.model or demo_model("internvl")
    dataset = vd.ConversationDataset(args.data or demo_data(), vd.Processor.from_pretrained(name))
    train, validation = random_split(dataset, [0.95, 0.05], torch.Generator().manual_seed(0))
    data = vd.integrations.lightning.DataModule(train, validation, max_tokens=args.max_tokens)

    trainer = lightning.Trainer(
        devices=args.devices,
        num_nodes=args.nodes,
        precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
        max_epochs=args.epochs,
        accumulate_grad_batches=args.accumulate,
        gradient_clip_val=1.0,
        default_root_dir=args.output,
        callbacks=[ModelCheckpoint(every_n_train_steps=args.save_steps), ModelCheckpoint(filename="{epoch}")],
    )
    trainer.fit(FineTuner(name, args.lr), datamodule=data, ckpt_path=args.resume)


if __name__ == "__main__":
    main()
