"""From the path or URL that a user passes to a location. Nothing here touches a file or the network."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import fsspec

from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.storage.address import S3_SCHEMES, Address
from booster.checkpoint_io.storage.generic import FsspecStore
from booster.checkpoint_io.storage.s3 import S3Store
from booster.checkpoint_io.storage.url import Location, Url

PathLike = str | os.PathLike[str] | Url
StorageOptions = Mapping[str, Any] | None


def resolve(path: PathLike, options: StorageOptions = None, defaults: StorageOptions = None) -> Location:
    """A URL, or an absolute path, so that a change of directory cannot redirect a background save.

    The `defaults` are options for whatever turns out to be a URL.
    """
    check_options(options)
    if isinstance(path, Url) and not options:
        return path
    own = getattr(path, "storage_options", None)  # universal_pathlib's paths carry theirs
    text = str(path) if own is not None or isinstance(path, Url) else path
    text = os.fspath(text) if isinstance(text, os.PathLike) else text
    if not isinstance(text, str) or not text:
        raise CheckpointError(f"A checkpoint's path must be a non-empty string or Path, not {path!r:.80}.")
    text = re.sub(r"^(?:file|local):(?://(?:localhost(?=/))?|(?=/))", "", text)
    text = re.sub(r"^([A-Za-z][A-Za-z0-9]+:/)(?!/)", r"\1/", text)  # Path() collapses the double slash of a URL
    parsed = Address.parse(text, dict(options or own or defaults or {}))
    if parsed is None:
        if options:
            warnings.warn(f"storage_options has no effect: {text} is a local path.", stacklevel=2)
        return Path(text).expanduser().absolute()
    address, rest = parsed
    if address.scheme not in (*fsspec.available_protocols(), *fsspec.registry):
        raise CheckpointError(f"fsspec knows no {address.scheme}:// URLs. Check the spelling, or install its package.")
    if cache := re.search(r"(?:^|::)(\w*cached?)::", address.before + address.after):
        raise CheckpointError(f"{cache[1]}:: would go on serving a checkpoint that has been replaced. Leave it out.")
    is_s3 = address.scheme in S3_SCHEMES and not (address.before or address.after)
    return Url(S3Store(address) if is_s3 else FsspecStore(address), ()) / rest


def resolve_all(paths: Sequence[PathLike], options: StorageOptions, defaults: StorageOptions = None) -> list[Location]:
    """With one set of options for whichever of the paths are URLs."""
    local = [isinstance(resolve(path), Path) for path in paths]
    return [
        resolve(path, None if is_local and not all(local) else options, defaults)
        for path, is_local in zip(paths, local, strict=True)
    ]


def check_options(options: object) -> None:
    if not isinstance(options, Mapping | None):  # its value may be a credential
        raise CheckpointError(f"storage_options must be a dict, not a {type(options).__name__}.")
