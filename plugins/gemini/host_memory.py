"""How much of the host's memory is free for this rank, given the ranks that share it."""

from collections import Counter

from booster.checkpoint_io.storage.host_memory import free_bytes, pools
from booster.plugins import distributed


def count_sharers() -> Counter[object]:
    """How many ranks draw on each host and on each cgroup. The first time, all ranks must call it.

    The ranks are asked, because only some launchers say how many a host has, and none says which share a cgroup.
    """

    def count() -> Counter[object]:
        return Counter(pool for each in distributed.all_gather_object(pools()) for pool in each)

    return distributed.once_per_job("memory sharers", count)


def free_share() -> float:
    """This rank's equal share of what is free, under the limit that leaves it the least."""
    sharers = count_sharers()
    return min(size / max(sharers[pool], 1) for pool, size in free_bytes().items())
