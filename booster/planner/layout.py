"""What a plugin string means for memory."""

from dataclasses import dataclass, fields, replace
from math import lcm
from typing import Any

from booster.plugins import (
    GeminiPlugin,
    HybridParallelPlugin,
    LowLevelZeroPlugin,
    MoeHybridParallelPlugin,
    SingleDevicePlugin,
    TorchDDPPlugin,
    TorchFSDPPlugin,
    get_plugin,
)

_STAGES = {SingleDevicePlugin: 0, TorchDDPPlugin: 0, LowLevelZeroPlugin: 1, TorchFSDPPlugin: 3, GeminiPlugin: 3}
_HYBRID = (HybridParallelPlugin, MoeHybridParallelPlugin)

_UNMODELLED = """precision master_weights block_classes custom_policy pp_style num_model_chunks num_layers_per_stage
    placement_policy compile reduce_to_owner""".split()


@dataclass(frozen=True)
class Split:
    """How the ranks that share a model divide each layer's work."""

    tp_size: int = 1
    ep_size: int = 1
    cp_size: int = 1
    sequence_parallel: bool = False
    loss_parallel: bool = False


@dataclass(frozen=True)
class Layout:
    split: Split
    pp_size: int
    peers: int
    """The ranks that hold the same part of the model, and average its gradients."""
    shard_size: int
    zero_stage: int
    recompute: bool
    is_hybrid: bool
    microbatches: int
    has_ddp_buckets: bool
    gradients_in_buckets: bool
    host_weights: float
    """The share of the weights that is off the device, with their gradients and optimizer state."""
    host_state: float
    """The share of the optimizer's state that is off the device."""
    window: int | None
    """Under Gemini, the most elements that the optimizer steps at once."""
    windows_in_flight: int

    @property
    def replicas(self) -> int:
        return self.peers // self.split.cp_size


def layout_of(text: str, devices: int, batch_size: int) -> Layout:
    plugin: Any = get_plugin(text)
    if type(plugin) not in (*_STAGES, *_HYBRID):
        raise ValueError(f"The plan cannot estimate {text!r}. It knows ddp, zero1 to zero3, gemini, hybrid and moe.")
    for option in fields(plugin):
        if option.name in _UNMODELLED and getattr(plugin, option.name) != option.default:
            fix = "Give it to the plan itself" if option.name == "precision" else "Leave it out"
            raise ValueError(f"The plan cannot follow the option {option.name} of {text!r}. {fix}.")
    if type(plugin) is SingleDevicePlugin and devices > 1:
        raise ValueError(f"The plugin 'single' runs on one device, and not on {devices}. Use 'ddp'.")
    options = vars(plugin).get
    is_hybrid = type(plugin) in _HYBRID
    stage = plugin.zero_stage if is_hybrid else options("stage", _STAGES[type(plugin)])
    split = Split(options("tp_size", 1), options("ep_size", 1), options("cp_size", 1))
    if split.tp_size > 1:
        split = replace(split, sequence_parallel=plugin.enable_sequence_parallelism, loss_parallel=plugin.loss_parallel)
    pp_size = options("pp_size", 1)
    if devices % (needed := split.tp_size * pp_size * lcm(split.cp_size, split.ep_size)):
        raise ValueError(f"{text!r} needs a multiple of {needed} devices, and there are {devices}.")
    peers = devices // (split.tp_size * pp_size)
    shard_size = (options("shard_size") or peers) if stage else peers
    if peers % shard_size:
        raise ValueError(f"The shard_size of {text!r} does not divide its {peers} data-parallel ranks.")
    size = options("microbatch_size")
    microbatches = -(-batch_size // size) if size else min(batch_size, options("num_microbatches") or pp_size)
    has_ddp_buckets = not is_hybrid and stage < 2 and devices > 1
    return Layout(
        split=split,
        pp_size=pp_size,
        peers=peers,
        shard_size=shard_size,
        zero_stage=stage,
        recompute=plugin.activation_checkpointing,
        is_hybrid=is_hybrid,
        microbatches=microbatches,
        has_ddp_buckets=has_ddp_buckets,
        gradients_in_buckets=has_ddp_buckets and plugin.gradient_as_bucket_view,
        host_weights=max(options("offload_param_frac", 0), plugin.cpu_offload) if stage > 1 else 0,
        host_state=max(options("offload_optim_frac", 0), options("offload_disk_frac", 0)),
        window=int(plugin.chunk_size_m * 2**20) if type(plugin) is GeminiPlugin else None,
        windows_in_flight=options("prefetch_chunks", 0) + 2,
    )
