"""What the benchmarks share: starting ranks, a model of a given size, and measuring on all ranks at once."""

import argparse
import ctypes
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from booster import Booster, DistCoordinator, launch_from_torch

WIDTH, VOCABULARY = 768, 32_000


def make_parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--plugins", nargs="+", default=["ddp", "zero3"], help="names, which may carry options")
    parser.add_argument("--ranks", type=int, default=2, help="ignored under torchrun")
    parser.add_argument("--rounds", type=int, default=rounds, help="interleaved rounds, after one to warm up")
    parser.add_argument("--json", type=Path, help="also write every measurement to this file")
    return parser


def add_state_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gigabytes", type=float, default=1.2, help="of weights and AdamW state, at least")
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="on the disk to measure")


def become_ranks(module: str, ranks: int) -> None:
    """Run this command again under torchrun, unless it already is."""
    if "RANK" not in os.environ:
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        threads = os.environ.get("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // ranks)))
        environment = {**os.environ, "OMP_NUM_THREADS": threads}
        sys.exit(subprocess.call([*launcher, "-m", "--", module, *sys.argv[1:]], env=environment))
    launch_from_torch(verbose=False)


class Transformer(nn.Module):
    """The mix of tensor sizes of a small language model."""

    def __init__(self, layers: int, vocabulary: int = VOCABULARY, width: int = WIDTH) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True) for _ in range(layers)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return x


class Fragments(nn.Module):
    """So many small parameters that they and their moments make this number of tensors."""

    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.empty(32, 32) for _ in range(-(-tensors // 3)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.stack(list(self.weights))


def local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


class Subject(NamedTuple):
    booster: Booster
    model: Any
    optimizer: Any
    nbytes: int
    """Of the weights and both moments."""


def outline(elements: float, plugin: str = "") -> nn.Module:
    """A model of at least so many parameters, on the meta device: Llama for `hybrid`, and Mixtral for `moe`."""
    vocabulary = int(min(VOCABULARY, elements / 4 / WIDTH))
    layers = int((elements - vocabulary * WIDTH) / (12 * WIDTH**2)) + 1
    with torch.device("meta"):
        if not plugin.startswith(("hybrid", "moe")):
            return Transformer(layers, vocabulary, WIDTH)
        from transformers import AutoModel, LlamaConfig, MixtralConfig

        sizes = {"vocab_size": vocabulary, "hidden_size": WIDTH, "num_hidden_layers": max(2, layers)}
        sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8}
        if plugin.startswith("moe"):
            return AutoModel.from_config(MixtralConfig(**sizes, intermediate_size=WIDTH // 3, num_local_experts=8))
        return AutoModel.from_config(LlamaConfig(**sizes, intermediate_size=WIDTH * 8 // 3))


def boosted(plugin: str, model: nn.Module) -> Subject:
    """Give a model from the meta device random weights and AdamW, without ever holding all of it."""
    booster, nbytes = Booster(plugin=plugin), 12 * sum(parameter.numel() for parameter in model.parameters())
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
    torch.manual_seed(0)
    with booster.plugin.model_layout(model) as layout:
        for piece in layout.pieces():
            piece.view.uniform_(-0.1, 0.1)
        layout.after_load(set(layout.tensors), {})
    return Subject(booster, model, optimizer, nbytes)


def train_step(subject: Subject, tokens: torch.Tensor) -> None:
    booster, model, optimizer, _ = subject
    booster.execute_pipeline(iter([tokens]), model, lambda outputs, _: outputs[0].square().mean(), optimizer)
    optimizer.step()
    optimizer.zero_grad()


def trained_state(plugin: str, gigabytes: float, model: nn.Module | None = None) -> Subject:
    """fp32 weights and AdamW state of at least this size."""
    subject = boosted(plugin, outline(gigabytes * 1e9 / 12, plugin) if model is None else model)
    train_step(subject, torch.arange(8).view(2, 4))
    for tensor in tensors_of(subject)[len(tensors_of(subject, moments=False)) :]:
        tensor.uniform_(0, 1e-3)  # one step leaves mostly zeros, which some stores compress
    return subject


def tensors_of(subject: Subject, *, moments: bool = True) -> list[torch.Tensor]:
    """The memory of this rank's share."""
    plugin = subject.booster.plugin
    with plugin.model_layout(subject.model) as model, plugin.optimizer_layout(subject.optimizer) as optimizer:
        pieces = model.pieces()
        for name in filter(optimizer.holds_state, optimizer.parameters if moments else ()):
            for key, value in sorted(optimizer.state(name).items()):
                pieces += optimizer.elementwise_pieces(name, key, value, name) or ()
    return [piece.view for piece in pieces]


def status(field: str) -> float:
    """A figure of this process's memory, in MiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith(field)), 0) / 1024


class Sample(NamedTuple):
    seconds: float
    extra_mib: float
    """Peak resident memory above that at the start."""


def synchronise() -> None:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    DistCoordinator().block_all()


def highest(*values: float) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def measure(action: Callable[[], object], *, trim: bool = False, collect: bool = True) -> Sample:
    """The slowest rank's time and the hungriest rank's memory.

    `trim` first returns freed memory to the system, where it would otherwise hide the action's own allocations.
    """
    if collect:
        gc.collect()
    if trim:
        with suppress(OSError, AttributeError):
            ctypes.CDLL("libc.so.6").malloc_trim(0)
    with suppress(OSError):  # A sandbox may keep no peak.
        Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    synchronise()
    start = time.perf_counter()
    action()
    if torch.accelerator.is_available():
        torch.accelerator.current_stream().synchronize()
    return Sample(*highest(time.perf_counter() - start, status("VmHWM") - before))


def from_first_rank(value: Any) -> Any:
    dist.broadcast_object_list(values := [value], device=torch.device("cpu"))
    return values[0]


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A new folder that all ranks share. Its removal is over before the next measurement starts."""
    parent.mkdir(parents=True, exist_ok=True)
    name = from_first_rank(tempfile.mkdtemp(prefix="benchmark-", dir=parent) if dist.get_rank() == 0 else None)
    try:
        yield Path(name)
        synchronise()
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(name)
            os.sync()


def rotated(items: list[Any], turn: int) -> list[Any]:
    """So that no contender always follows the same other."""
    order = items[turn % len(items) :] + items[: turn % len(items)]
    return order[::-1] if turn % 2 else order


def ratio(these: Iterable[float], those: Iterable[float]) -> float:
    """The median over the rounds."""
    return median(a / b for a, b in zip(these, those, strict=True))


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = [list(header), *map(list, rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in table]
    if is_first():
        print("\n".join(["", title, *lines]), flush=True)


def write_json(path: Path | None, results: object) -> None:
    if path is not None and is_first():
        path.write_text(json.dumps({"torch": torch.__version__, "cpus": os.cpu_count(), "results": results}, indent=1))
