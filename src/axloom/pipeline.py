"""The whole compiler, with the lists of passes in `targets/cpu/passes.py` and its CUDA twin.

Graph -> shard -> simplify -> fuse -> Clusters -> schedule, inline -> Loops -> compact -> code
      -> Program -> Runner
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from axloom import progress
from axloom.diagnosis.recovery import Recovery, graph_script, refuse_fallbacks
from axloom.hardware import Gpu, Target
from axloom.ir import codec
from axloom.ir.graph import Graph
from axloom.ir.index import Symbol
from axloom.options import Options
from axloom.runtime.cache import cache_key, found, keep
from axloom.runtime.compiling import compiling
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.runner import CpuRunner
from axloom.runtime.cuda.host import GpuHost
from axloom.runtime.cuda.runner import GpuRunner
from axloom.runtime.frozen import FrozenValues
from axloom.runtime.host import Host
from axloom.runtime.program import EntryPoint, Program, SizeValues
from axloom.runtime.replanning import GrowingPlans, LoadedProgram
from axloom.runtime.runner import Runner, Stopwatch

if TYPE_CHECKING:
    from axloom.compiler.fusion.clustering import Clustering
    from axloom.sharding.partition import Partition, Request
    from axloom.sharding.simulation import Simulation

# The passes are imported where they are used, since a program from the cache needs none of them.


class TargetPasses(Protocol):
    """What each target's `passes.py` defines."""

    fuse: Callable[..., Clustering]
    generate: Callable[..., EntryPoint]
    outline: Callable[..., str]
    with_report_details: Callable[..., Clustering]


def passes_for(target: Target) -> TargetPasses:
    if isinstance(target, Gpu):
        from axloom.targets.cuda import passes as gpu

        return gpu
    from axloom.targets.cpu import passes as cpu

    return cpu


def target_of(host: Host) -> Target:
    if isinstance(host, GpuHost):
        return host.device.target
    return host_target(host.threads() if host.openmp else 1)


@compiling()
def shard(request: Request) -> Partition:
    """Divide a graph over a mesh. `sharding.programs` then gives each device a graph of its own."""
    from axloom.sharding.search.revision import planned

    if request.strict:
        refuse_fallbacks(request.graph)
    return planned(request)


@compiling()
def fuse(graph: Graph, options: Options, target: Target, record: bool = False) -> Clustering:
    """Simplify a graph, and group its operations into kernels."""
    if options.strict:
        refuse_fallbacks(graph)
    progress.step("fusing")
    return passes_for(target).fuse(graph, options, target, record)


@compiling()
def generate(
    graph: Graph,
    clustering: Clustering,
    options: Options,
    target: Target,
    host: Host | None = None,
    fused_constants: Clustering | None = None,
) -> Program:
    """Schedule each cluster, and lower it to loops and code. The `verify` option needs `host`.

    A caller that has fused `clustering.constants` already passes the result.
    """

    def entry_point(graph: Graph, clustering: Clustering) -> EntryPoint:
        steps = list(clustering.steps)
        if options.verify and host:
            from axloom.diagnosis.checks import with_checks

            steps = with_checks(graph if options.precision == "float32" else None, steps, host)
        return passes_for(target).generate(graph, steps, options, target)

    call, constants = entry_point(graph, clustering), clustering.constants
    if not (constants and constants.outputs):
        return Program(target, call)
    once = fused_constants or fuse(constants, replace(options, precision="float32"), target)
    return Program(target, replace(call, state=constants.outputs), entry_point(constants, once))


def load(program: Program, host: Any, stopwatch: Stopwatch | None = None) -> Runner:
    runner, state = GpuRunner if isinstance(host, GpuHost) else CpuRunner, None
    if prepare := program.prepare:
        positions = list(map(program.call.inputs.index, prepare.inputs))
        state = FrozenValues(runner(prepare, host.for_constants()).run_once, positions, host)
    return runner(program.call, host, state, stopwatch)


def compile_graph(graph: Graph, options: Options, host: Host) -> LoadedProgram:
    program = _program(graph, options, target_of(host), host)
    assert program
    return _loaded(program, lambda: graph, options, host)


def stored(graph: Graph, options: Options, host: Host) -> bytes:
    """The graph and its program, for a front end's own cache. It may raise `codec.Unstorable`."""
    source = codec.dumps(graph).decode()
    program = _program(graph, options, target_of(host), host)
    return json.dumps([cache_key(), codec.encode((program, options)), source]).encode()


