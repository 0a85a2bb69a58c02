"""A user's loop kernel is already made of nodes, which join the graph."""

from __future__ import annotations

from collections.abc import Sequence

from axloom.frontend.torch.kernel_operator import LOOP_KERNEL, PROGRAMS
from axloom.frontend.torch.lowerings.registry import Site, lowers
from axloom.ir.expr import Tensor
from axloom.ir.index import Index


@lowers(LOOP_KERNEL)
def loop_kernel(
    site: Site, key: str, inputs: Sequence[Tensor], sizes: Sequence[Index]
) -> list[Tensor]:
    return PROGRAMS[key].add_to(site.build, inputs, sizes)
