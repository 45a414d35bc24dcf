"""Loading another library's checkpoint into the objects of a `state`."""

import warnings
from functools import partial

from booster.checkpoint_io.calls import Call
from booster.checkpoint_io.contents import Contents, Item
from booster.checkpoint_io.errors import listing, mismatched
from booster.checkpoint_io.load import Restore
from booster.checkpoint_io.model_state import restore_model
from booster.checkpoint_io.optimizer_state import restore_optimizer
from booster.checkpoint_io.parts import Part
from booster.checkpoint_io.scheduler_state import prepare_scheduler
from booster.checkpoint_io.stateful import Stateful
from booster.checkpoint_io.trees import read_tree


def restore_contents(call: Call, contents: Contents, parts: list[Part], strict: bool) -> list[Restore]:
    items = {part.name: _find(contents, part, parts) for part in parts}
    if problems := [f"{part.label} matches nothing in it by name" for part in parts if items[part.name] is None]:
        if strict:
            held = listing(f"{name} ({item.kind})" for name, item in contents.items.items())
            fix = f"It holds: {held}. Use those names in state, leave these out, or pass strict=False to skip them."
            raise mismatched(contents.path, "state", problems, fix)
        warnings.warn(f"Not loaded from {contents.path}: {'; '.join(problems)}.", stacklevel=2)
    restores = [_restore(call, contents, part, item, strict) for part in parts if (item := items[part.name])]
    scaler, saved = call.layouts.surroundings().loss_scaler, contents.loss_scale
    if scaler is not None and saved is not None and scaler.misfit(saved) is None:
        restores.append(Restore("loss scale", apply=partial(scaler.load_state_dict, saved)))
    return restores


def _find(contents: Contents, part: Part, parts: list[Part]) -> Item | None:
    if part.kind == "per_rank" or isinstance(part.value, Stateful):  # a loader's position, say: no other format has it
        return None
    alone = part.kind != "object" and sum(other.kind == part.kind for other in parts) == 1
    if (name := contents.match(part.kind, part.name, alone=alone)) is not None:
        return contents.items[name]
    # An object may look like a model or a scheduler, and the other way round.
    others = (contents.match(kind, part.name, alone=False) for kind in ("object", "model", "lr_scheduler"))
    items = [contents.items[name] for name in others if name is not None]
    return next((item for item in items if item.value is not None and part.kind in ("object", "lr_scheduler")), None)


def _restore(call: Call, contents: Contents, part: Part, item: Item, strict: bool) -> Restore:
    if part.kind == "model" and item.tensors is not None:
        return restore_model(call.model(part.value), item.tensors, strict=strict)[0]
    if part.kind == "optimizer" and item.tensors is not None:
        return restore_optimizer(call.optimizer(part.value), item.tensors)
    if part.kind == "lr_scheduler":
        return prepare_scheduler(part.value, contents.path, contents.identity, None, read_tree(item.value))
    return Restore(part.name, apply=partial(part.value.load_state_dict, read_tree(item.value)))
