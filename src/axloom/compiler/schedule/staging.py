"""The steps that add a stage to a schedule, or remove one.

Each moves work between stages without changing any value, except that `rfactor` and a wider
`cache_write` change the rounding of a floating-point sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import Derived, Inner, Merged, Outer, lineage, restricted, roots
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage, own_element
from axloom.errors import ScheduleError
from axloom.ir.axes import element_at, is_unguarded, point_of, real_axes, ties
from axloom.ir.checks import can_raise
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Read, Tensor, When, walk
from axloom.ir.graph import Compute, Map, Reduce
from axloom.ir.index import Var
from axloom.ir.printer import Printer
from axloom.ir.rewrite import Rewriter, redirecting
from axloom.ir.work import instructions

_LARGEST_BODY = 4096
"""Instructions in a stage after `recompute`. The limit bounds compile time."""


def stage_value(schedule: Schedule, consumer: Stage, value: Expr, name: str) -> Stage:
    """Compute `value`, a part of the consumer's body, in a temporary ahead of the consumer.

    The new stage starts with those of the consumer's loops that `value` depends on.
    """
    if not can_run_ahead(consumer.node, value):
        raise ScheduleError(f"{consumer.name}: {text_of(consumer, value)} is not always computed")
    used, real = set(value.variables), consumer.real_roots
    loops = [loop for axis in consumer.loops if (loop := restricted(axis, real))]
    for axis in loops * len(loops):
        if not used.isdisjoint(roots(axis)):
            used.update(roots(axis))
    dims = tuple(dict.fromkeys(r for axis in loops for r in roots(axis) if r in used))
    name = schedule.fresh_name(name)
    if consumer.journal.is_open:
        consumer.record("stage", _operand_name(consumer, value), name=name)
    copy = Tensor(name, tuple(dim.extent for dim in dims), value.dtype)
    staged = _staged(schedule, consumer, Map((copy,), dims, (value,), consumer.node.origins), loops)
    _rewrite(schedule, consumer, lambda expr: copy[dims] if expr is value else expr)
    return staged


def stage_tensor(schedule: Schedule, consumer: Stage, tensor: Tensor, name: str) -> Stage:
    """Let `consumer` read a copy of `tensor`, at the same indices."""
    name, tied = schedule.fresh_name(name), ties(consumer.node, tensor)
    consumer.record("stage", tensor.name, name=name)
    dims: list[Var] = []
    for number, extent in enumerate(tensor.shape):
        own = tied.get(number)
        dims.append(own if own and own not in dims else Var(f"{name}{number}", extent))
    copy = Tensor(name, tensor.shape, tensor.dtype)
    node = Map((copy,), tuple(dims), (tensor[point_of(dims)],), consumer.node.origins)
    staged = _staged(schedule, consumer, node, consumer.loops)
    _rewrite(schedule, consumer, redirecting({tensor: copy}))
    return staged


def read_from(schedule: Schedule, consumer: Stage, staged: Stage) -> None:
    """Let `consumer` read `staged` instead of computing the same value itself."""
    node = staged.node
    is_earlier = schedule.stages.index(staged) < schedule.stages.index(consumer)
    if not (is_earlier and isinstance(node, Map) and node.body in walk(consumer.node.bodies)):
        raise ScheduleError(f"{consumer.name}: {staged.name} is no earlier copy of a part of it")
    if not {a for root in consumer.real_roots for a in lineage(root)}.issuperset(staged.real_roots):
        raise ScheduleError(f"{consumer.name}: {staged.name} has loops that it has not")
    consumer.record("read_from", staged.name)
    value, element = node.body, own_element(node, node.result)
    _rewrite(schedule, consumer, lambda expr: element if expr is value else expr)


def cache_write(schedule: Schedule, stage: Stage, dtype: DType | None = None) -> list[Stage]:
    """Let `stage` compute into temporaries, and return the new stages that copy them to its
    results. A float32 sum may be kept in the wider `dtype`."""
    node = stage.node
    is_sum = isinstance(node, Reduce) and node.combiner is SUM
    widens = dtype is DType.FLOAT64 and is_sum and any(r.dtype.is_float for r in node.results)
    if dtype and not widens:
        rule = "only a floating-point sum can be kept wider, in float64"
        raise ScheduleError(f"{stage.name}: {rule}")
    stage.record("cache_write", dtype=dtype and dtype.label)
    local = tuple(
        replace(t, dtype=dtype) if dtype and t.dtype.is_float else t
        for t in _temporaries(schedule, node, "_acc", node.axes)
    )
    bodies = tuple(body.to(tensor.dtype) for body, tensor in zip(node.bodies, local))
    stage.node = replace(node, results=local, bodies=bodies)
    copies = []
    for result, tensor in zip(node.results, local):
        body = own_element(stage.node, tensor).to(result.dtype)
        copy = _like(stage, Map((result,), node.axes, (body,), node.origins))
        copy.loops = [a for a in stage.loops if stage.keeps_order(a) or not stage.carries(a)]
        copy.roots = tuple(r for r in stage.roots if any(r in lineage(a) for a in copy.loops))
        copy.marks = {axis: mark for axis, mark in stage.marks.items() if axis in copy.loops}
        copy.compute_at, copy.anchors = stage.compute_at, stage.anchors
        copy.sliding = stage.sliding if len(local) == 1 else None
        copy.storage_order = stage.storage_order
        copies.append(copy)
    stage.compute_at = _kept_position(stage)
    position = schedule.stages.index(stage) + 1
    schedule.stages[position:position] = copies
    schedule.relink()
    return copies


def rfactor(schedule: Schedule, stage: Stage, axes: Sequence[Var]) -> Stage:
    """Reduce over `axes` in a new stage of partial results, which `stage` then combines."""
    node = stage.node
    for axis in (axis for axis in axes if not stage.carries(axis)):
        raise stage.refusal(axis, "only the reduced loops of a reduction factor out")
    if not isinstance(node, Reduce) or not axes:
        raise ScheduleError(f"{stage.name}: rfactor needs reduced loops of a reduction")
    for axis in (a for loop in stage.loops for a in lineage(loop) if isinstance(a, Merged)):
        if stage.carries(axis) and any(isinstance(a, Outer | Inner) for a in lineage(axis)):
            raise stage.refusal(axis, "it merges pieces of a split, so rfactor cannot divide it")
        if stage.carries(axis) and not stage.broadcasts.isdisjoint(roots(axis)):
            raise stage.refusal(axis, "it holds an axis of extent 1; squeeze before rfactor")
    stage.record("rfactor", *axes)
    rest = tuple(axis for axis in stage.loops if stage.carries(axis) and axis not in axes)
    dims = (*real_axes(node.axes), *rest)
    results = _temporaries(schedule, node, "_part", dims)
    partial = _like(stage, replace(node, results=results, axes=dims, over=tuple(axes)))
    partial.roots = (*dims, *axes, *(r for r in stage.roots if r in stage.broadcasts))
    partial.loops, partial.marks = list(stage.loops), dict(stage.marks)
    partial.compute_at, partial.anchors = _kept_position(stage), stage.anchors
    partial.trivial, partial.prefetches, stage.prefetches = frozenset(), stage.prefetches, []
    stage.node = replace(node, over=rest, bodies=tuple(result[dims] for result in results))
    stage.roots = (*(root for root in stage.roots if root not in node.over), *rest)
    stage.loops = [axis for axis in stage.loops if axis not in axes]
    stage.marks = {axis: mark for axis, mark in stage.marks.items() if axis in stage.loops}
    for other in schedule.stages:
        other.anchors |= {(partial, axis) for holder, axis in other.anchors if holder is stage}
        other.anchors -= {(stage, axis) for axis in axes}
    schedule.stages.insert(schedule.stages.index(stage), partial)
    schedule.relink()
    return partial


def recompute(schedule: Schedule, stage: Stage) -> None:
    """Write the stage's expression out in each of its readers, and store nothing."""
    node = stage.node
    if not isinstance(node, Map) or schedule.escapes(stage):
        kind = "a result of the kernel" if isinstance(node, Map) else "a reduction"
        raise ScheduleError(f"{stage.name} is {kind}, so cannot be recomputed in its readers")
    if can_raise(node):
        raise ScheduleError(f"{stage.name} checks its values, so each must be computed")
    stage.record("recompute")

    def written_out(expr: Expr) -> Expr:
        is_own = isinstance(expr, Read) and expr.tensor is node.result
        return element_at(node, expr.at) if is_own and isinstance(expr, Read) else expr

    for consumer in schedule.consumers(stage):
        consumer.node = consumer.node.rewritten(Rewriter(replace=written_out))
        if instructions(consumer.node.bodies) > _LARGEST_BODY:
            raise ScheduleError(f"{consumer.name} would be too large with {stage.name} in it")
    schedule.stages.remove(stage)
    for other in schedule.stages:
        other.anchors = frozenset(anchor for anchor in other.anchors if anchor[0] is not stage)
    schedule.relink()


