"""Any file system of fsspec's, through the calls that all of them have."""

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import fsspec
from fsspec.spec import AbstractBufferedFile

from booster.checkpoint_io.buffers import WINDOW
from booster.checkpoint_io.errors import CheckpointError, Denied
from booster.checkpoint_io.storage.address import Address
from booster.checkpoint_io.storage.retrying import retrying
from booster.checkpoint_io.storage.sequential import Append, SequentialWriter
from booster.checkpoint_io.storage.url import Status, Url, WritableStore, Writer

T = TypeVar("T")

_STAMPS = ("ETag", "etag", "generation")
_ONE_AT_A_TIME = threading.RLock()
"""File systems that are not asynchronous, such as SFTP's, may have one connection that threads cannot share."""


class FsspecStore(WritableStore):
    def __init__(self, address: Address) -> None:
        self._address = address

    def show(self, parts: tuple[str, ...]) -> str:
        return self._address.show(parts)

    @cached_property
    def _system(self) -> Any:
        address = self._address
        return fsspec.core.url_to_fs(address.before + address.link(()) + address.after, **address.options)[0]

    def _key(self, url: Url) -> str:
        key: str = fsspec.core.strip_protocol(self._address.link(url.parts))
        return key

    def _do(self, url: Url, request: Callable[[Any, str], T], *, again: bool = True) -> T:
        def attempt() -> T:
            with nullcontext() if self._system.async_impl else _ONE_AT_A_TIME:
                self._system.invalidate_cache()
                self._system.dircache.clear()
                return request(self._system, self._key(url))

        return retrying(attempt, lambda error: again and _is_passing(error), partial(self._explain, url))

    def _explain(self, url: Url, error: Exception) -> Exception:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return FileNotFoundError(errno.ENOENT, "No such file or bucket", str(url))
        if isinstance(error, NotImplementedError):
            return CheckpointError(f"{url} is on a file system that cannot do this. It may be read-only.")
        cause = self._address.scrub(f"{type(error).__name__}: {error}")[:500]
        denied = isinstance(error, PermissionError) or _http_status(error) in (401, 403)
        return (Denied if denied else CheckpointError)(
            f"Cannot use {url} ({cause}). Check the URL, the credentials and storage_options."
        )

    def _info(self, url: Url) -> dict[str, Any]:
        try:
            return self._do(url, lambda system, key: dict(system.info(key)))
        except FileNotFoundError:
            return {"type": None}

    def status(self, url: Url) -> Status | None:
        return _status(self._info(url))

    def is_folder(self, url: Url) -> bool:
        return bool(self._info(url)["type"] == "directory")

    def entries(self, folder: Url) -> dict[str, Status | None]:
        try:
            listed = self._do(folder, lambda system, key: system.ls(key, detail=True))
        except FileNotFoundError:
            return {}
        own = self._key(folder).strip("/")  # a file lists itself, and so does a folder's marker
        names = (info["name"].strip("/") for info in listed)
        return {name.rpartition("/")[2]: _status(info) for name, info in zip(names, listed, strict=True) if name != own}

    def read_into(self, url: Url, start: int, buffer: memoryview) -> int:
        def read(system: Any, key: str) -> bytes:
            if system.async_impl:
                return bytes(system.cat_file(key, start=start, end=start + len(buffer)))
            with system.open(key, "rb", block_size=len(buffer)) as file:  # their `cat_file` may read far ahead
                file.seek(start)
                return bytes(file.read(len(buffer)))

        data = self._do(url, read) if buffer else b""
        if len(data) > len(buffer):
            raise CheckpointError(f"The server of {url} ignores ranges. Download the checkpoint, and load the copy.")
        buffer[: len(data)] = data
        return len(data)

    def put(self, url: Url, data: bytes) -> None:
        self._do(url, lambda system, key: system.pipe_file(key, data))

    @contextmanager
    def _stream(self, url: Url) -> Iterator[Append]:
        # A stream cannot be taken up again halfway, so retrying its parts is up to the file system.
        file = self._do(url, lambda system, key: system.open(key, "wb"))
        try:
            yield lambda data: self._do(url, lambda *_: file.write(bytes(data)), again=False)
        except BaseException:
            with suppress(Exception):
                if isinstance(file, AbstractBufferedFile):
                    file.discard()
                    file.closed = True  # else closing would publish what there is
                file.close()
            raise
        self._do(url, lambda *_: file.close(), again=False)

    def writer(self, url: Url, size: int) -> Writer:
        return SequentialWriter(self._stream(url), size)

    def copy(self, source: Url, target: Url, tick: Callable[[], None]) -> None:
        def on_the_server(system: Any, key: str) -> bool:
            with suppress(NotImplementedError):
                system.cp_file(self._key(source), key)
                return True
            return False

        if not self._do(target, on_the_server):
            buffer, size = memoryview(bytearray(WINDOW)), self.read_start(source, 0)[1]
            with self._stream(target) as append:
                for position in range(0, size, WINDOW):
                    append(buffer[: self.read_into(source, position, buffer[: size - position])])
                    tick()

    def remove(self, url: Url) -> None:
        with suppress(FileNotFoundError):
            self._do(url, lambda system, key: system.rm_file(key))

    def make_folder(self, folder: Url) -> None:
        if not self._do(folder, lambda system, _: system.async_impl):  # those are object stores, and would make buckets
            self._do(folder, lambda system, key: system.makedirs(key, exist_ok=True))

    def remove_if_empty(self, folder: Url) -> None:
        with suppress(OSError, CheckpointError):
            if folder.parts and not self._system.async_impl and not self.entries(folder):
                self._do(folder, lambda system, key: system.rmdir(key), again=False)


def _status(info: dict[str, Any]) -> Status | None:
    if info["type"] in (None, "directory"):
        return None
    return Status(int(info.get("size") or 0), next((info[name] for name in _STAMPS if info.get(name)), None))


def _http_status(error: Exception) -> object:
    return getattr(error, "status", None) or getattr(error, "status_code", None) or getattr(error, "code", None)


def _is_passing(error: Exception) -> bool:
    return (
        isinstance(error, ConnectionError | TimeoutError | fsspec.FSTimeoutError)
        or any(kind.__name__ in ("ClientConnectionError", "ClientPayloadError") for kind in type(error).__mro__)
        or _http_status(error) in (408, 429, 500, 502, 503, 504)
    )
