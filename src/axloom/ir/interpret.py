"""The reference interpreter for graphs: slow, but simple enough to trust."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from axloom.errors import IndexOutOfRangeError, IntegerDivisionError, InvalidIRError
from axloom.ir.combiners import Combiner
from axloom.ir.dtype import DType, convert
from axloom.ir.expr import Call, Const, Expr, FiniteOr, IndexValue, Lookup, Read, Tensor, When
from axloom.ir.graph import Compute, Graph, Node, Reduce, Region, Scan, Scatter, Sort, SymbolValues
from axloom.ir.index import Atom, Index, Var, evaluate, next_power_of_two, size_value
from axloom.ir.primitives import PRIMITIVES

Array: TypeAlias = NDArray[Any]


def interpret(graph: Graph, inputs: Sequence[Any], sizes: Sequence[int] = ()) -> list[Any]:
    """Run `graph` on NumPy arrays, writing its updates into them. `sizes` follows its symbols."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    bound = dict(zip(graph.symbols, sizes, strict=True))
    interpret_nodes(graph.nodes, values, bound)
    for target, value in graph.updates:
        values[target][...] = values[value]
    return [values[output] for output in graph.outputs]


def interpret_nodes(nodes: Sequence[Node], values: dict[Tensor, Any], sizes: SymbolValues) -> None:
    """Add the results of `nodes` to `values`."""
    for node in nodes:
        if isinstance(node, Compute):
            results = _compute(node, values, sizes)
        else:
            results = node.run([values[tensor] for tensor in node.inputs], sizes, _run_region)
        for tensor, value in zip(node.results, results, strict=True):
            values[tensor] = value
            if tensor.alias_of:
                shape = [size_value(extent, sizes) for extent in tensor.alias_of.shape]
                values[tensor.alias_of] = value.reshape(shape)


def _run_region(region: Region[Node], arguments: Sequence[Any], sizes: SymbolValues) -> list[Any]:
    values = dict(zip(region.parameters, arguments, strict=True))
    interpret_nodes(region.nodes, values, sizes)
    return [values[result] for result in region.results]


def _compute(node: Compute, values: Mapping[Tensor, Array], sizes: SymbolValues) -> Sequence[Any]:
    shortened: dict[Var, int] = {}

    def tabulate(axes: Sequence[Var], exprs: Sequence[Expr]) -> list[Array]:
        shape = [shortened.get(axis, size_value(axis.extent, sizes)) for axis in axes]
        if 0 in shape:
            return [np.zeros(shape, expr.dtype.numpy) for expr in exprs]
        bindings: dict[Any, Any] = dict(zip(axes, np.indices(shape, sparse=True)))
        evaluator = Evaluator(values, {**bindings, **sizes})
        return [np.broadcast_to(evaluator(expr), shape).copy() for expr in exprs]

    if isinstance(node, Reduce):
        if node.ragged:  # The whole loop might not fit in memory.
            loop, condition = node.ragged
            shortened[loop] = min(size_value(loop.extent, sizes), 1)
            (room,) = tabulate(node.loops, [IndexValue(condition)])
            shortened[loop] = min(size_value(loop.extent, sizes), room.max(initial=0) + 1)
        return _reduce(node, tabulate(node.loops, node.bodies))
    if isinstance(node, Sort):
        count = size_value(node.axes[node.dim].extent, sizes)
        rows = in_order(tabulate(node.batch + node.over, node.bodies))
        return [np.moveaxis(keys[..., :count], -1, node.dim).copy() for keys in rows]
    tables = tabulate(node.axes, node.bodies)
    dtypes = [body.dtype for body in node.bodies]
    if isinstance(node, Scan):
        rows = [np.moveaxis(table, node.dim, 0) for table in tables]
        for step in range(1, len(rows[0])):
            state = fold(node.combiner, dtypes, *([r[s] for r in rows] for s in (step - 1, step)))
            for row, value in zip(rows, state):
                row[step] = value
        tables = [convert(table, result.dtype) for table, result in zip(tables, node.results)]
    elif isinstance(node, Scatter):
        updates = tabulate(node.over, [node.value, *map(IndexValue, node.at)])
        for value, *at in zip(*(table.reshape(-1) for table in updates)):
            if node.combiner:
                (value,) = fold(node.combiner, dtypes, [tables[0][tuple(at)]], [value])
            tables[0][tuple(at)] = value
    return tables


def in_order(keys: Sequence[Array]) -> list[Array]:
    """Sort tuples of keys along their last axis."""
    order = np.lexsort(keys[::-1])
    return [np.take_along_axis(part, order, -1) for part in keys]


def _reduce(node: Reduce, tables: list[Array]) -> list[Array]:
    """Fold pairwise, which keeps long sums accurate."""
    dtypes = [result.dtype for result in node.results]
    kept, reduced = tables[0].shape[: len(node.axes)], tables[0].shape[len(node.axes) :]
    count = math.prod(reduced)
    width = next_power_of_two(count)
    starts = [Evaluator({}, {})(start) for start in node.combiner.start(dtypes)]
    state = [np.full((*kept, width), start) for start in starts]
    # Each value is first folded into the identity, which is how nanmax drops a NaN.
    for padded, table in zip(state, fold(node.combiner, dtypes, starts, tables)):
        padded[..., :count] = table.reshape(*kept, count)
    while width := width // 2:
        halves = [s[..., :width] for s in state], [s[..., width:] for s in state]
        state = fold(node.combiner, dtypes, *halves)
    return [s[..., 0] for s in state]


class Evaluator:
    """Evaluates expressions in NumPy, at many points at once.

    `bindings` gives each variable an array of values, and these broadcast together. At points
    where `active` is false, nothing is read and nothing raises.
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
        if isinstance(expr, FiniteOr):
            return self._finite_or(expr)
        assert isinstance(expr, Call)
        return self._call(expr, [self(arg) for arg in expr.args])

    def _finite_or(self, expr: FiniteOr) -> Any:
        value, total = self(expr.value), np.zeros(())
        wanted = self._active & ~np.isfinite(value)
        points = np.ndindex(*(self.index(loop.extent) for loop in expr.over))
        for point in points if np.any(wanted) else ():
            bindings = {**self._bindings, **dict(zip(expr.over, point))}
            total = total + Evaluator(self._arrays, bindings, self._active)(expr.term)
        return np.where(wanted, total, value)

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
