"""How a reduction's terms lie in memory, which decides whether it is split and what it joins."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from axloom import costs
from axloom.hardware import CACHE_LINE, Target
from axloom.ir.axes import offset, real_axes
from axloom.ir.graph import Compute, Reduce, example_count
from axloom.ir.index import Var, variables_of
from axloom.ir.work import example_step, largest_read


@dataclass(frozen=True)
class TermLayout:
    """For the largest tensor that a reduction reads."""

    itemsize: int
    columns: int = 1
    """How many results have their terms among each other's."""
    contiguous: tuple[Var, ...] = ()
    """The reduced loops that together walk adjacent elements, outermost first."""
    rows: int = 1
    """How many such runs each result has."""

    @staticmethod
    def of(node: Reduce) -> TermLayout:
        if not node.reads:
            return TermLayout(node.result.dtype.itemsize)
        main, over = largest_read(node.reads), real_axes(node.over)
        steps = {axis: example_step(offset(main), axis) for axis in real_axes(node.loops)}
        widest = max((steps[axis] for axis in over), default=0)
        # The taps of a weight's gradient read the same elements as each other.
        taps = {
            axis
            for index in main.at
            for axis, term in itertools.product(variables_of(index).intersection(node.axes), over)
            if term in variables_of(index) and steps[axis] <= steps[term]
        }
        columns = example_count(a for a in {*real_axes(node.axes)} - taps if 0 < steps[a] < widest)
        contiguous: list[Var] = []
        for axis in sorted(over, key=steps.__getitem__):
            if steps[axis] == example_count(contiguous):
                contiguous.insert(0, axis)
        rows = example_count(axis for axis in over if axis not in contiguous)
        return TermLayout(main.dtype.itemsize, columns, tuple(contiguous), rows)

    @property
    def run(self) -> int:
        """How many terms are adjacent."""
        return example_count(self.contiguous)

    @property
    def has_planes(self) -> bool:
        """Whether reduced axes lie on both sides of a kept one, as in a batch norm, with at least
        a cache line on the inner side."""
        return self.columns > 1 and self.run * self.itemsize >= CACHE_LINE

    @property
    def has_slivers(self) -> bool:
        """Whether many short runs would leave lanes idle and share their cache lines with other
        results, as in a channels-last group norm."""
        is_short = 1 < self.run < costs.STRIP_BYTES // self.itemsize
        return self.columns > 1 and is_short and self.rows >= costs.FEWEST_SLIVERS


def fewest_tasks(nodes: Iterable[Compute], target: Target) -> int:
    """The results or rows that `nodes` need, to be worth running with no barrier between them.

    Cutting a batch norm's channels would read them from memory twice, so it may leave cores idle.
    """
    if any(isinstance(node, Reduce) and TermLayout.of(node).has_planes for node in nodes):
        return max(target.cores // costs.CORES_PER_CHANNEL, 2)
    return 2 * target.cores
