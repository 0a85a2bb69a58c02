"""Halos: the range of an operand that each device reads, found from the bounds of its indices.

    out[i] = x[i] + x[i + 2]      for i < 8, cut into blocks of 4      =>      x[0:6] and x[4:10]

A position outside the operand is read only under a condition that fails, as in padding, so the
range is clipped. Nothing here knows of stencils, convolution or pooling.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from axloom.ir.axes import links_of, point_of
from axloom.ir.expr import Expr, Read, Tensor, When, lookups_in
from axloom.ir.graph import Compute
from axloom.ir.index import Index, Var, bounds_of, is_nonnegative, variables_of
from axloom.ir.rewrite import Rewriter, substitute
from axloom.sharding.cuts import AnyCut, Cut, Halo, Range, is_plain
from axloom.sharding.placement import Placement, Role, Shard

_PlainCuts: TypeAlias = tuple[tuple[Var, Cut], ...]
Need: TypeAlias = tuple[Tensor, Placement]


def halo_read(node: Compute, tensor: Tensor, loops: Mapping[Var, AnyCut]) -> Shard | None:
    """The halo that serves the node's reads of `tensor`, along the axis where it is narrowest."""
    cuts, reads, found = _plain(loops), node.reads_of[tensor], []
    for axis, extent in enumerate(tensor.shape):
        moves = any(loop in variables_of(read.at[axis]) for read in reads for loop, _ in cuts)
        if moves and isinstance(extent, int):
            windows = []
            for device in range(max(cut.holders for _, cut in cuts)):
                made = [r for r in reads if not reads[1:] or r in _reads_made(node, cuts, device)]
                ranges = [_reach(read.at[axis], extent, cuts, device) for read in made]
                windows.append(_hull(ranges, extent))
            found.append((axis, Halo(extent, tuple(windows))))
    found = [(axis, halo) for axis, halo in found if halo.block < halo.period]
    return Shard(*min(found, key=lambda pair: pair[1].block / pair[1].period)) if found else None


def reach(index: Index, extent: int, loops: Mapping[Var, AnyCut], device: int) -> Range:
    """The positions inside an axis of `extent` that `index` can take on a device."""
    return _reach(index, extent, _plain(loops), device)


def sliding_loop(reads: Iterable[Read], axis: int) -> Var | None:
    """The loop that moves furthest along `axis`: a window's position rather than its taps."""
    distances: dict[Var, int] = {}
    for index in (read.at[axis] for read in reads):
        loops = sorted(variables_of(index), key=lambda loop: loop.serial)
        for loop in (loop for loop in loops if isinstance(loop.extent, int)):
            low, high = bounds_of(substitute(index, {o: 0 for o in loops if o is not loop}))
            if isinstance(low, int) and isinstance(high, int):
                distances[loop] = max(distances.get(loop, 0), high - low)
    return max(distances, key=distances.__getitem__, default=None)


def near_links(node: Compute) -> Iterator[tuple[Var, Tensor, int]]:
    """Each axis of an operand that has no link, but a halo if the loop given with it is cut."""
    for tensor, reads in node.reads_of.items():
        linked = set.intersection(*({k.axis for k in links_of(r.at, tensor.shape)} for r in reads))
        for axis in (axis for axis in range(len(tensor.shape)) if axis not in linked):
            if loop := sliding_loop(reads, axis):
                halo = halo_read(node, tensor, {loop: Cut.chunks(loop.extent, 2)})
                if halo and halo.axis == axis:
                    yield loop, tensor, axis


