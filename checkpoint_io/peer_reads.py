"""Reading a file that another rank has, over the team's own connection. No further port is opened."""

import errno
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from queue import SimpleQueue

import torch

from booster.checkpoint_io.buffers import WINDOW, Buffer, borrowed
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.workers import THREADS

_REQUEST_TAG = (1 << 31) - 2
_STOP = [-1] * 5


def _numbers(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


class PeerReads:
    def __init__(self, team: Team, files: Sequence[Path]) -> None:
        """Requests name a file by its place in `files`, so no other can be read."""
        self._team, self._files = team, files
        self._tags = count()
        self._requests: SimpleQueue[list[int]] = SimpleQueue()

    def read(self, rank: int, file: int, start: int, buffer: memoryview) -> None:
        team, outcome = self._team, _numbers([0])
        for at in range(0, len(buffer), WINDOW):
            part, tag = torch.frombuffer(buffer[at : at + WINDOW], dtype=torch.uint8), next(self._tags) % (1 << 30)
            team.send(_numbers([team.rank, tag, file, start + at, len(part)]), rank, _REQUEST_TAG)
            team.receive(outcome, rank, tag)
            if code := int(outcome):
                raise OSError(code, f"{os.strerror(code)} on rank {rank}", str(self._files[file]))
            team.receive(part, rank, tag)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """All ranks leave it after they have agreed on an outcome, so no request is under way by then."""
        targets = [self._listen, *[self._answer] * THREADS]
        threads = [threading.Thread(target=target, name="booster-peer", daemon=True) for target in targets]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            with suppress(CheckpointError):  # the connection is closed
                # gloo cannot cancel a receive, nor send to oneself, so each rank ends its neighbour's.
                self._team.send(_numbers(_STOP), (self._team.rank + 1) % self._team.size, _REQUEST_TAG)
                for thread in threads:
                    thread.join(self._team.timeout)
            self._requests.put(_STOP)

    def _listen(self) -> None:
        request = _numbers([0] * len(_STOP))
        with suppress(RuntimeError):  # the ranks' own steps report a lost connection
            while request.tolist() != _STOP:
                self._team.receive_any(request, _REQUEST_TAG)
                self._requests.put(request.tolist())
        self._requests.put(_STOP)

    def _answer(self) -> None:
        with suppress(CheckpointError), borrowed(pinned=False) as buffer:
            while (request := self._requests.get()) != _STOP:
                rank, tag, file, start, length = request
                code = self._fill(buffer, self._files[file], start, length)
                self._team.send(_numbers([code]), rank, tag)
                if not code:
                    self._team.send(buffer.tensor[:length], rank, tag)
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
