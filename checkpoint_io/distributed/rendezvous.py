"""The first meeting of some ranks, on a key-value store. Later ones go over their `Network`.

Each rank makes a constant number of calls to the store, and blocks there until the others have come. Only rank 0 polls.
"""

import json
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from booster.checkpoint_io.distributed.addresses import is_loopback, local_address_toward, store_host


def polling(timeout: float) -> Iterator[None]:
    """Yield at growing intervals until the time is up."""
    start = time.monotonic()
    while True:
        yield
        waited = time.monotonic() - start
        if waited > timeout:
            return
        time.sleep(min(0.1, max(0.0001, waited / 50)))


def wait_for_key(store: dist.Store, key: str, timeout: float) -> bool:
    """Whether the key was set in time."""
    with suppress(RuntimeError):  # If the store is gone, the check below says so.
        store.wait([key], timedelta(seconds=max(timeout, 0.001)))
        return True
    return bool(store.check([key]))


def report_presence(store: dist.Store, rank: int) -> None:
    store.append("present", f"{rank} ")  # type: ignore[attr-defined]


def absent_ranks(store: dist.Store, size: int) -> list[int]:
    """Those that have not reported their presence. The caller must have reported its own."""
    return sorted(set(range(size)).difference(map(int, store.get("present").split())))


class Rendezvous:
    """It gives the ranks a part of the store that no earlier attempt at the job has used.

    torchrun keeps its store across restarts, with the keys of the dead workers in it. Its restart count cannot tell
    attempts apart, as each host counts only its own failures. So rank 0 picks a random prefix. Each other rank draws a
    ticket from a counter and reads the prefix under that number, which no earlier attempt can have answered.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._prefix = secrets.token_hex(8) if rank == 0 else None
        self._ticket = self._answered = self._round = 0
        host = store_host(store)
        self.address = None if host is None else local_address_toward(host)
        """Once all have met, the address at which the others can reach this rank. None for a store without a host."""

    @property
    def store(self) -> dist.Store:
        return dist.PrefixStore(f"attempt-{self._prefix}", self._store)

    def wait(self, timeout: float) -> list[int] | None:
        """None if all ranks came in time, or else those that did not. It can then be called again."""
        deadline = time.monotonic() + timeout
        if self._prefix is None and not self._learn_prefix(timeout):
            return [0]
        store = self._next_round()
        if self.address is not None and not is_loopback(self.address):
            store.compare_set("address", "", self.address)
        report_presence(store, self._rank)
        # Only the first outcome counts, so a rank that arrives just as another gives up cannot split the job.
        if store.add("count", 1) == self._size:
            store.compare_set("outcome", "", json.dumps(None))
        if not self._wait_for_outcome(store, deadline - time.monotonic()):
            store.compare_set("outcome", "", json.dumps(absent_ranks(store, self._size)))
        absent: list[int] | None = json.loads(store.get("outcome"))
        # On the store's own host, its name may stand for a loopback address, which other hosts cannot reach.
        if absent is None and self.address is not None and is_loopback(self.address) and store.check(["address"]):
            self.address = local_address_toward(store.get("address").decode())
        return absent

    def _learn_prefix(self, timeout: float) -> bool:
        self._ticket = self._ticket or self._store.add("tickets", 1)
        if wait_for_key(self._store, f"answer/{self._ticket}", timeout):
            self._prefix = self._store.get(f"answer/{self._ticket}").decode()
        return self._prefix is not None

    def _next_round(self) -> dist.Store:
        """Skips the rounds that have timed out without this rank."""
        while True:
            self._round += 1
            store = dist.PrefixStore(f"round-{self._round}", self.store)
            if not store.check(["outcome"]):
                return store

    def _wait_for_outcome(self, store: dist.Store, timeout: float) -> bool:
        if self._rank != 0:
            return wait_for_key(store, "outcome", timeout)
        for _ in polling(timeout):
            self._answer_tickets()
            if store.check(["outcome"]):
                return True
        return False

    def _answer_tickets(self) -> None:
        drawn = self._store.add("tickets", 0)
        keys = [f"answer/{ticket + 1}" for ticket in range(max(self._answered, drawn - self._size), drawn)]
        if keys:
            self._store.multi_set(keys, [str(self._prefix)] * len(keys))  # type: ignore[attr-defined]
        self._answered = drawn
