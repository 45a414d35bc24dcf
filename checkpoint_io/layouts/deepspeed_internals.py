"""Where a DeepSpeed engine keeps weights and optimizer state: the private names that checkpoints rely on.

tests/checkpoint_io/test_own_deepspeed.py checks what comes of them. Nothing here imports DeepSpeed.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from booster.checkpoint_io.core.torch_internals import is_instance
from booster.checkpoint_io.errors import CheckpointError

OLDEST, TOO_NEW = (0, 20, 3), (0, 21)
"""The versions whose private names are known. pyproject.toml has the same bounds."""

INSTALL = 'Run: pip install "booster-train[deepspeed]"'

_ENGINE_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def version_problem() -> str | None:
    version = metadata.version("deepspeed")
    numbers = tuple(int(part) for part in version.partition("+")[0].split(".") if part.isdigit())
    if OLDEST <= numbers < TOO_NEW:
        return None
    known = " to before ".join(".".join(map(str, bound)) for bound in (OLDEST, TOO_NEW))
    return f"Booster knows where DeepSpeed {known} keeps its state, but {version} is installed. {INSTALL}"


def is_engine(value: object) -> bool:
    return is_instance(value, "deepspeed.runtime.engine", "DeepSpeedEngine")


def is_optimizer(value: object) -> bool:
    """Whether it is one of the wrappers that keep fp32 master weights. They are not torch optimizers."""
    return is_instance(value, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")


def optimizer_of(engine: Any) -> Any:
    """None if the engine trains nothing. Stage 3 then keeps the object that gathers parameters in that place."""
    optimizer = engine.optimizer
    return optimizer if is_optimizer(optimizer) or isinstance(optimizer, torch.optim.Optimizer) else None


def is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_id")


def shape_of(parameter: Any) -> tuple[int, ...]:
    return tuple(parameter.ds_shape if is_partitioned(parameter) else parameter.shape)


def find_optimizer(parameters: Iterable[Any], known: Sequence[Any]) -> Any:
    """The DeepSpeed optimizer that has the master weights of these parameters, or None if they have none."""
    parameters = list(parameters)
    linked = (getattr(each, name, None) for each in parameters for name in ("_z3_optimizer", "_zero_optimizer"))
    found = next(filter(None, linked), None)
    found = found or next((each for each in known if not master_ranges(each).keys().isdisjoint(parameters)), None)
    if found is None and any(hasattr(each, "_hp_mapping") for each in parameters):
        raise CheckpointError("DeepSpeed keeps this model's fp32 weights in its engine. Pass the engine instead.")
    return found


class Range(NamedTuple):
    """Elements `start` to `start + count` of a flattened parameter, at position `at` of a flat fp32 partition."""

    flat: torch.Tensor
    at: int
    start: int
    count: int  # type: ignore[assignment]

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.detach().view(-1)[self.at : self.at + self.count]


def stage3_range(parameter: Any) -> tuple[int, int]:
    """The first of a flattened parameter's elements that this rank keeps, and their number without the padding."""
    share = parameter.ds_tensor.ds_numel
    start = min(share * dist.get_rank(parameter.ds_process_group), parameter.ds_numel)
    return start, min(share, parameter.ds_numel - start)


def stage3_values(parameter: Any) -> tuple[int, torch.Tensor]:
    """The start of this rank's range of a parameter, and the values there that the model computes with."""
    if hasattr(parameter.ds_tensor, "ds_quant_scale") or parameter.ds_tensor.final_location == "nvme":
        raise _unsupported("quantized or NVMe-offloaded parameters")
    start, count = stage3_range(parameter)
    return start, parameter.ds_tensor.detach()[:count]


def master_ranges(optimizer: Any) -> dict[torch.Tensor, Range]:
    """The range of each trained parameter. It is empty where this rank keeps none of it."""
    return {parameter: span for group in master_groups(optimizer) for parameter, span in group.items()}


def master_groups(optimizer: Any) -> list[dict[torch.Tensor, Range]]:
    """Likewise, for each of the inner optimizer's parameter groups."""
    kind = type(optimizer).__name__
    if kind == "DeepSpeedZeroOptimizer_Stage3":
        return _stage3_groups(optimizer)
    if kind == "DeepSpeedZeroOptimizer":
        ranks = map(dist.get_rank, optimizer.real_dp_process_group)
        columns = optimizer.round_robin_bit16_groups, ranks, optimizer.round_robin_bit16_offsets
        return list(map(_flat_ranges, optimizer.single_partition_of_fp32_groups, *columns))
    if kind == "BF16_Optimizer":
        ranks = map(dist.get_rank, optimizer.real_dp_process_group)
        return list(map(_flat_ranges, optimizer.fp32_groups_flat_partition, optimizer.bf16_groups, ranks))
    if kind == "FP16_Optimizer":
        return list(map(_flat_ranges, optimizer.fp32_groups_flat, optimizer.fp16_groups))
    if kind == "FP16_UnfusedOptimizer":
        return [
            {half: Range(master, 0, 0, master.numel()) for half, master in zip(halves, masters, strict=True)}
            for halves, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True)
        ]
    raise _unsupported(kind)


