"""Turning the user's path or URL into a location, without touching a file or the network."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import fsspec

from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.storage.fsspec_backend import FsspecBackend
from booster.checkpoint_io.storage.parsed_url import S3_SCHEMES, ParsedUrl
from booster.checkpoint_io.storage.remote import Location, Url
from booster.checkpoint_io.storage.s3.backend import S3Backend

PathLike = str | os.PathLike[str] | Url
StorageOptions = Mapping[str, Any] | None


def resolve(path: PathLike, options: StorageOptions = None, defaults: StorageOptions = None) -> Location:
    """Returns a URL or an absolute path, so that a change of directory cannot redirect a background save.

    `defaults` are the options for a URL that comes without any. A local path ignores them.
    """
    check_options(options)
    if isinstance(path, Url) and not options:
        return path
    own = getattr(path, "storage_options", None)  # The paths of universal_pathlib carry their own options.
    text = str(path) if own is not None or isinstance(path, Url) else path
    text = os.fspath(text) if isinstance(text, os.PathLike) else text
    if not isinstance(text, str) or not text:
        raise CheckpointError(f"A checkpoint's path must be a non-empty string or Path, not {path!r:.80}.")
    text = re.sub(r"^(?:file|local):(?://(?:localhost(?=/))?|(?=/))", "", text)
    text = re.sub(r"^([A-Za-z][A-Za-z0-9]+:/)(?!/)", r"\1/", text)  # `Path` collapses the double slash of a URL.
    parsed = ParsedUrl.parse(text, dict(options or own or defaults or {}))
    if parsed is None:
        if options:
            warnings.warn(f"storage_options has no effect: {text} is a local path.", stacklevel=2)
        return Path(text).expanduser().absolute()
    parsed_url, rest = parsed
    if parsed_url.scheme not in (*fsspec.available_protocols(), *fsspec.registry):
        raise CheckpointError(
            f"fsspec knows no {parsed_url.scheme}:// URLs. Check the spelling, or install its package."
        )
    if cache := re.search(r"(?:^|::)(\w*cached?)::", parsed_url.before + parsed_url.after):
        raise CheckpointError(f"{cache[1]}:: would go on serving a checkpoint that has been replaced. Leave it out.")
    is_s3 = parsed_url.scheme in S3_SCHEMES and not (parsed_url.before or parsed_url.after)
    return Url(S3Backend(parsed_url) if is_s3 else FsspecBackend(parsed_url), ()) / rest


def resolve_all(paths: Sequence[PathLike], options: StorageOptions, defaults: StorageOptions = None) -> list[Location]:
    """Resolve several paths. The options apply to those that are URLs."""
    local = [isinstance(resolve(path), Path) for path in paths]
    return [
        resolve(path, None if is_local and not all(local) else options, defaults)
        for path, is_local in zip(paths, local, strict=True)
    ]


def check_options(options: object) -> None:
    if not isinstance(options, Mapping | None):  # The message leaves out the value, which may be a credential.
        raise CheckpointError(f"storage_options must be a dict, not a {type(options).__name__}.")
