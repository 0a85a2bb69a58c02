"""Which factor of a contraction is packed into panels, and which is broadcast in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from axloom.ir.axes import Factor, offset
from axloom.ir.cost import instructions, side_length
from axloom.ir.expr import Expr, Read, When, reads_in, walk
from axloom.ir.graph import example_count
from axloom.ir.index import Var, hint, stride_along, variables_of
from axloom.schedule.automatic.panels import Panels, panels_of
from axloom.schedule.automatic.tiles import MOST_PACKED_COLUMNS
from axloom.schedule.schedule import Schedule
from axloom.schedule.stage import Stage
from axloom.targets.description import Target

_MOST_STREAMED_ROWS = 512


@dataclass(frozen=True)
class Roles:
    packed: Factor
    broadcast: Factor
    is_streamed: bool = False
    """The packed factor is the larger, so each panel meets every row while the next is fetched."""
    panels: Panels | None = None
    """Where it is a frozen weight, which needs no copy."""

    def like(self, model: Roles) -> Roles:
        is_alike = set(self.packed.axes) == set(model.packed.axes)
        packed, broadcast = (self.packed, self.broadcast)[:: 1 if is_alike else -1]
        return Roles(packed, broadcast, model.is_streamed, model.panels)


def assign_roles(
    schedule: Schedule, stage: Stage, factors: tuple[Factor, Factor], target: Target
) -> Roles:
    choices, shared = [], set(schedule.shared)
    for packed, broadcast in (factors, factors[::-1]):
        if panels := panels_of(packed, schedule.cluster):
            return Roles(packed, broadcast, True, panels)
        if shared.issuperset(packed.axes):
            streams = shared.issuperset(broadcast.axes) and _streams(packed, broadcast, target)
            # Each panel passes over all the rows, which is slow if a term's lie side by side.
            streams = streams and _runs_along(broadcast.value, stage.node.inner_axes)
            choices.append(Roles(packed, broadcast, streams))
    return min(choices, key=lambda choice: _cycles(schedule, stage, choice, target))


def guarding_variables(value: Expr) -> set[Var]:
    conditions = (c for expr in walk([value]) if isinstance(expr, When) for c in expr.conditions)
    return {variable for condition in conditions for variable in variables_of(condition)}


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
    elif is_across:
        cycles += multiplying * 0.1
    output = schedule.cluster.outputs[-1]
    writer = schedule.producer(output)
    if writer and not _runs_along(output[writer.node.axes], roles.packed.axes):
        cycles += 0.4 * rows * columns
    return cycles
