"""The options of ColossalAI's plugins that Booster's do not have under the same name. docs/migrating.md lists them."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from booster.plugins import distributed

Rule = Callable[[str, Any, dict[str, Any]], None]
"""Given an option, its value and the other arguments, it changes those, warns or raises."""
T = TypeVar("T", bound=type)


def _always(name: str, value: Any, arguments: dict[str, Any]) -> None:
    """Booster does what the option asks for in any case."""


def _idle(**defaults: Any) -> dict[str, Rule]:
    """For speed, memory or logging alone."""

    def rule(name: str, value: Any, arguments: dict[str, Any]) -> None:
        if value != defaults[name]:
            warnings.warn(f"{name} has no effect under Booster. The results are the same.", stacklevel=3)

    return dict.fromkeys(defaults, rule)


def _only(fix: str, **defaults: Any) -> dict[str, Rule]:
    """Any other value would change the maths."""

    def rule(name: str, value: Any, arguments: dict[str, Any]) -> None:
        if value != defaults[name]:
            raise ValueError(f"{name}={value!r} is not supported. {fix}.")

    return dict.fromkeys(defaults, rule)


def _renamed(ours: str) -> Rule:
    def rule(name: str, value: Any, arguments: dict[str, Any]) -> None:
        if arguments.setdefault(ours, value) != value:
            raise ValueError(f"{name} is another name for {ours}. Pass only one.")

    return rule


def _fsdp_precision(name: str, value: Any, arguments: dict[str, Any]) -> None:
    if (dtype := getattr(value, "param_dtype", value)) is not None:
        _renamed("precision")(name, dtype, arguments)
    if any(getattr(value, field, None) not in (None, torch.float32) for field in ("reduce_dtype", "buffer_dtype")):
        warnings.warn("reduce_dtype and buffer_dtype have no effect: both stay in fp32.", stacklevel=3)


def _extra_dp(name: str, value: Any, arguments: dict[str, Any]) -> None:
    """ColossalAI counts the replicas, and Booster the ranks of each."""
    if value != 1:
        _shard_within(name, distributed.size() / value if isinstance(value, int) and value > 0 else 0, arguments)


def _sharding_strategy(name: str, value: Any, arguments: dict[str, Any]) -> None:
    strategy = str(getattr(value, "name", value)).upper()
    if "HYBRID_SHARD" in strategy and "shard_size" not in arguments:  # It shards within each host.
        per_host = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.accelerator.device_count() or distributed.size())
        _shard_within(name, min(per_host, distributed.size()), arguments)
    elif strategy not in ("NONE", "FULL_SHARD", "HYBRID_SHARD"):
        warnings.warn(f"{name} has no effect under Booster. The results are the same.", stacklevel=3)


def _shard_within(name: str, ranks: float, arguments: dict[str, Any]) -> None:
    if ranks < 1 or ranks % 1 or distributed.size() % ranks:
        warnings.warn(
            f"{name} has no effect, as it does not divide this job's {distributed.size()} ranks into equal groups.",
            stacklevel=4,
        )
    elif arguments.setdefault("shard_size", int(ranks)) != ranks:
        raise ValueError(f"{name} amounts to shard_size={int(ranks)}, not {arguments['shard_size']}. Pass only one.")


def _sequence_parallelism(theirs: dict[str, Any], arguments: dict[str, Any]) -> None:
    """ColossalAI's mode 'all_to_all' is context parallelism among `sp_size` further ranks."""
    mode, size = theirs.pop("sequence_parallelism_mode", None), theirs.pop("sp_size", None)
    enabled = arguments.get("enable_sequence_parallelism")
    if enabled and mode == "all_to_all":
        _renamed("cp_size")("sp_size", size or arguments.get("cp_size", 1), arguments)
        arguments["enable_sequence_parallelism"] = False
    elif enabled and mode not in (None, "split_gather", "ring"):
        raise ValueError(f"sequence_parallelism_mode={mode!r} is not supported. Use 'all_to_all' or 'split_gather'.")
    elif size not in (None, 1) and (size != arguments.get("tp_size") or not enabled):
        raise ValueError(
            f"sp_size={size!r} is not supported here: sequences are divided among the tp_size tensor peers. To divide "
            "them among further ranks, pass cp_size."
        )


