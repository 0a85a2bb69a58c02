"""Loop mapping: which loops two patterns can share.

A read's indices say how the producer's axes relate to the reader's loops. `t[j, i]` ties both axes,
and other indices tie nothing. (`factoring.py` has already turned reshapes into plain ties.) The one
exception is a stencil, which may share the loop of `t[i + 1]` by computing a halo. A loop is
shared only if every read between the two patterns ties it, so an iteration never needs a value from
another. If no loop can be shared, the operations simply run one after another.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from axloom import costs
from axloom.compiler.fusion.patterns import Halo, Offsets, Pattern, SharedLoop, connecting
from axloom.hardware import Target
from axloom.ir.axes import offset, real_axes, ties
from axloom.ir.contraction import tiled_factors
from axloom.ir.expr import Tensor, example_bytes
from axloom.ir.graph import Compute, example_count
from axloom.ir.index import Var, bounds_of, hint, stride_along, variables_of
from axloom.ir.rewrite import Rewriter


def along_edges(producer: Pattern, consumer: Pattern) -> Pattern:
    """Merge, sharing the loops that every read between the two ties. `a + a.T` shares none."""
    edges = [
        (producer.producers[tensor], node, ties(node, tensor))
        for tensor in connecting(producer, consumer)
        for node in consumer.nodes
        if tensor in node.reads_of
    ]
    pairs = [
        (upper, lower)
        for upper in producer.loops
        for lower in consumer.loops
        if all(tied.get(s.axes.index(upper[s])) is lower[node] for s, node, tied in edges)
    ]
    return _merged(producer, consumer, pairs)


def along_input(first: Pattern, second: Pattern, tensor: Tensor) -> Pattern:
    """Merge two independent patterns, sharing the loops that step through `tensor` alike.

    Sibling contractions also share their remaining loops, over the columns of their own weights.
    """
    steps = dict(_walks(second, tensor))
    pairs = [(loop, steps[step]) for step, loop in _walks(first, tensor) if step in steps]
    if first.contractions:
        paired = {id(loop) for pair in pairs for loop in pair}
        rest = ([loop for loop in p.loops if id(loop) not in paired] for p in (first, second))
        one, other = first.nodes[0], second.nodes[0]
        pairs += [(a, b) for a, b in zip(*rest) if a[one].extent == b[other].extent]
    return _merged(first, second, pairs)


def with_halo(producer: Pattern, consumer: Pattern) -> Pattern | None:
    """Merge, sharing the outermost loop that is tied with offsets, and the tied loops outside it.

    A row that two tiles need is computed twice by the same arithmetic, so results keep their bits.
    """
    exact = along_edges(producer, consumer)
    root = consumer.nodes[-1]
    taken = {loop[root] for loop in exact.loops}
    candidates = [consumer.halo.loop] if consumer.halo else consumer.loops
    known = consumer.halo.windows if consumer.halo else {}
    for lower in sorted(candidates, key=lambda loop: root.axes.index(loop[root])):
        outside = root.axes[: root.axes.index(lower[root])]
        kept = tuple(loop for loop in exact.loops if loop[root] in outside)
        for upper in producer.loops if lower[root] not in taken else ():
            halo = _widened(Halo({**upper, **lower}, known), producer, exact)
            if halo and all(loop[n] is not upper[n] for loop in kept for n in producer.nodes):
                return replace(exact, loops=kept, halo=halo)
    return None


def has_offsets(producer: Pattern, consumer: Pattern) -> bool:
    """Whether `consumer` reads some axis of `producer` at constant offsets, as a stencil does."""
    return any(
        _window(node, tensor, axis, loop) is not None and axis not in ties(node, tensor)
        for tensor in connecting(producer, consumer)
        for node in consumer.nodes
        if tensor in node.reads_of
        for axis in range(len(tensor.shape))
        for loop in real_axes(node.axes)
    )


def mixes_members(reader: Compute, contraction: Compute) -> bool:
    """Whether `reader` combines several members of the batch that `contraction` computes."""
    own = {axis for factor in tiled_factors(contraction) for axis in factor.axes}
    reads = reader.reads_of.get(contraction.result, ())
    batch = (number for number, axis in enumerate(contraction.axes) if axis not in own)
    return any(len({read.at[number] for read in reads}) > 1 for number in batch)


def sums_last_axis(producer: Pattern, consumer: Pattern) -> bool:
    """Whether a contraction of `consumer` sums over the last axis of a result of `producer`."""
    return any(
        not variables_of(index).isdisjoint(node.inner_axes)
        for tensor in connecting(producer, consumer)
        for node in consumer.contractions
        for read in node.reads_of.get(tensor, ())
        for index in read.at[-1:]
    )


def are_siblings(pattern: Pattern) -> bool:
    """Whether its contractions have the same rows, columns and terms, and one factor in common."""
    first, *others = pattern.contractions
    common = {factor.value for factor in tiled_factors(first)}
    sides = {frozenset(factor.axes) for factor in tiled_factors(first)}
    for other in others:
        if [a.extent for a in other.inner_axes] != [a.extent for a in first.inner_axes]:
            return False
        names = {loop[other]: loop[first] for loop in pattern.loops}
        renamed = Rewriter(names | dict(zip(other.inner_axes, first.inner_axes)))
        factors = tiled_factors(other)
        if {frozenset(map(names.get, factor.axes)) for factor in factors} != sides:
            return False
        common &= {renamed(factor.value) for factor in factors}
    return bool(common)


def _widened(halo: Halo, producer: Pattern, merged: Pattern) -> Halo | None:
    """Give each operation of `producer` the window that its readers' windows need."""
    windows = dict(halo.windows)
    for node in reversed(producer.nodes):
        axis = node.axes.index(halo.loop[node])
        ends: list[int] = []
        for tensor in node.results:
            for reader in (other for other in merged.nodes if tensor in other.reads_of):
                own = _window(reader, tensor, axis, halo.loop[reader])
                if own is None:
                    return None
                ends += map(sum, zip(own, windows.get(reader, (0, 0))))
        windows[node] = min(ends), max(ends)
    return Halo(halo.loop, windows)


