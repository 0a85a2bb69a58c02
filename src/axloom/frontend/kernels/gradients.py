"""The backward pass of a kernel, derived from its index expressions.

    y[i] = sum over r of w[r] * x[i + r]     =>     dx[p] = sum over r of w[r] * dy[p - r]
    y[i] = x[at[i]]                          =>     for each i: dx[at[i]] += dy[i]

A read whose indices can be solved for its loops gives a reduction, and any other a scatter-add.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from axloom import costs
from axloom.errors import KernelError
from axloom.ir.axes import point_of, real_axes
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import (
    Call,
    Expr,
    Guard,
    Guards,
    Lookup,
    Read,
    Tensor,
    When,
    call,
    const,
    lookups_in,
    select,
    walk,
    when,
    within,
)
from axloom.ir.graph import Compute, Graph, Reduce, Scatter, example_count
from axloom.ir.index import Index, Var, hint, maximum, minimum, stride_along
from axloom.ir.regions import unscheduled
from axloom.ir.rewrite import Rewriter, substitute
from axloom.ops.reductions import total
from axloom.ops.scalars import widened


def backward_graph(forward: Graph, wanted: Sequence[Tensor]) -> Graph:
    """A graph from the inputs and each floating-point output's gradient to the gradients of
    `wanted`.

    It recomputes what it needs of `forward`, and ignores any user's schedule.
    """
    nodes = [node for node in unscheduled(forward.nodes) if isinstance(node, Compute)]
    assert not forward.externals, "a kernel cannot fall back"
    active = set(wanted)
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            active.update(result for result in node.results if result.dtype.is_float)
    backward = _Backward(active)
    backward.build.extend(nodes)
    for output in (output for output in forward.outputs if output.dtype.is_float):
        backward.parts[output].append(backward.build.input("g", output.shape, output.dtype))
    for node in reversed(nodes):
        backward.propagate(node)
    graph = backward.build.finish([backward.gradient(t, t.dtype) for t in wanted])
    return replace(graph, symbols=forward.symbols, inputs=(*forward.inputs, *graph.inputs))


class _Backward:
    def __init__(self, active: set[Tensor]) -> None:
        self.build, self._active = GraphBuilder(), active
        self.parts: dict[Tensor, list[Tensor]] = defaultdict(list)
        """For each tensor, the terms of its gradient."""

    def gradient(self, tensor: Tensor, dtype: DType) -> Tensor:
        if [part.dtype for part in self.parts[tensor]] == [dtype]:
            return self.parts[tensor][0]

        def element(at: Point) -> Expr:
            terms = [widened(part[at]) for part in self.parts[tensor]] or [const(0, dtype)]
            return functools.reduce(operator.add, terms).to(dtype)

        return self.build.map(tensor.shape, element)

    def propagate(self, node: Compute) -> None:
        for origin in node.origins:
            self.build.origin = replace(origin, operation=f"gradient of {origin.operation}")
        for result, body in zip(node.results, node.bodies):
            if result not in self._active or not self.parts[result] or result.size == 0:
                continue
            gradient = self.gradient(result, result.dtype.computed_as)
            seed: Expr = gradient[point_of(node.axes)]
            if isinstance(node, Scatter):  # Only from a backward pass, so it is a scatter-add.
                self._through(body, seed, node.axes)
                self._through(node.value, gradient[node.at], node.over)
                continue
            if isinstance(node, Reduce) and node.combiner is not SUM and node.iterations != 0:
                seed = seed * self._share_of_extreme(node, result, body)
            self._through(body, seed, node.loops)

    def _share_of_extreme(self, node: Reduce, result: Tensor, body: Expr) -> Expr:
        """Terms that tie for a maximum or minimum share its gradient, as in `torch.amax`."""
        here = point_of(node.axes)
        is_extreme = body.eq(result[here]).to(body.dtype)
        count = total(
            self.build,
            result.shape,
            _extents(node.over),
            lambda i, r: Rewriter(dict(zip(node.loops, (*i, *r))))(is_extreme),
        )
        return is_extreme / count[here]

    def _through(self, body: Expr, seed: Expr, loops: tuple[Var, ...]) -> None:
        if 0 in _extents(loops):
            return
        for read, guards, adjoint in adjoints(body, seed, self._active):
            term = within(guards, adjoint, const(0, adjoint.dtype))
            part = self._by_reduction(read, term, real_axes(loops))
            part = part or self._by_scatter(read, guards, term, real_axes(loops))
            self.parts[read.tensor].append(part)

    def _by_reduction(self, read: Read, term: Expr, loops: tuple[Var, ...]) -> Tensor | None:
        if any(lookups_in(read.at)):
            return None
        axes = tuple(Var("p", extent) for extent in read.tensor.shape)
        solved = _solved(read.at, point_of(axes), loops)
        rest = [loop for loop in loops if loop not in solved]
        if example_count([*axes, *rest]) > costs.GRADIENT_WASTE * max(
            map(example_count, (axes, loops))
        ):
            return None
        rewriter = Rewriter(solved)
        gaps = [rewriter.index(index) - p for index, p in zip(read.at, point_of(axes))]
        conditions = [c for loop, at in solved.items() for c in (at, loop.extent - 1 - at)]
        body = when([*conditions, *gaps, *(-gap for gap in gaps)], rewriter(term), 0)
        return total(
            self.build,
            read.tensor.shape,
            _extents(rest),
            lambda i, r: Rewriter(dict(zip((*axes, *rest), (*i, *r))))(body),
        )

    def _by_scatter(self, read: Read, guards: Guards, term: Expr, loops: Sequence[Var]) -> Tensor:
        def inside(index: Index, extent: Index) -> Index:
            """Clamp the index: where the guards fail, the term is 0 and any element will do."""
            if isinstance(index, Lookup):
                return Lookup(within(guards, index.value, const(0, DType.INT64)), extent)
            return minimum(maximum(index, 0), extent - 1) if guards else index

        def update(point: Point) -> tuple[Point, Expr]:
            rewriter = Rewriter(dict(zip(loops, point)))
            return rewriter.indices(tuple(map(inside, read.at, read.tensor.shape))), rewriter(term)

        zeros = self.build.map(read.tensor.shape, lambda _: const(0, term.dtype))
        return self.build.scatter(zeros, _extents(loops), update, SUM)


def _solved(at: Point, position: Point, loops: Sequence[Var]) -> dict[Var, Index]:
    """Solve `at == position` for as many of `loops` as possible, the longest first."""
    solved: dict[Var, Index] = {}
    for index, wanted in zip(at, position):
        index = substitute(index, solved)
        for loop in sorted(loops, key=lambda loop: -hint(loop.extent)):
            if isinstance(step := stride_along(index, loop), int) and step:
                value = (wanted - index + step * loop) * (1 if step > 0 else -1) // abs(step)
                solved = {other: substitute(its, {loop: value}) for other, its in solved.items()}
                solved[loop] = value
                break
    return solved


def _extents(loops: Sequence[Var]) -> Point:
    return tuple(loop.extent for loop in loops)


_ALWAYS = const(True, DType.BOOL)
_ERF_SLOPE = 2 / math.sqrt(math.pi)


class _Flow(NamedTuple):
    """An adjoint on its way to the reads."""

    adjoint: Expr
    is_chosen: Expr
    """False where the only paths here go through sides of a `select` that are not chosen."""


def _sign(x: Expr) -> Expr:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _to_the_greater(g: Expr, a: Expr, b: Expr) -> list[Expr]:
    """Equal operands share the gradient, as in PyTorch."""
    share = select(a.eq(b), g / 2, g)
    return [select(a < b, 0, share), select(b < a, 0, share)]


def _power(g: Expr, y: Expr, x: Expr, p: Expr) -> list[Expr]:
    along_base = select(p.eq(0), 0, g * p * call("pow", x, p - 1))
    return [along_base, select(x.eq(0) & (p >= 0), 0, g * y * call("log", x))]


# Each rule takes the result's adjoint `g`, the result `y` and the operands. It gives the operands'
# adjoints, and may omit trailing operands that have none.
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
        """Returns the flows that reach `stops`, for the caller to propagate further."""
        reached = {top: flow}
        for expr in reversed(walk([top])):
            if expr not in reached or expr not in varying or expr in stops:
                continue
            flow, flows = reached[expr], []
            if isinstance(expr, Read):
                found.append((expr, guards, flow.adjoint))
            elif isinstance(expr, When):
                inner_stops = {*stops, *expr.shared}
                then, otherwise = (
                    descend(side, flow, (*guards, Guard(expr.conditions, holds)), inner_stops)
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
    """The flow into each expression from whichever side of `choice` is taken."""
    for expr, flow in {**then, **otherwise}.items():
        nothing = _Flow(const(0, flow.adjoint.dtype), const(False, DType.BOOL))
        pairs = zip(then.get(expr, nothing), otherwise.get(expr, nothing))
        yield expr, _Flow(*(a if a is b else when(choice.conditions, a, b) for a, b in pairs))


def _shares(expr: Call, adjoint: Expr, is_chosen: Expr) -> Iterator[tuple[Expr, _Flow]]:
    """For each operand, its part of the adjoint."""
    if expr.op not in _RULES:
        raise KernelError(f"a loop kernel uses {expr.op}, which has no derivative")
    places = [is_chosen] * len(expr.args)
    if expr.op == "select":
        sides = expr.args[0], ~expr.args[0]
        places[1:] = (side if is_chosen is _ALWAYS else is_chosen & side for side in sides)
    for operand, share, where in zip(expr.args, _RULES[expr.op](adjoint, expr, *expr.args), places):
        yield operand, _Flow(select(where, share, 0), where)


def _sum(first: _Flow, second: _Flow) -> _Flow:
    a, b = first.is_chosen, second.is_chosen
    either = _ALWAYS if _ALWAYS in (a, b) else a if a is b else a | b
    return _Flow(first.adjoint + second.adjoint, either)
