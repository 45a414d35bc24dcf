"""The owner of all that the CheckpointIOs of one process must share."""

import atexit
import os
import sys
import traceback
from contextlib import nullcontext

from booster.checkpoint_io.core.background import BackgroundRunner
from booster.checkpoint_io.core.monitor import Monitor
from booster.checkpoint_io.distributed.group import CheckpointGroup
from booster.checkpoint_io.distributed.job import Ranks
from booster.checkpoint_io.save.overlapped_staging import StepGuard
from booster.checkpoint_io.save.staging import Stager


class ProcessState:
    """One save runs at a time, so its thread, staging memory and connection serve every CheckpointIO."""

    def __init__(self) -> None:
        self._groups: dict[Ranks, CheckpointGroup] = {}
        self.step_guard = StepGuard()
        self.reset()

    def reset(self) -> None:
        """Forget the save in flight and free the staging memory, as a forked child must."""
        self.saves = BackgroundRunner("booster-save")
        self.memory_saves = BackgroundRunner("booster-memory")
        """For overlapped saves to the memory tier alone, which run beside a save to the disk."""
        self.save_monitor: Monitor | None = None
        """That of the background save, for the progress bar of whoever waits for it."""
        self.stager, self.eager_stager = Stager(), Stager()
        self.step_guard.snapshots = set()

    def group(self, ranks: Ranks = None) -> CheckpointGroup:
        """The channel for these ranks' saves and loads in the current job."""
        if ranks not in self._groups or self._groups[ranks].is_outdated:
            self._groups[ranks] = CheckpointGroup("checkpoints", ranks)
        return self._groups[ranks]

    def wait_for_save(self) -> None:
        """Block until the background save, if any, has ended, and raise its error once."""
        monitor, self.save_monitor = self.save_monitor, None
        with monitor.progress_bar() if monitor else nullcontext():
            self.saves.wait()
        self.wait_for_memory_save()

    def wait_for_memory_save(self) -> None:
        """Its tensors are watched until the next step, or else until now."""
        self.memory_saves.wait()
        self.step_guard.before_step()

    def release_staging(self) -> None:
        """Free the snapshot's memory, unless a save is still using it."""
        if not self.saves.is_running:
            self.stager.release()
            self.eager_stager.release()

    def at_exit(self) -> None:
        try:
            self.saves.wait()
        except Exception:
            print("A background save failed, and the program ended before it heard of that:", file=sys.stderr)
            traceback.print_exc()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)  # An exception in an exit handler would leave the exit status at 0.


PROCESS = ProcessState()
atexit.register(PROCESS.at_exit)
os.register_at_fork(after_in_child=PROCESS.reset)
