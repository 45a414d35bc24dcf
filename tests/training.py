"""A small model with the features that break parallel training, and one way to train it with or without Booster."""

import contextlib
import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

from booster import Booster

PARALLEL = ["ddp", "zero1", "zero2", "zero3"]
DEEPSPEED = [f"deepspeed:stage={stage}" for stage in (1, 2, 3)]
GEMINI = "gemini:offload_disk_frac=0.7,offload_optim_frac=0.85,chunk_size_m=0.00003"  # chunks in all three tiers
EVERY_ENGINE = [*PARALLEL, *DEEPSPEED, GEMINI]
VOCABULARY, WIDTH, BATCH = 33, 10, 48


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2)  # fewer rows than ranks
        self.down = nn.Linear(2, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(torch.tanh(self.up(self.norm(x)))))


class Net(nn.Module):
    """Tied embeddings, a scalar, a frozen layer, sizes that do not divide, and optionally BatchNorm."""

    def __init__(self, dropout=0.0, batchnorm=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(2))
        self.batchnorm = nn.BatchNorm1d(WIDTH) if batchnorm else nn.Identity()
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.frozen(self.embed(tokens))
        for block in self.blocks:
            x = block(x)
        return self.head(self.batchnorm(x)) * self.gain


def make_optimizer(kind, model):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim != 2], "weight_decay": 0.0},
    ]
    if callable(kind):
        return kind(groups)
    return torch.optim.AdamW(groups, lr=1e-2) if kind == "adamw" else torch.optim.SGD(groups, lr=0.1, momentum=0.9)


def with_options(plugin, *options):
    """Under FSDP, gather the blocks one by one, small as they are."""
    name, _, given = plugin.partition(":")
    options = [given, *options, *["block_classes=Block"] * (name in ("zero2", "zero3", "gemini", "gemini_auto"))]
    return f"{name}:{','.join(options)}"


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


@dataclass
class Run:
    booster: Booster | None
    model: Any
    optimizer: Any
    scheduler: Any
    step: int = 0

    def batch(self, micro=0, micros=1):
        tokens = torch.randint(VOCABULARY, (2, BATCH), generator=torch.Generator().manual_seed(self.step))
        if self.booster is not None:
            plugin = self.booster.plugin
            tokens = tokens[:, plugin.dp_rank :: plugin.dp_size].to(self.booster.device)
        return tokens.chunk(micros, dim=1)[micro]

    def train(self, steps, micros=1, no_sync=False, clip=None):
        for _ in range(steps):
            for micro in range(micros):
                inputs, targets = self.batch(micro, micros)
                defer = no_sync and micro < micros - 1
                with self.booster.no_sync(self.model, self.optimizer) if defer else contextlib.nullcontext():
                    loss = F.cross_entropy(self.model(inputs), targets) / micros
                    loss.backward() if self.booster is None else self.booster.backward(loss, self.optimizer)
            if clip is not None:
                self.norm = float(torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip))
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
            self.step += 1
        return self

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "lr_scheduler": self.scheduler}

    def save(self, folder, **options):
        self.booster.save_model(self.model, folder / "modeling", shard=True, **options)
        self.booster.save_optimizer(self.optimizer, folder / "optimizer", shard=True, **options)
        self.booster.save_lr_scheduler(self.scheduler, folder / "lr_scheduler")

    def load(self, folder):
        self.booster.load_model(self.model, folder / "modeling")
        self.booster.load_optimizer(self.optimizer, folder / "optimizer")
        self.booster.load_lr_scheduler(self.scheduler, folder / "lr_scheduler")
        self.step = self.scheduler.last_epoch
        return self

    def values(self):
        return {**values_of(self.model, self.optimizer), "scheduler": copy.deepcopy(self.scheduler.state_dict())}


def start(plugin, kind="adamw", *options, seed=0, booster=None, model=None, **net):
    """A run under a plugin, or in plain PyTorch for None. Ranks are seeded differently; rank 0's model counts."""
    torch.manual_seed(seed + 100 * rank())
    model = Net(**net) if model is None else model()
    optimizer = make_optimizer(kind, model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    if plugin is None:
        return Run(None, model, optimizer, scheduler)
    booster = Booster(**{"device": "cpu", "plugin": with_options(plugin, *options), **(booster or {})})
    model, optimizer, _, _, scheduler = booster.boost(model, optimizer, lr_scheduler=scheduler)
    return Run(booster, model, optimizer, scheduler)


def whole(value, parameter=None):
    if isinstance(parameter, DTensor) and type(value) is torch.Tensor and value.shape == parameter.to_local().shape:
        layout = {"shape": parameter.shape, "stride": parameter.stride()}
        value = DTensor.from_local(value.to(parameter.device), parameter.device_mesh, parameter.placements, **layout)
    if isinstance(value, DTensor):
        value = value.full_tensor()
    return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value


def values_of(model, optimizer=None):
    """Whole weights and optimizer state, gathered without the checkpoint engine."""
    if any(hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping") for parameter in model.parameters()):
        return deepspeed_values(getattr(model, "module", model), optimizer)
    values = {"weights": {name: whole(value) for name, value in model.state_dict().items()}}
    if optimizer is not None:
        state = {
            name: {key: whole(value, parameter) for key, value in sorted(optimizer.state[parameter].items())}
            for name, parameter in model.named_parameters()
            if optimizer.state.get(parameter)
        }
        if type(optimizer).__name__ == "PartitionedOptimizer":
            state = {name: entry for share in from_all(state) for name, entry in share.items()}
        values["state"] = state
        values["groups"] = settings(optimizer)
    return values


def settings(optimizer):
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def deepspeed_values(module, optimizer):
    """Through DeepSpeed's own getters."""
    from deepspeed.runtime.zero import GatheredParameters
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    def weight(tensor):
        if tensor.requires_grad and (hasattr(tensor, "_hp_mapping") or hasattr(tensor, "_z3_optimizer")):
            return whole(safe_get_full_fp32_param(tensor))
        with GatheredParameters([tensor]):
            return whole(tensor)

    values = {"weights": {name: weight(value) for name, value in module.state_dict(keep_vars=True).items()}}
    if optimizer is not None:
        values |= {"state": {}, "groups": settings(optimizer)}
        for name, parameter in module.named_parameters():
            held = {key: whole(value) for key, value in optimizer.state.get(parameter, {}).items()}
            for key, value in sorted(next(filter(None, from_all(held)), {}).items()):
                flat = getattr(value, "ndim", 0) == 1 and parameter.requires_grad
                value = whole(safe_get_full_optimizer_state(parameter, key)) if flat else value
                values["state"].setdefault(name, {})[key] = value
    return values


def assert_same(actual, expected, atol=0.0, where=""):
    """Compare nested values; with the default tolerance, bit for bit, types included."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], atol, f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected) and len(actual) == len(expected), where
        for number, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, atol, f"{where}/{number}")
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, atol=atol, rtol=0, msg=lambda text: f"{where}: {text}")
    else:
        assert actual == expected, f"{where}: {actual!r} != {expected!r}"


def flip(path, position=-1):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
