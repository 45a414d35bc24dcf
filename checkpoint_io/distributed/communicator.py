"""Agreements between the ranks of one save or load. If any rank fails, all of them raise the same error.

An agreement is one round trip: every rank sends a message to the coordinator, which is rank 0, and gets a reply.
`gather` is its first half, and `scatter`, `broadcast` or `barrier` its second. Called without a `gather` before it,
each of those three is a whole agreement. A rank that fails sends its error in place of its next message.

    with comm.sharing_errors():
        sizes = comm.gather(write_my_files())
        if comm.is_coordinator:
            write_index(sizes)
        comm.barrier()
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from booster.checkpoint_io.core import heartbeat
from booster.checkpoint_io.distributed.group import CheckpointGroup
from booster.checkpoint_io.errors import CheckpointError, CheckpointTimeoutError, name_ranks

T = TypeVar("T")


class _Signal(Enum):
    BUSY = auto()
    """Sent in place of a message by a rank that is still making progress."""
    AGAIN = auto()
    """The reply while any rank is busy. It restarts everyone's timeout."""


class _Failure(NamedTuple):
    kind: type[CheckpointError]
    message: str


class Communicator:
    """Every rank must make the same calls in the same order: `connect`, and then the rest inside `sharing_errors`."""

    def __init__(self, group: CheckpointGroup, label: str, timeout: float) -> None:
        """`label` names the operation in error messages. `timeout` is for a rank that makes no progress."""
        self._group, self._label, self.timeout = group, label, timeout
        self.rank, self.size = group.rank, group.size
        self.is_coordinator = self.rank == 0
        self._lock = threading.Lock()
        """Keeps heartbeats out of the middle of an agreement's messages."""
        self._gathered = False
        self._reply: Any = None
        self._inside_block = self._failed = self._made_progress = self._keeping_alive = False

    @property
    def round_name(self) -> str:
        """Once connected, a name for this operation that is the same on all ranks, and that no other in the job has."""
        return self._group.round_name

    def connect(self, call: str) -> None:
        """Wait for the other ranks, and check that they describe their `call` in the same words."""
        with self.network_errors():
            self._group.connect(call, self.timeout)

    def disconnect(self) -> None:
        """Make every wait for this rank, or by it, fail at once. The next call connects again."""
        self._group.disconnect()

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raise an error of this rank's on all ranks. The others raise it from their next agreement.

        The outermost block must therefore end with an agreement, or be followed by one. Blocks nest: open another
        inside cleanup that may run only after all ranks have stopped.
        """
        with ExitStack() as stack:
            if not self._inside_block:
                stack.enter_context(self._outermost_block())
            try:
                yield
            except Exception as error:
                if self._failed:
                    raise
                self._share(self._as_checkpoint_error(error))
            except BaseException:
                self._group.disconnect()
                raise

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value on the coordinator. The others wait for its reply, and get an empty list."""
        if self._gathered:
            raise RuntimeError("gather() was called twice without a reply in between.")
        with self._lock, self.network_errors():
            messages = self._exchange(value)
            failures = {rank: each for rank, each in enumerate(messages) if isinstance(each, _Failure)}
            if failures:
                self._reply = self._group.scatter([_merge_failures(failures, self.size)] * self.size, self.timeout)
            self._failed = isinstance(self._reply, _Failure)
            self._gathered = not self._failed
        if self._failed:
            failure, self._reply = self._reply, None
            raise failure.kind(failure.message)
        return messages

    def gather_alike(self, value: T) -> list[T]:
        """`gather` near a phase that depends on the objects, where ranks with different ones are out of step."""
        values = self.gather(value)
        if others := [rank for rank, other in enumerate(values) if type(other) is not type(value)]:
            raise CheckpointError(
                f"Rank 0 and {name_ranks(others)} disagree about the objects of {self._label}. Pass the same arguments "
                "on every rank."
            )
        return values

    def scatter(self, values: Sequence[T]) -> T:
        """Give each rank its element of the coordinator's `values`."""
        if not self._gathered:
            self.gather(None)
        with self._lock, self.network_errors():
            reply: T = self._group.scatter(values, self.timeout) if self.is_coordinator else self._reply
            self._gathered, self._reply, self._made_progress = False, None, False
        return reply

    def broadcast(self, value: T) -> T:
        """Give every rank the coordinator's value."""
        return self.scatter([value] * self.size if self.is_coordinator else ())

    def barrier(self) -> None:
        self.broadcast(None)

    def link(self, peers: Iterable[int]) -> None:
        """Call it before several threads `send` to these ranks or `receive` from them. Each must name this one."""
        with self.network_errors():
            # gloo blocks all of a rank's threads while one connects. In ascending order, that cannot deadlock.
            for peer in sorted(set(peers) - {self.rank}):
                self._group.transfers.link(peer, self.timeout)

    def is_on_this_host(self, linked_rank: int) -> bool:
        with self.network_errors():
            return linked_rank in self._group.transfers.neighbours

    def swap(self, own: torch.Tensor, theirs: torch.Tensor, rank: int, tag: int) -> torch.Tensor:
        """Send one tensor to a rank that makes the same call, and fill the other with its. Returns that one."""
        with self.network_errors():
            self._group.transfers.swap(own, theirs, rank, tag, self.timeout)
        return theirs

    def send(self, data: torch.Tensor, rank: int, tag: int) -> None:
        with self.network_errors():
            self._group.transfers.send(data, rank, tag, self.timeout)

    def receive(self, data: torch.Tensor, rank: int, tag: int) -> None:
        with self.network_errors():
            self._group.transfers.receive(data, rank, tag, self.timeout)

    def receive_any(self, data: torch.Tensor, tag: int) -> None:
        self._group.transfers.receive_any(data, tag)

    def on_progress(self) -> None:
        """Note that this rank is making progress. As long as it does, the others wait for it without timing out."""
        self._made_progress = True
        heartbeat.beat()

    @contextmanager
    def keep_alive(self) -> Iterator[None]:
        """Count the whole block as progress. This is for the user's callbacks, which cannot report any."""
        self._keeping_alive = True
        try:
            yield
        finally:
            self._keeping_alive = False

    def _exchange(self, message: object) -> list[Any]:
        """Send a message to the coordinator, again and again while any rank is busy."""
        while True:
            messages = self._group.gather(message, self.timeout)
            if self.is_coordinator and not any(each is _Signal.BUSY for each in messages):
                self._made_progress = False
                return messages
            reply = self._reply_again()
            if reply is not _Signal.AGAIN:
                self._reply, self._made_progress = reply, False
                return []

    def _reply_again(self) -> Any:
        """The coordinator asks all ranks to repeat their messages. Any other rank gets whatever it replies."""
        return self._group.scatter([_Signal.AGAIN] * self.size if self.is_coordinator else (), self.timeout)

    @contextmanager
    def _outermost_block(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._send_heartbeats, args=(done,), name="booster-heartbeat", daemon=True)
        self._inside_block, self._failed = True, False
        try:
            if self.size > 1:
                thread.start()
            yield
        finally:
            self._inside_block = False
            done.set()
            if thread.is_alive():
                thread.join()

    def _send_heartbeats(self, done: threading.Event) -> None:
        with suppress(CheckpointError):  # The next agreement reports a lost connection.
            while not done.wait(self.timeout / 4) and self._inside_block:
                with self._lock, self.network_errors():
                    if self._failed or not (self._made_progress or self._keeping_alive):
                        continue
                    self._made_progress = False
                    if not self._gathered:
                        self._group.gather(_Signal.BUSY, self.timeout)
                        self._reply_again()
                    elif self.is_coordinator:  # The others are waiting for its reply.
                        self._reply_again()
                        self._group.gather(_Signal.BUSY, self.timeout)

    def _share(self, error: CheckpointError) -> NoReturn:
        """Send this rank's error to the others, and raise the one that all of them raise."""
        if self.size == 1 or not self._group.is_connected:
            self._gathered, self._failed = False, True
            raise error
        failure = _Failure(type(error), str(error))
        if self.is_coordinator and self._gathered:
            self._failed = True
            failure = self.broadcast(_merge_failures({0: failure}, self.size))
            raise failure.kind(failure.message) from error.__cause__
        self._gathered = False
        try:
            self.gather(failure)
        except CheckpointError as shared:
            raise shared from (shared.__cause__ or error.__cause__)
        raise error

    def _as_checkpoint_error(self, error: Exception) -> CheckpointError:
        if isinstance(error, CheckpointError):
            return error
        if isinstance(error, OSError) and error.strerror:
            place = f": {error.filename}" if error.filename else ""
            cause = f"{error.strerror}{place}. Check the path, its permissions and the free space."
        else:
            cause = f"{type(error).__name__}: {error}"
        failure = CheckpointError(f"{self._label} failed. {cause}")
        failure.__cause__ = error
        return failure

    @contextmanager
    def network_errors(self) -> Iterator[None]:
        """A transport's RuntimeError within it means that a rank is lost."""
        try:
            yield
        except CheckpointError:
            raise
        except RuntimeError as error:
            self._group.disconnect()
            raise CheckpointTimeoutError(
                f"{self._label} lost contact with another rank, which died or made no progress for "
                f"{self.timeout:g} s (checkpoint_timeout). See that rank's log. Cause: {error}"
            ) from error
        except BaseException:
            self._group.disconnect()
            raise


def _merge_failures(failures: dict[int, _Failure], world_size: int) -> _Failure:
    """One error for all ranks: that of the lowest rank that failed, with the ranks on which it happened."""
    first = failures[min(failures)]
    ranks = [rank for rank, failure in failures.items() if failure == first]
    if len(ranks) == world_size:
        return first
    others = list(dict.fromkeys(each.message for each in failures.values() if each.message != first.message))
    also = "".join(f"\nAnother rank reports: {message}" for message in others[:3])
    return _Failure(first.kind, f"{first.message} [on {name_ranks(ranks)}]{also}")
