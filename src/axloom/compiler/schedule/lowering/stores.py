"""The statements inside the loops: each stage's operation, reading and writing buffers."""

from __future__ import annotations

from collections.abc import Sequence

from axloom.compiler.loops.ir import Block, Let, Store
from axloom.compiler.schedule.axes import roots
from axloom.compiler.schedule.lowering.buffers import Layout
from axloom.compiler.schedule.lowering.placed import Placed
from axloom.compiler.schedule.lowering.placement import Placement
from axloom.compiler.schedule.stage import own_element
from axloom.ir.axes import point_of
from axloom.ir.expr import Call, Expr, Read, Tensor, const, select, when
from axloom.ir.graph import Reduce, Scan, Scatter
from axloom.ir.index import Index, Var
from axloom.ir.rewrite import Rewriter


class Stores:
    def __init__(self, placement: Placement) -> None:
        self._schedule, self._placed = placement.schedule, placement.stages
        self._names = {member: _Names(member) for member in self._placed.values()}
        self._layouts = {member: Layout(member) for member in self._placed.values()}
        self._buffers: dict[Tensor, Tensor] = {}
        """For each temporary, its buffer."""
        self._states: dict[Tensor, Tensor] = {}
        """For each result of a scan, the buffer of its running state."""
        for stage, member in self._placed.items():
            for result in stage.results:
                if self._schedule.is_temporary(result):
                    shape = self._layouts[member].shape
                    self._buffers[result] = Tensor(result.name, shape, result.dtype)
                if isinstance(stage.node, Scan):
                    across = tuple(axis.extent for axis in _across(member))
                    self._states[result] = Tensor(f"{result.name}_state", across, result.dtype)

    @property
    def temporaries(self) -> tuple[Tensor, ...]:
        return (*self._buffers.values(), *self._states.values())

    def is_argument(self, tensor: Tensor) -> bool:
        return not self._schedule.is_temporary(tensor)

    def start(self, member: Placed, may_pad: bool) -> Block:
        """What comes before the first term of a reduction or a scan."""
        node = member.stage.node
        if not isinstance(node, Reduce | Scan):
            return ()
        start = tuple(node.combiner.start([result.dtype for result in node.results]))
        store = Store(self._state(member), start, padded=may_pad and self._is_private(member))
        return (self._names[member].around(store),)

    def step(self, member: Placed, may_pad: bool) -> Let:
        node, around = member.stage.node, self._names[member].around
        if isinstance(node, Scatter):
            target, value = self._lowered(member, [own_element(node, node.result), _stored(node)])
            assert isinstance(target, Read)
            return around(Store((target,), (value,), node.combiner))
        values, state = self._lowered(member, node.bodies), self._state(member)
        if isinstance(node, Scan):
            return around(Store(state, values, node.combiner), Store(self._results(member), state))
        reduces = isinstance(node, Reduce) and any(map(member.carries, member.loops))
        combiner = node.combiner if reduces and isinstance(node, Reduce) else None
        return around(Store(state, values, combiner, may_pad and self._is_private(member)))

    def _is_private(self, member: Placed) -> bool:
        return not self._schedule.escapes(member.stage)

    def _state(self, member: Placed) -> tuple[Read, ...]:
        """What the stage's combiner folds into."""
        if not isinstance(member.stage.node, Scan):
            return self._results(member)
        return tuple(self._states[r][point_of(_across(member))] for r in member.stage.results)

    def _results(self, member: Placed) -> tuple[Read, ...]:
        node, rename = member.stage.node, Rewriter(self._names[member].bound)
        return tuple(
            self._buffers[result][self._layouts[member].written()]
            if result in self._buffers
            else result[rename.indices(own_element(node, result).at)]
            for result in node.results
        )

    def _lowered(self, member: Placed, exprs: Sequence[Expr]) -> tuple[Expr, ...]:
        """`exprs`, reading buffers in place of temporaries, and nothing past a window's axis."""
        names = self._names[member]
        to_loops = Rewriter(names.values)

        def from_buffer(expr: Expr) -> Expr:
            if not isinstance(expr, Read) or expr.tensor not in self._buffers:
                return expr
            stage = self._schedule.producer(expr.tensor)
            assert stage is not None
            producer = self._placed[stage]
            tied = [
                producer.name_of(dim)
                for dim, index in zip(stage.dims, expr.at)
                if index is names.bound.get(dim, dim)
                and member.name_of(dim) is producer.name_of(dim)
            ]
            at = self._layouts[producer].read(to_loops.indices(expr.at), tied, member.loops)
            return self._buffers[expr.tensor][at]

        values = map(Rewriter(names.bound, from_buffer), exprs)
        unguarded = (root for root, w in member.windows.items() if not member.is_guarded(w))
        positions = {root: names.values[names.bound[root]] for root in unguarded}
        exists = [end for root, at in positions.items() for end in (at, root.extent - 1 - at)]
        return tuple(when(exists, v, const(0, v.dtype)) if exists else v for v in values)


class _Names:
    """The variables of a stage's operation, bound to their values in terms of the loops."""

    def __init__(self, member: Placed) -> None:
        point = member.point()
        self.bound = {v: member.name_of(v) for v in point if member.name_of(v) is not v}
        """New variables for those that may mean a loop of another stage here."""
        self.bound.update((root, Var(root.name, root.extent)) for root in member.windows)
        named = ((self.bound.get(variable, variable), value) for variable, value in point.items())
        self.values: dict[Var, Index] = {name: value for name, value in named if name is not value}

    def around(self, *stores: Store) -> Let:
        used = {v for store in stores for e in (*store.targets, *store.values) for v in e.variables}
        names = sorted(used.intersection(self.values), key=lambda name: name.serial)
        return Let(tuple((name, self.values[name]) for name in names), stores)


def _stored(node: Scatter) -> Expr:
    """Under a mask, the element that stays is the target itself, so that it is not stored."""
    match node.value:
        case Call("select", (mask, new, Read(tensor, at))) if (
            tensor.storage is node.result.storage and at == node.at
        ):
            return select(mask, new, node.result[at])
    return node.value


def _across(member: Placed) -> list[Var]:
    carried = {root for loop in filter(member.carries, member.loops) for root in roots(loop)}
    return [axis for axis in member.storage if carried.isdisjoint(roots(axis))]
