"""A program imports only what it uses. `python -m benchmarks.startup` measures the time that this saves."""

import json
import subprocess
import sys

import pytest

import booster


def imported_by(code):
    script = f"import atexit, json, sys; atexit.register(lambda: print(json.dumps(list(sys.modules))))\n{code}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return result.returncode, set(json.loads(result.stdout.splitlines()[-1])), result.stdout + result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--help"], 0, "Work with checkpoints"),
        (["convert", "--help"], 0, "--shard-size"),
        (["--version"], 0, booster.__version__),
        ([], 2, "required"),
        (["verify"], 2, "required: path"),
        (["convert", "a", "b", "--shard-size=big"], 2, "not a size"),
        (["convert", "a", "b.pt", "--dtype=bf16"], 2, "does not apply to --to torch"),
        (["plan", "a", "--devices=8", "--memory=80"], 2, "Give a unit"),
        (["inspect", "a", "--storage-options", "{"], 2, "not valid JSON"),
    ],
)
def test_help_and_argument_errors_need_no_torch(arguments, status, words):
    code, modules, output = imported_by(f"from booster.cli import main; sys.exit(main({arguments}))")
    assert code == status and words in output and "torch" not in modules


def test_booster_imports_no_engine_until_it_is_used_and_that_leaves_the_generators_alone():
    code, _, output = imported_by("""
from booster import Booster, CheckpointManager, launch_from_torch
heavy = ["torch._dynamo", "torchdata", *(f"torch.distributed.{name}" for name in ("tensor", "fsdp", "pipelining"))]
assert not [name for name in heavy if name in sys.modules]

import booster, pickle
from booster.checkpoint_io.core import rng
def generators():
    state = rng.host_state()
    return pickle.dumps([state["python"], state["numpy"], state["torch"].tolist()])

before = generators()
for package in (booster, booster.plugins, booster.checkpoint_io):
    assert set(package.__all__) <= set(dir(package))
    assert all(getattr(package, name).__name__ == name for name in package.__all__)
assert "torch.distributed.pipelining" in sys.modules and generators() == before
""")
    assert code == 0, output


def test_an_unknown_name_is_an_ordinary_error():
    assert not hasattr(booster, "Boster")
    with pytest.raises(ImportError, match="Boster"):
        from booster import Boster  # noqa: F401