def clone(schedule: Schedule, stage: Stage, consumer: Stage) -> Stage:
    """Give `consumer` its own copy of `stage`."""
    if consumer not in schedule.consumers(stage):
        raise ScheduleError(f"{consumer.name} does not read {stage.name}")
    if len(schedule.consumers(stage)) == 1 and not schedule.escapes(stage):
        raise ScheduleError(f"{consumer.name} is already the only reader of {stage.name}")
    stage.record("clone", consumer.name)
    results = _temporaries(schedule, stage.node, "", stage.dims)
    twin = _like(stage, replace(stage.node, results=results))
    twin.roots, twin.loops, twin.marks = stage.roots, list(stage.loops), dict(stage.marks)
    schedule.stages.insert(schedule.stages.index(stage) + 1, twin)
    _rewrite(schedule, consumer, redirecting(dict(zip(stage.results, results))))
    return twin


def can_run_ahead(node: Compute, value: Expr) -> bool:
    """Whether `value` is safe to compute at every point, without the guards in `node`."""
    choices = (expr for expr in walk(node.bodies) if isinstance(expr, When))
    is_safe = isinstance(value, Read) and is_unguarded(value)
    is_safe = is_safe or value not in walk(side for choice in choices for side in choice.operands)
    return is_safe and not any(isinstance(v, Derived) for v in value.variables)


