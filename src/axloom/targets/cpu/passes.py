"""The CPU's steps.

Cluster -> schedule, inline -> Loops -> compact, separate tails -> LLVM IR -> machine code
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace

from axloom.compiler.autoschedule import auto_schedule
from axloom.compiler.contraction.packing import Packer
from axloom.compiler.fusion.clustering import Clustering
from axloom.compiler.loops.compaction import compact
from axloom.compiler.loops.flat import recover_flat_indices
from axloom.compiler.loops.ir import LoopNest, after, parallel_loops
from axloom.compiler.loops.threads import for_cpu
from axloom.compiler.loops.verify import verify_nest
from axloom.compiler.loops.versioning import separate_interiors, separate_tails
from axloom.compiler.schedule.lowering import lower
from axloom.compiler.schedule.phases import kernels_of, users_schedule
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.simplify.constants import Constants
from axloom.compiler.simplify.layouts import choose_layouts
from axloom.errors import InvalidIRError, ScheduleError
from axloom.hardware import Target
from axloom.ir.graph import External, Graph
from axloom.ir.kernel import Cluster, Kernel, clusters_in
from axloom.options import Options
from axloom.runtime.cache import cache_key
from axloom.runtime.compilation_lock import compiling
from axloom.runtime.cpu.background import background
from axloom.runtime.cpu.code import KernelCode, known_code, new_code
from axloom.runtime.cpu.executable import Executable
from axloom.runtime.cpu.llvm import compile_object
from axloom.runtime.cpu.plan import segments
from axloom.runtime.frozen import FrozenValues
from axloom.runtime.garbage import clear_index_caches
from axloom.runtime.host import Host
from axloom.runtime.runner import Runner
from axloom.runtime.stopwatch import Stopwatch
from axloom.targets.cpu.emitter import emit_module, example_scratch_bytes

_lowered: weakref.WeakKeyDictionary[Cluster, LoopNest] = weakref.WeakKeyDictionary()
"""The nests that `described` has made, so that `explain` does not make them twice."""


def accepted(graph: Graph) -> Graph:
    return graph


def laid_out(graph: Graph, constants: Constants | None, target: Target) -> Graph:
    return choose_layouts(graph, constants.tensors if constants else (), target)


def as_launched(
    clustering: Clustering, constants: Constants | None, options: Options, target: Target
) -> Clustering:
    """A user's schedule may take several kernels, and frozen weights are packed in panels."""
    clustering = clustering.with_kernels(lambda kernel: kernels_of(kernel, target))
    if not constants:
        return clustering
    packer = Packer(target)
    pack = functools.partial(packer.pack_weights, constants=constants.tensors)
    clustering = clustering.with_kernels(
        lambda kernel: [replace(kernel, independent=tuple(map(pack, kernel.independent)))]
    )
    return replace(clustering, constants=constants.graph_for(clustering.inputs, packer.nodes))


def executable(
    graph: Graph,
    steps: Sequence[Kernel | External],
    options: Options,
    target: Target,
    host: Host,
    stopwatch: Stopwatch | None,
    frozen: FrozenValues | None,
) -> Runner:
    clusters = clusters_in(steps)
    code = code_for([*clusters, *(each.undo for each in clusters if each.undo)], options, target)
    return Executable(graph, segments(steps), code, host, stopwatch, frozen)


def runs_alike(steps: Sequence[Kernel | External], earlier: Sequence[Kernel | External]) -> bool:
    """Whether the loop nests compute and share the same. Tails follow the sizes at run time."""
    new, old = (sorted(c.signature[0] for c in clusters_in(each)) for each in (steps, earlier))
    return new == old


def described(clustering: Clustering, options: Options, target: Target) -> Clustering:
    keys = {each: _key(each, options, target) for each in clusters_in(clustering.steps)}
    distinct = {key: each for each, key in keys.items()}
    _lowered.update((each, loop_nest(each, options, target)) for each in distinct.values())
    held = {key: example_scratch_bytes(_lowered[each]) for key, each in distinct.items()}
    return replace(clustering, scratch_bytes={c: held[k] for c, k in keys.items()})


def loop_nest(cluster: Cluster, options: Options, target: Target) -> LoopNest:
    nest = _own_nest(replace(cluster, prelude=()), options, target)
    if cluster.prelude:
        earlier = [_own_nest(each, options, target) for each in cluster.prelude]
        nest = replace(after(earlier, nest), inputs=cluster.inputs, symbols=cluster.signature[1])
    verify_nest(nest)
    return nest


def _own_nest(cluster: Cluster, options: Options, target: Target) -> LoopNest:
    try:
        nest = for_cpu(recover_flat_indices(lower(_schedule(cluster, options, target))))
    except ScheduleError as error:  # A user's steps have been checked already.
        raise InvalidIRError(f"an automatic schedule is illegal: {error}") from error
    nest = nest if "compaction" in options.disable else compact(nest)
    return separate_interiors(separate_tails(nest))


def _schedule(cluster: Cluster, options: Options, target: Target) -> Schedule:
    if cluster.phase_of or cluster.steps is not None:
        return users_schedule(cluster, target)
    schedule = Schedule(cluster)
    auto_schedule(schedule, target, inlining="inlining" not in options.disable)
    return schedule


@compiling()
def code_for(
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
            nest = _lowered.pop(cluster, None) or loop_nest(cluster, options, target)
            job = functools.partial(compile_object, emit_module(nest, target), target)
            pending.append((key, bool(parallel_loops(nest.body)), start(job)))
        code.update((key, new_code(key, is_parallel, done())) for key, is_parallel, done in pending)
    clear_index_caches()
    return {cluster: code[key] for cluster, key in keys.items()}


def _key(cluster: Cluster, options: Options, target: Target) -> str:
    text, symbols = cluster.signature
    return cache_key(text, [symbol.hint for symbol in symbols], target, sorted(options.disable))
