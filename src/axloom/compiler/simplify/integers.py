"""Multiply two dequantised factors as the 8-bit integers that they are.

    x[i, k] = (float(a[i, k]) - za) * sa            p[i, j] = sum over k of a[i, k] * b[j, k]
    w[j, k] = (float(b[j, k]) - zb[j]) * sb[j]  =>  r[i] = sum over k of a[i, k]
    y[i, j] = sum over k of x[i, k] * w[j, k]       c[j] = sum over k of (b[j, k] - zb[j])
                                                    y[i, j] = (p - zb * r - za * c) * (sa * sb)

This is legal where the scales and zero points are the same for every term. The sums are exact, as
the depth is too small to overflow int32. The rest is computed in float64, so a zero point may be
any number whose difference from a byte does not wrap around. The result is thus rounded to float32
once, where the original rounds every factor and every partial sum.

A convolution's padding is 0 after dequantisation, so the integer image is padded with `za`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from axloom.compiler.simplify.padding import with_padded_image
from axloom.ir.axes import element_at, has_windows, is_unguarded, is_window, point_of, real_axes
from axloom.ir.checks import can_raise, may_raise
from axloom.ir.combiners import SUM
from axloom.ir.contraction import contraction_of, is_sum_of_products
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, Read, Tensor, When, const, index_value, reads_in, when
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, in_place_writes, live_nodes
from axloom.ir.index import Index, Var, is_nonnegative, product, variables_of

_BYTES = DType.INT8, DType.UINT8
_WIDE = DType.FLOAT64


@dataclass(frozen=True)
class _Dequantised:
    """`(read - zero) * scales` where the conditions hold, and 0 elsewhere."""

    read: Read
    zero: Expr | None
    scales: tuple[Expr, ...]
    conditions: tuple[Index, ...]

    @property
    def parameters(self) -> tuple[Expr, ...]:
        return self.scales if self.zero is None else (*self.scales, self.zero)


def multiply_as_integers(graph: Graph) -> Graph:
    """Takes and gives a canonical graph."""
    if not any(tensor.dtype in _BYTES for node in graph.nodes for tensor in node.inputs):
        return graph
    matcher, writer = _Matcher(graph), _Writer()
    for node in graph.nodes:
        if not (is_sum_of_products(node) and _rewrite(node, matcher, writer)):
            writer.nodes.append(node)
    return replace(graph, nodes=tuple(live_nodes(writer.nodes, graph.needed)))


def _rewrite(node: Reduce, matcher: _Matcher, writer: _Writer) -> bool:
    """Adds the nodes that replace `node`, or adds none and gives False."""
    # In a depthwise convolution, the corrections would cost as much as the products.
    if node.result.dtype is not DType.FLOAT32 or (has_windows(node) and not contraction_of(node)):
        return False
    terms = frozenset(real_axes(node.over))
    left, right = (matcher.dequantised(side, terms) for side in node.bodies[0].operands)
    if left is None or right is None:
        return False
    depth = product(axis.extent for axis in node.over)
    largest = math.prod(max(-f.read.dtype.lowest, f.read.dtype.highest) for f in (left, right))
    if not is_nonnegative(int(DType.INT32.highest) - int(largest) * depth):
        return False
    padded, other = (right, left) if right.conditions else (left, right)
    if padded.conditions:
        fill = matcher.padding(padded)
        if other.conditions or fill is None:
            return False
        pixel = when(padded.conditions, padded.read, fill)
        if not (made := with_padded_image(replace(node, bodies=(pixel,)), padded.read)):
            return False
        (image,) = made[1].reads
        writer.nodes.append(made[0])
        left, right = (replace(f, read=image) if f is padded else f for f in (left, right))
    writer.add_product(node, left, right)
    return True


class _Matcher:
    """Finds dequantised factors, looking through the maps that compute them."""

    def __init__(self, graph: Graph) -> None:
        self._overwritten = {write.base.storage for write in in_place_writes(graph.nodes)}
        maps = (node for node in graph.nodes if isinstance(node, Map) and not can_raise(node))
        self._maps = {node.result: node for node in maps if node.result not in graph.barriers}

    def dequantised(self, value: Expr, terms: frozenset[Var]) -> _Dequantised | None:
        scales, conditions, zero = list[Expr](), list[Index](), None
        while (read := self._byte(value)) is None:
            match self._defined(value):
                case _ if zero is not None:
                    return None
                case When(more, value, Const(0)):
                    conditions += more
                case Call("cast", (value,), dtype) if dtype.is_float and not dtype.is_half:
                    pass
                case Call("mul", (a, b), dtype) if dtype.is_float:
                    value, scale = (a, b) if terms.isdisjoint(b.variables) else (b, a)
                    scales.append(scale)
                case Call("sub", (a, b)) if self._cannot_wrap(b):
                    value, zero = a, b
                case _:
                    return None
        zero = None if isinstance(zero, Const) and zero.value == 0 else zero
        found = _Dequantised(read, zero, tuple(scales), tuple(conditions))
        return found if self._can_move(found, terms) else None

    def padding(self, factor: _Dequantised) -> Expr | None:
        """The zero point as a byte of the factor's dtype, if it surely is one."""
        dtype = factor.read.dtype
        if factor.zero is None or isinstance(factor.zero, Const):
            number = factor.zero.value if factor.zero else 0
            fits = dtype.lowest <= number <= dtype.highest and number == int(number)
            return const(number, dtype) if fits else None
        read = self._byte(factor.zero)
        return read if read and read.dtype is dtype and self._is_intact([read]) else None

    def _can_move(self, factor: _Dequantised, terms: frozenset[Var]) -> bool:
        """Whether the parameters can be evaluated outside both the sum and the conditions."""
        parts = factor.read, *factor.parameters
        return (
            terms <= factor.read.variables
            and all(terms.isdisjoint(each.variables) for each in factor.parameters)
            and all(map(is_unguarded, reads_in(factor.parameters)))
            and not may_raise(parts)
            and self._is_intact(parts)
        )

    def _is_intact(self, parts: Iterable[Expr]) -> bool:
        """They are read later than before, so no write in place may come between."""
        return self._overwritten.isdisjoint(read.tensor.storage for read in reads_in(parts))

    def _cannot_wrap(self, zero: Expr) -> bool:
        """Whether `byte - zero` is the true difference, or that rounded."""
        if zero.dtype.is_float or zero.dtype is DType.INT64:
            return True
        is_byte = abs(zero.value) < 256 if isinstance(zero, Const) else bool(self._byte(zero))
        return is_byte and _holds_bytes(zero.dtype)

    def _byte(self, value: Expr) -> Read | None:
        """The read of an 8-bit integer that `value` equals, if there is one."""
        while _holds_bytes(value.dtype):
            match self._defined(value):
                case Call("cast", (value,)):
                    pass
                case _:
                    return None
        return value if isinstance(value, Read) and value.dtype in _BYTES else None

    def _defined(self, value: Expr) -> Expr:
        while isinstance(value, Read) and not value.children and value.tensor in self._maps:
            value = element_at(self._maps[value.tensor], value.at)
        return value


