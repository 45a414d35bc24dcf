"""The options, model and training loop that all contenders share."""

import argparse
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.recovery.events import WorkerLog

LAYERS, HEAD_WIDTH, SEQUENCE_LENGTH = 8, 64, 128
VOCABULARY_PER_WIDTH = 20


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder", type=Path, required=True, help="training ends when it has a file named 'stop'")
    parser.add_argument("--megabytes", type=float, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--disk-every", type=int)
    parser.add_argument("--memory-every", type=int)
    return parser.parse_args()


def make_config(megabytes: float) -> GPT2Config:
    """A GPT-2 whose fp32 weights and AdamW state have about this size."""
    parameters = megabytes * 1e6 / 12
    heads = max(1, round(math.sqrt(parameters / (12 * LAYERS + VOCABULARY_PER_WIDTH)) / HEAD_WIDTH))
    width = heads * HEAD_WIDTH
    sizes = {"n_layer": LAYERS, "n_head": heads, "n_embd": width, "vocab_size": VOCABULARY_PER_WIDTH * width}
    return GPT2Config(**sizes, n_positions=SEQUENCE_LENGTH, bos_token_id=0, eos_token_id=0, use_cache=False)


def build(config: GPT2Config) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    model = GPT2LMHeadModel(config)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4)


def should_stop(folder: Path) -> bool:
    """All ranks get the same answer, even if the file appears while they look for it."""
    stop = torch.tensor(int((folder / "stop").exists()))
    dist.all_reduce(stop)
    return bool(stop)


def train(
    args: argparse.Namespace,
    log: WorkerLog,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    backward: Callable[[torch.Tensor], None],
    step: int,
) -> Iterator[int]:
    """Train on from `step`, and yield the number of each finished step, so that the caller can save it."""
    vocabulary = make_config(args.megabytes).vocab_size
    while not should_stop(args.folder):
        step += 1
        log.add("begin", step)
        generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
        tokens = torch.randint(vocabulary, (args.batch_size, SEQUENCE_LENGTH), generator=generator)
        backward(model(input_ids=tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad()
        log.add("end", step)
        yield step
