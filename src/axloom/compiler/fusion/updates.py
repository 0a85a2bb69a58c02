"""Writing the new values of arguments, once the kernels are known.

A kernel stores a new value straight into its argument if it can. Otherwise a last kernel copies it.

    new[i] = x[i] * 2;  x[i] = new[i]     =>     x[i] = x[i] * 2

This is legal if nothing reads an element's old value after its new one is written, and nothing can
fail later and leave the update half done. The front ends ensure that an argument which is written
overlaps no other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from axloom import costs
from axloom.compiler.fusion.profit import Reason
from axloom.hardware import Gpu, Target
from axloom.ir.axes import offset, point_of, real_axes
from axloom.ir.builder import copy_into
from axloom.ir.checks import checks_of
from axloom.ir.expr import Expr, Read, Tensor, example_bytes, lookups_in, masked_parts, select
from axloom.ir.graph import (
    Compute,
    External,
    Graph,
    Map,
    Origin,
    Scatter,
    example_count,
    in_place_writes,
)
from axloom.ir.index import dot, hint, is_within, stride_along, variables_of
from axloom.ir.kernel import Cluster, Kernel, clusters_in
from axloom.ir.rewrite import Rewriter, redirecting, substitute


def obstacles(
    graph: Graph, steps: Sequence[Kernel | External], target: Target
) -> dict[Tensor, Reason]:
    """For each value that cannot be computed straight into the input that it updates, why not."""
    updates = whole_updates(graph)
    found = dict.fromkeys(updates, Reason.MAY_FAIL)
    # The readers of each tensor that may run at the same time as this cluster, or after it.
    unfinished: dict[Tensor, set[Cluster]] = defaultdict(set)
    for step in reversed(steps) if updates else ():
        if _may_fail(step):
            break
        assert isinstance(step, Kernel)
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


def with_updates(
    graph: Graph, steps: Sequence[Kernel | External], copied: Container[Tensor]
) -> list[Kernel | External]:
    """`steps`, writing into the arguments, and then a kernel for the values that are `copied`."""
    updates = whole_updates(graph)
    homes = {new: old for new, old in updates.items() if new not in copied} | _versions(graph)
    copies = tuple(_copy(old, new) for new, old in updates.items() if new in copied)
    return [*(_rehomed(steps, homes) if homes else steps), *([Kernel(copies)] if copies else [])]


def whole_updates(graph: Graph) -> dict[Tensor, Tensor]:
    """For each non-empty new value that no in-place scatter makes, the input that it updates."""
    in_place = _versions(graph)
    return {new: old for old, new in graph.updates if old.size != 0 and new not in in_place}


def _versions(graph: Graph) -> dict[Tensor, Tensor]:
    """For the result of each in-place scatter, the input in whose memory it lies."""
    homes: dict[Tensor, Tensor] = {}
    for write in in_place_writes(graph.nodes):
        homes[write.result] = homes.get(write.base, write.base)
    return homes


def _may_fail(step: Kernel | External) -> bool:
    return isinstance(step, External) or any(cluster.can_raise for cluster in step.clusters)


def _is_laid_out_like(target: Tensor, value: Tensor) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(target.shape, target.layout, value.layout))


def _reads_before_writing(cluster: Cluster, old: Tensor, new: Tensor) -> bool:
    """Whether `cluster` has read each element of `old` by the time that `new` overwrites it."""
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
    """Whether each iteration of the two nodes' common loops reads only what it then writes."""
    written = offset(writer.result[point_of(writer.axes)])
    common = [axis for axis in real_axes(writer.axes) if axis in reader.loops]
    steps = [stride_along(written, axis) or 0 for axis in common]
    rests = [at - dot(common, steps) for at in (offset(read), written)]
    if rests == [0, 0] or not common:
        return rests == [0, 0]
    block = min(steps, key=hint)
    return all(is_within(r, block) and variables_of(r).isdisjoint(common) for r in rests)


