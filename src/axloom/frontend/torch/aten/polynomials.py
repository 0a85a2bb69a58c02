"""The arithmetic on sizes that both SymPy and an index can express."""

from __future__ import annotations

import functools
from collections.abc import Callable

import sympy
from torch.utils._sympy import functions

from axloom.ir.index import Index, is_nonnegative, maximum, minimum, product


def as_index(expr: sympy.Basic, operand: Callable[[sympy.Basic], Index]) -> Index | None:
    """The outermost operation of `expr` on its converted operands, or None if no index has it."""
    operands = map(operand, expr.args)  # Lazily, since converting one may make a symbol.
    if expr.is_Add:
        return sum(operands)
    if expr.is_Mul:
        return product(operands)
    if isinstance(expr, sympy.Pow | functions.PowByNatural):
        base, exponent = expr.args
        if exponent.is_Integer and exponent >= 0:
            return product([operand(base)] * int(exponent))
    if isinstance(expr, sympy.Min | functions.Min):
        return functools.reduce(minimum, operands)
    if isinstance(expr, sympy.Max | functions.Max):
        return functools.reduce(maximum, operands)
    if isinstance(expr, functions.FloorDiv | functions.Mod | functions.PythonMod | sympy.Mod):
        left, right = operands
        if is_nonnegative(right - 1):
            return left // right if isinstance(expr, functions.FloorDiv) else left % right
    return None
