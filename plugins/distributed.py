"""This process among the others: the process groups, and small agreements between ranks."""

import atexit
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from booster.checkpoint_io.core.torch_internals import disable_dynamo
from booster.checkpoint_io.distributed.addresses import interface_of
from booster.checkpoint_io.distributed.job import Ranks
from booster.checkpoint_io.distributed.network import RoundFailed
from booster.checkpoint_io.distributed.optimistic import Overtaken
from booster.checkpoint_io.distributed.rendezvous import Rendezvous
from booster.checkpoint_io.errors import name_ranks
from booster.plugins import control
from booster.plugins.devices import find_device

T = TypeVar("T")

_LAUNCH_SECONDS = 1800


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def init_process_group(backend: str | None = None, device: torch.device | None = None) -> None:
    """Join the job that torchrun's variables describe, or start one of a single rank. Does nothing a second time."""
    if dist.is_initialized():
        return
    device = device or find_device("cpu" if backend == "gloo" else None)
    if backend == "nccl" and device.type == "cpu":
        warnings.warn("backend='nccl' needs a GPU and none was found, so gloo is used.", stacklevel=3)
        backend = None
    if backend in (None, "nccl"):
        native = dist.get_default_backend_for_device(device)
        backend = "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{native}"
        if native != "gloo":  # Every group gets a gloo backend for host tensors, which few ever use.
            os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    store = _meet_other_ranks() if size() > 1 else dist.HashStore()
    dist.init_process_group(backend, store=store, rank=rank(), world_size=size())
    atexit.register(destroy_process_group)


def _meet_other_ranks() -> dist.Store:
    """Returns a store that has no keys of an earlier attempt at the job."""
    store = next(dist.rendezvous("env://", timeout=timedelta(seconds=_LAUNCH_SECONDS)))[0]
    rendezvous = Rendezvous(dist.PrefixStore("booster/launch", store), rank(), size())
    if (absent := rendezvous.wait(_LAUNCH_SECONDS)) is not None:
        raise TimeoutError(f"The job waited {_LAUNCH_SECONDS} s for {name_ranks(absent)} to start. See their logs.")
    # torch's own gloo groups would listen wherever the host's name points, and take no address but this variable.
    if rendezvous.address is not None and (interface := interface_of(rendezvous.address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return rendezvous.store


def destroy_process_group() -> None:
    _of_job.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


_of_job: dict[object, tuple[object, Any]] = {}


def once_per_job(key: object, create: Callable[[], T]) -> T:
    """Create something, such as a process group, or return the one that this job already has under that key."""
    if key not in _of_job or _of_job[key][0] is not dist.group.WORLD:
        _of_job[key] = dist.group.WORLD, create()
    found: T = _of_job[key][1]
    return found


def _all_reduce(topic: str, value: T, combine: Callable[[T, T], T], ranks: Ranks, channel: str = "training") -> T:
    """It waits for all the ranks. For what they ask in every step, see `checks`."""
    if size() == 1:
        return value
    try:
        return cast(T, control.channel(ranks, channel).all_reduce(topic, value, combine, control.TIMEOUT_SECONDS))
    except (Overtaken, RoundFailed) as error:
        raise RuntimeError(control.lost_contact(topic, error)) from None


@disable_dynamo
def all_reduce_max(values: list[int], ranks: Ranks = None) -> list[int]:
    """The element-wise maximum over all ranks, or over some."""
    if not values:
        return values
    topic = f"a comparison of {len(values)} numbers"
    return _all_reduce(topic, list(map(int, values)), lambda first, second: list(map(max, first, second)), ranks)


@disable_dynamo
def broadcast_object(value: Any, source: int = 0, ranks: Ranks = None) -> Any:
    """`source` counts within `ranks`."""
    is_source = rank() == (source if ranks is None else ranks[source])
    return value if size() == 1 else _all_reduce("a broadcast", [value] * is_source, operator.add, ranks)[0]


def all_gather_object(value: Any) -> list[Any]:
    return _all_reduce("a gathering of values", [value], operator.add, None)


def barrier() -> None:
    """It has a channel of its own, so that it works after an exception has left the ranks at different checks."""
    _all_reduce("a barrier", 0, max, None, channel="barrier")


def first_problem(problem: str | None) -> tuple[int, str]:
    """The lowest rank that has a problem, and its text. All ranks call it once they know that there is one."""
    return next((rank, text) for rank, text in enumerate(all_gather_object(problem)) if text is not None)


@disable_dynamo
def mean_over_ranks(values: list[float], device: torch.device) -> list[float]:
    """It goes through the device, so it waits for the work that is queued there."""
    if size() == 1:
        return values
    tensor = torch.tensor(values, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
    dist.all_reduce(tensor)
    return [total / size() for total in tensor.tolist()]


_BUCKET_BYTES = 32 << 20


def broadcast(
    tensors: Iterable[torch.Tensor], device: torch.device, source: int = 0, group: dist.ProcessGroup | None = None
) -> None:
    """Overwrite tensors with those of one rank of a group. They travel through `device`, small ones together."""
    if size() == 1:
        return
    for bucket in buckets(tensor.data for tensor in tensors):
        _broadcast_bucket(bucket, device, source, group)


def buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The tensors that are not empty, in runs that are each worth one message."""
    bucket: list[torch.Tensor] = []
    filled = 0
    for tensor in tensors:
        if bucket and filled + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, filled = [], 0
        if tensor.numel():
            bucket.append(tensor)
            filled += tensor.nbytes
    if bucket:
        yield bucket


def _broadcast_bucket(
    bucket: list[torch.Tensor], device: torch.device, source: int, group: dist.ProcessGroup | None
) -> None:
    # As bytes, since no backend takes every type; the widest elements first, so that all stay aligned.
    bucket.sort(key=lambda tensor: -tensor.element_size())
    sizes = [tensor.nbytes for tensor in bucket]
    flat = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    parts = [part.view(tensor.dtype).view(tensor.shape) for tensor, part in zip(bucket, flat.split(sizes), strict=True)]
    if dist.get_rank(group) == source:
        for tensor, part in zip(bucket, parts, strict=True):
            part.copy_(tensor)
    dist.broadcast(flat, group=group, group_src=source)
    if dist.get_rank(group) != source:
        for tensor, part in zip(bucket, parts, strict=True):
            tensor.copy_(part)
