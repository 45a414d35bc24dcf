"""`gather_weights=False`: weights that stay in the pieces that ranks hold."""

import json
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from booster import Booster, CheckpointError, CheckpointManager, read_tensors
from booster.checkpoint_io.save.exchange import ChunkExchange
from booster.cli import main
from tests import faults
from tests.checkpoint_io.test_crashes import assert_old_then_new, save_step, step_after_a_crash
from tests.ranks import run
from tests.splitting import job, stored_values
from tests.training import assert_same, start, values_of


def save_both_ways(plugin, folder):
    trained = job(plugin, "llama", "adamw")
    trained.train(1)
    trained.save(folder / "whole")
    trained.save(folder / "pieces")
    with mock.patch.object(ChunkExchange, "send", side_effect=AssertionError):
        trained.save(folder / "pieces", gather_weights=False, use_async=True)
        trained.booster.wait()


@pytest.mark.slow_except("zero3")
@pytest.mark.parametrize("plugin", ["zero3", "hybrid:tp_size=2"])
def test_nothing_is_sent_and_only_transformers_needs_a_conversion(tmp_path, plugin):
    run(2, save_both_ways, plugin, tmp_path)
    whole, pieces = tmp_path / "whole", tmp_path / "pieces"
    assert_same(stored_values(pieces, "llama", "adamw"), stored_values(whole, "llama", "adamw"))
    assert_same(read_tensors(pieces / "modeling"), read_tensors(whole / "modeling"))
    assert json.loads((pieces / "checkpoint.json").read_text())["booster"]["format"] == 4
    with pytest.raises(OSError, match=r"model\.safetensors"):
        AutoModelForCausalLM.from_pretrained(pieces / "modeling")
    for command in (["verify", pieces], ["diff", whole, pieces], ["convert", pieces, tmp_path / "hf", "--to", "hf"]):
        assert main(list(map(str, command))) == 0
    exported, expected = (AutoModelForCausalLM.from_pretrained(each) for each in (tmp_path / "hf", whole / "modeling"))
    assert_same(values_of(exported), values_of(expected))


def test_whole_weights_that_are_saved_over_pieces_replace_them(tmp_path):
    booster, (old, new, loaded) = Booster("cpu"), (nn.Linear(2, 2) for _ in range(3))
    with pytest.raises(CheckpointError, match="must be True or False"):
        booster.save_checkpoint(tmp_path, {"model": old}, gather_weights=None)
    booster.save_checkpoint(tmp_path, {"model": old}, gather_weights=False)
    booster.save_model(new, tmp_path / "modeling", shard=True)
    booster.load_model(loaded, tmp_path / "modeling")
    assert loaded.weight.equal(new.weight) and not list(tmp_path.rglob("*pieces*"))


def managed(folder, steps):
    booster, model = Booster("cpu", plugin="zero3"), nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 4))
    model[0].requires_grad_(False)
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model[1].parameters()))
    options = {"keep_last": 2, "mirror": folder / "mirror", "gather_weights": False, "memory_every": 1}
    with CheckpointManager(booster, folder / "run", {"model": model, "optimizer": optimizer}, **options) as manager:
        for step in range(manager.resume(), steps):
            booster.backward(model(torch.ones(256)).sum(), optimizer)
            optimizer.step()
            manager.save(step + 1)
        report = manager.wait()
    return values_of(model, optimizer), report.reused_bytes


def test_a_manager_prunes_mirrors_and_shares_frozen_pieces(tmp_path):
    saved, reused = run(2, managed, tmp_path, 3)[0]
    assert reused > 4 * 256 * 256
    assert sorted(path.name for path in (tmp_path / "run").glob("step*")) == ["step-000000002", "step-000000003"]
    (tmp_path / "run").rename(tmp_path / "lost")
    assert_same(run(3, managed, tmp_path, 0)[0][0], saved)


def save_in_pieces(folder, album):
    trained = start("zero3").train(2)
    with faults.photographing(folder, album):
        trained.booster.save_checkpoint(folder, trained.state, metadata={"step": 2}, gather_weights=False)


@pytest.mark.slow
def test_a_crash_while_pieces_replace_whole_weights_leaves_all_old_or_all_new(tmp_path):
    folder, album = tmp_path / "c", tmp_path / "album"
    run(2, save_step, "zero3", folder, 1)
    run(2, save_in_pieces, folder, album)
    assert_old_then_new([step_after_a_crash(each) for each in (*faults.photographs(album), folder)], 1, 2)
