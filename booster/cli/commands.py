"""What each command finds out or does. Each returns plain data and an exit status."""

from argparse import Namespace
from typing import Any

from booster.checkpoint_io import CheckpointError
from booster.checkpoint_io.arguments import DEFAULT_SHARD_MIB, choose_dtype, wants_torch_format
from booster.checkpoint_io.contents import Item
from booster.checkpoint_io.dtypes import dtype_name
from booster.checkpoint_io.manifest import Manifest
from booster.checkpoint_io.retention import Retention
from booster.checkpoint_io.run_folder import RunFolder, Survey
from booster.checkpoint_io.storage import access
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.tools import checking, converting
from booster.checkpoint_io.tools.checking import Progress
from booster.checkpoint_io.tools.reading import open_any
from booster.plugins.registry import describe_plugins

Outcome = tuple[dict[str, Any], int]


def _run(path: Location) -> tuple[RunFolder, Survey] | None:
    folder = RunFolder(path, Retention(None, None, None, None, "min"))
    survey = folder.survey() if path.is_dir() else Survey([], {})
    return (folder, survey) if survey.records or survey.broken else None


def _open(path: Location) -> Any:
    if (run := _run(path)) is not None and run[1].records:
        raise CheckpointError(
            f"{path} holds a run. Name one of its checkpoints, such as {run[0].path(run[1].records[0].step)}."
        )
    return open_any(path)


def inspect(args: Namespace, progress: Progress) -> Outcome:
    if (run := _run(args.path)) is not None:
        folder, survey = run
        rows: list[dict[str, Any]] = []
        for record in reversed(survey.records):
            manifest = Manifest.read(folder.path(record.step))
            size = sum(receipt.size for receipt in (*manifest.documents.values(), *manifest.shards.values()))
            wrote = {key: manifest.content.get(key) for key in ("time", "plugin", "world_size")}
            rows.append({"step": record.step, **wrote, "bytes": size, "metrics": record.metrics})
        rows += [{"step": step, "damage": why} for step, why in sorted(survey.broken.items())]
        return {"path": str(args.path), "checkpoints": rows}, 0
    contents = open_any(args.path)
    parts = {name: _summary(item, args.tensors) for name, item in contents.items.items()}
    found = {"path": str(contents.path), "format": contents.format, **contents.provenance}
    return {**found, "parts": parts, "metadata": contents.metadata}, 0


def _summary(item: Item, listed: bool) -> dict[str, Any]:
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
    if (run := _run(args.path)) is not None:
        paths = list(map(run[0].path, sorted([*(record.step for record in run[1].records), *run[1].broken])))
    results = {str(path): checking.Verification(path, progress) for path in paths}
    rows = [{"path": path, "checksums": each.has_checksums, "damage": each.damage} for path, each in results.items()]
    intact = not any(each.damage for each in results.values())
    return {"intact": intact, "checkpoints": rows}, int(not intact)


def diff(args: Namespace, progress: Progress) -> Outcome:
    found = checking.differences(_open(args.first), _open(args.second), progress, args.atol)
    return {"same": not found, "differences": found}, int(bool(found))


def convert(args: Namespace, progress: Progress) -> Outcome:
    source, target = args.source, args.target
    form = args.to or ("torch" if wants_torch_format(target) else "booster")
    idle = ["dtype", "config", "part"] * (form != "hf") + ["shard_size"] * (form == "torch")
    if given := next((name for name in idle if getattr(args, name) is not None), None):
        raise CheckpointError(
            f"--{given.replace('_', '-')} does not apply to --to {form}. Leave it out, or use --to hf."
        )
    if target.suffix == ".safetensors":
        raise CheckpointError(
            f"--to {form} does not write one safetensors file. Name a folder, with --to hf for weights."
        )
    if source.resolve() == target.resolve():
        raise CheckpointError("The target is the source. Choose another path.")
    if (target.is_file() or (target.is_dir() and access.names_in(target))) and not args.overwrite:
        raise CheckpointError(f"{target} exists. Choose another path, or pass --overwrite.")
    contents, shard_bytes = _open(source), args.shard_size or DEFAULT_SHARD_MIB << 20
    if form == "hf":
        stored = contents.tensors("model", args.part, "--part")
        converting.to_huggingface(stored, target, args.config, choose_dtype(args.dtype), shard_bytes, progress)
        return {"target": str(target), "format": form, "keys": ["model"], "left_out": []}, 0
    keys = (
        converting.to_torch(contents, target, progress)
        if form == "torch"
        else converting.to_booster(contents, target, shard_bytes, progress)
    )
    others = [name for name, item in contents.items.items() if item.kind in ("object", "per_rank")]
    left_out = [name for name in others if name not in contents.metadata]
    return {"target": str(target), "format": form, "keys": keys, "left_out": left_out}, 0


def plugins(args: Namespace, progress: Progress) -> Outcome:
    return {"plugins": describe_plugins()}, 0
