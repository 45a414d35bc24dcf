"""Sizes of memory as people type and read them. This module does not import torch."""

import re


def parse_memory(value: int | float | str) -> int:
    """A device's bytes, from a number of them or from text such as "80GB", "80 GiB" or "80g"."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    size = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ") if match else 0
    if not 1e6 <= size < 1e18:  # "80" must not pass for 80 bytes.
        raise ValueError(f"{value!r} is not the size of a device's memory. Give a unit, as in 80GB or 24GiB.")
    return int(size)


def unit_for(size: float) -> tuple[str, float]:
    return ("TB", 1e12) if size >= 1e12 else ("GB", 1e9) if size >= 1e9 else ("MB", 1e6)


def format_size(size: float) -> str:
    name, unit = unit_for(size)
    return f"{size / unit:.1f} {name}"
