"""The passes for a GPU, in order: `fuse`, then `loop_nest` and CUDA C for each cluster."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from axloom.compiler.fusion.clustering import Clustering, find_kernels
from axloom.compiler.fusion.updates import copy_then_updates
from axloom.compiler.loops.compaction import compact, drop_axes
from axloom.compiler.loops.flat import recover_flat_indices
from axloom.compiler.loops.ir import LoopNest, is_collective
from axloom.compiler.loops.threads import Threads, bind_threads, synchronize_threads
from axloom.compiler.loops.verify import verify_nest
from axloom.compiler.loops.versioning import separate_tails
from axloom.compiler.loops.widening import widen_accesses
from axloom.compiler.schedule.gpu.scheduler import gpu_schedule
from axloom.compiler.schedule.lowering import lower
from axloom.compiler.simplify.canonical import canonicalize
from axloom.compiler.simplify.constants import fold_constants
from axloom.errors import AxloomError, InvalidIRError, ScheduleError
from axloom.hardware import Gpu, GpuLaunch
from axloom.ir.graph import External, Graph, Scatter, Sort
from axloom.ir.index import size_value
from axloom.ir.kernel import Cluster, Kernel
from axloom.ir.regions import without_schedules
from axloom.options import Options
from axloom.runtime.cuda.launch import CudaKernel, DeviceFunction, function_sizes
from axloom.runtime.program import EntryPoint, KernelLaunch
from axloom.targets.assembly import assemble
from axloom.targets.cuda.emitter import emit_function
from axloom.targets.cuda.kernel import MOST_WORDS, cuda_kernel, table_words

_REMEMBERED = 1024
_functions: OrderedDict[object, DeviceFunction] = OrderedDict()


def fuse(graph: Graph, options: Options, target: Gpu, record: bool) -> Clustering:
    """There is no choice of layouts, since convolutions are library calls."""
    graph = without_schedules(graph)  # A user's schedule is written for a CPU's loops.
    graph = canonicalize(graph)
    if sort := next((node for node in graph.nodes if isinstance(node, Sort)), None):
        raise AxloomError(f"on a GPU, only PyTorch can sort:\n{sort.origins[0].quoted}")
    graph, constants = fold_constants(graph) if graph.weights else (graph, None)
    clustering = find_kernels(graph, target, "fusion" not in options.disable, record)
    clustering = clustering.with_kernels(lambda kernel: _launches_of(kernel, options, target))
    once = constants.graph_for(clustering.inputs, ()) if constants else None
    return replace(clustering, constants=once)


def loop_nest(cluster: Cluster, options: Options, target: Gpu) -> tuple[LoopNest, Threads]:
    try:
        schedule, threads = gpu_schedule(cluster, target, "inlining" not in options.disable)
        nest = lower(schedule, windows=False)  # A thread loop keeps the extent of its block.
    except ScheduleError as error:
        raise InvalidIRError(f"an automatic schedule is illegal: {error}") from error
    nest = replace(recover_flat_indices(nest), inputs=cluster.inputs, symbols=cluster.signature[1])
    # The schedulers read no output, and give each of its elements to one thread.
    nest = synchronize_threads(bind_threads(nest, threads), outputs_may_race=False)
    # Even without compaction, no thread holds the other threads' slices of a temporary.
    nest = drop_axes(nest) if "compaction" in options.disable else compact(nest)
    nest = replace(nest, lifetimes=())
    # Threads that wait for each other must all run the same version of a tile.
    nest = widen_accesses(nest if is_collective(nest.body) else separate_tails(nest))
    verify_nest(nest)
    return nest, threads


def generate(
    graph: Graph, steps: Sequence[Kernel | External], options: Options, target: Gpu
) -> EntryPoint:
    code: dict[Cluster | Kernel, object] = {}
    distinct: dict[tuple[DeviceFunction, ...], CudaKernel] = {}
    for kernel in (step for step in steps if isinstance(step, Kernel)):
        functions = tuple(_function(cluster, options, target) for cluster in kernel.clusters)
        if functions not in distinct:
            operations = dict.fromkeys(origin.operation for origin in kernel.clusters[0].origins)
            distinct[functions] = cuda_kernel(operations, functions)
        code.update(zip(kernel.clusters, functions))
        code[kernel] = distinct[functions]
    return assemble(graph, steps, code)


def outline(steps: Sequence[Kernel | External]) -> str:
    """No plan stands in for another, since the shape of a block follows the sizes."""
    return ""


def with_report_details(
    graph: Graph, clustering: Clustering, options: Options, target: Gpu
) -> Clustering:
    """Adds each kernel's launch shape and source, at the example sizes."""
    examples, launches = {symbol: symbol.hint for symbol in graph.symbols}, {}
    entry = generate(graph, clustering.steps, options, target)
    for kernel, step in zip(clustering.steps, entry.steps):
        if isinstance(kernel, Kernel) and isinstance(step, KernelLaunch):
            sizes, code = function_sizes(step, examples), step.code
            blocks = sum(size_value(n.code.blocks, own) for n, own in zip(step.nests, sizes))
            launches[kernel] = GpuLaunch(blocks, code.threads, code.shared_bytes, code.text)
    return replace(clustering, launches=launches)


def _function(cluster: Cluster, options: Options, target: Gpu) -> DeviceFunction:
    """Clusters that print alike share a function, so twelve layers are scheduled as one."""
    text, symbols = cluster.signature
    written = {tensor.storage for tensor in cluster.outputs}
    homes = [tensor.storage for tensor in cluster.arguments]
    aliases = tuple(homes.index(home) for home in homes if home in written)
    key = text, tuple(symbol.hint for symbol in symbols), aliases, target, options.disable
    if key not in _functions:
        function = emit_function(*loop_nest(cluster, options, target), target)
        skips = isinstance(cluster.nodes[-1], Scatter) and cluster.can_raise
        _functions[key] = replace(function, skips_bad_indices=skips)
        if len(_functions) > _REMEMBERED:
            _functions.popitem(last=False)
    _functions.move_to_end(key)
    return _functions[key]


def _launches_of(kernel: Kernel, options: Options, target: Gpu) -> list[Kernel]:
    """Split a kernel so that each launch has one block size, and arguments that fit its table."""
    parts = [copy_then_updates(cluster) for cluster in kernel.clusters]
    launches: list[list[Cluster]] = []
    for wave in ([own[0] for own in parts], [c for own in parts for c in own[1:]]):
        by_threads: dict[int, dict[DeviceFunction, list[Cluster]]] = defaultdict(dict)
        for cluster in wave:
            function = _function(cluster, options, target)
            by_threads[function.threads].setdefault(function, []).append(cluster)
        for alike in by_threads.values():
            words = MOST_WORDS
            for function, cluster in ((f, c) for f, clusters in alike.items() for c in clusters):
                if (words := words + table_words(function)) > MOST_WORDS:
                    launches.append([])
                    words = table_words(function)
                launches[-1].append(cluster)
    return [Kernel(tuple(clusters)) for clusters in launches]
