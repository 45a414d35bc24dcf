"""Ranks that die, stop, hang or raise on one host, and signals to the launcher."""

import re
import signal
import time

import psutil
import pytest

from tests.launcher.jobs import PRELUDE, is_gone, until, write

FAULTS = """
import ctypes, subprocess, threading

def stuck_here():
    if attempt == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    while True:
        ctypes.PyDLL(None).sleep(1000)  # This holds the GIL.

signal.signal(signal.SIGTERM, lambda *_: say("tried to save"))
child = subprocess.Popen(["sleep", "1000"]) if attempt == 0 else None
if child:
    say("child", child.pid)
heartbeat.note_resume(10 * attempt, ["", "memory", "disk", "mirror"][attempt])
meet("start")
heartbeat.note_step(10 * attempt + 12)
meet("step")
if attempt < 3:
    if rank != 1:
        time.sleep(0.1)
        heartbeat.beat()
        threading.Event().wait()
    if attempt == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    stuck_here()
"""


def test_killed_stopped_and_hung_ranks_are_named_and_restarted(tmp_path, launch):
    write(tmp_path / "train.py", PRELUDE, FAULTS)
    job = launch("--nproc-per-node=3", "--hang-timeout=1.5", "train.py")
    assert job.status() == 0 and "tried to save" not in job.output
    causes = [re.sub(r" on \S+", "", each) for each in job.restarts()]
    assert causes == [
        "rank 1 was killed by SIGKILL.",
        "rank 1 was stopped by a signal, and not continued.",
        "rank 1 made no progress for 1.5 s.",
    ]
    assert len(re.findall(r"Stack of rank 1 .*\n  File .*in <module>\n  File .*in stuck_here\n", job.output)) == 2
    assert "Restart 2 after step 22" in job.output
    recoveries = re.findall(r"first step [\d.]+ s after the failure. It resumed (.*)", job.output)
    sources = ["10 from memory", "20 from the disk", "30 from the mirror"]
    assert recoveries == [f"step {source}, and lost 2 steps." for source in sources]
    children = list(map(int, re.findall(r"child (\d+)", job.output)))
    assert len(children) == 3 and not any(map(psutil.pid_exists, children))
    assert not list(tmp_path.glob("tmp/booster-run-*"))


SLOW_BUT_WELL = """
def first():
    time.sleep(0.03)

def second():
    time.sleep(0.04)

time.sleep(2.5 * (rank == 0))  # Nothing is known of the script yet.
meet("imported")
heartbeat.beat()
time.sleep(2.5)  # It compiles.
heartbeat.note_step(1)
end = time.monotonic() + 2.5
while rank == 0 and time.monotonic() < end:  # One rank validates, or saves.
    heartbeat.beat()
    time.sleep(0.05)
end = time.monotonic() + 3
while rank == 0 and time.monotonic() < end:  # One rank works, and makes no call to Booster.
    first(), second()
meet("worked")
say("suspend me", os.getpid())
wait_for("continued")
time.sleep(2.5 * (rank == 0))  # One rank uploads the result.
"""


@pytest.mark.slow
def test_no_false_alarm(tmp_path, launch):
    write(tmp_path / "train.py", PRELUDE, SLOW_BUT_WELL)
    job = launch("--nproc-per-node=2", "--hang-timeout=1.5", "train.py")
    worker = psutil.Process(int(job.expect(r"suspend me (\d+)")[1]))
    job.send(signal.SIGTSTP)
    until(lambda: worker.status() == psutil.Process(job.process.pid).status() == psutil.STATUS_STOPPED)
    time.sleep(2)
    job.send(signal.SIGCONT)
    until(lambda: worker.status() != psutil.STATUS_STOPPED)
    job.send_to_all(signal.SIGSTOP)
    time.sleep(2)
    job.send_to_all(signal.SIGCONT)
    time.sleep(0.5)
    (tmp_path / "continued").touch()
    assert job.status() == 0 and not job.restarts()
    assert re.search(r"rank 0 on \S+ is working, in (first|second)", job.output)


BUGGY = """
import atexit
heartbeat.note_resume(min(attempt, 11), "disk")
heartbeat.note_step(min(attempt, 11) + 1)
meet("step")
if rank == 0:
    wait_for(f"closed-{attempt}")
    raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection reset by peer")
if attempt < 11:
    os.kill(os.getpid(), signal.SIGKILL)
atexit.register(time.sleep, 1000)  # The first to fail is the last to exit.
try:
    raise ValueError(f"bad batch {os.getpid()} \\x1b[2J 100%s")
finally:
    open(f"closed-{attempt}", "w").close()
"""


