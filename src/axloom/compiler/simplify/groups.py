"""Lets the vectors of a channels-last convolution span several narrow groups of channels.

    y[h, g, o] = sum over c, t of x[h + t, 4*g + c] * w[4*g + o, c, t]

    =>  v[c, t, k] = w[k, c, t]
        z[h, k] = sum over c, t of x[h + t, 4*(k // 4) + c] * v[c, t, k]
        y[h, g, o] = z[h, 4*g + o]

A tile for each group would fill a quarter of each vector. This is a depthwise convolution instead,
whose pixels are loaded whole and shuffled. The gradient of the weight changes in the same way. Only
the indexing changes, so the terms are the same.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from axloom.hardware import Target
from axloom.ir.axes import has_windows, is_unguarded, is_window, offset, point_of
from axloom.ir.builder import copy_into
from axloom.ir.contraction import contraction_of
from axloom.ir.expr import Expr, Read, Tensor
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, example_count
from axloom.ir.index import Var, dense_strides, stride_along, variables_of
from axloom.ir.rewrite import Rewriter


def with_groups_in_lanes(graph: Graph, target: Target) -> Graph:
    nodes: list[Node] = []
    barriers = set(graph.barriers)
    for node in graph.nodes:
        if isinstance(node, Reduce) and (found := _narrow_groups(node, target)):
            made = _merged(node, *found)
            barriers.update(each.result for each in made[:-1] if each.result.strides is not None)
            nodes += made
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes), barriers=frozenset(barriers))


def _narrow_groups(node: Reduce, target: Target) -> tuple[Var, Var, Read] | None:
    """The axes over the groups and over a group's outputs, and the read that depends on those."""
    found = contraction_of(node)
    if not (found and has_windows(node) and found.accumulator.is_float):
        return None
    lanes = target.lanes(found.accumulator.itemsize)
    indices = (index for read in node.reads for index in read.at if is_window(index, node))
    sliding = {loop for index in indices for loop in variables_of(index)}
    # In a gradient either factor would do. With the image in the lanes, its taps share a shuffle.
    orders = sorted(itertools.permutations(found.factors), key=lambda pair: len(pair[0].axes))
    for (shuffled, spread), group in itertools.product(orders, node.axes):
        image, read = shuffled.value, spread.value
        members = [axis for axis in spread.axes if axis not in sliding]
        if not (isinstance(image, Read) and isinstance(read, Read) and len(members) == 1):
            continue
        (member,), step = members, stride_along(offset(image), group)
        if (
            isinstance(member.extent, int)
            and isinstance(group.extent, int)
            and lanes % member.extent == group.extent * member.extent % lanes == 0
            and step in range(2, member.extent + 1)
            and member.extent < lanes
            and group in read.variables
            and (len(spread.axes) == 1 or stride_along(offset(read), member) == 1)
            and (len(spread.axes) == 1 or len(shuffled.axes) == 1)
            and is_unguarded(image)
            and is_unguarded(read)
        ):
            return group, member, read
    return None


def _merged(node: Reduce, group: Var, member: Var, read: Read) -> list[Compute]:
    channel = Var("channel", group.extent * member.extent)
    merge = Rewriter({group: channel // member.extent, member: channel % member.extent})
    nodes: list[Compute] = []
    factors = []
    for factor in node.bodies[0].operands:
        own = merge(factor)
        assert isinstance(own, Read)
        tensor = own.tensor
        if factor is read and stride_along(offset(own), channel) != 1:
            axes = (*(loop for loop in node.loops if loop in own.variables), channel)
            shape = tuple(axis.extent for axis in axes)
            copy = Tensor(f"{tensor.name}_last", shape, own.dtype, dense_strides(shape))
            nodes.append(Map((copy,), axes, (own,), node.origins))
            own = copy[axes]
        elif tensor.strides is None:  # Fused with its padding, it would share no loads.
            nodes.append(copy_into(replace(tensor, strides=tensor.layout), tensor, node.origins))
            own = nodes[-1].result[own.at]
        factors.append(own)
    axes = (*(axis for axis in node.axes if axis not in (group, member)), channel)
    sums = Tensor(node.result.name, tuple(axis.extent for axis in axes), node.result.dtype)
    if example_count(node.over) > example_count(axes[:-1]):  # A gradient is transposed apart.
        sums = replace(sums, strides=sums.layout)
    element: Expr = sums[(*point_of(axes[:-1]), group * member.extent + member)]
    return [
        *nodes,
        replace(node, results=(sums,), axes=axes, bodies=(factors[0] * factors[1],)),
        Map(node.results, node.axes, (element,), node.origins),
    ]
