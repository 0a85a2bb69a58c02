"""Decides whether rounding can account for a difference between a kernel and the interpreter.

No fixed tolerance suits a fused kernel: one last bit of a sum can flip an argmax, or be all that
a subtraction leaves. So sums, products and library functions are disturbed by as much as they may
err, and the scatter of the results shows how far each element may lie from the undisturbed one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from axloom.ir.combiners import PRODUCT, SUM
from axloom.ir.dtype import DType, convert
from axloom.ir.expr import Call, Expr, Tensor, index_value, walk
from axloom.ir.graph import Compute, Map, Reduce, Scan, Scatter
from axloom.ir.index import Symbol, Var, dense_strides, dot, product, size_value
from axloom.ir.interpret import Array, interpret_nodes
from axloom.ir.primitives import PRIMITIVES
from axloom.ir.rewrite import Rewriter

_ROUNDED = {"add", "sub", "mul", "div", "sqrt"}
_EXACT = {"negligible", "remainder", "neg", "abs", "max", "min", "copysign"}
_EXACT |= {"floor", "ceil", "trunc", "rint"}
_APPROXIMATE = PRIMITIVES.keys() - _ROUNDED - _EXACT
_FUNCTION_ULPS = 8
"""Four for the kernel's function, and four for NumPy's."""
_LONGEST_FLOAT32_CHAIN = 512
_NOISE_PERIOD = 1021
_MOST_TRIALS = 32
"""Each trial has about an even chance of breaking a near tie the way the kernel did."""
_MARGIN = 3
"""An error may be this many times a trial's own distance from the undisturbed result."""


def disagreement(
    nodes: Sequence[Compute],
    inputs: Mapping[Tensor, Array],
    outputs: Mapping[Tensor, Array],
    sizes: Mapping[Symbol, int],
) -> str | None:
    """Describes the first element of `outputs` that no trial accounts for, if there is one."""
    with np.errstate(all="ignore"):
        exact = Rounding(sizes, 0).run(nodes, inputs)
        doubtful = {t: ~_same(actual, exact[t]) for t, actual in outputs.items()}
        for seed in range(1, _MOST_TRIALS + 1):
            if not any(mask.any() for mask in doubtful.values()):
                return None
            trial = Rounding(sizes, seed).run(nodes, inputs)
            for tensor, actual in outputs.items():
                doubtful[tensor] &= ~_is_explained(actual, exact[tensor], trial[tensor])
    wrong = (_worded(outputs[t], exact[t], mask) for t, mask in doubtful.items() if mask.any())
    return next(wrong, None)


def _same(left: Array, right: Array) -> Array:
    return np.asarray((left == right) | ((left != left) & (right != right)))


def _is_explained(actual: Array, exact: Array, trial: Array) -> Array:
    error, scatter = (abs(x.astype(np.float64) - exact) for x in (actual, trial))
    is_near = (scatter > 0) & (error <= _MARGIN * scatter)
    if actual.dtype.kind == "f":
        # A relative disturbance cannot move a result that has underflowed.
        is_near |= error <= _MARGIN * np.finfo(np.result_type(actual, np.float32)).tiny
    return np.asarray(is_near | _same(actual, trial))


def _worded(actual: Array, exact: Array, wrong: Array) -> str:
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return (
        f"{wrong.sum():,} of {wrong.size:,} elements differ. "
        f"The first, at {list(at)}, is {actual[at]!s} and should be {exact[at]!s}."
    )


