"""What the runtime needs from the framework whose tensors it computes on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from axloom.ir.dtype import DType


@dataclass(frozen=True)
class OpenMP:
    """Addresses of functions with the signatures of GNU OpenMP's, which supply the threads."""

    parallel: int = 0
    barrier: int = 0
    thread_number: int = 0
    team_size: int = 0
    is_at_hand: int = 0
    """Only axloom's own threads have this: whether they would join a short call at once."""


class Host(Protocol):
    @property
    def openmp(self) -> OpenMP | None:
        """If it is None, kernels run on the calling thread."""

    @property
    def address(self) -> Callable[[Any], int]:
        """Gives the address of a tensor's first element."""

    def threads(self) -> int: ...

    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        """A function that gives a new, uninitialised tensor at each call."""

    def versions(self, tensors: Sequence[Any]) -> tuple[int, ...]:
        """Numbers that change when the framework sees a write to one of the tensors."""

    def memory_of(self, tensor: Any) -> object:
        """An object that dies when the tensor's memory is freed, or before."""

    def for_constants(self) -> Host:
        """A host like this one, for tensors that will be kept between calls."""


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides))
