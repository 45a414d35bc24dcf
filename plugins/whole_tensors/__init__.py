"""Optimizers that need each tensor whole, such as Muon, on parameters that are sharded."""

from booster.plugins.whole_tensors.optimizer import Positions, WholeTensorLayout, WholeTensorOptimizer

__all__ = ["Positions", "WholeTensorLayout", "WholeTensorOptimizer"]
