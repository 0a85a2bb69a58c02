"""Rough prices that fusion and scheduling agree on. They steer choices, never legality."""

from __future__ import annotations

from collections.abc import Iterable

from axloom import costs
from axloom.ir.axes import Factor, contraction_factors, is_unguarded, is_window, offset
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Expr, IndexValue, Read, Tensor, When, walk
from axloom.ir.graph import Compute, example_count
from axloom.ir.index import Index, Var, hint, product, stride_along
from axloom.ir.primitives import PRIMITIVES


def instructions(exprs: Iterable[Expr]) -> int:
    """About how many vector instructions compute one vector of `exprs`."""
    total = 0
    for expr in walk(exprs):
        if isinstance(expr, Call) and expr.op in PRIMITIVES:
            primitive = PRIMITIVES[expr.op]
            wide_cost = primitive.float64_cost if expr.dtype is DType.FLOAT64 else None
            total += wide_cost or primitive.cost
        elif isinstance(expr, Call | Read | When | IndexValue):
            is_gather = isinstance(expr, Read) and expr.children
            total += costs.GATHER_INSTRUCTIONS if is_gather else 1
    return total


def work_of(node: Compute) -> Index:
    """Element-instructions in all."""
    return node.iterations * (1 if tileable_factors(node) else instructions(node.expressions) + 2)


def example_arithmetic(node: Compute) -> int:
    """Operations on values, as a roofline counts them: one for `exp`, two for a multiply-add."""
    factors = contraction_factors(node)
    calls = sum(isinstance(e, Call) and e.op in PRIMITIVES for e in walk(node.expressions))
    each = 1 if factors else calls
    return hint(node.iterations) * (each + (getattr(node, "combiner", None) is not None))


def example_work(node: Compute) -> int:
    return hint(work_of(node))


def serial_allowance(parallel_work: int, threads: int) -> int:
    """The work that one thread may add to that of all, without delaying them much."""
    return max(parallel_work // (costs.SERIAL_SHARE * threads), costs.PARALLEL_WORK)


def example_bytes(tensor: Tensor) -> int:
    return hint(tensor.size) * tensor.dtype.itemsize


def side_length(axes: Iterable[Var]) -> int:
    """The rows or columns of a contraction to plan for.

    A tile that is too large wastes a little, while one that is too small is several times
    slower, so a side that varies is taken to be long whatever its example.
    """
    length = product(axis.extent for axis in axes)
    return length if isinstance(length, int) else max(hint(length), 64)


def tileable_factors(node: Compute) -> tuple[Factor, Factor] | None:
    """The factors of a contraction in which both are reused enough to fill a register tile."""
    factors = contraction_factors(node)
    if factors is None:
        return None
    fewer, more = sorted(side_length(factor.axes) for factor in factors)
    depth = example_count(node.inner_axes)
    if fewer >= 4:
        return factors if more >= 8 and depth >= 2 else None
    # Two or three rows fill one too, if its vectors can come straight from a wide matrix.
    wide = max(factors, key=lambda factor: side_length(factor.axes))
    if fewer < 2 or more < 256 or depth < 64 or not lies_in_rows(wide):
        return None
    return None if any(is_window(i, node) for read in node.reads for i in read.at) else factors


def lies_in_rows(factor: Factor) -> bool:
    """Whether a factor is a plain read whose neighbours in memory belong to the same term."""
    read = factor.value
    is_plain = isinstance(read, Read) and not read.children and is_unguarded(read)
    return is_plain and any(stride_along(offset(read), axis) == 1 for axis in factor.axes)


def example_step(at: Index, loop: Var) -> int:
    """How far `at` moves along `loop`, either way. It is 0 where the steps are uneven."""
    return abs(hint(stride_along(at, loop) or 0))


def largest_read(reads: Iterable[Read]) -> Read:
    return max(reads, key=lambda read: example_bytes(read.tensor))
