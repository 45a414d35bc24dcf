"""Any file system of fsspec's, through the calls that all of them have."""

import errno
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

import fsspec
from fsspec.spec import AbstractBufferedFile

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.errors import AccessDeniedError, CheckpointError
from booster.checkpoint_io.storage.base import FileStat, FileWriter, OnProgress
from booster.checkpoint_io.storage.parsed_url import ParsedUrl
from booster.checkpoint_io.storage.remote import RemoteBackend, Url
from booster.checkpoint_io.storage.retry import with_retries
from booster.checkpoint_io.storage.sequential import Append, SequentialWriter

T = TypeVar("T")

COPY_SECONDS = 3600

_STAMPS = ("ETag", "etag", "generation")
_ONE_AT_A_TIME = threading.RLock()
"""File systems that are not asynchronous, such as SFTP's, may have one connection that threads cannot share."""


class FsspecBackend(RemoteBackend):
    def __init__(self, parsed_url: ParsedUrl) -> None:
        self._parsed_url = parsed_url

    def show(self, parts: tuple[str, ...]) -> str:
        return self._parsed_url.show(parts)

    @cached_property
    def _system(self) -> Any:
        parsed_url = self._parsed_url
        return fsspec.core.url_to_fs(parsed_url.before + parsed_url.link(()) + parsed_url.after, **parsed_url.options)[
            0
        ]

    def _key(self, path: Url) -> str:
        key: str = fsspec.core.strip_protocol(self._parsed_url.link(path.parts))
        return key

    def _request(self, path: Url, request: Callable[[Any, str], T], *, retry: bool = True, fresh: bool = True) -> T:
        def attempt() -> T:
            with nullcontext() if self._system.async_impl else _ONE_AT_A_TIME:
                if fresh:
                    self._system.invalidate_cache()
                    self._system.dircache.clear()
                return request(self._system, self._key(path))

        return with_retries(attempt, lambda error: retry and _is_transient(error), partial(self._explain, path))

    def _explain(self, path: Url, error: Exception) -> Exception:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return FileNotFoundError(errno.ENOENT, "No such file or bucket", str(path))
        if isinstance(error, NotImplementedError):
            return CheckpointError(f"{path} is on a file system that cannot do this. It may be read-only.")
        cause = self._parsed_url.redact(f"{type(error).__name__}: {error}")[:500]
        denied = isinstance(error, PermissionError) or _http_status(error) in (401, 403)
        return (AccessDeniedError if denied else CheckpointError)(
            f"Cannot use {path} ({cause}). Check the URL, the credentials and storage_options."
        )

    def _info(self, path: Url) -> dict[str, Any]:
        try:
            return self._request(path, lambda system, key: dict(system.info(key)))
        except FileNotFoundError:
            return {"type": None}

    def stat(self, path: Url) -> FileStat | None:
        return _file_stat(self._info(path))

    def is_folder(self, path: Url) -> bool:
        return bool(self._info(path)["type"] == "directory")

    def list_folder(self, folder: Url) -> dict[str, FileStat | None]:
        try:
            listed = self._request(folder, lambda system, key: system.ls(key, detail=True))
        except FileNotFoundError:
            return {}
        own = self._key(folder).strip("/")  # The listing of a file, or of a folder with a marker, includes itself.
        names = (info["name"].strip("/") for info in listed)
        return {
            name.rpartition("/")[2]: _file_stat(info) for name, info in zip(names, listed, strict=True) if name != own
        }

    def read_into(self, path: Url, start: int, buffer: memoryview) -> int:
        def read(system: Any, key: str) -> bytes:
            if system.async_impl:
                return bytes(system.cat_file(key, start=start, end=start + len(buffer)))
            # `cat_file` may read far ahead on these file systems.
            with system.open(key, "rb", block_size=len(buffer), cache_type="none") as file:
                file.seek(start)
                return bytes(file.read(len(buffer)))

        # A file is looked up before it is read. Forgetting that for each range would cost further requests.
        data = self._request(path, read, fresh=False) if buffer else b""
        if len(data) > len(buffer):
            raise CheckpointError(f"The server of {path} ignores ranges. Download the checkpoint, and load the copy.")
        buffer[: len(data)] = data
        return len(data)

    def write_bytes(self, path: Url, data: bytes) -> None:
        self._request(path, lambda system, key: system.pipe_file(key, data))

    def write_if_unchanged(self, path: Url, data: bytes, before: FileStat | None) -> None:
        """fsspec has only one condition: that the file does not exist."""

        def create(system: Any, key: str) -> None:
            with suppress(FileExistsError):
                system.pipe_file(key, data, mode="create")

        if before is None:
            with suppress(CheckpointError):  # Not all file systems know the mode.
                return self._request(path, create)
        if self.stat(path) == before:
            self.write_bytes(path, data)

    @contextmanager
    def _stream(self, path: Url) -> Iterator[Append]:
        # A stream cannot be resumed halfway, so only the file system itself can retry its parts.
        file = self._request(path, lambda system, key: system.open(key, "wb"))
        try:
            yield lambda data: self._request(path, lambda *_: file.write(bytes(data)), retry=False)
        except BaseException:
            with suppress(Exception):
                if isinstance(file, AbstractBufferedFile):
                    file.discard()
                    file.closed = True  # Otherwise `close` would publish the partial file.
                file.close()
            raise
        self._request(path, lambda *_: file.close(), retry=False)

    def open_writer(self, path: Url, size: int, *, sequential: bool) -> FileWriter:
        return SequentialWriter(self._stream(path), size)

    def copy(self, source: Url, target: Url, on_progress: OnProgress) -> None:
        def on_the_server(system: Any, key: str) -> bool:
            with suppress(NotImplementedError):
                system.cp_file(self._key(source), key)
                return True
            return False

        size = self.file_size(source)
        if size > CHUNK_BYTES and self._request(target, on_the_server):
            self._wait_for_copy(source, target, size, on_progress)
        else:
            buffer = memoryview(bytearray(CHUNK_BYTES))
            with self._stream(target) as append:
                for position in range(0, size, CHUNK_BYTES):
                    append(buffer[: self.read_into(source, position, buffer[: size - position])])
                    on_progress()

    def _wait_for_copy(self, source: Url, target: Url, size: int, on_progress: OnProgress) -> None:
        """Azure answers while the copy is still pending, and shows an empty file until it is done."""
        deadline = time.monotonic() + COPY_SECONDS
        while (found := self.stat(target)) is None or found.size != size:
            if time.monotonic() > deadline:
                raise CheckpointError(f"The server has not finished copying {source} to {target}. Save again.")
            on_progress()
            time.sleep(0.2)

    def remove(self, path: Url) -> None:
        with suppress(FileNotFoundError):
            self._request(path, lambda system, key: system.rm_file(key))

    def make_folder(self, folder: Url) -> list[Url]:
        # The asynchronous file systems are object stores, where `makedirs` would create a bucket.
        if not self._request(folder, lambda system, _: system.async_impl):
            self._request(folder, lambda system, key: system.makedirs(key, exist_ok=True))
        return [folder]

    def remove_if_empty(self, folder: Url) -> None:
        with suppress(OSError, CheckpointError):
            if folder.parts and not self._system.async_impl and not self.list_folder(folder):
                self._request(folder, lambda system, key: system.rmdir(key), retry=False)


def _file_stat(info: dict[str, Any]) -> FileStat | None:
    if info["type"] in (None, "directory"):
        return None
    return FileStat(int(info.get("size") or 0), next((info[name] for name in _STAMPS if info.get(name)), None))


def _http_status(error: Exception) -> object:
    return getattr(error, "status", None) or getattr(error, "status_code", None) or getattr(error, "code", None)


def _is_transient(error: Exception) -> bool:
    return (
        isinstance(error, ConnectionError | TimeoutError | fsspec.FSTimeoutError)
        or any(kind.__name__ in ("ClientConnectionError", "ClientPayloadError") for kind in type(error).__mro__)
        or _http_status(error) in (408, 429, 500, 502, 503, 504)
    )
