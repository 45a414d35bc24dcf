"""Models built on the meta device: give them memory, and make sure that it is filled before it is used."""

import warnings
import zlib

import torch
from torch import nn

from booster.checkpoint_io import Piece
from booster.checkpoint_io.core.torch_internals import is_dtensor, local_tensor
from booster.checkpoint_io.handlers.huggingface import is_pretrained
from booster.plugins import distributed, huggingface
from booster.plugins.torch_internals import convert_tensors, is_persistent


def _uninitialized(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """NaN marks memory that nothing has written, however the user goes on to fill it."""
    blank = torch.empty_like(tensor, device=device)
    local_tensor(blank).fill_(float("nan") if tensor.is_floating_point() else 0)
    return blank


def is_uninitialized(tensor: torch.Tensor) -> bool:
    values = local_tensor(tensor).detach()
    return tensor.is_floating_point() and values.numel() > 0 and bool(values.amax().isnan())


def check_initialisation(pieces: list[Piece]) -> None:
    """Each rank has filled its own pieces. Replicas then need equal random numbers, and shards different ones."""
    own = []
    for piece in pieces:
        if piece.authoritative and piece.view.numel():
            sample = piece.view.reshape(-1)[:: max(1, piece.view.numel() // 1000)].cpu().contiguous()
            varied = len(sample.float().unique()) > 8
            own.append((piece.name, piece.box, zlib.crc32(sample.view(torch.uint8).numpy().tobytes()), varied))
    digests: dict[tuple[str, object], int] = {}
    boxes: dict[tuple[str, int], object] = {}
    repeated = None
    for name, box, digest, varied in (each for rank in distributed.all_gather_object(own) for each in rank):
        if digests.setdefault((name, box), digest) != digest:
            raise RuntimeError(
                f"Ranks have initialised their copies of '{name}' differently. Seed them alike for that, or initialise "
                "the model before boost()."
            )
        repeated = name if varied and boxes.setdefault((name, digest), box) != box else repeated
    if repeated is not None:
        warnings.warn(
            f"The shards of '{repeated}' were initialised with the same random numbers, and would stay copies of each "
            "other. Seed the ranks that split it differently, or initialise the model before boost().",
            stacklevel=1,
        )


def meta_names(module: nn.Module) -> set[str]:
    entries = module.state_dict(keep_vars=True).items()
    return {name for name, value in entries if isinstance(value, torch.Tensor) and value.is_meta}


def materialise_buffers(root: nn.Module, device: torch.device) -> None:
    """No checkpoint holds non-persistent buffers, so those are computed anew. Call it while parameters are meta."""
    models = {name: module for name, module in root.named_modules() if is_pretrained(module)}
    for path, module in root.named_modules():
        names = [name for name, buffer in module.named_buffers(recurse=False) if buffer.is_meta]
        for name in names:
            setattr(module, name, _uninitialized(module.get_buffer(name), device))
        lost = [name for name in names if not is_persistent(module, name)]
        owners = [name for name in models if f"{path}.".startswith(f"{name}." if name else "")]
        if lost and owners and all(parameter.is_meta for parameter in module.parameters()):
            lost = _recompute(models[owners[-1]], module, lost)
        if lost:
            raise ValueError(
                f"The buffer '{'.'.join(filter(None, [path, lost[0]]))}' is on the meta device and not persistent, so "
                "no checkpoint can fill it. Create it on a real device (pass device='cpu' where it is computed), or "
                "assign its value before boost()."
            )


def _recompute(model: nn.Module, module: nn.Module, names: list[str]) -> list[str]:
    """Let transformers compute buffers. Returns those that it left as they were."""
    attempts = []
    for filler in (0, 1):  # a buffer that it does set comes out the same, whatever it held
        for name in names:
            module.get_buffer(name).fill_(filler)
        huggingface.initialise(model, module)
        attempts.append({name: module.get_buffer(name).clone() for name in names})
    return [name for name in names if not torch.equal(attempts[0][name], attempts[1][name])]


def materialise_in_place(parameters: list[nn.Parameter], device: torch.device) -> None:
    """Keep the objects themselves, so that ties and optimizers stay valid."""
    for parameter in parameters:
        if parameter.is_meta:
            real = nn.Parameter(_uninitialized(parameter, device), parameter.requires_grad)
            vars(real).update(vars(parameter))
            torch.utils.swap_tensors(parameter, real)


def materialise_shards(module: nn.Module, device: torch.device) -> None:
    if any(parameter.is_meta for parameter in module.parameters()):
        convert_tensors(module, lambda t: _uninitialized(t, device) if t.is_meta and is_dtensor(t) else t)
