"""Nested values from other libraries' files, with a `StoredTensor` in place of each tensor until it is read."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

from booster.checkpoint_io.formats.json_codec import MAX_DEPTH
from booster.checkpoint_io.formats.safe_pickle import ObjectStub
from booster.checkpoint_io.formats.stored import StoredTensor, read_box

_MAX_REPEATS = 10_000_000
"""The most values that a tree may gain by listing containers more than once. Whatever walks it meets them all."""


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy in plain containers, with a function applied to the leaves."""
    done: dict[int, tuple[Any, Any, int]] = {}  # A small pickle can refer to one container very many times.
    visits = written_out = 0

    def visit(value: Any, depth: int) -> Any:
        nonlocal visits, written_out
        visits, written_out = visits + 1, written_out + 1
        if depth > MAX_DEPTH:
            raise ValueError(f"nested over {MAX_DEPTH} levels deep")
        if id(value) in done:
            written_out += done[id(value)][2]
            if written_out - visits > _MAX_REPEATS:
                raise ValueError(
                    f"its containers refer to each other so often that they hold over {_MAX_REPEATS} values"
                )
        else:
            before = written_out
            if isinstance(value, ObjectStub):
                result = visit(value.simplified(), depth + 1)
            elif isinstance(value, Mapping) and not isinstance(value, Counter):
                result = {key: visit(item, depth + 1) for key, item in value.items()}
            elif type(value) in (list, tuple):
                result = type(value)(visit(item, depth + 1) for item in value)
            elif type(value) is deque:
                result = deque((visit(item, depth + 1) for item in value), value.maxlen)
            else:
                return function(value)
            done[id(value)] = value, result, written_out - before
        return done[id(value)][1]

    return visit(tree, 0)


def read_tree(tree: Any) -> Any:
    return map_tree(lambda leaf: read_box(leaf) if isinstance(leaf, StoredTensor) else leaf, tree)


def stored_in(tree: Any) -> list[StoredTensor]:
    leaves: list[Any] = []
    map_tree(leaves.append, tree)
    return [leaf for leaf in leaves if isinstance(leaf, StoredTensor)]
