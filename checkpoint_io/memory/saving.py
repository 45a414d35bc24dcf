"""One save's use of the memory tier. It takes the stager's place, so its copy is also the snapshot for the disk."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from booster.checkpoint_io.core.streams import Fence
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.formats.checksummed_json import checksum
from booster.checkpoint_io.layouts.pieces import Piece
from booster.checkpoint_io.memory.copying import MappedFile, file_task
from booster.checkpoint_io.memory.reading import COMMITTED
from booster.checkpoint_io.memory.share import History, Share
from booster.checkpoint_io.memory.store import MemoryStore
from booster.checkpoint_io.planning.rank_plan import PieceKey
from booster.checkpoint_io.save.plan_exchange import SavePlan
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.storage.base import OnProgress
from booster.checkpoint_io.storage.io_workers import run_jobs


class MemorySave:
    def __init__(
        self,
        store: MemoryStore,
        salt: str,
        history: Callable[[], History],
        *,
        to_disk: bool,
        is_trial: bool = False,
    ) -> None:
        """`history` is called once the save has its id. A trial only finds out whether there is room."""
        self.store, self.to_disk, self.is_trial = store, to_disk, is_trial
        self._salt, self._history = salt, history
        self.save_id = ""
        self._has_ended = threading.Event()
        self._has_ended.set()
        self._returned = threading.Event()

    def start(self) -> None:
        """From now until `close`, `join` waits for it."""
        self._has_ended.clear()

    def begin(self, comm: Communicator, request: SaveRequest, plan: SavePlan) -> dict[PieceKey, int]:
        """Take a slot, and return the pieces to stage. The plan's agreement has shown that all ranks got this far."""
        self.save_id = checksum(f"{self._salt} {comm.round_name}".encode())
        self._layout = self.store.layout_for(plan.global_plan, request)
        if self.is_trial:
            return {}
        files = zip(self._layout.rank_plan.files_to_write, self._layout.names, strict=True)
        tasks = [file_task(file, name, request.sets[file.set_index].trainable) for file, name in files]
        (self._slot,) = self.store.pool.take(comm, [[task.file_size for task in tasks]])
        self._files = list(map(MappedFile, tasks, self._slot.files))
        return self._layout.rank_plan.needed | (plan.rank_plan.needed if self.to_disk else {})

    def stage(
        self,
        all_pieces: Mapping[PieceKey, Piece],
        offsets: Mapping[PieceKey, int],
        on_progress: OnProgress,
        folder: Path | None,
        fence: Fence | None = None,
    ) -> dict[PieceKey, Piece]:
        """As `Stager.stage`. Under uneven layouts, the disk may want a few pieces that memory takes elsewhere."""
        if self.is_trial:
            return {}
        jobs = [job for file in self._files for job in file.jobs(all_pieces)]
        run_jobs([jobs], fence or (piece.view for piece in all_pieces.values()), on_progress, self.store.threads)
        if not self.to_disk and fence is None:  # Nothing will look at the copies.
            return {}
        copies = {key: piece for file in self._files for key, piece in file.copies(all_pieces).items()}
        rest = {key: piece for key, piece in all_pieces.items() if key not in copies}
        return copies | (self.store.stager.stage(rest, offsets, on_progress, folder, fence) if rest else {})

    def commit(self, comm: Communicator, request: SaveRequest, plan: SavePlan) -> int:
        """Publish this rank's share, and wait for all ranks to have. Returns the state's size in bytes."""
        if self.is_trial:
            comm.barrier()
            return 0
        infos = {name: file.finish() for name, file in zip(self._layout.names, self._files, strict=True)}
        non_finite = sorted(name for file in self._files for name in file.task.non_finite.found)
        share = Share(self.save_id, comm.rank, comm.size, infos, non_finite[:1])
        if comm.is_coordinator:
            documents = self._layout.describe_documents(request, plan)
            share = share._replace(history=self._history(), documents=documents)
        self._slot.publish(share)
        comm.barrier()
        if self.to_disk:
            self._returned = self.store.pool.lend(self._slot)
        self.store.complete(self._slot, share)
        self._has_ended.set()
        return self._layout.bytes_by_rank.total()

    def wait_for_replicas(self, comm: Communicator) -> None:
        """A commit to the disk outdates the states before this one, so this one must first be safe from a lost host."""
        with comm.keep_alive():
            self.store.join()

    def note_commit(self) -> None:
        """Its checkpoint is on the disk. If that is missing later, someone has removed it."""
        if self.store.group.rank == 0:
            with suppress(OSError):  # The save has succeeded all the same.
                (self.store.path / COMMITTED).write_text(self.save_id)

    def close(self) -> None:
        """Called when the whole save has ended, however it has."""
        self._files = []
        self._returned.set()
        self._has_ended.set()

    def join(self) -> None:
        """Block until the state is in memory, or the save has failed."""
        self._has_ended.wait()
