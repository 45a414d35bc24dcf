"""Choosing the checkpoint that a run resumes from, and saying which were passed over."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

from booster.checkpoint_io.core.monitor import logger
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointMissingError, join_truncated
from booster.checkpoint_io.manager.tier_list import TierList
from booster.checkpoint_io.manager.tiers import Load, Tier
from booster.checkpoint_io.run import strays
from booster.checkpoint_io.run.retention import CheckpointInfo, commit_order


class Candidate(NamedTuple):
    tier: Tier
    checkpoint: CheckpointInfo

    @property
    def path(self) -> str:
        return self.tier.describe(self.checkpoint.step)


class Resumption:
    """One call of `resume`, over tiers that are freshly scanned."""

    def __init__(self, comm: Communicator, tiers: TierList, load: Load) -> None:
        self._comm, self._load = comm, load
        self._directories = tiers.directories
        self._roots = " and ".join(str(directory.root) for directory in self._directories)
        self._problems: list[str] = []
        """Those of durable checkpoints. Memory is expected to get lost, so a run that had no more may start over."""
        found = [Candidate(tier, checkpoint) for tier in tiers for checkpoint in tier.listing.checkpoints]
        # The sort is stable, so a checkpoint's copy in the mirror comes after the original.
        self._candidates = sorted(found, key=lambda each: commit_order(each.checkpoint), reverse=True)

    def newest(self) -> Candidate | None:
        """Load the newest intact checkpoint, preferring those with finite weights. None if the run has none at all."""
        self._warn_of_strays()
        self._skip_broken(lambda step: True)
        candidates = [each for each in self._candidates if not each.checkpoint.rolled_back]
        chosen = self._load_first(sorted(candidates, key=lambda each: not each.checkpoint.finite))
        if chosen is None:
            if rolled_back := sorted({each.checkpoint.step for each in self._candidates if each not in candidates}):
                self._problems.append(f"the steps {join_truncated(rolled_back)} were rolled back; pass one as step=")
            if self._problems:
                raise CheckpointDamagedError(
                    f"None of the checkpoints in {self._roots} is intact. Restore them, or to start over, move them "
                    "away." + "".join(f"\n  - {problem}" for problem in self._problems[:10])
                )
            return None
        newer = {each.checkpoint.step for each in candidates[: candidates.index(chosen)] if not each.checkpoint.finite}
        if not chosen.checkpoint.finite:
            self._warn(f"No finite checkpoint is intact. Resuming from {chosen.path}, with NaN or infinite weights.")
        elif newer:
            self._warn(
                f"Skipping the steps {join_truncated(sorted(newer))}, whose weights hold NaN or infinite values. "
                f"Resuming from {chosen.path}. To load one of them anyway, pass it as resume(step=...)."
            )
        return chosen

    def at_step(self, step: int) -> Candidate:
        self._skip_broken(lambda broken: broken == step)
        if chosen := self._load_first([each for each in self._candidates if each.checkpoint.step == step]):
            return chosen
        steps = join_truncated(sorted({each.checkpoint.step for each in self._candidates}, reverse=True)) or "none"
        if self._problems:
            raise CheckpointDamagedError(f"Step {step} is not intact: {self._problems[0]} The steps are: {steps}.")
        raise CheckpointMissingError(f"There is no step {step} in {self._roots}. The steps are: {steps}.")

    def _load_first(self, candidates: list[Candidate]) -> Candidate | None:
        for candidate in candidates:
            try:
                candidate.tier.load(candidate.checkpoint, self._load)
            except (CheckpointDamagedError, CheckpointMissingError) as error:
                self._skip(candidate.path, str(error), is_durable=candidate.tier.directory is not None)
            else:
                return candidate
        return None

    def _skip_broken(self, is_wanted: Callable[[int], bool]) -> None:
        for directory in self._directories:
            for step, problem in directory.listing.broken.items():
                if is_wanted(step):
                    self._skip(directory.local.path(step), problem)

    def _skip(self, path: object, problem: str, *, is_durable: bool = True) -> None:
        if is_durable:
            self._problems.append(problem)
        warnings.warn(f"Skipping the checkpoint {path}: {problem}", stacklevel=5)
        if self._comm.is_coordinator:
            logger.info("Skipped %s: %s", path, problem)

    def _warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=4)
        if self._comm.is_coordinator:
            logger.info("%s", message)

    def _warn_of_strays(self) -> None:
        is_empty = not self._candidates and not any(directory.listing.broken for directory in self._directories)
        find = strays.other_checkpoints if is_empty else strays.misnamed_steps
        with self._comm.sharing_errors():
            own = [find(directory.root) for directory in self._directories if self._comm.is_coordinator]
            found = self._comm.broadcast(own)
        for directory, descriptions in zip(self._directories, found, strict=True):
            if descriptions:
                outcome = "finds no step, so the run starts over," if is_empty else "passes over a checkpoint"
                warnings.warn(
                    f"resume() {outcome} in {directory.root}: {join_truncated(descriptions, 5)}. Correct the path or "
                    "the name, or load it with load_checkpoint().",
                    stacklevel=4,
                )
