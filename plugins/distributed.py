"""This process among the others: the process groups, and small agreements between ranks."""

import atexit
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from booster.checkpoint_io.core.torch_internals import disable_dynamo
from booster.checkpoint_io.distributed.rendezvous import RestartScopedStore
from booster.checkpoint_io.errors import name_ranks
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
    store: dist.Store = dist.HashStore()
    if size() > 1:
        store = next(dist.rendezvous("env://", timeout=timedelta(seconds=_LAUNCH_SECONDS)))[0]
        attempt = RestartScopedStore(dist.PrefixStore("booster/launch", store), rank(), size())
        if absent := attempt.rendezvous(_LAUNCH_SECONDS):
            raise TimeoutError(f"The job waited {_LAUNCH_SECONDS} s for {name_ranks(absent)} to start. See their logs.")
        store = attempt.store
    dist.init_process_group(backend, store=store, rank=rank(), world_size=size())
    atexit.register(destroy_process_group)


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


def host_group() -> dist.ProcessGroup:
    """A gloo group for control messages, which neither wait for the device nor interleave with an engine's."""
    group: dist.ProcessGroup = once_per_job("host", lambda: dist.new_group(backend="gloo"))
    return group


@disable_dynamo
def all_reduce_max(values: list[int], group: dist.ProcessGroup | None = None) -> list[int]:
    """The element-wise maximum over all ranks, or over a gloo group."""
    if size() == 1 or not values:
        return values
    tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
    (group or host_group()).allreduce([tensor], options).wait()
    return tensor.tolist()


def broadcast_object(value: Any, source: int = 0) -> Any:
    box = [value]
    if size() > 1:
        dist.broadcast_object_list(box, src=source, group=host_group())
    return box[0]


def all_gather_object(value: Any) -> list[Any]:
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value, group=host_group())
    return values


def first_problem(problem: str | None) -> tuple[int, str]:
    """The lowest rank that has a problem, and its text. All ranks call it once they know that there is one."""
    return next((rank, text) for rank, text in enumerate(all_gather_object(problem)) if text is not None)


@disable_dynamo
def mean_over_ranks(values: list[float], device: torch.device) -> list[float]:
    """It goes through the device, whose all-reduce needs far fewer hops on many ranks than gloo's, and waits for it."""
    if size() == 1:
        return values
    tensor = torch.tensor(values, dtype=torch.float64, device=device)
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
