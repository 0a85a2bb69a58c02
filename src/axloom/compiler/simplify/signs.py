"""Gives the factors of an 8-bit contraction the signs that the target's instruction takes.

`vpdpbusd` multiplies unsigned by signed bytes, and `sdot` signed by signed. Flipping a byte's top
bit moves it by 128 from one range to the other, and a sum of the other factor makes up for that:

    y[i, j] = sum over k of x[i, k] * w[j, k]
    =>  y[i, j] = (sum over k of uint8(x[i, k] + 128) * w[j, k]) - 128 * (sum over k of w[j, k])

This is exact, since integers wrap around. It runs before constant folding, so that a frozen
weight is summed only once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from dataclasses import replace

from axloom import costs
from axloom.compiler.simplify.constants import weights_behind
from axloom.hardware import Target
from axloom.ir.axes import element_at, point_of
from axloom.ir.builder import GraphBuilder
from axloom.ir.contraction import is_sum_of_products, narrowed
from axloom.ir.dtype import DType
from axloom.ir.expr import Const, Expr, Read, Tensor, When, const, reads_in, when
from axloom.ir.graph import Graph, Map, Node, Reduce, example_count, live_nodes
from axloom.ir.rewrite import Rewriter

_FLIPPED = {DType.INT8: DType.UINT8, DType.UINT8: DType.INT8}


def match_signs(graph: Graph, target: Target) -> Graph:
    taken = {tuple(sorted(each.operands)) for each in target.multiply_adds if each.terms == 4}
    narrow = _with_casts_inlined(graph) if taken else {}
    mismatched = {node: new for node, new in narrow.items() if _needs_a_flip(new, taken)}
    if not mismatched:
        return graph
    constants, build = weights_behind(graph), GraphBuilder()
    copy = functools.cache(lambda t: build.map(t.shape, lambda i: _flipped(t[i])))
    for node in graph.nodes:
        if node in mismatched:
            build.origin = node.origins[0] if node.origins else build.origin
            build.extend(_corrected(mismatched[node], constants, copy, taken))
        else:
            build.extend([node])
    return replace(graph, nodes=tuple(live_nodes(build.added_since(0), graph.needed)))


def _with_casts_inlined(graph: Graph) -> dict[Node, Reduce]:
    """Each sum of int32 products, with any map that only widens a factor written out in it."""
    nodes = graph.nodes
    maps = (n for n in nodes if isinstance(n, Map) and n.result.strides is None)
    reads = ((node, narrowed(node.body)) for node in maps)
    casts = {n.result: n for n, read in reads if isinstance(read, Read) and not read.children}
    casts = {} if graph.updates else casts  # One may hold an argument's values from before a write.

    def inlined(expr: Expr) -> Expr:
        if isinstance(expr, Read) and expr.tensor in casts:
            return element_at(casts[expr.tensor], expr.at)
        return expr

    sums = (n for n in nodes if is_sum_of_products(n) and n.result.dtype is DType.INT32)
    return {node: node.rewritten(Rewriter(replace=inlined)) for node in sums}


def _needs_a_flip(node: Reduce, taken: Container[tuple[str, ...]]) -> bool:
    left, right = map(narrowed, node.bodies[0].operands)
    if not (left.dtype in _FLIPPED and right.dtype in _FLIPPED):
        return False
    # The correction must be much less work than the contraction, or be folded.
    is_reused = left.variables != right.variables
    is_long = example_count(node.over) >= costs.FEWEST_GROUPED_TERMS
    return is_reused and is_long and _signs(left.dtype, right.dtype) not in taken


def _signs(*dtypes: DType) -> tuple[str, ...]:
    return tuple(sorted(dtype.label for dtype in dtypes))


def _corrected(
    node: Reduce,
    constants: Container[Tensor],
    copy: Callable[[Tensor], Tensor],
    taken: Container[tuple[str, ...]],
) -> list[Node]:
    def cost_of_summing(pair: tuple[Expr, Expr]) -> int:
        is_folded = all(read.tensor in constants for read in reads_in(pair[1:]))
        return 0 if is_folded else example_count(pair[1].variables)

    left, right = map(narrowed, node.bodies[0].operands)
    pairs = [(left, right), (right, left)]
    usable = [(a, b) for a, b in pairs if _signs(_FLIPPED[a.dtype], b.dtype) in taken]
    if not usable:
        return [node]
    moved, summed = min(usable, key=cost_of_summing)
    wide, axes = summed.to(DType.INT32), tuple(a for a in node.axes if a in summed.variables)
    sums = Tensor("sums", tuple(axis.extent for axis in axes), DType.INT32)
    products = replace(node.result, name="products", strides=None, alias_of=None)
    body = _flipped_at_its_source(moved, constants, copy).to(DType.INT32) * wide
    shift = 128 if moved.dtype is DType.INT8 else -128
    total = products[point_of(node.axes)] - sums[axes] * shift
    return [
        replace(node, results=(sums,), axes=axes, bodies=(wide,)),
        replace(node, results=(products,), bodies=(body,)),
        Map(node.results, node.axes, (total,), node.origins),
    ]


def _flipped_at_its_source(
    value: Expr, constants: Container[Tensor], copy: Callable[[Tensor], Tensor]
) -> Expr:
    """A computed tensor is flipped by a map, which fuses with its producer or is folded."""
    if isinstance(value, When):
        sides = (_flipped_at_its_source(side, constants, copy) for side in value.operands)
        return when(value.conditions, *sides)
    if isinstance(value, Read) and (value.tensor.strides is None or value.tensor in constants):
        return copy(value.tensor)[value.at]
    return _flipped(value)


def _flipped(value: Expr) -> Expr:
    dtype = _FLIPPED[value.dtype]
    if isinstance(value, Const):
        return const(int(value.value) ^ 128, dtype)
    return value.bitcast(dtype) ^ const(128, dtype)
