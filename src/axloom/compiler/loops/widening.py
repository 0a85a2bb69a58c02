"""Wide loads and stores for a GPU, whose threads have no vector arithmetic.

    vectorize l < 4:                       vectorize l < 4: a[l] = x[4*t + l]
      y[4*t + l] = f(x[4*t + l])     =>    unroll l < 4:    b[l] = f(a[l])
                                           vectorize l < 4: y[4*t + l] = b[l]

Afterwards, every vectorized loop is such a copy, aligned to its own size. The order of the lanes is
free to change because they are independent, and a wide load runs only where every lane would load.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

from axloom.compiler.loops.ir import (
    Block,
    For,
    If,
    LoopNest,
    Mark,
    Statement,
    Store,
    map_statements,
    stores_in,
)
from axloom.ir.axes import offset
from axloom.ir.expr import Expr, Guard, Guards, Read, Tensor, When, walk, when
from axloom.ir.index import Index, Var, hint, stride_along, variables_of
from axloom.ir.rewrite import Rewriter, substitute

_Allocator: TypeAlias = Callable[[Read, Var], Read | None]


def is_aligned_run(position: Index, lane: Var) -> bool:
    return stride_along(position, lane) == 1 and (position - lane) % lane.extent == 0


def widen_accesses(nest: LoopNest) -> LoopNest:
    arguments, vectors = {*nest.inputs, *nest.outputs}, list[Tensor]()

    def register_for(access: Read, lane: Var) -> Read | None:
        """The lane's element of a new temporary, if one wide access can serve all the lanes."""
        if access.tensor not in arguments or not is_aligned_run(offset(access), lane):
            return None
        vectors.append(Tensor(f"{access.tensor.name}_vector", (lane.extent,), access.dtype))
        return vectors[-1][lane]

    def change(statement: Statement) -> Statement | Block:
        if isinstance(statement, For) and statement.mark is Mark.VECTORIZE:
            return _widened_loop(statement, register_for)
        return statement

    body = map_statements(nest.body, change)
    return replace(nest, body=body, temporaries=(*nest.temporaries, *vectors))


def _widened_loop(loop: For, register_for: _Allocator) -> Block:
    lane, conditions = loop.var, [_for_all_lanes(each, loop.var) for each in loop.conditions]
    one_by_one = tuple(For(lane, (s,), Mark.UNROLL, loop.conditions) for s in loop.body)
    if any(stride_along(condition, lane) is None for condition in conditions):
        return one_by_one
    wide = tuple(s for store in stores_in(loop.body) for s in _widened(store, lane, register_for))
    if len(wide) == len(loop.body):
        return one_by_one
    ends = [substitute(c, {lane: end}) for c in conditions for end in (0, lane.extent - 1)]
    may_be_partial = any(lane in variables_of(condition) for condition in conditions)
    otherwise = one_by_one if may_be_partial else ()
    return (If(tuple(dict.fromkeys(ends)), wide, otherwise),) if conditions else wide


def _widened(store: Store, lane: Var, register_for: _Allocator) -> Iterator[Statement]:
    if store.masked:
        yield For(lane, (store,), Mark.UNROLL)
        return

    def uniform(expr: Expr) -> Expr:
        if not isinstance(expr, When):
            return expr
        return when((_for_all_lanes(c, lane) for c in expr.conditions), expr.then, expr.otherwise)

    values, loaded = tuple(map(Rewriter(replace=uniform), store.values)), dict[Expr, Expr]()
    for read, guards in _guarded_reads(values, lane):
        if element := register_for(read, lane):
            loaded[read] = element
            copy: Block = (For(lane, (Store((element,), (read,)),), Mark.VECTORIZE),)
            for guard in reversed(guards):
                copy = (If(guard.conditions, *((copy, ()) if guard.holds else ((), copy))),)
            yield from copy
    targets = tuple(t if store.combiner else register_for(t, lane) or t for t in store.targets)
    values = tuple(map(Rewriter(replace=lambda expr: loaded.get(expr, expr)), values))
    yield For(lane, (Store(targets, values, store.combiner),), Mark.UNROLL)
    for target, element in zip(store.targets, targets):
        if element is not target:
            yield For(lane, (Store((target,), (element,)),), Mark.VECTORIZE)


def _for_all_lanes(condition: Index, lane: Var) -> Index:
    """An equivalent condition without `lane`, if all the lanes of a vector agree on it."""
    whole = condition // hint(lane.extent)
    return whole if lane in variables_of(condition) - variables_of(whole) else condition


def _guarded_reads(values: Sequence[Expr], lane: Var) -> list[tuple[Read, Guards]]:
    """The reads that all lanes make or none does, each with the choices that lead to it."""
    order = walk(values)
    guards: dict[Expr, Guards | None] = dict.fromkeys(values, ())
    for expr in reversed(order):
        own = guards[expr]
        reached = [(child, own) for child in expr.children]
        if isinstance(expr, When):
            is_uniform = own is not None and lane not in Guard(expr.conditions).variables
            reached[-2:] = (
                (side, (*(own or ()), Guard(expr.conditions, holds)) if is_uniform else None)
                for side, holds in zip(expr.operands, (True, False))
            )
        for child, path in reached:
            guards[child] = _wider(guards.get(child, path), path)
    reads = (expr for expr in order if isinstance(expr, Read))
    return [(read, path) for read in reads if (path := guards[read]) is not None]


def _wider(first: Guards | None, second: Guards | None) -> Guards | None:
    """Guards that hold exactly where either argument does, or None if there are none."""
    if () in (first, second):
        return ()
    if first is None or second is None:
        return None
    shorter, longer = sorted((first, second), key=len)
    return shorter if longer[: len(shorter)] == shorter else None
