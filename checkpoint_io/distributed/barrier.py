"""The barrier that starts every save and load. It checks that all ranks came, and that they made the same call.

It runs on the job's key-value store rather than on a process group, because a collective that times out can neither
say who was absent nor be used again.
"""

import json
import time

import torch.distributed as dist

from booster.checkpoint_io.distributed.rendezvous import RestartScopedStore, polling
from booster.checkpoint_io.errors import CheckpointError, CheckpointTimeoutError, name_ranks

# Arriving ranks add to one counter. Its low bits count them, and its higher fields count those that raise a flag.
_ARRIVED, _DISCONNECTED, _OTHER_CALL = 1, 1 << 20, 1 << 40


class StoreBarrier:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._scope, self._rank, self._size = RestartScopedStore(store, rank, size), rank, size
        self._round = 0
        self._last_passed: int | None = None

    def wait(self, call: str, timeout: float, *, connected: bool) -> dist.Store | None:
        """Wait for all ranks. If any is not `connected`, returns an unused store on which to form a new group."""
        deadline = time.monotonic() + timeout
        self._scope.rendezvous(timeout)  # A rank that misses this is reported as absent below.
        if self._scope.name is None:
            raise _absence_error(call, timeout, [0])
        store = self._scope.store
        self._round += 1
        while store.check([self._key("outcome")]):  # Skip the rounds that timed out without this rank.
            self._round += 1
        store.set(self._key(self._rank), "")
        flags = 0 if connected else _DISCONNECTED
        first_call = store.compare_set(self._key("call"), "", ascii(call)).decode()
        if first_call != ascii(call):
            store.compare_set(self._key("other call"), "", ascii(call))
            flags += _OTHER_CALL
        count = store.add(self._key("count"), _ARRIVED + flags)
        if count % _DISCONNECTED == self._size:
            self._decide({"conflict": count >= _OTHER_CALL, "reconnect": count % _OTHER_CALL >= _DISCONNECTED})
        if not any(store.check([self._key("outcome")]) for _ in polling(deadline - time.monotonic())):
            self._decide({"absent": [rank for rank in range(self._size) if not store.check([self._key(rank)])]})
        outcome = json.loads(store.get(self._key("outcome")))
        if "absent" in outcome:
            raise _absence_error(call, timeout, outcome["absent"])
        if outcome["conflict"]:
            raise CheckpointError(
                f"Ranks disagree: one called {store.get(self._key('other call')).decode()} while another called "
                f"{first_call}. Every rank must make the same checkpoint calls, in the same order, with the same path."
            )
        self._delete_previous_keys()
        return dist.PrefixStore(f"gloo/{self._round}", store) if outcome["reconnect"] else None

    def _key(self, name: object) -> str:
        return f"{self._round}/{name}"

    def _decide(self, outcome: dict[str, object]) -> None:
        """Only the first outcome counts, so a rank that arrives just as another gives up cannot split the job."""
        self._scope.store.compare_set(self._key("outcome"), "", json.dumps(outcome))

    def _delete_previous_keys(self) -> None:
        if self._last_passed is not None:
            for name in (self._rank, "call", "count", "outcome") if self._rank == 0 else (self._rank,):
                self._scope.store.delete_key(f"{self._last_passed}/{name}")
        self._last_passed = self._round


def _absence_error(call: str, timeout: float, ranks: list[int]) -> CheckpointTimeoutError:
    return CheckpointTimeoutError(
        f"{call} waited {timeout:g} s for {name_ranks(ranks)}. Every rank must make this call, not only the master. "
        "If a rank is merely slow, raise Booster(checkpoint_timeout=...)."
    )
