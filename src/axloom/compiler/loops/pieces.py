"""Index-set splitting: a row that is made of pieces, as by `cat` or padding, gets a loop for each.

    for o < 4: vectorize l < 8:                     vectorize l < 2: y[i, l] = 0
      let j = 8*o + l:                        =>    for o < 3: vectorize l < 8: y[i, ...] = x[...]
        y[i, j] = x[i, j - 2] if j >= 2 else 0      vectorize l < 8 if l < 6: y[i, ...] = x[...]

A condition that is the same for the whole row becomes a branch around its loop. The pieces cover
each element once, in the same order, and a piece omits only the choices that its bounds decide.
This pass needs the bindings that lowering makes, so it runs first.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import cast

from axloom import costs
from axloom.compiler.loops.ir import (
    Block,
    For,
    If,
    Let,
    LoopNest,
    Mark,
    Prefetch,
    Statement,
    Store,
    blocks_of,
    rewritten,
    trip_count,
    with_blocks,
)
from axloom.compiler.loops.versioning import deciding
from axloom.ir.axes import offset, point_of
from axloom.ir.expr import Const, Expr, Tensor, When, lookups_in, walk, when
from axloom.ir.index import (
    Index,
    Var,
    ceil_div,
    dense_strides,
    dot,
    hint,
    is_nonnegative,
    maximum,
    minimum,
    next_power_of_two,
    product,
    stride_along,
    unflatten,
    variables_of,
)
from axloom.ir.rewrite import Rewriter, substitute
from axloom.ir.work import example_step, instructions


def separate_pieces(nest: LoopNest) -> LoopNest:
    def visit(block: Block) -> Iterator[Statement]:
        for statement in block:
            row = _Row.of(statement, nest.outputs)
            if row and (pieces := _Splitter(row.flattened()).run()) is not None:
                yield from pieces
            elif isinstance(statement, For) and statement.mark not in (None, Mark.PARALLEL):
                yield statement
            else:
                yield with_blocks(statement, [tuple(visit(b)) for b in blocks_of(statement)])

    return replace(nest, body=tuple(visit(nest.body)))


@dataclass(frozen=True)
class _Span:
    """The positions from the greatest of `starts` to before the least of `ends`."""

    starts: tuple[Index, ...]
    ends: tuple[Index, ...]

    def before(self, end: Index) -> _Span:
        return replace(self, ends=_least_of(self.ends, end))

    def onward(self, start: Index) -> _Span:
        return replace(self, starts=tuple(-s for s in _least_of([-s for s in self.starts], -start)))

    @property
    def is_inhabited(self) -> list[Index]:
        return [end - 1 - start for start in self.starts for end in self.ends]


def _least_of(bounds: Sequence[Index], new: Index) -> tuple[Index, ...]:
    """`bounds` and `new`, without those that are proved not to be the least."""
    if any(is_nonnegative(new - bound) for bound in bounds):
        return tuple(bounds)
    return *(bound for bound in bounds if not is_nonnegative(bound - new)), new


@dataclass(frozen=True)
class _Row:
    """A vector loop around one store to a result, with the loop over its vectors if it has one."""

    steps: For | None
    lanes: For
    names: Let
    store: Store

    @staticmethod
    def of(statement: Statement, outputs: Container[Tensor]) -> _Row | None:
        match statement:
            case For(mark=Mark.VECTORIZE, body=(Let(body=(Store() as store,)) as names,)):
                is_plain = not store.combiner and store.targets[0].tensor in outputs
                has_choices = any(isinstance(expr, When) for expr in walk(store.values))
                return _Row(None, statement, names, store) if is_plain and has_choices else None
            case For(mark=None, body=(*hints, For(mark=Mark.VECTORIZE) as lanes)):
                row = _Row.of(lanes, outputs)
                if row and all(isinstance(each, Prefetch) for each in hints):
                    return replace(row, steps=statement) if row.is_walked_by(statement) else None
        return None

    def is_walked_by(self, steps: For) -> bool:
        """Whether `steps` moves a vector along the row, rather than to another row."""
        moved = (variables_of(value) for _, value in self.names.bindings)
        return any({steps.var, self.lanes.var} <= loops for loops in moved)

    @property
    def loops(self) -> list[Var]:
        return [loop.var for loop in (self.steps, self.lanes) if loop]

    @property
    def width(self) -> int:
        return hint(self.lanes.var.extent)

    def around(self, store: Store) -> Block:
        """The same loops, around another store."""
        lanes = replace(self.lanes, body=(replace(self.names, body=(store,)),))
        return (replace(self.steps, body=(*self.hints(store), lanes)) if self.steps else lanes,)

    def hints(self, store: Store) -> list[Prefetch]:
        """The prefetches of the tensors that `store` still uses."""
        used = {access.tensor for access in (*store.targets, *store.loads)}
        hints = cast(tuple[Prefetch, ...], self.steps.body[:-1] if self.steps else ())
        return [each for each in hints if each.tensor in used]

    def flattened(self) -> _Row:
        """If the loops run on through several rows, name the flat position, and choose by that.

        let i = m // 5, j = m % 5: ... if i >= 3     =>     let p = m: ... if p >= 15
        """
        values, written = dict(self.names.bindings), offset(self.store.targets[0])
        digits = [name for name, value in values.items() if variables_of(value) & {*self.loops}]
        if len(digits) < 2:
            return self
        digits.sort(key=lambda name: -example_step(written, name))
        shape = [name.extent for name in digits]
        flat, steps = Var(digits[-1].name, product(shape)), dense_strides(shape)

        def border(condition: Index) -> Index:
            step, start = stride_along(condition, digits[0]), substitute(condition, {digits[0]: 0})
            if step not in (1, -1) or not variables_of(start).isdisjoint(digits):
                return condition
            return start * steps[0] + flat if step == 1 else (start + 1) * steps[0] - 1 - flat

        def by_flat_position(expr: Expr) -> Expr:
            if not isinstance(expr, When):
                return expr
            return when(map(border, expr.conditions), expr.then, expr.otherwise)

        store = cast(Store, rewritten(self.store, Rewriter(replace=by_flat_position)))
        if store.values == self.store.values:
            return self
        store = cast(Store, rewritten(store, Rewriter(dict(zip(digits, unflatten(flat, shape))))))
        values[flat] = dot([values.pop(name) for name in digits], steps)
        return replace(self, names=Let(tuple(values.items()), (store,)), store=store)

    def position(self) -> tuple[Var, _Span, Store] | None:
        """The name that the loops count up by ones, its range, and the store in terms of it."""
        loops, width = self.loops, self.width
        moving = [pair for pair in self.names.bindings if variables_of(pair[1]) & {*loops}]
        if len(moving) != 1:
            return None
        (name, value), at_start = moving[0], dict.fromkeys(loops, 0)
        start, count, others = substitute(value, at_start), cast(Index, 1), list[Index]()
        if self.steps:
            count, others = trip_count(self.steps.var, self.steps.conditions)
        within = self.lanes.var + (width * self.steps.var if self.steps else 0)
        lengths = [count * width, *(c + within + 1 for c in self.lanes.conditions)]
        is_uneven = any(variables_of(n) & {*loops} for n in (value - within, *lengths))
        if others or is_uneven or not (self.steps or start == 0):
            return None
        # A temporary is indexed by the loops themselves, and must stay contiguous without them.
        solved = dict(zip(reversed(loops), ((name - start) % width, (name - start) // width)))
        store = cast(Store, rewritten(self.store, Rewriter(solved)))
        changed = set(store.loads).difference(self.store.loads)
        if any(stride_along(offset(load), name) is None for load in changed):
            return None
        is_whole = start == 0 and count == ceil_div(name.extent, width)
        ends = (start + length for length in lengths[is_whole:])
        return name, reduce(_Span.before, ends, _Span((start,), (name.extent,))), store


class _Splitter:
    def __init__(self, row: _Row) -> None:
        self._row, self._bound = row, Rewriter(dict(row.names.bindings))
        self._name: Var | None = None
        self._whole, self._store = _Span((), ()), row.store
        if position := row.position():
            self._name, self._whole, self._store = position
        self._vectors = hint(self._name.extent) / row.width if self._name else 0
        is_long = self._vectors >= costs.LONG_ROW_VECTORS or not self._name
        self._room = costs.PIECES_GROWTH * instructions(row.store.values)
        self._room += costs.VERSIONED_INSTRUCTIONS if is_long else 0

    def run(self) -> Block | None:
        """None if the row has no pieces, or if they would repeat too much code."""
        if self._next_condition(self._store) is None:
            return None
        pieces = self._guarded(self._store, self._whole, known=())
        return pieces if self._room >= 0 else None

    def _guarded(self, store: Store, span: _Span, known: Sequence[Index]) -> Block:
        """The pieces in `span`, if it is not empty. The conditions in `known` have been tested."""
        tests = tuple(c for c in span.is_inhabited if c not in known and not is_nonnegative(c))
        if any(is_nonnegative(-1 - test) for test in tests):
            return ()
        return (If(tests, self._pieces(store, span)),) if tests else self._pieces(store, span)

    def _pieces(self, store: Store, span: _Span) -> Block:
        if self._room < 0:
            return ()
        if (condition := self._next_condition(store)) is None:
            self._room -= max(instructions(store.values), 1)
            return self._loops(store, span) if self._name else self._row.around(store)
        holds, fails = _given(store, condition), _given(store, -1 - condition)
        if self._name is None or self._name not in variables_of(condition):
            sides = self._pieces(holds, span), self._pieces(fails, span)
            return (If((self._bound.index(condition),), *sides),)
        at_zero = self._bound.index(substitute(condition, {self._name: 0}))
        rises = stride_along(condition, self._name) == 1
        cut, left, right = (-at_zero, fails, holds) if rises else (at_zero + 1, holds, fails)
        halves = (left, span.before(cut)), (right, span.onward(cut))
        return tuple(s for half in halves for s in self._guarded(*half, span.is_inhabited))

    def _next_condition(self, store: Store) -> Index | None:
        """The outermost condition that is the same for the whole row, or that cuts it in two."""
        choices = (expr for expr in reversed(walk(store.values)) if isinstance(expr, When))
        return next((c for e in choices for c in e.conditions if self._is_separable(e, c)), None)

    def _is_separable(self, choice: When, condition: Index) -> bool:
        if lookups_in([condition]):
            return False
        if self._name is None or self._name not in variables_of(condition):
            is_uniform = variables_of(self._bound.index(condition)).isdisjoint(self._row.loops)
            return is_uniform and self._row.steps is not None
        is_one_mask = any(isinstance(side, Const) for side in choice.operands)
        if is_one_mask and self._vectors <= 1:
            return False
        return stride_along(condition, self._name) in (1, -1)

    def _loops(self, store: Store, span: _Span) -> Block:
        """A loop over the piece's whole vectors, and then the rest of it."""
        row, width = self._row, self._row.width
        start = reduce(maximum, span.starts)
        count = reduce(minimum, span.ends) - start
        whole, rest = count // width, count % width
        block: list[Statement] = []
        if whole != 0:
            most = row.steps.var.extent if row.steps else 1
            step = Var(row.loops[0].name, whole if isinstance(whole, int) else most)
            (number,), skipped = point_of([step]), start - self._whole.starts[0]
            hints = (
                Prefetch(each.tensor, substitute(each.offset, {row.loops[0]: number}) + skipped)
                for each in row.hints(store)
            )
            body = (*hints, self._vector(store, start + number * width, width))
            tests = () if isinstance(whole, int) else (whole - 1 - step,)
            block += body if whole == 1 else [For(step, body, None, tests)]
        start += whole * width
        if not isinstance(rest, int):
            return *block, If((rest - 1,), (self._vector(store, start, rest),))
        lowest = rest & -rest  # Two shorter vectors need no mask.
        for length in filter(None, (rest - lowest, lowest) if rest.bit_count() == 2 else (rest,)):
            block.append(self._vector(store, start, length))
            start += length
        return tuple(block)

    def _vector(self, store: Store, start: Index, count: Index) -> Statement:
        width = next_power_of_two(count) if isinstance(count, int) else self._row.width
        lane = Var(self._row.lanes.var.name, width)
        own = start + point_of([lane])[0]
        names = ((n, own if n is self._name else v) for n, v in self._row.names.bindings)
        body = Let(tuple(names), (store,))
        tests = () if count == width else (count - 1 - lane,)
        return body if width == 1 else For(lane, (body,), Mark.VECTORIZE, tests)


def _given(store: Store, fact: Index) -> Store:
    """`store`, without the choices that are decided where `fact >= 0`."""

    def outcome(condition: Index) -> bool | None:
        if is_nonnegative(-1 - condition - fact):
            return False
        return is_nonnegative(condition - fact) or None

    return cast(Store, rewritten(store, deciding(outcome)))
