"""Jobs that keep their state in memory, and fail. Any folder serves as a host's shared memory."""

import os
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from booster import CheckpointManager
from tests.ranks import run
from tests.training import rank, start


class Failure(Exception):
    pass


class Outcome(NamedTuple):
    resumed: int
    at_resume: Any
    at_end: Any
    warnings: list[str]


def use_memory_of(folder, host="a"):
    (memory := folder / f"memory-{host}").mkdir(parents=True, exist_ok=True)
    os.environ["BOOSTER_MEMORY_DIR"] = str(memory)


def job(folder, plugin, steps, *, fails=True, hosts="a" * 8, own_disks=False, before=None, seed=0, net=None, **options):
    """Resume, and train up to `steps`. `hosts` has a letter for each rank, and `before` is called before each save."""
    host = hosts[rank()]
    use_memory_of(folder, host)
    if own_disks:
        os.environ |= {"LOCAL_RANK": str(hosts[: rank()].count(host)), "GROUP_RANK": host}
    root = folder / (f"disk-{host}" if own_disks else "disk") / "run"
    trained = start(plugin, seed=seed, **(net or {}))
    with warnings.catch_warnings(record=True) as caught, suppress(Failure):
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "find_unused_parameters")
        warnings.filterwarnings("ignore", category=FutureWarning)  # DeepSpeed calls what torch has deprecated.
        with CheckpointManager(trained.booster, root, trained.state, **{"memory_every": 1, **options}) as manager:
            trained.step = resumed = manager.resume()
            at_resume = trained.values() if resumed else None
            assert manager.metadata == ({"step": resumed} if resumed else {})
            while trained.step < steps:
                trained.train(1)
                if before is not None:
                    before(trained.step, manager)
                manager.maybe_save(trained.step, {"step": trained.step})
            at_end = trained.values()
            if fails:
                raise Failure
    return Outcome(resumed, at_resume, at_end, [str(each.message) for each in caught])


def attempt(world_size, *args, **kwargs):
    return run(world_size, job, *args, **kwargs)[0]


def held(folder, pattern="*"):
    """The files in the memory of all hosts."""
    return sorted(path for path in folder.glob(f"memory-*/**/{pattern}") if path.is_file())
