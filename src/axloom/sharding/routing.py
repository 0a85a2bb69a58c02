"""Rows that data sends to a device, as a mixture of experts sends each token to its experts.

    rows[r] = tokens[source[r]]          held where token `source[r]` is
    y[r] = rows[r] @ weights[group[r]]   needs it where matrix `group[r]` is
    out[target[r]] = y[r]                needs it where row `target[r]` is

Each line is divided by the lookup that it makes (`cuts.Routed`). Every device knows all the
indices, so between two lines an all-to-all moves just the rows whose device changes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TypeVar

from axloom.ir.axes import ties, with_loops
from axloom.ir.expr import Lookup
from axloom.ir.graph import Compute, Map, Scatter
from axloom.ir.index import Index, Var, variables_of
from axloom.ops.experts import Grouped
from axloom.sharding.axis_groups import Axis, AxisGraph, group_of

_AnyNode = TypeVar("_AnyNode")


class RoutedLoop(Var):
    """A loop over the rows of a grouped matmul, in a node that looks up where each belongs."""


def routed_axes(nodes: Iterable[Compute], edges: AxisGraph) -> set[Axis]:
    """The axes in one group with the rows of a grouped matmul."""
    found: set[Axis] = set()
    for node in nodes:
        if isinstance(node, Grouped) and (node.factors[0], 0) not in found:
            group_of((node.factors[0], 0), edges, found)
    return found


def with_routed_loops(node: _AnyNode, routed: Collection[Axis]) -> _AnyNode | Compute:
    """Mark the loop by which `node` gathers or scatters whole rows of a grouped matmul."""
    if not routed or not isinstance(node, Map | Scatter) or len(node.axes) < 2:
        return node
    if isinstance(node, Map):
        rows = {loop for axis, loop in enumerate(node.axes) if (node.result, axis) in routed}
        indices = [index for read in node.reads for index in read.at]
    else:
        tied = ((t, axis, loop) for t in node.inputs for axis, loop in ties(node, t).items())
        rows, indices = {loop for t, axis, loop in tied if (t, axis) in routed}, [*node.at]
    if not (rows := rows.intersection(map(deciding_loop, indices))):
        return node
    return with_loops(
        node, {v: RoutedLoop(v.name, v.extent) if v in rows else v for v in node.loops}
    )


def deciding_loop(index: Index) -> Var | None:
    """If `index` is a lookup that varies with one loop, that loop."""
    loops = variables_of(index)
    return next(iter(loops)) if isinstance(index, Lookup) and len(loops) == 1 else None
