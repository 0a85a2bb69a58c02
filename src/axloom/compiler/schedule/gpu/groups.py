"""The loops of a kernel, merged into as few as treat every stage alike."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import in_memory_order
from axloom.compiler.schedule.automatic.sharing import merge_everywhere
from axloom.compiler.schedule.automatic.streaming import overlapping_rows
from axloom.compiler.schedule.inlining.positions import descendants
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.ir.graph import Reduce, Scatter, example_count
from axloom.ir.index import Var

_STENCIL_ROWS = 4
_WINDOW = 64
"""Loops with no more points than this, as a pooling's, stay apart so as to be unrolled."""


@dataclass(frozen=True)
class Groups:
    shared: Var | None
    """The iterations that every stage has, and that are independent."""
    private: tuple[Var, ...]
    """The others. The `passing` ones come first, and then the longest strides."""
    passing: frozenset[Var]
    """Those in which every stage can stand together, as no stage waits for a reduction over one."""

    @property
    def loops(self) -> tuple[Var, ...]:
        return (self.shared, *self.private) if self.shared else self.private


def independent_loops(schedule: Schedule) -> list[Var]:
    """From the longest stride to the shortest."""
    last = schedule.stages[-1]
    loops = last.loops if isinstance(last.node, Scatter) else schedule.shared
    return in_memory_order(schedule, schedule.stages, loops)


def merge_alike(schedule: Schedule) -> Groups:
    stages, shared = schedule.stages, independent_loops(schedule)
    merge = functools.partial(merge_everywhere, schedule)
    if schedule.cluster.is_pointwise and (rows := overlapping_rows(stages, shared[:-1])):
        return _with_rows_in_turn(schedule, shared, rows)
    others = dict.fromkeys(axis for stage in stages for axis in stage.loops if axis not in shared)
    alike: dict[object, list[Var]] = defaultdict(list)
    for axis in in_memory_order(schedule, stages, others):
        is_ordered = any(stage.keeps_order(axis) for stage in stages)
        alike[axis if is_ordered else tuple(_role(schedule, s, axis) for s in stages)].append(axis)
    private: list[Var] = []
    for axes in alike.values():
        private += axes if example_count(axes) <= _WINDOW else [functools.reduce(merge, axes)]
    awaited = [s for s in stages if isinstance(s.node, Reduce) and _is_awaited(schedule, s)]
    passing = frozenset(a for a in private if not any(stage.carries(a) for stage in awaited))
    private.sort(key=lambda axis: axis not in passing)
    return Groups(functools.reduce(merge, shared) if shared else None, tuple(private), passing)


def _with_rows_in_turn(schedule: Schedule, shared: list[Var], rows: Var) -> Groups:
    """One thread takes a few rows of a stencil, and loads what they have in common once."""
    (stage,) = schedule.stages
    shared[shared.index(rows)], few = stage.split(rows, _STENCIL_ROWS)
    stage.mark(few, Mark.UNROLL)
    return Groups(functools.reduce(stage.merge, shared), (few,), frozenset([few]))


def _role(schedule: Schedule, stage: Stage, axis: Var) -> object:
    if axis not in stage.loops:
        return None
    return stage.carries(axis), *(edge.shares(axis) for edge in schedule.edges_from(stage))


def _is_awaited(schedule: Schedule, reduction: Stage) -> bool:
    """Whether a stage that follows from it goes over the reduced loops again."""
    reduced = set(filter(reduction.carries, reduction.loops))
    return any(not reduced.isdisjoint(stage.loops) for stage in descendants(schedule, reduction))
