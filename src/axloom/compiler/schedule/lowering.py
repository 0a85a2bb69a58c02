"""Lowering turns a schedule into a loop nest. Later passes only rewrite its loops.

    s: [io, ii, r], n = 10         for io < 3: for ii < 4 if 4*io + ii < 10:
                             =>      s[io, ii] = 0
                                     for r: let i = 4*io + ii: s[io, ii] += x[i, r]

Every temporary is allocated whole, with one axis for each loop. Compaction shrinks it later.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from axloom.compiler.loops.dependences import reads_memory
from axloom.compiler.loops.flat import flat_view
from axloom.compiler.loops.ir import (
    Block,
    For,
    Let,
    LoopNest,
    Mark,
    Prefetch,
    SortRow,
    Statement,
    Store,
)
from axloom.compiler.schedule.axes import Derived, Inner, lineage, roots, values_of
from axloom.compiler.schedule.extremes import first_position, meets_positions_in_order, next_state
from axloom.compiler.schedule.placement import (
    LoopTree,
    Placed,
    PlacedLoop,
    PlacementError,
    StageWindow,
    place,
)
from axloom.compiler.schedule.schedule import Schedule, stored_at
from axloom.compiler.schedule.sorts import BufferedSort
from axloom.compiler.schedule.stage import own_element
from axloom.compiler.schedule.windows import narrow
from axloom.ir.axes import point_of
from axloom.ir.expr import Expr, IndexValue, Read, Tensor, const, masked_parts, select, when
from axloom.ir.graph import Reduce, Scan, Scatter
from axloom.ir.index import (
    Index,
    Var,
    atoms_of,
    dense_strides,
    dot,
    is_nonnegative,
    is_within,
    maximum,
    minimum,
    stride_along,
    variables_of,
)
from axloom.ir.rewrite import Rewriter, redirecting, substitute

_MOST_LANES = 256
_MOST_COPIES = 1024
_MOST_ELEMENTS = 16384
"""To bound compile time: a vector's lanes, a statement's unrolled copies, and their product."""


def lower(schedule: Schedule, windows: bool = True) -> LoopNest:
    """With `windows`, a stage computes only the part that is read, in shorter loops."""
    placement = place(schedule)
    if windows:
        narrow(placement)
    stores, cluster = _Stores(placement), schedule.cluster
    body = _block(stores, placement.body, copies=1)
    return LoopNest(cluster.inputs, cluster.outputs, cluster.signature[1], stores.temporaries, body)


def _block(stores: _Stores, items: Sequence[PlacedLoop | Placed], copies: int) -> Block:
    statements: list[Statement] = []
    for item in items:
        if isinstance(item, Placed):
            statements.append(stores.step(item))
            continue
        axis, owners = item.axis, item.owners
        for member in owners:
            if axis is next(filter(member.carries, member.loops), None):
                statements += _initialisation(stores, member, axis)
        hints = (hint for member in owners for hint in _prefetches(member, axis, item.mark))
        prefetches = [hint for hint in hints if not stores.schedule.is_temporary(hint.tensor)]
        body = _block(stores, item.body, copies * _checked_copies(item, copies))
        guards = [c for member in owners for c in _guards(member, member.loops, axis)]
        guards += (c for member in owners for c in _limit_guards(member, axis, stores.schedule))
        guards += stores.ragged_guards(owners[0], axis) if len(item.members) == 1 else ()
        statements += _loop(owners[-1], axis, item.mark, guards, (*prefetches, *body))
    return tuple(statements)


def _initialisation(stores: _Stores, member: Placed, first_carried: Var) -> Block:
    position = member.loops.index(first_carried)
    inner = [axis for axis in member.loops[position:] if not member.carries(axis)]
    loops = member.loops[:position] + inner
    body = stores.start(member, loops)
    for axis in reversed(inner) if body else ():
        body = _loop(member, axis, member.mark(axis), [*_guards(member, loops, axis)], body)
    return body


def _loop(
    member: Placed, axis: Var, mark: Mark | None, guards: Sequence[Index], body: Block
) -> Block:
    if axis.extent == 1:
        return body
    return (For(axis, body, mark, tuple(dict.fromkeys(guards)), member.label(axis)),)


def _checked_copies(loop: PlacedLoop, outside: int) -> int:
    """How many times the loop's body is written out."""
    extent, mark, owner = loop.axis.extent, loop.mark, loop.owners[-1]
    if mark not in (Mark.VECTORIZE, Mark.UNROLL, Mark.GROUP):
        return 1
    if not isinstance(extent, int):
        rule = f"to {mark.value}, it needs a constant extent; split it first"
    elif mark is Mark.VECTORIZE and (extent.bit_count() != 1 or extent > _MOST_LANES):
        rule = f"to vectorize, its extent must be a power of two up to {_MOST_LANES}, not {extent}"
    elif mark is Mark.VECTORIZE and outside * extent > _MOST_ELEMENTS:
        rule = f"{outside} copies of {extent} lanes are more than {_MOST_ELEMENTS} elements"
    elif mark is not Mark.VECTORIZE and outside * extent > _MOST_COPIES:
        rule = (
            f"unrolling would write its body {outside * extent} times; {_MOST_COPIES} is the most"
        )
    else:
        return 1 if mark is Mark.VECTORIZE else extent
    raise PlacementError(owner, loop.label, rule, loop.members)