def _flat_ranges(
    flat: torch.Tensor, parameters: Sequence[torch.Tensor], rank: int = 0, offsets: Sequence[int] | None = None
) -> dict[torch.Tensor, Range]:
    """The parameters lie end to end unless `offsets` say otherwise, and `flat` is this rank's share of them all."""
    first, ranges = flat.numel() * rank, {}
    starts = offsets or accumulate((parameter.numel() for parameter in parameters), initial=0)
    for parameter, offset in zip(parameters, starts, strict=False):
        low, high = max(offset, first), min(offset + parameter.numel(), first + flat.numel())
        ranges[parameter] = Range(flat, low - first, low - offset, high - low) if low < high else Range(flat, 0, 0, 0)
    return ranges


def _stage3_groups(optimizer: Any) -> list[dict[torch.Tensor, Range]]:
    groups: list[dict[torch.Tensor, Range]] = [{} for _ in optimizer.optimizer.param_groups]
    for parameter in (parameter for sub_group in optimizer.fp16_groups for parameter in sub_group):
        number, at, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
        flat = optimizer.fp32_partitioned_groups_flat[number]
        groups[optimizer.sub_group_to_group_id[number]][parameter] = Range(flat, at, *stage3_range(parameter))
    return groups


def check_supported(engine: Any, optimizer: Any) -> None:
    """Either may be None."""
    if problem := version_problem():
        raise CheckpointError(problem)
    features = {
        "NVMe offload": getattr(optimizer, "swap_optimizer", False),
        "partial offload": hasattr(optimizer, "backup_optimizer"),
        "Muon": any(group.get("use_muon") for group in getattr(optimizer, "param_groups", ())),
        "mixture-of-experts layers": any(getattr(each, "has_moe_layers", False) for each in (engine, optimizer)),
        "pipeline engine": engine is not None and engine.pipeline_parallelism,
        "tensor parallelism": engine is not None and max(engine.mp_world_size, engine.autotp_size()) > 1,
    }
    if feature := next((name for name, used in features.items() if used), None):
        raise _unsupported(feature)


def _unsupported(feature: str) -> CheckpointError:
    return CheckpointError(
        f"Booster cannot tell where the state lies under DeepSpeed's {feature}. Use the engine's own save_checkpoint() "
        "and load_checkpoint(), or turn that feature off."
    )


@contextmanager
def changing_partitions(module: nn.Module, optimizer: Any) -> Iterator[None]:
    """Around a change to the ranks' ranges of the working weights, so that all ranks then see it. All must call it."""
    if hasattr(optimizer, "checkpoint_event_epilogue"):
        optimizer.checkpoint_event_prologue()
        yield
        optimizer.checkpoint_event_epilogue()
        return
    yield
    if hasattr(optimizer, "update_lp_params"):
        optimizer.update_lp_params()
    parameters: Iterable[Any] = module.parameters()
    for parameter in parameters:
        if is_partitioned(parameter) and parameter.ds_status.name == "AVAILABLE":
            parameter.partition()
            parameter.all_gather()


def state_was_replaced(optimizer: Any) -> None:
    """Let DeepSpeed's own getters see the inner optimizer's new flat tensors."""
    if hasattr(optimizer, "_hp_optimizer_states_linked"):
        optimizer._hp_optimizer_states_linked = False
        optimizer._lazy_init_hp_params_optimizer_state()


def read_counters(engine: Any, optimizer: Any) -> dict[str, dict[str, Any]]:
    """The engine's counts of steps and the state of the loss scale."""
    counters = {
        part: {name: getattr(owner, name) for name in names if hasattr(owner, name)}
        for part, owner, names in _counter_owners(engine, optimizer)
    }
    if scaler := getattr(optimizer, "torch_autocast_gradscaler", None):
        counters["autocast"] = scaler.state_dict()
    return counters


def write_counters(engine: Any, optimizer: Any, counters: dict[str, dict[str, Any]]) -> None:
    for part, owner, names in _counter_owners(engine, optimizer):
        for name in counters.get(part, {}).keys() & names:
            setattr(owner, name, counters[part][name])
    if (scaler := getattr(optimizer, "torch_autocast_gradscaler", None)) and counters.get("autocast"):
        scaler.load_state_dict(counters["autocast"])


def _counter_owners(engine: Any, optimizer: Any) -> list[tuple[str, Any, tuple[str, ...]]]:
    """A static loss scale is a setting of the script's, so only a dynamic one is listed."""
    owners: list[tuple[str, Any, tuple[str, ...]]] = [("engine", engine, _ENGINE_COUNTERS)] if engine else []
    scaler = getattr(optimizer, "loss_scale_config", None) or getattr(optimizer, "loss_scaler", None)
    if getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False):
        owners.append(("loss_scale", scaler, _SCALER_FIELDS))
    return owners
