"""Which factor of a contraction is packed into panels, and which is broadcast in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from axloom.ir.axes import Factor, offset, real_axes
from axloom.ir.cost import instructions, lies_in_rows, side_length
from axloom.ir.expr import Expr, Read, When, reads_in, walk
from axloom.ir.graph import example_count
from axloom.ir.index import Var, hint, product, stride_along, variables_of
from axloom.schedule.automatic.panels import Panels, panels_of
from axloom.schedule.automatic.tiles import MOST_PACKED_COLUMNS
from axloom.schedule.schedule import Schedule
from axloom.schedule.stage import Stage
from axloom.targets.description import Target

_MOST_STREAMED_ROWS = 512
_MOST_BANDED_TERMS = 1 << 14
"""A band's blocks are shallow, so more terms would make the sum of the blocks drift."""
_MOST_ROWS_IN_PLACE = 16
_FAR = 512
"""Bytes between terms, from which their cache lines crowd into a few sets."""


@dataclass(frozen=True)
class Roles:
    packed: Factor
    broadcast: Factor
    is_streamed: bool = False
    """The packed factor is the larger, so each panel meets every row while the next is fetched."""
    panels: Panels | None = None
    """Where it is a frozen weight, which needs no copy."""
    is_banded: bool = False
    """It is streamed, and a panel would take a sliver of each of its rows in memory. So a band
    of many panels is read together, a few terms at a time."""
    stages_rows: bool = False
    """The other factor's terms lie far apart, so it too is copied."""

    @property
    def is_in_place(self) -> bool:
        """Too few rows meet a band to repay packing it."""
        return self.is_banded and side_length(self.broadcast.axes) <= _MOST_ROWS_IN_PLACE

    def like(self, model: Roles) -> Roles:
        is_alike = set(self.packed.axes) == set(model.packed.axes)
        packed, broadcast = (self.packed, self.broadcast)[:: 1 if is_alike else -1]
        return replace(model, packed=packed, broadcast=broadcast)


def assign_roles(
    schedule: Schedule, stage: Stage, factors: tuple[Factor, Factor], target: Target
) -> Roles:
    choices, shared = [], set(schedule.shared)
    for packed, broadcast in (factors, factors[::-1]):
        if panels := panels_of(packed, schedule.cluster):
            return Roles(packed, broadcast, True, panels)
        if shared.issuperset(packed.axes):
            in_blocks = shared.issuperset(broadcast.axes)
            terms = real_axes(stage.node.inner_axes)
            roles = Roles(packed, broadcast)
            choices.append(_for_blocks(roles, terms, target) if in_blocks else roles)
    return min(choices, key=lambda choice: _cycles(schedule, stage, choice, target))


def guarding_variables(value: Expr) -> set[Var]:
    conditions = (c for expr in walk([value]) if isinstance(expr, When) for c in expr.conditions)
    return {variable for condition in conditions for variable in variables_of(condition)}


def _for_blocks(roles: Roles, terms: Sequence[Var], target: Target) -> Roles:
    packed, broadcast = roles.packed, roles.broadcast
    # Each panel passes over all the rows, which is slow if a term's lie side by side.
    if not _runs_along(broadcast.value, terms):
        return replace(roles, stages_rows=_is_far(broadcast, terms))
    if not _streams(packed, broadcast, target):
        return roles
    depth = product(axis.extent for axis in terms)
    is_shallow = isinstance(depth, int) and depth <= _MOST_BANDED_TERMS
    return replace(roles, is_streamed=True, is_banded=is_shallow and _is_far(packed, terms))


def _is_far(factor: Factor, terms: Sequence[Var]) -> bool:
    """Whether a factor is a matrix with a long row for each term."""
    read = factor.value
    if len(terms) != 1 or not (isinstance(read, Read) and lies_in_rows(factor)):
        return False
    return hint(stride_along(offset(read), terms[0]) or 0) * read.dtype.itemsize >= _FAR


def _streams(packed: Factor, broadcast: Factor, target: Target) -> bool:
    columns, rows = side_length(packed.axes), side_length(broadcast.axes)
    is_plain = all(isinstance(f.value, Read) and not f.value.children for f in (packed, broadcast))
    fills_the_cores = columns >= 8 * target.cores * target.lanes(packed.value.dtype.itemsize)
    return is_plain and fills_the_cores and rows <= min(columns, _MOST_STREAMED_ROWS)


def _runs_along(value: Expr, axes: Sequence[Var]) -> bool:
    return all(any(stride_along(offset(r), a) == 1 for a in axes) for r in reads_in([value]))


def _run_length(read: Read, loops: Sequence[Var]) -> int:
    """How many neighbouring elements `loops` walk through, as a filter's channels and taps do."""
    at, length = offset(read), 1
    for axis in sorted(loops, key=lambda axis: abs(hint(stride_along(at, axis) or 0))):
        length *= hint(axis.extent) if stride_along(at, axis) == length else 1
    return length


def _cycles(schedule: Schedule, stage: Stage, roles: Roles, target: Target) -> float:
    """A rough time for one batch element."""
    node, itemsize = stage.node, stage.node.result.dtype.itemsize
    columns, rows = side_length(roles.packed.axes), side_length(roles.broadcast.axes)
    depth, lanes = example_count(node.inner_axes), target.lanes(itemsize)

    multiplying = math.ceil(columns / lanes) * rows * depth / 2
    packing = 0.15 if _runs_along(roles.packed.value, roles.packed.axes) else 0.4
    if not all(
        _runs_along(read, roles.packed.axes) or _run_length(read, node.inner_axes) >= 8
        for read in reads_in([roles.packed.value])
    ):
        packing = 2  # It is gathered, as a strided convolution's image is.
    if roles.is_streamed:
        packing *= 6 / lanes  # No other thread packs the same panel, and none waits for memory.
    elif columns * depth * itemsize > target.l2_bytes:
        packing += 0.5
    cycles = multiplying + packing * columns * depth
    broadcast = roles.broadcast.value
    is_across = not _runs_along(broadcast, node.inner_axes)
    if not isinstance(broadcast, Read):  # It is staged again for each block of columns.
        staging = 3 if guarding_variables(broadcast) else 0.6 if is_across else 0.2
        again = (math.ceil(columns / MOST_PACKED_COLUMNS) - 1) * instructions([broadcast]) / lanes
        cycles += (staging + again) * rows * depth
    elif roles.stages_rows:
        cycles += multiplying * 0.1 + 0.3 * rows * depth
    elif is_across:
        cycles += multiplying * 0.1
    output = schedule.cluster.outputs[-1]
    writer = schedule.producer(output)
    if writer and not _runs_along(output[writer.node.axes], roles.packed.axes):
        cycles += 0.4 * rows * columns
    return cycles
