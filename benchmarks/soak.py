"""Kill a real training run at random moments, again and again, and compare its end with an uninterrupted run's."""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.harness import local
from booster import Booster, CheckpointManager, launch_from_torch

FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(["torch._dynamo", "booster"])


def train(environment: dict[str, str], plugin: str, root: Path, seed: int, stop: int | None, saving: bool) -> None:
    """Train from the newest checkpoint to step `stop`, or for ever, and leave this rank's state beside the run."""
    os.environ.update(environment)
    torch.set_num_threads(1)
    warnings.filterwarnings("error", "Skipping the checkpoint")  # a kill must never leave one that is damaged
    launch_from_torch(seed=seed + int(environment["RANK"]), verbose=False)
    booster = Booster(plugin=plugin)
    model = nn.Sequential(nn.Linear(64, 512), nn.BatchNorm1d(512), nn.Dropout(0.2), nn.Linear(512, 512), nn.Tanh())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 17)
    samples = torch.randn(203, 64, generator=torch.Generator().manual_seed(0))
    loader = booster.plugin.prepare_dataloader(samples, 8, shuffle=True, drop_last=True)
    model, optimizer, _, loader, scheduler = booster.boost(model, optimizer, None, loader, scheduler)
    state = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler, "dataloader": loader}
    with CheckpointManager(booster, root, state, every_steps=2 if saving else None, keep_last=2) as run:
        step = run.resume()
        if step == 0:  # every attempt that starts over starts alike
            torch.manual_seed(booster.plugin.dp_rank)
            with torch.no_grad():
                for parameter in model.parameters():
                    local(parameter).copy_(
                        torch.randn(local(parameter).shape, generator=torch.Generator().manual_seed(0)) / 20
                    )
        batches = (batch for _ in count() for batch in loader)
        while step != stop:
            batch = next(batches)
            booster.backward((model(batch)[:, :64] - batch.sin()).square().mean(), optimizer)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            step += 1
            run.maybe_save(step)
    moments = [state[key] for p in model.parameters() for state in [optimizer.state[p]] for key in sorted(state)]
    tensors = [local(tensor).cpu() for tensor in (*model.state_dict().values(), *moments)]
    torch.save([*tensors, torch.get_rng_state()], root / f"end-{environment['RANK']}.pt")


def attempt(args: argparse.Namespace, root: Path, seed: int, stop: int | None = None, saving: bool = True) -> None:
    """Run to `stop`; or with none, kill the ranks, in a random order, at a random moment."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    environments = [{**shared, "RANK": str(rank), "WORLD_SIZE": str(args.ranks)} for rank in range(args.ranks)]
    ranks = [
        FORKSERVER.Process(target=train, args=(each, args.plugin, root, seed, stop, saving)) for each in environments
    ]
    for process in ranks:
        process.start()
    if stop is None:
        time.sleep(random.uniform(0, args.window))
        if not all(process.is_alive() for process in ranks):
            stop = -1  # it failed by itself
        for process in random.sample(ranks, len(ranks)):
            process.kill()
    for process in ranks:
        process.join()
    if stop is not None and any(process.exitcode for process in ranks):
        sys.exit("FAILED: the run ended with an error.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--plugin", default="zero3", help="a name, which may carry options")
    parser.add_argument("--ranks", type=int, default=2, help="processes")
    parser.add_argument("--kills", type=int, default=200, help="SIGKILLs of the whole job")
    parser.add_argument("--window", type=float, default=1.5, help="the longest that an attempt lives, in seconds")
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="on the disk to test")
    parser.add_argument("--seed", type=int, default=0, help="of the moments of the kills")
    args = parser.parse_args()
    random.seed(args.seed)
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="soak-", dir=args.folder) as folder:
        killed, straight = Path(folder, "killed").absolute(), Path(folder, "straight").absolute()
        observer, reached, mid_save = CheckpointManager(Booster("cpu"), killed, {}), 0, 0
        for kill in range(1, args.kills + 1):
            before = {path: path.stat().st_mtime_ns for path in killed.glob(".*.pending")}
            attempt(args, killed, seed=kill * 1000)
            mid_save += any(before.get(path) != path.stat().st_mtime_ns for path in killed.glob(".*.pending"))
            step = max(observer.steps(), default=0)
            if step < reached:
                sys.exit(f"FAILED: kill {kill} lost the committed step {reached}.")
            reached = step
            if kill % 10 == 0:
                print(f"{kill} kills, {mid_save} of them while saving or pruning; at step {reached}", flush=True)
        stop = reached + 4
        attempt(args, killed, seed=1, stop=stop)
        attempt(args, straight, seed=2, stop=stop, saving=False)
        for name in (f"end-{rank}.pt" for rank in range(args.ranks)):
            pairs = zip(torch.load(killed / name), torch.load(straight / name), strict=True)
            if not all(torch.equal(*pair) for pair in pairs):
                sys.exit(f"FAILED: after {stop} steps, {name} differs from the uninterrupted run's.")
        left = sorted(path.name for path in killed.iterdir() if not path.name.startswith("end-"))
        print(
            f"Bitwise equal to an uninterrupted run after {args.kills} kills and {stop} steps. The folder holds {left}."
        )


if __name__ == "__main__":
    main()
