"""S3, and the stores that speak its protocol."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from booster.checkpoint_io.errors import CheckpointError, Denied
from booster.checkpoint_io.storage.address import Address
from booster.checkpoint_io.storage.multipart import MultipartWriter, Upload, part_size
from booster.checkpoint_io.storage.parallel import in_parallel
from booster.checkpoint_io.storage.s3_client import Client, Refusal
from booster.checkpoint_io.storage.url import Status, Url, WritableStore, Writer

COPY_PART = 64 << 20


def _key(url: Url) -> str:
    return "/".join(url.parts)


def _prefix(folder: Url) -> str:
    return "".join(f"{part}/" for part in folder.parts)


class S3Store(WritableStore):
    atomic = True

    def __init__(self, address: Address) -> None:
        self._address, self._client = address, Client(address)

    def show(self, parts: tuple[str, ...]) -> str:
        return self._address.show(parts)

    def status(self, url: Url) -> Status | None:
        if url.parts:
            with suppress(FileNotFoundError):
                reply = self._client.call("head_object", url, Key=_key(url))
                # Some stores keep folders as empty objects of this type.
                if "directory" not in reply.get("ContentType", "") or reply["ContentLength"]:
                    return Status(reply["ContentLength"], reply.get("ETag"))
        return None

    def is_folder(self, url: Url) -> bool:
        reply = self._client.call("list_objects_v2", url, Prefix=_prefix(url), Delimiter="/", MaxKeys=1)
        return bool(not url.parts or reply.get("Contents") or reply.get("CommonPrefixes"))

    def entries(self, folder: Url) -> dict[str, Status | None]:
        prefix, page = _prefix(folder), dict[str, str]()
        found: dict[str, Status | None] = {}
        while True:  # S3 lists at most 1,000 keys at a time
            reply = self._client.call("list_objects_v2", folder, Prefix=prefix, Delimiter="/", **page)
            found |= {each["Prefix"][len(prefix) : -1]: None for each in reply.get("CommonPrefixes", ())}
            for each in reply.get("Contents", ()):
                found[each["Key"][len(prefix) :]] = Status(each["Size"], each.get("ETag"))
            if not reply.get("IsTruncated"):
                return {name: status for name, status in found.items() if name not in ("", ".", "..")}
            page = {"ContinuationToken": reply["NextContinuationToken"]}

    def _get(self, url: Url, start: int, length: int, room: Callable[[int], memoryview]) -> tuple[memoryview, int]:
        """A range, in the memory that `room` gives for its length, and the size of the file."""

        async def consume(reply: Any) -> tuple[memoryview, int]:
            count, total = reply["ContentLength"], reply.get("ContentRange", "").rpartition("/")[2]
            async with reply["Body"]:
                if count > length or (start and not total):
                    raise CheckpointError(f"The server of {url} ignores ranges, so it cannot serve checkpoints.")
                buffer, done = room(count)[:count], 0
                while chunk := await reply["Body"].read(256 << 10):  # this raises if the reply is cut short
                    buffer[done : done + len(chunk)] = chunk
                    done += len(chunk)
            return buffer[:done], int(total or count)

        try:
            span = f"bytes={start}-{start + length - 1}"
            return self._client.fetch("get_object", url, consume, Key=_key(url), Range=span)
        except Refusal as error:
            if error.code not in ("InvalidRange", "416"):
                raise
        return memoryview(b""), 0

    def read_into(self, url: Url, start: int, buffer: memoryview) -> int:
        return len(self._get(url, start, len(buffer), lambda _: buffer)[0]) if buffer else 0

    def read_start(self, url: Url, length: int) -> tuple[bytes, int]:
        data, size = self._get(url, 0, max(1, length), lambda count: memoryview(bytearray(count)))
        return bytes(data[:length]), size

    def put(self, url: Url, data: bytes) -> None:
        self._client.call("put_object", url, Key=_key(url), Body=data)

    def writer(self, url: Url, size: int) -> Writer:
        return MultipartWriter(self._client, url, size)

    def copy(self, source: Url, target: Url, tick: Callable[[], None]) -> None:
        size = self.read_start(source, 1)[1]
        origin = {"CopySource": {"Bucket": self._client.bucket, "Key": _key(source)}}
        part = part_size(size, COPY_PART)
        if size <= part:
            self._client.call("copy_object", target, Key=_key(target), **origin)
            return
        upload = Upload(self._client, target, size, self.status(target))

        def copy_part(start: int) -> None:
            upload.copy(start // part, start, min(size, start + part), origin)
            tick()

        try:
            in_parallel(copy_part, range(0, size, part))
            upload.complete()
        finally:
            upload.abort()

    def remove(self, url: Url) -> None:
        with suppress(FileNotFoundError):
            self._client.call("delete_object", url, Key=_key(url))

    def abort_uploads(self, folder: Url, is_ours: Callable[[Url], bool]) -> None:
        def abort(upload: dict[str, str]) -> None:
            self._client.call("abort_multipart_upload", folder, Key=upload["Key"], UploadId=upload["UploadId"])

        page: dict[str, str] = {}
        with suppress(Denied, Refusal, FileNotFoundError):  # listing them takes a permission that saving does not
            while True:
                reply = self._client.call("list_multipart_uploads", folder, Prefix=_prefix(folder), **page)
                uploads = (each for each in reply.get("Uploads", ()) if each["Key"].startswith(_prefix(folder)))
                in_parallel(abort, [each for each in uploads if is_ours(Url(self, ()) / each["Key"])])
                if not reply.get("IsTruncated"):
                    return
                page = {"KeyMarker": reply["NextKeyMarker"], "UploadIdMarker": reply["NextUploadIdMarker"]}
