"""The user's metadata, as JSON that any program can read."""

import dataclasses
import json
from argparse import Namespace
from collections.abc import Mapping
from datetime import date, time, timedelta
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from booster.checkpoint_io.core.torch_internals import is_dtensor
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.checksummed_json import parse_object, parsing
from booster.checkpoint_io.formats.json_codec import MAX_DEPTH, decode, encode
from booster.checkpoint_io.storage.remote import Location, Url


def simplify(value: Any, where: str, depth: int = 0) -> Any:
    """Replace the types that configurations and metrics come in with the plain values that they stand for."""
    if depth > MAX_DEPTH:
        return value  # `encode` reports the error.
    if is_dtensor(value):
        raise CheckpointError(f"{where} is a DTensor. Pass its .full_tensor(), computed on every rank.")
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    elif isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {
            simplify(key, where, depth + 1): simplify(item, f"{where}[{key!r}]", depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [simplify(item, f"{where}[{number}]", depth + 1) for number, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, PurePath | Url | torch.dtype | torch.device | timedelta):
        return str(value)
    plain = next((kind for kind in (bool, int, float, str) if isinstance(value, kind)), None)
    return value if plain is None else plain(value)


def simplify_metadata(metadata: object) -> dict[str, Any]:
    """A deep copy in plain values."""
    plain = simplify({} if metadata is None else metadata, "metadata")
    if not isinstance(plain, dict):
        raise CheckpointError(f"metadata must be a dict, not a {type(metadata).__name__}.")
    return plain


def serialise_metadata(metadata: object) -> bytes:
    return json.dumps(encode(simplify_metadata(metadata), "metadata"), indent=2).encode() + b"\n"


def parse_metadata(data: bytes, path: Location) -> dict[str, Any]:
    with parsing(path):
        return dict(decode(parse_object(data, path)))
