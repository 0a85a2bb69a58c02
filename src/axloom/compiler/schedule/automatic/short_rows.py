"""Vectors that run on across rows shorter than themselves, as over an image's three colours.

    for i: for c < 3:                 for o: unroll b < 3: vectorize l < 16:
      y[i, c] = x[i, c] * s[c]   =>     y[48*o + 16*b + l] = x[48*o + 16*b + l] * s[(16*b + l) % 3]

What depends on the position in the row repeats every few vectors, so it is gathered only once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from axloom.compiler.schedule.automatic.accesses import element_bytes, index_walks, walks_as_one
from axloom.compiler.schedule.automatic.sharing import merge_everywhere
from axloom.compiler.schedule.automatic.vectors import is_gathered_often
from axloom.compiler.schedule.schedule import Schedule
from axloom.hardware import Target
from axloom.ir.axes import is_unguarded
from axloom.ir.graph import Map
from axloom.ir.index import Var, hint, variables_of
from axloom.ir.work import instructions

_MOST_INSTRUCTIONS = 400
_FEWEST_PERIODS = 8


@dataclass(frozen=True)
class ShortRows:
    rows: Var
    row: Var
    lanes: int
    period: int
    """In vectors."""


def short_rows(schedule: Schedule, shared: Sequence[Var], target: Target) -> ShortRows | None:
    """`shared` is in memory order."""
    stage, *others = schedule.stages
    if others or not isinstance(stage.node, Map) or len(shared) < 2:
        return None
    (rows, row), lanes = shared[-2:], target.lanes(element_bytes(stage))
    if not isinstance(row.extent, int) or row.extent >= lanes:
        return None
    period = row.extent // math.gcd(row.extent, lanes)
    is_small = period * instructions(stage.node.bodies) <= _MOST_INSTRUCTIONS
    is_long = hint(rows.extent) * row.extent >= _FEWEST_PERIODS * period * lanes
    walks = index_walks(schedule, stage)
    repeats = all(walks_as_one(at, rows, row) or variables_of(at) <= {row} for at in walks)
    is_direct = not any(read.children for read in stage.node.reads)
    fits = is_small and is_long and repeats and is_direct
    return ShortRows(rows, row, lanes, period) if fits else None


def merge_groups(schedule: Schedule, shared: list[Var], target: Target) -> list[Var]:
    """`shared`, with its last two loops as one if only small tables tell them apart, as a mean
    does the groups of a pixel's channels. Each thread then spreads the tables out once."""
    stage, *others = schedule.stages
    if others or not isinstance(stage.node, Map) or len(shared) < 3:
        return shared
    *outer, groups, members = shared
    size = element_bytes(stage)
    lanes, length = target.lanes(size), groups.extent * members.extent
    wastes_lanes = hint(members.extent) < 4 * lanes and hint(members.extent) % lanes != 0
    if not (wastes_lanes and isinstance(length, int) and length * size <= target.l1_bytes // 4):
        return shared
    tables = {
        schedule.offset(stage, read)
        for read in stage.node.reads
        if is_unguarded(read) and is_gathered_often(schedule, stage, read, shared)
    }
    walks = (at for at in index_walks(schedule, stage) if at not in tables)
    if not all(walks_as_one(at, groups, members) for at in walks):
        return shared
    return [*outer, merge_everywhere(schedule, groups, members)]
