"""Real training under the launcher."""

import re
from pathlib import Path

import pytest

from tests.launcher.jobs import PRELUDE, write

TRAINING = """
import torch
from booster import Booster, CheckpointManager, launch_from_torch

def stuck_here():
    time.sleep(1000)

launch_from_torch()
booster = Booster(plugin="zero3")
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(400, 8), batch_size=4, num_workers=1)
model, optimizer, _, loader, _ = booster.boost(model, optimizer, dataloader=loader)
state = {"model": model, "optimizer": optimizer, "dataloader": loader}
with CheckpointManager(booster, "run", state, every_steps=2, use_async=False) as run:
    step = run.resume()
    for batch in loader:
        if (attempt, rank, step) == (0, 1, 3):
            stuck_here()
        if attempt > 0 and (rank, step) == (1, 7):
            raise ValueError("a bad batch")
        booster.backward(model(batch).square().mean(), optimizer)
        optimizer.step()
        step += 1
        run.maybe_save(step)
        if (attempt, step) == (0, 2):  # A validation that takes longer than the timeout, and waits in one place.
            with torch.no_grad():
                for _ in range(30):
                    model(batch)
                    time.sleep(0.1)
"""


@pytest.mark.slow
def test_a_hang_and_then_a_bug_are_blamed_on_their_rank(tmp_path, launch):
    write(tmp_path / "train.py", PRELUDE, TRAINING)
    job = launch("--nproc-per-node=2", "--hang-timeout=2", "train.py", CUDA_VISIBLE_DEVICES="")
    assert job.status() == 1
    causes = [re.sub(r" on \S+", "", each) for each in job.restarts()]
    assert causes == ["rank 1 made no progress for 2 s.", *["rank 1 raised ValueError: a bad batch."] * len(causes[1:])]
    assert "Restart 1 after step 3" in job.output and "in stuck_here" in job.output
    assert "It resumed step 2 from the disk, and lost 1 step." in job.output
    assert re.search(r"The job has failed after step 7: rank 1 .* 3 times in a row", job.output)
    assert "is not preloaded" not in job.output


STOPPING = """
import multiprocessing, torch
from booster import Booster, CheckpointManager

if attempt == 0:
    lock = multiprocessing.get_context("spawn").Lock()
    say("semaphore", lock._semlock.name)
if attempt == 1:
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(0.5)
with CheckpointManager(Booster("cpu"), "run", {"weight": torch.ones(3)}, memory_every=1) as run:
    step = run.resume()
    while not run.should_stop():
        time.sleep(0.05)
        run.maybe_save(step := step + 1)
        if (attempt, step) == (0, 3):
            os.kill(os.getpid(), getattr(signal, sys.argv[1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_stop_that_reaches_only_a_worker_or_comes_in_a_restart_saves_and_exits_with_75(tmp_path, launch, name):
    write(tmp_path / "train.py", PRELUDE, STOPPING)
    job = launch("train.py", name, CUDA_VISIBLE_DEVICES="", BOOSTER_MEMORY_DIR=str(tmp_path))
    assert job.status() == 75 and "has stopped on request" in job.output
    (saved,) = tmp_path.glob("run/step-*/checkpoint.json")
    assert int(saved.parent.name.removeprefix("step-")) > 3
    assert not Path("/dev/shm/sem." + job.expect(r"semaphore /(\S+)")[1]).exists()
