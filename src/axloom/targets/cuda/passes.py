"""A GPU's steps.

Cluster -> schedule, inline -> Loops -> bind threads, share, compact, widen -> CUDA C -> Program
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from axloom.compiler.fusion.clustering import Clustering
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
from axloom.compiler.simplify.constants import Constants
from axloom.errors import InvalidIRError, ScheduleError
from axloom.hardware import Gpu, GpuLaunch
from axloom.ir.graph import External, Graph
from axloom.ir.index import size_value
from axloom.ir.kernel import Cluster, Kernel
from axloom.ir.regions import without_schedules
from axloom.options import Options
from axloom.runtime.compilation_lock import compiling
from axloom.runtime.cuda.executable import GpuExecutable
from axloom.runtime.cuda.host import GpuHost
from axloom.runtime.cuda.launch import own_sizes
from axloom.runtime.frozen import FrozenValues
from axloom.runtime.runner import Runner
from axloom.runtime.stopwatch import Stopwatch
from axloom.targets.cuda.emitter import DeviceFunction, emit_function
from axloom.targets.cuda.program import MOST_WORDS, Program, kernel_name, table_words

_REMEMBERED = 1024
_functions: OrderedDict[object, DeviceFunction] = OrderedDict()


def accepted(graph: Graph) -> Graph:
    """A user's schedule is written for a CPU's loops."""
    return without_schedules(graph)


def laid_out(graph: Graph, constants: Constants | None, target: Gpu) -> Graph:
    """The front end has chosen already, since convolutions are library calls."""
    return graph


def as_launched(
    clustering: Clustering, constants: Constants | None, options: Options, target: Gpu
) -> Clustering:
    clustering = clustering.with_kernels(lambda kernel: _launches_of(kernel, options, target))
    if not constants:
        return clustering
    return replace(clustering, constants=constants.graph_for(clustering.inputs, ()))


def executable(
    graph: Graph,
    steps: Sequence[Kernel | External],
    options: Options,
    target: Gpu,
    host: GpuHost,
    stopwatch: Stopwatch | None,
    frozen: FrozenValues | None,
) -> Runner:
    return GpuExecutable(graph, steps, programs(steps, options, target), host, stopwatch, frozen)


def runs_alike(steps: Sequence[Kernel | External], earlier: Sequence[Kernel | External]) -> bool:
    """The shape of a block follows the sizes too."""
    return False


def described(clustering: Clustering, options: Options, target: Gpu) -> Clustering:
    def launch(kernel: Kernel, program: Program) -> GpuLaunch:
        examples = {s: s.hint for cluster in kernel.clusters for s in cluster.signature[1]}
        sizes = own_sizes(kernel, program, examples)
        blocks = sum(size_value(f.blocks, own) for f, own in zip(program.functions, sizes))
        return GpuLaunch(blocks, program.threads, program.shared_bytes, program.text)

    made = programs(clustering.steps, options, target)
    return replace(clustering, launches={kernel: launch(kernel, p) for kernel, p in made.items()})


def loop_nest(cluster: Cluster, options: Options, target: Gpu) -> tuple[LoopNest, Threads]:
    try:
        schedule, threads = gpu_schedule(cluster, target, "inlining" not in options.disable)
        nest = lower(schedule, windows=False)  # A thread loop keeps the extent of its block.
        nest = replace(
            recover_flat_indices(nest), inputs=cluster.inputs, symbols=cluster.signature[1]
        )
    except ScheduleError as error:
        raise InvalidIRError(f"an automatic schedule is illegal: {error}") from error
    # The schedulers read no output, and give each of its elements to one thread.
    nest = synchronize_threads(bind_threads(nest, threads), outputs_may_race=False)
    # Even without compaction, no thread holds the other threads' slices of a temporary.
    nest = drop_axes(nest) if "compaction" in options.disable else compact(nest)
    nest = replace(nest, lifetimes=())
    # Threads that wait for each other must all run the same version of a tile.
    nest = widen_accesses(nest if is_collective(nest.body) else separate_tails(nest))
    verify_nest(nest)
    return nest, threads


def device_function(cluster: Cluster, options: Options, target: Gpu) -> DeviceFunction:
    """Clusters that print alike share one, so twelve layers are scheduled as one."""
    text, symbols = cluster.signature
    written = {tensor.storage for tensor in cluster.outputs}
    homes = [tensor.storage for tensor in cluster.arguments]
    aliases = tuple(homes.index(home) for home in homes if home in written)
    key = text, tuple(symbol.hint for symbol in symbols), aliases, target, options.disable
    if key not in _functions:
        _functions[key] = emit_function(*loop_nest(cluster, options, target), target)
        if len(_functions) > _REMEMBERED:
            _functions.popitem(last=False)
    _functions.move_to_end(key)
    return _functions[key]


@compiling()
def programs(
    steps: Sequence[Kernel | External], options: Options, target: Gpu
) -> dict[Kernel, Program]:
    distinct: dict[tuple[DeviceFunction, ...], Program] = {}

    def program(kernel: Kernel) -> Program:
        functions = tuple(device_function(each, options, target) for each in kernel.clusters)
        if functions not in distinct:
            operations = dict.fromkeys(origin.operation for origin in kernel.clusters[0].origins)
            distinct[functions] = Program(kernel_name(list(operations)), functions)
        return distinct[functions]

    return {step: program(step) for step in steps if isinstance(step, Kernel)}


def _launches_of(kernel: Kernel, options: Options, target: Gpu) -> list[Kernel]:
    """The nests of one launch have blocks of one size, and arguments that fit one table."""
    parts = [copy_then_updates(cluster) for cluster in kernel.clusters]
    launches: list[list[Cluster]] = []
    for wave in ([own[0] for own in parts], [c for own in parts for c in own[1:]]):
        by_threads: dict[int, dict[DeviceFunction, list[Cluster]]] = defaultdict(dict)
        for cluster in wave:
            function = device_function(cluster, options, target)
            by_threads[function.threads].setdefault(function, []).append(cluster)
        for alike in by_threads.values():
            words = MOST_WORDS
            for function, cluster in ((f, c) for f, clusters in alike.items() for c in clusters):
                if (words := words + table_words(function)) > MOST_WORDS:
                    launches.append([])
                    words = table_words(function)
                launches[-1].append(cluster)
    return [Kernel(tuple(clusters)) for clusters in launches]
