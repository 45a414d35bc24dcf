"""How much memory this rank has and uses, on its device or on the host."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path

import torch

from booster.checkpoint_io.storage.host_memory import kibibytes
from booster.plugins.gemini import host_memory

_DEFAULT_SHARE = 0.9
_M_MMAP_THRESHOLD = -3


def parse_budget(value: object) -> float | None:
    """Bytes, or up to 1 a share of what there is. None if the value is neither."""
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt]?)(i?)b?\s*", value.lower())):
        value = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if 0 < value <= 1 or 1e6 <= value < 1e18 else None  # "20" must not pass for 20 bytes


def budget_bytes(device: torch.device, budget: float | None) -> float:
    if budget is not None and budget > 1:
        return budget
    if device.type != "cpu":
        return (budget or _DEFAULT_SHARE) * torch.accelerator.get_memory_info(device)[1]
    return (budget or _DEFAULT_SHARE) * (host_memory.free_share() + kibibytes("self/status", "VmRSS"))


def peak(device: torch.device) -> int:
    if device.type == "cpu":
        return kibibytes("self/status", "VmHWM")
    return int(torch.accelerator.max_memory_reserved(device))


def reset_peak(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats(device)
    with suppress(OSError):  # then the peak of building the model counts too, which errs on the safe side
        Path("/proc/self/clear_refs").write_text("5")


def return_freed_memory() -> None:
    """Have glibc map each large tensor by itself. In its heap, FSDP's short-lived buffers leave holes that can exceed
    all live tensors together."""
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def is_in_memory(folder: Path) -> bool:
    """Whether a folder is on a file system that has no disk behind it."""
    with suppress(OSError):
        mounts = {fields[1]: fields[2] for fields in map(str.split, Path("/proc/mounts").read_text().splitlines())}
        real = folder.resolve()
        return next((mounts[str(p)] for p in (real, *real.parents) if str(p) in mounts), "") in ("tmpfs", "ramfs")
    return False
