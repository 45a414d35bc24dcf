"""A training script for test_two_nodes.py. It trains until it is killed, or until step 12."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

from booster import Booster, CheckpointManager, launch_from_torch
from tests import faults


def train(root, mirror, options, stall_at=None):
    """Returns the step that it resumed at, and this rank's state after each later one."""
    booster = Booster(plugin="zero3", storage_options=options)
    model = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.2), nn.Linear(64, 16))
    loader = booster.plugin.prepare_dataloader(torch.linspace(0, 9, 3200).sin().view(-1, 16), 4, shuffle=True)
    model, optimizer, _, loader, _ = booster.boost(model, torch.optim.AdamW(model.parameters()), None, loader)
    state, history = {"model": model, "optimizer": optimizer, "dataloader": loader}, {}

    def stall(_, descriptor, *args):
        if f"step-{stall_at:09d}/optimizer" in os.readlink(f"/proc/self/fd/{descriptor}"):
            run._tiers.join()
            print(f"stalled {os.getpid()}", flush=True)
            time.sleep(100)

    with CheckpointManager(booster, root, state, every_steps=1, keep_last=2, mirror=mirror, mirror_every=5) as run:
        step = resumed = run.resume()
        with faults.before(["ftruncate"] if stall_at else [], stall):
            for batch in loader:
                booster.backward((model(batch) - batch).square().mean(), optimizer)
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                history[step] = [each.to_local().flatten().tolist() for each in model.parameters()]
                run.maybe_save(step)
                if step == 12:
                    return resumed, history


if __name__ == "__main__":
    root, mirror, options, seed, stall_at = json.loads(sys.argv[1])
    launch_from_torch(seed=seed + int(os.environ["RANK"]))
    Path(f"{root}.json").write_text(json.dumps(train(root, mirror, options, stall_at)))
