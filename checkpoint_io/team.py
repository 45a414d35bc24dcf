"""The ranks of a save or load: what one of them meets, all of them raise."""

import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from booster.checkpoint_io.errors import CheckpointError, CheckpointTimeoutError, name_ranks
from booster.checkpoint_io.roll_call import RollCall, purpose_conflict
from booster.checkpoint_io.torch_internals import default_store

T = TypeVar("T")
U = TypeVar("U")

_OBJECT_TAG = (1 << 31) - 1
"""Above every tag that the writer gives its windows."""


class Link:
    """This process's connection to the other ranks: a gloo group that training never uses.

    The group is not registered with torch.distributed, so it can be replaced after a failure, and a background save
    outlives `destroy_process_group`.
    """

    def __init__(self, name: str) -> None:
        self.world = default_store()
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.roll_call = RollCall(dist.PrefixStore(f"booster/{name}", self.world), self.rank, self.size)
        self.group: Any = None


def new_link(name: str) -> Link | None:
    """A link carries one team at a time, so work that goes on beside saves needs its own. One rank needs none."""
    return Link(name) if dist.is_initialized() and dist.get_world_size() > 1 else None


_link: Link | None = None


def current_link() -> Link | None:
    global _link
    if _link is None or not dist.is_initialized() or _link.world is not default_store():
        _link = new_link("checkpoints")
    return _link


