"""The schedule of a cluster on a GPU: transform, bind to blocks and threads, inline."""

from __future__ import annotations

from dataclasses import replace

from axloom.compiler.loops.threads import Threads
from axloom.compiler.schedule.gpu.rows import schedule_rows
from axloom.compiler.schedule.gpu.transposes import schedule_transposes
from axloom.compiler.schedule.inlining import inline_by_footprint
from axloom.compiler.schedule.schedule import Schedule
from axloom.hardware import Gpu
from axloom.ir.axes import LoopGroups, offset, point_of, real_axes, with_loops
from axloom.ir.expr import Expr, Read, Tensor
from axloom.ir.graph import Compute, Map, Reduce
from axloom.ir.index import Var, stride_along
from axloom.ir.kernel import Cluster
from axloom.ir.rewrite import Rewriter


def gpu_schedule(cluster: Cluster, target: Gpu, inlining: bool = True) -> tuple[Schedule, Threads]:
    """Even without `inlining`, one thread runs the same iterations of every stage."""
    schedule = Schedule(prepared(cluster))
    threads = schedule_transposes(schedule, target) or schedule_rows(schedule, target)
    if inlining and len(schedule.stages) > 1:
        # Repeating a stage would nest a thread loop in itself.
        inline_by_footprint(schedule, target, may_repeat=False)
    return schedule, threads


def prepared(cluster: Cluster) -> Cluster:
    return _with_write_only_outputs(_tied_through_inputs(cluster))


def _tied_through_inputs(cluster: Cluster) -> Cluster:
    if cluster.is_pointwise or len(cluster.nodes) == 1:
        return cluster
    groups = LoopGroups((node, loop) for node in cluster.nodes for loop in node.loops)
    first: dict[object, tuple[Compute, Var]] = {}
    for node, loop in list(groups.groups):
        groups.tie(first.setdefault(loop, (node, loop)), (node, loop))
    for node in cluster.nodes:
        for read in (read for read in node.reads if read.tensor in cluster.inputs):
            for loop in real_axes(node.loops):
                if step := stride_along(offset(read), loop):
                    walk = read.tensor, step, loop.extent
                    groups.tie(first.setdefault(walk, (node, loop)), (node, loop))
    names = {key: next(iter(group.values())) for key, group in groups.groups.items()}
    nodes = (with_loops(n, {loop: names[n, loop] for loop in n.loops}) for n in cluster.nodes)
    return replace(cluster, nodes=tuple(nodes))


def _with_write_only_outputs(cluster: Cluster) -> Cluster:
    """No thread then reads an output, or waits for another to write one."""
    read = {tensor for node in cluster.nodes for tensor in node.inputs}
    local = {
        result: Tensor(f"{result.name}_local", result.shape, result.dtype)
        for node in cluster.nodes
        for result in node.results
        if result in cluster.outputs and (result in read or isinstance(node, Reduce))
    }

    def moved(expr: Expr) -> Expr:
        is_moved = isinstance(expr, Read) and expr.tensor in local
        return local[expr.tensor][expr.at] if is_moved and isinstance(expr, Read) else expr

    rewriter, nodes = Rewriter(replace=moved), list[Compute]()
    for node in cluster.nodes if local else ():
        results = tuple(local.get(result, result) for result in node.results)
        nodes.append(node.rewritten(rewriter, results=results))
        nodes += (
            Map((result,), node.axes, (local[result][point_of(node.axes)],), node.origins)
            for result in node.results
            if result in local
        )
    return replace(cluster, nodes=tuple(nodes)) if local else cluster
