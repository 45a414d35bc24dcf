"""Noticing a script that takes batches long before it trains on them.

A loader's position counts the batches that it has handed out. If the script holds some back, as a prefetcher,
`list(loader)` or `itertools.cycle` does, that is not where training stands. Only the rhythm of batches and optimizer
steps can show this.
"""

import threading


class Pace:
    """The rhythm of one loop. `steps` is always the optimizers' total count of steps at that moment."""

    def __init__(self) -> None:
        self._batches = 0
        self._steps_at_last_batch = 0
        self._most_steps_for_a_batch = 0
        self._since_last_step = 0
        self._before_first_step = 0
        self._between_steps: list[int] = []
        """How many batches came between each of the first few steps and the next."""
        self._thread: int | None = None

    def add_batch(self, steps: int) -> None:
        if self._batches and steps > self._steps_at_last_batch:
            self._most_steps_for_a_batch = max(self._most_steps_for_a_batch, steps - self._steps_at_last_batch)
            if not self._before_first_step:
                self._before_first_step = self._since_last_step
            elif len(self._between_steps) < 8:
                self._between_steps.append(self._since_last_step)
            self._since_last_step = 0
        self._batches, self._since_last_step = self._batches + 1, self._since_last_step + 1
        self._steps_at_last_batch, self._thread = steps, threading.get_ident()

    def problem(self, steps: int, *, loop_ended: bool) -> str | None:
        """Why the position is probably not that of training."""
        idle_steps = steps - self._steps_at_last_batch
        if loop_ended and self._batches > 1 and idle_steps > 3 * self._most_steps_for_a_batch + 1:
            return f"it has taken {idle_steps} steps since its last batch, as with list(loader) or cycle(loader)"
        if loop_ended or not self._before_first_step:
            return None
        if self._thread != threading.get_ident():
            return "another thread reads its batches"
        usual = set(self._between_steps)
        if len(self._between_steps) > 1 and len(usual) == 1 and self._before_first_step > max(usual):
            return f"it took {self._before_first_step} batches for its first step, and then {max(usual)} for each"
        return None
