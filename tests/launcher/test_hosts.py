"""Several launchers on loopback, each standing for a host."""

import re
import signal
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from tests.launcher.jobs import PRELUDE, until, write

BLOCKING = """
import threading

def stuck_here():
    time.sleep(1000)

heartbeat.note_step(attempt + 1)
meet("step")
say("attempt", attempt, "rank", rank, "of", size, "port", os.environ["MASTER_PORT"])
if attempt == 0 and rank == 0:
    sys.exit()  # A host that has finished starts again too.
if attempt == 0:
    time.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)
if attempt == 1 and rank == 0:  # The other host waits, and must not take that for a hang.
    end = time.monotonic() + 3
    while time.monotonic() < end:
        heartbeat.beat()
        time.sleep(0.05)
    say("worked alone")
    threading.Event().wait()
if attempt == 1:
    stuck_here()
if rank == 1:
    raise ValueError("a bug")
threading.Event().wait()  # As in a collective that never fails.
"""


def test_a_failure_on_one_static_host_restarts_and_ends_all(tmp_path, launch, reserve_port):
    write(tmp_path / "train.py", PRELUDE, BLOCKING)
    port = reserve_port()
    flags = ["--nnodes=2", f"--master-port={port}", "--hang-timeout=1", "--max-restarts=3", "train.py"]
    first, second = (launch(f"--node-rank={rank}", *flags) for rank in (0, 1))
    assert first.status() == second.status() == 1
    causes = [re.sub(r" on \S+", "", each) for each in first.restarts()]
    assert causes == [
        "rank 1 was killed by SIGKILL.",
        "rank 1 made no progress for 1 s.",
        "rank 1 raised ValueError: a bug.",
    ]
    assert "worked alone" in first.output and "in stuck_here" in first.output
    for rank, host in enumerate([first, second]):
        assert f"attempt 0 rank {rank} of 2 port {port}" in host.output and f"attempt 2 rank {rank} of 2" in host.output
        assert re.search(r"The job has failed after step 4: rank 1 on \S+ raised ValueError: a bug", host.output)


ELASTIC = """
import socket
socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])).close()
signal.signal(signal.SIGTERM, lambda *_: open(f"stop-{attempt}", "w").close())
heartbeat.note_step(attempt + 1)
meet("start")
say("attempt", attempt, "of", size, "rank", rank)
while not os.path.exists(f"stop-{attempt}") and not os.path.exists("finish"):
    heartbeat.beat()
    time.sleep(0.01)
"""


def elastic(port, nodes, *settings):
    settings = ",".join(["keep_alive_interval=1", *settings])
    return [f"--nnodes={nodes}", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={settings}"]


def training(host, size, after=-1):
    """Waits for an attempt of that many ranks, and returns its number."""

    def attempts():
        return [each for each in map(int, re.findall(rf"attempt (\d+) of {size}", host.output)) if each > after]

    until(lambda: attempts() or host.process.poll() is not None)
    return attempts()[-1]


def test_hosts_leave_and_come_with_a_store_outside_the_job(tmp_path, launch):
    write(tmp_path / "train.py", PRELUDE, ELASTIC)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=60))
    flags = [*elastic(store.port, "1:2", "is_host=0"), "--local-addr=127.0.0.1", "train.py"]
    first, second = launch(*flags), launch(*flags)
    attempt = max(training(first, 2), training(second, 2))
    if f"attempt {attempt} of 2 rank 0" not in first.output:
        first, second = second, first
    first.kill()  # It had the workers' store too.
    attempt = training(second, 1, attempt)
    assert "has not been heard from for 3 s" in second.output

    third = launch(*flags)
    attempt = training(third, 2, attempt)
    assert training(second, 2) == attempt and "another host has come" in second.output

    second.send(signal.SIGTERM)  # It is preempted, so all ranks save and end.
    assert second.status() == 75
    training(third, 1, attempt)
    (tmp_path / "finish").touch()
    assert third.status() == 0


@pytest.mark.slow
def test_a_frozen_host_is_waited_for_or_taken_back_and_the_store_is_needed(tmp_path, launch, reserve_port):
    write(tmp_path / "train.py", PRELUDE, ELASTIC)
    port = reserve_port()
    first, second = (launch(*elastic(port, 2, f"is_host={is_host}"), "train.py") for is_host in (1, 0))
    assert training(first, 2) == training(second, 2) == 0

    for host in (first, second):  # The whole job is suspended, for longer than any host may be silent.
        host.send_to_all(signal.SIGSTOP)
    time.sleep(4)
    for host in (first, second):
        host.send_to_all(signal.SIGCONT)
    time.sleep(2)
    assert not first.restarts() + second.restarts()

    second.send_to_all(signal.SIGSTOP)
    first.expect("has not been heard from")
    second.send_to_all(signal.SIGCONT)
    assert training(first, 2, 0) == training(second, 2, 0) == 1

    first.kill()
    assert second.status() == 1 and f"The rendezvous store at 127.0.0.1:{port} cannot be reached" in second.output


@pytest.mark.slow
def test_a_static_host_that_is_started_again_rejoins(tmp_path, launch, reserve_port):
    write(tmp_path / "train.py", PRELUDE, "if attempt == 0:\n    sys.exit(1)", ELASTIC)
    flags = ["--nnodes=2", f"--master-port={reserve_port()}", "train.py"]
    first, second = (launch(f"--node-rank={rank}", *flags) for rank in (0, 1))
    assert training(second, 2) == 1
    second.kill()
    second = launch("--node-rank=1", *flags)
    assert training(first, 2, 1) == training(second, 2, 1) == 2 and "was started again" in first.restarts()[-1]
    (tmp_path / "finish").touch()
    assert first.status() == second.status() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 75)])
def test_a_signal_to_one_host_ends_a_job_that_needs_all(tmp_path, launch, reserve_port, name, status):
    write(tmp_path / "train.py", PRELUDE, ELASTIC)
    port = reserve_port()
    hosts = [launch(*elastic(port, 2, f"is_host={is_host}"), "train.py") for is_host in (1, 0)]
    assert [training(host, 2) for host in hosts] == [0, 0]
    hosts[0].send(getattr(signal, name))
    assert [host.status() for host in hosts] == [status] * 2 and not hosts[0].restarts() + hosts[1].restarts()
