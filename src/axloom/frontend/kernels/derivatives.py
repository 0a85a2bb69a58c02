"""Reverse-mode differentiation of one scalar expression, down to the elements that it reads."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from axloom.errors import KernelError
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Expr, Read, Tensor, When, call, const, select, walk, when
from axloom.ir.guards import Guard, Guards

_ALWAYS = const(True, DType.BOOL)
_ERF_SLOPE = 2 / math.sqrt(math.pi)


class _Flow(NamedTuple):
    adjoint: Expr
    counts: Expr
    """False where only sides of a `select` that are not chosen lead here."""


def _sign(x: Expr) -> Expr:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _to_the_greater(g: Expr, a: Expr, b: Expr) -> list[Expr]:
    """Equal operands share it, as in PyTorch."""
    share = select(a.eq(b), g / 2, g)
    return [select(a < b, 0, share), select(b < a, 0, share)]


def _power(g: Expr, y: Expr, x: Expr, p: Expr) -> list[Expr]:
    along_base = select(p.eq(0), 0, g * p * call("pow", x, p - 1))
    return [along_base, select(x.eq(0) & (p >= 0), 0, g * y * call("log", x))]


# From the adjoint `g` of a result `y` and the operands, the adjoints of the first operands.
_RULES: dict[str, Callable[..., Sequence[Expr]]] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), lambda g, y, x: []),
    "checking": lambda g, y, *operands: [g],
    "cast": lambda g, y, x: [g.to(x.dtype.computed_as)],
    "select": lambda g, y, *operands: [g, g, g],
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -g],
    "mul": lambda g, y, a, b: [g * b, g * a],
    "div": lambda g, y, a, b: [g / b, -g * y / b],
    "remainder": lambda g, y, a, b: [g, -g * call("rint", (a - y) / b)],
    "neg": lambda g, y, x: [-g],
    "abs": lambda g, y, x: [g * _sign(x)],
    "max": lambda g, y, a, b: _to_the_greater(g, a, b),
    "min": lambda g, y, a, b: _to_the_greater(g, b, a),
    "copysign": lambda g, y, a, b: [g * _sign(a) * _sign(y)],
    "sqrt": lambda g, y, x: [g / (2 * y)],
    "exp": lambda g, y, x: [g * y],
    "exp2": lambda g, y, x: [g * y * math.log(2)],
    "expm1": lambda g, y, x: [g * call("exp", x)],
    "log": lambda g, y, x: [g / x],
    "log2": lambda g, y, x: [g / (x * math.log(2))],
    "log10": lambda g, y, x: [g / (x * math.log(10))],
    "log1p": lambda g, y, x: [g / (1 + x)],
    "sin": lambda g, y, x: [g * call("cos", x)],
    "cos": lambda g, y, x: [-g * call("sin", x)],
    "tan": lambda g, y, x: [g * (1 + y * y)],
    "asin": lambda g, y, x: [g / call("sqrt", (1 - x) * (1 + x))],
    "acos": lambda g, y, x: [-g / call("sqrt", (1 - x) * (1 + x))],
    "atan": lambda g, y, x: [g / (1 + x * x)],
    "atan2": lambda g, y, a, b: [g * b / (a * a + b * b), -g * a / (a * a + b * b)],
    "sinh": lambda g, y, x: [g * call("cosh", x)],
    "cosh": lambda g, y, x: [g * call("sinh", x)],
    "tanh": lambda g, y, x: [g * (1 - y * y)],
    "pow": _power,
    "hypot": lambda g, y, a, b: [g * a / y, g * b / y],
    "erf": lambda g, y, x: [g * _ERF_SLOPE * call("exp", -x * x)],
    "erfc": lambda g, y, x: [-g * _ERF_SLOPE * call("exp", -x * x)],
    "asinh": lambda g, y, x: [g / call("hypot", x, 1)],
    "acosh": lambda g, y, x: [g / call("sqrt", (x - 1) * (x + 1))],
    "atanh": lambda g, y, x: [g / ((1 - x) * (1 + x))],
}


def adjoints(root: Expr, seed: Expr, active: Container[Tensor]) -> list[tuple[Read, Guards, Expr]]:
    """Each read of an `active` tensor, the guards that lead to it, and its adjoint there.

    `seed` is the adjoint of `root`. The side of a `select` that is not chosen adds exactly 0,
    even if its slope is infinite or NaN.
    """
    varying: set[Expr] = set()
    for expr in walk([root]):
        is_source = isinstance(expr, Read) and expr.tensor in active
        if expr.dtype.is_float and (is_source or not varying.isdisjoint(expr.operands)):
            varying.add(expr)
        elif isinstance(expr, Call) and expr.op == "bitcast" and expr.args[0] in varying:
            raise KernelError("a loop kernel works on the bits of a float, which has no derivative")
    found: list[tuple[Read, Guards, Expr]] = []

    def descend(top: Expr, flow: _Flow, guards: Guards, stops: set[Expr]) -> dict[Expr, _Flow]:
        """Returns what reaches `stops`, which the caller takes further."""
        reached = {top: flow}
        for expr in reversed(walk([top])):
            if expr not in reached or expr not in varying or expr in stops:
                continue
            flow, flows = reached[expr], []
            if isinstance(expr, Read):
                found.append((expr, guards, flow.adjoint))
            elif isinstance(expr, When):
                then, otherwise = (
                    descend(
                        side, flow, (*guards, Guard(expr.conditions, holds)), {*stops, *expr.shared}
                    )
                    for side, holds in zip(expr.operands, (True, False))
                )
                flows = list(_joined(expr, then, otherwise))
            elif isinstance(expr, Call):
                flows = list(_shares(expr, *flow))
            for operand, new in flows:
                if operand in varying:
                    reached[operand] = _sum(reached[operand], new) if operand in reached else new
        return {expr: flow for expr, flow in reached.items() if expr in stops and expr in varying}

    descend(root, _Flow(seed, _ALWAYS), (), set())
    return found


def _joined(
    choice: When, then: Mapping[Expr, _Flow], otherwise: Mapping[Expr, _Flow]
) -> Iterator[tuple[Expr, _Flow]]:
    """What reaches each expression, by whichever side is chosen."""
    for expr, flow in {**then, **otherwise}.items():
        nothing = _Flow(const(0, flow.adjoint.dtype), const(False, DType.BOOL))
        pairs = zip(then.get(expr, nothing), otherwise.get(expr, nothing))
        yield expr, _Flow(*(a if a is b else when(choice.conditions, a, b) for a, b in pairs))


def _shares(expr: Call, adjoint: Expr, counts: Expr) -> Iterator[tuple[Expr, _Flow]]:
    """For each operand, its part of the adjoint."""
    if expr.op not in _RULES:
        raise KernelError(f"a loop kernel uses {expr.op}, which has no derivative")
    places = [counts] * len(expr.args)
    if expr.op == "select":
        sides = expr.args[0], ~expr.args[0]
        places[1:] = (side if counts is _ALWAYS else counts & side for side in sides)
    for operand, share, where in zip(expr.args, _RULES[expr.op](adjoint, expr, *expr.args), places):
        yield operand, _Flow(select(where, share, 0), where)


def _sum(first: _Flow, second: _Flow) -> _Flow:
    return _Flow(first.adjoint + second.adjoint, _either(first.counts, second.counts))


def _either(first: Expr, second: Expr) -> Expr:
    if _ALWAYS in (first, second):
        return _ALWAYS
    return first if first is second else first | second
