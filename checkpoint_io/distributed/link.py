"""One rank's gloo connections to its neighbours in the tree, with a thread that reads each and one that writes it.

A wait in gloo cannot be interrupted, and one that times out closes every connection. So only these threads wait there,
without a timeout, and everything else waits for them.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from booster.checkpoint_io.distributed.gloo import close_gloo, lazy_gloo

_FOREVER = timedelta(days=3650)
_FRAME_BYTES = 64 << 10
"""A message's length and its first bytes travel together, so that a small message is one transfer."""
_FRAMES_AHEAD = 8
"""gloo sends only what the receiver has asked for. Asking ahead spares a message the round trip for that."""
_FRAME_TAG, _REST_TAG = 0, 1
_LENGTH_BYTES = 8
_CONNECT_SECONDS = 600.0


class Links:
    def __init__(self, store: dist.Store, rank: int, size: int, address: str | None) -> None:
        """All ranks make it at the same time."""
        self._backend: Any = lazy_gloo(store, rank, size, address, _CONNECT_SECONDS)
        self._outboxes: dict[int, SimpleQueue[tuple[bytes, threading.Event] | None]] = {}
        self._threads: list[threading.Thread] = []
        self._connected: list[int] = []
        self._attempts: SimpleQueue[str | None] = SimpleQueue()
        """For each peer, why connecting to it has failed, or None if it has not."""
        self._process = os.getpid()

    def open(self, peers: list[int], deliver: Callable[[int, bytes | None], None]) -> None:
        """`deliver` gets each message from a peer, on that peer's reading thread, and None when the peer is gone."""
        self._outboxes = {peer: SimpleQueue() for peer in peers}
        for peer in peers:
            for target, args in ((self._read, (peer, deliver)), (self._write, (peer,))):
                thread = threading.Thread(target=target, args=args, name="booster-link", daemon=True)
                thread.start()
                self._threads.append(thread)

    def wait_until_connected(self) -> None:
        """Connecting needs the store, which serves one thread at a time. So nothing else may wait there before."""
        for _ in self._outboxes:
            if failure := self._attempts.get():
                raise RuntimeError(
                    f"{failure}\nIf that rank is alive, a firewall may block its port, or it listens on the wrong "
                    "network interface. Name the right one in GLOO_SOCKET_IFNAME."
                )

    def send(self, peer: int, message: bytes) -> threading.Event:
        """Returns at once. The event is set when the message has left this process, or the peer is gone."""
        sent = threading.Event()
        self._outboxes[peer].put((message, sent))
        return sent

    def close(self) -> None:
        """End the threads. One that woke up inside torch while Python exits would abort the process."""
        if os.getpid() != self._process:  # A forked child shares the sockets, but has no threads.
            return
        outboxes, threads, self._threads = self._outboxes.values(), self._threads, []
        for outbox in outboxes:
            outbox.put(None)
        close_gloo(self._backend, self._connected)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(1.0)

    def _write(self, peer: int) -> None:
        while (item := self._outboxes[peer].get()) is not None:
            message, sent = item
            data = bytearray(len(message).to_bytes(_LENGTH_BYTES, "little")) + message
            tensor = torch.frombuffer(data, dtype=torch.uint8)
            with suppress(RuntimeError):  # The reading thread reports a lost connection.
                self._backend.send([tensor[:_FRAME_BYTES]], peer, _FRAME_TAG).wait(_FOREVER)
                if len(data) > _FRAME_BYTES:
                    self._backend.send([tensor[_FRAME_BYTES:]], peer, _REST_TAG).wait(_FOREVER)
            sent.set()

    def _read(self, peer: int, deliver: Callable[[int, bytes | None], None]) -> None:
        try:
            frames = self._connect(peer)
            while frames:
                frame, work = frames.popleft()
                work.wait(_FOREVER)
                end = _LENGTH_BYTES + int.from_bytes(frame[:_LENGTH_BYTES], "little")
                message = bytes(frame[_LENGTH_BYTES:end])
                if end > _FRAME_BYTES:
                    rest, work = self._expect(peer, bytearray(end - _FRAME_BYTES), _REST_TAG)
                    work.wait(_FOREVER)
                    message += rest
                deliver(peer, message)
                with suppress(RuntimeError):  # A peer that has exited may have filled the other frames before.
                    frames.append(self._expect(peer, frame, _FRAME_TAG))
        except RuntimeError:
            pass  # The peer has exited, or this rank has closed the connection.
        finally:
            deliver(peer, None)

    def _connect(self, peer: int) -> deque[tuple[bytearray, Any]]:
        """gloo connects to a peer when it is first used."""
        try:
            frames = deque([self._expect(peer, bytearray(_FRAME_BYTES), _FRAME_TAG)])
        except RuntimeError as error:
            self._attempts.put(f"Cannot connect to rank {peer}: {error}")
            raise
        self._connected.append(peer)
        self._attempts.put(None)
        with suppress(RuntimeError):  # The peer may have sent one message, and exited.
            while len(frames) < _FRAMES_AHEAD:
                frames.append(self._expect(peer, bytearray(_FRAME_BYTES), _FRAME_TAG))
        return frames

    def _expect(self, peer: int, buffer: bytearray, tag: int) -> tuple[bytearray, Any]:
        return buffer, self._backend.recv([torch.frombuffer(buffer, dtype=torch.uint8)], peer, tag)
