"""Fine-tune with plain PyTorch, under DDP or FSDP2. Run it again to resume.

torchrun --nproc-per-node 2 recipes/train_torchrun.py [--fsdp] [--model MODEL --data DATA] [--output FOLDER]
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForImageTextToText

import vlm_data as vd
from vlm_data.demo import demo_data, demo_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a hub id or a folder (default: a tiny Qwen2.5-VL)")
    parser.add_argument("--data", help="a file of conversations (default: drawn shapes)")
    parser.add_argument("--output", type=Path, help="a folder for checkpoints")
    parser.add_argument("--fsdp", action="store_true", help="shard the model, instead of DDP")
    parser.add_argument("--max-tokens", type=int, default=2048)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--save-steps", type=int, default=500)
    parser.add_argument("--lr", type=float, default=1e-5)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":  # has not been run on a GPU
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device == "cuda" else "gloo")

    name = args.model or demo_model()
    dataset = vd.ConversationDataset(args.data or demo_data(), vd.Processor.from_pretrained(name))
    loader = vd.Loader(dataset, max_tokens=args.max_tokens, accumulate=args.accumulate, device=device)

    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32).train()
    if args.fsdp:
        mesh = init_device_mesh(device, (distributed.get_world_size(),))
        blocks = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    def training_state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": json.dumps(loader.state_dict()), "step": step}

    step = 0
    if args.output and (finished := sorted(args.output.glob("step-*/.metadata"))):
        checkpoint.load(state := training_state(step), checkpoint_id=finished[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        loader.load_state_dict(json.loads(state["loader"]))
        step = state["step"]

    while loader.epoch < args.epochs:
        for batch in loader:
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(**batch).loss
            (loss / args.accumulate).backward()
            if batch.ends_window:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                if distributed.get_rank() == 0 and batch.supervised:
                    print(f"step {step}  loss {loss.item() * batch.num_items_in_batch / batch.supervised:.4f}")
                if args.output and (step % args.save_steps == 0 or loader.epoch == args.epochs):
                    checkpoint.save(training_state(step), checkpoint_id=args.output / f"step-{step:08}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
