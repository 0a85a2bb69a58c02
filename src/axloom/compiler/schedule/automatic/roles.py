"""Which factor of a contraction is packed into panels, and which is broadcast in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from axloom.compiler.schedule.automatic.panels import Panels, panels_of
from axloom.compiler.schedule.automatic.tiles import MOST_PACKED_COLUMNS, register_tile
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.hardware import CACHE_LINE, Target
from axloom.ir.axes import Factor, offset, real_axes
from axloom.ir.expr import Expr, Read, When, reads_in, walk
from axloom.ir.graph import example_count
from axloom.ir.index import Var, hint, product, stride_along, variables_of
from axloom.ir.work import example_step, instructions, lies_in_rows, side_length

_MOST_STREAMED_ROWS = 512
_MOST_BANDED_TERMS = 1 << 14
"""A band's blocks are shallow, so more terms would make the sum of the blocks drift."""
_MOST_ROWS_IN_PLACE = 16
_FEWEST_COLUMNS_TO_STAGE = 96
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
    streams, depth = _streams(packed, broadcast, target), product(a.extent for a in terms)
    is_shallow = isinstance(depth, int) and depth <= _MOST_BANDED_TERMS
    is_banded = streams and is_shallow and _pitch(packed, terms) >= _FAR
    if _runs_along(broadcast.value, terms):
        return replace(roles, is_streamed=streams, is_banded=is_banded)
    # Each panel passes over all the rows, which is slow if many lie side by side for each term.
    if is_banded and 0 < _pitch(broadcast, terms) <= _FAR:
        return replace(roles, is_streamed=True, is_banded=True)
    is_repaid = side_length(packed.axes) >= _FEWEST_COLUMNS_TO_STAGE
    return replace(roles, stages_rows=is_repaid and _pitch(broadcast, terms) > CACHE_LINE)


def _pitch(factor: Factor, terms: Sequence[Var]) -> int:
    """The bytes from one term to the next, if a factor is a matrix with a row for each."""
    read = factor.value
    if not (isinstance(read, Read) and lies_in_rows(factor)):
        return 0
    return min(hint(stride_along(offset(read), term) or 0) for term in terms) * read.dtype.itemsize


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
    for axis in sorted(loops, key=lambda axis: example_step(at, axis)):
        length *= hint(axis.extent) if stride_along(at, axis) == length else 1
    return length


def _vectors(columns: int, run: int, itemsize: int, target: Target) -> float:
    """How many hold the columns. No panel goes on past a `run` of results, such as one image."""
    lanes = target.lanes(itemsize)
    if not 1 < run < columns:
        return math.ceil(columns / lanes)
    width = register_tile(run, itemsize, target).width
    return columns / run * math.ceil(run / width) * width / lanes


def _cycles(schedule: Schedule, stage: Stage, roles: Roles, target: Target) -> float:
    """A rough time for one batch element."""
    node, itemsize = stage.node, stage.node.result.dtype.itemsize
    columns, rows = side_length(roles.packed.axes), side_length(roles.broadcast.axes)
    depth, lanes = example_count(node.inner_axes), target.lanes(itemsize)

    output = schedule.cluster.outputs[-1]
    writer = schedule.producer(output)
    written = output[writer.node.axes] if writer else None
    run = _run_length(written, roles.packed.axes) if written else 1
    multiplying = _vectors(columns, run, itemsize, target) * rows * depth / 2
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
    elif _pitch(roles.broadcast, real_axes(node.inner_axes)) > _FAR:
        cycles += multiplying * 0.1 + 0.3 * rows * depth  # It is copied, or misses the cache.
    elif is_across:
        cycles += multiplying * 0.1
    if written and not _runs_along(written, roles.packed.axes):
        cycles += 0.4 * rows * columns
    return cycles
