"""The passes for a CPU, in order: `fuse`, then `loop_nest` and LLVM for each cluster."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace

from axloom import progress
from axloom.compiler.autoschedule import auto_schedule
from axloom.compiler.contraction.packing import (
    Packer,
    with_factors_made_in_panels,
    with_shared_panels,
)
from axloom.compiler.contraction.sharing import looking_up_in_panels, with_layers_in_panels
from axloom.compiler.contraction.words import (
    grouping_of,
    in_words,
    moving_words,
    with_subnormals_kept,
)
from axloom.compiler.fusion.clustering import Clustering, find_kernels
from axloom.compiler.fusion.parts import with_parts_in_place
from axloom.compiler.fusion.updates import scatters_elements, scatters_rows, with_large_copies_apart
from axloom.compiler.loops.compaction import compact
from axloom.compiler.loops.flat import recover_flat_indices
from axloom.compiler.loops.ir import LoopNest, Mark, after, loops_marked, parallel_loops
from axloom.compiler.loops.matrices import with_matrix_steps
from axloom.compiler.loops.owners import divide_among_owners, divide_elements
from axloom.compiler.loops.pieces import separate_pieces
from axloom.compiler.loops.threads import for_cpu
from axloom.compiler.loops.verify import verify_nest
from axloom.compiler.loops.versioning import (
    separate_interiors,
    separate_tails,
    without_idle_registers,
)
from axloom.compiler.precision.rounding import LayerPrecision, round_activations, round_layers
from axloom.compiler.schedule.lowering import lower
from axloom.compiler.schedule.phases import kernels_of, users_schedule
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.sorts import with_key_buffers
from axloom.compiler.simplify.axis_order import follow_argument_layouts
from axloom.compiler.simplify.canonical import canonicalize
from axloom.compiler.simplify.constants import Constants, fold_constants
from axloom.compiler.simplify.decoding import with_weights_decoded
from axloom.compiler.simplify.groups import with_groups_in_lanes
from axloom.compiler.simplify.integers import multiply_as_integers
from axloom.compiler.simplify.key_chunks import with_keys_in_chunks
from axloom.compiler.simplify.layouts import choose_layouts
from axloom.compiler.simplify.masks import with_hidden_keys_skipped
from axloom.compiler.simplify.padding import (
    with_padding_multiplied,
    with_short_rows_transposed_first,
)
from axloom.compiler.simplify.recomputation import with_recomputation_pinned
from axloom.compiler.simplify.scans import with_scans_rounded
from axloom.compiler.simplify.signs import match_signs
from axloom.compiler.simplify.slices import with_only_read_parts
from axloom.compiler.simplify.winograd import with_winograd
from axloom.compiler.specialisation import at_short_sizes
from axloom.errors import InvalidIRError, ScheduleError
from axloom.hardware import Target
from axloom.ir import axes, index
from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Graph
from axloom.ir.index import Symbol
from axloom.ir.kernel import Cluster, Kernel, clusters_in
from axloom.options import Options
from axloom.runtime.cache import cache_key
from axloom.runtime.cpu.code import ObjectCode, background, keep_code, known_code
from axloom.runtime.cpu.llvm import compile_object
from axloom.runtime.program import EntryPoint
from axloom.targets.assembly import assemble
from axloom.targets.cpu.emitter import emit_module, example_scratch_bytes

_lowered: weakref.WeakKeyDictionary[Cluster, LoopNest] = weakref.WeakKeyDictionary()
"""The nests that `with_report_details` has made, so that `explain` does not make them twice."""


def fuse(graph: Graph, options: Options, target: Target, record: bool) -> Clustering:
    graph = with_hidden_keys_skipped(canonicalize(graph)) if graph.is_step else canonicalize(graph)
    graph, layers = multiply_as_integers(with_only_read_parts(graph)), tuple[LayerPrecision, ...]()
    if options.precision != "float32":
        rounded = round_layers(graph, options.precision)
        graph, layers = round_activations(rounded.graph, target), rounded.layers
    graph = match_signs(with_subnormals_kept(with_padding_multiplied(graph)), target)
    graph, constants = fold_constants(graph) if graph.weights else (graph, None)
    graph = choose_layouts(graph, constants.tensors if constants else (), target)
    graph, filters = with_groups_in_lanes(graph, target), list[Tensor]()
    if "winograd" not in options.disable:
        # A dot-product instruction gains more, and could not take the transformed factors.
        has_words = functools.partial(grouping_of, target=target)
        graph, constants, filters = with_winograd(graph, constants, target, has_words)
    graph = with_scans_rounded(with_short_rows_transposed_first(graph))
    graph = with_recomputation_pinned(follow_argument_layouts(with_weights_decoded(graph)))
    graph = with_layers_in_panels(graph, constants.tensors) if constants else graph
    graph = graph if "fusion" in options.disable else with_keys_in_chunks(graph)
    clustering = find_kernels(graph, target, "fusion" not in options.disable, record)
    clustering = replace(clustering, layers=layers)
    clustering = (
        clustering if "fusion" in options.disable else with_parts_in_place(clustering, graph)
    )
    clustering = clustering.with_kernels(lambda kernel: with_large_copies_apart(kernel, target))
    # A user's schedule may take several kernels.
    clustering = clustering.with_kernels(lambda kernel: kernels_of(kernel, target))
    if packed := filters and with_factors_made_in_panels(clustering.steps, filters, target):
        clustering = clustering.with_clusters(lambda cluster: packed.get(cluster, cluster))
    if constants:
        clustering = _with_packed_weights(clustering, constants, graph.is_loaded, target)
    return clustering.with_kernels(lambda kernel: with_shared_panels(kernel, target))


def loop_nest(cluster: Cluster, options: Options, target: Target) -> LoopNest:
    cluster = moving_words(cluster)
    nest = _own_nest(replace(cluster, prelude=()), options, target)
    if cluster.prelude:
        earlier = [_own_nest(each, options, target) for each in cluster.prelude]
        nest = replace(after(earlier, nest), inputs=cluster.inputs, symbols=cluster.signature[1])
    verify_nest(nest)
    return nest


def _own_nest(cluster: Cluster, options: Options, target: Target) -> LoopNest:
    if scatters_rows(cluster, target):
        alone = _own_nest(cluster, options, replace(target, cores=1))
        if divided := divide_among_owners(alone, target.cores):
            return divided
    grouped, views = in_words(with_key_buffers(cluster, target), target)
    try:
        nest = lower(_schedule(grouped, options, target))
    except ScheduleError as error:  # A user's steps have been checked already.
        raise InvalidIRError(f"an automatic schedule is illegal: {error}") from error
    nest = for_cpu(recover_flat_indices(separate_pieces(nest)))
    nest = nest if "compaction" in options.disable else compact(nest)
    if scatters_elements(cluster, target):
        nest = divide_elements(nest, target.cores) or nest
    nest = separate_interiors(separate_tails(nest))
    if grouped is cluster:
        return without_idle_registers(nest, target)
    nest = with_matrix_steps(nest, target)
    nest = nest if loops_marked(nest.body, Mark.HOLD) else without_idle_registers(nest, target)
    nest = replace(nest, inputs=cluster.inputs, symbols=cluster.signature[1])
    return replace(nest, views=tuple(views.items()))


def _special_nest(
    cluster: Cluster, general: LoopNest, options: Options, target: Target
) -> tuple[dict[Symbol, int], LoopNest] | None:
    if (special := at_short_sizes(cluster)) is None:
        return None
    nest = loop_nest(special.cluster, options, target)
    if bool(parallel_loops(nest.body)) != bool(parallel_loops(general.body)):
        return None  # The launcher gives both the same threads.
    return special.sizes, replace(nest, inputs=special.inputs, symbols=general.symbols)


def _schedule(cluster: Cluster, options: Options, target: Target) -> Schedule:
    if cluster.phase_of or cluster.steps is not None:
        return users_schedule(cluster, target)
    schedule = Schedule(cluster)
    auto_schedule(schedule, target, inlining="inlining" not in options.disable)
    return schedule


def generate(
    graph: Graph, steps: Sequence[Kernel | External], options: Options, target: Target
) -> EntryPoint:
    clusters = clusters_in(steps)
    code = code_for([*clusters, *(each.undo for each in clusters if each.undo)], options, target)
    return assemble(graph, steps, code, outline(steps))


def code_for(
    clusters: Iterable[Cluster], options: Options, target: Target
) -> dict[Cluster, ObjectCode]:
    """LLVM compiles one nest while the next is scheduled."""
    keys = {cluster: _key(cluster, options, target) for cluster in clusters}
    distinct = {key: cluster for cluster, key in keys.items()}
    code = {key: known for key in distinct if (known := known_code(key))}
    missing = {key: cluster for key, cluster in distinct.items() if key not in code}
    with background(is_worth_it=len(missing) > 1 and target.cores > 1) as start:
        pending = []
        for number, (key, cluster) in enumerate(missing.items(), 1):
            progress.step(f"kernel {number} of {len(missing)}")
            nest = _lowered.pop(cluster, None) or loop_nest(cluster, options, target)
            source = emit_module(nest, target, _special_nest(cluster, nest, options, target))
            job = functools.partial(compile_object, source, target)
            pending.append((key, bool(parallel_loops(nest.body)), start(job)))
        for key, is_parallel, image in pending:
            code[key] = keep_code(ObjectCode(key, is_parallel, image()))
    # These caches are keyed on this compilation's loops and tensors, which no later one has.
    for value in (*vars(index).values(), *vars(axes).values()):
        if hasattr(value, "cache_clear"):
            value.cache_clear()
    return {cluster: code[key] for cluster, key in keys.items()}


def outline(steps: Sequence[Kernel | External]) -> str:
    """A digest of what the nests compute and share. Their threads follow the sizes at run time."""
    return cache_key(sorted(cluster.signature[0] for cluster in clusters_in(steps)))


def with_report_details(
    graph: Graph, clustering: Clustering, options: Options, target: Target
) -> Clustering:
    """Adds each nest's scratch memory, at the example sizes."""
    keys = {each: _key(each, options, target) for each in clusters_in(clustering.steps)}
    distinct = {key: each for each, key in keys.items()}
    _lowered.update((each, loop_nest(each, options, target)) for each in distinct.values())
    held = {key: example_scratch_bytes(_lowered[each]) for key, each in distinct.items()}
    return replace(clustering, scratch_bytes={c: held[k] for c, k in keys.items()})


def _with_packed_weights(
    clustering: Clustering, constants: Constants, is_loaded: bool, target: Target
) -> Clustering:
    packer = Packer(target)
    pack = functools.partial(packer.pack_weights, constants=constants.tensors)
    clustering = clustering.with_clusters(pack)
    if is_loaded:  # Any other model keeps its own table, which is quicker to read.
        clustering = clustering.with_clusters(lambda c: looking_up_in_panels(c, packer.places))
    read = (tensor.storage for tensor in clustering.inputs)
    once = constants.graph_for(read, packer.nodes)
    return replace(clustering, constants=once, places=packer.places)


def _key(cluster: Cluster, options: Options, target: Target) -> str:
    text, symbols = cluster.signature
    return cache_key(text, [symbol.hint for symbol in symbols], target, sorted(options.disable))
