"""The reference interpreter, rounding at random wherever the numerics contract leaves room.

No fixed tolerance suits a fused kernel: one last bit of a sum can flip an argmax, or be all that
a subtraction leaves. So sums, products and library functions are disturbed by as much as they may
err, and the scatter of the results shows how far each element may lie from the undisturbed one.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from axloom.ir.combiners import PRODUCT, SUM
from axloom.ir.dtype import DType, convert
from axloom.ir.evaluate import Array
from axloom.ir.expr import Call, Expr, Tensor
from axloom.ir.graph import Compute, Map, Reduce, Scan, Scatter
from axloom.ir.index import Symbol, Var, dot, product, size_value
from axloom.ir.interpret import interpret_nodes
from axloom.ir.primitives import PRIMITIVES
from axloom.ir.rewrite import Rewriter

_EXACT = {"add", "sub", "mul", "div", "remainder", "neg", "abs", "max", "min", "copysign", "sqrt"}
_INEXACT = PRIMITIVES.keys() - _EXACT - {"floor", "ceil", "trunc", "rint"}
_FUNCTION_ULPS = 8
"""Four for the kernel's function, and four for NumPy's."""
_LONGEST_FLOAT32_CHAIN = 512
_NOISE_PERIOD = 1021


class Rounding:
    def __init__(self, sizes: Mapping[Symbol, int], seed: int) -> None:
        """Seed 0 disturbs nothing."""
        self._sizes, self._random = sizes, np.random.default_rng(seed) if seed else None
        self._values: dict[Tensor, Array] = {}

    def run(self, nodes: Sequence[Compute], inputs: Mapping[Tensor, Array]) -> dict[Tensor, Array]:
        self._values = dict(inputs)
        for node in nodes:
            disturbed = node.rewritten(Rewriter(replace=self._disturbed)) if self._random else node
            self._values.update(zip(node.results, self._results(disturbed)))
        return self._values

    def _noise(self, shape: Sequence[int], dtype: DType, ulps: float) -> Array:
        scale = ulps * float(np.finfo(dtype.numpy).eps)
        return self._random.uniform(-scale, scale, shape) if self._random else np.zeros(())

    def _disturbed(self, expr: Expr) -> Expr:
        if not (isinstance(expr, Call) and expr.op in _INEXACT and expr.dtype.is_float):
            return expr
        factors = Tensor("noise", (_NOISE_PERIOD,), expr.dtype)
        noise = self._noise([_NOISE_PERIOD], expr.dtype, _FUNCTION_ULPS)
        self._values[factors] = convert(1 + noise, expr.dtype)
        loops = sorted(expr.variables, key=lambda loop: loop.serial)
        steps = (pow(37, number, _NOISE_PERIOD) for number in range(len(loops)))
        return expr * factors[dot(loops, steps) % _NOISE_PERIOD]

    def _results(self, node: Compute) -> list[Array]:
        folds = isinstance(node, Reduce | Scan | Scatter) and node.combiner in (SUM, PRODUCT)
        if not folds:
            return self._interpreted(node)
        assert isinstance(node, Reduce | Scan | Scatter)
        parts = (
            replace(node, results=(r,), bodies=(b,)) for r, b in zip(node.results, node.bodies)
        )
        return list(map(self._folded, parts))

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
            total, magnitude = self._sum_and_magnitude(node)
            if dtype is DType.FLOAT32:
                chain = min(chain, _LONGEST_FLOAT32_CHAIN + 8 * math.sqrt(chain))
        else:
            absolute = replace(node, bodies=(abs(node.bodies[0]),))
            if isinstance(absolute, Scatter):
                absolute = replace(absolute, value=abs(absolute.value))
            total, magnitude = (self._interpreted(each)[0] for each in (node, absolute))
        magnitude = np.where(np.isfinite(magnitude), magnitude, 0)
        return convert(total + magnitude * self._noise(total.shape, dtype, 2 + chain / 8), dtype)

    def _sum_and_magnitude(self, node: Reduce) -> list[Array]:
        """In float64. A matmul is left to BLAS, as a table of all its terms would not fit."""
        (body,) = node.bodies
        is_product = isinstance(body, Call) and body.op == "mul"
        factors = body.operands if is_product else (body,)
        shape = [size_value(axis.extent, self._sizes) for axis in node.axes]
        loops = [loop for loop in node.loops if size_value(loop.extent, self._sizes) != 1]
        # The last factor spans the loops that none depends on.
        unused = [loop for loop in loops if loop not in body.variables]
        spans = [[loop for loop in loops if loop in each.variables] for each in factors]
        spans[-1] += unused
        tables = [self._table(factor, span, node) for factor, span in zip(factors, spans)]
        kept = [number for number, loop in enumerate(loops) if loop in node.axes]

        def summed(arrays: Sequence[Array]) -> Array:
            labelled = (x for a, s in zip(arrays, spans) for x in (a, list(map(loops.index, s))))
            return np.reshape(np.einsum(*labelled, kept, optimize=True), shape)

        return [summed(tables), summed(list(map(abs, tables)))]

    def _table(self, expr: Expr, span: Sequence[Var], node: Compute) -> Array:
        """Any other loop of `node` that `expr` depends on has one iteration."""
        axes = (*span, *(loop for loop in expr.variables if loop not in span))
        result = Tensor("table", tuple(axis.extent for axis in axes), expr.dtype)
        (table,) = self._interpreted(Map((result,), axes, (expr,), node.origins))
        return table.reshape(table.shape[: len(span)]).astype(np.float64)

    def _interpreted(self, node: Compute) -> list[Array]:
        # Apart, since the interpreter also gives a result to the tensor whose memory it shares.
        values = {tensor: self._values[tensor] for tensor in node.inputs}
        interpret_nodes([node], values, self._sizes)
        return [values[result] for result in node.results]
