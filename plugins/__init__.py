"""How training is spread over ranks: the plugins, their registry, and the wrappers that `boost` returns."""

from typing import TYPE_CHECKING

from booster.checkpoint_io.lazy import lazy_exports

if TYPE_CHECKING:
    from booster.plugins.base import Plugin
    from booster.plugins.ddp import TorchDDPPlugin
    from booster.plugins.deepspeed import DeepSpeedPlugin
    from booster.plugins.fsdp import TorchFSDPPlugin
    from booster.plugins.gemini import GeminiPlugin
    from booster.plugins.hybrid import HybridParallelPlugin, MoeHybridParallelPlugin, Policy
    from booster.plugins.model_wrapper import ModelWrapper
    from booster.plugins.optimizer_wrapper import OptimizerWrapper
    from booster.plugins.registry import get_plugin, plugin_names, register_plugin
    from booster.plugins.single import SingleDevicePlugin
    from booster.plugins.zero import LowLevelZeroPlugin
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "booster.plugins.base": ("Plugin",),
            "booster.plugins.ddp": ("TorchDDPPlugin",),
            "booster.plugins.deepspeed": ("DeepSpeedPlugin",),
            "booster.plugins.fsdp": ("TorchFSDPPlugin",),
            "booster.plugins.gemini": ("GeminiPlugin",),
            "booster.plugins.hybrid": ("HybridParallelPlugin", "MoeHybridParallelPlugin", "Policy"),
            "booster.plugins.model_wrapper": ("ModelWrapper",),
            "booster.plugins.optimizer_wrapper": ("OptimizerWrapper",),
            "booster.plugins.registry": ("get_plugin", "plugin_names", "register_plugin"),
            "booster.plugins.single": ("SingleDevicePlugin",),
            "booster.plugins.zero": ("LowLevelZeroPlugin",),
        },
    )

__all__ = [
    "DeepSpeedPlugin",
    "GeminiPlugin",
    "HybridParallelPlugin",
    "LowLevelZeroPlugin",
    "ModelWrapper",
    "MoeHybridParallelPlugin",
    "OptimizerWrapper",
    "Plugin",
    "Policy",
    "SingleDevicePlugin",
    "TorchDDPPlugin",
    "TorchFSDPPlugin",
    "get_plugin",
    "plugin_names",
    "register_plugin",
]