class Rounding:
    """The reference interpreter, rounding at random wherever the numerics contract allows."""

    def __init__(self, sizes: Mapping[Symbol, int], seed: int) -> None:
        """Seed 0 disturbs nothing."""
        self._sizes, self._random = sizes, np.random.default_rng(seed) if seed else None
        self._values: dict[Tensor, Array] = {}

    def run(self, nodes: Sequence[Compute], inputs: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
        self._values = dict(inputs)
        uncertain: set[Tensor] = set()
        for node in nodes:
            is_uncertain = not uncertain.isdisjoint(node.inputs) or any(
                map(_is_approximate, walk(node.expressions))
            )
            if is_uncertain and self._random:
                disturbed = functools.partial(self._disturbed, node=node)
                node = node.rewritten(Rewriter(replace=disturbed))
            if is_uncertain or (_may_reorder(node) and node.result.dtype.is_float):
                uncertain.update(node.results)
            self._values.update(zip(node.results, self._results(node)))
        return self._values

    def _noise(self, shape: Sequence[int], dtype: DType, ulps: float) -> Array:
        ulp = 2.0**-7 if dtype is DType.BFLOAT16 else float(np.finfo(dtype.numpy).eps)
        return self._random.uniform(-ulps, ulps, shape) * ulp if self._random else np.zeros(())

    def _disturbed(self, expr: Expr, node: Compute) -> Expr:
        """Once an operand is uncertain, so is the way that its result is rounded."""
        if _is_approximate(expr):
            return self._scaled(expr, expr.dtype, _FUNCTION_ULPS)
        if isinstance(expr, Call) and expr.dtype.is_float:
            # A sum's own noise covers its terms, unless they are computed in a narrower type.
            is_narrower = expr.dtype.itemsize < node.result.dtype.itemsize
            if expr.op in _ROUNDED and (isinstance(node, Map) or is_narrower):
                return self._scaled(expr, expr.dtype, 1)
            operand = expr.args[0]
            narrows = operand.dtype.is_float and operand.dtype.itemsize > expr.dtype.itemsize
            if expr.op == "cast" and narrows:
                return self._scaled(operand, expr.dtype, 1).to(expr.dtype)
        return expr

    def _scaled(self, expr: Expr, precision: DType, ulps: float) -> Expr:
        factors = Tensor("noise", (_NOISE_PERIOD,), expr.dtype)
        noise = self._noise([_NOISE_PERIOD], precision, ulps)
        self._values[factors] = convert(1 + noise, expr.dtype)
        loops = sorted(expr.variables, key=lambda loop: loop.serial)
        steps = (pow(37, number, _NOISE_PERIOD) for number in range(len(loops)))
        return expr * factors[dot(loops, steps) % _NOISE_PERIOD]

    def _results(self, node: Compute) -> list[Array]:
        if not _may_reorder(node):
            return self._interpreted(node)
        assert isinstance(node, Reduce | Scan | Scatter)
        pairs = zip(node.results, node.bodies)
        return [self._folded(replace(node, results=(r,), bodies=(b,))) for r, b in pairs]

    def _folded(self, node: Reduce | Scan | Scatter) -> Array:
        dtype = node.result.dtype
        if not dtype.is_float:
            return self._interpreted(node)[0]
        along = [node.axes[node.dim]] if isinstance(node, Scan) else node.over
        chain: float = size_value(product(axis.extent for axis in along), self._sizes)
        if node.combiner is PRODUCT:
            total = self._interpreted(node)[0]
            magnitude = abs(total)
        elif isinstance(node, Reduce):
            total, magnitude = self._summed(node)
        elif isinstance(node, Scan):
            terms = self._table(node.bodies[0], node.axes)
            total, magnitude = terms.cumsum(node.dim), abs(terms).cumsum(node.dim)
        else:
            total, magnitude, chain = self._scattered(node)
        if dtype is DType.FLOAT32 and node.combiner is SUM and isinstance(node, Reduce):
            chain = min(chain, _LONGEST_FLOAT32_CHAIN + 8 * math.sqrt(chain))
        magnitude = np.where(np.isfinite(magnitude), magnitude, 0)
        return convert(total + magnitude * self._noise(total.shape, dtype, 2 + chain / 8), dtype)

    def _summed(self, node: Reduce) -> list[Array]:
        """The sums of the terms and of their magnitudes, without tabulating a matmul's terms."""
        (body,) = node.bodies
        is_product = isinstance(body, Call) and body.op == "mul"
        factors = body.operands if is_product else (body,)
        shape = [size_value(axis.extent, self._sizes) for axis in node.axes]
        loops = [loop for loop in node.loops if size_value(loop.extent, self._sizes) != 1]
        spans = [[loop for loop in loops if loop in each.variables] for each in factors]
        spans[-1] += [loop for loop in loops if loop not in body.variables]
        tables = list(map(self._table, factors, spans))
        kept = [number for number, loop in enumerate(loops) if loop in node.axes]

        def summed(arrays: Sequence[Array]) -> Array:
            labelled = (x for a, s in zip(arrays, spans) for x in (a, list(map(loops.index, s))))
            return np.reshape(np.einsum(*labelled, kept, optimize=True), shape)

        return [summed(tables), summed(list(map(abs, tables)))]

    def _scattered(self, node: Scatter) -> tuple[Array, Array, int]:
        """The sums of the terms and of their magnitudes, and the most terms in one."""
        total, terms = self._table(node.bodies[0], node.axes), self._table(node.value, node.over)
        position = index_value(dot(node.at, dense_strides(node.result.shape)))
        flat = self._table(position, node.over).astype(int).ravel()

        def added(start: Array, values: Array) -> Array:
            return start + np.bincount(flat, values.ravel(), start.size).reshape(start.shape)

        return added(total, terms), added(abs(total), abs(terms)), np.bincount(flat).max(initial=0)

    def _table(self, expr: Expr, span: Sequence[Var]) -> Array:
        """`expr` over `span`, in float64. Any other loop in it must have one iteration."""
        axes = (*span, *(loop for loop in expr.variables if loop not in span))
        result = Tensor("table", tuple(axis.extent for axis in axes), expr.dtype)
        (table,) = self._interpreted(Map((result,), axes, (expr,), ()))
        return table.reshape(table.shape[: len(span)]).astype(np.float64)

    def _interpreted(self, node: Compute) -> list[Array]:
        # A separate dict, since the interpreter also updates the tensor that a result aliases.
        values = {tensor: self._values[tensor] for tensor in node.inputs}
        interpret_nodes([node], values, self._sizes)
        return [values[result] for result in node.results]


def _is_approximate(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.op in _APPROXIMATE and expr.dtype.is_float


def _may_reorder(node: Compute) -> bool:
    return isinstance(node, Reduce | Scan | Scatter) and node.combiner in (SUM, PRODUCT)
