"""A GPU's kernel, as `explain` shows it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuLaunch:
    blocks: int
    threads: int
    """In each block."""
    shared_bytes: int
    source: str
    """CUDA C, without the helpers that every kernel starts with."""
