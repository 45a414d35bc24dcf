"""Requests to S3 through s3fs, which reads the user's options and credentials. Retrying and errors are Booster's."""

import errno
import os
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import fsspec
from fsspec.asyn import sync

from booster.checkpoint_io.errors import AccessDeniedError, CheckpointError
from booster.checkpoint_io.storage.parsed_url import ParsedUrl
from booster.checkpoint_io.storage.remote import Url
from booster.checkpoint_io.storage.retry import with_retries

T = TypeVar("T")

_CONFIG = {"max_pool_connections": 64, "retries": {"total_max_attempts": 1}, "read_timeout": 60}
_OPTIONAL_CHECKSUMS = ("request_checksum_calculation", "response_checksum_validation")
"""botocore sends these as trailers, which some stores refuse. Booster's files have checksums of their own."""
_TRANSIENT_CODES = set("BadDigest IncompleteBody OperationAborted RequestTimeout SlowDown Throttling".split())
_TRANSIENT_CLASSES = set(
    """ClientConnectionError ClientPayloadError ConnectionError FSTimeoutError HTTPClientError IncompleteReadError
    ResponseParserError TimeoutError""".split()
)
"""Exception classes by name, because they come from four libraries that are imported only with s3fs."""
_DENIED_CODES = set("AuthorizationHeaderMalformed ExpiredToken InvalidToken TokenRefreshRequired".split())

_systems: dict[str, Any] = {}
_creating = threading.Lock()


class S3Error(CheckpointError):
    """S3 has answered with an error."""

    code = ""


def _file_system(parsed_url: ParsedUrl) -> Any:
    """The cached s3fs client for these options. Making a client takes 0.1 s, and its connections are worth keeping."""
    try:
        import s3fs
    except ImportError:
        raise CheckpointError('s3:// URLs need s3fs. Run: pip install "booster-train[s3]"') from None
    environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    key = repr((os.getpid(), parsed_url.options, environment, fsspec.config.conf.get("s3")))
    with _creating:
        if key not in _systems:
            if len(_systems) >= 8:
                del _systems[next(iter(_systems))]
            system = s3fs.S3FileSystem(**{**parsed_url.options, "skip_instance_cache": True})
            checksums = {
                name: "when_required" for name in _OPTIONAL_CHECKSUMS if f"AWS_{name.upper()}" not in os.environ
            }
            system.retries, system.config_kwargs = 1, {**_CONFIG, **checksums, **system.config_kwargs}
            _systems[key] = system
        return _systems[key]


def _discard(system: Any) -> None:
    """A client keeps the credentials that it found first, or the fact that it found none. The next one looks again."""
    with _creating:
        for key in [key for key, each in _systems.items() if each is system]:
            del _systems[key]


class S3Client:
    def __init__(self, parsed_url: ParsedUrl) -> None:
        self._parsed_url, self.bucket = parsed_url, parsed_url.host

    def _system(self) -> Any:
        if self._parsed_url.user:
            raise CheckpointError("An s3:// URL takes no credentials. Pass key and secret in storage_options.")
        if not self.bucket:
            raise CheckpointError("An s3:// URL needs a bucket, as in s3://bucket/run.")
        return _file_system(self._parsed_url)

    def call(self, method: str, url: Url, **arguments: Any) -> Any:
        async def unchanged(reply: Any) -> Any:
            return reply

        return self.fetch(method, url, unchanged, **arguments)

    def fetch(self, method: str, url: Url, consume: Callable[[Any], Awaitable[T]], **arguments: Any) -> T:
        """Send a request and read its reply, retrying both together. `url` is only for error messages."""

        async def request(system: Any) -> T:
            return await consume(await system._call_s3(method, system.req_kw, Bucket=self.bucket, **arguments))

        def attempt() -> T:
            system = self._system()
            try:
                result: T = sync(system.loop, request, system)
            except Exception as error:
                # Saving does not need the permission to list uploads, so a refusal of that says nothing.
                if _may_be_credentials(error) and method != "list_multipart_uploads":
                    _discard(system)
                raise
            return result

        retrying = partial(with_retries, attempt, _is_transient, partial(self._explain, method, url))
        used = self._system()
        try:
            return retrying()
        except CheckpointError:
            if self._system() is used:
                raise
        return retrying()

    def _explain(self, method: str, url: Url, error: Exception) -> Exception:
        if isinstance(error, CheckpointError):
            return error
        status, code, message = _answer(error)
        if code in ("NoSuchKey", "404", "NotFound"):
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(url))
        cause = self._parsed_url.redact(f"{code}: {message}" if status else f"{type(error).__name__}: {error}")[:500]
        if code == "NoSuchBucket":
            text = f"The bucket '{self.bucket}' of {url} does not exist. Create it, or check its name and the endpoint."
        elif status in (401, 403) or code in _DENIED_CODES or "Credential" in type(error).__name__:
            return AccessDeniedError(
                f"Access to {url} was refused ({method}: {cause}). Check the credentials, and that they may list, "
                f"read, write and delete in the bucket '{self.bucket}'."
            )
        elif _is_transient(error):
            text = f"S3 kept failing for {url} ({method}: {cause}). Check the endpoint and the network."
        else:
            text = f"Cannot use {url} ({method}: {cause}). Check the URL and storage_options."
        refusal = S3Error(text)
        refusal.code = code
        return refusal


def _answer(error: Exception) -> tuple[int, str, str]:
    """The HTTP status, code and message of S3's reply. s3fs keeps that as the cause of an OSError."""
    reply = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if not isinstance(reply, dict):
        return 0, "", ""
    details = reply.get("Error", {})
    status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, str(details.get("Code") or status), str(details.get("Message") or "")


def _may_be_credentials(error: Exception) -> bool:
    """Whether S3 has refused them, or the request has failed before it was sent, as when refreshing them fails."""
    status, code, _ = _answer(error)
    if status:
        return status in (401, 403) or code in _DENIED_CODES
    return not isinstance(error, CheckpointError) and not _is_transient(error)


def _is_transient(error: Exception) -> bool:
    status, code, _ = _answer(error)
    if status:
        # A long request can fail after S3 has begun its reply with 200.
        return code in _TRANSIENT_CODES or status in (200, 408, 429) or (status >= 500 and status != 501)
    names = {kind.__name__ for kind in type(error).__mro__}
    return "SSLError" not in names and not names.isdisjoint(_TRANSIENT_CLASSES)
