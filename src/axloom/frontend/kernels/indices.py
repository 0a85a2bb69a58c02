"""Arithmetic and conditions on indices stay polynomials, which bounds and ties are proved on."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from axloom.frontend.kernels.values import Term
from axloom.frontend.numpy.arrays.number import Number, example_of
from axloom.frontend.numpy.recording.sizes import Sizes
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, IndexValue, When, const, index_value, select, when
from axloom.ir.index import Atom, Index, Var, maximum, minimum, product, terms_of, variables_of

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


def as_index(sizes: Sizes, operand: Any) -> Index | None:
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


def on_indices(sizes: Sizes, ufunc: np.ufunc, operands: Sequence[Any]) -> Expr | None:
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


def _is_small(sizes: Sizes, index: Index) -> bool:
    return sizes.at_most(_magnitude(index), _LARGEST)


def _magnitude(index: Index) -> Index:
    """A size that no part of the computation of `index` exceeds. Symbols are never negative."""

    def of_atom(atom: Atom) -> Index:
        if isinstance(atom, Var):
            return atom.extent
        return sum(map(_magnitude, atom.operands)) if atom.operands else atom

    return sum(abs(count) * product(map(of_atom, atoms)) for atoms, count in terms_of(index))