class Team:
    """All ranks, for the length of one save or load. Every rank must make the same calls in the same order."""

    def __init__(self, link: Link | None, purpose: str, timeout: float, *, label: str | None = None) -> None:
        """Wait for the other ranks, which must name the same `purpose`. Messages use the `label`, if there is one."""
        self._link = link
        self.rank, self.size = (link.rank, link.size) if link else (0, 1)
        self.timeout = timeout
        self._purpose = label or purpose
        self._progress = 0
        self._patient = False
        if link is None:
            return
        with self._talking():
            reconnect, other = link.roll_call.attend(purpose, timeout, connected=link.group is not None)
            if reconnect:
                store = dist.PrefixStore(f"gloo/{link.roll_call.round}", link.roll_call.attempt.store)
                link.group = dist.ProcessGroupGloo(store, link.rank, link.size, timedelta(seconds=timeout))
        self._agree(None if other is None else purpose_conflict(purpose, other))

    @property
    def is_coordinator(self) -> bool:
        return self.rank == 0

    def tick(self) -> None:
        """Note progress. Ranks wait for one that makes progress however long it takes."""
        self._progress += 1

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """Within a step, count the user's code as making progress for as long as it runs."""
        self._patient = True
        try:
            yield
        finally:
            self._patient = False

    def run(self, step: Callable[[], T]) -> T:
        """Run a step on every rank and return its local result. If it raises anywhere, raise everywhere."""
        try:
            with self._heartbeat():
                result = step()
        except Exception as error:
            failure = self._describe(error)
        except BaseException:
            self._disconnect()
            raise
        else:
            self._agree(None)
            return result
        self._agree(failure)
        raise failure

    def lead(self, value: T, step: Callable[[list[T]], Sequence[U]]) -> U:
        """Gather a value from each rank, run `step` on the coordinator, and give each rank its share of the result."""
        values = self._gather(value)
        return self._scatter(self.run(lambda: step(values) if self.is_coordinator else ()))

    def decide(self, step: Callable[[], T]) -> T:
        """Run `step` on the coordinator and give every rank its result."""
        return self._scatter(self.run(lambda: [step()] * self.size if self.is_coordinator else ()))

    def send(self, data: torch.Tensor, rank: int, tag: int) -> None:
        with self._talking():
            self._group.send([data], rank, tag).wait(timedelta(seconds=self.timeout))

    def receive(self, data: torch.Tensor, rank: int, tag: int) -> None:
        with self._talking():
            self._group.recv([data], rank, tag).wait(timedelta(seconds=self.timeout))

    def receive_any(self, data: torch.Tensor, tag: int) -> None:
        """From whichever rank sends first. It may take as long as a load does."""
        self._group.recv_anysource([data], tag).wait(timedelta(days=30))

    @property
    def _group(self) -> Any:
        if self._link is None or self._link.group is None:
            raise RuntimeError("the connection was closed")
        return self._link.group

    def _disconnect(self) -> None:
        if self._link is not None:
            self._link.group = None

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except RuntimeError as error:
            self._disconnect()
            raise CheckpointTimeoutError(
                f"{self._purpose} lost contact with another rank, which died or made no progress for "
                f"{self.timeout:g} s (checkpoint_timeout). See that rank's log. Cause: {error}"
            ) from error
        except BaseException:
            self._disconnect()
            raise

    def _describe(self, error: Exception) -> CheckpointError:
        if isinstance(error, CheckpointError):
            return error
        if isinstance(error, OSError) and error.strerror:
            place = f": {error.filename}" if error.filename else ""
            cause = f"{error.strerror}{place}. Check the path, its permissions and the free space."
        else:
            cause = f"{type(error).__name__}: {error}"
        failure = CheckpointError(f"{self._purpose} failed. {cause}")
        failure.__cause__ = error
        return failure

    def _tally(self, *, busy: bool, failed: bool) -> tuple[int, int]:
        counts = torch.tensor([busy, failed], dtype=torch.int64, device="cpu")
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=self.timeout)
        with self._talking():
            self._group.allreduce([counts], options).wait()
        return int(counts[0]), int(counts[1])

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """While a step makes progress, answer the ranks that have finished theirs, so that they keep waiting."""
        if self._link is None:
            yield
            return
        done = threading.Event()

        def beat() -> None:
            seen = self._progress
            while not done.wait(self.timeout / 4):
                if self._progress != seen or self._patient:
                    seen = self._progress
                    try:
                        self._tally(busy=True, failed=False)
                    except CheckpointError:
                        return  # the link is closed, which the step's own tally reports

        thread = threading.Thread(target=beat, name="booster-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _agree(self, failure: CheckpointError | None) -> None:
        """Wait for all ranks, and raise if any of them has a failure."""
        if self._link is None or (failure is not None and self._link.group is None):
            return
        busy = 1
        while busy:
            busy, failed = self._tally(busy=False, failed=failure is not None)
        if not failed:
            return
        reports = self._gather(None if failure is None else (type(failure), str(failure)))
        kind, message = self._scatter([_summarise(reports)] * self.size if self.is_coordinator else ())
        raise kind(message) from (failure and failure.__cause__)

    def _branches(self) -> list[int]:
        """How far this rank's children lie in a binomial tree, so that a round takes log2(size) hops."""
        reach = self.rank & -self.rank or self.size
        return [1 << level for level in range((reach - 1).bit_length()) if self.rank + (1 << level) < self.size]

    def _gather(self, value: T) -> list[T]:
        values = [value]
        for step in self._branches():
            values += self._receive_object(self.rank + step)
        if self.is_coordinator:
            return values
        self._send_object(values, self.rank & (self.rank - 1))
        return []

    def _scatter(self, values: Sequence[T]) -> T:
        """An object that several ranks get is sent once to each branch."""
        if not self.is_coordinator:
            values = self._receive_object(self.rank & (self.rank - 1))
        for step in reversed(self._branches()):
            self._send_object(values[step : 2 * step], self.rank + step)
        return values[0]

    def _send_object(self, value: object, rank: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for message in (torch.tensor([len(data)], device="cpu"), data):
            self.send(message, rank, _OBJECT_TAG)

    def _receive_object(self, rank: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.receive(length, rank, _OBJECT_TAG)
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self.receive(data, rank, _OBJECT_TAG)
        return pickle.loads(data.numpy().data)


_Report = tuple[type[CheckpointError], str]


def _summarise(reports: list[_Report | None]) -> _Report:
    """One error for all ranks: the first rank's, with who met it."""
    failures = [report for report in reports if report is not None]
    kind, message = failures[0]
    ranks = [rank for rank, report in enumerate(reports) if report == failures[0]]
    if len(ranks) == len(reports):
        return kind, message
    others = list(dict.fromkeys(text for _, text in failures if text != message))
    also = "".join(f"\nAnother rank reports: {text}" for text in others[:3])
    return kind, f"{message} [on {name_ranks(ranks)}]{also}"