def _prefetches(member: Placed, axis: Var, mark: Mark | None) -> Iterator[Prefetch]:
    """The stage's prefetches that belong in `axis`. One whose loops were transformed later is
    dropped."""
    for hint in member.stage.prefetches if mark is not Mark.VECTORIZE else ():
        offset = substitute(hint.offset, {loop: 0 for loop in member.loops if loop.extent == 1})
        used = [loop for loop in member.loops if loop in variables_of(offset)]
        if used[-1:] == [axis] and len(used) == len(variables_of(offset)):
            yield Prefetch(hint.tensor, offset, hint.is_near)


def _limit_guards(member: Placed, axis: Var, schedule: Schedule) -> Iterator[Index]:
    """Guards for `Schedule.limits`. A reduction stops at its limit, but a producer's tile may run
    past it."""
    mark, is_whole = member.mark(axis), member.stage in schedule.in_whole_vectors
    may_pass = mark is Mark.VECTORIZE if is_whole else mark and not member.carries(axis)
    for root, last in () if may_pass else schedule.limits.items():
        outer = member.loops[: member.loops.index(axis) + 1]
        last = substitute(last, {loop: member.name_of(loop) for loop in variables_of(last)})
        if member.name_of(root) in roots(axis) and variables_of(last).issubset(outer):
            yield last - values_of(outer)[member.name_of(root)]


def _guards(member: Placed, loops: Sequence[Var], axis: Var) -> Iterator[Index]:
    """The conditions that keep `axis` inside each unevenly split axis that it belongs to, and to
    the elements of a window that exist and are new.

    Loops further in are taken at 0, so that no loop is entered with nothing to do.
    """
    for window in (w for w in member.windows.values() if w.axis is axis and member.is_guarded(w)):
        yield from (bound for bound in window.bounds if not is_nonnegative(bound))
        yield from [_new_elements(window)] if window.sliding else []
    if not isinstance(axis, Derived):
        return
    values = values_of(loops)
    further_in = loops[loops.index(axis) + 1 :]
    inners = (a for loop in loops for a in lineage(loop) if isinstance(a, Inner))
    splits = {(a.whole, a.factor): values[a] for a in inners if a.whole in axis.ancestors}
    for (whole, factor), within in splits.items():
        if whole.extent % factor == 0:
            continue
        slack = whole.extent - 1 - values[whole]
        if any(stride_along(slack, a) is None for a in further_in):
            continue
        at_start = dict.fromkeys(further_in, 0)
        slack = substitute(slack, at_start)
        # The outer piece alone never leaves the axis, by the definition of its extent.
        can_leave = substitute(within, at_start) != 0
        if can_leave and axis in variables_of(slack) and not is_nonnegative(slack):
            yield slack


