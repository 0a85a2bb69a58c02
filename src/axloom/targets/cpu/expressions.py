"""Scalar expressions as LLVM instructions, on all the lanes of a vector loop at once."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from axloom.ir.axes import offset
from axloom.ir.combiners import Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, IndexValue, Lookup, Read, Tensor, When
from axloom.ir.index import Index, Var, is_nonnegative, is_within, stride_along
from axloom.ir.rewrite import substitute
from axloom.runtime.faults import Fault
from axloom.targets.cpu import arithmetic
from axloom.targets.cpu.function import Function, Value, constant, element_type, vector_type
from axloom.targets.cpu.indices import Indices, Lanes
from axloom.targets.cpu.maths import APPROXIMATIONS, NEEDS_LIBRARY
from axloom.targets.cpu.memory import Memory, Place

_Formula: TypeAlias = tuple[Sequence[Expr], Sequence[Expr]]
"""Placeholders for the arguments, and the results in terms of them."""


class Expressions:
    def __init__(self, function: Function, inputs: Sequence[Tensor], vector_bytes: int) -> None:
        self._f, self._inputs = function, set(inputs)
        self.indices = Indices(function, self._look_up)
        self.memory = Memory(function, self.indices, vector_bytes)
        self.bases: dict[Tensor, Value] = {}
        self.floors: dict[Tensor, int] = {}
        """For each buffer that an open loop writes, the scope of the innermost such loop."""
        self.faults = function.alloca("i64")
        self.mask: Value | None = None
        self.unrolled: dict[Var, int] = {}
        self.block_of_rows: tuple[Var, int] | None = None
        """The unrolled loop right around the vector loop, and how many of its steps surely run."""
        self._written_in_rows: Sequence[Tensor] = ()
        """These cannot be read ahead, for the rows to come."""
        self._tail: Sequence[Index] | None = ()
        """The conditions behind `mask`, or None if a `When` has added to it."""
        self._values: dict[Expr, Value] = {}
        self._transposed: dict[tuple[Read, int], list[Value]] = {}

    def bound(self, index: Index) -> Index:
        """`index` in the copy of the unrolled loops that is being written."""
        if isinstance(index, int) or index.variables.isdisjoint(self.unrolled):
            return index
        return substitute(index, self.unrolled)

    def start_statement(self) -> None:
        self._values = {}

    def start_block_of_rows(
        self, block: tuple[Var, int] | None, written: Sequence[Tensor] = ()
    ) -> None:
        self.block_of_rows, self._written_in_rows, self._transposed = block, written, {}

    @contextmanager
    def vectorized(self, lanes: Lanes, conditions: Sequence[Index]) -> Iterator[None]:
        self.indices.lanes = lanes
        self._tail, self.mask = conditions, self.indices.holds(conditions)
        yield
        self.indices.lanes, self._tail, self.mask = None, (), None

    def place(self, access: Read) -> tuple[Place, bool]:
        """Where `access` lies, and whether that is inside its buffer even in masked lanes."""
        tensor = access.tensor
        # Most indices are proved once for all the copies of the unrolled loops.
        axes = zip(access.at, tensor.shape)
        is_inside = all(is_within(i, n) or is_within(self.bound(i), n) for i, n in axes)
        floor = max(self.floors.get(tensor, 0), 0 if is_inside else self._f.branch_depth)
        is_input = tensor in self._inputs
        at = self.bound(offset(access))
        return Place(
            self.bases[tensor], tensor.dtype, at, floor, is_input, _span(tensor)
        ), is_inside

    def __call__(self, expr: Expr) -> Value:
        if expr not in self._values:
            self._values[expr] = self._emit(expr)
        return self._values[expr]

    def fold(
        self,
        combiner: Combiner,
        dtypes: Sequence[DType],
        state: Sequence[Value],
        new: Sequence[Value],
    ) -> list[Value]:
        parameters, folded = _fold_formula(combiner, tuple(dtypes))
        return self._with_values(dict(zip(parameters, (*state, *new))), folded)

    def _with_values(self, given: dict[Expr, Value], exprs: Sequence[Expr]) -> list[Value]:
        """Formulas are built once and reused, so the values of one use must not be remembered."""
        outside, self._values = self._values, given
        values = [self(expr) for expr in exprs]
        self._values = outside
        return values

    def _emit(self, expr: Expr) -> Value:
        if isinstance(expr, Const):
            return _constant_value(expr)
        if isinstance(expr, IndexValue):
            return self.indices.value(self.bound(expr.index))
        if isinstance(expr, Read):
            return self._read(expr)
        if isinstance(expr, When):
            return self._when(expr)
        assert isinstance(expr, Call)
        return self._call(expr, [self(arg) for arg in expr.args])

    def _call(self, expr: Call, args: list[Value]) -> Value:
        f, op, dtype = self._f, expr.op, expr.args[0].dtype
        if op in ("checking", "negligible"):
            return args[0]
        if op == "select":
            return f.select(*args)
        if op == "cast":
            return arithmetic.cast(f, args[0], dtype, expr.dtype)
        if op == "bitcast":
            return f.convert("bitcast", args[0], element_type(expr.dtype))
        if (op, dtype) in APPROXIMATIONS:
            return self._approximate(op, dtype, args)
        if op in ("quotient", "remainder") and dtype.is_integer:
            divisor = f.freeze(args[1])
            is_zero = f.binary("icmp eq", divisor, constant(0, divisor.element))
            self._fail_where(is_zero, Fault.DIVISION_BY_ZERO)
            args[1] = f.select(is_zero, constant(1, divisor.element), divisor)
        return arithmetic.primitive(f, op, dtype, args)

    def _approximate(self, op: str, dtype: DType, args: Sequence[Value]) -> Value:
        f, (parameters, formulas) = self._f, _approximation(op, dtype, len(args))
        value, *needs_library = self._with_values(dict(zip(parameters, args)), formulas)
        if not needs_library:
            return value
        is_extreme = f.freeze(needs_library[0])
        slot = f.alloca(value.element, value.width)
        for slow in f.branch(f.any_lane(is_extreme), rare=True):
            exact = arithmetic.library_call(f, op, args) if slow else value
            f.do(f"store {f.select(is_extreme, exact, value) if slow else value}, {slot}")
        return f.here(f"load {value.type}, {slot}", value.element, value.width)

    def _read(self, read: Read) -> Value:
        place, is_inside = self.place(read)
        if (
            self._tail is not None
            and not self.indices.varies(place.offset)
            and self._first_lane_runs()
        ):
            return self.memory.load(place, None)
        transposed = self._read_transposed(read, place, is_inside)
        return transposed or self.memory.load(place, None if is_inside else self.mask)

    def _first_lane_runs(self) -> bool:
        """Loops are entered only when they have something to do, if their guards are linear."""
        lanes = self.indices.lanes
        return lanes is None or all(
            stride_along(c, lanes.var) is not None for c in self._tail or ()
        )

    def _read_transposed(self, read: Read, place: Place, is_inside: bool) -> Value | None:
        lanes = self.indices.lanes
        if lanes is None or self.block_of_rows is None or self._tail is None or read.children:
            return None
        (row, rows), at = self.block_of_rows, offset(read)
        count = self.memory.transposed_rows(place, rows)
        first, step = self.unrolled[row] // count * count, self.unrolled[row] % count
        if (
            first + count > rows
            or read.tensor in self._written_in_rows
            or lanes.width < count
            or stride_along(at, row) != 1
            or stride_along(at, lanes.var) in (0, 1)
            or not self._first_lane_runs()
            or (self.mask is None and rows % lanes.width != 0 and self.memory.is_interleaved(place))
        ):
            return None
        if (read, first) not in self._transposed:
            start = place._replace(offset=substitute(at, {**self.unrolled, row: first}))
            pointers = self.memory.lane_pointers(start, () if is_inside else self._tail)
            self._transposed[read, first] = self.memory.load_transposed(start, pointers, count)
        return self._transposed[read, first][step]

    def _when(self, expr: When) -> Value:
        f, conditions = self._f, [self.bound(condition) for condition in expr.conditions]
        if any(is_nonnegative(-1 - condition) for condition in conditions):
            return self(expr.otherwise)
        holds = self.indices.holds(conditions)
        if holds is None:
            return self(expr.then)
        for choice in expr.shared:
            self(choice)
        if holds.width > 1:
            then = self._side(expr.then, holds)
            fails = f.binary("xor", holds, constant(1, "i1"))
            return f.select(holds, then, self._side(expr.otherwise, fails))
        element, width = (
            element_type(expr.dtype),
            self.indices.lanes.width if self.indices.lanes else 1,
        )
        slot = f.alloca(vector_type(element, width))
        for side in f.branch(holds):
            value = self._apart(expr.then if side else expr.otherwise, None)
            f.do(f"store {f.splat(value, width)}, {slot}")
        return f.here(f"load {vector_type(element, width)}, {slot}", element, width)

    def _side(self, expr: Expr, mask: Value) -> Value:
        """Of a long concatenation, a vector holds few parts. The others are not even loaded."""
        if not isinstance(expr, When):
            return self._apart(expr, mask)
        f, element = self._f, element_type(expr.dtype)
        kind = vector_type(element, mask.width)
        slot, unused = f.alloca(kind), Value("zeroinitializer", element, mask.width)
        for is_wanted in f.branch(f.any_lane(mask)):
            value = f.splat(self._apart(expr, mask), mask.width) if is_wanted else unused
            f.do(f"store {value}, {slot}")
        return f.here(f"load {kind}, {slot}", element, mask.width)

    def _apart(self, expr: Expr, mask: Value | None) -> Value:
        """A value for one side of a choice; nothing else may reuse what it computes."""
        saved = self._values, self.mask, self._tail
        self._values, self.mask, self._tail = (
            dict(self._values),
            self._f.both(self.mask, mask),
            None,
        )
        value = self(expr)
        self._values, self.mask, self._tail = saved
        return value

    def _look_up(self, lookup: Lookup) -> Value:
        f = self._f
        position = f.freeze(self(lookup.value))
        is_outside = f.binary("icmp uge", position, self.indices.value(lookup.extent))
        self._fail_where(is_outside, Fault.INDEX_OUT_OF_RANGE)
        return f.select(is_outside, constant(0, "i64"), position)

    def _fail_where(self, is_bad: Value, fault: Fault) -> None:
        f = self._f
        bad = f.any_lane(f.both(is_bad, self.mask) or is_bad)
        so_far = f.here(f"load i64, {self.faults}", "i64")
        f.do(f"store {f.select(bad, constant(fault, 'i64'), so_far)}, {self.faults}")


@functools.cache
def _fold_formula(combiner: Combiner, dtypes: tuple[DType, ...]) -> _Formula:
    parameters = [Tensor("state", (), dtype)[()] for dtype in (*dtypes, *dtypes)]
    return parameters, combiner.fold(parameters[: len(dtypes)], parameters[len(dtypes) :])


@functools.cache
def _approximation(op: str, dtype: DType, arity: int) -> _Formula:
    """The function's value, then the condition under which the C library is needed, if any."""
    parameters = [Tensor("argument", (), dtype)[()] for _ in range(arity)]
    formulas = APPROXIMATIONS[op, dtype], NEEDS_LIBRARY.get(op)
    return parameters, [formula(*parameters) for formula in formulas if formula]


def _span(tensor: Tensor) -> Index:
    if tensor.dtype.itemsize >= 4 or not all(map(is_nonnegative, tensor.layout)):
        return 0  # Only narrow loads ask.
    return tensor.span


def _constant_value(expr: Const) -> Value:
    if expr.dtype is DType.FLOAT16:
        return constant(np.float16(expr.value).view(np.int16).item(), "i16")
    if expr.dtype is DType.BFLOAT16:
        return constant(struct.unpack("<2h", struct.pack("<f", expr.value))[1], "i16")
    return constant(expr.value, element_type(expr.dtype))
