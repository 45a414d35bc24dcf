"""Hashes of tensors that tell whether ranks hold the same values, at a cost that does not grow with the tensors."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from xxhash import xxh3_64_digest

_RUN = 64
"""Samples are taken in runs of this many adjacent elements, which cost little more to fetch than one."""


def sample_digests(tensors: Sequence[torch.Tensor], budget: int) -> list[bytes]:
    """A hash of each tensor. Together they cover about `budget` elements, so small tensors are covered in full."""
    samples: dict[int, torch.Tensor] = {}
    for done, number in enumerate(sorted(range(len(tensors)), key=lambda number: tensors[number].numel())):
        samples[number] = _sample(tensors[number].detach(), max(2 * _RUN, budget // (len(tensors) - done)))
        budget -= samples[number].numel()
    alike: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for number, sample in samples.items():
        alike[sample.device, sample.dtype].append(number)
    digests = [b""] * len(tensors)
    for numbers in alike.values():  # One copy from the device serves all tensors of a type.
        data, start = torch.cat([samples[number] for number in numbers]).cpu().view(torch.uint8).numpy(), 0
        for number in numbers:
            digests[number] = xxh3_64_digest(data[start : start + samples[number].nbytes].data)
            start += samples[number].nbytes
    return digests


def _sample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """The same elements whatever the tensor's strides: runs that are spread evenly from its start to its end."""
    if tensor.element_size() == 1:  # Few operations know the 8-bit and 4-bit floating-point types.
        tensor = tensor.view(torch.uint8)
    if tensor.numel() <= count:
        return tensor.reshape(-1)
    runs = count // _RUN
    spacing = (tensor.numel() - _RUN) // (runs - 1)
    if tensor.is_contiguous():
        return tensor.as_strided((runs, _RUN), (spacing, 1)).reshape(-1)
    positions = torch.arange(runs, device=tensor.device)[:, None] * spacing + torch.arange(_RUN, device=tensor.device)
    return tensor[torch.unravel_index(positions.view(-1), tensor.shape)]