class _Stores:
    """Builds each stage's statements, and owns the buffers that they use."""

    def __init__(self, placement: LoopTree) -> None:
        self.schedule, self._placed = placement.schedule, placement.stages
        self._names = {member: _Bindings(member) for member in self._placed.values()}
        self._layouts = {member: _BufferLayout(member) for member in self._placed.values()}
        self._buffers: dict[Tensor, Tensor] = {}
        """For each temporary, its buffer."""
        self._states: dict[Tensor, Tensor] = {}
        """For each result of a scan, the buffer of its running state."""
        self._keys: dict[Tensor, Tensor] = {}
        """For each result of a sort, the keys in whose buffer it lies."""
        for stage, member in self._placed.items():
            if isinstance(stage.node, BufferedSort):
                self._keys.update(zip(stage.results, stage.node.inputs, strict=True))
                continue
            for result, body in zip(stage.results, stage.node.bodies):
                if self.schedule.is_temporary(result):
                    shape = self._layouts[member].shape
                    self._buffers[result] = Tensor(result.name, shape, result.dtype)
                if isinstance(stage.node, Scan):
                    across = tuple(axis.extent for axis in _across(member))
                    self._states[result] = Tensor(f"{result.name}_state", across, body.dtype)

    @property
    def temporaries(self) -> tuple[Tensor, ...]:
        return (*self._buffers.values(), *self._states.values())

    def start(self, member: Placed, loops: Sequence[Var]) -> Block:
        """The store that initialises a reduction or a scan."""
        node = member.stage.node
        if not isinstance(node, Reduce | Scan):
            return ()
        start = tuple(node.combiner.start([state.dtype for state in self._state(member)]))
        if meets_positions_in_order(member) and (first := first_position(member)) is not None:
            start = start[0], first
        store = Store(self._state(member), start, padded=self._may_pad(member, loops))
        return (self._names[member].around(store),)

    def step(self, member: Placed) -> Let:
        node, around = member.stage.node, self._names[member].around
        if isinstance(node, Scatter):
            target, value = self._lowered(member, [own_element(node, node.result), _stored(node)])
            assert isinstance(target, Read)
            return around(Store((target,), (value,), node.combiner))
        if isinstance(node, BufferedSort):
            return self._sort(member, node)
        values, state = self._lowered(member, node.bodies), self._state(member)
        if isinstance(node, Scan):
            kept = tuple(each.to(result.dtype) for each, result in zip(state, node.results))
            return around(Store(state, values, node.combiner), Store(self._results(member), kept))
        if isinstance(node, Reduce) and meets_positions_in_order(member):
            padded = self._may_pad(member, member.loops)
            return around(Store(state, next_state(member, state, values), None, padded))
        reduces = any(map(member.carries, member.loops))
        combiner = node.combiner if reduces and isinstance(node, Reduce) else None
        return around(Store(state, values, combiner, self._may_pad(member, member.loops)))

    def _sort(self, member: Placed, node: BufferedSort) -> Let:
        keys = cast(tuple[Read, ...], self._lowered(member, node.bodies))
        wanted = node.axes[node.dim].extent
        statement = SortRow(keys, node.over[0], wanted, node.plan)
        return Let(self._names[member].used_by(keys), (statement,))

    def ragged_guards(self, member: Placed, axis: Var) -> Iterator[Index]:
        """Ends a serial loop where the rest of a ragged reduction's terms are the identity."""
        node = member.stage.node
        ragged = node.ragged if isinstance(node, Reduce) else None
        if ragged and member.carries(axis) and member.mark(axis) is None and not member.windows:
            (room,) = self._lowered(member, [IndexValue(ragged.condition)])
            condition = substitute(room.indices[0], self._names[member].values)
            further_in = member.loops[member.loops.index(axis) + 1 :]
            steps = [stride_along(condition, loop) for loop in (axis, *further_in)]
            if steps[0] and all(isinstance(step, int) and step <= 0 for step in steps):
                yield substitute(condition, dict.fromkeys(further_in, 0))

    def _may_pad(self, member: Placed, loops: Sequence[Var]) -> bool:
        """Whether masked-off lanes would only write past the end of an axis of a temporary."""
        lane = loops[-1] if loops and not self.schedule.escapes(member.stage) else None
        if lane is None or member.mark(lane) is not Mark.VECTORIZE or member.carries(lane):
            return False
        guards = _guards(member, loops, lane)
        return not any(member.carries(axis) for guard in guards for axis in variables_of(guard))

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
        """`exprs`, reading buffers for temporaries, and 0 where a window leaves its axis."""
        names = self._names[member]
        to_loops, from_keys = Rewriter(names.values), redirecting(self._keys)

        def from_buffer(expr: Expr) -> Expr:
            expr = from_keys(expr)
            if not isinstance(expr, Read) or expr.tensor not in self._buffers:
                return expr
            stage = self.schedule.producer(expr.tensor)
            assert stage is not None
            producer = self._placed[stage]
            tied = [
                producer.name_of(dim)
                for dim, index in zip(stage.dims, expr.at)
                if index is names.bound.get(dim, dim)
                and member.name_of(dim) is producer.name_of(dim)
            ]
            buffer, layout = self._buffers[expr.tensor], self._layouts[producer]
            at = to_loops.indices(expr.at)
            if not tied and layout.is_flat_position(at):
                return flat_view(buffer)[at]
            return buffer[layout.read(at, tied, member.loops)]

        values = map(Rewriter(names.bound, from_buffer), exprs)
        unguarded = (root for root, w in member.windows.items() if not member.is_guarded(w))
        positions = {root: names.values[names.bound[root]] for root in unguarded}
        exists = [end for root, at in positions.items() for end in (at, root.extent - 1 - at)]
        return tuple(when(exists, v, const(0, v.dtype)) if exists else v for v in values)


