"""Operations on elements. The formulas and the promotion rules are the NumPy front end's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from axloom.frontend.formulas import widened
from axloom.frontend.kernels.indices import chosen, on_indices
from axloom.frontend.kernels.values import Term
from axloom.frontend.numpy.arrays.number import example_of
from axloom.frontend.numpy.operations.operands import promoted, scalar_element
from axloom.frontend.numpy.operations.reductions import combiner_of, folded_dtype
from axloom.frontend.numpy.operations.ufuncs import choose_loop
from axloom.frontend.numpy.recording.sizes import Sizes
from axloom.frontend.numpy.recording.trace import ir_dtype
from axloom.ir.combiners import Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Read


class Scalars:
    """An operand is a `Term`, or a number that is known before the kernel runs."""

    def __init__(self, sizes: Sizes, read_number: Callable[[Any, Read], Expr]) -> None:
        self._sizes, self._read_number = sizes, read_number

    def term(self, operand: Any) -> Term:
        if isinstance(operand, Term):
            return operand
        return self.astype(operand, promoted(operand))

    def ufunc(self, ufunc: np.ufunc, *operands: Any) -> Term:
        if (expr := on_indices(self._sizes, ufunc, operands)) is not None:
            return _made_from(operands, expr)
        formula, dtypes, result = choose_loop(ufunc, _examples(operands))
        values = (self._as(x, _native(dtype, operands)) for x, dtype in zip(operands, dtypes))
        exact, dtype = formula(*map(widened, values)), _native(result, operands)
        term = _made_from(operands, exact.to(dtype))
        return replace(term, unrounded=exact) if dtype.is_half else term

    def where(self, condition: Any, *sides: Any) -> Term:
        if len(sides) != 2:
            raise TypeError("it takes a condition and two values")
        dtype = _native(promoted(*_examples(sides)), sides)
        then, otherwise = (self._as(side, dtype).to(dtype) for side in sides)
        term = _made_from(sides, chosen(self._as(condition, DType.BOOL), then, otherwise))
        return replace(term, loops=term.loops | self.term(condition).loops)

    def clip(self, value: Any, low: Any = None, high: Any = None) -> Term:
        for ufunc, bound in ((np.maximum, low), (np.minimum, high)):
            value = value if bound is None else self.ufunc(ufunc, value, bound)
        return self.term(value)

    def astype(self, operand: Any, dtype: Any) -> Term:
        target = DType.BFLOAT16 if str(dtype) == "bfloat16" else ir_dtype(dtype)
        return replace(_made_from([operand], self._as(operand, target).to(target)), is_weak=False)

    def folded(self, ufunc: np.ufunc, term: Term) -> tuple[Combiner, Expr, DType]:
        """How `term` is folded, the value that is, and the dtype of the result."""
        dtype = folded_dtype(ufunc, _example(term.expr.dtype))
        result = _native(dtype, [term])
        value = term.unrounded if term.unrounded is not None else widened(term.expr.to(result))
        return combiner_of(ufunc, dtype), value, result

    def _as(self, operand: Any, dtype: DType) -> Expr:
        if isinstance(operand, Term):
            return operand.expr.to(dtype)
        expr = scalar_element(operand, dtype.numpy)
        return self._read_number(operand, expr) if isinstance(expr, Read) else expr


def _made_from(operands: Sequence[Any], expr: Expr) -> Term:
    loops = frozenset().union(*(x.loops for x in operands if isinstance(x, Term)))
    return Term(expr, loops, all(map(_is_weak, operands)) and expr.dtype is not DType.BOOL)


def _is_weak(operand: Any) -> bool:
    if isinstance(operand, Term):
        return operand.is_weak
    return type(example_of(operand)) in (int, float)


def _example(dtype: DType) -> Any:
    """NumPy has no bfloat16, which promotes as float16 does."""
    return np.float16(0) if dtype.is_half else dtype.numpy.type(0)


def _examples(operands: Sequence[Any]) -> list[Any]:
    """For each term, a scalar that NumPy promotes as the term should be."""
    strong = (x for x in operands if not _is_weak(x))
    dtypes = [x.expr.dtype if isinstance(x, Term) else ir_dtype(promoted(x)) for x in strong]
    has_float = any(dtype.is_float for dtype in dtypes)
    has_both_halves = {DType.FLOAT16, DType.BFLOAT16} <= set(dtypes)

    def example(term: Term) -> Any:
        dtype = term.expr.dtype
        if term.is_weak and (dtype.is_float or has_float):
            return _example(dtype).item()
        return _example(dtype.computed_as if has_both_halves else dtype)

    return [example(x) if isinstance(x, Term) else x for x in operands]


def _native(dtype: np.dtype[Any], operands: Sequence[Any]) -> DType:
    has_bfloat = any(isinstance(x, Term) and x.expr.dtype is DType.BFLOAT16 for x in operands)
    return DType.BFLOAT16 if has_bfloat and dtype == np.float16 else ir_dtype(dtype)
