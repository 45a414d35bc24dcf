"""The start of every save and load: find out whether all ranks came, and for the same purpose.

It runs on the job's key-value store rather than on a process group, because a collective that times out can neither
say who was absent nor be used again.
"""

import json
import time

import torch.distributed as dist

from booster.checkpoint_io.attempt import Attempt, polling
from booster.checkpoint_io.errors import CheckpointError, CheckpointTimeoutError, name_ranks

_RECONNECT = 1 << 32
"""Added to the count of arrivals by a rank that has no working connection to the others."""


class RollCall:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.attempt, self._rank, self._size = Attempt(store, rank, size), rank, size
        self._finished: list[int] = []
        self.round = 0

    def attend(self, purpose: str, timeout: float, *, connected: bool) -> tuple[bool, str | None]:
        """Wait for all ranks. Returns whether any must reconnect, and the first rank's purpose if it is not ours."""
        deadline = time.monotonic() + timeout
        self.attempt.meet(timeout)  # whoever is absent from that is absent below as well
        if self.attempt.name is None:
            raise _absence(purpose, timeout, [0])
        store = self.attempt.store
        self.round += 1
        while store.check([self._key("verdict")]):  # a round that failed without us
            self.round += 1
        store.set(self._key(self._rank), "")
        first = store.compare_set(self._key("purpose"), "", ascii(purpose)).decode()
        count = store.add(self._key("count"), 1 if connected else 1 + _RECONNECT)
        if count % _RECONNECT == self._size:
            self._decide({"reconnect": count >= _RECONNECT})
        if not any(store.check([self._key("verdict")]) for _ in polling(deadline - time.monotonic())):
            self._decide({"absent": [rank for rank in range(self._size) if not store.check([self._key(rank)])]})
        verdict = json.loads(store.get(self._key("verdict")))
        if "absent" in verdict:
            raise _absence(purpose, timeout, verdict["absent"])
        self._forget_earlier_rounds()
        return verdict["reconnect"], None if first == ascii(purpose) else first

    def _key(self, name: object, number: int | None = None) -> str:
        return f"{self.round if number is None else number}/{name}"

    def _decide(self, verdict: dict[str, object]) -> None:
        """The first verdict stands, so a rank that arrives just as another gives up cannot split the job."""
        self.attempt.store.compare_set(self._key("verdict"), "", json.dumps(verdict))

    def _forget_earlier_rounds(self) -> None:
        for number in self._finished:
            for name in (self._rank, *(("purpose", "count", "verdict") if self._rank == 0 else ())):
                self.attempt.store.delete_key(self._key(name, number))
        self._finished = [self.round]


def purpose_conflict(ours: str, theirs: str) -> CheckpointError:
    return CheckpointError(
        f"Ranks disagree: one called {ours!a} while another called {theirs}. Every rank must make the same "
        "checkpoint calls, in the same order, with the same path."
    )


def _absence(purpose: str, timeout: float, ranks: list[int]) -> CheckpointTimeoutError:
    return CheckpointTimeoutError(
        f"{purpose} waited {timeout:g} s for {name_ranks(ranks)}. Every rank must make this call, not only the master. "
        "If a rank is merely slow, raise Booster(checkpoint_timeout=...)."
    )
