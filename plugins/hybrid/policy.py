"""Policies: how a model may be split. They are found for transformers models and `nn.Sequential`."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.plugins import huggingface


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Modules are named as in `named_modules()`, and `*` stands for any one part of a name."""

    tensor: Mapping[str, str] = field(default_factory=dict)
    """For `tp_size`: a style for each Linear or Embedding to split. docs/models.md lists the styles."""
    divide: Sequence[str] = ()
    """Integer attributes to divide by `tp_size`, such as "blocks.*.attention.heads"."""
    layers: str | None = None
    """For `pp_size`: the list of layers that the model calls in turn, each on the output of the one before."""
    first: Sequence[str] = ()
    """What runs only before the layers, and so belongs to the first stage."""
    last: Sequence[str] = ()
    """What runs only after them. Parameters of anything else are kept on every stage."""
    experts: Sequence[str] = ()
    """For `ep_size`: the modules that are called as `experts(tokens, indices, weights)`."""

    def __post_init__(self) -> None:
        for name in ("divide", "first", "last", "experts"):
            if isinstance(value := getattr(self, name), str):
                object.__setattr__(self, name, [value])


def matching(root: nn.Module, pattern: str) -> dict[str, nn.Module]:
    expression = re.compile(re.escape(pattern).replace(r"\*", r"[^.]+"))
    return {name: module for name, module in root.named_modules() if expression.fullmatch(name)}


def select(root: nn.Module, pattern: str) -> dict[str, nn.Module]:
    if not (found := matching(root, pattern)):
        raise ValueError(f"The policy names '{pattern}', but the model has no such module. See model.named_modules().")
    return found


def find_policy(root: nn.Module) -> Policy:
    """What is known of the model. A field stays empty where nothing is."""
    if type(root).forward is nn.Sequential.forward:
        return Policy(tensor=dict(_linear_members(root, "")), layers="")
    models = {name: module for name, module in root.named_modules() if is_pretrained(module)}
    outermost = [name for name in models if not any(other != name and _within(name, other) for other in models)]
    return _prefixed(_of_pretrained(models[outermost[0]]), outermost[0]) if len(outermost) == 1 else Policy()


def _within(name: str, parent: str) -> bool:
    return not parent or f"{name}.".startswith(f"{parent}.")


def _linear_members(sequence: nn.Module, prefix: str) -> Iterator[tuple[str, str]]:
    for name, member in sequence.named_children():
        if type(member) is nn.Linear and member.out_features >= 64:  # a smaller one is not worth a collective
            yield prefix + name, "colwise_gather_output"
        elif type(member).forward is nn.Sequential.forward:
            yield from _linear_members(member, f"{prefix}{name}.")


_WITHOUT_PLANS = {
    "GPT2Model": Policy(
        tensor={
            "h.*.attn.c_attn": "packed_colwise:3",
            "h.*.attn.c_proj": "rowwise",
            "h.*.mlp.c_fc": "colwise",
            "h.*.mlp.c_proj": "rowwise",
        },
        divide=["h.*.attn.num_heads", "h.*.attn.split_size"],
        layers="h",
        first=["wte", "wpe"],
        last=["ln_f"],
    ),
    "BertModel": Policy(
        tensor={
            **{f"encoder.layer.*.attention.self.{name}": "colwise" for name in ("query", "key", "value")},
            "encoder.layer.*.attention.output.dense": "rowwise",
            "encoder.layer.*.intermediate.dense": "colwise",
            "encoder.layer.*.output.dense": "rowwise",
        },
        layers="encoder.layer",
        first=["embeddings"],
        last=["pooler"],
    ),
}


def _of_pretrained(model: nn.Module) -> Policy:
    names = {module: name for name, module in model.named_modules()}
    base, embedding = huggingface.base_model(model), huggingface.input_embedding(model)
    tensor, stages = huggingface.parallel_plans(model)
    policy = _prefixed(_WITHOUT_PLANS.get(type(base).__name__, Policy()), names[base])
    lists = [name for name in stages if any(isinstance(m, nn.ModuleList) for m in matching(model, name).values())]
    if policy.layers is None and len(lists) == 1:
        first = [name for name, inputs in stages.items() if "input_ids" in inputs]
        policy = replace(policy, layers=lists[0], first=first, last=[n for n in stages if n not in (*first, *lists)])
    heads = [name for name, child in model.named_children() if base is not model and child is not base]
    if tensor := {key: style for key, style in {**tensor, **policy.tensor}.items() if matching(model, key)}:
        tensor |= {names[embedding]: "embedding_rowwise"} if type(embedding) is nn.Embedding else {}
    last = [name for name in dict.fromkeys([*policy.last, *heads]) if matching(model, name)]
    experts = [name for module, name in names.items() if _is_experts(name, module)]
    return replace(policy, tensor=tensor, last=last, experts=experts)


def _is_experts(name: str, module: nn.Module) -> bool:
    takes_choices = len(inspect.signature(module.forward).parameters) == 3
    return name.endswith(".experts") and hasattr(module, "num_experts") and takes_choices


def _prefixed(policy: Policy, prefix: str) -> Policy:
    def full(name: str) -> str:
        return ".".join(filter(None, [prefix, name]))

    return Policy(
        tensor={full(name): style for name, style in policy.tensor.items()},
        divide=list(map(full, policy.divide)),
        layers=policy.layers and full(policy.layers),
        first=list(map(full, policy.first)),
        last=list(map(full, policy.last)),
        experts=list(map(full, policy.experts)),
    )
