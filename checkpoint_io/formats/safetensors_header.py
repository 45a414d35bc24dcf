"""The header of a safetensors file, with Booster's checksums in its metadata."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from xxhash import xxh3_64_digest

from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.core.dtypes import DTYPES, PACKED_FP4
from booster.checkpoint_io.core.geometry import Shape
from booster.checkpoint_io.errors import CheckpointError, damaged
from booster.checkpoint_io.formats.checksummed_json import (
    check_version,
    checksum,
    compact_json,
    needs_typed_format,
    parse_count,
    parse_object,
    parse_shape,
    parsing,
)
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.direct_io import ALIGNMENT
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.version import BASE_FORMAT, TYPED_FORMAT

MAX_HEADER_BYTES = 100_000_000  # This is the safetensors library's own limit.
DIGEST_BYTES = 8

_UNKNOWN_TO_TORCH = ("F6_E2M3", "F6_E3M2")
_BLOCKS_PER_FILE = 4096
_LIKELY_HEADER_BYTES = 64 << 10
_OPENING = b'{"__metadata__":{"booster_checksum":"'
_CHECKSUM = slice(8 + len(_OPENING), 8 + len(_OPENING) + 2 * DIGEST_BYTES)
_BLANK = "0" * 2 * DIGEST_BYTES


def block_size(data_bytes: int, smallest: int = ALIGNMENT) -> int:
    """How many bytes one checksum covers.

    A rank that needs part of a block reads all of it, so blocks are as small as a modest header allows.
    """
    size = smallest
    while size < CHUNK_BYTES and size * _BLOCKS_PER_FILE < data_bytes:
        size *= 2
    return size


def block_digests(data: memoryview, block: int) -> bytes:
    if len(data) == block:
        return xxh3_64_digest(data)
    return b"".join([xxh3_64_digest(data[at : at + block]) for at in range(0, len(data), block)])


def build_header(
    entries: str, data_size: int, body: dict[str, Any], digests: bytes, block: int | None = None
) -> tuple[bytes, str]:
    """The bytes before the data, padded for direct I/O, and their checksum.

    The length does not depend on the digests' values, so the data can be written first.
    """
    version = TYPED_FORMAT if needs_typed_format((entries + compact_json(body)).encode()) else BASE_FORMAT
    block = block or block_size(data_size)
    description = compact_json({"format": version, "block_size": block, **body})
    metadata = {"booster_checksum": _BLANK, "format": "pt", "booster": description, "booster_blocks": digests.hex()}
    separator = "," if entries else ""
    text = f'{{"__metadata__":{compact_json(metadata)}{separator}{entries}}}'.encode()
    # Writes that straddle a disk's larger units measured 12% slower, so a big file's data starts at a round offset.
    # That is also the start of a block, so that the parts of an upload hold whole blocks.
    unit = max(min(1 << (data_size // 512).bit_length(), 1 << 20), block_size(data_size))
    length = -(-(8 + len(text)) // unit) * unit - 8
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"A safetensors header would take {length} bytes, over that format's limit of {MAX_HEADER_BYTES}. Save "
            "with shard=True and a smaller size_per_shard."
        )
    header = bytearray(length.to_bytes(8, "little") + text.ljust(length))
    digest = checksum(bytes(header))
    header[_CHECKSUM] = digest.encode()
    return bytes(header), digest


class HeaderEntry(NamedTuple):
    """Where a tensor lies in a file's data."""

    dtype: str
    shape: Shape
    start: int
    stop: int


@dataclass
class Header:
    data_start: int
    data_size: int
    entries: dict[str, HeaderEntry]
    checksum: str
    body: dict[str, Any] | None = None
    """None in another library's file, which has no digests either."""
    block: int = ALIGNMENT
    digests: bytes = b""
    metadata: dict[str, Any] = field(default_factory=dict)


def read_header(path: Location, check_size: Callable[[int], None] = lambda size: None) -> Header:
    """Read and verify a header. `check_size` is first called with the size of the file."""
    start, size = fs.read_start(path, _LIKELY_HEADER_BYTES if fs.is_remote(path) else 8)
    check_size(size)
    length = int.from_bytes(start[:8], "little")
    if size < 8 or length > min(MAX_HEADER_BYTES, size - 8):
        raise damaged(path, f"it is truncated or no safetensors file: {size} bytes, with a header of {length}")
    if len(start) < 8 + length:
        start += fs.read_range(path, len(start), 8 + length - len(start))
    return parse_header(start[: 8 + length], size, path)


def parse_header(raw: bytes, file_size: int, path: object) -> Header:
    table = parse_object(raw[8 : raw.rfind(b"}") + 1], path)  # The slice leaves out the padding.
    with parsing(path):
        metadata = table.pop("__metadata__", None) or {}
        header = Header(len(raw), file_size - len(raw), {}, checksum(raw), metadata=metadata)
        # Either key marks the file as Booster's, so that damage to one cannot turn verification off.
        if "booster_checksum" in metadata or "booster_blocks" in metadata:
            header.checksum = checksum(raw[: _CHECKSUM.start] + _BLANK.encode() + raw[_CHECKSUM.stop :])
            header.body = body = json.loads(metadata["booster"])
            check_version(body["format"], path, intact=header.checksum == metadata["booster_checksum"])
            header.block, header.digests = parse_count(body["block_size"]), bytes.fromhex(metadata["booster_blocks"])
        shapes: dict[str, Shape] = {}  # A model repeats a few of them many times.
        header.entries = {key: _parse_entry(key, fields, path, shapes) for key, fields in table.items()}
        _check_extent(header, path)
    return header


def _parse_entry(key: str, fields: Any, path: object, shapes: dict[str, Shape]) -> HeaderEntry:
    start, stop = map(parse_count, fields["data_offsets"])
    shape = shapes.get(text := repr(fields["shape"])) or shapes.setdefault(text, parse_shape(fields["shape"]))
    if fields["dtype"] == PACKED_FP4:
        shape = (*shape[:-1], shape[-1] // 2)
    entry = HeaderEntry(fields["dtype"], shape, start, stop)
    if entry.dtype in _UNKNOWN_TO_TORCH:
        raise CheckpointError(f"'{key}' in {path} is {entry.dtype}, for which torch has no type. Convert the file.")
    if entry.dtype not in DTYPES:
        raise damaged(path, f"'{key}' has the unknown type {entry.dtype!r:.40}")
    if stop - start != prod(entry.shape) * DTYPES[entry.dtype].itemsize:
        raise ValueError(f"the size of '{key}' does not match its shape")
    return entry


def _check_extent(header: Header, path: object) -> None:
    end = 0
    for entry in sorted(header.entries.values(), key=lambda entry: (entry.start, entry.stop)):
        if entry.start != end:
            raise ValueError("its tensors overlap or leave gaps")
        if header.body is not None and entry.start % DTYPES[entry.dtype].itemsize:
            raise ValueError("a tensor is misaligned")
        end = entry.stop
    if end != header.data_size:
        raise damaged(path, f"it is truncated or overlong: {header.data_size} bytes of data where {end} are listed")
    if header.body is not None and (
        header.block < ALIGNMENT
        or CHUNK_BYTES % header.block
        or len(header.digests) != -(-end // header.block) * DIGEST_BYTES
    ):
        raise ValueError("its checksums do not match its size")