def test_failures_are_restarted_while_there_is_progress_and_then_the_first_cause_ends_the_job(tmp_path, launch):
    write(tmp_path / "train.py", PRELUDE, BUGGY)
    job = launch("--nproc-per-node=2", "--max-restarts=1000", "train.py", TORCHELASTIC_ERROR_FILE="error.json")
    assert job.status() == 1
    assert ["SIGKILL" in each for each in job.restarts()] == [True] * 11 + [False] * 2
    ending = job.output.rpartition("booster run: ")[2]
    assert re.match(r"The job has failed after step 12: rank 1 on \S+ raised ValueError: bad batch", ending)
    assert "3 times in a row" in ending and 'train.py", line' in ending and r"\x1b[2J 100%s" in ending
    assert "reset by peer" not in ending and "bad batch" in (tmp_path / "error.json").read_text()


SAVING = """
if attempt == 0:
    meet("start")
    sys.exit(1)
asked = []
for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: asked.append(signal.Signals(number).name))
meet("start")
say("training")
while not asked:
    time.sleep(0.01)
say("saving after", asked[0])
wait_for("may end")
say("saved")
"""


@pytest.mark.slow_except("SIGUSR1")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2"])
def test_a_stop_signal_is_passed_on_and_the_save_is_waited_for(tmp_path, launch, name):
    write(tmp_path / "train.py", PRELUDE, SAVING)
    job = launch("--nproc-per-node=2", "--signals-to-handle=SIGUSR2", "train.py")
    job.expect("training")
    (job.send_to_all if name == "SIGTERM" else job.send)(getattr(signal, name))
    until(lambda: job.output.count(f"saving after {name}") == 2)
    (tmp_path / "may end").touch()
    assert job.status() == 75 and job.output.count("saved\n") == 2 and len(job.restarts()) == 1


@pytest.mark.slow
def test_a_shutdown_timeout_limits_the_save(tmp_path, launch):
    write(tmp_path / "train.py", PRELUDE, SAVING)
    job = launch("train.py", TORCH_ELASTIC_SHUTDOWN_TIMEOUT="1")
    job.expect("training")
    job.send(signal.SIGTERM)
    assert job.status() == 75 and "did not end within --shutdown-timeout" in job.output


ENDLESS = """
import subprocess
if attempt == 0:
    meet("start")
    sys.exit(1)
subprocess.Popen(["sleep", "1000"])
try:
    meet("start")
    say("training")
    time.sleep(1000)
except KeyboardInterrupt:
    say("interrupted")
    time.sleep(1000)
"""


@pytest.mark.slow_except("SIGKILL|SIGINT")
@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -9), ("SIGINT", 130), ("SIGHUP", 129), ("SIGTERM", 75)])
def test_no_process_outlives_the_launcher(tmp_path, launch, name, status):
    write(tmp_path / "train.py", PRELUDE, ENDLESS)
    job = launch("--nproc-per-node=2", "train.py", TORCH_ELASTIC_SHUTDOWN_TIMEOUT="1000")
    until(lambda: job.output.count("training") == 2)
    processes = job.descendants()
    assert len(processes) == 6  # Two workers, their children, the fork server and the janitor.
    job.send(getattr(signal, name))
    if name == "SIGINT":
        until(lambda: job.output.count("interrupted") == 2)
        job.send(signal.SIGINT)
    assert job.status() == status and len(job.restarts()) == 1
    until(lambda: all(map(is_gone, processes)))
    assert not list(tmp_path.glob("tmp/booster-run-*"))


@pytest.mark.slow
def test_a_killed_fork_server_is_replaced(tmp_path, launch):
    write(tmp_path / "site-packages/plain.py")
    code = "say(attempt, 'plain' in sys.modules)\nimport plain\nwait_for('go')\nsys.exit(attempt < 2)"
    write(tmp_path / "train.py", PRELUDE, code)
    job = launch("train.py")
    job.expect("0 False")

    def kill_server():
        servers = [each for each in job.descendants() if not is_gone(each) and "fork-server" in each.cmdline()]
        return [server.kill() for server in servers]

    time.sleep(1)
    until(kill_server)
    (tmp_path / "go").touch()
    assert job.status() == 0 and re.search(r"fork server is gone(.|\n)*1 False(.|\n)*2 True", job.output)
