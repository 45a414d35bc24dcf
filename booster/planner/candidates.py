"""The plugin strings that are worth a row in the table."""

from collections.abc import Iterator

from booster.planner.layout import Split
from booster.planner.workload import Workload

RECOMPUTE = "activation_checkpointing"


def with_options(plugin: str, *options: str) -> str:
    return plugin + ("," if ":" in plugin else ":") * bool(options) + ",".join(options)


def _divisors(number: int) -> list[int]:
    return [each for each in range(2, number + 1) if number % each == 0]


def _allows(workload: Workload, split: Split) -> bool:
    try:
        workload.splitting(split)
    except ValueError:
        return False
    return True


def _count_layers(workload: Workload) -> int:
    try:
        return len(workload.layers())
    except ValueError:
        return 0


def candidates(workload: Workload, devices: int, devices_per_host: int) -> Iterator[list[str]]:
    """Each row's variants, from the fastest to the one that needs the least memory. The simplest rows come first."""
    names = ["ddp", "zero1", "zero2", "zero3"] if devices > 1 else ["single"]
    if devices > devices_per_host > 1:
        names.insert(-1, f"zero3:shard_size={devices_per_host}")
    for name in names:
        yield [name, with_options(name, RECOMPUTE)]
    if devices > 1:
        yield from _split_models(workload, devices, devices_per_host)
    for name in ("gemini:offload_optim_frac=1", "gemini:offload_optim_frac=1,offload_param_frac=1"):
        yield [name, with_options(name, RECOMPUTE)]


def _split_models(workload: Workload, devices: int, devices_per_host: int) -> Iterator[list[str]]:
    tp_sizes = [size for size in _divisors(devices_per_host) if _allows(workload, Split(tp_size=size))]
    ep_sizes = [size for size in _divisors(devices) if _allows(workload, Split(ep_size=size))]
    within_host = [size for size in ep_sizes if devices_per_host % size == 0]
    for size in dict.fromkeys([*within_host[-1:], *ep_sizes[-1:]]):
        yield _ladder(f"moe:ep_size={size}", devices)
    for size in tp_sizes:
        yield _ladder(f"hybrid:tp_size={size}", devices // size, *_tensor_savings(workload, size))
    for size in _context_sizes(workload, 1, devices_per_host)[-1:]:
        yield _ladder(f"hybrid:cp_size={size}", devices)
    for tp_size in tp_sizes[-1:]:  # This is for the longest sequences, so its variants divide them further and further.
        if sizes := _context_sizes(workload, tp_size, devices // tp_size):
            savings = ["zero_stage=3", *_tensor_savings(workload, tp_size), RECOMPUTE]
            yield [with_options(f"hybrid:tp_size={tp_size},cp_size={size}", *savings) for size in sizes]
    for tp_size in [1, *tp_sizes[-1:]]:
        # With fewer samples than stages, most stages would be idle at any time.
        most = min(workload.batch_size, _count_layers(workload)) if workload.batch_size > 1 else 1
        for size in [size for size in _divisors(devices // tp_size) if size <= most][-1:]:
            tensor = [f"tp_size={tp_size}"] * (tp_size > 1)
            name = with_options("hybrid", *tensor, f"pp_size={size}", "microbatch_size=1")
            yield _ladder(name, devices // (tp_size * size), *_tensor_savings(workload, tp_size))


def _context_sizes(workload: Workload, tp_size: int, ranks: int) -> list[int]:
    length = workload.batch["input_ids"].shape[-1] if workload.is_language_model else 0
    return [size for size in _divisors(ranks) if size <= length and _allows(workload, Split(tp_size, cp_size=size))]


def _tensor_savings(workload: Workload, tp_size: int) -> list[str]:
    has_sequences = tp_size > 1 and _allows(workload, Split(tp_size=tp_size, sequence_parallel=True))
    has_logits = tp_size > 1 and workload.is_language_model and _allows(workload, Split(tp_size, loss_parallel=True))
    return ["enable_sequence_parallelism"] * has_sequences + ["loss_parallel"] * has_logits


def _ladder(name: str, peers: int, *savings: str) -> list[str]:
    """Replicas first divide the optimizer's state and then everything. Computing blocks again comes last."""
    light, full = (["zero_stage=1"], ["zero_stage=3"]) if peers > 1 else ([], [])
    steps = [light, [*full, *savings], [*full, *savings, RECOMPUTE]]
    return list(dict.fromkeys(with_options(name, *options) for options in steps))
