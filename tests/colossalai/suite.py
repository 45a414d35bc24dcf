"""Against the real ColossalAI, which needs an environment of its own: `make test-colossalai`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from colossalai.nn import lr_scheduler

import booster as package
from booster import Booster, CheckpointDamagedError, CheckpointManager, read_tensors
from tests import ranks
from tests.architectures import contents, tiny
from tests.colossalai import exports, script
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


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Models of transformers 4, after training under version 5, which has other names and shapes in memory."""
    folder = tmp_path_factory.mktemp("exports")
    for name in exports.NAMES:
        tiny(name).save_pretrained(folder / name / "base")
    python = os.environ.get("MAIN_PYTHON", Path(__file__).parents[2] / ".venv/bin/python")
    subprocess.run([python, "-m", exports.__name__, folder], check=True)
    return folder


@pytest.mark.parametrize("way", ["live", "converted"])
@pytest.mark.parametrize("name", exports.NAMES)
def test_transformers_4_opens_the_exports_of_transformers_5(exported, name, way):
    assert transformers.__version__.startswith("4.")
    model, report = getattr(transformers, name).from_pretrained(exported / name / way, output_loading_info=True)
    assert not any(report.values()), report
    assert contents(exported / name / way)["weights"].keys() == contents(exported / name / "base")["weights"].keys()
    assert_same(exports.outputs(model), torch.load(exported / name / "outputs.pt"), 1e-4)


def export_through_the_bridge(folder):
    booster = Booster("cpu", plugin=script.make_plugin(script.library("colossalai"), "tensor"))
    booster.save_pretrained(script.set_up(booster, seed=0)[0], folder)


def test_exports_under_transformers_4(tmp_path):
    models = {name: tiny(name) for name in ("MixtralForCausalLM", "GPT2LMHeadModel")}
    for name, model in models.items():
        package.save_pretrained(model, tmp_path / name, dtype="bf16")
        model.bfloat16().save_pretrained(tmp_path / "theirs")
        assert_same(contents(tmp_path / name), contents(tmp_path / "theirs"))
    run(2, export_through_the_bridge, tmp_path / "bridge")
    script.make_model(0).save_pretrained(tmp_path / "theirs")
    assert_same(contents(tmp_path / "bridge"), contents(tmp_path / "theirs"))


@pytest.mark.parametrize("saved_at", [2, 5, 40])
@pytest.mark.parametrize("name", ["LinearWarmupLR", "CosineAnnealingWarmupLR"])
def test_the_schedulers_follow_theirs_and_go_on_from_their_files(tmp_path, name, saved_at):
    theirs, ours, resumed = (
        getattr(library, name)(torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1.0), 1000, warmup_steps=5)
        for library in (lr_scheduler, package, package)
    )
    assert script.rates(ours, saved_at) == pytest.approx(script.rates(theirs, saved_at), abs=1e-5)
    torch.save(theirs.state_dict(), tmp_path / "lr_scheduler")
    Booster("cpu").load_lr_scheduler(resumed, tmp_path / "lr_scheduler")
    resumed.optimizer.load_state_dict(theirs.optimizer.state_dict())
    expected = pytest.approx(script.rates(theirs, 1000 - saved_at), abs=1e-5)
    assert script.rates(ours, 1000 - saved_at) == expected and script.rates(resumed, 1000 - saved_at) == expected


def test_the_benchmark_has_it_as_a_peer(tmp_path):
    options = ["--gigabytes=0.01", "--rounds=1", "--plugins=ddp", "--contenders", "booster", "colossalai"]
    command = [sys.executable, "-m", "benchmarks.checkpoint", *options, f"--folder={tmp_path}"]
    assert "| colossalai" in subprocess.run(command, check=True, capture_output=True, text=True).stdout
