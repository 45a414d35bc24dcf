"""Reading as a host: of the ranks that want the same bytes, one reads and verifies them, and the others copy them.

Under `ddp`, every rank wants all of a checkpoint. Storage then still delivers it once to each host.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from xxhash import xxh3_64_intdigest

from booster.checkpoint_io.core.deferred_errors import DeferredErrors
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.host_windows import HostWindows
from booster.checkpoint_io.formats.stored import ReadMode
from booster.checkpoint_io.formats.window_read import WindowRead
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.base import OnProgress
from booster.checkpoint_io.storage.direct_io import DirectReader
from booster.checkpoint_io.storage.io_workers import IOWorker, Job, run_jobs
from booster.checkpoint_io.storage.remote import Location

_Key = tuple[int, int, int]
"""A hash of the file, the number of the window in it, and a hash of what is wanted from the window."""
_KEY = struct.Struct("QQQ")


def read_as_a_host(
    comm: Communicator,
    windows: HostWindows,
    jobs: Sequence[Job],
    tensors: Iterable[torch.Tensor],
    on_progress: OnProgress,
    threads: int,
) -> None:
    """Run a rank's jobs. Its neighbours call this too, with nothing that could fail since the last agreement.

    All ranks take the windows that they share in one order. The reader of the earliest unfinished one, and all who
    wait for it, are therefore always at work on it, and they cannot deadlock.
    """
    if not windows.peers:
        run_jobs([jobs], tensors, on_progress, threads)
        return
    window_reads = [job for job in jobs if isinstance(job, WindowRead)]
    reads = _by_key(window_reads)
    for read in window_reads:
        if read.mode is ReadMode.SHARED:
            read.mode = ReadMode.ALONE  # The page cache is no longer needed to spare the disk.
    errors, lending, borrowing, shared = DeferredErrors(), list[Job](), list[Job](), set[Job]()
    for tag, (key, ranks) in enumerate(_wanted_by(windows, list(reads))):
        if comm.rank not in ranks or len(ranks) == 1:
            continue
        read, reader = reads[key], ranks[(key[0] + key[1]) % len(ranks)]
        if not read.mode.fills and reader == comm.rank:
            continue  # It is only verified, which the reader does for all, as a job of its own.
        shared.add(read)
        if read.mode.fills and reader == comm.rank:
            lending.append(partial(_lend, windows, errors, read, [rank for rank in ranks if rank != reader], tag))
        elif read.mode.fills:
            borrowing.append(partial(_borrow, windows, errors, read, reader, tag))
    alone = [partial(_attempt, errors, job) for job in jobs if job not in shared]
    run_jobs([[*lending, *alone], borrowing], tensors, on_progress, threads, windows.leave)
    errors.raise_first()


def _by_key(reads: Sequence[WindowRead]) -> dict[_Key, WindowRead]:
    """The reads that are worth sharing. If a rank wants the same window twice, only one of those jobs is."""
    by_key = {}
    for file, own in groupby(reads, lambda read: read.file):
        # Another library's file has no checksums of its data, so only its path tells it from one with the same header.
        name = _hash((str(file.source.resolve()), file.header.checksum))
        for read in _not_cached(file.source, list(own)):
            by_key[name, read.origin // read.size, _hash((read.origin, read.runs, read.mode.fills))] = read
    return by_key


def _not_cached(source: Location, reads: list[WindowRead]) -> list[WindowRead]:
    """Copying from the page cache and hashing once more takes a rank less time than waiting for a neighbour."""
    if isinstance(source, Path):
        with suppress(*fs.FAILURES), closing(DirectReader(source)) as reader:
            return [read for read in reads if not read.is_cached(reader)]
    return reads


def _hash(value: object) -> int:
    return xxh3_64_intdigest(ascii(value).encode())


def _wanted_by(windows: HostWindows, own: list[_Key]) -> list[tuple[_Key, list[int]]]:
    """Each window that any rank of this host wants, with the ranks that do. All of them get the same list."""
    ranks: dict[_Key, list[int]] = defaultdict(list)
    for rank, keys in windows.all_gather(b"".join(_KEY.pack(*key) for key in own)).items():
        for key in _KEY.iter_unpack(keys):
            ranks[key].append(rank)
    return sorted(ranks.items())


def _attempt(errors: DeferredErrors, job: Job, worker: IOWorker) -> None:
    errors.attempt(partial(job, worker))


def _lend(
    windows: HostWindows, errors: DeferredErrors, read: WindowRead, ranks: list[int], tag: int, worker: IOWorker
) -> None:
    """It reads into the worker's buffer, as direct I/O into shared memory's small pages measured 6 times as slow."""
    with windows.window() as window:
        is_fetched = errors.attempt(lambda: read.fetch(worker.window(read.size), worker))
        if is_fetched:
            read.copy_runs(window.buffer, worker.window(read.size))
            errors.attempt(lambda: read.deliver(worker.window(read.size), worker))
        windows.lend(window if is_fetched else None, ranks, tag)


def _borrow(
    windows: HostWindows, errors: DeferredErrors, read: WindowRead, reader: int, tag: int, worker: IOWorker
) -> None:
    with windows.borrow(reader, tag) as buffer:
        if buffer is not None:
            errors.attempt(partial(read.deliver, buffer, worker))
