"""Frozen weights are packed into panels once, where otherwise each call packs its activations.

                                              once: p[o, k, lane] = w[64*o + lane, k]
    y[i, j] = sum x[i, k] * w[j, k]     =>    y[i, j] = sum x[i, k] * p[j // 64, k, j % 64]

Vectors then lie along the rows of the result, so neither it nor `x` is transposed, no lane is
wasted on an odd number of rows, and the weights are read in one stream.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace

from axloom.compiler.schedule.automatic.tiles import register_tile
from axloom.hardware import Target
from axloom.ir.axes import Factor, is_unguarded, offset, point_of, real_axes
from axloom.ir.expr import Read, Tensor, when
from axloom.ir.graph import Compute, Map
from axloom.ir.index import Var, ceil_div, dense_strides, hint, stride_along
from axloom.ir.kernel import Cluster
from axloom.ir.printer import Printer
from axloom.ir.rewrite import Rewriter
from axloom.ir.work import tileable_factors


@dataclass(frozen=True)
class Panels:
    columns: Var
    width: int


def panels_of(factor: Factor, cluster: Cluster) -> Panels | None:
    """How a factor is cut, if it already lies in panels."""
    read, columns = factor.value, factor.axes[-1]
    if not (isinstance(read, Read) and read.tensor in cluster.panels):
        return None
    return Panels(columns, hint(read.tensor.shape[-1]))


class Packer:
    """Rewrites clusters, and collects the operations that make their panels."""

    def __init__(self, constants: Container[Tensor], target: Target) -> None:
        self._constants, self._target = constants, target
        self._made: dict[object, Map] = {}

    @property
    def nodes(self) -> list[Map]:
        return list(self._made.values())

    def __call__(self, cluster: Cluster) -> Cluster:
        contractions = [node for node in cluster.nodes if tileable_factors(node)]
        weights = {node: w for node in contractions if (w := self._weight(node, cluster))}
        sides = {frozenset(weight.axes) for weight in weights.values()}
        if len(weights) < len(contractions) or len(sides) != 1 or cluster.steps is not None:
            return cluster
        node, weight = next(iter(weights.items()))
        columns, itemsize = weight.axes[-1], node.result.dtype.itemsize
        width = register_tile(hint(columns.extent), itemsize, self._target).width
        panels = Panels(columns, width)
        packed = {node: self._packed(node, weight, panels) for node, weight in weights.items()}
        made = frozenset(t for old, new in packed.items() for t in {*new.inputs} - {*old.inputs})
        nodes = tuple(packed.get(node, node) for node in cluster.nodes)
        return replace(cluster, nodes=nodes, panels=made)

    def _weight(self, node: Compute, cluster: Cluster) -> Factor | None:
        """The constant factor, if the other can be broadcast from its own rows."""
        if not set(real_axes(node.axes)) <= set(cluster.shared):
            return None
        factors = tileable_factors(node) or ()
        for weight, other in zip(factors, factors[::-1]):
            read, rows = weight.value, other.value
            if (
                isinstance(read, Read)
                and isinstance(rows, Read)
                and read.tensor in self._constants
                and is_unguarded(read)
                and all(isinstance(axis.extent, int) for axis in read.variables)
                and hint(weight.axes[-1].extent) >= self._target.lanes(read.dtype.itemsize)
                and any(stride_along(offset(rows), axis) == 1 for axis in node.inner_axes)
            ):
                return weight
        return None

    def _packed(self, node: Compute, weight: Factor, panels: Panels) -> Compute:
        read, columns, width = weight.value, panels.columns, panels.width
        outer = [axis for axis in node.axes if axis in read.variables and axis is not columns]
        (rows,) = (each for each in node.reads if each is not read)
        steps = {a: stride_along(offset(rows), a) or 0 for a in real_axes(node.inner_axes)}
        reduced = sorted(steps, key=lambda axis: -abs(hint(steps[axis])))
        panel, lane = Var("panel", ceil_div(columns.extent, width)), Var("lane", width)
        axes, column = (*outer, panel, *reduced, lane), point_of([panel])[0] * width + lane
        body = when([columns.extent - 1 - column], Rewriter({columns: column})(read), 0)
        shape = tuple(axis.extent for axis in axes)
        tensor = Tensor("panels", shape, read.dtype, dense_strides(shape))
        made = Map((tensor,), axes, (body,), node.origins)
        # Layers that share a weight share its panels.
        meaning = Printer(anonymous=True).node(made), made.inputs
        tensor = self._made.setdefault(meaning, made).result
        packed = tensor[(*outer, columns // width, *reduced, columns % width)]
        return node.rewritten(Rewriter(replace=lambda expr: packed if expr is read else expr))
