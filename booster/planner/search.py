"""Trying plugin strings against a device's budget."""

from collections.abc import Iterable
from dataclasses import dataclass

from booster.planner.estimate import estimate
from booster.planner.layout import layout_of
from booster.planner.optimizers import OptimizerCost
from booster.planner.report import Estimate
from booster.planner.workload import Workload


@dataclass
class Search:
    workload: Workload
    optimizer: OptimizerCost
    accumulate: bool
    devices: int
    devices_per_host: int
    budget: int

    def estimate(self, plugin: str) -> Estimate:
        batch_size = self.workload.batch_size
        layout = layout_of(plugin, self.devices, batch_size)
        rank = estimate(self.workload, layout, self.optimizer, accumulate=self.accumulate)
        return Estimate(plugin, rank.peak <= self.budget, layout.replicas * batch_size, *rank)

    def first_that_fits(self, variants: Iterable[str]) -> Estimate:
        """Or else the one that needs the least."""
        tried = []
        for each in map(self.estimate, variants):
            if each.fits:
                return each
            tried.append(each)
        return min(reversed(tried), key=lambda each: each.peak)

    def table(self, rows: Iterable[list[str]]) -> tuple[list[Estimate], list[str]]:
        """The estimates, and a note for each row without one. It raises if the model does not run even unsplit."""
        estimates: list[Estimate] = []
        notes = []
        for variants in rows:
            try:
                estimates.append(self.first_that_fits(variants))
            except ValueError as error:
                if not estimates:
                    raise
                notes.append(f"{variants[0]} is left out. {error}")
        return estimates, notes
