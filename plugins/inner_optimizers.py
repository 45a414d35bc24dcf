"""Optimizers that wrap others, such as Lookahead."""

from collections import defaultdict
from typing import Any

from torch.optim import Optimizer


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, followed by those that it holds in attributes, directly or in a list, tuple or dict."""
    found = [optimizer]
    for each in found:
        for value in (value for name, value in vars(each).items() if name != "state"):
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            found += [item for item in items if isinstance(item, Optimizer) and item not in found]
    return found


def holders_of(optimizer: Optimizer, attribute: str) -> list[Optimizer]:
    """Those that store an attribute themselves, rather than forward it."""
    return [each for each in with_inner(optimizer) if attribute in vars(each)]


def has_one_state(optimizer: Optimizer) -> bool:
    return len({id(each.state) for each in holders_of(optimizer, "state")}) < 2


def share_state(optimizer: Optimizer) -> None:
    """Give all of them one `state`, so that sharding and checkpoints, which see only the outer one's, cover it all."""
    if has_one_state(optimizer):
        return
    holders = holders_of(optimizer, "state")
    merged: dict[Any, Any] = defaultdict(dict)
    for each in holders:
        for key, value in each.state.items():
            merged[key] = merged[key] | value if isinstance(value, dict) else value
    for each in holders:
        each.state = merged  # type: ignore[assignment]
