"""S3's multipart uploads: parts in any order and from any thread, and an object that appears only when all are in."""

import threading
from contextlib import suppress
from typing import Any

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.storage.base import FileStat, Receipts
from booster.checkpoint_io.storage.remote import Url
from booster.checkpoint_io.storage.s3.client import S3Client, S3Error

MIN_PART, MAX_PART, MAX_PARTS = 5 << 20, 5 << 30, 10_000
"""S3's limits. Only the last part may be smaller."""
PART = 8 << 20


def part_size(size: int, preferred: int) -> int:
    """One size for all parts but the last, as some stores insist. It is a multiple of any checksum's block."""
    part = -(-max(preferred, MIN_PART, -(-size // MAX_PARTS)) // CHUNK_BYTES) * CHUNK_BYTES
    if part > MAX_PART:
        raise CheckpointError(f"A file of {size} bytes is beyond S3's limit. Save with shard=True.")
    return part


def _receipt(reply: dict[str, Any]) -> dict[str, str]:
    """What S3 wants to hear of a part again at the end: its ETag, and its checksum if the user has asked for those."""
    return {key: value for key, value in reply.items() if key == "ETag" or key.startswith("Checksum")}


class Upload:
    """One multipart upload. Sending the first part creates it."""

    def __init__(
        self, client: S3Client, url: Url, size: int, replaces: FileStat | None = None, upload_id: str | None = None
    ) -> None:
        """`replaces` is the existing object under this name, which must not be mistaken for the new one.

        With an `upload_id`, this object adds parts to an upload that exists.
        """
        self._client, self._url, self._size, self._replaces = client, url, size, replaces
        self._key = "/".join(url.parts)
        self._id = upload_id
        self.receipts: Receipts = {}
        self._lock = threading.Lock()

    def begin(self) -> str:
        """Returns the upload's id."""
        with self._lock:
            if self._id is None:
                self._id = str(self._client.call("create_multipart_upload", self._url, Key=self._key)["UploadId"])
            return self._id

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._client.call(method, self._url, Key=self._key, UploadId=self.begin(), **arguments)

    def send(self, number: int, data: bytearray) -> None:
        self.receipts[number] = _receipt(self._call("upload_part", PartNumber=number + 1, Body=data))

    def copy(self, number: int, start: int, stop: int, source: dict[str, Any]) -> None:
        reply = self._call(
            "upload_part_copy", PartNumber=number + 1, CopySourceRange=f"bytes={start}-{stop - 1}", **source
        )
        self.receipts[number] = _receipt(reply["CopyPartResult"])

    def complete(self) -> None:
        parts = [{"PartNumber": number + 1, **receipt} for number, receipt in sorted(self.receipts.items())]
        try:
            self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        except S3Error as error:
            # If the object is there, an earlier attempt succeeded and only its reply was lost.
            if error.code != "NoSuchUpload" or not self._is_there():
                raise
        self._id = None

    def _is_there(self) -> bool:
        status = self._url.backend.stat(self._url)
        return status is not None and status.size == self._size and status != self._replaces

    def abort(self) -> None:
        """Abort the upload unless it is complete. If that fails, the next save into the folder aborts it."""
        upload, self._id = self._id, None
        if upload is not None:
            with suppress(CheckpointError, OSError):
                self._client.call("abort_multipart_upload", self._url, Key=self._key, UploadId=upload)


class MultipartWriter:
    """Chunks are gathered into parts, and the thread that fills a part sends it.

    As threads take chunks in order, a rank holds about one part for each, and the first part of each open file, which
    waits for the header.
    """

    def __init__(self, client: S3Client, url: Url, size: int, part: int, shared: Upload | None = None) -> None:
        """Other ranks send parts of a `shared` upload too, so closing this writer does not abort it."""
        self._client, self._url, self._size, self._part = client, url, size, part
        self._upload = shared or (Upload(client, url, size) if size > part else None)
        self._is_shared = shared is not None
        self._parts: dict[int, bytearray] = {}
        self._spare: list[bytearray] = []
        self._filled: dict[int, int] = {}
        self._lock = threading.Lock()

    def _allocate(self, length: int) -> bytearray:
        return self._spare.pop() if self._spare and length == self._part else bytearray(length)

    def write(self, offset: int, data: memoryview) -> None:
        data = data[: self._size - offset]
        while data:
            number, at = divmod(offset, self._part)
            length = min(self._part, self._size - number * self._part)
            count = min(len(data), length - at)
            with self._lock:
                part = self._parts.get(number) or self._parts.setdefault(number, self._allocate(length))
            memoryview(part)[at : at + count] = data[:count]
            with self._lock:
                self._filled[number] = filled = self._filled.get(number, 0) + count
            if filled == length and self._upload is not None:
                self._upload.send(number, self._parts.pop(number))
                if length == self._part:
                    self._spare.append(part)
            offset, data = offset + count, data[count:]

    def flush(self) -> Receipts:
        """Each part was sent when it was full, and is durable since."""
        return {} if self._upload is None else self._upload.receipts

    def finish(self) -> None:
        if self._upload is None:
            is_full = sum(self._filled.values()) == self._size
        else:
            is_full = self._upload.receipts.keys() == set(range(-(-self._size // self._part)))
        if not is_full:
            raise CheckpointError(f"{self._url} was not written in full, so it is not stored.")
        if self._upload is None:
            self._client.call("put_object", self._url, Key="/".join(self._url.parts), Body=self._parts.pop(0, b""))
        else:
            self._upload.complete()

    def close(self) -> None:
        self._parts.clear()
        self._spare.clear()
        if self._upload is not None and not self._is_shared:
            self._upload.abort()