def _window(node: Compute, tensor: Tensor, axis: int, loop: Var) -> Offsets | None:
    """The offsets from `loop` at which `node` reads an axis, if they are bounded by constants."""
    ends: list[int] = []
    for read in node.reads_of[tensor]:
        shift = read.at[axis] - loop
        constants = [end for end in bounds_of(shift) if isinstance(end, int)]
        if len(constants) < 2 or not variables_of(shift).issubset(node.inner_axes) or read.children:
            return None
        ends += constants
    return min(ends), max(ends)


def _walks(pattern: Pattern, tensor: Tensor) -> Iterator[tuple[object, SharedLoop]]:
    """The shared loops that move through `tensor`, each with its stride and extent as a key."""
    node = next(node for node in pattern.nodes if tensor in node.reads_of)
    at, seen = offset(node.reads_of[tensor][0]), set()
    for loop in pattern.loops:
        step = stride_along(at, loop[node]), loop[node].extent
        if step[0] not in (None, 0) and step not in seen:
            seen.add(step)
            yield step, loop


def _merged(first: Pattern, second: Pattern, pairs: Iterable[Sequence[SharedLoop]]) -> Pattern:
    # In `a[i, i]`, two loops of the producer match one of the consumer. Only one can be shared.
    loops = {id(lower): {**upper, **lower} for upper, lower in pairs}
    return first.joined(second, tuple(loops.values()))


def halo_width(pattern: Pattern) -> int:
    assert pattern.halo is not None
    return max(high - low for low, high in pattern.halo.windows.values())


def tile_length(pattern: Pattern, target: Target) -> int:
    """The rows in a stencil's tile: as many as stay in cache and leave each thread a few tiles."""
    assert pattern.halo is not None
    loop, root, width = pattern.halo.loop, pattern.nodes[-1], halo_width(pattern)
    row_bytes = 1 + sum(
        example_bytes(tensor) // max(example_count([loop[node], *pattern.shared_axes(node)]), 1)
        for node in pattern.halo.windows
        for tensor in node.results
    )
    rows, other_tasks = hint(loop[root].extent), max(example_count(pattern.shared_axes(root)), 1)
    tasks = 2 * target.cores if pattern.work >= costs.PARALLEL_WORK else 1
    wanted = max(costs.TILE_ROWS_PER_HALO_ROW * width, target.l1_bytes // 2 // row_bytes)
    fitting = target.l2_bytes // 2 // row_bytes - width
    length = min(wanted, fitting, rows // 2, rows * other_tasks // tasks)
    # A long tile runs over single elements and should fill vectors. Rows are unrolled by four.
    unit = target.vector_bytes if length >= target.vector_bytes else 4 if length >= 12 else 1
    return length - length % unit
