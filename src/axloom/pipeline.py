"""The whole compiler. Each target's `passes.py` has the steps that differ between them.

Graph -> shard -> simplify -> fuse -> schedule, inline -> Loops -> compact -> LLVM -> Executable
                                                                           -> CUDA -> Executable
"""

from __future__ import annotations

from dataclasses import replace

from axloom.compiler.fusion.clustering import Clustering, find_kernels
from axloom.compiler.simplify.canonical import canonicalize
from axloom.compiler.simplify.constants import fold_constants
from axloom.diagnosis.checks import with_checks
from axloom.diagnosis.recovery import Recovery, refuse_fallbacks
from axloom.diagnosis.reproducer import graph_script
from axloom.hardware import Target
from axloom.ir.graph import Graph
from axloom.options import Options
from axloom.runtime.compilation_lock import compiling
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cuda.host import GpuHost
from axloom.runtime.frozen import FrozenValues
from axloom.runtime.host import Host
from axloom.runtime.replanning import Replanning
from axloom.runtime.runner import Runner
from axloom.runtime.stopwatch import Stopwatch
from axloom.sharding.partition import Partition, Request, partition
from axloom.sharding.simulation import Simulation
from axloom.targets.choice import backend_for


@compiling()
def shard(request: Request) -> Partition:
    """Divide a graph over a mesh. `sharding.programs` then gives each device a graph of its own."""
    if request.strict:
        refuse_fallbacks(request.graph)
    return partition(request)


@compiling()
def fuse(graph: Graph, options: Options, target: Target, record: bool = False) -> Clustering:
    """Simplify a graph, and group its operations into kernels."""
    if options.strict:
        refuse_fallbacks(graph)
    backend = backend_for(target)
    graph = canonicalize(backend.accepted(graph))
    graph, constants = fold_constants(graph) if graph.weights else (graph, None)
    graph = backend.laid_out(graph, constants, target)
    clustering = find_kernels(graph, target, "fusion" not in options.disable, record)
    return backend.as_launched(clustering, constants, options, target)


@compiling()
def generate(
    graph: Graph,
    clustering: Clustering,
    options: Options,
    target: Target,
    host: Host,
    stopwatch: Stopwatch | None = None,
) -> Runner:
    """Schedule each kernel, lower it to loops and machine code, and join them up."""
    frozen = None
    if (constants := clustering.constants) and constants.outputs:
        compute = compile_for(constants, options, target, host.for_constants())
        frozen = FrozenValues(compute, list(map(graph.inputs.index, constants.inputs)), host)
        graph = replace(graph, inputs=(*graph.inputs, *constants.outputs))
    steps = with_checks(graph, clustering.steps, host) if options.verify else clustering.steps
    return backend_for(target).executable(graph, steps, options, target, host, stopwatch, frozen)


def compile_for(graph: Graph, options: Options, target: Target, host: Host) -> Runner | Replanning:
    first = generate(graph, fuse(graph, options, target), options, target, host)
    recovery = Recovery(options, "A plan made for smaller sizes runs instead.")

    def planned_anew(previous: Runner) -> Runner:
        clustering = fuse(graph, options, target)
        if backend_for(target).runs_alike(clustering.steps, previous.steps):
            return previous
        return generate(graph, clustering, options, target, host)

    def replan(previous: Runner) -> Runner:
        job = graph, options, target
        plan = recovery.attempt(lambda: planned_anew(previous), lambda: graph_script(*job))
        return plan or previous

    return Replanning(graph.symbols, first, replan) if graph.symbols else first


def compile_graph(graph: Graph, options: Options, host: Host) -> Runner | Replanning:
    return compile_for(graph, options, target_of(host), host)


def reproducer(graph: Graph, options: Options, host: Host) -> str:
    """A script that does what `compile_graph` does."""
    return graph_script(graph, options, target_of(host))


def target_of(host: Host) -> Target:
    if isinstance(host, GpuHost):
        return host.device.target
    return host_target(host.threads() if host.openmp else 1)


def compile_for_device(graph: Graph, options: Options, host: Host) -> Runner | Replanning:
    """For one device of a mesh. Its collectives are host calls, which `strict` allows."""
    return compile_graph(graph, replace(options, strict=False), host)


def simulation(divided: Partition, options: Options, host: Host) -> Simulation:
    return Simulation(divided, lambda graph: compile_for_device(graph, options, host), host)


def compile_and_record(
    graph: Graph, options: Options, host: Host, stopwatch: Stopwatch | None = None
) -> tuple[Runner, Clustering]:
    """For the example sizes, keeping what `explain` shows."""
    target = target_of(host)
    clustering = record_for(graph, options, target)
    unchecked = replace(options, verify=False)
    return generate(graph, clustering, unchecked, target, host, stopwatch), clustering


@compiling()
def record_for(graph: Graph, options: Options, target: Target) -> Clustering:
    """What `explain` shows. The target need not be there."""
    return backend_for(target).described(fuse(graph, options, target, record=True), options, target)
