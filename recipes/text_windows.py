"""Sliding windows over one text, in shuffled batches from a stock DataLoader.

    python recipes/text_windows.py the-verdict.txt

Edith Wharton's story "The Verdict" gives 18 windows of 512 tokens.
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import vlm_data as vd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--tokenizer", default="Qwen/Qwen3-0.6B", help="a hub id, a folder or a tokenizer.json")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--stride", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=6)
    args = parser.parse_args()

    dataset = vd.TokenDataset(args.text.read_text("utf-8-sig"), args.tokenizer, args.max_length, args.stride)
    print(f"{len(dataset.tokens)} tokens, {len(dataset)} windows")

    torch.manual_seed(0)
    for inputs, targets in DataLoader(dataset, batch_size=args.batch_size, shuffle=True, drop_last=False):
        print(f"inputs {list(inputs.shape)} from {inputs[0, :4].tolist()}, targets from {targets[0, :4].tolist()}")


if __name__ == "__main__":
    main()
