"""The estimates of work that fusion and scheduling share. They steer choices, never legality."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from axloom import costs
from axloom.ir.contraction import contraction_of, tiled_contraction
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Expr, IndexValue, Read, When, example_bytes, walk
from axloom.ir.graph import Compute, Sort
from axloom.ir.index import Index, Var, hint, stride_along
from axloom.ir.primitives import PRIMITIVES


def instructions(exprs: Iterable[Expr]) -> int:
    """About how many vector instructions compute one vector of `exprs`."""
    return sum(map(_own_instructions, walk(exprs)))


def executed_instructions(exprs: Sequence[Expr]) -> int:
    """Like `instructions`, but a tree of choices, such as a concatenation, takes one path."""
    seen, waiting = set[Expr](), list(exprs)
    while waiting:
        if (expr := waiting.pop()) not in seen:
            seen.add(expr)
            is_fork = isinstance(expr, When) and all(isinstance(e, When) for e in expr.operands)
            waiting += expr.operands[1:] if is_fork else expr.children
    return sum(map(_own_instructions, seen))


def _own_instructions(expr: Expr) -> int:
    if isinstance(expr, Call) and expr.op in PRIMITIVES:
        primitive = PRIMITIVES[expr.op]
        return (primitive.float64_cost if expr.dtype is DType.FLOAT64 else None) or primitive.cost
    if isinstance(expr, Read) and expr.children:
        return costs.GATHER_INSTRUCTIONS
    return int(isinstance(expr, Call | Read | When | IndexValue))


def work_of(node: Compute) -> Index:
    """The total in element-instructions. Each point of a tiled contraction counts as one, unless
    a single row waits for its weights."""
    if found := tiled_contraction(node):
        has_rows = all(factor.axes for factor in found.factors)
        return node.iterations * (1 if has_rows else costs.ONE_ROW_INSTRUCTIONS)
    own = costs.SORT_INSTRUCTIONS * len(node.bodies) if isinstance(node, Sort) else 2
    return node.iterations * (executed_instructions(node.expressions) + own)


def example_arithmetic(node: Compute) -> int:
    """Operations on values, as a roofline counts them: one for `exp`, two for a multiply-add."""
    calls = sum(isinstance(e, Call) and e.op in PRIMITIVES for e in walk(node.expressions))
    each = 1 if contraction_of(node) else calls
    return hint(node.iterations) * (each + (getattr(node, "combiner", None) is not None))


def example_work(node: Compute) -> int:
    return hint(work_of(node))


def example_step(at: Index, loop: Var) -> int:
    """The absolute stride of `at` along `loop` at the example sizes, or 0 if it is uneven."""
    return abs(hint(stride_along(at, loop) or 0))


def largest_read(reads: Iterable[Read]) -> Read:
    return max(reads, key=lambda read: example_bytes(read.tensor))
