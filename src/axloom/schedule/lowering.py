"""From a schedule to a loop nest. This is the only place where loops are made.

Every temporary is allocated whole, with one axis for each loop; compaction shrinks it later.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from axloom.ir.axes import point_of
from axloom.ir.expr import Expr, Read, Tensor
from axloom.ir.graph import Reduce, Scan, Scatter
from axloom.ir.index import Index, Var, is_nonnegative, stride_along, variables_of
from axloom.ir.rewrite import Rewriter, substitute
from axloom.loops.ir import Block, For, LoopNest, Mark, Prefetch, Statement, Store
from axloom.schedule.domain import Inner, lineage, values_of
from axloom.schedule.inlining import loop_groups
from axloom.schedule.schedule import Schedule, own_element
from axloom.schedule.stage import Stage


def lower(schedule: Schedule) -> LoopNest:
    lowering = _Lowering(schedule)
    body = lowering.block(schedule.stages, 0)
    cluster, temporaries = schedule.cluster, (*lowering.buffers.values(), *lowering.states.values())
    return LoopNest(cluster.inputs, cluster.outputs, cluster.signature[1], temporaries, body)


class _Lowering:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.buffers: dict[Tensor, Tensor] = {}
        """For each temporary, its buffer."""
        self.states: dict[Tensor, Tensor] = {}
        """For each result of a scan, the buffer of its running state."""
        for stage in schedule.stages:
            shape = tuple(axis.extent for axis in stage.storage)
            for result in stage.node.results:
                if schedule.is_temporary(result):
                    self.buffers[result] = Tensor(result.name, shape, result.dtype)
                if isinstance(stage.node, Scan):
                    across = tuple(a.extent for a in stage.storage if not stage.carries(a))
                    self.states[result] = Tensor(f"{result.name}_state", across, result.dtype)

    def block(self, stages: Sequence[Stage], depth: int) -> Block:
        """The statements of `stages`, inside the `depth` loops that they share."""
        statements: list[Statement] = []
        for group in loop_groups(self._schedule, stages, depth):
            if len(group[0].nest) == depth:
                statements += self._statements(group[0])
                continue
            axis = group[0].nest[depth]
            owners = [stage for stage in group if axis in stage.loops]
            for stage in owners:
                if axis is next(filter(stage.carries, stage.loops), None):
                    statements += self._initialisation(stage, axis)
            owner, is_parallel = owners[-1], depth < len(self._schedule.parallel)
            is_parallel = is_parallel and any(not self._schedule.consumers(s) for s in group)
            mark = Mark.PARALLEL if is_parallel else owner.marks.get(axis)
            hints = [hint for stage in owners for hint in _prefetches(stage, axis)]
            statements += _loop(owner.loops, axis, mark, (*hints, *self.block(group, depth + 1)))
        return tuple(statements)

    def _initialisation(self, stage: Stage, first_carried: Var) -> Block:
        node = stage.node
        if not isinstance(node, Reduce | Scan):
            return ()
        start = tuple(node.combiner.start([result.dtype for result in node.results]))
        position = stage.loops.index(first_carried)
        inner = [axis for axis in stage.loops[position:] if not stage.carries(axis)]
        loops = stage.loops[:position] + inner
        body: Block = (Store(self._state(stage), start, padded=self._is_padded(stage, loops)),)
        for axis in reversed(inner):
            body = _loop(loops, axis, stage.marks.get(axis), body)
        return body

    def _statements(self, stage: Stage) -> Block:
        node = stage.node
        padded = self._is_padded(stage, stage.loops)
        if isinstance(node, Scatter):
            target, value = self._lowered(stage, [own_element(node, node.result), node.value])
            assert isinstance(target, Read)
            return (Store((target,), (value,), node.combiner),)
        values = self._lowered(stage, node.bodies)
        if isinstance(node, Scan):
            state = self._state(stage)
            return Store(state, values, node.combiner), Store(self._results(stage), state)
        reduces = isinstance(node, Reduce) and any(map(stage.carries, stage.loops))
        combiner = node.combiner if reduces and isinstance(node, Reduce) else None
        return (Store(self._state(stage), values, combiner, padded),)

    def _state(self, stage: Stage) -> tuple[Read, ...]:
        """What the stage's combiner folds into."""
        if not isinstance(stage.node, Scan):
            return self._results(stage)
        at = point_of(a for a in stage.storage if not stage.carries(a))
        return tuple(self.states[result][at] for result in stage.node.results)

    def _results(self, stage: Stage) -> tuple[Read, ...]:
        values = values_of(stage.loops)
        at = tuple(values[axis] for axis in stage.storage)
        return tuple(
            self.buffers[result][at]
            if result in self.buffers
            else self._access(stage, own_element(stage.node, result))
            for result in stage.node.results
        )

    def _access(self, stage: Stage, access: Read) -> Read:
        tensor = access.tensor
        buffer = self.buffers[tensor] if self._schedule.is_temporary(tensor) else tensor
        return buffer[self._schedule.position(stage, access)]

    def _lowered(self, stage: Stage, exprs: Sequence[Expr]) -> tuple[Expr, ...]:
        """`exprs` in terms of buffers and of the stage's loops."""
        to_buffers = Rewriter(
            replace=lambda e: (
                self._access(stage, e) if isinstance(e, Read) and e.tensor in self.buffers else e
            )
        )
        to_loops = Rewriter(values_of(stage.loops))
        return tuple(to_loops(to_buffers(expr)) for expr in exprs)

    def _is_padded(self, stage: Stage, loops: Sequence[Var]) -> bool:
        lane = stage.lane
        if lane not in loops or lane is None or stage.carries(lane):
            return False
        return all(result in self.buffers for result in stage.node.results) and not any(
            stage.carries(axis)
            for condition in _conditions(loops, lane)
            for axis in variables_of(condition)
        )


def _loop(loops: Sequence[Var], axis: Var, mark: Mark | None, body: Block) -> Block:
    if axis.extent == 1:
        return body
    return (For(axis, body, mark, tuple(_conditions(loops, axis))),)


def _prefetches(stage: Stage, axis: Var) -> Iterator[Prefetch]:
    for hint in stage.prefetches:
        if [loop for loop in stage.loops if loop in variables_of(hint.offset)][-1:] == [axis]:
            yield hint


def _conditions(loops: Sequence[Var], axis: Var) -> Iterator[Index]:
    """What keeps `axis` inside each unevenly split axis that it is a part of.

    The loops further in are taken at 0, so no loop is entered with nothing to do.
    """
    values = values_of(loops)
    further_in = loops[loops.index(axis) + 1 :]
    inners = (a for loop in loops for a in lineage(loop) if isinstance(a, Inner))
    splits = {(inner.whole, inner.factor): values[inner] for inner in inners}
    for (whole, factor), within in splits.items():
        room = whole.extent - 1 - values[whole]
        if whole.extent % factor == 0 or any(stride_along(room, a) is None for a in further_in):
            continue
        at_start = dict.fromkeys(further_in, 0)
        room = substitute(room, at_start)
        # The outer part alone never leaves the axis: that is how its extent was chosen.
        can_leave = substitute(within, at_start) != 0
        if can_leave and axis in variables_of(room) and not is_nonnegative(room):
            yield room