def _holds_bytes(dtype: DType) -> bool:
    """Whether it holds every int8 and every uint8."""
    return dtype.is_float or (dtype.is_signed and dtype.itemsize > 1)


def _finite_or_nan(scale: Expr) -> Expr:
    """An infinite scale made NaN of zeros and of opposite terms. A ReLU would hide a -inf."""
    is_finite = isinstance(scale, Const) and math.isfinite(scale.value)
    return scale if is_finite else scale + (scale - scale)


class _Writer:
    """Collects the nodes. Products that share a factor share its sums."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._made: dict[object, Tensor] = {}

    def add_product(self, node: Reduce, left: _Dequantised, right: _Dequantised) -> None:
        def hoisted(value: Expr) -> Expr:
            """Stored, if it serves a whole row or column. Frozen weights then fold it."""
            is_shared = any(value.variables <= f.read.variables for f in (left, right))
            return self._stored(node, value) if is_shared and isinstance(value, Call) else value

        a, b = left.read.to(DType.INT32), right.read.to(DType.INT32)
        value = self._stored(node, a * b, node.over, node.axes).to(_WIDE)
        if right.zero is not None:
            rows = self._sums(node, left.read)
            value -= hoisted(right.zero.to(_WIDE)) * hoisted(rows.to(_WIDE))
        if left.zero is not None:
            columns = self._sums(node, right.read).to(_WIDE)
            if right.zero is not None:
                depth = index_value(product(axis.extent for axis in node.over))
                columns = hoisted(columns - right.zero.to(_WIDE) * depth.to(_WIDE))
            value -= hoisted(left.zero.to(_WIDE) * columns)
        if scales := [hoisted(_finite_or_nan(s.to(_WIDE))) for s in (*left.scales, *right.scales)]:
            value *= hoisted(functools.reduce(operator.mul, scales))
        self.nodes.append(Map(node.results, node.axes, (value.to(DType.FLOAT32),), node.origins))

    def _sums(self, node: Reduce, read: Read) -> Read:
        """The sum of one factor's terms. Windows overlap, so each pixel's channels go first."""
        windows = {k: index for k, index in enumerate(read.at) if is_window(index, node)}
        sliding = frozenset().union(*map(variables_of, windows.values()))
        taps = tuple(axis for axis in node.over if axis in sliding)
        channels = tuple(axis for axis in real_axes(node.over) if axis not in sliding)
        if not (taps and channels):
            return self._stored(node, read.to(DType.INT32), node.over)
        places = {k: Var(f"p{k}", read.tensor.shape[k]) for k in windows}
        pixel = read.tensor[tuple(places.get(k, index) for k, index in enumerate(read.at))]
        others = tuple(axis for axis in (*node.axes, *taps) if axis in pixel.variables)
        each = self._stored(node, pixel.to(DType.INT32), channels, (*others, *places.values()))
        return self._stored(node, each.tensor[(*others, *windows.values())], taps)

    def _stored(
        self, node: Reduce, body: Expr, over: tuple[Var, ...] = (), axes: Sequence[Var] = ()
    ) -> Read:
        """A read of a new map or sum. By default its axes are those that `body` depends on."""
        axes = tuple(axes or (axis for axis in node.axes if axis in body.variables))
        if (key := (body, over, axes)) not in self._made:
            name, shape = f"{node.result.name}_{len(self._made)}", tuple(a.extent for a in axes)
            self._made[key] = result = Tensor(name, shape, body.dtype)
            parts = (result,), axes, (body,), node.origins
            made: Compute = Reduce(*parts, over, SUM) if over else Map(*parts)
            self.nodes.append(made)
        return self._made[key][point_of(axes)]
