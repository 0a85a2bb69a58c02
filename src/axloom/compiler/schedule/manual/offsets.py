"""An offset as a script writes it: `2048*io + 16*jo + 64`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping

from axloom.errors import ScheduleError
from axloom.ir.index import Index, Var, minimum

_OPERATORS: dict[type, Callable[[Index, Index], Index]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}
_LONGEST_TEXT = 400


def parse_offset(text: str, loops: Mapping[str, Var]) -> Index:
    refusal = ScheduleError(
        f"{text!r} is no offset: write whole numbers below 2**40 and the loops "
        f"[{', '.join(loops)}] with +, -, *, min, and // or % by a positive number"
    )

    def value(node: ast.expr) -> Index:
        match node:
            case ast.Constant(int(number)) if number < 1 << 40:
                return number
            case ast.Name(name) if name in loops:
                return loops[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.BinOp(left, ast.FloorDiv(), ast.Constant(int(divisor))) if divisor > 0:
                return value(left) // divisor
            case ast.BinOp(left, ast.Mod(), ast.Constant(int(divisor))) if divisor > 0:
                return value(left) % divisor
            case ast.Call(ast.Name("min"), [left, right], []):
                return minimum(value(left), value(right))
        raise refusal

    if len(text) > _LONGEST_TEXT:
        raise refusal
    try:
        return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        raise refusal from None
