"""The memory that an array shares with its views. A write gives it a new tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from axloom.frontend.numpy.arrays.views import View
from axloom.frontend.numpy.recording.failures import require
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.expr import Tensor


@dataclass(eq=False)
class Memory:
    tensor: Tensor
    strides: Point
    is_layout_certain: bool = True
    """False where NumPy might have chosen other strides."""
    caller: str | None = None
    """The guards' variable for the caller's array, if this is one."""
    label: str = "a constant"
    """Where the caller's array was found."""
    is_snapshot: bool = False
    """Whether it copies a real array, which a write would not reach."""
    twins: list[Memory] = field(default_factory=list)
    """Those that, for all that is known of the layout, NumPy may have made views of this one."""
    is_spoiled: bool = False
    """Whether a twin has been written, so that these contents are in doubt."""
    is_written: bool = False

    def read(self, build: GraphBuilder, views: Sequence[View]) -> list[Tensor]:
        """The contents, and what each view in turn makes of them."""
        tensors = [self.tensor]
        for view in views:
            tensors.append(view.read(build, tensors[-1]))
        return tensors

    def write(self, build: GraphBuilder, views: tuple[View, ...], value: Tensor) -> None:
        require(not self.is_snapshot, "it writes to an array that is not traced")
        whole = value
        for view, base in zip(views[::-1], self.read(build, views[:-1])[::-1]):
            whole = view.write(build, base, whole)
        self.tensor, self.is_written = whole, True
        for twin in self.twins:
            twin.is_spoiled |= twin is not self

    def entangle(self, copy: Memory) -> None:
        self.twins = copy.twins = self.twins or [self]
        self.twins.append(copy)
