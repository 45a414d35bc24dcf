"""Finding the differences between two checkpoints."""

from typing import Any

import torch

from booster.checkpoint_io.core.geometry import Box
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.formats.checksummed_json import parsing
from booster.checkpoint_io.formats.contents import CheckpointContents, SavedItem
from booster.checkpoint_io.formats.json_codec import decode
from booster.checkpoint_io.formats.lazy_tree import read_tree, stored_in
from booster.checkpoint_io.formats.stored import StoredTensor, read_box
from booster.checkpoint_io.tools.read import named_tensors
from booster.checkpoint_io.tools.verify import Progress, slices_of


def differences(
    first: CheckpointContents, second: CheckpointContents, progress: Progress, tolerance: float
) -> list[dict[str, Any]]:
    """Compare models, optimizers, schedulers and objects, but not metadata or random generators."""
    pairs, unmatched = [], {name for name, item in second.items.items() if _is_compared(item, second)}
    for name, item in first.items.items():
        if _is_compared(item, first):
            other = second.match(item.kind, name, alone=len(first.names(item.kind)) == 1)
            pairs.append((name, _values(item), None if other is None else _values(second.items[other])))
            unmatched -= {other}
    if not pairs and not unmatched:
        raise CheckpointError(f"Neither {first.path} nor {second.path} holds a tensor or any known state to compare.")
    progress(0, sum(value.nbytes for _, ours, _ in pairs for value in ours.values() if isinstance(value, StoredTensor)))
    found: list[dict[str, Any]] = [{"part": name, "only_in": "second"} for name in sorted(unmatched)]
    for part, ours, theirs in pairs:
        if theirs is None:
            found.append({"part": part, "only_in": "first"})
            continue
        for name in {**ours, **theirs}:
            if name not in ours or name not in theirs:
                found.append({"part": part, "name": name, "only_in": "first" if name in ours else "second"})
            elif difference := _compare(ours[name], theirs[name], tolerance):
                found.append({"part": part, "name": name, **difference})
            progress(getattr(ours.get(name), "nbytes", 0), 0)
    return found


def _is_compared(item: SavedItem, contents: CheckpointContents) -> bool:
    """Another library's settings and counters are objects too, but count as metadata."""
    return item.kind != "object" or contents.format == "Booster" or bool(stored_in(item.value))


def _leaves(name: str, tree: Any) -> dict[str, Any]:
    members = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list | tuple) else None
    if members is None or not tree:
        return {name: tree}
    return {
        key: leaf for own, item in members for key, leaf in _leaves(f"{name}.{own}".removeprefix("."), item).items()
    }


def _values(item: SavedItem) -> dict[str, Any]:
    if item.tensors is None or item.kind == "object":
        return _leaves("", item.value)
    values: dict[str, Any] = dict(named_tensors(item.tensors))
    content = item.tensors.content
    with parsing(item.tensors.path):
        values |= _leaves("", decode(content["extra"])) if content.get("extra") else {}
        for number, group in enumerate(content.get("groups", ())):
            values |= _leaves(f"param_groups[{number}]", decode(group["settings"]))
        for name, fields in content.get("parameters", {}).items():
            for key, spec in fields["state"].items():
                if "value" in spec and f"{name}/{key}" not in values:
                    values[f"{name}/{key}"] = decode(spec["value"], lambda _: torch.empty(0))
    return values


def _compare(ours: Any, theirs: Any, tolerance: float) -> dict[str, Any]:
    if not (isinstance(ours, StoredTensor) and isinstance(theirs, StoredTensor)):
        ours, theirs = (repr(each.tolist() if hasattr(each, "tolist") else each) for each in read_tree([ours, theirs]))
        return {} if ours == theirs else {"first": ours[:200], "second": theirs[:200]}
    if ours.shape != theirs.shape:
        return {"first": list(ours.shape), "second": list(theirs.shape)}
    count, largest = 0, 0.0
    for box in slices_of(ours):
        a, b = read_box(ours, box), read_box(theirs, box)
        if a.dtype != b.dtype or not a.equal(b):
            wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
            x, y = a.to(wide), b.to(wide)
            gaps = (x - y).abs().nan_to_num(float("inf"), float("inf"))[(x != y) & ~(x.isnan() & y.isnan())]
            count += int((gaps > tolerance).sum())
            largest = max(largest, float(gaps.max()) if len(gaps) else 0.0)
    types = (
        {"first": str(ours.dtype), "second": str(theirs.dtype)} if ours.dtype != theirs.dtype and not tolerance else {}
    )
    return {**types, "elements": count, "of": Box.whole(ours.shape).numel, "max_abs": largest} if count or types else {}
