"""Gives each sort of a cluster a buffer of keys, which the CPU's target orders in place.

    t[i, j] = the j-th least over r < 100 of f(i, r)
    =>  keys[i, r] = f(i, r) if r < 100 else the highest integer,     for r < 128
        t[i, j] = the j-th least over r < 128 of keys[i, r]

The padding fills the last *block*, the run of keys that is sorted in registers. It sorts last, so
it changes no result. The map is scheduled like any other, and `t` lies in its buffer.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from axloom import costs
from axloom.compiler.loops.ir import SortPlan
from axloom.hardware import Target
from axloom.ir.axes import point_of
from axloom.ir.expr import Tensor, when
from axloom.ir.graph import Compute, Map, Sort
from axloom.ir.index import Var, ceil_div, hint, next_power_of_two
from axloom.ir.kernel import Cluster
from axloom.ir.rewrite import Rewriter


@dataclass(frozen=True, eq=False, kw_only=True)
class BufferedSort(Sort):
    """A sort whose bodies read temporaries that nothing else reads, and that it may overwrite."""

    plan: SortPlan


def with_key_buffers(cluster: Cluster, target: Target) -> Cluster:
    if not any(isinstance(node, Sort) for node in cluster.nodes):
        return cluster
    parts = (_parts(n, cluster, target) if isinstance(n, Sort) else [n] for n in cluster.nodes)
    return replace(cluster, nodes=tuple(node for part in parts for node in part))


def _parts(node: Sort, cluster: Cluster, target: Target) -> Iterator[Compute]:
    (row,), plan = node.over, _plan(node, target)
    # With loops of its own, the map finishes each row before the sort starts on it.
    written, read = (Var(row.name, ceil_div(row.extent, plan.block) * plan.block) for _ in range(2))
    axes, at = ((*node.axes[: node.dim], v, *node.axes[node.dim + 1 :]) for v in (written, read))
    shape, moved = tuple(axis.extent for axis in axes), Rewriter({row: written})
    keys = [Tensor(f"{result.name}_keys", shape, result.dtype) for result in node.results]
    for tensor, body in zip(keys, node.bodies):
        padded = when([row.extent - 1 - written], moved(body), body.dtype.highest)
        yield Map((tensor,), axes, (padded,), node.origins)
    own = tuple(
        Tensor(f"{t.name}_sorted", t.shape, t.dtype) if t in cluster.outputs else t
        for t in node.results
    )
    bodies = tuple(tensor[point_of(at)] for tensor in keys)
    yield BufferedSort(own, node.axes, bodies, node.origins, node.dim, (read,), plan=plan)
    for result, tensor in zip(node.results, own):
        if result is not tensor:
            yield Map((result,), node.axes, (tensor[point_of(node.axes)],), node.origins)


def _plan(node: Sort, target: Target) -> SortPlan:
    """It is made for the example sizes, and is right at any others."""
    length, wanted = hint(node.over[0].extent), hint(node.axes[node.dim].extent)
    lanes = target.lanes(node.result.dtype.itemsize)
    registers = max(target.vector_registers // costs.SORT_REGISTER_SHARE // len(node.results), 2)
    longest = next_power_of_two(registers) * lanes
    groups = max(costs.GROUPS_PER_WANTED_KEY * wanted, length // costs.KEYS_PER_GROUP, 2 * lanes)
    selects = length >= costs.FEWEST_KEYS_PER_GROUP * groups
    block = min(next_power_of_two(max(groups if selects else length, 4)), longest)
    return SortPlan(block, selects, node.run)
