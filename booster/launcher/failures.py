"""Why an attempt at the job ended, and whether another is worth making. This is plain data, which hosts exchange."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

STOPPED_STATUS = 75
"""EX_TEMPFAIL: the job was asked to stop, and is to be run again."""

SAME_FAILURES = 3
"""The job ends when this many attempts in a row make no progress and fail alike."""
ANY_FAILURES = 10
"""It also ends when this many in a row make no progress, however they fail."""
_LONG_ATTEMPT_SECONDS = 30.0


class Kind(IntEnum):
    """If there are several causes, the one that comes first here is reported."""

    CANCELLED = 0
    LOST_HOST = 1
    STALE_IMPORTS = 2
    KILLED = 3
    """By SIGKILL, SIGTERM or SIGSTOP, which come from outside."""
    ERROR = 4
    HUNG = 5
    ABORTED = 6
    """Backends abort a process when they lose a peer, so this may be a consequence too."""
    CONSEQUENCE = 7
    NEW_HOST = 8


class Cause(NamedTuple):
    kind: Kind
    summary: str
    """A clause for the log, such as "rank 3 on node7 was killed by SIGKILL"."""
    time: float
    status: int = 1
    """The launcher's exit status, if the job ends here."""
    details: str = ""
    signature: str = ""
    """It is equal for failures that are alike."""
    order: tuple[float, ...] = ()
    """Decides between causes of one kind, before their times do."""
    host: int = -1
    """The host that reports it."""


def first_cause(*causes: Cause | None) -> Cause | None:
    return min(filter(None, causes), key=lambda cause: (cause.kind, tuple(cause.order), cause.time), default=None)


class Outcome(NamedTuple):
    """How an attempt went on one host, or on several. A step is -1 if the script has no CheckpointManager."""

    cause: Cause | None = None
    step: int = -1
    resumed_step: int = -1
    has_trained: bool = False
    seconds: float = 0.0
    """How long the workers ran."""
    lost_host: bool = False
    new_host: bool = False
    leaving_hosts: int = 0

    def merged(self, other: "Outcome") -> "Outcome":
        return Outcome(first_cause(self.cause, other.cause), *map(max, self[1:], other[1:]))  # type: ignore[arg-type]

    @classmethod
    def from_json(cls, values: list[Any]) -> "Outcome":
        cause = None if values[0] is None else Cause(Kind(values[0][0]), *values[0][1:])
        return cls(cause and cause._replace(order=tuple(cause.order)), *values[1:])


class History(NamedTuple):
    """What all hosts know of the attempts so far. Of two, the greater is the newer."""

    restarts: int = 0
    failures: int = 0
    """The restarts that count toward --max-restarts."""
    fruitless: int = 0
    """The failures in a row since the last progress."""
    alike: int = 0
    signature: str = ""
    best_step: int = -1
    resumed_step: int = -1
    last_step: int = -1
    """The step that the job had reached when it last failed."""
    failed_at: float = 0.0
    last_seconds: float = 0.0

    def after(self, outcome: Outcome, ended_at: float) -> "History":
        cause = outcome.cause
        history = self._replace(
            restarts=self.restarts + 1,
            best_step=max(self.best_step, outcome.step),
            resumed_step=self.resumed_step if outcome.resumed_step < 0 else outcome.resumed_step,
            last_step=max(outcome.step, outcome.resumed_step) if outcome.has_trained else self.last_step,
            last_seconds=outcome.seconds,
            failed_at=ended_at if cause is None else cause.time,
        )
        if self._made_progress(outcome):
            history = history._replace(fruitless=0, alike=0)
        if cause is None or cause.kind in (Kind.NEW_HOST, Kind.STALE_IMPORTS):
            return history
        is_alike = cause.signature != "" and cause.signature == self.signature
        return history._replace(
            failures=self.failures + 1,
            fruitless=history.fruitless + 1,
            alike=history.alike + 1 if is_alike else 1,
            signature=cause.signature,
        )

    def _made_progress(self, outcome: Outcome) -> bool:
        if outcome.step >= 0 or outcome.resumed_step >= 0:
            return outcome.step > self.best_step or 0 < self.resumed_step < outcome.resumed_step
        # Nothing is known of the script's steps. A fault of its own would come after about the same time again.
        is_long = outcome.seconds >= _LONG_ATTEMPT_SECONDS
        if outcome.cause is None or outcome.cause.kind in (Kind.KILLED, Kind.LOST_HOST):
            return outcome.has_trained or is_long
        return is_long and not math.isclose(outcome.seconds, self.last_seconds, rel_tol=0.25)

    def reason_to_give_up(self, max_restarts: int) -> str | None:
        if self.alike >= SAME_FAILURES:
            return f"It has failed this way {self.alike} times in a row without progress, so it is not restarted."
        if self.fruitless >= ANY_FAILURES:
            return f"It has failed {self.fruitless} times in a row without progress, so it is not restarted."
        if self.failures > max_restarts:
            return f"No restart is left (--max-restarts {max_restarts})."
        return None
