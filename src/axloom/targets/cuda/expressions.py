"""Scalar expressions as C: one constant for each distinct value of a statement."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from axloom.ir.checks import may_divide_by_zero
from axloom.ir.combiners import Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, IndexValue, Lookup, Read, Tensor, When
from axloom.ir.index import Symbol, dot
from axloom.runtime.abi import Fault
from axloom.targets.cuda import scalars
from axloom.targets.cuda.indices import CIndices
from axloom.targets.cuda.storage import BufferPlace
from axloom.targets.cuda.writer import Writer


class CExpressions:
    def __init__(self, writer: Writer, places: Mapping[Tensor, BufferPlace]) -> None:
        self._writer, self._places = writer, places
        self.indices = CIndices(writer, self._look_up)
        self.can_fail = False
        self._statement = 0

    def start_statement(self) -> None:
        """Memory may have changed, so no earlier value is used again."""
        self._statement += 1

    def __call__(self, expr: Expr) -> str:
        if isinstance(expr, Const):
            return scalars.constant(expr)
        return self._writer.once((self._statement, expr), lambda: self._emit(expr))

    def element(self, access: Read) -> str:
        place = self._places[access.tensor]
        return f"{place.name}[{self.indices(dot(access.at, place.strides))}]"

    def is_inside(self, lookup: Lookup) -> str:
        return f"u64({self(lookup.value)}) < u64({self.indices(lookup.extent)})"

    def fold(
        self, combiner: Combiner, dtypes: Sequence[DType], state: Sequence[str], new: Sequence[str]
    ) -> list[str]:
        names = [Tensor("state", (), dtype)[()] for dtype in (*dtypes, *dtypes)]
        for name, value in zip(names, (*state, *new)):
            self._writer.once((self._statement, name), value.__str__)
        return list(map(self, combiner.fold(names[: len(dtypes)], names[len(dtypes) :])))

    def _emit(self, expr: Expr) -> str:
        if isinstance(expr, When):
            return self._when(expr)
        if isinstance(expr, IndexValue):
            if isinstance(expr.index, Symbol):  # It may hold a float's bits, and is no index.
                return f"wide_{self.indices.names[expr.index]}"
            value = self.indices(expr.index)
        elif isinstance(expr, Read):
            value = self.element(expr)
        elif (rounded := self._rounded_to_16_bits(expr)) is not None:
            value = rounded
        else:
            assert isinstance(expr, Call)
            args = list(map(self, expr.args))
            if expr.op in ("checking", "negligible"):
                return args[0]
            value = self._call(expr, args)
        return self._writer.constant(scalars.type_of(expr.dtype), value)

    def _rounded_to_16_bits(self, expr: Expr) -> str | None:
        """A cheaper form of rounding, since kernels on 16-bit floats round at every step."""
        match expr:
            case Call("cast", (Call("cast", (wide,), DType.BFLOAT16),), DType.FLOAT32):
                return f"round_to_bf16({self._before_rounding(wide)})"
            case Call("cast", (wide,), dtype) if dtype.is_half:
                return scalars.cast(self._before_rounding(wide), DType.FLOAT32, dtype)
        return None

    def _before_rounding(self, expr: Expr) -> str:
        match expr:
            case Call("div", (a, b), DType.FLOAT32):
                return f"rough_quotient({self(a)}, {self(b)})"
        return scalars.cast(self(expr), expr.dtype, DType.FLOAT32)

    def _call(self, expr: Call, args: list[str]) -> str:
        op, dtype = expr.op, expr.args[0].dtype
        if op == "select":
            return "{} ? {} : {}".format(*args)
        if op == "cast":
            return scalars.cast(args[0], dtype, expr.dtype)
        if op == "bitcast":
            return f"bit_cast<{scalars.type_of(expr.dtype)}>({args[0]})"
        if may_divide_by_zero(expr):
            self._fail_unless(args[1], Fault.DIVISION_BY_ZERO)
            args[1] = f"{args[1]} ? {args[1]} : {scalars.type_of(dtype)}(1)"
        return scalars.primitive(op, dtype, args)

    def _when(self, expr: When) -> str:
        conditions = " && ".join(self.indices.hold(expr.conditions)) or "true"
        for choice in expr.shared:
            self(choice)
        name = self._writer.name("v")
        self._writer.line(f"{scalars.type_of(expr.dtype)} {name};")
        for header, side in zip((f"if ({conditions})", "else"), expr.operands):
            with self._writer.scope(header):
                self._writer.line(f"{name} = {self(side)};")
        return name

    def _look_up(self, lookup: Lookup) -> str:
        def checked() -> str:
            is_inside = self._writer.constant("bool", self.is_inside(lookup))
            self._fail_unless(is_inside, Fault.INDEX_OUT_OF_RANGE)
            return self._writer.constant("idx", f"{is_inside} ? {self(lookup.value)} : 0", "q")

        return self._writer.once((self._statement, lookup), checked)

    def _fail_unless(self, is_good: str, fault: Fault) -> None:
        self.can_fail = True
        self._writer.line(f"if (!{is_good}) fail(fault, {fault.value});")
