"""What each command finds out or does. Each returns plain data and an exit status."""

from argparse import Namespace
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict
from typing import Any

from booster.checkpoint_io import CheckpointDamagedError, CheckpointError, CheckpointMissingError
from booster.checkpoint_io.api.arguments import DEFAULT_SHARD_MIB, choose_dtype
from booster.checkpoint_io.core.dtypes import dtype_name
from booster.checkpoint_io.formats.contents import CheckpointContents, SavedItem
from booster.checkpoint_io.formats.manifest import Manifest
from booster.checkpoint_io.formats.safe_pickle import trusting_pickles
from booster.checkpoint_io.load.races import explaining_changes
from booster.checkpoint_io.run.directory import RunDirectory, RunListing
from booster.checkpoint_io.run.retention import RetentionPolicy
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.storage.resolve import resolve_all
from booster.checkpoint_io.tools.average import average_weights
from booster.checkpoint_io.tools.convert import to_booster, to_huggingface, to_torch
from booster.checkpoint_io.tools.diff import differences
from booster.checkpoint_io.tools.read import open_any
from booster.checkpoint_io.tools.verify import Progress, Verification
from booster.plugins.registry import describe_plugins

Outcome = tuple[dict[str, Any], int]


_PATH_ARGUMENTS = ("path", "first", "second", "source", "target", "config")


def run(args: Namespace, storage_options: dict[str, Any], progress: Progress) -> Outcome:
    paths = {name: text for name in _PATH_ARGUMENTS if (text := getattr(args, name, None)) is not None}
    locations = resolve_all([*paths.values(), *getattr(args, "sources", ())], storage_options)
    vars(args).update(zip(paths, locations, strict=False), sources=locations[len(paths) :])
    commands = {each.__name__: each for each in (inspect, verify, diff, convert, average, plan, plugins)}
    read_paths = [getattr(args, name) for name in sorted(paths.keys() - {"target", "config"})]
    with trusting_pickles(getattr(args, "trust_pickle", False)), ExitStack() as watches:
        for path in (*read_paths, *args.sources):
            watches.enter_context(explaining_changes(path))
        return commands[args.command](args, progress)


def _scan_run(path: Location) -> tuple[RunDirectory, RunListing] | None:
    folder = RunDirectory(path, RetentionPolicy())
    listing = folder.scan() if path.is_dir() else RunListing([], {})
    return (folder, listing) if listing.checkpoints or listing.broken else None


def _open(path: Location) -> Any:
    if (found := _scan_run(path)) is not None and found[1].checkpoints:
        raise CheckpointError(
            f"{path} holds a run. Name one of its checkpoints, such as {found[0].path(found[1].checkpoints[0].step)}."
        )
    return open_any(path)


def inspect(args: Namespace, progress: Progress) -> Outcome:
    if (found := _scan_run(args.path)) is not None:
        folder, listing = found
        rows: list[dict[str, Any]] = []
        for checkpoint in reversed(listing.checkpoints):
            try:
                manifest = Manifest.read(folder.path(checkpoint.step))
            except CheckpointDamagedError:  # The job has pruned it since the scan.
                continue
            wrote = {key: manifest.content.get(key) for key in ("time", "plugin", "world_size")}
            rows.append({"step": checkpoint.step, **wrote, "bytes": manifest.nbytes, "metrics": checkpoint.metrics})
            remarks = {"not finite": not checkpoint.finite, "rolled back": checkpoint.rolled_back}
            if any(remarks.values()):
                rows[-1]["remarks"] = [remark for remark, applies in remarks.items() if applies]
        rows += [{"step": step, "damage": why} for step, why in sorted(listing.broken.items())]
        return {"path": str(args.path), "checkpoints": rows}, 0
    contents = open_any(args.path)
    parts = {name: _summary(item, args.tensors) for name, item in contents.items.items()}
    origin = {"path": str(contents.path), "format": contents.format, **contents.provenance}
    return {**origin, "parts": parts, "metadata": contents.metadata}, 0


