"""Scalar expressions as LLVM instructions, on all the lanes of a vector loop at once.

Masked lanes are computed too, so no instruction here may trap or have undefined behaviour.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from axloom.hardware import Target
from axloom.ir.axes import offset
from axloom.ir.combiners import Combiner
from axloom.ir.contraction import is_dot
from axloom.ir.dtype import DType
from axloom.ir.expr import (
    Call,
    Const,
    Expr,
    FiniteOr,
    IndexValue,
    Lookup,
    Read,
    Tensor,
    When,
    const,
)
from axloom.ir.index import Index, Var, is_nonnegative, is_within, stride_along
from axloom.ir.rewrite import substitute
from axloom.runtime.abi import Fault
from axloom.targets.cpu.dot_products import DotEmitter
from axloom.targets.cpu.function import (
    LlvmFunction,
    Value,
    constant,
    element_type,
    vector_type,
    zeros,
)
from axloom.targets.cpu.indices import IndexEmitter, Lanes
from axloom.targets.cpu.maths import EXPANSIONS, EXTREMES, WITH_AVX512, Formula, avx512
from axloom.targets.cpu.memory import Address, MemoryEmitter

_FLOAT_OPS = {
    "add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv",
    "eq": "fcmp oeq", "ne": "fcmp une", "lt": "fcmp olt", "le": "fcmp ole",
}  # fmt: skip
_FLOAT_INTRINSICS = {"abs": "fabs", "rint": "roundeven"} | {
    name: name for name in ("fma", "copysign", "floor", "ceil", "trunc", "sqrt")
}

_Template: TypeAlias = tuple[Sequence[Expr], Sequence[Expr]]
"""Placeholders for the arguments, and the results in terms of them."""


class ExpressionEmitter:
    def __init__(self, function: LlvmFunction, inputs: Sequence[Tensor], target: Target) -> None:
        self._f, self._inputs, self._target = function, set(inputs), target
        self._expansions = WITH_AVX512 if target.has("avx512bw") else EXPANSIONS
        self.indices = IndexEmitter(function, self._look_up)
        self.memory = MemoryEmitter(function, self.indices, target)
        self.dots = DotEmitter(function, target)
        self.bases: dict[Tensor, Value] = {}
        self.floors: dict[Tensor, int] = {}
        """For each buffer that an open loop writes, the depth that its loads must stay inside."""
        self.faults = function.alloca("i64")
        self.mask: Value | None = None
        self.unrolled: dict[Var, int] = {}
        self.block_of_rows: tuple[Var, int] | None = None
        """The unrolled loop directly around the vector loop, and its trip count. Strided reads in
        such a block are loaded together and transposed in registers."""
        self._written_in_rows: Sequence[Tensor] = ()
        """The buffers that the block writes. Their later rows must not be loaded early."""
        self._tail: Sequence[Index] | None = ()
        """The conditions behind `mask`, or None if a `When` has added to it."""
        self._is_hint = False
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

    def place(self, access: Read) -> tuple[Address, bool]:
        """Where `access` lies, and whether that is inside its buffer even in masked lanes."""
        tensor = access.tensor
        # Most indices are proved once for all the copies of the unrolled loops.
        axes = zip(access.at, tensor.shape)
        is_inside = all(is_within(i, n) or is_within(self.bound(i), n) for i, n in axes)
        floor = max(self.floors.get(tensor, 0), 0 if is_inside else self._f.branch_depth)
        base, at, is_input = self.bases[tensor], self.bound(offset(access)), tensor in self._inputs
        return Address(base, tensor.dtype, at, floor, is_input, _span(tensor)), is_inside

    def prefetch(self, place: Address, is_near: bool) -> None:
        """A hint may look up a position that is out of range, which is then no error."""
        self._is_hint = True
        self.memory.prefetch(place, is_near)
        self._is_hint = False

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
        if isinstance(expr, FiniteOr):
            return self._finite_or(expr)
        assert isinstance(expr, Call)
        if expr.op == "cast" and isinstance(expr.args[0], IndexValue):
            if isinstance(index := self.bound(expr.args[0].index), int):  # Its loop is unrolled.
                return self(const(index, DType.INT64).to(expr.dtype))
            if expr.dtype is DType.INT32:
                return self.indices.low_half(index)
        match expr:
            case Call("widen_uint8", (Call("cast", (four,)),)) if four.dtype is DType.UINT32:
                return self.dots.low_pair_widened(self(four))
        if expr.op == "word":
            return self._word(expr.args)
        return self._call(expr, [self(arg) for arg in expr.args])

    def _word(self, parts: Sequence[Expr]) -> Value:
        wide = [p.args[0] for p in parts if isinstance(p, Call) and p.op == "cast"]
        is_pair = (
            parts[0].dtype is DType.BFLOAT16 and [w.dtype for w in wide] == [DType.FLOAT32] * 2
        )
        word = self.dots.rounded_pair(*map(self, wide)) if is_pair else None
        return word or self.dots.joined([self(part) for part in parts])

    def _call(self, expr: Call, args: list[Value]) -> Value:
        f, op, dtype = self._f, expr.op, expr.args[0].dtype
        if op in ("checking", "negligible"):
            return args[0]
        if op == "select":
            return f.select(*args)
        if op == "cast":
            return _cast(f, args[0], dtype, expr.dtype)
        if op == "bitcast":
            return f.convert("bitcast", args[0], element_type(expr.dtype))
        if is_dot(expr):
            return self.dots.accumulate(op, constant(0, element_type(expr.dtype)), *args)
        if op in ("widen_int8", "widen_uint8"):
            return self.dots.widened(args[0], is_signed=op == "widen_int8")
        if op in ("quotient", "remainder") and dtype.is_integer:
            # LLVM multiplies in place of dividing by a constant. Only 0 and -1 can trap.
            if isinstance(expr.args[1], Const) and expr.args[1].value not in (0, -1):
                sign = "s" if dtype.is_signed else "u"
                return f.binary(sign + ("div" if op == "quotient" else "rem"), *args)
            divisor = f.freeze(args[1])
            is_zero = f.binary("icmp eq", divisor, constant(0, divisor.element))
            self._fail_where(is_zero, Fault.DIVISION_BY_ZERO)
            args[1] = f.select(is_zero, constant(1, divisor.element), divisor)
        if op in avx512.INSTRUCTIONS:
            return avx512.emit(f, op, expr.dtype, args)
        if (op, dtype) in EXPANSIONS:
            return self._expanded(op, dtype, args)
        return _primitive(f, op, dtype, args)

    def _applied(self, formulas: tuple[Formula, ...], dtype: DType, *args: Value) -> list[Value]:
        parameters, results = _expansion(formulas, dtype, len(args))
        return self._with_values(dict(zip(parameters, args)), results)

    def _expanded(self, op: str, dtype: DType, args: Sequence[Value]) -> Value:
        f, formulas = self._f, (self._expansions[op, dtype], *EXTREMES.get((op, dtype), ())[:1])
        value, *conditions = self._applied(formulas, dtype, *args)
        if not conditions:
            return value
        is_extreme = f.freeze(conditions[0])
        return f.usually(
            f.binary("xor", f.any_lane(is_extreme), constant(1, "i1")),
            lambda: value,
            lambda: f.select(is_extreme, self._extreme(op, dtype, args), value),
        )

    def _extreme(self, op: str, dtype: DType, args: Sequence[Value]) -> Value:
        """Call the routine for extreme arguments. It takes them through memory, one register at a
        time, so a module has one short copy of it however often and widely it is used."""
        f, args = self._f, self._f.matched(*args)
        element, width = args[0].element, args[0].width
        lanes = min(width, self._target.lanes(dtype.itemsize))
        name, slots = f"extreme.{op}.{dtype}.{lanes}", [f.alloca(element, width) for _ in args]
        for slot, argument in zip(slots, args):
            f.do(f"store {f.freeze(argument)}, {slot}")
        if name not in f.declarations:
            with f.subroutine(name, ["i64", *["ptr"] * len(args)]) as (g, (count, *starts)):
                inner = ExpressionEmitter(g, (), self._target)
                with g.counted_loop(count) as number:
                    places = [g.offset(p, vector_type(element, lanes), number) for p in starts]
                    values = (g.load(place, element, lanes) for place in places)
                    (result,) = inner._applied(EXTREMES[op, dtype][1:], dtype, *values)
                    g.do(f"store {result}, {places[0]}")
        f.do(f"call void @{name}({', '.join(map(str, [constant(width // lanes, 'i64'), *slots]))})")
        return f.load(slots[0], element, width)

    def _read(self, read: Read) -> Value:
        place, is_inside = self.place(read)
        if not self.indices.varies(place.offset) and self._first_lane_runs():
            return self.memory.load(place, None)
        transposed = self._read_transposed(read, place, is_inside)
        return transposed or self.memory.load(place, None if is_inside else self.mask)

    def _first_lane_runs(self) -> bool:
        """Whether lane 0 is active. It is if the mask comes from the loop's own linear guards,
        since lowering then skips a loop that has nothing to do."""
        lanes = self.indices.lanes
        if self._tail is None:
            return False
        return lanes is None or all(stride_along(c, lanes.var) is not None for c in self._tail)

    def _read_transposed(self, read: Read, place: Address, is_inside: bool) -> Value | None:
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
            is_cleared = self.memory.load_masks.get(then) == f.both(self.mask, holds)
            if is_cleared and expr.otherwise is const(0, expr.dtype):
                return then
            fails = f.binary("xor", holds, constant(1, "i1"))
            return f.select(holds, then, self._side(expr.otherwise, fails))
        element, lanes = element_type(expr.dtype), self.indices.lanes
        width = lanes.width if lanes else 1
        slot = f.alloca(vector_type(element, width))
        for side in f.branch(holds):
            value = self._apart(expr.then if side else expr.otherwise, None)
            f.do(f"store {f.splat(value, width)}, {slot}")
        return f.load(slot, element, width)

    def _finite_or(self, expr: FiniteOr) -> Value:
        f, lanes = self._f, self.indices.lanes
        value = f.splat(f.freeze(self(expr.value)), lanes.width if lanes else 1)
        wanted = f.binary("fcmp ueq", f.intrinsic("fabs", value), constant(np.inf, value.element))
        wanted = f.both(wanted, self.mask) or wanted
        slot, total = f.alloca(value.type), f.alloca("double", value.width)
        f.do(f"store {value}, {slot}")
        for is_wanted in f.branch(f.any_lane(wanted), rare=True):
            if is_wanted:
                f.do(f"store {zeros('double', value.width)}, {total}")
                self._add_terms(expr.term, expr.over, wanted, total)
                exact = _cast(f, f.load(total, "double", value.width), DType.FLOAT64, expr.dtype)
                f.do(f"store {f.select(wanted, exact, value)}, {slot}")
        return f.load(slot, value.element, value.width)

    def _add_terms(self, term: Expr, over: Sequence[Var], wanted: Value, total: Value) -> None:
        """Add `term` to `total` at each point of `over`. Terms are skipped once every `wanted` lane
        is NaN, which no term can change. So an image that is all NaN takes little time."""
        f, indices = self._f, self.indices
        so_far = f.load(total, "double", wanted.width)
        if not over:
            wide = self._apart(term.to(DType.FLOAT64), None)
            f.do(f"store {f.binary('fadd', so_far, wide)}, {total}")
            return
        is_open = f.binary("and", wanted, f.binary("fcmp ord", so_far, so_far))
        for goes_on in f.branch(f.any_lane(is_open)):
            if goes_on:
                with f.counted_loop(indices.value(over[0].extent)) as indices.values[over[0]]:
                    self._add_terms(term, over[1:], wanted, total)

    def _side(self, expr: Expr, mask: Value) -> Value:
        """One side of a choice. A nested choice is skipped when no lane wants it, since a vector
        overlaps only a few parts of a long concatenation."""
        if not isinstance(expr, When):
            return self._apart(expr, mask)
        f, element = self._f, element_type(expr.dtype)
        slot, unused = f.alloca(vector_type(element, mask.width)), zeros(element, mask.width)
        for is_wanted in f.branch(f.any_lane(mask)):
            value = f.splat(self._apart(expr, mask), mask.width) if is_wanted else unused
            f.do(f"store {value}, {slot}")
        return f.load(slot, element, mask.width)

    def _apart(self, expr: Expr, mask: Value | None) -> Value:
        """Compute `expr` under a further mask. Its subexpressions are not reused outside it."""
        saved = self._values, self.mask, self._tail
        self._values, self._tail = dict(self._values), None
        self.mask = self._f.both(self.mask, mask)
        value = self(expr)
        self._values, self.mask, self._tail = saved
        return value

    def _look_up(self, lookup: Lookup) -> Value:
        f = self._f
        position = f.freeze(self(lookup.value))
        if position.width > 1 and not self.indices.varies(lookup):
            position = f.shuffle(position, None, [0])  # A choice has given each lane a copy.
        is_outside = f.binary("icmp uge", position, self.indices.value(lookup.extent))
        self._fail_where(is_outside, Fault.INDEX_OUT_OF_RANGE)
        return f.select(is_outside, constant(0, "i64"), position)

    def _fail_where(self, is_bad: Value, fault: Fault) -> None:
        f = self._f
        bad = f.any_lane(f.both(is_bad, self.mask) or is_bad)
        if not self._is_hint and f.is_first(f"fail {bad} {fault}"):
            so_far = f.load(self.faults, "i64")
            f.do(f"store {f.select(bad, constant(fault, 'i64'), so_far)}, {self.faults}")


@functools.cache
def _fold_formula(combiner: Combiner, dtypes: tuple[DType, ...]) -> _Template:
    parameters = [Tensor("state", (), dtype)[()] for dtype in (*dtypes, *dtypes)]
    return parameters, combiner.fold(parameters[: len(dtypes)], parameters[len(dtypes) :])


@functools.cache
def _expansion(formulas: tuple[Formula, ...], dtype: DType, arity: int) -> _Template:
    parameters = [Tensor("argument", (), dtype)[()] for _ in range(arity)]
    return parameters, [formula(*parameters) for formula in formulas]


@functools.lru_cache(maxsize=64)
def _span(tensor: Tensor) -> Index:
    return tensor.span if all(map(is_nonnegative, tensor.layout)) else 0


def _constant_value(expr: Const) -> Value:
    if expr.dtype is DType.FLOAT16:
        return constant(np.float16(expr.value).view(np.int16).item(), "i16")
    if expr.dtype is DType.BFLOAT16:
        return constant(struct.unpack("<2h", struct.pack("<f", expr.value))[1], "i16")
    return constant(expr.value, element_type(expr.dtype))


def _primitive(f: LlvmFunction, op: str, dtype: DType, args: Sequence[Value]) -> Value:
    """`dtype` is that of the operands."""
    if dtype.is_float:
        return _float_primitive(f, op, *args)
    return _integer_primitive(f, op, dtype, *args)


def _cast(f: LlvmFunction, value: Value, source: DType, target: DType) -> Value:
    if source is target:
        return value
    if source.is_half:
        return _cast(f, _widen_half(f, value, source), DType.FLOAT32, target)
    if target.is_half:
        return _round_to_half(f, _cast(f, value, source, DType.FLOAT32), target)
    element = element_type(target)
    if target is DType.BOOL:
        return _primitive(f, "ne", source, [value, constant(0, value.element)])
    if source.is_float and target.is_float:
        return f.convert("fpext" if target is DType.FLOAT64 else "fptrunc", value, element)
    if source.is_float:
        return _truncate_to_integer(f, value, target)
    if target.is_float:
        return f.convert("sitofp" if source.is_signed else "uitofp", value, element)
    if element == value.element:
        return value
    if source is not DType.BOOL and source.itemsize > target.itemsize:
        return f.convert("trunc", value, element)
    return f.convert("sext" if source.is_signed else "zext", value, element)


def _truncate_to_integer(f: LlvmFunction, value: Value, target: DType) -> Value:
    """Convert as x86 does: a narrow or unsigned result is the low bits of a wide signed one."""
    if target is DType.UINT64:
        is_high = f.binary("fcmp oge", value, constant(2.0**63, value.element))
        value = f.select(is_high, f.binary("fsub", value, constant(2.0**64, value.element)), value)
    wide = DType.INT32 if target.highest <= DType.INT32.highest else DType.INT64
    return _cast(f, f.freeze(f.convert("fptosi", value, element_type(wide))), wide, target)


def _float_primitive(f: LlvmFunction, op: str, *args: Value) -> Value:
    if op in _FLOAT_OPS:
        return f.binary(_FLOAT_OPS[op], *args)
    if op in _FLOAT_INTRINSICS:
        return f.intrinsic(_FLOAT_INTRINSICS[op], *args)
    if op == "neg":
        return f.pure(f"fneg {args[0]}", args[0].element, args[0].width, *args)
    assert op in ("max", "min"), op
    first, second = args if args[0].ref.startswith("%") else args[::-1]
    # This compare and select become one instruction, which propagates a NaN in `first` only.
    is_better = f.binary("fcmp ogt" if op == "max" else "fcmp olt", second, first)
    chosen = f.select(is_better, second, first)
    return f.select(f.binary("fcmp uno", second, second), second, chosen)


def _integer_primitive(f: LlvmFunction, op: str, dtype: DType, *args: Value) -> Value:
    sign, element = "s" if dtype.is_signed else "u", args[0].element
    zero = constant(0, element)
    if op in ("add", "sub", "mul", "and", "or", "xor"):
        return f.binary(op, *args)
    if op in ("eq", "ne", "lt", "le"):
        return f.binary(f"icmp {sign if op[0] == 'l' else ''}{op}", *args)
    if op in ("max", "min"):
        return f.intrinsic(sign + op, *args)
    if op == "not":
        return f.binary("xor", args[0], constant(-1, element))
    if op == "neg":
        return f.binary("sub", zero, args[0])
    if op == "abs":
        (value,) = args
        return f.intrinsic("smax", value, f.binary("sub", zero, value)) if sign == "s" else value
    assert op in ("shift_left", "shift_right"), op
    value, count = args
    last = constant(8 * dtype.itemsize - 1, element)
    instruction = "shl" if op == "shift_left" else "ashr" if sign == "s" else "lshr"
    if count.ref.isdecimal() and int(count.ref) < 8 * dtype.itemsize:
        return f.binary(instruction, value, count)
    shifted = f.binary(instruction, value, f.intrinsic("umin", count, last))
    fits = f.binary("icmp ule", count, last)
    return shifted if instruction == "ashr" else f.select(fits, shifted, zero)


def _widen_half(f: LlvmFunction, bits: Value, dtype: DType) -> Value:
    if dtype is DType.FLOAT16:
        return f.convert("fpext", f.convert("bitcast", bits, "half"), "float")
    shifted = f.binary("shl", f.convert("zext", bits, "i32"), constant(16, "i32"))
    return f.convert("bitcast", shifted, "float")


def _round_to_half(f: LlvmFunction, value: Value, dtype: DType) -> Value:
    if dtype is DType.FLOAT16:
        return f.convert("bitcast", f.convert("fptrunc", value, "half"), "i16")
    bits, sixteen = f.convert("bitcast", value, "i32"), constant(16, "i32")
    is_odd = f.binary("and", f.binary("lshr", bits, sixteen), constant(1, "i32"))
    rounded = f.binary("add", f.binary("add", bits, constant(0x7FFF, "i32")), is_odd)
    is_nan = f.binary("fcmp uno", value, value)
    high = f.select(is_nan, constant(0x7FC0, "i32"), f.binary("lshr", rounded, sixteen))
    return f.convert("trunc", high, "i16")
