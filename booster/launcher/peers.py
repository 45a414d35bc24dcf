"""How the launchers of one attempt hear of each other's failures, and agree on how it ended.

They use the rendezvous store, from a thread, as a call to a store whose host is lost can block for minutes. Each host
watches only the next one, and reports are merged into one key, so a host's traffic does not grow with the job.
"""

import json
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from booster.launcher.failures import Cause, Kind, Outcome
from booster.launcher.signals import Clock

_URGENT_SECONDS = 0.01
_ALIVE_SECONDS = 0.5


class Hosts(NamedTuple):
    """The launchers that one rendezvous has brought together."""

    store: dist.Store
    index: int  # type: ignore[assignment]
    size: int
    next_name: str
    """That of the host that this one watches."""


def merge_into(store: dist.Store, key: str, merge: Callable[[Any], Any]) -> None:
    """Replace the key's JSON value by `merge` of it. That gets None if there is none yet."""
    known = ""
    while True:
        wanted = json.dumps(merge(json.loads(known) if known else None))
        if wanted == known or (known := store.compare_set(key, known, wanted).decode()) == wanted:
            return


class Peers:
    """The main thread and this object's thread each write only their own attributes."""

    def __init__(
        self,
        hosts: Hosts,
        attempt: int,
        port: int | None,
        *,
        interval: float,
        host_timeout: float,
        count_waiting: Callable[[], int] | None,
        on_news: Callable[[], None],
    ) -> None:
        """The first host gives the `port` of the workers' store. Only it asks `count_waiting` about new hosts."""
        self._hosts, self._store = hosts, dist.PrefixStore(f"booster/attempt-{attempt}", hosts.store)
        self._interval, self._host_timeout = interval, host_timeout
        self._count_waiting, self._on_news = count_waiting, on_news
        self._wake = threading.Event()

        # Written by the main thread.
        self._own: Outcome | None = None
        self._is_closed = False
        self.has_suspect = self.is_leaving = False

        # Written by the thread.
        self.port = port
        self.cause: Cause | None = None
        """The first cause that any host has reported so far."""
        self.all_have_suspects = False
        self.verdict: Outcome | None = None
        """The same on all hosts. It comes when all have called `end`, or one is lost."""
        self.error: Exception | None = None
        self.rounds = 0
        self._counted = {"suspects": False, "leaving": False, "ended": False}
        self._clock = Clock(interval)
        self._next_beats, self._next_seen_at, self._beat_at = 0, 0.0, -_ALIVE_SECONDS
        threading.Thread(target=self._run, name="booster-peers", daemon=True).start()

    def end(self, own: Outcome) -> None:
        """This host's workers are done. A cause in `own` ends those of all other hosts."""
        self._own = own._replace(cause=own.cause and own.cause._replace(host=self._hosts.index))
        self._wake.set()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()

    def _run(self) -> None:
        try:
            if self._store.add(f"alive/{self._hosts.index}", 1) > 1:  # Only a static rendezvous lets this happen.
                summary = f"the launcher on {socket.gethostname()} was started again"
                self._report(Outcome(Cause(Kind.KILLED, summary, time.time(), host=self._hosts.index)))
            elif self.port is not None:
                self._store.set("port", str(self.port))
            while self.verdict is None and not self._is_closed:
                self._wake.clear()
                before = self.port, self.cause, self.all_have_suspects
                self._tell()
                self._listen()
                self.rounds += 1
                if self.verdict is not None or before != (self.port, self.cause, self.all_have_suspects):
                    self._on_news()
                is_urgent = self.port is None or self.cause is not None
                self._wake.wait(min(self._interval, _URGENT_SECONDS * (1 + self._hosts.size // 32) if is_urgent else 1))
        except Exception as error:
            self.error = error
            self._on_news()

    def _tell(self) -> None:
        own = self._own
        self._count("suspects", self.has_suspect)
        if own is not None and not self._counted["ended"]:
            self._report(own)
            self._count("leaving", self.is_leaving)
            if self._count("ended", True) == self._hosts.size:
                self._decide()
        if (now := self._clock.now()) - self._beat_at >= _ALIVE_SECONDS:
            self._beat_at = now
            self._watch_next_host(now)
            self._admit_new_hosts()

    def _listen(self) -> None:
        store = self._store
        if self.port is None and store.check(["port"]):
            self.port = int(store.get("port"))
        self.all_have_suspects = self._counted["suspects"] and store.add("suspects", 0) == self._hosts.size
        if self.cause is None and store.check(["failed"]):
            self.cause = self._read("outcome").cause
        if (self._counted["ended"] or self.cause is not None) and store.check(["verdict"]):
            self.verdict = self._read("verdict")

    def _watch_next_host(self, now: float) -> None:
        hosts = self._hosts
        self._store.add(f"alive/{hosts.index}", 1)
        beats = self._store.add(f"alive/{(hosts.index + 1) % hosts.size}", 0)
        if beats != self._next_beats:
            self._next_beats, self._next_seen_at = beats, now
        elif now - self._next_seen_at > self._host_timeout:
            summary = f"the launcher on {hosts.next_name} has not been heard from for {self._host_timeout:g} s"
            silent_since = time.time() - self._host_timeout
            self._report(Outcome(Cause(Kind.LOST_HOST, summary, silent_since, host=hosts.index), lost_host=True))
            # The other hosts get a moment to add their steps. The lost one will never be counted as ended.
            if self._store.add("ended", 0) >= hosts.size - 1 or now - self._next_seen_at > self._host_timeout + 1:
                self._decide()
            else:
                self._beat_at = -_ALIVE_SECONDS

    def _admit_new_hosts(self) -> None:
        if self._count_waiting is None or self.cause is not None or self._store.add("ended", 0) or self.is_leaving:
            return
        if count := self._count_waiting():
            summary = "another host has come" if count == 1 else f"{count} more hosts have come"
            self._report(Outcome(Cause(Kind.NEW_HOST, summary, time.time()), new_host=True))

    def _count(self, key: str, is_counted: bool) -> int | None:
        """Be or not be one of the hosts that a key counts. Returns the count if that has changed it."""
        if self._counted[key] == is_counted:
            return None
        self._counted[key] = is_counted
        return self._store.add(key, 1 if is_counted else -1)

    def _report(self, own: Outcome) -> None:
        merge_into(self._store, "outcome", lambda known: Outcome.from_json(known).merged(own) if known else own)
        if own.cause is not None:
            self._store.set("failed", "1")

    def _decide(self) -> None:
        """Only the first verdict counts, so a host that answers just as it is given up cannot split the job."""
        outcome = self._read("outcome")._replace(leaving_hosts=self._store.add("leaving", 0))
        self._store.compare_set("verdict", "", json.dumps(outcome))

    def _read(self, key: str) -> Outcome:
        return Outcome.from_json(json.loads(self._store.get(key)))
