"""The meaning of scalar expressions, in NumPy. Both reference interpreters stand on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from axloom.errors import IndexOutOfRangeError, IntegerDivisionError, InvalidIRError
from axloom.ir.combiners import Combiner
from axloom.ir.dtype import DType, convert
from axloom.ir.expr import Call, Const, Expr, IndexValue, Lookup, Read, Tensor, When
from axloom.ir.index import Atom, Index, evaluate
from axloom.ir.primitives import PRIMITIVES

Array: TypeAlias = NDArray[Any]


class Evaluator:
    """Evaluates at many points at once: `bindings` gives arrays that broadcast together.

    Where `active` is false nothing is read and nothing raises.
    """

    def __init__(
        self, arrays: Mapping[Tensor, Array], bindings: Mapping[Any, Any], active: Any = True
    ) -> None:
        self._arrays, self._bindings, self._active = arrays, bindings, active
        self._values: dict[Expr, Array] = {}

    def index(self, index: Index) -> Any:
        return evaluate(index, self._atom)

    def __call__(self, expr: Expr) -> Array:
        if expr not in self._values:
            with np.errstate(all="ignore"):
                self._values[expr] = convert(self._compute(expr), expr.dtype)
        return self._values[expr]

    def _atom(self, atom: Atom) -> Any:
        if not isinstance(atom, Lookup):
            return self._bindings[atom]
        position = self(atom.value)
        outside = (position < 0) | (position >= self.index(atom.extent))
        if np.any(outside & self._active):
            raise IndexOutOfRangeError("index out of range")
        return np.where(outside, 0, position)

    def _compute(self, expr: Expr) -> Any:
        if isinstance(expr, Const):
            return expr.value
        if isinstance(expr, IndexValue):
            return self.index(expr.index)
        if isinstance(expr, Read):
            return self._read(expr)
        if isinstance(expr, When):
            holds: Any = np.True_
            for condition in expr.conditions:
                holds = holds & (self.index(condition) >= 0)
            then, otherwise = (
                Evaluator(self._arrays, self._bindings, self._active & side)(operand)
                for side, operand in zip((holds, ~holds), expr.operands)
            )
            return np.where(holds, then, otherwise)
        assert isinstance(expr, Call)
        return self._call(expr, [self(arg) for arg in expr.args])

    def _read(self, read: Read) -> Any:
        array = self._arrays[read.tensor]
        at = [np.where(self._active, self.index(index), 0) for index in read.at]
        if not np.any(self._active):
            return 0
        if any(np.any((i < 0) | (i >= extent)) for i, extent in zip(at, array.shape)):
            raise InvalidIRError(f"a read of {read.tensor.name} is out of bounds")
        return array[tuple(at)]

    def _call(self, expr: Call, args: list[Array]) -> Any:
        if expr.op in ("cast", "checking"):
            return args[0]
        if expr.op == "select":
            return np.where(*args)
        if expr.op == "bitcast":
            return _bitcast(args[0], expr.args[0].dtype, expr.dtype)
        divides = expr.op in ("quotient", "remainder") and expr.dtype.is_integer
        if divides and np.any((args[1] == 0) & self._active):
            raise IntegerDivisionError("ZeroDivisionError: integer division by zero")
        return PRIMITIVES[expr.op].reference(*args)


def fold(
    combiner: Combiner, dtypes: Sequence[DType], state: Sequence[Array], new: Sequence[Array]
) -> list[Array]:
    """One step of `combiner`, elementwise."""
    names = [Tensor("state", (), dtype) for dtype in (*dtypes, *dtypes)]
    reads = [name[()] for name in names]
    evaluator = Evaluator(dict(zip(names, map(np.asarray, (*state, *new)))), {})
    return [evaluator(e) for e in combiner.fold(reads[: len(dtypes)], reads[len(dtypes) :])]


def _bitcast(values: Array, source: DType, target: DType) -> Array:
    if source is DType.BFLOAT16:
        values = np.asarray(values.view(np.uint32) >> 16).astype(np.uint16)
    if target is DType.BFLOAT16:
        return np.asarray(values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return values.view(target.numpy)
