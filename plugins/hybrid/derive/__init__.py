"""Finding a policy from a model's structure. It needs no process group, no device and no weights."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.plugins import huggingface
from booster.plugins.hybrid.derive.check import check_sequences, check_tensor
from booster.plugins.hybrid.derive.fused_experts import check_experts
from booster.plugins.hybrid.derive.layers import derive_stages
from booster.plugins.hybrid.derive.regions import derive_tensor
from booster.plugins.hybrid.derive.trace import Trace, Untraceable, trace_model
from booster.plugins.hybrid.derive.twin import layer_lists
from booster.plugins.hybrid.isolation import isolated
from booster.plugins.hybrid.policy import Policy, is_within, joined, matching, select
from booster.plugins.hybrid.styles import parse_style
from booster.plugins.hybrid.tensor_plan import require_divisible


def find_policy(
    root: nn.Module, tp_size: int = 2, *, pipeline: bool = True, sequences: bool = False, ep_size: int = 1
) -> Policy:
    """How to split a model. A field stays empty where nothing is known, or where the arguments do not need it.

    It raises `ValueError` for a transformers model that cannot be split in one of the ways asked for.
    """
    if type(root).forward is nn.Sequential.forward:
        return Policy(tensor=dict(_linear_members(root, "")), layers="")
    if (prefix := _only_pretrained(root)) is None:
        return Policy()
    return isolated(lambda: _derive(root, prefix, tp_size, pipeline, sequences, ep_size))


def check_policy(root: nn.Module, policy: Policy, tp_size: int) -> None:
    """Raise `ValueError` if a tensor-parallel policy changes what a transformers model computes."""
    if (prefix := _only_pretrained(root)) is None:
        return
    shard = {
        joined(name, path.rpartition(".")[2]): dim
        for path, dim in policy.shard.items()
        for name in select(root, path.rpartition(".")[0])
    }
    divide = [
        joined(name, path.rpartition(".")[2])
        for path in policy.divide
        for name in select(root, path.rpartition(".")[0])
    ]
    tensor = {name: style for pattern, style in policy.tensor.items() for name in select(root, pattern)}

    def check() -> None:
        try:
            traces = trace_model(root, prefix)
        except Untraceable:
            traces = []
        if any(not parse_style(style, name).whole_outside for name, style in tensor.items()) and not traces:
            require_divisible(huggingface.head_counts(root), tp_size)
        _require_same(traces, Policy(tensor=tensor, divide=divide, shard=shard), tp_size)

    isolated(check)


def _only_pretrained(root: nn.Module) -> str | None:
    """The name of the transformers model that contains all others."""
    models = [name for name, module in root.named_modules() if is_pretrained(module)]
    return models[0] if models and all(is_within(name, models[0]) for name in models) else None


def _linear_members(sequence: nn.Module, prefix: str) -> Iterator[tuple[str, str]]:
    for name, member in sequence.named_children():
        if type(member) is nn.Linear and member.out_features >= 64:  # a smaller one is not worth a collective
            yield prefix + name, "colwise_gather_output"
        elif type(member).forward is nn.Sequential.forward:
            yield from _linear_members(member, f"{prefix}{name}.")


def _derive(root: nn.Module, prefix: str, tp_size: int, pipeline: bool, sequences: bool, ep_size: int) -> Policy:
    model = root.get_submodule(prefix)
    lists = layer_lists(model, prefix)
    policy = Policy(
        layers=max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()), default=None),
        experts=[name for name, module in model.named_modules(prefix=prefix) if huggingface.is_experts(name, module)],
    )
    if tp_size == 1 and not pipeline:
        return policy
    if huggingface.parallel_plans(model)[0]:
        _require_whole_heads(model, tp_size)
    try:
        traces = trace_model(root, prefix)
    except Untraceable as error:
        return _published(model, prefix, policy, tp_size, pipeline, str(error))
    if pipeline:
        stages = derive_stages(traces[0])
        policy = replace(policy, layers=stages.layers, first=stages.first, carried=stages.carried, last=stages.last)
    if tp_size > 1:
        split = derive_tensor(traces, tp_size, ep_size == 1)
        policy = replace(policy, tensor=split.tensor, divide=split.divide, shard=split.shard)
        _require_same(traces, policy, tp_size)
    if sequences and (problem := check_sequences(traces, policy)):
        raise ValueError(f"Sequence parallelism does not work with a {type(model).__name__}: {problem}. Turn it off.")
    return policy


def _require_whole_heads(model: nn.Module, tp_size: int) -> None:
    """A single head of keys and values is no obstacle, as all ranks can share it."""
    require_divisible({name: count for name, count in huggingface.head_counts(model).items() if count > 1}, tp_size)


def _require_same(traces: list[Trace], policy: Policy, tp_size: int) -> None:
    for trace in traces:
        if problem := check_tensor(trace, policy, tp_size) or check_experts(trace, policy, tp_size):
            raise ValueError(
                f"With this policy and tp_size={tp_size}, the model would not compute what it does unsplit: {problem}. "
                "Correct the policy, or use pp_size or zero_stage instead."
            )


def _published(model: nn.Module, prefix: str, policy: Policy, tp_size: int, pipeline: bool, why: str) -> Policy:
    """For a model that cannot be traced, the plans that its authors have given it."""
    styles, stages = huggingface.parallel_plans(model)
    styles = {name: style for name, style in styles.items() if matching(model, name)}
    stages = {name: inputs for name, inputs in stages.items() if matching(model, name)}
    lists = [name for name in stages if any(isinstance(m, nn.ModuleList) for m in matching(model, name).values())]
    if (tp_size > 1 and not styles) or (pipeline and len(lists) != 1):
        raise ValueError(
            f"Booster finds out how to split a model by running it on made-up inputs, and a {type(model).__name__} "
            f"does not run on them ({why}). Pass custom_policy=Policy(...), or use zero_stage instead."
        )
    require_divisible(huggingface.head_counts(model), tp_size)
    names, base = {module: name for name, module in model.named_modules()}, huggingface.base_model(model)
    if type(embedding := huggingface.input_embedding(model)) is nn.Embedding:
        styles[names[embedding]] = "embedding_rowwise"
    first = [name for name, inputs in stages.items() if "input_ids" in inputs]
    heads = [name for name, child in model.named_children() if base is not model and child is not base]
    return replace(
        policy,
        tensor={joined(prefix, name): style for name, style in styles.items()},
        layers=joined(prefix, lists[0]) if len(lists) == 1 else policy.layers,
        first=[joined(prefix, name) for name in first],
        last=[joined(prefix, name) for name in dict.fromkeys([*stages, *heads]) if name not in (*first, *lists)],
    )
