"""Operations on elements. The formulas and the promotion rules are the NumPy front end's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from axloom.frontend.kernels.values import Term
from axloom.frontend.numpy.arrays.number import Number, example_of
from axloom.frontend.numpy.guards import GuardedSizes
from axloom.frontend.numpy.operations.elementwise import choose_loop
from axloom.frontend.numpy.operations.operands import promoted, scalar_element
from axloom.frontend.numpy.operations.reductions import combiner_of, folded_dtype
from axloom.frontend.numpy.trace import ir_dtype
from axloom.ir.combiners import Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import (
    Call,
    Const,
    Expr,
    IndexValue,
    Read,
    When,
    const,
    index_value,
    select,
    when,
)
from axloom.ir.index import Atom, Index, Var, maximum, minimum, product, terms_of, variables_of
from axloom.ops.scalars import widened


class Scalars:
    """An operand is a `Term`, or a number that is known before the kernel runs."""

    def __init__(self, sizes: GuardedSizes, read_number: Callable[[Any, Read], Expr]) -> None:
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


_LARGEST = 2**56
"""Proofs take indices for exact integers, so whatever may come near wrapping is a plain value."""
_TRUE, _FALSE = const(True, DType.BOOL), const(False, DType.BOOL)

_ARITHMETIC: dict[Any, Callable[..., Index]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.negative: operator.neg,
    np.positive: lambda a: a,
    np.absolute: lambda a: maximum(a, -a),
    np.minimum: minimum,
    np.maximum: maximum,
}
_COMPARISONS: dict[Any, Callable[[Index], Expr]] = {
    np.greater_equal: lambda gap: when([gap], _TRUE, _FALSE),
    np.greater: lambda gap: when([gap - 1], _TRUE, _FALSE),
    np.less_equal: lambda gap: when([-gap], _TRUE, _FALSE),
    np.less: lambda gap: when([-gap - 1], _TRUE, _FALSE),
    np.equal: lambda gap: when([gap, -gap], _TRUE, _FALSE),
    np.not_equal: lambda gap: when([gap, -gap], _FALSE, _TRUE),
}


def is_integer(operand: Any) -> bool:
    """Whether it is an integer that is known before the kernel runs."""
    example = example_of(operand)
    return type(example) is int or isinstance(example, np.signedinteger)


def as_index(sizes: GuardedSizes, operand: Any) -> Index | None:
    if not isinstance(operand, Term):
        if not is_integer(operand):
            return None
        index = operand.as_index() if isinstance(operand, Number) else int(operand)
        return sizes.used(index) if _is_small(sizes, index) else None
    match operand.expr:
        case IndexValue(index):
            return index
        case Const(value, DType.INT64) if abs(value) <= _LARGEST:
            return int(value)
    return None


def on_indices(sizes: GuardedSizes, ufunc: np.ufunc, operands: Sequence[Any]) -> Expr | None:
    """What `ufunc` gives, if that is an index or a condition on indices."""
    if ufunc not in _ARITHMETIC and ufunc not in _COMPARISONS:
        return None
    for operand in sorted(operands, key=lambda operand: not isinstance(operand, Term)):
        if as_index(sizes, operand) is None:  # Terms go first: asking makes a number a symbol.
            return None
    indices = [index for operand in operands if (index := as_index(sizes, operand)) is not None]
    if ufunc in _COMPARISONS:
        return _COMPARISONS[ufunc](indices[0] - indices[1])
    divides = ufunc in (np.floor_divide, np.remainder)
    if divides and (variables_of(indices[1]) or not sizes.at_most(1, indices[1])):
        return None
    result = _ARITHMETIC[ufunc](*indices)
    can_grow = ufunc in (np.add, np.subtract, np.multiply)
    return None if can_grow and not _is_small(sizes, result) else index_value(result)


def chosen(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """A choice in which each condition on indices guards what it leads to."""
    match condition:
        case When(conditions, holds, fails):
            return _when(conditions, chosen(holds, then, otherwise), chosen(fails, then, otherwise))
        case Call("not", (opposite,)) if _is_positional(condition):
            return chosen(opposite, otherwise, then)
        case Call("and", (first, second)) if _is_positional(condition):
            return chosen(first, chosen(second, then, otherwise), otherwise)
        case Call("or", (first, second)) if _is_positional(condition):
            return chosen(first, then, chosen(second, then, otherwise))
    return select(condition, then, otherwise)


def _is_positional(condition: Expr) -> bool:
    if isinstance(condition, Call) and condition.op in ("not", "and", "or"):
        return any(map(_is_positional, condition.args))
    return isinstance(condition, When | Const)


def _when(conditions: Sequence[Index], then: Expr, otherwise: Expr) -> Expr:
    if isinstance(then, When) and then.otherwise is otherwise:
        return when([*conditions, *then.conditions], then.then, otherwise)
    return when(conditions, then, otherwise)


def _is_small(sizes: GuardedSizes, index: Index) -> bool:
    return sizes.at_most(_magnitude(index), _LARGEST)


def _magnitude(index: Index) -> Index:
    """A size that no part of the computation of `index` exceeds. Symbols are never negative."""

    def of_atom(atom: Atom) -> Index:
        if isinstance(atom, Var):
            return atom.extent
        return sum(map(_magnitude, atom.operands)) if atom.operands else atom

    return sum(abs(count) * product(map(of_atom, atoms)) for atoms, count in terms_of(index))
