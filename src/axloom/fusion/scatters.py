"""A scatter into an argument, such as a key-value cache, writes only the elements that change.

    new = copy of cache;  new[at[u]] = key[u]     =>     cache[at[u]] = key[u]
    ...  reads of new  ...                               ...  reads of cache  ...
    cache = new

That is exact if everything that reads the old contents has finished. Unlike other updates, it does
not wait until nothing else can fail, since what follows it reads its result.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from axloom.ir.axes import may_divide_by_zero, point_of, real_axes
from axloom.ir.expr import (
    Expr,
    Lookup,
    Tensor,
    When,
    index_value,
    lookups_in,
    reads_in,
    select,
    walk,
)
from axloom.ir.graph import External, Graph, Map, Scatter
from axloom.ir.kernel import Cluster, Kernel


def scattered_in_place(graph: Graph, steps: Sequence[Kernel | External | None]) -> set[Tensor]:
    """The new values of arguments for which that can be done."""
    targets = {value: target for target, value in graph.updates}
    # The framework may keep a view of what it is given.
    seen = {t for node in graph.nodes if isinstance(node, External) for t in node.inputs}
    seen.update(graph.outputs)
    found: set[Tensor] = set()
    unfinished: dict[Tensor, set[Cluster]] = {}
    for step in reversed(steps) if targets else ():
        for together in reversed(step.waves) if isinstance(step, Kernel) else ():
            for cluster in together:
                for tensor in cluster.inputs:
                    unfinished.setdefault(tensor.storage, set()).add(cluster)
            for cluster in together:
                new = cluster.outputs[0]
                if (old := targets.get(new)) is None or not seen.isdisjoint((old, new)):
                    continue
                if unfinished.get(old) == {cluster} and _fits(cluster, old):
                    found.add(new)
    return found


def in_place(node: Scatter) -> Scatter:
    """A bad index is reported after the kernel has run, so it must leave its element as it is."""
    (old,), value = (read.tensor for read in reads_in(node.bodies)), node.value
    unchanged = node.combiner.start([value.dtype])[0] if node.combiner else old[node.at]
    for found in _lookups(node.expressions):
        is_inside = (found.value >= 0) & (found.value < index_value(found.extent))
        value = select(is_inside, value, unchanged)
    return replace(node, value=value, in_place=True)


def copy_then_updates(cluster: Cluster) -> list[Cluster]:
    """On a GPU, every update has a thread of its own, and so waits for the whole copy."""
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


def _fits(cluster: Cluster, old: Tensor) -> bool:
    node, *others = cluster.all_nodes[::-1]
    if not isinstance(node, Scatter) or node.bodies[0] is not old[point_of(node.axes)]:
        return False
    updates = node.expressions[1:]
    reads = (*reads_in(updates), *(read for other in others for read in other.reads))
    # `in_place` can repeat no check but those that the scatter makes at every position.
    choices = (expr for expr in walk(updates) if isinstance(expr, When))
    unrepeatable = [*choices, *(expr for other in others for expr in other.expressions)]
    return (
        node.result.shape == old.shape
        and all(n == 1 or a == b for n, a, b in zip(old.shape, old.layout, node.result.layout))
        and all(read.tensor.storage is not old for read in reads)
        and not _lookups(unrepeatable)
        and not any(map(may_divide_by_zero, walk([*updates, *unrepeatable])))
    )


def _lookups(roots: Sequence[Expr]) -> list[Lookup]:
    return list(dict.fromkeys(found for expr in walk(roots) for found in lookups_in(expr.indices)))
