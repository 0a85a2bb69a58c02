"""The whole compiler.

Graph -> shard -> simplify -> fuse -> schedule, inline -> Loops -> compact -> LLVM -> Executable
                                                                           -> CUDA -> Executable
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from axloom.backends import gpu as gpu_pipeline
from axloom.diagnosis.checks import with_checks
from axloom.diagnosis.recovery import Recovery
from axloom.diagnosis.reproducer import graph_script
from axloom.errors import FallbackError, InvalidIRError, ScheduleError
from axloom.fusion.clustering import Clustering, find_kernels
from axloom.ir.copying import without_schedules
from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Graph
from axloom.ir.kernel import Cluster, Kernel
from axloom.loops.bindings import without_bindings
from axloom.loops.compaction import compact
from axloom.loops.cpu import for_cpu
from axloom.loops.interiors import separate_interiors
from axloom.loops.ir import LoopNest, after, parallel_loops
from axloom.loops.tails import separate_tails
from axloom.loops.verify import verify_nest
from axloom.options import Options
from axloom.runtime.cache import cache_key
from axloom.runtime.compilation_lock import compilation_lock
from axloom.runtime.cpu.background import background
from axloom.runtime.cpu.code import KernelCode, known_code, new_code
from axloom.runtime.cpu.executable import Executable
from axloom.runtime.cpu.plan import Segment, segments
from axloom.runtime.cuda.executable import GpuExecutable
from axloom.runtime.cuda.host import GpuHost
from axloom.runtime.frozen import FrozenValues
from axloom.runtime.garbage import without_collections
from axloom.runtime.host import Host
from axloom.runtime.replanning import Replanning
from axloom.runtime.runner import Runner
from axloom.runtime.stopwatch import Stopwatch
from axloom.schedule.automatic.panels import Packer
from axloom.schedule.automatic.scheduler import auto_schedule
from axloom.schedule.lowering.nests import lower
from axloom.schedule.manual.scripted import kernels_of, users_schedule
from axloom.schedule.schedule import Schedule
from axloom.sharding.partition import Partition, Request, partition
from axloom.sharding.simulation import Simulation
from axloom.simplify.canonical import canonicalize
from axloom.simplify.constants import Constants, fold_constants
from axloom.simplify.layouts import choose_layouts
from axloom.targets.cpu.emitter import emit_module
from axloom.targets.cpu.machines import host_target
from axloom.targets.cpu.native import compile_object
from axloom.targets.cpu.scratch import example_scratch_bytes
from axloom.targets.cuda.program import Program
from axloom.targets.description import Gpu, Target


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """Passes make many objects and few cycles, and each collection walks the whole graph again."""
    with compilation_lock, without_collections():
        yield


def compile_graph(graph: Graph, options: Options, host: Host) -> Runner | Replanning:
    return compile_for(graph, options, _target(host), host)


@_compiling()
def shard(request: Request) -> Partition:
    """Divide a graph over a mesh. `sharding.programs` then gives each device a graph of its own."""
    if request.strict:
        _refuse_fallbacks(request.graph)
    return partition(request)


def compile_for_device(graph: Graph, options: Options, host: Host) -> Runner | Replanning:
    """Its collectives are host calls, which `strict` allows."""
    return compile_graph(graph, replace(options, strict=False), host)


def simulation(divided: Partition, options: Options, host: Host) -> Simulation:
    return Simulation(divided, lambda graph: compile_for_device(graph, options, host), host)


def compile_for(graph: Graph, options: Options, target: Target, host: Host) -> Runner | Replanning:
    first = _executable(graph, fuse(graph, options, target), options, target, host)
    recovery = Recovery(options, "A plan made for smaller sizes runs instead.")

    def planned_anew(previous: Runner) -> Runner:
        clustering = fuse(graph, options, target)
        # The shape of a GPU's blocks follows the sizes too.
        if not isinstance(target, Gpu) and _outline(clustering.steps) == _outline(previous.steps):
            return previous
        return _executable(graph, clustering, options, target, host)

    def replan(previous: Runner) -> Runner:
        script = functools.partial(graph_script, graph, options, target)
        return recovery.attempt(lambda: planned_anew(previous), script) or previous

    return Replanning(graph.symbols, first, replan) if graph.symbols else first


def reproducer(graph: Graph, options: Options, host: Host) -> str:
    """A script that does what `compile_graph` does."""
    return graph_script(graph, options, _target(host))


def compile_and_record(
    graph: Graph, options: Options, host: Host, stopwatch: Stopwatch | None = None
) -> tuple[Runner, Clustering]:
    """For the example sizes, keeping what `explain` shows."""
    target = _target(host)
    clustering = fuse(graph, options, target, record=True)
    unchecked = replace(options, verify=False)
    executable = _executable(graph, clustering, unchecked, target, host, stopwatch)
    if isinstance(target, Gpu):
        return executable, gpu_pipeline.with_launches(clustering, options, target)
    kernels = (step for step in clustering.steps if isinstance(step, Kernel))
    keys = {each: _key(each, options, target) for kernel in kernels for each in kernel.clusters}
    distinct = {key: each for each, key in keys.items()}
    held = {k: example_scratch_bytes(loop_nest(c, options, target)) for k, c in distinct.items()}
    return executable, replace(clustering, scratch_bytes={c: held[k] for c, k in keys.items()})


@_compiling()
def programs_for(graph: Graph, options: Options, target: Gpu) -> dict[Kernel, Program]:
    """The CUDA source of each kernel, which takes no GPU to make."""
    return gpu_pipeline.programs(fuse(graph, options, target).steps, options, target)


@_compiling()
def record_for(graph: Graph, options: Options, target: Gpu) -> Clustering:
    """What `explain` shows for a GPU that need not be there."""
    return gpu_pipeline.with_launches(fuse(graph, options, target, record=True), options, target)


def _target(host: Host) -> Target:
    if isinstance(host, GpuHost):
        return host.device.target
    return host_target(host.threads() if host.openmp else 1)


def _outline(steps: Sequence[Kernel | External]) -> list[str]:
    """What each loop nest computes and shares. Tails follow the sizes at run time."""
    clusters = (c for step in steps if isinstance(step, Kernel) for c in step.clusters)
    return sorted(cluster.signature[0] for cluster in clusters)


@_compiling()
def _executable(
    graph: Graph,
    clustering: Clustering,
    options: Options,
    target: Target,
    host: Host,
    stopwatch: Stopwatch | None = None,
) -> Runner:
    frozen = None
    if (constants := clustering.constants) and constants.outputs:
        compute = compile_for(constants, options, target, host.for_constants())
        frozen = FrozenValues(compute, list(map(graph.inputs.index, constants.inputs)), host)
        graph = replace(graph, inputs=(*graph.inputs, *constants.outputs))
    steps = with_checks(graph, clustering.steps, host) if options.verify else clustering.steps
    if isinstance(host, GpuHost):
        programs = gpu_pipeline.programs(steps, options, host.device.target)
        return GpuExecutable(graph, steps, programs, host, stopwatch, frozen)
    plan = segments(steps)
    clusters = (each for step in plan if isinstance(step, Segment) for each in step.clusters)
    code = _code(clusters, options, target)
    return Executable(graph, plan, code, host, stopwatch, frozen)


@_compiling()
def fuse(graph: Graph, options: Options, target: Target, record: bool = False) -> Clustering:
    if options.strict:
        _refuse_fallbacks(graph)
    if isinstance(target, Gpu):
        return _fuse_for_gpu(graph, options, target, record)
    graph, constants = canonicalize(graph), None
    if graph.weights:
        graph, constants = fold_constants(graph)
    graph = choose_layouts(graph, constants.tensors if constants else (), target)
    clustering = find_kernels(graph, target, "fusion" not in options.disable, record)
    clustering = clustering.with_kernels(lambda kernel: kernels_of(kernel, target))
    return _with_panels(clustering, constants, target) if constants else clustering


def _fuse_for_gpu(graph: Graph, options: Options, target: Gpu, record: bool) -> Clustering:
    graph, constants = canonicalize(without_schedules(graph)), None
    if graph.weights:
        graph, constants = fold_constants(graph)
    clustering = find_kernels(graph, target, "fusion" not in options.disable, record)
    clustering = clustering.with_kernels(lambda k: gpu_pipeline.launches_of(k, options, target))
    if not constants:
        return clustering
    return replace(clustering, constants=constants.graph_for(_read_by(clustering), ()))


def _read_by(clustering: Clustering) -> list[Tensor]:
    kernels = (step for step in clustering.steps if isinstance(step, Kernel))
    return [tensor for kernel in kernels for each in kernel.clusters for tensor in each.inputs]


def _with_panels(clustering: Clustering, constants: Constants, target: Target) -> Clustering:
    pack = Packer(constants.tensors, target)
    clustering = clustering.with_kernels(
        lambda kernel: [replace(kernel, independent=tuple(map(pack, kernel.independent)))]
    )
    return replace(clustering, constants=constants.graph_for(_read_by(clustering), pack.nodes))


@_compiling()
def code_for(clustering: Clustering, options: Options, target: Target) -> dict[Cluster, KernelCode]:
    kernels = (step for step in clustering.steps if isinstance(step, Kernel))
    return _code((each for kernel in kernels for each in kernel.clusters), options, target)


def loop_nest(cluster: Cluster, options: Options, target: Target) -> LoopNest:
    nest = _own_nest(replace(cluster, prelude=()), options, target)
    if cluster.prelude:
        earlier = [_own_nest(each, options, target) for each in cluster.prelude]
        nest = replace(after(earlier, nest), inputs=cluster.inputs, symbols=cluster.signature[1])
    verify_nest(nest)
    return nest


def _own_nest(cluster: Cluster, options: Options, target: Target) -> LoopNest:
    try:
        nest = for_cpu(lower(_schedule(cluster, options, target)))
    except ScheduleError as error:  # A user's steps have been checked already.
        raise InvalidIRError(f"an automatic schedule is illegal: {error}") from error
    nest = without_bindings(nest) if "compaction" in options.disable else compact(nest)
    return separate_interiors(separate_tails(nest))


def _schedule(cluster: Cluster, options: Options, target: Target) -> Schedule:
    if cluster.phase_of or cluster.steps is not None:
        return users_schedule(cluster, target)
    schedule = Schedule(cluster)
    auto_schedule(schedule, target, inlining="inlining" not in options.disable)
    return schedule


def _code(
    clusters: Iterable[Cluster], options: Options, target: Target
) -> dict[Cluster, KernelCode]:
    """LLVM works on one kernel while the next is scheduled."""
    keys = {cluster: _key(cluster, options, target) for cluster in clusters}
    distinct = {key: cluster for cluster, key in keys.items()}
    code = {key: known for key in distinct if (known := known_code(key))}
    missing = {key: cluster for key, cluster in distinct.items() if key not in code}
    with background(is_worth_it=len(missing) > 1 and target.cores > 1) as start:
        pending = []
        for key, cluster in missing.items():
            nest = loop_nest(cluster, options, target)
            job = functools.partial(compile_object, emit_module(nest, target), target)
            pending.append((key, bool(parallel_loops(nest.body)), start(job)))
        code.update((key, new_code(key, is_parallel, done())) for key, is_parallel, done in pending)
    return {cluster: code[key] for cluster, key in keys.items()}


def _key(cluster: Cluster, options: Options, target: Target) -> str:
    text, symbols = cluster.signature
    return cache_key(text, [symbol.hint for symbol in symbols], target, sorted(options.disable))


def _refuse_fallbacks(graph: Graph) -> None:
    for node in graph.nodes:
        if isinstance(node, External) and not node.is_library:
            origin = node.origins[0]
            raise FallbackError(
                f"{origin.operation} cannot be compiled: {node.reason}\n"
                f"  {origin.location}  {origin.code}\n"
                'Without the option "strict" it would run uncompiled, between native kernels. '
                "Otherwise, move it out of the compiled code."
            )
