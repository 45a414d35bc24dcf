"""Which modules tensor parallelism splits, and whether it can."""

from math import gcd
from typing import NamedTuple

from torch import nn

from booster.checkpoint_io.errors import join_truncated
from booster.plugins import huggingface
from booster.plugins.groups import ParallelGroup
from booster.plugins.hybrid.mesh import divisors
from booster.plugins.hybrid.policy import Policy, select
from booster.plugins.hybrid.shard_spec import DimRanges, ShardSpecs


class Style(NamedTuple):
    kind: str
    """"column" splits the outputs, "row" the inputs and "embedding" the vocabulary. "heads" is applied to split
    activations but is whole itself."""
    whole_outside: bool = False
    """The side that is split is whole for the rest of the model."""
    packed: int = 1


_STYLES = {
    "colwise": Style("column"),
    "packed_colwise": Style("column", packed=2),
    "colwise_gather_output": Style("column", whole_outside=True),
    "rowwise": Style("row"),
    "rowwise_split_input": Style("row", whole_outside=True),
    "embedding_rowwise": Style("embedding", whole_outside=True),
    "replicated_with_grad_allreduce": Style("heads", whole_outside=True),
}


def weight_dim(module: nn.Module, style: Style) -> int:
    """GPT-2's Conv1D keeps its weight transposed."""
    return int((style.kind == "row") != huggingface.is_transposed_linear(module))


def _parse(text: str, name: str, module: nn.Module) -> Style:
    base, _, count = text.partition(":")
    if base not in _STYLES or (count and not (base == "packed_colwise" and count.isdigit() and int(count))):
        raise ValueError(
            f"'{name}' has the tensor-parallel style {text!r}. Pass a policy with: {join_truncated(_STYLES)}."
        )
    style = _STYLES[base]._replace(packed=int(count)) if count else _STYLES[base]
    linear = type(module).forward is nn.Linear.forward or huggingface.is_transposed_linear(module)
    embedding = isinstance(module, nn.Embedding) and module.max_norm is None and not module.sparse
    plain = {name for name, _ in module.named_parameters()} in ({"weight"}, {"weight", "bias"})
    if style.kind != "heads" and not (plain and (embedding if style.kind == "embedding" else linear)):
        kind = "nn.Embedding" if style.kind == "embedding" else "nn.Linear"
        raise ValueError(
            f"'{name}' is a {type(module).__name__} from {type(module).__module__}, and the style {text!r} splits "
            f"only a plain {kind}. Leave it out of the policy, or use pp_size or zero_stage instead, as LoRA needs."
        )
    return style


class TensorPlan:
    def __init__(self, root: nn.Module, policy: Policy, peers: ParallelGroup, specs: ShardSpecs) -> None:
        self._root, self._peers, self._specs = root, peers, specs
        self._names = {module: name for name, module in root.named_modules()}
        self.styles = {
            module: _parse(text, name, module)
            for pattern, text in policy.tensor.items()
            for name, module in select(root, pattern).items()
        }
        if not self.styles:
            raise ValueError(
                f"tp_size={peers.size} needs to know which layers of a {type(root).__name__} to split. Pass "
                "custom_policy=Policy(tensor=...)."
            )
        self.divided = [
            (module, attribute)
            for owner, _, attribute in (path.rpartition(".") for path in policy.divide)
            for module in select(root, owner).values()
        ]
        self._follow_ties()
        self._check_sizes()
        for module, style in self.styles.items():
            self._mark(module, style)

    def _follow_ties(self) -> None:
        """An embedding and the output layer that shares its weight are split alike."""
        split = {m.get_parameter("weight") for m, s in self.styles.items() if s.kind != "heads"}
        for module, name in self._names.items():
            if module not in self.styles and getattr(module, "weight", None) in split:
                text = "embedding_rowwise" if isinstance(module, nn.Embedding) else "colwise_gather_output"
                self.styles[module] = _parse(text, name, module)

    def _check_sizes(self) -> None:
        ranks, counts = self._peers.size, dict[str, int]()
        if any(not style.whole_outside for style in self.styles.values()):
            counts |= huggingface.head_counts(self._root)
        for module, attribute in self.divided:
            if not isinstance(value := getattr(module, attribute, None), int):
                raise ValueError(f"The policy divides '{self._names[module]}.{attribute}', which is not an integer.")
            counts[f"'{self._names[module]}.{attribute}'"] = value
        for module, style in self.styles.items():
            if style.kind != "heads":
                name, size = self._names[module], module.get_parameter("weight").shape[weight_dim(module, style)]
                if size % style.packed:
                    raise ValueError(f"'{name}' has {size} outputs, which are not {style.packed} equal parts.")
                if not style.whole_outside:
                    counts[f"the width of '{name}'"] = size // style.packed
                elif -(-size // ranks) * (ranks - 1) >= size:
                    raise ValueError(
                        f"'{name}' is only {size} wide, too little for tp_size={ranks}. Use a smaller one."
                    )
        if odd := next((what for what, count in counts.items() if count % ranks), None):
            raise ValueError(
                f"tp_size={ranks} does not divide {odd}, which is {counts[odd]}. This model works with a tp_size of "
                f"{divisors(gcd(*counts.values()))}."
            )

    def _mark(self, module: nn.Module, style: Style) -> None:
        for name, parameter in module.named_parameters():
            spec = self._specs[parameter]
            if style.kind == "heads":
                spec.factor = self._peers.size
            elif name == "weight" or style.kind == "column":
                dim = weight_dim(module, style) if name == "weight" else 0
                cut = DimRanges.chunk(dim, parameter.shape[dim], self._peers, style.packed)
                if spec.cut not in (None, cut) or spec.data is None:
                    raise ValueError(f"The policy splits '{self._names[module]}.{name}' in two ways. Keep one.")
                spec.cut, spec.tensor_replicas = cut, False

    def split_modules(self) -> list[nn.Module]:
        """The modules whose inputs or outputs are split: the layers themselves, and the activations beside them."""
        split = [module for module, style in self.styles.items() if style.kind == "heads" or not style.whole_outside]
        parents = [module for module in self._names if any(child in split for child in module.children())]
        return split + [child for parent in parents for child in parent.children() if not list(child.parameters())]

    def split_sequences(self, layers: list[nn.Module]) -> list[nn.Module]:
        """Let the layers work on a part of each sequence. Returns their modules that need all of it."""
        inside = [module for layer in layers for module in layer.modules()]
        parents = [m for m in inside if any(self.styles.get(c, Style("")).kind == "column" for c in m.children())]
        odd = [
            m for m in inside if m in self.styles and self.styles[m].kind != "heads" and self.styles[m].whole_outside
        ]
        for parent in parents:
            owners = (m for m in parent.modules() if next(m.parameters(recurse=False), None) is not None)
            odd += [parent] * (parent in layers or any(owner not in self.styles for owner in owners))
        if odd or not parents:
            raise ValueError(
                "Sequence parallelism needs layers whose attention and feed-forward parts are submodules, with all "
                f"their weights 'colwise' or 'rowwise'. '{self._names[(odd or layers)[0]]}' is not. Turn it off."
            )
        for parameter in (parameter for layer in layers for parameter in layer.parameters()):
            if self._specs[parameter].tensor_replicas:
                self._specs[parameter].factor = self._peers.size
        return parents
