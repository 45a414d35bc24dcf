"""The question after each step: does any rank want a save that the step's number does not call for?

While none does, nothing is sent and no rank waits. A rank that does is heard at once if the others have not gone on to
their next step by the time its wish reaches them, and otherwise at the end of that step.
"""

from typing import NamedTuple

from booster.checkpoint_io.api.session import Session
from booster.checkpoint_io.distributed.job import membership
from booster.checkpoint_io.distributed.optimistic import OptimisticChannel, Overtaken, RanksParted
from booster.checkpoint_io.errors import CheckpointError, CheckpointTimeoutError


class Wishes(NamedTuple):
    stop: bool
    save: bool = False
    has_metrics: bool = False
    first_step: int = 0
    last_step: int = 0

    def merged(self, other: "Wishes") -> "Wishes":
        return Wishes(
            self.stop or other.stop,
            self.save or other.save,
            self.has_metrics or other.has_metrics,
            min(self.first_step, other.first_step),
            max(self.last_step, other.last_step),
        )


class Poll:
    def __init__(self, name: str, session: Session) -> None:
        self._session, member = session, membership(session.ranks)
        self._channel = None if member is None else OptimisticChannel(member.join(session.timeout).network, name)
        self._steps: int | None = None
        self._settled_overtakings: int | None = None
        """The channel's count when all ranks last took part. Until they do again, none skips a call."""

    def announce_wish(self) -> None:
        """This rank's next `ask` will have a wish. Ranks that hear that in time wait for it."""
        if self._channel is not None:
            self._channel.ask_early()

    def ask(self, own: Wishes, *, is_due: bool = False) -> Wishes | None:
        """The wishes of all ranks, or None if they train on. `is_due` says that the step's number calls for a save."""
        if (channel := self._channel) is None:
            return own
        timeout, steps_before = self._session.timeout, self._steps
        self._steps = self._session.layouts.runtime_info().steps
        # Without a step's collectives between two calls, a rank that never waited could get any distance ahead.
        has_trained = self._steps is None or self._steps != steps_before
        is_settled = channel.overtakings == self._settled_overtakings
        is_usual = has_trained and is_settled and not (own.stop or own.save or is_due)
        try:
            agreed = channel.all_reduce("maybe_save", own, Wishes.merged, timeout, is_usual=is_usual)
        except RanksParted as error:
            raise CheckpointError(str(error)) from None
        except Overtaken as error:
            if not is_due:
                return None
            if error.by_exit:
                raise _absence_error(timeout, error) from None
            problem = f"Ranks are at different steps: one is at {own.last_step}, and another at one that is not due."
            raise CheckpointError(str(channel.part(f"{problem} Pass the same on all."))) from None
        except RuntimeError as error:
            raise _absence_error(timeout, error) from error
        if agreed is None:
            return None
        if agreed.first_step != agreed.last_step:
            raise CheckpointError(
                f"Ranks are at different steps, from {agreed.first_step} to {agreed.last_step}. Pass the same on all."
            )
        self._settled_overtakings = channel.overtakings
        return agreed


def _absence_error(timeout: float, cause: Exception) -> CheckpointTimeoutError:
    return CheckpointTimeoutError(
        f"A rank died, or did not call maybe_save within {timeout:g} s (checkpoint_timeout). Every rank must call it "
        f"after every step. Cause: {cause}"
    )
