"""From a pattern to a cluster: tied loops are given one variable."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import TypeAlias

from axloom.fusion.halos import in_tiles, tile_length
from axloom.fusion.patterns import Pattern
from axloom.ir.axes import real_axes, ties
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Reduce, Scatter
from axloom.ir.index import Index, Var
from axloom.ir.kernel import Cluster
from axloom.ir.rewrite import Rewriter
from axloom.targets.description import Target

_Loop: TypeAlias = tuple[Compute, Var]


def make_cluster(pattern: Pattern, escaping: Container[Tensor], target: Target) -> Cluster:
    """`escaping` holds the storage that other patterns read."""
    names = _loop_names(pattern)
    nodes = {node: _renamed(node, names) for node in pattern.nodes}
    outputs = tuple(t for t in pattern.results if t.strides is not None or t in escaping)
    root = pattern.nodes[-1]
    shared = tuple(names[root, loop[root]] for loop in pattern.loops)
    if pattern.halo is None:
        return Cluster(tuple(nodes.values()), outputs, shared)
    loop, windows = pattern.halo.loop, pattern.halo.windows
    haloed = {nodes[node]: (names[node, loop[node]], window) for node, window in windows.items()}
    length = tile_length(pattern, target)
    tiled, tiling = in_tiles(list(nodes.values()), haloed, names[root, loop[root]], length)
    return Cluster(tiled, outputs, shared, tiling)


def _loop_names(pattern: Pattern) -> dict[_Loop, Var]:
    groups = {(node, loop): {node: loop} for node in pattern.nodes for loop in node.loops}
    for first, second in _tied_loops(pattern):
        kept, other = groups[first], groups[second]
        if kept.keys().isdisjoint(other):  # A node's own loops must stay distinct.
            kept.update(other)
            groups.update(dict.fromkeys(other.items(), kept))
    fresh: dict[tuple[int, Index], Var] = {}
    names: dict[_Loop, Var] = {}
    for (node, loop), group in groups.items():
        key = id(group), loop.extent
        names[node, loop] = fresh.setdefault(key, Var(_name(len(fresh)), loop.extent))
    return names


def _tied_loops(pattern: Pattern) -> Iterator[tuple[_Loop, _Loop]]:
    """Those that must be one come first."""
    first, *others = pattern.nodes
    for loop in (*pattern.loops, *([pattern.halo.loop] if pattern.halo else [])):
        yield from (((first, loop[first]), (node, loop[node])) for node in others)
    siblings = [n for n in pattern.contractions if len(real_axes(n.axes)) == len(pattern.loops)]
    for sibling in siblings[1:]:
        for own, its in zip(siblings[0].inner_axes, sibling.inner_axes):
            yield (siblings[0], own), (sibling, its)
    for node in others:
        for tensor in node.inputs:
            if producer := pattern.producers.get(tensor):
                for axis, variable in ties(node, tensor).items():
                    yield (producer, producer.axes[axis]), (node, variable)


def _renamed(node: Compute, names: dict[_Loop, Var]) -> Compute:
    own = {loop: names[node, loop] for loop in node.loops}
    changes = {"axes": tuple(own[axis] for axis in node.axes)}
    if isinstance(node, Reduce | Scatter):
        changes["over"] = tuple(own[axis] for axis in node.over)
    return node.rewritten(Rewriter(own), **changes)


def _name(number: int) -> str:
    letters = "ijklmnpqruvw"
    cycle, position = divmod(number, len(letters))
    return f"{letters[position]}{cycle or ''}"
