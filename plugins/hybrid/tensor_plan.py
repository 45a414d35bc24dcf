"""Which modules tensor parallelism splits, and whether it can."""

from math import gcd

from torch import nn

from booster.plugins import huggingface, lora
from booster.plugins.groups import ParallelGroup, divisors
from booster.plugins.hybrid.policy import Policy, dim_and_parts, select
from booster.plugins.hybrid.shard_spec import DimRanges, ShardSpecs
from booster.plugins.hybrid.styles import (
    Style,
    is_plain_embedding,
    is_plain_linear,
    leaves_no_rank_empty,
    parse_style,
    weight_dim,
)


def require_divisible(counts: dict[str, int], ranks: int) -> None:
    if odd := next((what for what, count in counts.items() if count % ranks), None):
        raise ValueError(
            f"tp_size={ranks} does not divide {odd}, which is {counts[odd]}. This model works with a tp_size of "
            f"{divisors(gcd(*counts.values()))}."
        )


def split_size(module: nn.Module, style: Style) -> int:
    """The whole length of the dimension that a style splits."""
    base = lora.innermost(module)
    return base.get_parameter("weight").shape[weight_dim(base, style)]


def _style_for(text: str, name: str, module: nn.Module) -> Style:
    style, base = parse_style(text, name), lora.innermost(module)
    if style.kind in ("heads", "experts"):
        return style
    if not (is_plain_embedding if style.kind == "embedding" else is_plain_linear)(base):
        kind = "nn.Embedding" if style.kind == "embedding" else "nn.Linear"
        raise ValueError(
            f"'{name}' is a {type(base).__name__} from {type(base).__module__}, and the style {text!r} splits only a "
            f"plain {kind}. Leave it out of the policy, or use pp_size or zero_stage instead."
        )
    if not lora.can_split(module):
        raise ValueError(_other_adapter(name))
    return style


def _other_adapter(name: str) -> str:
    return (
        f"tp_size cannot split the adapter on '{name}'. It splits plain LoRA on Linears and on the vocabulary, but no "
        "variant such as DoRA. Use pp_size or zero_stage instead."
    )


