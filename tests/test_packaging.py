"""A wheel and a git URL both install one package, which works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
SCRIPT = """
import sys, torch, booster
engine = booster.Booster("cpu", plugin="zero3")
model = engine.boost(torch.nn.Linear(2, 2))[0]
engine.save_checkpoint("c", {"model": model}, metadata={"step": 3})
assert engine.load_checkpoint("c", {"model": model}) == {"step": 3}
ours = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "booster"]
assert all(file.startswith(sys.argv[1]) for file in ours), ours
assert "transformers" not in sys.modules
"""


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow_except("wheel")
@pytest.mark.parametrize("how", ["wheel", "git"])
def test_installing(tmp_path, how):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("booster", "plugins", "checkpoint_io"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if how == "wheel":
        call(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("booster_train-*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            call(*git, *command, cwd=source)
        package = f"git+file://{source}"
    call(*PIP, "install", *OFFLINE, "--target", site, package)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "booster"}
    assert (site / "booster/py.typed").exists() and (site / "booster/integrations/lightning.py").exists()
    call(sys.executable, "-c", SCRIPT, site, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