def _rehomed(
    steps: Sequence[Kernel | External], homes: Mapping[Tensor, Tensor]
) -> list[Kernel | External]:
    """`steps`, with each tensor in `homes` placed in the memory of the input that it maps to."""
    nodes = (node for cluster in clusters_in(steps) for node in cluster.all_nodes)
    used = {t for node in nodes for t in (*node.inputs, *node.results) if t.storage in homes}
    aliases = {tensor: replace(tensor, alias_of=homes[tensor.storage]) for tensor in used}
    rewriter = Rewriter(replace=redirecting(aliases))

    def aliased(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(aliases.get(tensor, tensor) for tensor in tensors)

    def moved(cluster: Cluster) -> Cluster:
        if used.isdisjoint(cluster.arguments):
            return cluster
        own = tuple(
            node.rewritten(rewriter, results=aliased(node.results)) for node in cluster.nodes
        )
        prelude = tuple(map(moved, cluster.prelude))
        return replace(cluster, nodes=own, outputs=aliased(cluster.outputs), prelude=prelude)

    return [
        step.reading(homes)
        if isinstance(step, External)
        else Kernel(tuple(map(moved, step.independent)), tuple(map(moved, step.tail)))
        for step in steps
    ]


def _copy(target: Tensor, value: Tensor) -> Cluster:
    copy = copy_into(target, value, (Origin("in-place update"),))
    return Cluster((copy,), (target,), real_axes(copy.axes))


def all_or_nothing(steps: Sequence[Kernel | External]) -> list[Kernel | External]:
    """Make a failing call leave its arguments unchanged, so that the framework can run it instead.

    A partial write cannot wait until nothing else can fail, since later steps may read its result.
    So its indices are checked first, and if a later step can fail, its old elements are saved:

                                        check at[u]
        cache[at[u]] = key[u]     =>    saved[u] = cache[at[u]]
                                        cache[at[u]] = key[u]       undo: cache[at[u]] = saved[u]
    """
    guarded: list[Kernel | External] = []
    may_fail_later = False
    for step in reversed(steps):
        guarded.append(_guarded(step, may_fail_later) if isinstance(step, Kernel) else step)
        may_fail_later = may_fail_later or _may_fail(step)
    return guarded[::-1]


def _guarded(kernel: Kernel, may_fail_later: bool) -> Kernel:
    """A write that must follow a check or a copy moves to the tail, which runs in order."""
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

    element = write.destination
    old, masked = saved(element), masked_parts(write.value, element)
    value = select(saved(masked[0]), old, element) if masked else old
    return saving, replace(write, value=value, combiner=None)


def scatters_rows(cluster: Cluster, target: Target) -> bool:
    """Whether the cluster only writes many long rows, each looked up along the first axis."""
    node, *others = cluster.nodes
    if others or not isinstance(node, Scatter) or cluster.steps is not None or cluster.phase_of:
        return False
    if len(node.at) < 2 or not lookups_in(node.at[:1]) or node.result.layout[-1] != 1:
        return False
    row = [axis for axis in node.over if axis not in variables_of(node.at[0])]
    return (
        target.cores > 1
        and node.at[-1] in row
        and example_count(row) * node.result.dtype.itemsize >= costs.OWNED_ROW_BYTES
        and example_count(node.over) >= costs.PARALLEL_WORK
        and hint(node.result.shape[0]) >= 2 * costs.OWNED_ROWS * target.cores
    )


def scatters_elements(cluster: Cluster, target: Target) -> bool:
    """Whether the cluster only replaces many single elements, all over a tensor larger than the
    L2 cache. One core cannot keep enough of those stores in flight."""
    node, *others = cluster.nodes
    if others or not isinstance(node, Scatter) or cluster.steps is not None or cluster.phase_of:
        return False
    at = offset(node.result[node.at])
    return (
        target.cores > 1
        and not node.combiner
        and not variables_of(substitute(at, dict.fromkeys(lookups_in([at]), 0)))
        and example_count(node.over) >= costs.PARALLEL_WORK
        and example_bytes(node.result) > target.l2_bytes
    )


def with_large_copies_apart(kernel: Kernel, target: Target) -> list[Kernel]:
    """Copy the large base of a scatter in a launch of its own, which divides it by rows.

    Beside updates that look up their rows, it would get one thread, or strips of columns. Apart,
    the updates get one thread unless they can be divided among owners, so any others must be few.
    """

    def gains(cluster: Cluster) -> bool:
        node = cluster.nodes[-1]
        if not isinstance(node, Scatter) or node.in_place or not real_axes(node.axes):
            return False
        steps = {k: hint(node.result.layout[k]) for k, a in enumerate(node.axes) if a.extent != 1}
        rows, size = node.at[max(steps, key=steps.__getitem__)], hint(node.result.size)
        are_few = size >= example_count(node.over) * costs.SCATTER_COPY_RATIO
        is_large = rows not in node.over and size >= costs.PARALLEL_WORK
        has_owners = scatters_rows(cluster, target) or scatters_elements(cluster, target)
        return is_large and (are_few or has_owners)

    parts = [
        copy_then_updates(each, unordered=False) if gains(each) else [each]
        for each in kernel.independent
    ]
    if not (updates := [cluster for own in parts for cluster in own[1:]]):
        return [kernel]
    return [Kernel(tuple(own[0] for own in parts)), Kernel(tuple(updates), kernel.tail)]


def copy_then_updates(cluster: Cluster, unordered: bool = True) -> list[Cluster]:
    """Split a scatter. On a GPU each update has its own thread, and must follow the copy."""
    node = cluster.nodes[-1]
    if not isinstance(node, Scatter):
        return [cluster]
    if node.in_place:
        return [replace(cluster, nodes=(replace(node, unordered=unordered),))]
    copy = Map(node.results, node.axes, node.bodies, node.origins)
    copied = replace(node.result, strides=node.result.layout, alias_of=node.result.storage)
    bodies = (copied[point_of(node.axes)],)
    updates = replace(node, bodies=bodies, in_place=True, unordered=unordered)
    return [
        Cluster((copy,), node.results, real_axes(node.axes), prelude=cluster.prelude),
        Cluster((updates,), node.results, (), prelude=cluster.prelude),
    ]
