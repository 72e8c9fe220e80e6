"""Quantise a ChatML language model with GPTQ, as Qwen's own script does.

    pip install '.[gptq]'
    python recipes/quantize_gptq.py --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.json \\
        --output smollm-4bit --group-size 64 --eval-text novel.txt
"""

import argparse
import math
import os
from pathlib import Path

import torch
from gptqmodel import GPTQModel, QuantizeConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import vlm_data as vd


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a hub id or a folder")
    parser.add_argument("--data", required=True, help="a file of conversations")
    parser.add_argument("--output", required=True, type=Path, help="a new folder for the quantised model")
    parser.add_argument("--max-length", type=int, default=8192)
    parser.add_argument("--bits", type=int, default=4, choices=[2, 3, 4, 8])
    parser.add_argument("--group-size", type=int, default=128, help="must divide the model's widths; -1: whole rows")
    parser.add_argument("--samples", type=int, help="how many conversations to draw (default: all)")
    parser.add_argument("--eval-text", help="a text file on which to report perplexity before and after")
    args = parser.parse_args()

    if args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
        parser.error(f"{args.output} already holds something. Name a new folder.")
    config = AutoConfig.from_pretrained(args.model)
    if hasattr(config, "vision_config"):
        parser.error(f"{args.model} is a vision model, and this recipe is for language models.")
    widths = [config.hidden_size, getattr(config, "intermediate_size", None) or config.hidden_size]
    if args.group_size != -1 and (args.group_size < 1 or math.gcd(*widths) % args.group_size):
        parser.error(f"--group-size {args.group_size} does not divide the model's widths, {widths}.")
    return args


@torch.no_grad()
def perplexity(model_name: str | Path, text: vd.TokenDataset) -> float:
    """Of the model as it loads from its files."""
    model = AutoModelForCausalLM.from_pretrained(model_name, device_map="auto" if torch.cuda.is_available() else "cpu")
    loss = tokens = 0.0
    for batch in vd.Loader(text, batch_size=1, shuffle=False, device=model.device):
        loss += model(**batch).loss.item() * batch.num_items_in_batch
        tokens += batch.num_items_in_batch
    return math.exp(loss / tokens)


def main() -> None:
    args = parse_arguments()
    if (os.cpu_count() or 1) <= 2:
        os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # there, its default is too few for it to start
    processor = vd.Processor.from_pretrained(args.model, preprocessing="qwen-chatml")
    calibration = vd.calibration_set(args.data, processor, num_samples=args.samples, max_length=args.max_length)
    text = args.eval_text and vd.TokenDataset.from_files(args.eval_text, processor, 1024, 512, score_once=True)
    before = text and perplexity(args.model, text)

    config = QuantizeConfig(
        bits=args.bits,
        group_size=args.group_size,
        sym=True,
        damp_percent=0.01,
        desc_act=False,
        act_group_aware=False,  # a milder reordering by activation, which is on by default
        static_groups=False,
        true_sequential=True,
    )
    model = GPTQModel.load(args.model, config)
    model.quantize(calibration, batch_size=1)
    model.save(str(args.output))
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.output)
    del model

    print(f"Calibrated on {len(calibration)} conversations, and saved to {args.output}.")
    if text:
        print(f"Perplexity: {before:.2f} before, {perplexity(args.output, text):.2f} after.")


if __name__ == "__main__":
    main()