_FP8 = _only("Booster has no fp8", fp8_communication=False, use_fp8=False)
_REDUCTION = _only("Gradients are reduced in their own type", communication_dtype=None)
_KERNELS = _idle(
    enable_flash_attention=False,
    enable_fused_normalization=False,
    enable_jit_fused=False,
    enable_all_optimization=False,
)

DDP = {**_idle(check_reduction=False), "fp8_communication": _FP8["fp8_communication"]}
ZERO = {
    **_idle(reduce_bucket_size_in_m=12, overlap_communication=True, overlap_allgather=False),
    "extra_dp_size": _extra_dp,
    **_idle(verbose=False, cast_inputs=True),
    **_FP8,
    **_REDUCTION,
}
FSDP = {
    "mixed_precision": _fsdp_precision,
    "sync_module_states": _always,
    "sharding_strategy": _sharding_strategy,
    **_idle(auto_wrap_policy=None, backward_prefetch=None, param_init_fn=None),
    **_only(
        "All parameters are sharded, over all ranks or within groups of shard_size",
        process_group=None,
        ignored_modules=None,
    ),
    "fp8_communication": _FP8["fp8_communication"],
}
GEMINI = {
    "enable_gradient_accumulation": _always,
    "force_outputs_fp32": _always,
    "min_chunk_size_m": _renamed("chunk_size_m"),
    "steady_cuda_cap_ratio": _renamed("memory_budget"),
    **_idle(shard_param_frac=1.0, max_prefetch=0, enable_async_reduce=True, strict_ddp_mode=False),
    "extra_dp_size": _extra_dp,
    **_idle(warmup_non_model_data_ratio=0.8, search_range_m=32, hidden_dim=None, chunk_config_dict=None, verbose=False),
    **_idle(chunk_init_device=None, memstats=None, gpu_margin_mem_ratio=0.0),
    **_only("Use the plugin 'hybrid'", tp_size=1, enable_sequence_parallelism=False),
    **_KERNELS,
    **_FP8,
}
HYBRID = {
    "sequence_parallelism_mode": _always,  # `accepting` takes these two together.
    "sp_size": _always,
    "find_unused_parameters": _always,
    "parallel_output": _always,  # the loss is the same, and logits are whole
    **_idle(check_reduction=False, gradient_as_bucket_view=False, static_graph=False, ddp_bucket_cap_mb=25),
    **_idle(zero_bucket_size_in_m=12, overlap_communication=True, overlap_allgather=False, overlap_p2p=True),
    **_idle(enable_metadata_cache=True, gradient_checkpoint_config=None, make_vocab_size_divisible_by=64),
    **_idle(dp_outside=True, inner_ring_size=None, scheduler_nodes=None),
    **_KERNELS,
    **_FP8,
    **_REDUCTION,
}
MOE = {**HYBRID, **_idle(moe_dp_outside=True, overlap_communication=False)}


def accepting(rules: dict[str, Rule]) -> Callable[[T], T]:
    """Let a plugin's constructor take these options too."""

    def decorate(kind: Any) -> Any:
        initialise, signature = kind.__init__, inspect.signature(kind.__init__)

        @functools.wraps(initialise)
        def with_rules(self: Any, *args: Any, **kwargs: Any) -> None:
            theirs = {name: kwargs.pop(name) for name in list(kwargs) if name in rules}
            arguments = dict(signature.bind(self, *args, **kwargs).arguments)
            _sequence_parallelism(theirs, arguments)
            for name, value in theirs.items():
                rules[name](name, value, arguments)
            initialise(**arguments)

        kind.__init__ = with_rules
        with_rules.more_options = tuple(rules)  # type: ignore[attr-defined]
        return kind

    return decorate
