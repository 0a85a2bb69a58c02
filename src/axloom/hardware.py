"""What fusion and the schedulers know about the hardware."""

from __future__ import annotations

from dataclasses import dataclass

CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    """These three are in LLVM's terms, for the code generator alone."""
    vector_bytes: int
    vector_registers: int
    cores: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    """Both caches are those of one core."""
    most_operands: int = 383
    """Inputs and results of one kernel. This many pointers fit CUDA's block of arguments."""
    most_operations: int = 40
    most_instructions: int = 2048
    """With the tensors that one loop nest computes, these bound the time to compile it."""

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize


@dataclass(frozen=True)
class Gpu(Target):
    """Its `cores` are multiprocessors, and its `cpu` is an architecture such as "sm_90". A vector
    is the widest access of one thread, and `l2_bytes` is a multiprocessor's share."""

    warp: int = 32
    block_threads: int = 256
    """Of a block that has no reason to be larger."""
    most_threads: int = 1024
    shared_bytes: int = 48 << 10
    """What every device gives a block without being asked for more."""
    block_elements: int = 1 << 16
    """One block streams this many in about the time that a second launch would cost."""

    @property
    def busy_threads(self) -> int:
        """Enough to keep memory busy."""
        return self.cores * self.most_threads


@dataclass(frozen=True)
class GpuLaunch:
    blocks: int
    threads: int
    """In each block."""
    shared_bytes: int
    source: str
    """CUDA C, without the helpers that every kernel starts with."""
