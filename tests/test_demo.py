"""The example, as torchrun runs it, and the benchmarks at a toy size."""

import contextlib
import importlib
import io
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import chart, harness
from examples.text_data import read_text
from tests.ranks import run
from tests.training import assert_same

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def launch(*command):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, command)], cwd=ROOT, env=ENVIRONMENT, **options)


def finish(process):
    output = process.communicate(timeout=250)[0]
    assert process.returncode == 0, output
    return output


def demo(out, steps, *options):
    return "examples/finetune.py", "--model=tiny", f"--out={out}", f"--steps={steps}", *options


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


def weights(folder):
    return {name: value for file in folder.glob("modeling/*.safetensors") for name, value in load_file(file).items()}


def script(*command):
    """Without a launcher's seconds of start-up."""
    sys.argv, sys.path[0] = list(command), str(ROOT / "examples")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / command[0]), run_name="__main__")
    return output.getvalue()


def test_the_demo_survives_a_kill_and_sigterm_and_resumes_under_another_plugin(tmp_path):
    job = launch(*TORCHRUN, "--max-restarts=1", *demo(tmp_path / "killed", 10**6))
    wait_for(tmp_path / "killed/step-000000010/checkpoint.json", job)
    workers = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(workers[-1]), signal.SIGKILL)
    assert any(re.search(r"zero3 from step [1-9]\d", line) for line in job.stdout)
    assert any(line.startswith("step ") for line in job.stdout)
    job.terminate()
    step = int(re.search(r"Step (\d+) is saved", job.stdout.read())[1])
    job.wait(60)
    assert json.loads((tmp_path / f"killed/step-{step:09d}/running_states.json").read_text())["step"] == step

    straight = run(2, script, *demo(tmp_path / "straight", step))[0]
    final = weights(tmp_path / f"straight/step-{step:09d}")
    assert_same(weights(tmp_path / f"killed/step-{step:09d}"), final)

    (resumed,) = run(1, script, *demo(tmp_path / "straight", step + 5, "--plugin=ddp"))
    losses = [[float(loss) for loss in re.findall(r"validation loss ([\d.]+)", text)] for text in (straight, resumed)]
    assert final and losses[0][-1] < losses[0][0] - 0.5 and losses[1][0] == pytest.approx(losses[0][-1], abs=2e-4)
    assert all(words in resumed for words in ("MB/s", "from_pretrained", "The for statement"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_files_as_people_save_them(tmp_path, encoding):
    (tmp_path / "text").write_text("café\n“quoted”\n", encoding=encoding, newline="\r\n")
    assert read_text(tmp_path / "text") == "café\n“quoted”"


def benchmark(module, options):
    sys.argv, harness.WIDTH = [module, *options], 96
    with contextlib.redirect_stdout(io.StringIO()) as output:
        importlib.import_module(f"benchmarks.{module}").main()
    return output.getvalue()


SMALL = ["--gigabytes=0.002", "--rounds=1"]


@pytest.mark.parametrize(
    ("module", "options", "words"),
    [
        ("checkpoint", [*SMALL, "--plugins", "deepspeed"], "| deepspeed"),
        ("frozen", [*SMALL, "--plugins=zero3"], "% of the first"),
        ("reshard", [*SMALL, "--plugins", "ddp", "hybrid:tp_size=2"], "saved under"),
        ("background", [*SMALL, "--plugins=zero3"], "reused stager"),
        ("step", ["--rounds=2", "--plugins=zero1"], "bare engine"),
    ],
)
def test_benchmarks_run(tmp_path, module, options, words):
    if module == "background" and torch.__version__ < "2.12":
        pytest.skip("DCP's own stager fails when it is reused")
    folder = [] if module == "step" else [f"--folder={tmp_path}"]
    assert words in run(2, benchmark, module, [*options, *folder])[0]


def test_the_comparison_with_all_peers_makes_a_chart(tmp_path):
    run(2, benchmark, "checkpoint", [*SMALL, "--plugins=ddp", f"--folder={tmp_path}", f"--json={tmp_path / 'json'}"])
    results = json.loads((tmp_path / "json").read_text())["results"]
    chart.draw({"disk": results}, tmp_path / "chart.svg")
    assert all(
        name in (tmp_path / "chart.svg").read_text() for name in ("Accelerate", "DCP + Hugging Face", "safetensors")
    )


def test_the_offload_benchmark_runs(tmp_path):
    options = ["--millions=1", "--rounds=1", "--plugins=gemini:offload_disk_frac=1", f"--folder={tmp_path}"]
    run(2, benchmark, "offload", [*options, f"--json={tmp_path / 'json'}"])
    assert json.loads((tmp_path / "json").read_text())["results"]["step beside it"][1] > 0


def test_the_soak_runs(tmp_path):
    assert "Bitwise equal" in finish(launch("-m", "benchmarks.soak", "--kills=4", f"--folder={tmp_path}"))