def _operand_name(stage: Stage, value: Expr) -> str | int:
    """A script's name for a part of the body. Text may hold sizes, so is the last resort."""
    if isinstance(value, Read) and len(stage.node.reads_of[value.tensor]) == 1:
        return value.tensor.name
    operands = stage.node.bodies[0].operands
    return operands.index(value) if value in operands else text_of(stage, value)


def text_of(stage: Stage, value: Expr) -> str:
    names = {root: Var(label, root.extent) for root, label in stage.labels.items()}
    return Printer().exprs([Rewriter(names)(value)])


def _staged(schedule: Schedule, consumer: Stage, node: Map, loops: Sequence[Var]) -> Stage:
    staged = Stage(node, schedule.journal)
    staged.labels = consumer.labels
    with schedule.journal.as_one_step():
        staged.lead_with(loops)
    schedule.stages.insert(schedule.stages.index(consumer), staged)
    return staged


def _temporaries(
    schedule: Schedule, node: Compute, suffix: str, axes: Sequence[Var]
) -> tuple[Tensor, ...]:
    """A new tensor over `axes` for each result of `node`."""
    shape = tuple(axis.extent for axis in axes)
    return tuple(Tensor(schedule.fresh_name(r.name + suffix), shape, r.dtype) for r in node.results)


def _like(model: Stage, node: Compute) -> Stage:
    stage = Stage(node, model.journal)
    stage.labels, stage.broadcasts, stage.trivial = model.labels, model.broadcasts, model.trivial
    return stage


def _kept_position(stage: Stage) -> int:
    """The position that keeps both halves of a divided stage in its shared and parallel loops."""
    parallel = takewhile(lambda axis: stage.marks.get(axis) is Mark.PARALLEL, stage.loops)
    return max(stage.compute_at, len(list(parallel)))


def _rewrite(schedule: Schedule, consumer: Stage, change: Callable[[Expr], Expr]) -> None:
    consumer.node = consumer.node.rewritten(Rewriter(replace=change))
    schedule.relink()
