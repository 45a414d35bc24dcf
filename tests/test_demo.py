"""The example, as `make demo` runs it."""

import contextlib
import io
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from examples.text_data import read_text
from tests.ranks import run
from tests.training import EVERY_ENGINE, assert_same

ROOT = Path(__file__).parent.parent
ENVIRONMENT = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
BOOSTER_RUN = [sys.executable, "-m", "booster", "run", "--nproc-per-node=2"]


def launch(*command):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, command)], cwd=ROOT, env=ENVIRONMENT, **options)


def finish(process):
    output = process.communicate(timeout=250)[0]
    assert process.returncode == 0, output
    return output


def demo(out, steps, *options):
    return "examples/finetune.py", "--model=tiny", f"--out={out}", f"--steps={steps}", *options


def weights(folder):
    return {name: value for file in folder.glob("modeling/*.safetensors") for name, value in load_file(file).items()}


def script(*command):
    """Without a launcher's seconds of start-up."""
    sys.argv, sys.path[0] = list(command), str(ROOT / "examples")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / command[0]), run_name="__main__")
    return output.getvalue()


@pytest.mark.slow
def test_the_demo_survives_a_kill_and_sigterm(tmp_path):
    job = launch("examples/kill_a_rank.py", "step 14/", *BOOSTER_RUN, *demo(tmp_path / "killed", 10**6))
    recovery = next(line for line in job.stdout if "made its first step" in line)
    assert re.search(r"Restart 1 .* resumed step 1\d from memory, and lost [01] step", recovery)
    (launcher,) = psutil.Process(job.pid).children()
    launcher.terminate()
    step = int(re.search(r"Step (\d+) is saved", job.stdout.read())[1])
    assert job.wait(60) == 75
    assert json.loads((tmp_path / f"killed/step-{step:09d}/running_states.json").read_text())["step"] == step

    run(2, script, *demo(tmp_path / "straight", step))
    final = weights(tmp_path / f"straight/step-{step:09d}")
    assert final
    assert_same(weights(tmp_path / f"killed/step-{step:09d}"), final)


def test_the_demo_learns_and_resumes_under_another_plugin(tmp_path):
    straight = run(2, script, *demo(tmp_path, 12))[0]
    (resumed,) = run(1, script, *demo(tmp_path, 17, "--plugin=ddp"))
    losses = [[float(loss) for loss in re.findall(r"validation loss ([\d.]+)", text)] for text in (straight, resumed)]
    assert losses[0][-1] < losses[0][0] - 0.5 and losses[1][0] == pytest.approx(losses[0][-1], abs=2e-4)
    assert re.search(r"Loaded \S+step-000000012: .* MB/s", resumed) and re.search(r"Saved \S+step-000000017", resumed)
    assert all(words in resumed for words in ("from_pretrained", "The for statement"))


@pytest.mark.slow_except("zero3")
@pytest.mark.parametrize("plugin", [*EVERY_ENGINE[:-1], "gemini", "hybrid:tp_size=2", "hybrid:pp_size=2"])
def test_padded_batches_with_accumulation_train_as_in_one_process(tmp_path, plugin):
    (alone,) = run(1, script, *demo(tmp_path / "alone", 3, "--plugin=single", "--batch-size=12"))
    split = run(2, script, *demo(tmp_path / "split", 3, f"--plugin={plugin}", "--batch-size=4", "--accumulate=3"))[0]
    losses = [[float(loss) for loss in re.findall(r"loss ([\d.]+)", text)] for text in (alone, split)]
    assert len(losses[0]) == 5 and losses[1] == pytest.approx(losses[0], abs=2e-4)
    assert_same(*(weights(tmp_path / name / "step-000000003") for name in ("split", "alone")), 2e-4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf_8_text_is_read_with_or_without_a_byte_order_mark(tmp_path, encoding):
    (tmp_path / "text").write_text("café\n“quoted”", encoding=encoding, newline="\r\n")
    assert read_text(tmp_path / "text") == "café\n“quoted”"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_text_in_another_encoding_is_refused_with_the_fix(tmp_path, encoding):
    (tmp_path / "text").write_text("café\n“quoted”", encoding=encoding)
    with pytest.raises(SystemExit, match=r"text is not UTF-8 text \(see line 1\).*save it as UTF-8"):
        read_text(tmp_path / "text")
