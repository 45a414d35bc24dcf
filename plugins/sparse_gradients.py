"""Averaging sparse gradients, for which NCCL has no all-reduce."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future


def has_sparse_gradients(root: nn.Module) -> bool:
    """Whether DDP will expect any, by its own rule."""
    embeddings = (module for module in root.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    return any(embedding.sparse and embedding.weight.requires_grad for embedding in embeddings)


def average_bucket(group: dist.ProcessGroup, bucket: dist.GradBucket) -> Future[torch.Tensor]:
    """A communication hook for DDP, which gives each sparse gradient a bucket of its own."""
    if not bucket.buffer().is_sparse:
        return allreduce_hook(group, bucket)
    grad = bucket.buffer()
    done: Future[torch.Tensor] = Future(devices=[] if grad.is_cpu else [grad.device])
    done.set_result(average(grad, group))
    return done


@torch.no_grad()
def average(grad: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    """The mean over a group's ranks, still sparse. Only the rows that some rank has touched travel."""
    grad = grad.coalesce()
    own_count = grad.indices().new_full((1,), len(grad.values()))
    counts = own_count.new_empty(dist.get_world_size(group))
    dist.all_gather(list(counts.split(1)), own_count, group)
    lengths = counts.tolist()
    indices = _concatenate(grad.indices().T, lengths, group).T
    values = _concatenate(grad.values() / len(lengths), lengths, group)
    return torch.sparse_coo_tensor(indices, values, grad.shape, check_invariants=False).coalesce()


def _concatenate(own: torch.Tensor, lengths: list[int], group: dist.ProcessGroup | None) -> torch.Tensor:
    """Every rank's rows in turn. An all-gather needs equal sizes, so they are padded on the way."""
    padded = own.new_zeros(max(1, *lengths), *own.shape[1:])
    padded[: len(own)] = own
    parts = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(parts, padded, group)
    return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])
