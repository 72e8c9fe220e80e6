"""Fine-tune with Accelerate, under DDP or DeepSpeed.

accelerate launch recipes/train_accelerate.py [--model MODEL --data DATA] [--output FOLDER] [--resume FOLDER]
accelerate launch --use_deepspeed --deepspeed_config_file recipes/deepspeed.json recipes/train_accelerate.py
"""

import argparse
import math

import torch
from accelerate import Accelerator, PartialState
from transformers import AutoModelForImageTextToText, get_cosine_schedule_with_warmup

import vlm_data as vd
from vlm_data.demo import demo_data, demo_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a hub id or a folder (default: a tiny Qwen2.5-VL)")
    parser.add_argument("--data", help="a file of conversations (default: drawn shapes)")
    parser.add_argument("--output", help="a folder for checkpoints")
    parser.add_argument("--resume", help="a checkpoint's folder")
    parser.add_argument("--max-tokens", type=int, default=2048)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--save-batches", type=int, default=1000)
    parser.add_argument("--lr", type=float, default=1e-5)
    args = parser.parse_args()
    name = args.model or demo_model()

    PartialState(cpu=not torch.cuda.is_available())  # or ranks on CPUs would each train alone
    accelerator = Accelerator(gradient_accumulation_steps=args.accumulate)

    dataset = vd.ConversationDataset(args.data or demo_data(), vd.Processor.from_pretrained(name))
    loader = vd.integrations.accelerate.prepare(accelerator, vd.Loader(dataset, max_tokens=args.max_tokens))

    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    # The loader counts one rank's batches, and Accelerate steps a scheduler once for each process.
    steps = args.epochs * math.ceil(len(loader) / loader.accumulate) * accelerator.num_processes
    scheduler = get_cosine_schedule_with_warmup(optimizer, steps // 30, steps)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    if args.resume:
        accelerator.load_state(args.resume)

    while loader.epoch < args.epochs:
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                    accelerator.print(f"loss {loss.item() * batch.num_items_in_batch / max(batch.supervised, 1):.4f}")
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if args.output and loader.step % args.save_batches == 0:  # an epoch's end is the next one's batch 0
                accelerator.save_state(f"{args.output}/epoch-{loader.epoch}-batch-{loader.step}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