class TensorPlan:
    def __init__(self, root: nn.Module, policy: Policy, peers: ParallelGroup, specs: ShardSpecs) -> None:
        self._root, self._peers, self._specs = root, peers, specs
        self._names = {module: name for name, module in root.named_modules()}
        self.styles = {
            each: _style_for(text, name, each)
            for pattern, text in policy.tensor.items()
            for name, module in select(root, pattern).items()
            for each in lora.saved_copies(module)
        }
        if not self.styles:
            raise ValueError(
                f"tp_size={peers.size} needs to know which layers of a {type(root).__name__} to split. Pass "
                "custom_policy=Policy(tensor=...)."
            )
        experts = [module for module, style in self.styles.items() if style.kind == "experts"]
        self.styles = {module: style for module, style in self.styles.items() if style.kind != "experts"}
        self.divided = [
            (each, attribute)
            for owner, _, attribute in (path.rpartition(".") for path in policy.divide)
            for module in select(root, owner).values()
            for each in lora.saved_copies(module)
        ]
        self._sharded = [
            (each, path.rpartition(".")[2], *dim_and_parts(cut))
            for path, cut in policy.shard.items()
            for module in select(root, path.rpartition(".")[0]).values()
            for each in lora.saved_copies(module)
        ]
        self._follow_ties()
        self._check_sizes()
        for module, style in self.styles.items():
            self._mark(module, style)
        for module, name, dim, parts in self._sharded:
            self._cut(module, module.get_parameter(name), dim, parts)
        self.experts = {
            module: [name for name, parameter in module.named_parameters() if specs[parameter].cut is None]
            for module in experts
        }
        """Each with its whole parameters. Those are biases, of which each rank adds a part to its outputs."""
        for module, names in self.experts.items():
            for name in names:
                specs[module.get_parameter(name)].factor = peers.size

    def _follow_ties(self) -> None:
        """An embedding and the output layer that shares its weight are split alike."""
        split = {lora.innermost(m).get_parameter("weight") for m, s in self.styles.items() if s.kind != "heads"}
        covered = {inner for module in self.styles for inner in module.modules()}
        for module, name in self._names.items():  # An adapter comes before the layer within it.
            base = lora.innermost(module)
            if (
                module not in covered
                and lora.saved_copies(module) == [module]
                and getattr(base, "weight", None) in split
            ):
                text = "embedding_rowwise" if isinstance(base, nn.Embedding) else "colwise_gather_output"
                self.styles[module] = _style_for(text, name, module)
                covered.update(module.modules())

    def _check_sizes(self) -> None:
        ranks, counts = self._peers.size, dict[str, int]()
        for module, attribute in self.divided:
            if not isinstance(value := getattr(module, attribute, None), int):
                raise ValueError(f"The policy divides '{self._names[module]}.{attribute}', which is not an integer.")
            counts[f"'{self._names[module]}.{attribute}'"] = value
        for module, key, dim, parts in self._sharded:
            if module is not lora.innermost(module):
                raise ValueError(_other_adapter(self._names[module]))
            parameter = dict(module.named_parameters(recurse=False)).get(key)
            if parameter is None or not 0 <= dim < parameter.ndim:
                raise ValueError(f"The policy shards '{self._names[module]}.{key}', but it has no dimension {dim}.")
            counts[f"the width of '{self._names[module]}.{key}'"] = parameter.shape[dim] // parts
        for module, style in self.styles.items():
            if style.kind != "heads":
                name, size = self._names[module], split_size(module, style)
                if size % style.packed:
                    raise ValueError(f"'{name}' has {size} outputs, which are not {style.packed} equal parts.")
                if not style.whole_outside:
                    counts[f"the width of '{name}'"] = size // style.packed
                elif not leaves_no_rank_empty(size, ranks):
                    raise ValueError(
                        f"'{name}' is only {size} wide, too little for tp_size={ranks}. Use a smaller one."
                    )
        if any(count % ranks for count in counts.values()):  # The sizes that the error offers must suit the heads too.
            require_divisible(counts | huggingface.head_counts(self._root), ranks)

    def _mark(self, module: nn.Module, style: Style) -> None:
        """LoRA's factor on the split side is split alike. Each rank has a term of the other one's gradient."""
        if style.kind == "heads":
            summed = list(module.parameters())
        else:
            base, (inputs, outputs) = lora.innermost(module), lora.factors(module)
            for name, parameter in base.named_parameters():
                if name == "weight" or style.kind == "column":
                    self._cut(module, parameter, weight_dim(base, style) if name == "weight" else 0, style.packed)
            split, summed, dim = (outputs, inputs, 0) if style.kind == "column" else (inputs, outputs, 1)
            for parameter in split:
                self._cut(module, parameter, dim, style.packed)
        for parameter in summed:
            self._specs[parameter].factor = self._peers.size

    def _cut(self, module: nn.Module, parameter: nn.Parameter, dim: int, packed: int = 1) -> None:
        spec, cut = self._specs[parameter], DimRanges.chunk(dim, parameter.shape[dim], self._peers, packed)
        if spec.cut not in (None, cut) or spec.data is None:
            name = next(name for name, each in module.named_parameters() if each is parameter)
            raise ValueError(f"The policy splits '{self._names[module]}.{name}' in two ways. Keep one.")
        spec.cut, spec.tensor_replicas = cut, False

    def split_modules(self) -> list[nn.Module]:
        """The modules whose inputs or outputs are split: the layers themselves, and the activations beside them."""
        split = dict.fromkeys(m for m, style in self.styles.items() if style.kind == "heads" or not style.whole_outside)
        parents = [module for module in self._names if any(child in split for child in module.children())]
        return [*split, *(child for parent in parents for child in parent.children() if not list(child.parameters()))]

    def split_sequences(self, layers: list[nn.Module]) -> list[nn.Module]:
        """Let the layers work on a part of each sequence. Returns their modules that need all of it."""
        inside = [module for layer in layers for module in layer.modules()]
        parents = [m for m in inside if any(self.styles.get(c, Style("")).kind == "column" for c in m.children())]
        odd = [
            m for m in inside if m in self.styles and self.styles[m].kind != "heads" and self.styles[m].whole_outside
        ]
        covered = {inner for module in self.styles for inner in module.modules()}
        for parent in parents:
            owners = (m for m in parent.modules() if next(m.parameters(recurse=False), None) is not None)
            odd += [parent] * (parent in layers or any(owner not in covered for owner in owners))
        if odd or not parents:
            raise ValueError(
                "Sequence parallelism needs layers whose attention and feed-forward parts are submodules, with all "
                f"their weights 'colwise' or 'rowwise'. '{self._names[(odd or layers)[0]]}' is not. Turn it off."
            )
        for parameter in (parameter for layer in layers for parameter in layer.parameters()):
            if self._specs[parameter].tensor_replicas:
                self._specs[parameter].factor = self._peers.size
        return parents
