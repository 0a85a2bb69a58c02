"""The one description of a contraction: a sum of products, such as a matmul or a convolution.

    y[b, i, j] = sum over k of float32(x[b, i, k]) * float32(w[b, j, k])

Here `k` runs over the terms. One factor alone depends on `i`, and the other alone on `j`, so each
is reused along the other's axis. Both depend on the batch axis `b`. Each factor is stored in one
dtype and decoded into the accumulator's, which is float32.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeGuard

from axloom import costs
from axloom.ir.axes import (
    has_key_chunks,
    has_windows,
    is_unguarded,
    offset,
    real_axes,
    repeating_loops,
)
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, IndexValue, Read, When, walk, when
from axloom.ir.graph import Compute, Reduce, example_count
from axloom.ir.index import Var, hint, product, stride_along


@dataclass(frozen=True)
class Factor:
    value: Expr
    """What is multiplied, in the accumulator's dtype."""
    axes: tuple[Var, ...]
    """The result's axes that only this factor depends on."""

    @cached_property
    def stored(self) -> Read | None:
        """The read of the factor from memory, or None if the factor is computed.

        A few cheap operations that widen one read only *decode* it. Examples are a cast from
        bfloat16, and the shift and mask that take an int4 out of a byte. A decoding may also read
        smaller tables, such as the scale of each group of terms, or join neighbours into a word.
        """
        if isinstance(self.value, Read):
            return self.value
        parts = walk([self.value])
        others = [p for p in parts if not isinstance(p, Const | IndexValue) and not decodes(p)]
        reads = [part for part in others if isinstance(part, Read)]
        if not reads or len(reads) < len(others) or len(parts) > costs.LARGEST_DECODING:
            return None
        main = max(reads, key=lambda read: len(read.variables))
        room = self.value.dtype.itemsize - main.dtype.itemsize
        is_narrow = room > 0 or (room == 0 and main.dtype.is_integer)
        are_tables = all(r.tensor is main.tensor or r.variables < main.variables for r in reads)
        return main if is_narrow and are_tables and main.variables.issuperset(self.axes) else None

    @property
    def storage(self) -> DType:
        return (self.stored or self.value).dtype

    @property
    def length(self) -> int:
        return side_length(self.axes)

    @property
    def has_contiguous_axis(self) -> bool:
        """Whether one of `axes` is contiguous in memory, as the columns of `w` are in `x @ w`."""
        if not (self.stored and is_unguarded(self.stored)):
            return False
        return any(stride_along(offset(self.stored), axis) == 1 for axis in self.axes)


def decodes(expr: Expr) -> bool:
    ops = "cast", "bitcast", "and", "or", "xor", "shift_left", "shift_right", "add", "sub", "mul"
    return isinstance(expr, Call) and expr.op in (*ops, "word", "widen_int8", "widen_uint8")


def narrowed(value: Expr) -> Expr:
    """`value` before the cast that widens it exactly, if there is one. Padding stays around it."""
    match value:
        case Call("cast", (inner,)) if inner.dtype.itemsize < value.dtype.itemsize:
            is_exact = inner.dtype.is_half or (inner.dtype.is_integer and value.dtype.is_signed)
            return (
                narrowed(inner)
                if is_exact and inner.dtype.is_float == value.dtype.is_float
                else value
            )
        case When(conditions, then, Const() as fill):
            inner = narrowed(then)
            if fill.to(inner.dtype).to(fill.dtype) is fill:
                return when(conditions, inner, fill.to(inner.dtype))
        case When(conditions, then, fill) if is_negligible(fill):
            return when(conditions, narrowed(then), fill.to(narrowed(then).dtype))
    return value


def is_negligible(value: Expr) -> bool:
    """Whether `value` is a `negligible` zero, perhaps narrowed, or in a word with other zeros."""
    parts = [part for part in walk([value]) if not isinstance(part, When)]
    ops = {p.op if isinstance(p, Call) else isinstance(p, Const) and p.value == 0 for p in parts}
    return "negligible" in ops and ops <= {"negligible", "cast", "word", True}


@dataclass(frozen=True)
class Contraction:
    node: Reduce
    factors: tuple[Factor, Factor]

    @property
    def terms(self) -> tuple[Var, ...]:
        """The axes that are summed over."""
        return real_axes(self.node.over)

    @property
    def depth(self) -> int:
        """The number of terms in each sum, at the example sizes."""
        return example_count(self.node.over)

    @property
    def accumulator(self) -> DType:
        return self.node.result.dtype

    @property
    def fills_a_tile(self) -> bool:
        """Whether both factors are reused enough to repay a tile of accumulators in registers."""
        if self.node.has_panels:
            return True
        if has_key_chunks(self.node):
            return False
        repeating = (v for r in self.node.reads for v in repeating_loops(r) if v in self.node.axes)
        if has_windows(self.node) and any(True for _ in repeating):
            return False  # Vectors lie along its narrow groups, which `simplify/groups.py` merged.
        short, long = sorted(self.factors, key=lambda factor: factor.length)
        sizes = short.length, long.length, self.depth * _terms_per_word(self.node.bodies[0])
        if all(map(int.__ge__, sizes, costs.SMALLEST_TILED)):
            return True
        is_thin = all(map(int.__ge__, sizes, costs.SMALLEST_THIN_TILED))
        return is_thin and long.has_contiguous_axis and not has_windows(self.node)


def is_sum_of_products(node: object) -> TypeGuard[Reduce]:
    """Unlike a contraction, a dot product or a depthwise convolution counts too."""
    if not isinstance(node, Reduce) or node.combiner is not SUM or len(node.bodies) != 1:
        return False
    (body,) = node.bodies
    return isinstance(body, Call) and (body.op == "mul" or is_dot(body))


def is_in_panels(node: Compute) -> bool:
    return isinstance(node, Reduce) and node.has_panels


def is_dot(expr: Expr) -> bool:
    """Whether `expr` multiplies two words, which `compiler/contraction/words.py` describes."""
    return isinstance(expr, Call) and expr.op.startswith("dot_")


def _terms_per_word(product: Expr) -> int:
    return (
        (4 if product.op.endswith("int8") else 2)
        if isinstance(product, Call) and is_dot(product)
        else 1
    )


def contraction_of(node: Compute) -> Contraction | None:
    """None unless each factor has an axis of its own, and depends on every summed axis. A single
    row that meets panels needs no axis."""
    if not is_sum_of_products(node):
        return None
    sides = node.bodies[0].operands
    left, right = (
        Factor(own, tuple(a for a in node.axes if a in own.variables - other.variables))
        for own, other in (sides, sides[::-1])
    )
    both_reduce = set(real_axes(node.over)) <= left.value.variables & right.value.variables
    has_axes = (any if node.has_panels else all)((left.axes, right.axes))
    return Contraction(node, (left, right)) if has_axes and both_reduce else None


def tiled_contraction(node: Compute) -> Contraction | None:
    """The contraction, if it gets a register tile. Any other is scheduled as a reduction."""
    found = contraction_of(node)
    return found if found and found.fills_a_tile else None


def tiled_factors(node: Compute) -> tuple[Factor, ...]:
    """The two factors of a tiled contraction, or none."""
    return found.factors if (found := tiled_contraction(node)) else ()


def side_length(axes: Iterable[Var]) -> int:
    """The number of rows or columns to plan for.

    A tile that is too large wastes a little, while one that is too small is several times slower.
    So a side of symbolic length is taken to be long, whatever its example.
    """
    length = product(axis.extent for axis in axes)
    return length if isinstance(length, int) else max(hint(length), costs.SYMBOLIC_SIDE)
