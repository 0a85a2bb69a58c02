"""A scatter on a GPU, where every update has a thread of its own."""

from __future__ import annotations

from dataclasses import replace

from axloom.ir.axes import point_of, real_axes
from axloom.ir.graph import Map, Scatter
from axloom.ir.kernel import Cluster


def copy_then_updates(cluster: Cluster) -> list[Cluster]:
    """The updates wait for the whole copy."""
    node = cluster.nodes[-1]
    if not isinstance(node, Scatter):
        return [cluster]
    if node.in_place:
        return [replace(cluster, nodes=(replace(node, unordered=True),))]
    copy = Map(node.results, node.axes, node.bodies, node.origins)
    copied = replace(node.result, strides=node.result.layout, alias_of=node.result.storage)
    updates = replace(node, bodies=(copied[point_of(node.axes)],), in_place=True, unordered=True)
    return [
        Cluster((copy,), node.results, real_axes(node.axes)),
        Cluster((updates,), node.results, ()),
    ]
