"""What large jobs rely on: cached plans, small messages, and tiled indexes."""

import json
from unittest import mock

import pytest
import torch

from benchmarks import scaling
from booster import Booster, CheckpointDamagedError
from booster.checkpoint_io.save import index_builder, plan_exchange
from booster.cli import main
from tests.checkpoint_io.test_untrusted import reseal
from tests.ranks import run
from tests.training import assert_same, rank, start


def plans_made(folder):
    booster, made = Booster("cpu", plugin="ddp"), []
    with mock.patch.object(plan_exchange, "make_rank_plan", side_effect=plan_exchange.make_rank_plan) as planned:
        for value in [
            {"a": torch.ones(4)},
            {"a": torch.zeros(4)},
            {"b": torch.ones(4)},
            {"a": torch.ones(5)},
            {"a": torch.ones(4).half()},
            {"a": torch.ones(4)},
        ]:
            booster.save_model(booster.boost(torch.nn.ParameterDict(value))[0], folder, shard=True)
            made.append(planned.call_count)
        if rank() == 1:
            booster.checkpoint_io.session._plan_cache.clear()
        booster.save_model(booster.boost(torch.nn.ParameterDict(value))[0], folder, shard=True)
        return [*made, planned.call_count]


def test_a_plan_serves_again_until_something_changes_on_any_rank(tmp_path):
    assert run(2, plans_made, tmp_path) == [[1, 1, 2, 3, 4, 4, 5]] * 2


def save_tiled(plugin, folder):
    index_builder.MAX_LISTED_PIECES = 0
    trained = start(plugin).train(2)
    trained.save(folder, size_per_shard=0.001)
    return trained.values()


def load(plugin, folder):
    return start(plugin, seed=3).load(folder).values()


@pytest.mark.slow_except("zero3")
@pytest.mark.parametrize("plugin", ["zero3", "deepspeed:stage=3"])
def test_a_tiled_index_loads_in_any_layout(tmp_path, plugin):
    for _ in range(2):
        saved = run(3, save_tiled, plugin, tmp_path)[0]
    body = json.loads((tmp_path / "optimizer/optimizer.safetensors.index.json").read_text())["booster"]
    assert body["format"] == 2 and len(body["files"]) == len(list(tmp_path.glob("optimizer/*.safetensors"))) > 3
    assert_same(run(2, load, "zero3", tmp_path)[0], saved)
    assert_same(load("single", tmp_path), saved)
    assert main(["verify", str(tmp_path)]) == 0


def test_a_malformed_tiled_index_is_damage(tmp_path):
    run(2, save_tiled, "zero3", tmp_path)
    path = tmp_path / "optimizer/optimizer.safetensors.index.json"
    original = path.read_text()
    for edit in [
        lambda body: body["tilings"][0]["pieces"].pop(),
        lambda body: body["tilings"].clear(),
        lambda body: body["writers"][0].pop(),
        lambda body: body["writers"][0].reverse(),
        lambda body: body["writers"].__setitem__(0, [7, 8]),
        lambda body: body["tensors"]["embed.weight/exp_avg"].update(tiling=-1),
    ]:
        edit((document := json.loads(original))["booster"])
        reseal(path, document)
        with pytest.raises(CheckpointDamagedError):
            load("single", tmp_path)


def test_messages_and_index_grow_with_the_ranks_and_not_with_ranks_times_tensors(monkeypatch):
    monkeypatch.setattr(index_builder, "MAX_LISTED_PIECES", 0)  # else the smallest is listed, and larger than the rest

    def measure(layers, ranks):
        return scaling.ours(scaling.Llama(layers, 512, 1024, 128, 1024), ranks, 1)

    small, deep, wide, both = (measure(layers, ranks) for ranks in (32, 128) for layers in (16, 64))
    # With ranks times tensors, the factor would be 4. A first save's plan goes once to each of log2(ranks) branches.
    for name, factor in (("first_bytes", 2), ("later_bytes", 1.3), ("index_bytes", 1.3)):
        assert both[name] - deep[name] < factor * (wide[name] - small[name]), name
    assert measure(40, 8)["balance"] < 1.1
