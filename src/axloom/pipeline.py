"""The whole compiler.

Graph -> simplify -> fuse -> schedule, inline -> Loops -> compact -> LLVM -> Executable
"""

from __future__ import annotations

from axloom.errors import FallbackError
from axloom.fusion.clustering import Clustering, cluster
from axloom.fusion.factors import factor_axes
from axloom.fusion.kernels import update_kernel
from axloom.fusion.long_reductions import split_long_reductions
from axloom.fusion.sink import sink
from axloom.ir.graph import External, Graph
from axloom.ir.kernel import Kernel
from axloom.ir.verify import verify_graph
from axloom.loops.compaction import compact
from axloom.loops.ir import LoopNest, parallel_loops
from axloom.loops.tails import separate_tails
from axloom.loops.verify import verify_nest
from axloom.options import Options
from axloom.runtime.cache import cache_key
from axloom.runtime.code import KernelCode, kernel_code
from axloom.runtime.executable import Executable
from axloom.runtime.host import Host
from axloom.runtime.plan import Segment, segments
from axloom.schedule.automatic import auto_schedule
from axloom.schedule.lowering import lower
from axloom.simplify.canonical import canonicalize
from axloom.targets.cpu.emitter import emit_module
from axloom.targets.cpu.machines import host_target
from axloom.targets.cpu.native import compile_object
from axloom.targets.description import Target


def compile_graph(graph: Graph, options: Options, host: Host) -> Executable:
    return compile_and_record(graph, options, host)[0]


def compile_and_record(graph: Graph, options: Options, host: Host) -> tuple[Executable, Clustering]:
    if options.strict:
        _refuse_fallbacks(graph)
    target = host_target(host.threads() if host.openmp else 1)
    clustering = fuse(graph, options, target)
    updates = [update_kernel(old, new) for old, new in graph.updates if old.size != 0]
    plan = segments(clustering.steps, updates)
    kernels = (kernel for step in plan if isinstance(step, Segment) for kernel in step.kernels)
    code = {kernel: _code(kernel, options, target) for kernel in kernels}
    return Executable(graph, plan, code, host), clustering


def fuse(graph: Graph, options: Options, target: Target) -> Clustering:
    merge = "fusion" not in options.disable
    graph = canonicalize(graph)
    graph = sink(graph) if merge else graph
    graph = factor_axes(split_long_reductions(graph, target))
    verify_graph(graph)
    return cluster(graph, target, merge)


def loop_nest(kernel: Kernel, options: Options, target: Target) -> LoopNest:
    nest = lower(auto_schedule(kernel, target, inlining="inlining" not in options.disable))
    nest = nest if "compaction" in options.disable else compact(nest)
    nest = separate_tails(nest)
    verify_nest(nest)
    return nest


def _code(kernel: Kernel, options: Options, target: Target) -> KernelCode:
    def generate() -> tuple[bool, bytes]:
        nest = loop_nest(kernel, options, target)
        return bool(parallel_loops(nest.body)), compile_object(emit_module(nest, target), target)

    return kernel_code(cache_key(kernel.signature[0], target, sorted(options.disable)), generate)


def _refuse_fallbacks(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node, External):
            origin = node.origins[0]
            raise FallbackError(
                f"{origin.operation} cannot be compiled: {node.reason}\n"
                f"  {origin.location}  {origin.code}\n"
                'Without the option "strict" it would run in the framework, between native kernels.'
            )
