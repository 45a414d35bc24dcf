"""Against the real ColossalAI, which needs an environment of its own: `make test-colossalai`."""

import subprocess
import sys

import pytest
import torch

from booster import Booster, CheckpointDamagedError, CheckpointManager, read_tensors
from tests import ranks
from tests.colossalai import script
from tests.ranks import run
from tests.training import assert_same, flip, rank

ranks.FORKSERVER.set_forkserver_preload(["torch._dynamo", "booster", "colossalai.booster.plugin"])
PLUGINS = ["ddp", "tensor"]


def share(plugin):
    return (rank(), 2) if plugin == "ddp" else (0, 1)


def main(library, plugin, folder, stop, resume=None, weights=None):
    lib = script.library(library)
    booster = lib.Booster(device="cpu", plugin=script.make_plugin(lib, plugin))
    objects = script.set_up(booster, seed=5 if resume or weights else 0)
    first = script.load(str(resume), booster, *objects) if resume else 0
    if weights:
        booster.load_model(objects[0], str(weights))
    script.train(booster, *objects, range(first, stop), share(plugin))
    script.save(str(folder), booster, *objects, 0, stop, lib.DistCoordinator())


def reference(steps):
    booster = Booster("cpu")
    objects = script.set_up(booster, seed=0)
    script.train(booster, *objects, range(steps))
    return objects[0].state_dict()


@pytest.mark.parametrize("plugin", PLUGINS)
def test_one_script_under_both_libraries(tmp_path, plugin):
    for library in ("booster", "colossalai"):
        run(2, main, library, plugin, tmp_path / library, 3)
        assert_same(read_tensors(tmp_path / library / "epoch-0_step-3"), reference(3), 1e-5)

    run(2, main, "booster", plugin, tmp_path / "resumed", 5, resume=tmp_path / "colossalai/epoch-0_step-3")
    assert_same(read_tensors(tmp_path / "resumed/epoch-0_step-5"), reference(5), 1e-5)
    run(2, main, "colossalai", plugin, tmp_path / "loaded", 0, weights=tmp_path / "booster/epoch-0_step-3/modeling")
    assert_same(read_tensors(tmp_path / "loaded/epoch-0_step-0"), read_tensors(tmp_path / "booster/epoch-0_step-3"))


def unsharded(folder):
    lib = script.library("colossalai")
    booster = lib.Booster(device="cpu", plugin=script.make_plugin(lib, "tensor"))
    model, optimizer, scheduler = script.set_up(booster, seed=0)
    script.train(booster, model, optimizer, scheduler, range(2))
    booster.save_model(model, str(folder / "model.safetensors"), use_safetensors=True)
    booster.save_optimizer(optimizer, str(folder / "optimizer"))
    booster.save_lr_scheduler(scheduler, str(folder / "lr_scheduler"))


def whole_folder(source, target):
    booster = Booster("cpu", plugin="zero3")
    model, optimizer, scheduler = script.set_up(booster, seed=5)
    metadata = booster.load_checkpoint(source, {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler})
    script.train(booster, model, optimizer, scheduler, range(2, 4))
    booster.save_model(model, target)
    return metadata


def test_load_checkpoint_reads_its_folders(tmp_path):
    (tmp_path / "files").mkdir()
    run(2, unsharded, tmp_path / "files")
    run(2, main, "colossalai", "ddp", tmp_path, 2)
    for name, metadata in (("files", {}), ("epoch-0_step-2", {"epoch": 0, "step": 2, "sample_start_index": 8})):
        assert run(3, whole_folder, tmp_path / name, tmp_path / "weights") == [metadata] * 3
        assert_same(read_tensors(tmp_path / "weights"), reference(4), 1e-5)


def bridged(plugin, folder, stop, seed):
    booster = Booster("cpu", plugin=script.make_plugin(script.library("colossalai"), plugin))
    model, optimizer, scheduler = script.set_up(booster, seed)
    state = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler}
    with CheckpointManager(booster, folder, state, every_steps=1, keep_last=2) as manager:
        for step in range(manager.resume(), stop):
            script.train(booster, model, optimizer, scheduler, [step], (booster.plugin.dp_rank, booster.plugin.dp_size))
            manager.maybe_save(step + 1)
    return torch.rand(1)


@pytest.mark.parametrize("plugin", PLUGINS)
def test_the_bridge_resumes_exactly_past_damage(tmp_path, plugin):
    straight = run(2, bridged, plugin, tmp_path / "straight", 4, 0)
    run(2, bridged, plugin, tmp_path / "resumed", 3, 0)
    flip(next((tmp_path / "resumed/step-000000003/optimizer").glob("*.safetensors")))
    with pytest.raises(CheckpointDamagedError):
        read_tensors(tmp_path / "resumed/step-000000003", part="optimizer")
    assert_same(run(2, bridged, plugin, tmp_path / "resumed", 4, 7), straight)
    weights = read_tensors(tmp_path / "resumed/step-000000004")
    assert_same(weights, read_tensors(tmp_path / "straight/step-000000004"))
    assert_same(weights, reference(4), 1e-5)

    run(3, whole_folder, tmp_path / "resumed/step-000000004", tmp_path / "moved")
    opened = type(script.make_model(0)).from_pretrained(tmp_path / "straight/step-000000004/modeling")
    assert_same(dict(opened.state_dict()), weights)


def test_the_benchmark_has_it_as_a_peer(tmp_path):
    options = ["--gigabytes=0.01", "--rounds=1", "--plugins=ddp", "--contenders", "booster", "colossalai"]
    command = [sys.executable, "-m", "benchmarks.checkpoint", *options, f"--folder={tmp_path}"]
    assert "| colossalai" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
