"""The `booster` command, and `read_tensors`."""

import json
import subprocess
import sys

import pytest
import torch

from booster import Booster, CheckpointManager, CheckpointMismatchError, read_tensors
from booster.cli import main
from tests.checkpoint_io.test_foreign import assert_resumes, by_accelerate, by_deepspeed, plain_objects
from tests.checkpoint_io.test_huggingface import TOKENS, build, open_strictly
from tests.checkpoint_io.test_portability import bytes_read
from tests.ranks import run
from tests.training import assert_same, flip, start, values_of


@pytest.fixture
def booster(capsys):
    def call(*arguments, status=0):
        """Both as text and, unless it writes, as JSON."""
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        call.text = "".join(capsys.readouterr())
        if arguments[0] != "convert":
            assert main([*map(str, arguments), "--json"]) == status
            return json.loads(capsys.readouterr().out)

    return call


def a_run(folder):
    trained = start("zero3")
    with CheckpointManager(trained.booster, folder, trained.state) as manager:
        for step in (1, 2, 3):
            trained.train(1)
            manager.save(step, {"note": "[bold]"}, {"loss": 1 / step})
    return trained.values()


@pytest.fixture
def steps(tmp_path):
    run(2, a_run, tmp_path / "run")
    return [tmp_path / f"run/step-00000000{step}" for step in (1, 2, 3)]


def test_inspect(booster, steps, tmp_path):
    found = booster("inspect", steps[2], "--tensors")
    assert (found["format"], found["plugin"], found["world_size"]) == ("Booster", "zero3", 2)
    assert found["parts"]["modeling"]["tensors"]["embed.weight"] == {"dtype": "float32", "shape": [33, 10]}
    assert all(words in booster.text for words in ("note=[bold]", "lr_scheduler", "embed.weight/exp_avg"))
    flip(steps[0] / "checkpoint.json", 30)
    rows = booster("inspect", tmp_path / "run")["checkpoints"]
    assert [(row["step"], row.get("metrics")) for row in rows] == [(2, {"loss": 0.5}), (3, {"loss": 1 / 3}), (1, None)]
    assert "damaged" in booster.text
    assert "does not exist" in booster("inspect", tmp_path / "nowhere", status=2)["error"]


def test_verify_lists_all_damage(booster, steps, tmp_path):
    assert booster("verify", tmp_path / "run")["intact"]
    shards = sorted(steps[1].glob("*/*.safetensors"))
    harmed = [shards[0], shards[-1], shards[-2], steps[1] / "lr_scheduler"]
    flip(harmed[0]), flip(harmed[1]), harmed[2].unlink(), flip(harmed[3], 40)
    rows = booster("verify", tmp_path / "run", status=1)["checkpoints"]
    assert [len(row["damage"]) for row in rows] == [0, 4, 0]
    assert all(str(path) in booster.text for path in harmed)
    assert len(booster("verify", steps[1] / "optimizer", status=1)["checkpoints"][0]["damage"]) == 2


def test_verify_single_files(booster, tmp_path):
    model = build("gpt2")
    model.save_pretrained(tmp_path / "theirs")
    assert not booster("verify", tmp_path / "theirs")["checkpoints"][0]["checksums"]
    for name in ("ours.pt", "ours.safetensors"):
        Booster("cpu").save_model(model, tmp_path / name)
        assert booster("verify", tmp_path / name)["checkpoints"][0]["checksums"]
        flip(tmp_path / name, -3000)
        booster("verify", tmp_path / name, status=1)


def test_diff(booster, steps, tmp_path):
    assert booster("diff", steps[0], steps[0])["same"]
    found = {row["name"]: row for row in booster("diff", steps[0], steps[1], status=1)["differences"]}
    gap = (read_tensors(steps[0])["embed.weight"] - read_tensors(steps[1])["embed.weight"]).abs().max()
    assert found["embed.weight"]["max_abs"] == pytest.approx(float(gap)) and "frozen.weight" not in found
    assert {"gain/step", "gain/exp_avg", "last_epoch", "param_groups[0].lr"} <= found.keys()
    weights = read_tensors(steps[0])
    torch.save({**weights, "gain": weights["gain"] + 1e-4}, tmp_path / "near.pt")
    booster("diff", steps[0] / "modeling", tmp_path / "near.pt", status=1)
    booster("diff", steps[0] / "modeling", tmp_path / "near.pt", "--atol=1e-3")
    assert "Name one of its checkpoints" in booster("diff", tmp_path / "run", steps[0], status=2)["error"]


