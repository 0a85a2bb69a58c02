"""Halos: the range of an operand that each device reads, found from the bounds of its indices.

    out[i] = x[i] + x[i + 2]      for i < 8, cut into blocks of 4      =>      x[0:6] and x[4:10]

A position outside the operand is read only under a condition that fails, as in padding, so the
window is clipped, or on a symbolic axis has filler there.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias, cast

from axloom.ir.axes import point_of
from axloom.ir.expr import Expr, Read, Tensor, When, is_size, lookups_in
from axloom.ir.graph import Compute
from axloom.ir.index import (
    Index,
    Var,
    bounds_of,
    hint,
    is_nonnegative,
    maximum,
    minimum,
    variables_of,
)
from axloom.ir.rewrite import Rewriter, substitute
from axloom.sharding.cuts import AnyCut, Cut, Halo, Window, is_in_blocks
from axloom.sharding.placement import Placement, Role, Shard

_Blocks: TypeAlias = tuple[tuple[Var, Cut], ...]
Need: TypeAlias = tuple[Tensor, Placement]


def halo_read(node: Compute, tensor: Tensor, loops: Mapping[Var, AnyCut]) -> Shard | None:
    """The halo that serves the node's reads of `tensor`, along the axis where it is narrowest."""
    cuts, reads, found = _in_blocks(loops), node.reads_of[tensor], []
    for axis, extent in enumerate(tensor.shape):
        if any(loop in variables_of(read.at[axis]) for read in reads for loop, _ in cuts):
            windows = []
            for device in range(max(cut.holders for _, cut in cuts)):
                made = [r for r in reads if not reads[1:] or r in _reads_made(node, cuts, device)]
                windows.append(
                    _hull([_reach(r.at[axis], extent, cuts, device) for r in made], extent)
                )
            if (halo := Halo(extent, tuple(windows))).block < hint(extent):
                found.append((halo.block / hint(extent), Shard(axis, halo)))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def reach(index: Index, extent: Index, loops: Mapping[Var, AnyCut], device: int) -> Window:
    """A window with every position of an axis of `extent` that `index` can take on a device."""
    return _reach(index, extent, _in_blocks(loops), device)


def sliding_loop(reads: Iterable[Read], axis: int) -> Var | None:
    """The loop that moves furthest along `axis`: a window's position rather than its taps."""
    distances: dict[Var, int] = {}
    for index in (read.at[axis] for read in reads):
        for loop in (loops := sorted(variables_of(index), key=lambda loop: loop.serial)):
            low, high = bounds_of(substitute(index, {o: 0 for o in loops if o is not loop}))
            if low is not None and high is not None and is_size(high - low):
                distances[loop] = max(distances.get(loop, 0), hint(high - low))
    return max(distances, key=distances.__getitem__, default=None)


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
        isinstance(role.cut, Halo) or is_in_blocks(role.cut, tensor.shape[role.axis])
    )


def _joined(roles: Sequence[Role]) -> Role | None:
    """None if one halo would move more than the separate ones do."""
    if len(set(roles)) == 1:
        return roles[0]
    shards = [role for role in roles if isinstance(role, Shard)]
    halos = [Halo.of(each.cut) for each in shards if isinstance(each.cut, Cut | Halo)]
    extent, windows = halos[0].period, []
    for device in range(max(len(halo.windows) for halo in halos)):
        own = [halo.window(device) for halo in halos]
        if isinstance(extent, int):
            own = [each for halo in halos for each in halo.ranges(extent, device)]
        start, stop = _hull(own, extent)
        if hint(stop - start) > min(sum(hint(b - a) for a, b in own), hint(extent) - 1):
            return None
        windows.append((start, stop))
    return Shard(shards[0].axis, Halo(extent, tuple(windows)))


def _in_blocks(loops: Mapping[Var, AnyCut]) -> _Blocks:
    return tuple((loop, cut) for loop, cut in loops.items() if is_in_blocks(cut, loop.extent))


def _on_device(cuts: _Blocks, device: int) -> dict[Var, Index]:
    """The cut loops that have any iteration on the device, as shorter ones."""
    return {
        loop: cut.start(device) + point_of([Var(loop.name, cut.length(device))])[0]
        for loop, cut in cuts
        if cut.length(device) != 0
    }


@functools.lru_cache(1 << 8)
def _reads_made(node: Compute, cuts: _Blocks, device: int) -> frozenset[Expr]:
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
def _reach(index: Index, extent: Index, cuts: _Blocks, device: int) -> Window:
    if any(loop in variables_of(index) and cut.length(device) == 0 for loop, cut in cuts):
        return 0, 0
    low, high = bounds_of(substitute(index, _on_device(cuts, device)))
    if not isinstance(extent, int):
        is_known = low is not None and high is not None and is_size(low) and is_size(high)
        return cast(Window, (low, cast(Index, high) + 1)) if is_known else (0, extent)
    start = max(low, 0) if isinstance(low, int) else 0
    stop = min(high + 1, extent) if isinstance(high, int) else extent
    return (start, stop) if start < stop else (0, 0)


def _hull(windows: Sequence[Window], extent: Index) -> Window:
    """A short window that holds them all. On a ring it may wrap, for a periodic boundary."""
    windows = [(start, stop) for start, stop in windows if start != stop]
    if windows and not isinstance(extent, int):
        starts, stops = zip(*windows)
        return functools.reduce(minimum, starts), functools.reduce(maximum, stops)
    ordered, extent = sorted((hint(start), hint(stop)) for start, stop in windows), hint(extent)
    if not ordered:
        return 0, 0
    ends = list(itertools.accumulate((stop for _, stop in ordered), max))
    choices = [(ordered[0][0], ends[-1])]
    choices += [(start, end + extent) for (start, _), end in zip(ordered[1:], ends)]
    start, stop = min(choices, key=lambda choice: choice[1] - choice[0])
    return (start - extent, stop - extent) if start + stop > 2 * extent else (start, stop)