def joint_halos(needs: Iterable[Need]) -> Iterator[Need]:
    """For a tensor that is needed in several overlapping halos, one that holds them all.

    A stencil that is written as slices then makes one exchange, and not one for each slice.
    """
    alike: dict[tuple[Tensor, tuple[object, ...]], dict[Placement, None]] = defaultdict(dict)
    for tensor, goal in needs:
        if goal.has_halo:
            form = tuple(role.axis if _has_windows(role, tensor) else role for role in goal)  # type: ignore[union-attr]
            alike[tensor, form][goal] = None
    for (tensor, _), goals in alike.items():
        roles = [_joined(each) for each in zip(*goals)]
        if len(goals) > 1 and all(roles):
            yield tensor, Placement(filter(None, roles))


def _has_windows(role: Role, tensor: Tensor) -> bool:
    return isinstance(role, Shard) and (
        isinstance(role.cut, Halo) or is_plain(role.cut, tensor.shape[role.axis])
    )


def _joined(roles: Sequence[Role]) -> Role | None:
    """None if one halo would move more than the separate ones do."""
    if len(set(roles)) == 1:
        return roles[0]
    shards = [role for role in roles if isinstance(role, Shard)]
    halos = [Halo.of(each.cut) for each in shards if isinstance(each.cut, Cut | Halo)]
    extent, windows = halos[0].period, []
    for device in range(max(len(halo.windows) for halo in halos)):
        start, stop = _hull([r for halo in halos for r in halo.ranges(extent, device)], extent)
        if stop - start > min(sum(halo.length(device) for halo in halos), extent - 1):
            return None
        windows.append((start, stop))
    return Shard(shards[0].axis, Halo(extent, tuple(windows)))


def _plain(loops: Mapping[Var, AnyCut]) -> _PlainCuts:
    return tuple((loop, cut) for loop, cut in loops.items() if is_plain(cut, loop.extent))


def _on_device(cuts: _PlainCuts, device: int) -> dict[Var, Index]:
    """The cut loops that have any iteration on the device, as shorter ones."""
    return {
        loop: cut.start(device) + point_of([Var(loop.name, cut.length(device))])[0]
        for loop, cut in cuts
        if cut.length(device) != 0
    }


@functools.lru_cache(1 << 8)
def _reads_made(node: Compute, cuts: _PlainCuts, device: int) -> frozenset[Expr]:
    """Without those under a condition that never holds on the device, as at a far border."""
    local, seen, pending = Rewriter(_on_device(cuts, device)), set[Expr](), [*node.expressions]
    while pending:
        if (expr := pending.pop()) not in seen:
            seen.add(expr)
            never = None
            if isinstance(expr, When) and expr.then is not expr.otherwise:
                conditions = local.indices(expr.conditions)
                if any(is_nonnegative(-1 - condition) for condition in conditions):
                    never = expr.then
                elif all(map(is_nonnegative, conditions)):
                    never = expr.otherwise
            looked_up = (found.value for found in lookups_in(expr.indices))
            pending += (*looked_up, *(each for each in expr.operands if each is not never))
    return frozenset(seen)


@functools.lru_cache(1 << 12)
def _reach(index: Index, extent: int, cuts: _PlainCuts, device: int) -> Range:
    if any(loop in variables_of(index) and cut.length(device) == 0 for loop, cut in cuts):
        return 0, 0
    low, high = bounds_of(substitute(index, _on_device(cuts, device)))
    start = max(low, 0) if isinstance(low, int) else 0
    stop = min(high + 1, extent) if isinstance(high, int) else extent
    return (start, stop) if start < stop else (0, 0)


def _hull(ranges: Iterable[Range], extent: int) -> Range:
    """The shortest range of the ring that holds them all. It wraps for a periodic boundary."""
    ordered = sorted((start, stop) for start, stop in ranges if start < stop)
    if not ordered:
        return 0, 0
    ends = list(itertools.accumulate((stop for _, stop in ordered), max))
    choices = [(ordered[0][0], ends[-1])]
    choices += [(start, end + extent) for (start, _), end in zip(ordered[1:], ends)]
    start, stop = min(choices, key=lambda choice: choice[1] - choice[0])
    return (start - extent, stop - extent) if start + stop > 2 * extent else (start, stop)
