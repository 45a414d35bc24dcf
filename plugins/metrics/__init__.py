"""Combining the values of the data-parallel replicas, for `Booster.reduce` and `Booster.gather_for_metrics`."""

from booster.plugins.metrics.gather import gather
from booster.plugins.metrics.reduce import reduce
from booster.plugins.metrics.reporters import Reporters

__all__ = ["Reporters", "gather", "reduce"]