def _summary(item: SavedItem, listed: bool) -> dict[str, Any]:
    if item.tensors is None:
        return {"kind": item.kind}
    tensors = item.tensors.tensors
    summary = {
        "kind": item.kind,
        "count": len(tensors),
        "bytes": sum(tensor.nbytes for tensor in set(tensors.values())),
        "dtypes": sorted({dtype_name(tensor.dtype) for tensor in tensors.values()}),
    }
    shapes = {
        name: {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)} for name, tensor in tensors.items()
    }
    return {**summary, "tensors": shapes} if listed else summary


def verify(args: Namespace, progress: Progress) -> Outcome:
    paths = [args.path]
    if (found := _scan_run(args.path)) is not None:
        paths = list(
            map(found[0].path, sorted([*(checkpoint.step for checkpoint in found[1].checkpoints), *found[1].broken]))
        )
    results = {}
    for path in paths:
        with suppress(CheckpointMissingError) if found else nullcontext():  # A live job may prune a step meanwhile.
            results[str(path)] = Verification(path, progress)
    rows = [{"path": path, "checksums": each.has_checksums, "damage": each.damage} for path, each in results.items()]
    intact = not any(each.damage for each in results.values())
    return {"intact": intact, "checkpoints": rows}, int(not intact)


def diff(args: Namespace, progress: Progress) -> Outcome:
    found = differences(_open(args.first), _open(args.second), progress, args.atol)
    return {"same": not found, "differences": found}, int(bool(found))


def _check_target(args: Namespace, sources: list[Location]) -> None:
    target = args.target
    if target.suffix == ".safetensors":
        raise CheckpointError(
            f"--to {args.to} does not write one safetensors file. Name a folder, with --to hf for weights."
        )
    if any(source.resolve() == target.resolve() for source in sources):
        raise CheckpointError("The target is the source. Choose another path.")
    if (target.is_file() or (target.is_dir() and fs.listdir(target))) and not args.overwrite:
        raise CheckpointError(f"{target} exists. Choose another path, or pass --overwrite.")


def _write(contents: CheckpointContents, part: str | None, args: Namespace, progress: Progress) -> list[str]:
    """Write the target in the format that was asked for. Returns the keys of what it holds."""
    shard_bytes = args.shard_size or DEFAULT_SHARD_MIB << 20
    if args.to == "torch":
        return to_torch(contents, args.target, progress)
    if args.to == "booster":
        return to_booster(contents, args.target, shard_bytes, progress)
    stored = contents.choose("model", part, "--part").tensor_set
    to_huggingface(stored, args.target, args.config, choose_dtype(args.dtype), shard_bytes, progress)
    return ["model"]


def convert(args: Namespace, progress: Progress) -> Outcome:
    _check_target(args, [args.source])
    contents = _open(args.source)
    keys = _write(contents, args.part, args, progress)
    others = [name for name, item in contents.items.items() if item.kind in ("object", "per_rank")]
    left_out = [name for name in others if name not in contents.metadata and args.to != "hf"]
    return {"target": str(args.target), "format": args.to, "keys": keys, "left_out": left_out}, 0


def average(args: Namespace, progress: Progress) -> Outcome:
    _check_target(args, args.sources)
    weights = args.weights or [1.0] * len(args.sources)
    shares = [weight / sum(weights) for weight in weights]
    models = [_open(path).choose("model", args.part, "--part").tensor_set for path in args.sources]
    mean = average_weights(models, shares)
    contents = CheckpointContents(mean.path, "an average", mean.identity, {"model": SavedItem("model", mean)})
    _write(contents, None, args, progress)
    sources = [{"path": str(path), "share": share} for path, share in zip(args.sources, shares, strict=True)]
    return {"target": str(args.target), "format": args.to, "sources": sources}, 0


def plan(args: Namespace, progress: Progress) -> Outcome:
    from booster.planner import api  # It imports every engine, which the other commands do not need.

    options = {name: value for name, value in vars(args).items() if name not in ("command", "json", "sources")}
    result = api.plan(**options)
    return asdict(result), int(result.plugin is None)


def plugins(args: Namespace, progress: Progress) -> Outcome:
    return {"plugins": describe_plugins()}, 0
