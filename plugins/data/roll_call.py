"""Finding out whether all ranks are in a loop. It uses the job's store, since a collective would hang if not."""

import torch.distributed as dist

from booster.checkpoint_io.core.torch_internals import default_store
from booster.checkpoint_io.distributed.rendezvous import polling, wait_for_key
from booster.plugins import distributed

ANSWER_SECONDS = 10.0
"""How long a rank waits for the others to answer."""
RETURN_SECONDS = 20.0
"""How much longer it waits for a rank that has run out of data."""


def _store(name: str) -> dist.Store:
    return dist.PrefixStore(f"booster/loops/{name}", default_store())


def all_answer(name: str) -> bool:
    """Whether every rank calls this with the same name at about the same time. All that call get the same result."""
    store = _store(name)
    if store.add("present", 1) == distributed.size():
        store.compare_set("result", "", "all")
    wait_for_key(store, "result", ANSWER_SECONDS)
    return store.compare_set("result", "", "some") == b"all"


def report_leaving(name: str, batches: int) -> None:
    """Say that this rank has run out of data, and may never come to the call at which the others wait."""
    store = _store(name)
    store.set("who", f"{distributed.rank()} {batches}")
    store.add("away", 1)


def report_return(name: str) -> None:
    _store(name).add("away", -1)


def find_leaver(name: str, batches: int) -> tuple[int, int] | None:
    """A rank that has left with fewer batches than these, and its count. None if all that have left return in time."""
    store = _store(name)
    for _ in polling(RETURN_SECONDS):
        if store.add("away", 0) == 0:
            return None
        rank, count = map(int, store.get("who").split())
        if count >= batches:
            return None
    return rank, count
