"""JSON documents that carry their own checksum, and the checks on everything parsed from a checkpoint."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

import xxhash

from booster.checkpoint_io.core.geometry import Shape
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointError, damaged
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.version import BASE_FORMAT, FORMAT_VERSION, LIBRARY_VERSION, TYPED_FORMAT

Content = dict[str, Any]
"""JSON data that describes what was saved, apart from the tensors."""

MAX_DOCUMENT_BYTES = 1 << 30
MAX_DIMENSIONS = 16
MAX_ELEMENTS = 1 << 48

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, SyntaxError)
"""What code raises when it walks JSON of the wrong structure. A RuntimeError may mean out of memory, not damage."""


@contextmanager
def parsing(path: object) -> Iterator[None]:
    """Report a structure that the enclosed code cannot make sense of as damage to `path`."""
    try:
        yield
    except RecursionError:
        raise damaged(path, "it is nested too deeply") from None
    except MALFORMED as error:
        raise damaged(path, f"it is malformed: {type(error).__name__}: {str(error)[:200]}") from error


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def compact_json(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"), allow_nan=False)


def needs_typed_format(text: bytes) -> bool:
    """Whether JSON has any of the values or element types that format 3 added."""
    return any(word in text for word in (b'"$typed"', b'FNUZ"', b'"dtype":"F4"'))


def dump_document(body: dict[str, Any], *, beside: dict[str, Any] | None = None, indent: int | None = None) -> bytes:
    """A document with `body` under "booster", keys for other readers `beside` it, and a checksum of both.

    The checksum covers the parsed values, so it survives a change of line endings or indentation.
    """
    document = {**(beside or {}), "booster": {"format": BASE_FORMAT, **body}}
    text = compact_json(document).encode()
    if needs_typed_format(text):
        document["booster"]["format"] = max(TYPED_FORMAT, document["booster"]["format"])
        text = compact_json(document).encode()
    document["booster_checksum"] = checksum(text)
    return (json.dumps(document, indent=indent) if indent else compact_json(document)).encode()


def verify_document(document: dict[str, Any], path: object) -> dict[str, Any] | None:
    """The verified body of a document, or None if another library wrote it."""
    if "booster" not in document and "booster_checksum" not in document:
        return None
    with parsing(path):
        rest = {key: value for key, value in document.items() if key != "booster_checksum"}
        body: dict[str, Any] = document["booster"]
        check_version(
            body["format"], path, intact=checksum(compact_json(rest).encode()) == document["booster_checksum"]
        )
        return body


def check_version(version: object, path: object, *, intact: bool) -> None:
    """Refuse a file that fails its checksum or comes from a later release."""
    if type(version) is int and version > FORMAT_VERSION:
        message = (
            f"{path} has checkpoint format {version}, and Booster {LIBRARY_VERSION} reads formats up to "
            f"{FORMAT_VERSION}. Please upgrade booster-train."
        )
        if intact:
            raise CheckpointError(message)
        raise CheckpointDamagedError(f"{message} If no newer release wrote it, it is damaged: its checksum differs.")
    if not intact:
        raise damaged(path, "checksum mismatch")
    if type(version) is not int or version < 1:
        raise damaged(path, "it has no valid format version")


def parse_object(data: bytes, path: object) -> dict[str, Any]:
    with parsing(path):
        document = json.loads(data)
    if not isinstance(document, dict):
        raise damaged(path, "it is not a JSON object")
    return document


def read_object(path: Location) -> dict[str, Any]:
    return parse_object(fs.read_bytes(path, MAX_DOCUMENT_BYTES), path)


def check_document(path: object, data: bytes) -> None:
    """Refuse to save what `read_object` would refuse to read."""
    if len(data) > MAX_DOCUMENT_BYTES:
        raise CheckpointError(
            f"{path} would take {len(data)} bytes, over the limit of {MAX_DOCUMENT_BYTES} that loads have, so nothing "
            "was saved. Keep large data in tensors or NumPy arrays, in an object with state_dict()."
        )


@contextmanager
def loadable(what: object) -> Iterator[None]:
    """For running a load's parsers at a save, so that whatever commits can be loaded."""
    try:
        yield
    except ValueError as error:
        raise CheckpointError(f"{what} could not be loaded again, so nothing was saved: {error}. Change it.") from None


def parse_count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError(f"{str(value)[:40]} is not a size")
    return value


def parse_shape(value: object) -> Shape:
    if not isinstance(value, list) or len(value) > MAX_DIMENSIONS:
        raise ValueError(f"a shape is not a list of at most {MAX_DIMENSIONS} sizes")
    shape, elements = tuple(parse_count(size) for size in value), 1
    for size in shape:
        elements *= size or 1
    if elements > MAX_ELEMENTS:
        raise ValueError(f"the shape {shape} is absurdly large")
    return shape


def parse_member(folder: Location, name: object) -> Location:
    """The path of a file that a document lists, which must lie within the document's folder."""
    if not isinstance(name, str) or "\0" in name or len(name) > 1024:
        raise ValueError("a file name is not valid")
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or not relative.parts:
        raise ValueError(f"the path {name!r} leaves the checkpoint's folder")
    name.encode()  # This raises for a lone surrogate, which no file name can hold.
    return folder / relative
