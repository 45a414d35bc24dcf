"""Whether a state in memory belongs to a run, going by the run's marker and its durable checkpoints."""

import secrets
from collections.abc import Collection, Sequence

from booster.checkpoint_io.errors import name_ranks
from booster.checkpoint_io.memory.marker import Marker
from booster.checkpoint_io.memory.reading import State
from booster.checkpoint_io.memory.share import History
from booster.checkpoint_io.run.retention import CheckpointInfo, commit_order

_NO_CHECKPOINT = CheckpointInfo(-1, 0, {})
_STATE_DIGITS = 12
"""A checkpoint's id begins like that of the state in memory from which it was written."""


def id_of_retry(save_id: str) -> str:
    """It differs from the first try's, whose temporary files may still lie on the disk of an absent host."""
    return save_id[:_STATE_DIGITS] + secrets.token_hex(2)


def _is_same_state(first: str, second: str) -> bool:
    return first[:_STATE_DIGITS] == second[:_STATE_DIGITS]


class Lineage:
    def __init__(self, marker: Marker, durable: Sequence[CheckpointInfo], broken_steps: Collection[int]) -> None:
        self._marker, self._durable, self._broken_steps = marker, durable, broken_steps
        self.newest = max((each for each in durable if not each.rolled_back), key=commit_order, default=_NO_CHECKPOINT)

    def checkpoint_of(self, save_id: str) -> CheckpointInfo | None:
        return next((each for each in self._durable if _is_same_state(each.save_id, save_id)), None)

    def usable(self, found: Sequence[State]) -> list[tuple[History, State]]:
        """The complete states that belong to the run, oldest first. What rules one out rules out those before it."""
        known = [(state.history, state) for state in found if state.history is not None]
        usable: list[tuple[History, State]] = []
        for history, state in sorted(known, key=lambda each: (each[0].attempt, each[0].number)):
            if not self._accepts(history):
                usable.clear()
            elif not state.missing_ranks:
                usable.append((history, state))
        return usable

    def _accepts(self, history: History) -> bool:
        """It does not if a job without this memory has saved since, or if the user has removed what it follows."""
        if not self._is_of_this_run(history):
            return False
        expected = [history.base_id] if history.in_flight is None else [history.base_id, history.in_flight.save_id]
        if any(_is_same_state(each, self.newest.save_id) for each in expected):
            return True
        is_accident = history.own_disks or history.base_step in self._broken_steps
        return is_accident and self._has_lost_its_base(history)

    def explain(self, found: Sequence[State]) -> str | None:
        """Why none of these can be resumed. None if they are outdated or of another run, which is no loss."""
        for state in sorted(found, key=lambda each: len(each.missing_ranks)):
            history = state.history
            if history is None or (state.missing_ranks and self._accepts(history)):
                return (
                    f"lacks the share of {name_ranks(state.missing_ranks)}. A host was lost without a replica "
                    "(memory_replicas), or the job died in its first save to memory"
                )
            if self._is_of_this_run(history) and self._has_lost_its_base(history):
                return f"is of step {history.step}, and follows step {history.base_step}, which has been removed"
        return None

    def _is_of_this_run(self, history: History) -> bool:
        return self._marker.covers(history.attempt)

    def _has_lost_its_base(self, history: History) -> bool:
        return self.newest.sequence < history.base_sequence
