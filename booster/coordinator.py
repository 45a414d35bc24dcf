"""DistCoordinator: who this rank is, and doing things on one rank only."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch.distributed as dist

from booster.plugins import devices, distributed

P = ParamSpec("P")
T = TypeVar("T")
Group = dist.ProcessGroup | None


class DistCoordinator:
    """It keeps no state, so create one wherever it is needed. Without a job, the process is rank 0 of 1."""

    @property
    def rank(self) -> int:
        return distributed.rank()

    @property
    def world_size(self) -> int:
        return distributed.size()

    @property
    def local_rank(self) -> int:
        return devices.local_rank()

    def _rank_in(self, group: Group) -> int:
        return self.rank if group is None else dist.get_rank(group)

    def is_master(self, process_group: Group = None) -> bool:
        return self._rank_in(process_group) == 0

    def is_node_master(self) -> bool:
        return self.local_rank == 0

    def is_last_process(self, process_group: Group = None) -> bool:
        size = self.world_size if process_group is None else dist.get_world_size(process_group)
        return self._rank_in(process_group) == size - 1

    def print_on_master(self, msg: object, process_group: Group = None) -> None:
        if self.is_master(process_group):
            print(msg, flush=True)

    def print_on_node_master(self, msg: object) -> None:
        if self.is_node_master():
            print(msg, flush=True)

    def block_all(self, process_group: Group = None) -> None:
        """Wait until every rank of the group has called it."""
        if self.world_size > 1:
            distributed.init_process_group()
            distributed.barrier() if process_group is None else dist.barrier(process_group)

    @contextmanager
    def priority_execution(self, executor_rank: int = 0, process_group: Group = None) -> Iterator[None]:
        """One rank runs the block before the others do, to fill a download cache, say. Every rank must enter it."""
        first = self._rank_in(process_group) == executor_rank
        if not first:
            self.block_all(process_group)
        try:
            yield
        finally:
            if first:
                self.block_all(process_group)

    def on_master_only(self, process_group: Group = None) -> Callable[[Callable[P, T]], Callable[P, T | None]]:
        """Decorate a function so that other ranks skip it and get None."""

        def decorate(function: Callable[P, T]) -> Callable[P, T | None]:
            @functools.wraps(function)
            def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
                return function(*args, **kwargs) if self.is_master(process_group) else None

            return guarded

        return decorate

    def destroy(self, process_group: Group = None) -> None:
        """Leave a group, or the job. A job that Booster joined is also left at exit."""
        if process_group is None:
            distributed.destroy_process_group()
        else:
            dist.destroy_process_group(process_group)
