"""Python values as JSON, without pickle. A type that JSON lacks becomes an object with one key, its `$tag`."""

import base64
import ctypes
import math
import warnings
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta, timezone
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from booster.checkpoint_io.core.buffers import is_contiguous_host
from booster.checkpoint_io.core.dtypes import dtype_name, parse_dtype
from booster.checkpoint_io.core.torch_internals import bad_arguments_as_value_error, is_dtensor, is_sharded_tensor
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats import typed_values

MAX_DEPTH = 64

TensorSink = Callable[[torch.Tensor, str], str | None]
"""Given a tensor and where it was found, the name under which it is stored elsewhere, or None to embed it."""

_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset, "$size": torch.Size}
_COLLECTION_TAGS = {kind: tag for tag, kind in _COLLECTIONS.items()}
_MAX_INTEGER_BITS = 14_000
_BASE_TYPES: dict[type, str] = {
    Mapping: "dict",
    np.ndarray: "array",
    bytes: "bytes",
    datetime: "datetime",
    timedelta: "timedelta",
    PurePath: "Path",
}
_EXACT_TYPES = {*_BASE_TYPES, dict, OrderedDict, Counter, np.memmap, type(Path())}


def encode(value: Any, where: str, sink: TensorSink | None = None, *, arrays_too: bool = False) -> Any:
    """Turn a value into JSON data. `where` names it in the error for anything that cannot be stored.

    With `arrays_too`, the sink also gets large arrays and byte strings, as tensors of bytes.
    """

    def visit(value: Any, where: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise CheckpointError(f"{where[:200]} is nested over {MAX_DEPTH} levels deep, or contains itself.")
        kind = type(value)
        if kind is int and value.bit_length() > _MAX_INTEGER_BITS:
            raise CheckpointError(f"{where} has more digits than Python reads back. Store it as bytes.")
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if isinstance(value, torch.Tensor):
            if not is_sharded_tensor(value) and value.is_sparse:
                value = value.coalesce()  # The indices are embedded, so that decoding can check them.
                indices, values = _embed_tensor(value.indices(), where), visit(value.values(), where, depth + 1)
                return {"$sparse": [indices, values, list(value.shape)]}
            name = sink(value, where) if sink else None
            return _embed_tensor(value, where) if name is None else {"$stored": name}
        parts = typed_values.take_apart(value, as_tensors=arrays_too) or []
        if parts[:1] in ([], ["array"]):
            _warn_of_lost_type(value, where)
        if parts:
            return {
                typed_values.TAG: [
                    visit(part, where if i < 2 else f"{where}.{i}", depth + 1) for i, part in enumerate(parts)
                ]
            }
        if isinstance(value, Mapping):
            if any(isinstance(key, torch.Tensor) for key in value):
                raise CheckpointError(f"{where} has tensors as keys, which no load could match. Key it by name.")
            items = [(key, visit(item, f"{where}[{key!r}]", depth + 1)) for key, item in value.items()]
            tag = "$counter" if kind is Counter else "$ordered" if kind is OrderedDict else "$dict"
            if tag == "$dict" and all(type(key) is str and not key.startswith("$") for key in value):
                return dict(items)
            return {tag: [[visit(key, f"a key of {where}", depth + 1), item] for key, item in items]}
        if kind in (list, deque) or kind in _COLLECTION_TAGS:
            # This fast path is for long lists of integers, such as a random generator's state.
            if kind is not deque and depth < MAX_DEPTH and all(type(item) is int for item in value):
                return list(value) if kind is list else {_COLLECTION_TAGS[kind]: list(value)}
            elements = [visit(item, f"{where}[{i}]", depth + 1) for i, item in enumerate(value)]
            if kind is deque:
                return {"$deque": [elements, value.maxlen]}
            return elements if kind is list else {_COLLECTION_TAGS[kind]: elements}
        return _encode_leaf(value, where)

    return visit(value, where, 0)


def _warn_of_lost_type(value: Any, where: str) -> None:
    """A subclass is stored as the type that it extends."""
    if type(value) not in _EXACT_TYPES and not isinstance(value, np.generic | Enum):
        for base, stored in _BASE_TYPES.items():
            if isinstance(value, base):
                warnings.warn(
                    f"{where} is a {type(value).__qualname__}, and will come back as a plain {stored}. Convert it in "
                    "state_dict() and load_state_dict().",
                    stacklevel=1,
                )


def _encode_leaf(value: Any, where: str) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in typed_values.ARRAY_KINDS:
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        array = np.asarray(value)
        return {"$numpy": [array.dtype.str, shape, _to_text(array.tobytes())]}
    if isinstance(value, str) and not isinstance(value, Enum):
        return "".join(value)
    if isinstance(value, timedelta):
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, bytes | bytearray):
        return {"$bytes": _to_text(bytes(value))}
    if isinstance(value, complex):
        return {"$complex": repr(value)}
    if isinstance(value, torch.dtype):
        return {"$dtype": dtype_name(value)}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
    if isinstance(value, PurePath):
        return {"$path": str(value)}
    if isinstance(value, datetime):
        if value.fold or not isinstance(value.tzinfo, timezone | None):
            warnings.warn(
                f"{where} will come back with only its offset from UTC, and without its zone's rules or its fold. "
                "Convert it in state_dict() and load_state_dict().",
                stacklevel=1,
            )
        return {"$datetime": value.isoformat()}
    raise CheckpointError(
        f"{where} is a {type(value).__qualname__}, which cannot be stored without pickle. Leave it out, or convert it "
        "to numbers, strings, bytes, tensors, arrays, or lists and dicts of those."
    )


