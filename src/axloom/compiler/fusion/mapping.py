"""Loop axis mapping: which loops two patterns can share.

An index expression is the route from a tensor to its reader's loops. A bare loop ties an axis to
that loop, in any order (permute); a loop that no index mentions is inserted; reshapes have been
cut into bare loops by `factors.py`; `i + 1` is a tie with an offset; the rest is unknown. A loop
is shared only if every connecting value ties it, so a value of another iteration is never read
before it is finished. With no loop shared, the operations simply run one after another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from axloom.compiler.fusion.patterns import Halo, Pattern, SharedLoop, Window, connecting
from axloom.costs import PARALLEL_WORK
from axloom.hardware import Target
from axloom.ir.axes import offset, real_axes, ties
from axloom.ir.contraction import tiled_factors
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, example_count
from axloom.ir.index import Var, bounds_of, hint, stride_along, variables_of
from axloom.ir.rewrite import Rewriter
from axloom.ir.work import example_bytes

_Pairs = Sequence[tuple[SharedLoop, SharedLoop]]


def along_edges(producer: Pattern, consumer: Pattern) -> Pattern:
    """Keep the loops that are tied over every connecting value; `a + a.T` keeps neither."""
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
    """For patterns that do not read each other: keep the loops that walk `tensor` alike.

    Sibling contractions also pair off their other loops, the columns of their own weights.
    """
    steps = dict(_walks(second, tensor))
    pairs = [(loop, steps[step]) for step, loop in _walks(first, tensor) if step in steps]
    if first.contractions:
        paired = {id(loop) for pair in pairs for loop in pair}
        rest = ([loop for loop in p.loops if id(loop) not in paired] for p in (first, second))
        pairs += [(a, b) for a, b in zip(*rest) if _extent(a) == _extent(b)]
    return _merged(first, second, pairs)


def with_halo(producer: Pattern, consumer: Pattern) -> Pattern | None:
    """Share the outermost loop that is tied with offsets, and those outside it that need none."""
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
    """Whether some axis of a connecting value is read through a window, as in a stencil."""
    return any(
        _window(node, tensor, axis, loop) is not None and axis not in ties(node, tensor)
        for tensor in connecting(producer, consumer)
        for node in consumer.nodes
        if tensor in node.reads_of
        for axis in range(len(tensor.shape))
        for loop in real_axes(node.axes)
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


def _window(node: Compute, tensor: Tensor, axis: int, loop: Var) -> Window | None:
    """The offsets from `loop` at which `node` reads an axis, if they are bounded by constants."""
    ends: list[int] = []
    for read in node.reads_of[tensor]:
        shift = read.at[axis] - loop
        low, high = bounds_of(shift)
        is_bounded = isinstance(low, int) and isinstance(high, int)
        if not (is_bounded and variables_of(shift).issubset(node.inner_axes)) or read.children:
            return None
        ends += (end for end in (low, high) if isinstance(end, int))
    return min(ends), max(ends)


def _walks(pattern: Pattern, tensor: Tensor) -> Iterator[tuple[object, SharedLoop]]:
    node = next(node for node in pattern.nodes if tensor in node.reads_of)
    at, seen = offset(node.reads_of[tensor][0]), set()
    for loop in pattern.loops:
        step = stride_along(at, loop[node]), loop[node].extent
        if step[0] not in (None, 0) and step not in seen:
            seen.add(step)
            yield step, loop


def _extent(loop: SharedLoop) -> object:
    return next(iter(loop.values())).extent


def _merged(first: Pattern, second: Pattern, pairs: _Pairs) -> Pattern:
    # In `a[i, i]` two loops of the producer meet one of the consumer; only one can be it.
    loops = {id(lower): {**upper, **lower} for upper, lower in pairs}
    return first.joined(second, tuple(loops.values()))


# The size of a stencil's tiles. Each computes the rows of its producers that it needs.
#
# A row in two tiles is computed twice by the same arithmetic, so results keep their bits.
_ROWS_FOR_EACH_IN_THE_HALO = 16
"""Longer tiles would save little more."""


def halo_width(pattern: Pattern) -> int:
    assert pattern.halo is not None
    return max(high - low for low, high in pattern.halo.windows.values())


def tile_length(pattern: Pattern, target: Target) -> int:
    """As many rows as stay in cache and leave every thread a few tiles."""
    assert pattern.halo is not None
    loop, root, width = pattern.halo.loop, pattern.nodes[-1], halo_width(pattern)
    row_bytes = 1 + sum(
        example_bytes(tensor) // max(example_count([loop[node], *pattern.shared_axes(node)]), 1)
        for node in pattern.halo.windows
        for tensor in node.results
    )
    rows, other_tasks = hint(loop[root].extent), max(example_count(pattern.shared_axes(root)), 1)
    tasks = 2 * target.cores if pattern.work >= PARALLEL_WORK else 1
    wanted = max(_ROWS_FOR_EACH_IN_THE_HALO * width, target.l1_bytes // 2 // row_bytes)
    fitting = target.l2_bytes // 2 // row_bytes - width
    length = min(wanted, fitting, rows // 2, rows * other_tasks // tasks)
    # A long tile is of single elements and should fill vectors; rows are unrolled in fours.
    unit = target.vector_bytes if length >= target.vector_bytes else 4 if length >= 12 else 1
    return length - length % unit
