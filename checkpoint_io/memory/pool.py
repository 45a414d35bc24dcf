"""One rank's slots, and the choice of which to overwrite.

The newest complete state is never overwritten, and nor is a share that a save is still writing to the disk.
"""

import threading
import warnings
from collections.abc import Sequence
from pathlib import Path

from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.memory.slot import Slot, read_share, shard_path, slot_folders


class SlotPool:
    def __init__(self, run_folder: Path, index: int, ranks_on_host: int, shares: int) -> None:
        """It takes over its part of the slots that an earlier attempt left. A state has `shares` slots on this rank."""
        self._run_folder, self._shares = run_folder, shares
        found = [Slot(folder, read_share(folder)) for folder in slot_folders(run_folder)]
        found.sort(key=lambda slot: slot.share.save_id if slot.share else "")  # so that each state is dealt evenly
        self._slots = found[index::ranks_on_host]
        self.kept: set[str] = set()
        """The ids of the states that must stay intact."""
        self.has_room_for_spare = False
        """Whether a further slot may stand in for one that is being written to the disk."""
        self._has_spare = self._has_warned = False
        self._lent: Slot | None = None
        self._returned = threading.Event()

    def lend(self, slot: Slot) -> threading.Event:
        """Leave a slot as it is until the event is set."""
        self._lent, self._returned = slot, threading.Event()
        return self._returned

    def _is_kept(self, slot: Slot) -> bool:
        return slot.share is not None and slot.share.save_id in self.kept

    def _is_lent(self, slot: Slot) -> bool:
        return slot is self._lent and not self._returned.is_set()

    def _free(self) -> list[Slot]:
        return [slot for slot in self._slots if not self._is_kept(slot) and not self._is_lent(slot)]

    def take(self, comm: Communicator, sizes: Sequence[list[int]]) -> list[Slot]:
        """An empty slot for each list of file sizes."""
        self._forget_removed()
        if len(self._free()) < len(sizes) and any(self._is_lent(s) and not self._is_kept(s) for s in self._slots):
            if self.has_room_for_spare:
                self._has_spare = True
            else:
                self._wait_for_disk(comm)
        free = self._free()
        while len(free) > self._shares + self._has_spare:  # An earlier attempt had more ranks on this host.
            self._remove(free.pop())
        taken = []
        for wanted in sizes:
            if not free:
                free.append(Slot.create(self._run_folder))
                self._slots.append(free[0])
            slot = next((each for each in free if each.sizes == wanted), free[0])
            free.remove(slot)
            slot.prepare(wanted)
            taken.append(slot)
        return taken

    def _forget_removed(self) -> None:
        """The live state is intact, so the job goes on. A save to the disk can still read its removed slot."""
        if removed := [slot for slot in self._slots if slot.files and not shard_path(slot.folder, 0).exists()]:
            for slot in removed:
                self._remove(slot)
            warnings.warn(
                f"Something has removed files in {self._run_folder}, as systemd does at a logout with RemoveIPC=yes. "
                "The state is kept there anew.",
                stacklevel=1,
            )

    def _wait_for_disk(self, comm: Communicator) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Training waits for a save to the disk, because that is reading one of the two buffers in "
                f"{self._run_folder.parent}, and there is no room for a third. Raise memory_every, or make room.",
                stacklevel=1,
            )
        with comm.keep_alive():
            self._returned.wait()

    def keep_only(self, save_id: str | None) -> None:
        """The other states must never be resumed, but their memory is used again."""
        self.kept = set() if save_id is None else {save_id}
        for slot in self._free():
            slot.clear()

    def unmap(self) -> None:
        for slot in self._slots:
            slot.files = []

    def _remove(self, slot: Slot) -> None:
        self._slots.remove(slot)
        slot.remove()