@pytest.mark.slow_except("booster")
@pytest.mark.parametrize("source", ["deepspeed", "accelerate", "booster"])
def test_convert_to_ours_and_to_plain_pytorch(booster, tmp_path, source):
    path = tmp_path / "source"
    if source == "booster":
        run(2, a_run, path)
        path /= "step-000000003"
    else:
        run(2, by_deepspeed, path, {"stage": 3}) if source == "deepspeed" else run(
            2, by_accelerate, path, safe_serialization=False
        )
    booster("convert", path, tmp_path / "ours", "--shard-size=1KB")
    booster("verify", tmp_path / "ours")
    assert_resumes(tmp_path / "ours", ("zero3", 3))
    booster("convert", path, tmp_path / "ours", status=2)
    assert "--overwrite" in booster.text

    booster("convert", path, tmp_path / "plain.pt")
    saved, resumed = torch.load(tmp_path / "plain.pt"), start(None, seed=7)
    if source == "deepspeed":  # it does not record frozen parameters
        for group in resumed.optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
    for key, each in resumed.state.items():
        each.load_state_dict(saved[key])
    resumed.step = 3
    assert_same(values_of(resumed.train(2).model), values_of(start(None).train(5).model), 1e-5)


def test_convert_to_transformers(booster, tmp_path):
    model = build("llama tied")
    torch.save({"state_dict": {f"module.{key}": value for key, value in model.state_dict().items()}}, tmp_path / "c.pt")
    booster("convert", tmp_path / "c.pt", tmp_path / "hf", "--to=hf", status=2)
    assert "--config" in booster.text
    model.config.save_pretrained(tmp_path / "config")
    booster("convert", tmp_path / "c.pt", tmp_path / "hf", "--to=hf", "--config", tmp_path / "config")
    assert_same(open_strictly(tmp_path / "hf")(TOKENS).logits, model(TOKENS).logits)
    booster("convert", tmp_path / "hf", tmp_path / "half", "--to=hf", "--dtype=bf16", "--shard-size=2KB")
    assert_same(values_of(open_strictly(tmp_path / "half")), values_of(model.bfloat16()))
    assert len(list((tmp_path / "half").glob("*.safetensors"))) > 2
    booster("convert", tmp_path / "hf", tmp_path / "x.pt", "--dtype=bf16", status=2)


def test_plugins(booster):
    found = booster("plugins")["plugins"]
    assert found["hybrid"]["options"]["tp_size"] == "1" and found["deepspeed"]["available"]


def test_it_runs_as_a_program(tmp_path):
    torch.save(plain_objects()[0].state_dict(), tmp_path / "c.pt")
    command = [sys.executable, "-m", "booster", "verify", tmp_path / "c.pt"]
    assert "no checksums" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_read_tensors_reads_only_what_is_asked(steps, tmp_path):
    expected = start(None).train(3).values()
    assert_same(read_tensors(steps[2]), expected["weights"], 1e-5)
    assert list(read_tensors(steps[2], ["gain", "blocks.*.up.bias"])) == [
        "gain",
        "blocks.0.up.bias",
        "blocks.1.up.bias",
    ]
    moment = read_tensors(steps[2], "embed.weight/exp_avg", part="optimizer")
    assert_same(list(moment.values()), [expected["state"]["embed.weight"]["exp_avg"]], 1e-5)
    with pytest.raises(CheckpointMismatchError, match="has no tensor 'gian'"):
        read_tensors(steps[2], "gian")
    Booster("cpu").save_model(torch.nn.Linear(2048, 2048), tmp_path / "large", shard=True)
    before = bytes_read()
    read_tensors(tmp_path / "large", "bias")
    assert bytes_read() - before < 2048 * 2048


def test_verify_overlooks_no_part_of_a_folder(booster, tmp_path):
    trained = start("single").train(1)
    trained.save(tmp_path / "parts")
    trained.booster.save_model(trained.model, tmp_path / "parts/ema.safetensors")
    trained.booster.save_model(trained.model, tmp_path / "parts/teacher", shard=True, prefix="x")
    assert booster("inspect", tmp_path / "parts")["parts"].keys() == {
        "modeling",
        "optimizer",
        "lr_scheduler",
        "ema",
        "teacher",
    }
    booster("convert", tmp_path / "parts", tmp_path / "whole")
    booster("verify", tmp_path / "whole/checkpoint.json")
    (tmp_path / "whole/checkpoint.json").unlink()
    booster("verify", tmp_path / "whole", status=1)
    flip(tmp_path / "parts/ema.safetensors")
    booster("verify", tmp_path / "parts", status=1)
    flip(tmp_path / "parts/ema.safetensors")
    next(tmp_path.glob("parts/optimizer/*.json")).unlink()
    booster("verify", tmp_path / "parts", status=1)


def test_diff_overlooks_no_tensor(booster, tmp_path):
    for name, value in (("a", 0.0), ("b", 1.0)):
        torch.save({"ema": {"decay": 0.9, "shadow": [torch.full((2,), value)]}}, tmp_path / name)
    assert booster("diff", tmp_path / "a", tmp_path / "b", status=1)["differences"][0]["name"] == "shadow.0"
    torch.save({"epoch": 1}, tmp_path / "c")
    booster("diff", tmp_path / "c", tmp_path / "c", status=2)
