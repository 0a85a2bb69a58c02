"""In-place updates of inputs: straight from the kernel that computes them, or else by a copy.

    new[i] = x[i] * 2;  x[i] = new[i]     =>     x[i] = x[i] * 2

That is exact if nothing can read the old value of an element after its new one is written, and
nothing can fail afterwards and leave the update half done. The front ends see to it that an
input which is written overlaps no other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from axloom.compiler.fusion.profit import Reason
from axloom.hardware import Gpu, Target
from axloom.ir.axes import offset, point_of, real_axes
from axloom.ir.builder import copy_into
from axloom.ir.checks import checks_of
from axloom.ir.expr import Expr, Read, Tensor, masked_parts, select
from axloom.ir.graph import Compute, External, Graph, Map, Origin, Scatter, in_place_writes
from axloom.ir.index import dot, hint, is_within, stride_along, variables_of
from axloom.ir.kernel import Cluster, Kernel
from axloom.ir.rewrite import Rewriter

Step: TypeAlias = Kernel | External | None
"""None for a launch whose results are all empty."""


def obstacles(graph: Graph, steps: Sequence[Step], target: Target) -> dict[Tensor, Reason]:
    """For each value that cannot be computed straight into the input that it updates, why not."""
    updates = whole_updates(graph)
    found = dict.fromkeys(updates, Reason.MAY_FAIL)
    # The readers of each tensor that may run at the same time as this cluster, or after it.
    unfinished: dict[Tensor, set[Cluster]] = defaultdict(set)
    for step in filter(None, reversed(steps)) if updates else ():
        if isinstance(step, External) or any(c.can_raise for c in step.clusters):
            break
        for together in reversed(step.waves):
            for cluster in together:
                for tensor in cluster.inputs:
                    unfinished[tensor].add(cluster)
            for cluster in together:
                for new in (t for t in cluster.outputs if t.storage in updates):
                    value, old = new.storage, updates[new.storage]
                    is_last = unfinished[old] <= {cluster} and value not in graph.outputs
                    if isinstance(target, Gpu) and old in cluster.inputs:
                        # Where threads share a row, one might read what another has overwritten.
                        is_last = is_last and cluster.is_pointwise
                    if not _is_laid_out_like(old, value):
                        found[value] = Reason.LAYOUT
                    elif not (is_last and _reads_before_writing(cluster, old, new)):
                        found[value] = Reason.OLD_VALUE
                    else:
                        del found[value]
    return found


def with_updates(graph: Graph, steps: Sequence[Step], copied: Container[Tensor]) -> list[Step]:
    """`steps`, each in its position, and then a kernel for the values that are `copied`."""
    updates = whole_updates(graph)
    homes = {value: target for value, target in updates.items() if value not in copied}
    homes |= versions_of_inputs(graph)
    rehomed = map(_Moved(homes).step, steps) if homes else steps
    copies = tuple(_copy(target, value) for value, target in updates.items() if value in copied)
    return [*rehomed, *([Kernel(copies)] if copies else [])]


def whole_updates(graph: Graph) -> dict[Tensor, Tensor]:
    """For each new value that has any elements and is not made in place, the input it updates."""
    in_place = versions_of_inputs(graph) if graph.updates else {}
    return {new: old for old, new in graph.updates if old.size != 0 and new not in in_place}


def versions_of_inputs(graph: Graph) -> dict[Tensor, Tensor]:
    homes: dict[Tensor, Tensor] = {}
    for write in in_place_writes(graph.nodes):
        homes[write.result] = homes.get(write.base, write.base)
    return homes


def _is_laid_out_like(target: Tensor, value: Tensor) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(target.shape, target.layout, value.layout))


def _reads_before_writing(cluster: Cluster, old: Tensor, new: Tensor) -> bool:
    writer = next(node for node in cluster.nodes if new in node.results)
    if any(old in earlier.inputs for earlier in cluster.prelude):
        return False
    needed = {new}
    for node in reversed(cluster.nodes):
        feeds_writer = not needed.isdisjoint(node.results)
        needed.update(node.inputs if feeds_writer else ())
        is_windowed = cluster.stencil and not set(cluster.stencil.windowed).isdisjoint(node.axes)
        if is_windowed and old in node.reads_of:
            return False  # The next tile's producers run after this tile is written.
        for read in node.reads_of.get(old, ()):
            if not (feeds_writer and isinstance(writer, Map) and _is_own(read, node, writer)):
                return False
    return True


def _is_own(read: Read, reader: Compute, writer: Map) -> bool:
    """Whether, in any loop that the two could share, `read` stays in the block then written."""
    written = offset(writer.result[point_of(writer.axes)])
    common = [axis for axis in real_axes(writer.axes) if axis in reader.loops]
    steps = [stride_along(written, axis) or 0 for axis in common]
    rests = [at - dot(common, steps) for at in (offset(read), written)]
    if rests == [0, 0] or not common:
        return rests == [0, 0]
    block = min(steps, key=hint)
    return all(is_within(r, block) and variables_of(r).isdisjoint(common) for r in rests)


class _Moved:
    """Rewrites kernels for some tensors to lie in the memory of others."""

    def __init__(self, homes: Mapping[Tensor, Tensor]) -> None:
        self._homes = homes
        self._tensors: dict[Tensor, Tensor] = {}
        self._rewriter = Rewriter(replace=self._read)

    def step(self, step: Step) -> Step:
        if isinstance(step, External):
            return replace(step, inputs=tuple(self._homes.get(t, t) for t in step.inputs))
        return step and Kernel(
            *(tuple(map(self._cluster, c)) for c in (step.independent, step.tail))
        )

    def _cluster(self, cluster: Cluster) -> Cluster:
        if all(tensor.storage not in self._homes for tensor in cluster.arguments):
            return cluster
        nodes = tuple(map(self._node, cluster.nodes))
        outputs, prelude = map(self._tensor, cluster.outputs), map(self._cluster, cluster.prelude)
        return replace(cluster, nodes=nodes, outputs=tuple(outputs), prelude=tuple(prelude))

    def _node(self, node: Compute) -> Compute:
        return node.rewritten(self._rewriter, results=tuple(map(self._tensor, node.results)))

    def _read(self, expr: Expr) -> Expr:
        return self._tensor(expr.tensor)[expr.at] if isinstance(expr, Read) else expr

    def _tensor(self, tensor: Tensor) -> Tensor:
        if tensor.storage in self._homes and tensor not in self._tensors:
            self._tensors[tensor] = replace(tensor, alias_of=self._homes[tensor.storage])
        return self._tensors.get(tensor, tensor)


def _copy(target: Tensor, value: Tensor) -> Cluster:
    copy = copy_into(target, value, (Origin("in-place update"),))
    return Cluster((copy,), (target,), real_axes(copy.axes))


# A call that fails leaves its arguments as they were, so that the framework can run it instead.
#
# A write to part of an input cannot wait until nothing else can fail, since what follows may read
# its result. So its own indices are checked first, and if a later step can fail, its old elements
# are saved:
#
#                                     check at[u]
#     cache[at[u]] = key[u]     =>    saved[u] = cache[at[u]]
#                                     cache[at[u]] = key[u]       undo: cache[at[u]] = saved[u]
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

    region = write.destination
    old, masked = saved(region), masked_parts(write.value, region)
    value = select(saved(masked[0]), old, region) if masked else old
    return saving, replace(write, value=value, combiner=None)


# A scatter on a GPU, where every update has a thread of its own.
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
