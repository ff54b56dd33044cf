"""How wide the panels are in which the kernels of csrc/cpu/tiles.h take packed weights."""

import platform

import torch


def has_vectors() -> bool:
    """Whether the extension is built for vector instructions here. Every 64-bit ARM processor has NEON."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") or platform.machine() in ("aarch64", "arm64")


def panel_width(columns: int) -> int:
    """The fewest panels, as equal as whole vectors let them be."""
    lanes, widest = (16, 64) if torch.backends.cpu.get_cpu_capability() == "AVX512" else (8, 16)
    panels = -(-columns // widest)
    return -(-columns // (panels * lanes)) * lanes
