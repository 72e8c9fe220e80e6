"""Train a LoRA adapter with Hugging Face's Trainer. It needs `pip install peft`.

torchrun --nproc-per-node 2 recipes/train_lora.py [--model MODEL --data DATA] [--output FOLDER] [--resume]
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import random_split
from transformers import AutoModelForImageTextToText, TrainingArguments

import vlm_data as vd
from vlm_data.demo import demo_data, demo_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a hub id or a folder (default: a tiny Qwen2.5-VL)")
    parser.add_argument("--data", help="a file of conversations (default: drawn shapes)")
    parser.add_argument("--output", default="output", help="a folder for checkpoints and the adapter")
    parser.add_argument("--resume", action="store_true", help="from the last checkpoint in that folder")
    parser.add_argument("--deepspeed", help="a DeepSpeed config file")
    parser.add_argument("--max-tokens", type=int, default=2048)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--workers", type=int, default=2, help="for each rank")
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    name = args.model or demo_model()

    has_gpu = torch.cuda.is_available()
    settings = TrainingArguments(
        args.output,
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        gradient_accumulation_steps=args.accumulate,
        dataloader_num_workers=args.workers,
        eval_strategy="epoch",
        logging_steps=10,
        bf16=has_gpu,
        use_cpu=not has_gpu,
        ddp_find_unused_parameters=False,
        deepspeed=args.deepspeed,
    )

    dataset = vd.ConversationDataset(args.data or demo_data(), vd.Processor.from_pretrained(name))
    train, validation = random_split(dataset, [0.95, 0.05], torch.Generator().manual_seed(0))

    model = AutoModelForImageTextToText.from_pretrained(name)
    model = get_peft_model(model, LoraConfig(r=16, target_modules=r".*language_model.*\.(q|k|v|o)_proj"))
    trainer = vd.integrations.trainer.Trainer(
        model, settings, train_dataset=train, eval_dataset=validation, max_tokens=args.max_tokens
    )
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.save_model()


if __name__ == "__main__":
    main()