def restored(data: bytes, host: Host) -> LoadedProgram:
    """What `compile_graph` would give. The graph is decoded only if it must be compiled again."""
    compiler, encoded, source = json.loads(data)
    if compiler != cache_key():
        raise codec.Unstorable("it was compiled by another version of axloom")
    program, options = codec.decode(encoded)
    if program.target != target_of(host):
        return compile_graph(codec.loads(source), options, host)
    return _loaded(program, functools.partial(codec.loads, source), options, host)


def reproducer(graph: Graph, options: Options, host: Host) -> str:
    """A script that does what `compile_graph` does."""
    return graph_script(graph, options, target_of(host))


def compile_for_device(graph: Graph, options: Options, host: Host) -> LoadedProgram:
    """For one device of a mesh. Its collectives are host calls, which `strict` allows."""
    return compile_graph(graph, replace(options, strict=False), host)


def simulation(divided: Partition, options: Options, host: Host) -> Simulation:
    from axloom.sharding.simulation import Simulation

    return Simulation(divided, lambda graph: compile_for_device(graph, options, host), host)


def compile_and_record(
    graph: Graph, options: Options, host: Host, stopwatch: Stopwatch | None = None
) -> tuple[Runner, Clustering]:
    """Compile for the example sizes, keeping what `explain` shows."""
    clustering = record_for(graph, options, target := target_of(host))
    program = generate(graph, clustering, options, target)
    if stopwatch:
        stopwatch.subjects.update(zip(program.call.steps, clustering.steps, strict=True))
    return load(program, host, stopwatch), clustering


@compiling()
def record_for(graph: Graph, options: Options, target: Target) -> Clustering:
    """What `explain` shows. The target need not be present."""
    clustering = fuse(graph, options, target, record=True)
    return passes_for(target).with_report_details(graph, clustering, options, target)


@compiling()
def _program(
    graph: Graph, options: Options, target: Target, host: Host, unless_like: str = ""
) -> Program | None:
    """From the cache if possible. None if fusion gives the clusters that `unless_like` digests.

    No pass looks inside a host call, so the key leaves those out, and an entry refers to them and
    to the symbols by position.
    """
    given, key = [*graph.symbols, *(node.call for node in graph.externals)], None
    if not options.verify:  # Its checks are closures, which cannot be stored.
        with contextlib.suppress(codec.Unstorable):
            symbols = [(symbol.name, symbol.hint, symbol.minimum) for symbol in graph.symbols]
            job = codec.dumps((graph, symbols, options, target, unless_like), given)
            key = cache_key("program", job)
    if key and (entry := found(key)):
        program: Program | None = codec.loads(entry, given)
        return program
    with progress.progress("compiling"):
        clustering, program = fuse(graph, options, target), None
        if not unless_like or passes_for(target).outline(clustering.steps) != unless_like:
            program = generate(graph, clustering, options, target, host)
    if key:
        keep(key, codec.dumps(program, given))
    return program


def _loaded(
    program: Program, source: Callable[[], Graph], options: Options, host: Host
) -> LoadedProgram:
    first, target = load(program, host), program.target
    recovery = Recovery(options, "A plan made for smaller sizes runs instead.")

    def replan(sizes: SizeValues, previous: Runner) -> Runner:
        resized = functools.cache(lambda: _resized(source(), sizes))

        def planned() -> Runner | None:
            program = _program(resized(), options, target, host, previous.entry.outline)
            return load(program, host) if program else None

        runner = recovery.attempt(planned, lambda: graph_script(resized(), options, target))
        return runner or previous

    return GrowingPlans(first, replan) if program.call.conditions.symbols else first


def _resized(graph: Graph, sizes: SizeValues) -> Graph:
    """A copy whose symbols have other example values."""
    old, calls = graph.symbols, [node.call for node in graph.externals]
    new = tuple(Symbol(symbol.name, size, symbol.minimum) for symbol, size in zip(old, sizes))
    renamed = [_WithOldSymbols(call, old, new) for call in calls]
    copy: Graph = codec.decode(codec.encode(graph, [*old, *calls]), [*new, *renamed])
    return copy


@dataclass(frozen=True, eq=False)
class _WithOldSymbols:
    call: Callable[[Sequence[Any], Mapping[Symbol, int]], Sequence[Any]]
    old: tuple[Symbol, ...]
    new: tuple[Symbol, ...]

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[Symbol, int]) -> Sequence[Any]:
        return self.call(inputs, dict(zip(self.old, map(sizes.__getitem__, self.new))))
