"""The command that starts each contender's job."""

import shutil
import subprocess
import sys
from typing import NamedTuple

from benchmarks.recovery.job import RANKS

NAMES = ["booster", "torchrun", "dlrover"]
FLAGS = ["--standalone", "--nnodes=1", f"--nproc-per-node={RANKS}", "--max-restarts=100"]

# DLRover's servers listen on all interfaces, so it gets a network with only loopback. It also leaves shared memory,
# sockets and logs behind, so those folders are mounts that vanish with its last process. At each restart it kills
# every orphan that looks like a worker, so it sees only its own processes. The shell stays as their process 1.
_SET_UP = """
ip link set lo up
for folder in /dev/shm /tmp/ckpt_sock /tmp/dlrover; do mkdir -p $folder; mount -t tmpfs tmpfs $folder; done
"$@"
exit
"""
_NAMESPACES = ["--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
ISOLATED = ["unshare", *_NAMESPACES, "sh", "-ec", _SET_UP, "sh"]

# dlrover-run 0.6.1 cannot start its own master under torch 2.13, so this starts it. "$0" is the environment's Python.
# Even a local master would load the user's Kubernetes credentials, so it is given none.
_DLROVER_RUN = """
unset KUBERNETES_SERVICE_HOST
export KUBECONFIG=/dev/null
"$0" -m dlrover.python.master.main --platform local --job_name benchmark --node_num 1 --port 29300 &
DLROVER_MASTER_ADDR=127.0.0.1:29300 "$0" -m dlrover.trainer.torch.main "$@"
"""


class Contender(NamedTuple):
    command: tuple[str, ...]
    plain_command: tuple[str, ...]
    """The same training without any checkpoints. Booster's launcher is left out of it, so that its cost counts."""


def make_contender(name: str, disk_every: int, peers: str | None) -> Contender:
    disk, memory = f"--disk-every={disk_every}", "--memory-every=1"
    if name == "dlrover":
        dlrover_run = [*ISOLATED, "sh", "-c", _DLROVER_RUN, str(peers)]
        plain = (*dlrover_run, *FLAGS, "-m", "benchmarks.recovery.train_dlrover")
        return Contender((*plain, disk, memory), plain)
    job = [*FLAGS, "-m", "benchmarks.recovery.train_booster"]
    plain = (sys.executable, "-m", "torch.distributed.run", *job)
    if name == "torchrun":
        return Contender((*plain, disk), plain)
    return Contender((sys.executable, "-m", "booster", "run", *job, disk, memory), plain)


def missing_requirement(name: str, peers: str | None) -> str | None:
    """What this contender needs and does not have, if anything."""
    if name != "dlrover":
        return None
    if peers is None or not shutil.which(peers):
        return "--peers, the Python of an environment that has DLRover (make .venv-peers/.ready)"
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode != 0:
        return "unshare, iproute2 and the right to make namespaces"
    return None
