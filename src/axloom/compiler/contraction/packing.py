"""Moves the packing of a factor out of its contraction, into an operation of its own.

                                              p[o, k, lane] = w[64*o + lane, k]
    y[i, j] = sum x[i, k] * w[j, k]     =>    y[i, j] = sum x[i, k] * p[j // 64, k, j % 64]

Only the place of each element changes, so the products are the same.

A frozen weight is packed once, before the first call. Vectors then lie along the rows of the
result, so nothing is transposed, no lane is wasted on an odd number of rows, and the weight is
read in one stream.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from axloom.compiler.contraction.plan import Product, register_tile
from axloom.compiler.contraction.strategies import is_contiguous
from axloom.hardware import Target
from axloom.ir.axes import is_unguarded, offset, point_of, real_axes
from axloom.ir.contraction import Contraction, tiled_contraction
from axloom.ir.expr import Expr, Tensor, reads_in, when
from axloom.ir.graph import Compute, Map
from axloom.ir.index import Var, ceil_div, dense_strides, dot, hint, product, unflatten
from axloom.ir.kernel import Cluster
from axloom.ir.printer import Printer
from axloom.ir.rewrite import Rewriter
from axloom.ir.work import example_step


class Packer:
    """Rewrites clusters to read panels, and collects the operations that make the panels."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._made: dict[object, Map] = {}

    @property
    def nodes(self) -> list[Map]:
        return list(self._made.values())

    def pack_weights(self, cluster: Cluster, constants: Container[Tensor]) -> Cluster:
        """Unchanged unless every contraction has a constant factor, all along the same axes."""
        found = list(filter(None, map(tiled_contraction, cluster.nodes)))
        products = [p for each in found if (p := self._with_weight(each, cluster, constants))]
        sides = {frozenset(each.packed.axes) for each in products}
        if len(products) < len(found) or len(sides) != 1 or cluster.steps is not None:
            return cluster
        columns = products[0].packed.axes[-1]
        width = register_tile(found[0], hint(columns.extent), self._target).width
        return self._rewritten(cluster, products, [columns], width)

    def _with_weight(
        self, contraction: Contraction, cluster: Cluster, constants: Container[Tensor]
    ) -> Product | None:
        """The constant factor as the packed one, if the other's terms are contiguous."""
        if not set(real_axes(contraction.node.axes)) <= set(cluster.shared):
            return None
        lanes = self._target.lanes(contraction.accumulator.itemsize)
        for weight, other in (contraction.factors, contraction.factors[::-1]):
            if (
                (read := weight.stored)
                and read.tensor in constants
                and is_unguarded(read)
                and all(isinstance(axis.extent, int) for axis in read.variables)
                and hint(weight.axes[-1].extent) >= lanes
                and other.stored
                and is_contiguous(other.stored, contraction.terms)
            ):
                return Product(contraction, weight, other)
        return None

    def _rewritten(
        self, cluster: Cluster, products: Sequence[Product], columns: Sequence[Var], width: int
    ) -> Cluster:
        new: dict[Compute, Compute] = {
            each.contraction.node: self._reading_panels(each, columns, width) for each in products
        }
        panels = frozenset(t for old in new for t in new[old].inputs if t not in old.inputs)
        nodes = tuple(new.get(node, node) for node in cluster.nodes)
        return replace(cluster, nodes=nodes, panels=panels)

    def _reading_panels(self, each: Product, columns: Sequence[Var], width: int) -> Compute:
        node, value = each.contraction.node, each.packed.stored or each.packed.value
        outer = [axis for axis in node.axes if axis in value.variables and axis not in columns]
        rows = [offset(read) for read in reads_in([each.broadcast.value])][-1:]
        terms = sorted(each.contraction.terms, key=lambda a: [-example_step(at, a) for at in rows])
        extents = [axis.extent for axis in columns]
        panel, lane = Var("panel", ceil_div(product(extents), width)), Var("lane", width)
        axes, column = (*outer, panel, *terms, lane), point_of([panel])[0] * width + lane
        moved = Rewriter(dict(zip(columns, unflatten(column, extents))))(value)
        body = when([product(extents) - 1 - column], moved, 0)
        shape = tuple(axis.extent for axis in axes)
        tensor = Tensor("panels", shape, value.dtype, dense_strides(shape))
        made = Map((tensor,), axes, (body,), node.origins)
        # Contractions that share a factor share its panels.
        meaning = Printer(anonymous=True).node(made), made.inputs
        tensor = self._made.setdefault(meaning, made).result
        position = dot(columns, dense_strides(extents))
        read = tensor[(*outer, position // width, *terms, position % width)]

        def from_panels(expr: Expr) -> Expr:
            return read if expr is value else expr

        return node.rewritten(Rewriter(replace=from_panels))
