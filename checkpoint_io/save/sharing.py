"""Deciding which ranks write into which of the others' files."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import cast

from booster.checkpoint_io.commit.two_phase import TwoPhaseCommit
from booster.checkpoint_io.core.buffers import Buffer
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.topology import StorageTopology, leaders_by_file_id
from booster.checkpoint_io.planning import interiors
from booster.checkpoint_io.planning.global_plan import GlobalPlan
from booster.checkpoint_io.planning.rank_plan import FileKey, FilePlan
from booster.checkpoint_io.save.cowriting import PARALLEL_FILE_SYSTEM, CowrittenFile, Offer
from booster.checkpoint_io.save.non_finite import NonFiniteCheck
from booster.checkpoint_io.save.open_file import FileTask
from booster.checkpoint_io.save.request import SaveRequest
from booster.checkpoint_io.storage import fs, posix
from booster.checkpoint_io.storage.direct_io import ALIGNMENT, DirectWriter


def share_files(
    comm: Communicator,
    request: SaveRequest,
    plan: GlobalPlan,
    commit: TwoPhaseCommit,
    tasks: Sequence[FileTask],
    files_to_send: Sequence[FilePlan],
) -> list[CowrittenFile] | None:
    """Give this rank's tasks their co-writers, and return the files of which it is one. All ranks must call it.

    If no file of this save could have any, all ranks get None, without an agreement.
    """
    if commit.sequential or fs.local_path(request.base) is None or not _has_large_exchanges(request, plan):
        return None
    offers = [offer for task in tasks if (offer := _offer(task, request, commit.save_id, comm)) is not None]
    chosen = _choose_writers(comm, offers, commit.topology)
    for task in tasks:
        if task.plan.key in chosen:
            task.cowriters = chosen[task.plan.key].writers
    cowritten = []
    for file in files_to_send:
        if (offer := chosen.get(file.key)) is not None:
            tensors = request.sets[file.set_index]
            path = cast(Path, fs.local_path(tensors.target.entry)).with_name(offer.name)
            cowritten.append(CowrittenFile(file, offer, path, commit.save_id, NonFiniteCheck(file, tensors.trainable)))
    return cowritten


def _has_large_exchanges(request: SaveRequest, plan: GlobalPlan) -> bool:
    return any(
        file.first_turn is not None and file.size >= interiors.MIN_PIECE_BYTES
        for tensors, planned in zip(request.sets, plan.sets, strict=True)
        if not tensors.target.torch_format
        for file in planned.files
    )


def _offer(task: FileTask, request: SaveRequest, save_id: str, comm: Communicator) -> Offer | None:
    """A file in torch's format starts as a scratch file, which may lie where other ranks do not look."""
    path, writers = task.path, frozenset(task.plan.derive(interiors.possible_writers))
    if not writers or request.sets[task.plan.set_index].target.torch_format:
        return None
    if not isinstance(path, Path) or posix.is_fuse(path.parent):
        return None
    _create(path, task.data_start + task.plan.size, save_id)
    task.created = path
    comm.on_progress()
    return Offer(task.plan.key, path.name, task.data_start, writers)


def _create(path: Path, size: int, save_id: str) -> None:
    """Create a file and reserve its space. Until the header replaces it, the save's id marks the file."""
    mark = Buffer(ALIGNMENT, pinned=False)
    mark.bytes[: len(save_id)] = save_id.encode()
    with closing(DirectWriter(path, size)) as writer:
        writer.write(0, mark.bytes)


def _choose_writers(comm: Communicator, offers: list[Offer], topology: StorageTopology) -> dict[FileKey, Offer]:
    """Returns this rank's offers, with the writers that were chosen, and those of others for which it was."""
    by_owner = comm.gather(offers)
    replies: list[dict[FileKey, Offer]] = [{} for _ in by_owner]
    if comm.is_coordinator:
        across_hosts = os.environ.get(PARALLEL_FILE_SYSTEM) == "1"
        places = topology.leaders if across_hosts else leaders_by_file_id(topology.identities)
        for owner, own in enumerate(by_owner):
            for offer in own:
                writers = frozenset(rank for rank in offer.writers if places[rank] == places[owner])
                replies[owner][offer.key] = offer._replace(writers=writers)
                for rank in writers:
                    replies[rank][offer.key] = offer._replace(writers=frozenset([rank]))
    return comm.scatter(replies)
