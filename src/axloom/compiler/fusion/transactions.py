"""A call that fails leaves its arguments as they were, so that the framework can run it instead.

A write to part of an argument cannot wait until nothing else can fail, since what follows may read
its result. So its own indices are checked first, and if a later step can fail, its old elements
are saved:

                                    check at[u]
    cache[at[u]] = key[u]     =>    saved[u] = cache[at[u]]
                                    cache[at[u]] = key[u]       undo: cache[at[u]] = saved[u]
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from axloom.compiler.fusion.updates import Step
from axloom.ir.axes import point_of, real_axes
from axloom.ir.checks import checks_of
from axloom.ir.expr import Expr, Tensor, masked_parts, select
from axloom.ir.graph import Compute, External, Map, Scatter
from axloom.ir.kernel import Cluster, Kernel
from axloom.ir.regions import in_place_writes, region_of


def all_or_nothing(steps: Sequence[Step]) -> list[Step]:
    """`steps`, each in its position."""
    guarded: list[Step] = []
    may_fail_later = False
    for step in reversed(steps):
        if isinstance(step, Kernel):
            step = _guarded(step, may_fail_later)
            may_fail_later |= any(cluster.can_raise for cluster in step.clusters)
        may_fail_later |= isinstance(step, External)
        guarded.append(step)
    return guarded[::-1]


def _guarded(kernel: Kernel, may_fail_later: bool) -> Kernel:
    """A write that needs anything done first moves to the tail, which runs in order."""
    tail: list[Cluster] = []
    for cluster in reversed(kernel.tail):
        first, write = _prepared(cluster, may_fail_later)
        tail[:0] = [*first, write]
        may_fail_later |= cluster.can_raise
    may_fail_beside = any(cluster.can_raise for cluster in kernel.independent)
    independent: list[Cluster] = []
    waiting: list[Cluster] = []
    for cluster in kernel.independent:
        first, write = _prepared(cluster, may_fail_later)
        waits = first or (may_fail_beside and in_place_writes(cluster.nodes))
        independent += first if waits else [cluster]
        waiting += [write] if waits else []
    return Kernel(tuple(independent), (*waiting, *tail))


def _prepared(cluster: Cluster, may_fail_later: bool) -> tuple[list[Cluster], Cluster]:
    """What must run before `cluster`, and `cluster` with its undo."""
    first: list[Compute] = []
    for write in in_place_writes(cluster.nodes):
        first += checks_of(write)
        if may_fail_later:
            saving, undo = _undoing(write)
            first += saving
            cluster = replace(cluster, undo=replace(cluster, nodes=(undo,)))
    return [Cluster((node,), node.results, real_axes(node.axes)) for node in first], cluster


def _undoing(write: Scatter) -> tuple[list[Map], Scatter]:
    """The copies to make before `write`, and the scatter that reverses it."""
    saving: list[Map] = []

    def saved(value: Expr) -> Expr:
        shape = tuple(axis.extent for axis in write.over)
        copy = Tensor("saved", shape, value.dtype)
        saving.append(Map((copy,), write.over, (value,), write.origins))
        return copy[point_of(write.over)]

    region = region_of(write)
    old, masked = saved(region), masked_parts(write.value, region)
    value = select(saved(masked[0]), old, region) if masked else old
    return saving, replace(write, value=value, combiner=None)
