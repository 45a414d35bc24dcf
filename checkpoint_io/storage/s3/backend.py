"""S3, and the stores that speak its protocol."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from booster.checkpoint_io.core.thread_pool import parallel_map
from booster.checkpoint_io.errors import AccessDeniedError, CheckpointError
from booster.checkpoint_io.storage import posix
from booster.checkpoint_io.storage.base import FileStat, FileWriter, OnProgress, Receipts, SharedWriter, Ticket
from booster.checkpoint_io.storage.parsed_url import ParsedUrl
from booster.checkpoint_io.storage.remote import RemoteBackend, Url
from booster.checkpoint_io.storage.s3.client import S3Client, S3Error
from booster.checkpoint_io.storage.s3.multipart import PART, MultipartWriter, Upload, part_size
from booster.checkpoint_io.storage.tuning import window_bytes

COPY_PART = 64 << 20


def _key(path: Url) -> str:
    return "/".join(path.parts)


def _prefix(folder: Url) -> str:
    return "".join(f"{part}/" for part in folder.parts)


class S3Backend(RemoteBackend):
    atomic_writes = True

    def __init__(self, parsed_url: ParsedUrl) -> None:
        self._parsed_url, self._client = parsed_url, S3Client(parsed_url)

    def show(self, parts: tuple[str, ...]) -> str:
        return self._parsed_url.show(parts)

    def stat(self, path: Url) -> FileStat | None:
        if path.parts:
            with suppress(FileNotFoundError):
                reply = self._client.call("head_object", path, Key=_key(path))
                # Some stores keep folders as empty objects of this type.
                if "directory" not in reply.get("ContentType", "") or reply["ContentLength"]:
                    return FileStat(reply["ContentLength"], reply.get("ETag"))
        return None

    def is_folder(self, path: Url) -> bool:
        pages = self._pages(path, MaxKeys=1)
        return any(not path.parts or reply.get("Contents") or reply.get("CommonPrefixes") for reply in pages)

    def _pages(self, folder: Url, **options: Any) -> Iterator[Any]:
        """S3 lists at most 1,000 keys at a time, and a page may be empty although more follow."""
        while True:
            yield (
                reply := self._client.call("list_objects_v2", folder, Prefix=_prefix(folder), Delimiter="/", **options)
            )
            if not reply.get("IsTruncated"):
                return
            options = {"ContinuationToken": reply["NextContinuationToken"]}

    def list_folder(self, folder: Url) -> dict[str, FileStat | None]:
        prefix = _prefix(folder)
        found: dict[str, FileStat | None] = {}
        for reply in self._pages(folder):
            found |= {each["Prefix"][len(prefix) : -1]: None for each in reply.get("CommonPrefixes", ())}
            for each in reply.get("Contents", ()):
                found[each["Key"][len(prefix) :]] = FileStat(each["Size"], each.get("ETag"))
        return {name: status for name, status in found.items() if name not in ("", ".", "..")}

    def _get(self, path: Url, start: int, length: int, allocate: Callable[[int], memoryview]) -> tuple[memoryview, int]:
        """Read a range into the buffer that `allocate(length)` returns. Returns the data and the size of the file."""

        async def consume(reply: Any) -> tuple[memoryview, int]:
            count, total = reply["ContentLength"], reply.get("ContentRange", "").rpartition("/")[2]
            async with reply["Body"]:
                if count > length or (start and not total):
                    raise CheckpointError(f"The server of {path} ignores ranges, so it cannot serve checkpoints.")
                buffer, done = allocate(count)[:count], 0
                while chunk := await reply["Body"].read(256 << 10):  # This raises if the reply is cut short.
                    buffer[done : done + len(chunk)] = chunk
                    done += len(chunk)
            return buffer[:done], int(total or count)

        try:
            span = f"bytes={start}-{start + length - 1}"
            return self._client.fetch("get_object", path, consume, Key=_key(path), Range=span)
        except S3Error as error:
            if error.code not in ("InvalidRange", "416"):
                raise
        return memoryview(b""), 0

    def read_into(self, path: Url, start: int, buffer: memoryview) -> int:
        return len(self._get(path, start, len(buffer), lambda _: buffer)[0]) if buffer else 0

    def read_start(self, path: Url, length: int) -> tuple[bytes, int]:
        with posix.reading(path):
            data, size = self._get(path, 0, max(1, length), lambda count: memoryview(bytearray(count)))
        return bytes(data[:length]), size

    def write_bytes(self, path: Url, data: bytes) -> None:
        self._client.call("put_object", path, Key=_key(path), Body=data)

    def write_if_unchanged(self, path: Url, data: bytes, before: FileStat | None) -> None:
        condition = {"IfNoneMatch": "*"} if before is None else {"IfMatch": before.stamp}
        try:
            self._client.call("put_object", path, Key=_key(path), Body=data, **condition)
        except FileNotFoundError:  # It was removed, which is a change too.
            return
        except S3Error as error:
            if error.code not in ("PreconditionFailed", "412", "ConditionalRequestConflict"):
                self.write_bytes(path, data)  # Some stores have no conditional writes.

    def open_writer(self, path: Url, size: int, *, sequential: bool) -> FileWriter:
        return MultipartWriter(self._client, path, size, part_size(size, window_bytes(PART)))

    def may_share(self, size: int) -> bool:
        return size > PART

    def create_shared(self, path: Url, size: int, save_id: str) -> Ticket | None:
        part = part_size(size, window_bytes(PART))
        return Ticket(Upload(self._client, path, size).begin(), part) if size > part else None

    def open_shared(self, path: Url, size: int, ticket: Ticket, receipts: Receipts) -> SharedWriter:
        upload = Upload(self._client, path, size, upload_id=ticket.id)
        upload.receipts.update(receipts)
        return MultipartWriter(self._client, path, size, ticket.unit, upload)

    def abandon_shared(self, path: Url, ticket: Ticket) -> None:
        Upload(self._client, path, 0, upload_id=ticket.id).abort()

    def copy(self, source: Url, target: Url, on_progress: OnProgress) -> None:
        size = self._get(source, 0, 1, lambda count: memoryview(bytearray(count)))[1]
        origin = {"CopySource": {"Bucket": self._client.bucket, "Key": _key(source)}}
        part = part_size(size, COPY_PART)
        if size <= part:
            self._client.call("copy_object", target, Key=_key(target), **origin)
            return
        upload = Upload(self._client, target, size, self.stat(target))

        def copy_part(start: int) -> None:
            upload.copy(start // part, start, min(size, start + part), origin)
            on_progress()

        try:
            parallel_map(copy_part, range(0, size, part))
            upload.complete()
        finally:
            upload.abort()

    def needs_sequential_writes(self, probe: Url) -> bool:
        return False

    def rename(self, source: Url, target: Url, on_progress: OnProgress) -> bool:
        self.copy(source, target, on_progress)
        self.remove(source)
        return True

    def link(self, source: Url, target: Url, on_progress: OnProgress) -> bool:
        try:
            self.copy(source, target, on_progress)
        except (FileNotFoundError, S3Error):
            return False
        return True

    def remove(self, path: Url) -> None:
        with suppress(FileNotFoundError):
            self._client.call("delete_object", path, Key=_key(path))

    def abort_uploads(self, folder: Url, is_ours: Callable[[Url], bool]) -> None:
        def abort(upload: dict[str, str]) -> None:
            self._client.call("abort_multipart_upload", folder, Key=upload["Key"], UploadId=upload["UploadId"])

        page: dict[str, str] = {}
        # Listing uploads takes a permission that saving does not need.
        with suppress(AccessDeniedError, S3Error, FileNotFoundError):
            while True:
                reply = self._client.call("list_multipart_uploads", folder, Prefix=_prefix(folder), **page)
                uploads = (each for each in reply.get("Uploads", ()) if each["Key"].startswith(_prefix(folder)))
                parallel_map(abort, [each for each in uploads if is_ours(Url(self, ()) / each["Key"])])
                if not reply.get("IsTruncated"):
                    return
                page = {"KeyMarker": reply["NextKeyMarker"], "UploadIdMarker": reply["NextUploadIdMarker"]}
