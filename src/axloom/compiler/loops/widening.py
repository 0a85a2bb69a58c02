"""A GPU's thread has no vector arithmetic, but it can move several elements in one access.

    vectorize l < 4:                       vectorize l < 4: a[l] = x[4*t + l]
      y[4*t + l] = f(x[4*t + l])     =>    unroll l < 4:    b[l] = f(a[l])
                                           vectorize l < 4: y[4*t + l] = b[l]

Afterwards, every vectorized loop is such a copy, aligned to its own size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from axloom.compiler.loops.ir import (
    Block,
    For,
    If,
    LoopNest,
    Mark,
    Statement,
    Store,
    blocks_of,
    with_blocks,
)
from axloom.ir.axes import offset
from axloom.ir.expr import Expr, Guard, Guards, Read, Tensor, When, walk, when
from axloom.ir.index import Index, Var, hint, stride_along, variables_of
from axloom.ir.rewrite import Rewriter, substitute


def is_aligned_run(position: Index, lane: Var) -> bool:
    return stride_along(position, lane) == 1 and (position - lane) % lane.extent == 0


def widen_accesses(nest: LoopNest) -> LoopNest:
    widener = _Widener(frozenset((*nest.inputs, *nest.outputs)))
    body = tuple(widener.block(nest.body))
    return replace(nest, body=body, temporaries=(*nest.temporaries, *widener.vectors))


class _Widener:
    def __init__(self, arguments: frozenset[Tensor]) -> None:
        self._arguments = arguments
        self.vectors: list[Tensor] = []

    def block(self, block: Block) -> Iterator[Statement]:
        for statement in block:
            if isinstance(statement, For) and statement.mark is Mark.VECTORIZE:
                yield from self._loop(statement)
            else:
                yield with_blocks(statement, [tuple(self.block(b)) for b in blocks_of(statement)])

    def _loop(self, loop: For) -> Block:
        lane, conditions = loop.var, [_for_all_lanes(each, loop.var) for each in loop.conditions]
        one_by_one = tuple(For(lane, (s,), Mark.UNROLL, loop.conditions) for s in loop.body)
        if any(stride_along(condition, lane) is None for condition in conditions):
            return one_by_one
        stores = [store for store in loop.body if isinstance(store, Store)]
        wide = tuple(statement for store in stores for statement in self._store(store, lane))
        if len(wide) == len(stores):
            return one_by_one
        ends = [substitute(c, {lane: end}) for c in conditions for end in (0, lane.extent - 1)]
        may_be_partial = any(lane in variables_of(condition) for condition in conditions)
        otherwise = one_by_one if may_be_partial else ()
        return (If(tuple(dict.fromkeys(ends)), wide, otherwise),) if conditions else wide

    def _store(self, store: Store, lane: Var) -> Iterator[Statement]:
        if store.masked:
            yield For(lane, (store,), Mark.UNROLL)
            return
        loaded: dict[Expr, Expr] = {}

        def narrowed(expr: Expr) -> Expr:
            if isinstance(expr, When):
                conditions = (_for_all_lanes(each, lane) for each in expr.conditions)
                return when(conditions, expr.then, expr.otherwise)
            return expr

        values = tuple(map(Rewriter(replace=narrowed), store.values))
        for read, guards in _guarded_reads(values, lane):
            if self._is_run(read, lane):
                loaded[read] = element = self._vector(read, lane)
                copy: Block = (For(lane, (Store((element,), (read,)),), Mark.VECTORIZE),)
                for guard in reversed(guards):
                    copy = (If(guard.conditions, *((copy, ()) if guard.holds else ((), copy))),)
                yield from copy
        is_plain = store.combiner is None
        stored = {
            t: self._vector(t, lane) for t in store.targets if is_plain and self._is_run(t, lane)
        }
        values = tuple(map(Rewriter(replace=lambda expr: loaded.get(expr, expr)), values))
        targets = tuple(stored.get(target, target) for target in store.targets)
        yield For(lane, (Store(targets, values, store.combiner),), Mark.UNROLL)
        for target, element in stored.items():
            yield For(lane, (Store((target,), (element,)),), Mark.VECTORIZE)

    def _is_run(self, access: Read, lane: Var) -> bool:
        return access.tensor in self._arguments and is_aligned_run(offset(access), lane)

    def _vector(self, like: Read, lane: Var) -> Read:
        self.vectors.append(Tensor(f"{like.tensor.name}_vector", (lane.extent,), like.dtype))
        return self.vectors[-1][lane]


def _for_all_lanes(condition: Index, lane: Var) -> Index:
    """The same condition without the lane, where all the lanes of a vector agree on it."""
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
    """Guards that hold wherever either does, and only where the value is computed."""
    if () in (first, second):
        return ()
    if first is None or second is None:
        return None
    shorter, longer = sorted((first, second), key=len)
    return shorter if longer[: len(shorter)] == shorter else None
