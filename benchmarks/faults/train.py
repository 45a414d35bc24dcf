"""The training script of the faulted job. All that a restart could get wrong shows in its weights."""

import os
import sys
from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from booster import Booster, CheckpointManager, launch_from_torch
from booster.plugins import Policy, get_plugin

VOCABULARY, WIDTH = 101, 128


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.dropout(self.down(F.gelu(self.up(self.norm(x)))))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


POLICY = Policy(
    tensor={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}, layers="blocks", first="embed", last="head"
)


def loss_of(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def main() -> None:
    plugin, job, disk, mode = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4]

    def log(event: str, step: int) -> None:
        with open(job / "events", "a") as file:
            file.write(f"{event} {step} {os.environ['RANK']} {os.getpid()}\n")

    def last_step() -> int | None:
        return int((job / "last").read_text()) if (job / "last").exists() else None

    log("started", 0)
    launch_from_torch(verbose=False)
    booster = Booster(plugin=get_plugin(plugin, **({"custom_policy": POLICY} if plugin.startswith("hybrid") else {})))
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 17)
    loader = booster.plugin.prepare_dataloader(torch.randint(VOCABULARY, (203, 64)), 8, shuffle=True, drop_last=True)
    model, optimizer, _, loader, scheduler = booster.boost(model, optimizer, None, loader, scheduler)
    state = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler, "dataloader": loader}
    saving = {"every_steps": 7, "keep_last": 2, "memory_every": 1, "memory_replicas": 1} if mode == "faulted" else {}
    with CheckpointManager(booster, disk / "run", state, **saving) as run:
        step = run.resume()
        log("resumed", step)
        batches = (batch for _ in count() for batch in loader)
        while step != last_step():
            booster.execute_pipeline(batches, model, loss_of, optimizer)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            step += 1
            log("trained", step)
            run.maybe_save(step)
        booster.save_checkpoint(job / "end", state)


if __name__ == "__main__":
    main()
