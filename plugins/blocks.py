"""A model's blocks: the modules that are gathered, recomputed and compiled one at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from booster.checkpoint_io.errors import join_truncated
from booster.plugins import huggingface

MIN_BLOCK_ELEMENTS = 1 << 16
"""A smaller module would save less memory than its own collectives cost time."""

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(
    root: nn.Module, classes: Sequence[str | type[nn.Module]] | None, *, to_shard: bool = True
) -> dict[str, nn.Module]:
    """The outermost blocks, by name.

    For sharding, small ones are left to the root, and so are those that share a parameter with the rest of the model.
    """
    if classes is None:
        names = huggingface.block_class_names(root)
    else:
        given = [classes] if isinstance(classes, str | type) else classes
        names = {each if isinstance(each, str) else each.__name__ for each in given}
        present = {type(module).__name__ for module in root.modules()}
        if not names <= present:
            raise ValueError(
                f"block_classes names {join_truncated(sorted(names - present))}; the model has "
                f"{join_truncated(sorted(present))}."
            )
    by_size = classes is None and not names
    uses, smallest = _count_uses(root), MIN_BLOCK_ELEMENTS if to_shard else 1

    def walk(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            listed = isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS)
            chosen = type(child).__name__ in names or (
                by_size and listed and sum(p.numel() for p in child.parameters()) >= smallest
            )
            callable_ = type(child).forward is not nn.Module.forward
            shares = to_shard and any(uses[key] != count for key, count in _count_uses(child).items())
            if chosen and callable_ and not shares:
                yield path + name, child
            else:
                yield from walk(child, f"{path}{name}.")

    return dict(walk(root, ""))


def _count_uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
