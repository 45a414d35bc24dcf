"""Reading a file that another rank has, over the checkpoint group's connections. No further port is opened."""

import errno
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from queue import SimpleQueue

import torch

from booster.checkpoint_io.core.buffers import CHUNK_BYTES, Buffer, pooled_buffer
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.storage.tuning import io_threads

_REQUEST_TAG = (1 << 31) - 2
_STOP = [-1] * 5


def _numbers(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


class PeerReads:
    def __init__(self, comm: Communicator, files: Sequence[Path]) -> None:
        """Requests name a file by its index in `files`, so that no other file can be read."""
        self._comm, self._files = comm, files
        self._tags = count()
        self._requests: SimpleQueue[list[int]] = SimpleQueue()

    def read(self, rank: int, file: int, start: int, buffer: memoryview) -> None:
        comm, outcome = self._comm, _numbers([0])
        for at in range(0, len(buffer), CHUNK_BYTES):
            part, tag = torch.frombuffer(buffer[at : at + CHUNK_BYTES], dtype=torch.uint8), next(self._tags) % (1 << 30)
            comm.send(_numbers([comm.rank, tag, file, start + at, len(part)]), rank, _REQUEST_TAG)
            comm.receive(outcome, rank, tag)
            if code := int(outcome):
                raise OSError(code, f"{os.strerror(code)} on rank {rank}", str(self._files[file]))
            comm.receive(part, rank, tag)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Answer requests during the block. Ranks leave it after an agreement, so no request is in flight by then."""
        self._comm.link(range(self._comm.size))  # gloo can receive from any rank only if it is connected to all.
        targets = [self._listen, *[self._answer] * io_threads()]
        threads = [threading.Thread(target=target, name="booster-peer", daemon=True) for target in targets]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            with suppress(CheckpointError):  # The connection may be closed.
                # gloo cannot cancel a receive, nor send to oneself, so each rank stops its neighbour's listener.
                self._comm.send(_numbers(_STOP), (self._comm.rank + 1) % self._comm.size, _REQUEST_TAG)
                for thread in threads:
                    thread.join(self._comm.timeout)
            self._requests.put(_STOP)

    def _listen(self) -> None:
        request = _numbers([0] * len(_STOP))
        with suppress(RuntimeError):  # The load itself reports a lost connection.
            while request.tolist() != _STOP:
                self._comm.receive_any(request, _REQUEST_TAG)
                self._requests.put(request.tolist())
        self._requests.put(_STOP)

    def _answer(self) -> None:
        with suppress(CheckpointError), pooled_buffer(pinned=False) as buffer:
            while (request := self._requests.get()) != _STOP:
                rank, tag, file, start, length = request
                code = self._fill(buffer, self._files[file], start, length)
                self._comm.send(_numbers([code]), rank, tag)
                if not code:
                    self._comm.send(buffer.tensor[:length], rank, tag)
        self._requests.put(_STOP)

    @staticmethod
    def _fill(buffer: Buffer, path: Path, start: int, length: int) -> int:
        """Returns an error number, or 0."""
        try:
            with open(path, "rb") as file:
                file.seek(start)
                return 0 if file.readinto(buffer.bytes[:length]) == length else errno.EIO
        except OSError as error:
            return error.errno or errno.EIO
