"""The second tier of a run: some of its checkpoints are copied to durable storage, while training and saving go on."""

import threading
import warnings
from itertools import count

from booster.checkpoint_io.calls import Calls
from booster.checkpoint_io.copying import copy_checkpoint
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.run_folder import RunFolder
from booster.checkpoint_io.team import Team, new_link
from booster.checkpoint_io.tier import Tier

MAX_FAILURES = 3
"""In a row. Fewer only warn, as the checkpoints are saved and an outage may pass."""

_numbers = count()


class Mirror:
    """All ranks construct it together."""

    def __init__(self, source: Tier, folder: RunFolder, every: int, calls: Calls, *, reuse: bool) -> None:
        self._source, self._every, self._calls, self._reuse = source, every, calls, reuse
        self._link = new_link(f"mirror-{next(_numbers)}")
        self.tier = Tier(folder, team := self._team("opening the mirror"))
        self.sequence = max((record.sequence for record in self.tier.survey(team).records), default=0)
        """That of the last checkpoint that has been copied, or is being copied."""
        self.step: int | None = None
        """The last step whose copy was begun."""
        self._thread: threading.Thread | None = None
        self._done = threading.Event()
        self._failures: list[CheckpointError] = []

    def _team(self, purpose: str) -> Team:
        return Team(self._link, purpose, self._calls.timeout)

    def offer(self, team: Team, step: int, *, insist: bool, owner: object = None) -> None:
        """All ranks call it once a checkpoint is committed. If it is due, it waits for the copy before it.

        The `owner` is kept alive while the copy runs.
        """
        sequence = next((record.sequence for record in self._source.known.records if record.step == step), 0)

        def is_due() -> bool:
            outdated = step == self.step or any(record.step == step for record in self.tier.known.records)
            return sequence - self.sequence >= (1 if insist or outdated else self._every)

        def make_way() -> None:
            with team.patiently():
                self.settle()
            if len(self._failures) >= MAX_FAILURES:
                self.wait()

        if team.decide(is_due):
            team.run(make_way)
            self._source.folder.pin(step)
            before, self.step, self.sequence, self._done = self.sequence, step, sequence, threading.Event()
            # No daemon: the interpreter waits for the copy before it exits.
            self._thread = threading.Thread(
                target=self._copy, args=(step, before, owner), name="booster-mirror", daemon=False
            )
            self._thread.start()

    def _copy(self, step: int, sequence_before: int, owner: object) -> None:
        source, target = self._source.folder.path(step), self.tier.folder.path(step)
        try:
            team = self._team(f"mirroring step {step}")
            self.tier.begin(team, step)
            earlier = self.tier.newest() if self._reuse else None
            copy_checkpoint(team, source, self._source.disks, target, self.tier.disks, earlier)
            self.tier.committed(team, step)
            self._failures.clear()
        except Exception as error:
            kind = type(error) if isinstance(error, CheckpointError) else CheckpointError
            self._failures.append(kind(f"{source} is saved, but was not mirrored to {target}: {error}"))
            self.sequence = sequence_before
            warnings.warn(f"{self._failures[-1]} The next checkpoint will be mirrored instead.", stacklevel=1)
        finally:
            try:
                self._source.folder.unpin(step)
            finally:
                self._done.set()

    def settle(self) -> None:
        if self._thread is not None:
            self._done.wait()

    def wait(self) -> None:
        """Block until the copy in flight has ended. If the last one failed, raise that once."""
        self.settle()
        failures, self._failures = self._failures, []
        if failures:
            raise failures[-1]