def _embed_tensor(tensor: torch.Tensor, where: str) -> Any:
    if (
        is_dtensor(tensor)
        or tensor.is_meta
        or tensor.layout != torch.strided
        or tensor.is_quantized
        or tensor.is_nested
    ):
        raise CheckpointError(f"{where} is not a plain tensor held whole by this rank. Convert it to one.")
    flat = tensor
    if type(tensor) is not torch.Tensor or not is_contiguous_host(tensor):
        flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    data = ctypes.string_at(flat.data_ptr(), flat.nbytes) if flat.numel() else b""
    return {"$tensor": [dtype_name(tensor.dtype), list(tensor.shape), _to_text(data)]}


def _to_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode(
    data: Any, source: Callable[[str], torch.Tensor] | None = None, read: Callable[[Any], Any] = lambda part: part
) -> Any:
    """The inverse of `encode`. `source` supplies the tensors that are stored elsewhere.

    If the source only describes tensors, `read` may read those from which an array or a sparse tensor is made.
    Malformed data raises one of `checksummed_json.MALFORMED`.
    """

    def visit(data: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"nested over {MAX_DEPTH} levels deep")
        if isinstance(data, list):
            return [visit(item, depth + 1) for item in data]
        if not isinstance(data, dict):
            return data
        if not any(key.startswith("$") for key in data):
            return {key: visit(item, depth + 1) for key, item in data.items()}
        ((tag, body),) = data.items()
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](visit(list(body), depth))
        if tag in ("$dict", "$counter", "$ordered"):
            table = {visit(key, depth + 1): visit(item, depth + 1) for key, item in body}
            return Counter(table) if tag == "$counter" else OrderedDict(table) if tag == "$ordered" else table
        if tag == "$deque":
            return deque(visit(body[0], depth), body[1])
        if tag == "$sparse":
            indices, values = _decode_tensor(body[0]["$tensor"]), read(visit(body[1], depth + 1))
            if not isinstance(values, torch.Tensor):  # The source only describes its tensors.
                return values
            with bad_arguments_as_value_error():
                return torch.sparse_coo_tensor(indices, values, body[2], device=values.device, check_invariants=True)
        if tag == typed_values.TAG:
            parts = map(read, visit(body, depth))
            with bad_arguments_as_value_error():
                return typed_values.put_together(*parts)
        if tag == "$stored" and source is not None:
            return source(body)
        with bad_arguments_as_value_error():
            return _LEAF_DECODERS[tag](body)

    return visit(data, 0)


def _decode_dtype(name: str) -> torch.dtype:
    dtype = parse_dtype(name)
    if dtype is None or "qint" in str(dtype) or "quint" in str(dtype):
        raise ValueError(f"unknown dtype {name!r}")
    return dtype


def _decode_tensor(body: list[Any]) -> torch.Tensor:
    name, shape, text = body
    raw, dtype = bytearray(base64.b64decode(text, validate=True)), _decode_dtype(name)
    return (torch.frombuffer(raw, dtype=dtype).clone() if raw else torch.empty(0, dtype=dtype)).reshape(shape)


def _decode_array(body: list[Any]) -> Any:
    name, shape, text = body
    dtype = np.dtype(str(name))
    if dtype.kind not in typed_values.ARRAY_KINDS:
        raise ValueError(f"unsupported array type {name!r}")
    flat = np.frombuffer(base64.b64decode(text, validate=True), dtype=dtype)
    return flat[0] if shape is None else flat.reshape(shape).copy()


_LEAF_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$complex": complex,
    "$bytes": lambda text: base64.b64decode(text, validate=True),
    "$dtype": _decode_dtype,
    "$device": lambda text: torch.device(str(text)),
    "$path": Path,
    "$datetime": datetime.fromisoformat,
    "$timedelta": lambda parts: timedelta(*parts),
    "$tensor": _decode_tensor,
    "$numpy": _decode_array,
}
