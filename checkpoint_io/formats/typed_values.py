"""The values that format 3 added. Each is stored as `{"$typed": [name, ...]}`, with its parts encoded in turn."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

TAG = "$typed"
ARRAY_KINDS = "biufcSUMm"

_MAX_EMBEDDED_BYTES = 16 << 10
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (bool, dict, float, int, list, set, str)}


def take_apart(value: Any, *, as_tensors: bool) -> list[Any] | None:
    """The name and parts of such a value, or None for any other. With `as_tensors`, large data becomes a tensor."""
    kind = type(value)
    if kind is np.ma.MaskedArray:
        return ["masked", np.asarray(value.data), value.mask, value.fill_value]
    if kind is bytearray:
        return ["bytearray", bytes(value)]
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return ["defaultdict", value.default_factory.__name__, dict(value)]
    if as_tensors and kind is bytes and len(value) > _MAX_EMBEDDED_BYTES:
        return ["bytes", torch.frombuffer(bytearray(value), dtype=torch.uint8)]
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in ARRAY_KINDS
    if as_tensors and is_array and value.nbytes > _MAX_EMBEDDED_BYTES:
        flat = np.require(np.asarray(value), requirements=("C", "W")).reshape(-1).view(np.uint8)
        return ["array", torch.from_numpy(flat), value.dtype.str, list(value.shape)]
    return None


def put_together(name: str, first: Any, *rest: Any) -> Any:
    """The inverse of `take_apart`. A value whose tensor is only described, and not read, stays that description."""
    if name == "defaultdict":
        return defaultdict(_FACTORIES[first], *rest)
    if not isinstance(first, torch.Tensor | np.ndarray | bytes):
        return first
    if name == "masked":
        return np.ma.MaskedArray(first, rest[0], fill_value=rest[1])
    if name == "bytearray":
        return bytearray(first)
    data = torch.as_tensor(first).numpy()
    if name == "bytes":
        return data.tobytes()
    if name != "array" or np.dtype(str(rest[0])).kind not in ARRAY_KINDS:
        raise ValueError(f"unknown kind of value {name!r}")
    return data.view(str(rest[0])).reshape(rest[1])
