"""From a pattern to a cluster: tied loops are given one variable."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import TypeAlias

from axloom.compiler.fusion.halos import tile_length
from axloom.compiler.fusion.patterns import Pattern
from axloom.hardware import Target
from axloom.ir.axes import real_axes, ties
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute
from axloom.ir.index import Var
from axloom.ir.kernel import Cluster, Stencil
from axloom.ir.tying import LoopGroups, with_loops

_Loop: TypeAlias = tuple[Compute, Var]


def make_cluster(pattern: Pattern, escaping: Container[Tensor], target: Target) -> Cluster:
    """`escaping` holds the storage that other patterns read."""
    names = _loop_names(pattern)
    nodes = tuple(with_loops(n, {loop: names[n, loop] for loop in n.loops}) for n in pattern.nodes)
    outputs = tuple(t for t in pattern.results if t.strides is not None or t in escaping)
    root = pattern.nodes[-1]
    shared = tuple(names[root, loop[root]] for loop in pattern.loops)
    if pattern.halo is None:
        return Cluster(nodes, outputs, shared)
    loop = pattern.halo.loop
    windowed = tuple(dict.fromkeys(names[node, loop[node]] for node in pattern.halo.windows))
    stencil = Stencil(names[root, loop[root]], tile_length(pattern, target), windowed)
    return Cluster(nodes, outputs, shared, stencil)


def _loop_names(pattern: Pattern) -> dict[_Loop, Var]:
    loops = LoopGroups((node, loop) for node in pattern.nodes for loop in node.loops)
    halo = pattern.halo
    windowed = {(node, halo.loop[node]) for node in halo.windows} if halo else set()
    for first, second in _tied_loops(pattern):
        if (first in windowed) == (second in windowed):
            loops.tie(first, second)
    fresh: dict[int, Var] = {}
    return {
        (node, loop): fresh.setdefault(id(group), Var(_name(len(fresh)), loop.extent))
        for (node, loop), group in loops.groups.items()
    }


def _tied_loops(pattern: Pattern) -> Iterator[tuple[_Loop, _Loop]]:
    """Those that must be one come first."""
    *others, last = pattern.nodes
    for loop in (*pattern.loops, *([pattern.halo.loop] if pattern.halo else [])):
        yield from (((last, loop[last]), (node, loop[node])) for node in others)
    siblings = [n for n in pattern.contractions if len(real_axes(n.axes)) == len(pattern.loops)]
    for sibling in siblings[1:]:
        for own, its in zip(siblings[0].inner_axes, sibling.inner_axes):
            yield (siblings[0], own), (sibling, its)
    for node in pattern.nodes:
        for tensor in node.inputs:
            if producer := pattern.producers.get(tensor):
                for axis, variable in ties(node, tensor).items():
                    yield (producer, producer.axes[axis]), (node, variable)


def _name(number: int) -> str:
    letters = "ijklmnpqruvw"
    cycle, position = divmod(number, len(letters))
    return f"{letters[position]}{cycle or ''}"
