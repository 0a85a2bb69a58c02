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
