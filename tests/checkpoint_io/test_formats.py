"""Checkpoints that released versions wrote still open, whole.

The folders under tests/formats are never rewritten. For a new format version, add one with
`python -m tests.checkpoint_io.test_formats`.
"""

import json
import math
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from booster import Booster, CheckpointManager, PerRank, dcp
from booster.checkpoint_io.save import index_builder
from booster.checkpoint_io.version import FORMAT_VERSION
from booster.integrations.engine import save_objects, shared_session
from tests.checkpoint_io.test_values import described
from tests.checkpoint_io.test_whole_run import Box
from tests.ranks import run
from tests.training import assert_same, rank, values_of

FORMATS = Path(__file__).parent.parent / "formats"
METADATA = {"epoch": 0, "best": math.inf, "betas": (0.9, 0.99)}
TYPED = [np.arange(2100), np.ma.masked_less([1, 2], 2), bytearray(b"x"), defaultdict(list, a=[1]), b"y" * 17_000]


def build(plugin):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    booster = Booster("cpu", "fp16", f"{plugin}:initial_scale=8,growth_interval=1")
    loader = booster.plugin.prepare_dataloader(torch.arange(36.0).view(12, 3), 2)
    model, optimizer, _, loader, _ = booster.boost(model, optimizer, dataloader=loader)
    state = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler, "data": loader, "box": Box()}
    return booster, state


def plain_values(state):
    values = values_of(state["model"], state["optimizer"])
    tensors = {**values["weights"], **{f"{n}/{k}": v for n, entry in values["state"].items() for k, v in entry.items()}}
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def write(folder):
    index_builder.MAX_LISTED_PIECES = 0  # as in a large job
    booster, state = build("zero3")
    model, optimizer = state["model"], state["optimizer"]
    batches = iter(state["data"])
    booster.backward(model(next(batches)).sin().sum(), optimizer)
    optimizer.step()
    state["lr_scheduler"].step()
    state["box"].value = {3: torch.arange(3), "text": b"x"}
    random.seed(rank())
    state |= {"typed": Box(TYPED), "packed": list(torch.arange(17))}
    with CheckpointManager(
        booster, folder / "run", {**state, "own": PerRank(Box(rank()))}, gather_weights=False
    ) as manager:
        manager.save(1, METADATA, {"loss": 0.5})
    for suffix in ("safetensors", "pt"):
        booster.save_model(model, folder / f"m.{suffix}")
        booster.save_optimizer(optimizer, folder / f"o.{suffix}")
    booster.save_model(model, folder / "torch", shard=True, use_safetensors=False)
    booster.save_optimizer(optimizer, folder / "torch", shard=True, use_safetensors=False)
    return plain_values(state)


def read(folder, plugin):
    expected = json.loads((folder / "expected.json").read_text())
    booster, state = build(plugin)
    own, same_size = Box(), booster.plugin.dp_size == 2
    loaded = booster.load_checkpoint(
        folder / "run/step-000000001", {**state, "own": PerRank(own) if same_size else None}
    )
    assert (loaded, plain_values(state)) == (METADATA, expected)
    assert not same_size or (own.value, random.random()) == (rank(), random.Random(rank()).random())
    assert (state["optimizer"].loss_scale, state["optimizer"].param_groups[0]["lr"]) == (16, 0.05)
    assert (state["lr_scheduler"].last_epoch, next(iter(state["data"]))[0, 0]) == (1, 12 + 3 * rank())
    assert_same(state["box"].value, {3: torch.arange(3), "text": b"x"})
    if int(folder.name[1:]) >= 3:
        added = {"typed": Box(), "packed": []}
        booster.load_checkpoint(folder / "run/step-000000001", added)
        assert described([added["typed"].value, added["packed"]]) == described([TYPED, list(torch.arange(17))])
    assert CheckpointManager(booster, folder / "run", state, best_metric="loss").best_step() == 1
    for model, optimizer in (("m.safetensors", "o.safetensors"), ("m.pt", "o.pt"), ("torch", "torch")):
        booster, state = build(plugin)
        booster.load_model(state["model"], folder / model)
        booster.load_optimizer(state["optimizer"], folder / optimizer)
        assert plain_values(state) == expected


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize(("plugin", "ranks"), [("zero3", 2), ("single", 1)])
def test_every_format_version_opens(version, plugin, ranks):
    run(ranks, read, FORMATS / f"v{version}", plugin)


def host_objects(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2))
    return {"model": model, "optimizer": torch.optim.AdamW(model[1].parameters())}


def write_as_hosts_do(folder):
    state = host_objects(0)
    state["model"](torch.ones(2)).sum().backward()
    state["optimizer"].step()
    dcp.save(state | {"step": 7}, checkpoint_id=folder / "tree")
    save_objects(shared_session(), folder / "top", state, False, at_top=["model"], kept_frozen={"model": ()})
    (folder / "expected.json").write_text(json.dumps(plain_values(state)))


def test_what_format_3_has_for_other_libraries_loops():
    folder = FORMATS / "v3-hosts"
    expected = json.loads((folder / "expected.json").read_text())
    dcp.load(state := host_objects(1) | {"step": 0}, checkpoint_id=folder / "tree")
    assert (plain_values(state), state["step"]) == (expected, 7)
    Booster("cpu").load_checkpoint(folder / "tree", state := host_objects(1))
    assert plain_values(state) == expected
    Booster("cpu").load_checkpoint(folder / "top", state := host_objects(1))
    frozen = {name: value for name, value in plain_values(host_objects(1)).items() if name.startswith("0.")}
    assert plain_values(state) == expected | frozen


if __name__ == "__main__":
    from tests.checkpoint_io import test_formats

    target = FORMATS / f"v{FORMAT_VERSION}"
    target.mkdir()
    (target / "expected.json").write_text(json.dumps(run(2, test_formats.write, target)[0]))
    (target / "run/.booster-lock").unlink()
