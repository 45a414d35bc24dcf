"""A part of the job's key-value store that no earlier attempt at the job has used.

torchrun keeps its store across restarts, with the keys of the dead workers in it. Its restart count cannot tell
attempts apart, as each host counts only its own failures.
"""

import secrets
import time
from collections.abc import Iterator

import torch.distributed as dist


def polling(timeout: float) -> Iterator[None]:
    """Yield at growing intervals until the time is up. Unlike `Store.wait`, this can be interrupted by Ctrl-C."""
    start = time.monotonic()
    while True:
        yield
        waited = time.monotonic() - start
        if waited > timeout:
            return
        time.sleep(min(0.1, max(0.0001, waited / 50)))


class RestartScopedStore:
    """Rank 0 picks a random prefix. The others ask for it under random keys, so none can read a stale answer."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store, self._rank = store, rank
        self._token = secrets.token_hex(8)
        self.name = self._token if rank == 0 else None
        self._waiting = list(range(1, size)) if rank == 0 else [0]

    @property
    def store(self) -> dist.Store:
        return dist.PrefixStore(f"attempt-{self.name}", self._store)

    def rendezvous(self, timeout: float) -> list[int]:
        """Returns the ranks that did not come in time. It can be called again, and is free once it has succeeded."""
        for _ in polling(timeout):
            self._waiting = [rank for rank in self._waiting if not (self._ask() if self._rank else self._answer(rank))]
            if not self._waiting:
                break
        return self._waiting

    def _ask(self) -> bool:
        self._store.set(f"question/{self._rank}", self._token)
        if not self._store.check([f"answer/{self._token}"]):
            return False
        self.name = self._store.get(f"answer/{self._token}").decode()
        self.store.set(f"knows/{self._rank}", "")
        return True

    def _answer(self, rank: int) -> bool:
        if self._store.check([f"question/{rank}"]):
            self._store.set(f"answer/{self._store.get(f'question/{rank}').decode()}", self._token)
        return bool(self.store.check([f"knows/{rank}"]))
