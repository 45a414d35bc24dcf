"""Jobs that keep their state in memory, and die without warning."""

import os
import signal
import warnings
from pathlib import Path

import torch.distributed as dist

from booster import CheckpointManager
from tests.ranks import run
from tests.training import rank, start


def on_host(folder, hosts):
    """Give this rank the memory of its host. `hosts` has a letter for each rank."""
    memory = folder / f"memory-{hosts[rank()] if hosts else 'a'}"
    memory.mkdir(exist_ok=True)
    os.environ["BOOSTER_MEMORY_DIR"] = str(memory)
    return memory


def root_of(folder, hosts, own_disks):
    return folder / (f"disk-{hosts[rank()]}" if own_disks else "disk") / "run"


def die():
    """All ranks have come this far when the first dies."""
    if dist.is_initialized():
        dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def job(folder, plugin, steps, *, dies=True, hosts=None, own_disks=False, before=None, seed=0, net=None, **options):
    """Resume, and train up to `steps`. Returns the step and values that it resumed, its last values, and warnings."""
    on_host(folder, hosts)
    if own_disks:
        os.environ |= {"LOCAL_RANK": str(hosts[: rank()].count(hosts[rank()])), "GROUP_RANK": hosts[rank()]}
    trained = start(plugin, seed=seed, **(net or {}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        options = {"memory_every": 1, **options}
        with CheckpointManager(trained.booster, root_of(folder, hosts, own_disks), trained.state, **options) as manager:
            trained.step = resumed = manager.resume()
            at_resume = trained.values() if resumed else None
            assert manager.metadata == ({"step": resumed} if resumed else {})
            while trained.step < steps:
                trained.train(1)
                if before is not None:
                    before(trained.step, manager)
                manager.maybe_save(trained.step, {"step": trained.step})
            manager.wait()
            result = resumed, at_resume, trained.values(), [str(each.message) for each in caught if "DDP" not in str(each.message)]
            if dies:
                raise Failure(result)
    return result


class Failure(Exception):
    pass


def _catching(*args, **kwargs):
    try:
        return job(*args, **kwargs)
    except Failure as failure:
        return failure.args[0]


class Outcome:
    def __init__(self, world_size, *args, **kwargs):
        result = run(world_size, _catching, *args, **kwargs)[0]
        self.resumed, self.at_resume, self.values, self.warnings = result or (None,) * 4


def held(folder):
    """The files in the memory of all hosts."""
    return sorted(path for path in Path(folder).glob("memory-*/**/*") if path.is_file())
