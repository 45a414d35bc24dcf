"""Nested values from other libraries' files, with a `StoredTensor` in place of each tensor until it is read."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from booster.checkpoint_io.formats.json_codec import MAX_DEPTH
from booster.checkpoint_io.formats.safe_pickle import ObjectStub
from booster.checkpoint_io.formats.stored import StoredTensor, read_box


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy in plain containers, with a function applied to the leaves."""
    done: dict[int, tuple[Any, Any]] = {}  # A small pickle can refer to one container very many times.

    def visit(value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"nested over {MAX_DEPTH} levels deep")
        if id(value) not in done:
            if isinstance(value, ObjectStub):
                result = visit(value.simplified(), depth + 1)
            elif isinstance(value, Mapping) and not isinstance(value, Counter):
                result = {key: visit(item, depth + 1) for key, item in value.items()}
            elif type(value) in (list, tuple):
                result = type(value)(visit(item, depth + 1) for item in value)
            else:
                return function(value)
            done[id(value)] = value, result
        return done[id(value)][1]

    return visit(tree, 0)


def read_tree(tree: Any) -> Any:
    return map_tree(lambda leaf: read_box(leaf) if isinstance(leaf, StoredTensor) else leaf, tree)


def stored_in(tree: Any) -> list[StoredTensor]:
    leaves: list[Any] = []
    map_tree(leaves.append, tree)
    return [leaf for leaf in leaves if isinstance(leaf, StoredTensor)]