class _Bindings:
    """The variables of a stage's operation, bound to their values in terms of the loops."""

    def __init__(self, member: Placed) -> None:
        point = member.point()
        self.bound = {v: member.name_of(v) for v in point if member.name_of(v) is not v}
        """Fresh variables for those of the operation that another stage's loop may shadow."""
        self.bound.update((root, Var(root.name, root.extent)) for root in member.windows)
        named = ((self.bound.get(variable, variable), value) for variable, value in point.items())
        self.values: dict[Var, Index] = {name: value for name, value in named if name is not value}

    def around(self, *stores: Store) -> Let:
        return Let(self.used_by(e for s in stores for e in (*s.targets, *s.values)), stores)

    def used_by(self, exprs: Iterable[Expr]) -> tuple[tuple[Var, Index], ...]:
        used = {variable for expr in exprs for variable in expr.variables}
        names = sorted(used.intersection(self.values), key=lambda name: name.serial)
        return tuple((name, self.values[name]) for name in names)


def _stored(node: Scatter) -> Expr:
    """A masked value is rewritten as `select(mask, new, target)`, which emits a masked store."""
    for old in node.reads:
        is_target = old.tensor.storage is node.result.storage and old.at == node.at
        if is_target and (masked := masked_parts(node.value, old)):
            return select(*masked, node.result[node.at])
    return node.value


def _across(member: Placed) -> list[Var]:
    carried = {root for loop in filter(member.carries, member.loops) for root in roots(loop)}
    return [axis for axis in member.storage if carried.isdisjoint(roots(axis))]


class _BufferLayout:
    """The axes of a temporary: its storage loops, preceded by the outer loops that move its
    windows.

    A sliding window is preceded by all its outer loops instead, except the one that it slides
    along. That loop lengthens the window's own axis.
    """

    def __init__(self, member: Placed) -> None:
        self._member = member
        windows = member.windows.values()
        self._sliding = next((window for window in windows if window.sliding), None)
        movers = {variable for window in windows for variable in variables_of(window.start)}
        self._outer = [
            axis
            for axis in member.nest
            if axis not in member.loops
            and (axis is not self._sliding.sliding if self._sliding else axis in movers)
        ]

    @property
    def shape(self) -> tuple[Index, ...]:
        extents = {axis: axis.extent for axis in (*self._outer, *self._member.storage)}
        if (window := self._sliding) and window.sliding:
            extents[window.axis] += _step(window) * (window.sliding.extent - 1)
        return tuple(extents.values())

    def written(self) -> tuple[Index, ...]:
        values = values_of(self._member.loops)
        return self._whole([values[axis] for axis in self._member.storage])

    def is_flat_position(self, at: Sequence[Index]) -> bool:
        """Whether `at` is one linear index, and is also the element's row-major position here.

        That holds where the buffer is a one-axis tensor cut into rows, by splits or by windows.
        """
        if len(at) != 1 or len(self.shape) < 2 or any(atom.operands for atom in atoms_of(at[0])):
            return False
        (own,) = point_of(self._member.stage.dims)
        position = dot(self.written(), dense_strides(self.shape))
        return position == substitute(own, self._member.point()) and not reads_memory(at)

    def read(
        self, at: Sequence[Index], tied: Sequence[Var], loops: Sequence[Var]
    ) -> tuple[Index, ...]:
        """The buffer's index of the element `at`, for a reader with `loops` and `tied` axes."""
        member = self._member
        known: dict[Var, Index] = {}
        for dim, index in zip(member.stage.dims, at):
            window = member.windows.get(dim)
            known[member.name_of(dim)] = _within(window, index) if window else index
        return self._whole(stored_at(member.storage, known, tied, values_of(loops)))

    def _whole(self, own: Sequence[Index]) -> tuple[Index, ...]:
        at = dict(zip(self._member.storage, own))
        if (window := self._sliding) and window.sliding:
            at[window.axis] += _step(window) * point_of([window.sliding])[0]
        return (*point_of(self._outer), *at.values())


def _new_elements(window: StageWindow) -> Index:
    """A condition that holds for the elements that a sliding window must newly compute."""
    assert window.sliding is not None
    kept = window.axis.extent - _step(window)
    element, iteration = point_of([window.axis, window.sliding])
    return element - kept * minimum(iteration, 1)


def _within(window: StageWindow, index: Index) -> Index:
    within, width = index - window.start, window.axis.extent
    if window.sliding and not is_within(within, width):
        return minimum(maximum(within, 0), width - 1)  # Never clamps, but gives compaction a bound.
    return within


def _step(window: StageWindow) -> Index:
    return (window.sliding and stride_along(window.start, window.sliding)) or 0
