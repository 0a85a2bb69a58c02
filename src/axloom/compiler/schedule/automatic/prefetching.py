"""Software prefetching: request the next data while the arithmetic units work on the current.

A prefetch reads nothing and cannot fault, so its address may lie past the end of its tensor.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from axloom import costs
from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import argument_offsets
from axloom.compiler.schedule.automatic.vectors import windows_of
from axloom.compiler.schedule.axes import roots, unsplit, values_of
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage, own_element
from axloom.hardware import CACHE_LINE, Target
from axloom.ir.contraction import is_sum_of_products
from axloom.ir.expr import (
    Expr,
    Lookup,
    Read,
    Tensor,
    example_bytes,
    lookup,
    lookups_in,
    reads_in,
    walk,
)
from axloom.ir.graph import Reduce, Scatter, example_count
from axloom.ir.index import (
    Index,
    Var,
    bounds_of,
    ceil_div,
    dense_strides,
    dot,
    hint,
    maximum,
    minimum,
    next_power_of_two,
    stride_along,
    unflatten,
    variables_of,
)
from axloom.ir.rewrite import Rewriter, substitute
from axloom.ir.work import instructions, largest_read


def _contiguous_accesses(schedule: Schedule) -> Iterator[tuple[Tensor, Stage, Var, Index]]:
    """Each access to an argument that is contiguous along its stage's vector loop."""
    for stage in schedule.stages:
        for access, offset in argument_offsets(schedule, stage).items():
            if stage.lane and stride_along(offset, stage.lane) == 1 and not access.children:
                yield access.tensor, stage, stage.lane, offset


def _lines(lane: Var, tensor: Tensor) -> range:
    """The first element of each cache line that one vector covers."""
    return range(0, hint(lane.extent), CACHE_LINE // tensor.dtype.itemsize)


def prefetch_rows(schedule: Schedule, target: Target) -> None:
    """In a kernel of several passes over a row, the slowest pass fetches for the others: the
    next row of each input, and this row of each output."""
    passes = [stage for stage in schedule.stages if stage.lane]
    if not passes or not schedule.common:
        return
    busiest = max(passes, key=lambda stage: instructions(stage.node.bodies))
    lane, row = busiest.lane, schedule.common[-1]
    if lane is None or instructions(busiest.node.bodies) < costs.COMPUTE_BOUND_INSTRUCTIONS:
        return
    length = unsplit(lane).extent
    position = values_of(busiest.loops)[unsplit(lane)] - lane
    hints: dict[tuple[Tensor, Index], None] = {}
    for tensor, stage, along, offset in _contiguous_accesses(schedule):
        private = [axis for axis in stage.loops if axis not in schedule.common]
        if (
            unsplit(along).extent == length
            and all(unsplit(a) is unsplit(along) for a in variables_of(offset) & set(private))
            and row in variables_of(offset)
            and example_bytes(tensor) > target.l2_bytes
            and hint(length) * tensor.dtype.itemsize <= target.l2_bytes // costs.RESIDENT_L2_SHARE
        ):
            ahead = {row: row if tensor in schedule.cluster.outputs else row + 1}
            hints[tensor, substitute(offset, {**dict.fromkeys(private, 0), **ahead})] = None
    for tensor, start in hints if variables_of(position) else ():
        for step in _lines(lane, tensor):
            busiest.prefetch(tensor, start + position + step)


def prefetch_streams(schedule: Schedule, target: Target) -> None:
    """Prefetch along each large factor of a sum of products, such as a matrix's rows, since the
    hardware stops at every page. Maps and plain sums are no faster for it, and often slower."""
    hinted = {hint.tensor for stage in schedule.stages for hint in stage.prefetches}
    walks: dict[Tensor, list[tuple[Stage, Var, Index]]] = defaultdict(list)
    for tensor, stage, lane, offset in _contiguous_accesses(schedule):
        walks[tensor].append((stage, lane, offset))
    for tensor, ((stage, lane, offset), *others) in walks.items():
        is_factor = not others and is_sum_of_products(stage.node) and tensor in stage.node.inputs
        if not is_factor or windows_of(stage):
            continue  # Each tap of a window would repeat the prefetch.
        if all(example_bytes(each) == example_bytes(tensor) for each in stage.node.inputs):
            continue  # A plain dot product is as a plain sum.
        # A weight may fit the cache, but every other layer has run since it was last read.
        least = target.l2_bytes // costs.RESIDENT_L2_SHARE
        size = tensor.dtype.itemsize
        is_narrow = hint(lane.extent) * size < CACHE_LINE // 2
        if tensor in hinted or example_bytes(tensor) <= least or is_narrow:
            continue
        distance = costs.PREFETCH_BYTES // size
        if any(a.extent != 1 and a not in variables_of(offset) for a in schedule.common):
            distance = max(costs.REREAD_PREFETCH_BYTES // size, hint(unsplit(lane).extent))
        ahead = _reached_after(stage, offset, distance)
        for step in _lines(lane, tensor):
            stage.prefetch(tensor, substitute(offset, {lane: step}) + ahead)


def prefetch_strips(schedule: Schedule, strip: Var, target: Target) -> None:
    """Going down a narrow `strip` of columns, fetch it a few rows on. The hardware follows only
    long runs."""
    seen = {hint.tensor for stage in schedule.stages for hint in stage.prefetches}
    for tensor, stage, lane, offset in _contiguous_accesses(schedule):
        size, others = hint(strip.extent) * tensor.dtype.itemsize, roots(strip)
        own = (a for a in stage.loops if a not in schedule.common and roots(a) != others)
        steps = [step for axis in own if (step := stride_along(offset, axis))]
        is_narrow = steps and hint(strip.extent) < abs(hint(steps[-1]))
        is_large = example_bytes(tensor) > target.l2_bytes
        if is_narrow and is_large and size <= costs.FOLLOWED_RUN_BYTES and tensor not in seen:
            seen.add(tensor)
            rows = max(costs.PREFETCH_BYTES // size, costs.FOLDED_ROWS)
            for step in _lines(lane, tensor):
                stage.prefetch(tensor, substitute(offset, {lane: step}) + rows * steps[-1])


def prefetch_pixels(schedule: Schedule, target: Target) -> None:
    """Fetch along the rows of large images. Between short pixels there is so much other work that
    few of their loads and stores are in flight at once."""
    for stage, lane in ((stage, stage.lane) for stage in schedule.stages if stage.lane):
        for access, offset in argument_offsets(schedule, stage).items():
            tensor = access.tensor
            is_large = example_bytes(tensor) > target.cores * target.l2_bytes
            if is_large and stride_along(offset, lane) == 1 and not schedule.journal.is_open:
                ahead = costs.PREFETCH_BYTES // tensor.dtype.itemsize
                for step in _lines(lane, tensor):
                    stage.prefetch(tensor, substitute(offset, {lane: step}) + ahead)


def prefetch_gathered_rows(schedule: Schedule, target: Target) -> None:
    """While vectors gather from one row of a large tensor, fetch the next row in order. The
    hardware cannot follow the gather."""
    for stage, lane in ((stage, stage.lane) for stage in schedule.stages if stage.lane):
        for read, offset in argument_offsets(schedule, stage).items():
            found, size = lookups_in([offset]), read.tensor.dtype.itemsize
            if len(found) != 1 or lane not in found[0].variables:
                continue
            start, length = offset - found[0], found[0].extent
            if lookups_in([start]) or lane in variables_of(start) or not variables_of(start):
                continue
            spread = math.ceil(hint(length) / max(hint(unsplit(lane).extent), 1))
            is_dense = spread <= costs.SPARSEST_PREFETCHED_GATHER
            fits = hint(length) * size <= target.l2_bytes // costs.RESIDENT_L2_SHARE
            if is_dense and fits and example_bytes(read.tensor) > target.l2_bytes:
                position = values_of(stage.loops)[unsplit(lane)] - lane
                for step in range(0, spread * hint(lane.extent), CACHE_LINE // size):
                    stage.prefetch(read.tensor, start + length + spread * position + step)


def _reached_after(stage: Stage, offset: Index, count: int) -> Index:
    """How far `offset` has moved after `count` more elements. Its contiguous runs may be short and
    far apart, as one head's are in a sequence of tokens."""
    run = 1
    for axis in reversed([axis for axis in stage.loops if axis.extent != 1]):
        step = stride_along(offset, axis)
        if not step or run >= count or stage.marks.get(axis) is Mark.UNROLL:
            break
        if run > 1 and abs(hint(step)) > count // 2:
            return step * (count // run)
        run *= max(hint(axis.extent), 1)
    return count


def prefetch_next_chunk(schedule: Schedule, target: Target) -> None:
    """Where passes take turns on a chunk of rows, the slowest fetches the next chunk."""
    passes: dict[Tensor, list[tuple[Stage, Var, Index]]] = defaultdict(list)
    for tensor, stage, lane, offset in _contiguous_accesses(schedule):
        is_large = example_bytes(tensor) > target.cores * target.l2_bytes
        if is_large and tensor in schedule.cluster.inputs:
            passes[tensor].append((stage, lane, offset))
    for tensor, readers in passes.items():
        stage, lane, offset = max(readers, key=lambda reader: instructions(reader[0].node.bodies))
        chunks = [a for a in schedule.common if a in variables_of(offset)][-1:]
        if chunks and len({reader[0] for reader in readers}) > 1:
            ahead = substitute(offset, {chunks[0]: chunks[0] + 1, lane: 0})
            for step in _lines(lane, tensor):
                stage.prefetch(tensor, ahead + step)


def prefetch_looked_up_rows(
    schedule: Schedule, stage: Stage, row: Read, lane: Var, target: Target
) -> None:
    """A ragged reduction fetches the row that a later term looks up, perhaps in the next bag."""
    assert isinstance(stage.node, Reduce) and stage.node.ragged
    tensor = row.tensor
    is_long = hint(unsplit(lane).extent) * tensor.dtype.itemsize > costs.FOLLOWED_RUN_BYTES
    if is_long and example_bytes(tensor) < costs.HUGE_BYTES:
        return
    length = max(min(hint(lane.extent), hint(unsplit(lane).extent)), 1)
    fewest, most = costs.PREFETCHED_ROWS
    distance = max(
        min(costs.PREFETCHED_ROW_BYTES // (length * tensor.dtype.itemsize), most), fewest
    )
    offset = _looked_up_later(schedule, stage, row, stage.node.ragged.loop, distance, target)
    for step in range(0, length, CACHE_LINE // tensor.dtype.itemsize):
        if offset is not None:
            stage.prefetch(tensor, substitute(offset, {lane: step}))


def prefetch_scattered(schedule: Schedule, target: Target) -> None:
    """A scatter of single elements over a large tensor fetches one that it will update later."""
    for stage in schedule.stages:
        if not isinstance(node := stage.node, Scatter) or stage.lane or not stage.loops:
            continue
        place, loop = own_element(node, node.result), stage.loops[-1]
        found = lookups_in([schedule.offset(stage, place)])
        if any(
            loop in each.variables and _bytes_reached(each, place) > target.l2_bytes
            for each in found
        ):
            offset = _looked_up_later(
                schedule, stage, place, loop, costs.PREFETCHED_UPDATES, target
            )
            if offset is not None:
                stage.prefetch(place.tensor, offset)


def _bytes_reached(position: Lookup, access: Read) -> int:
    return hint(position.extent) * access.dtype.itemsize


def _clamped(index: Index, extent: Index) -> Index:
    return maximum(minimum(index, extent - 1), 0)


def _looked_up_later(
    schedule: Schedule, stage: Stage, access: Read, loop: Var, distance: int, target: Target
) -> Index | None:
    """The offset that `access` will look up `distance` steps on, if a prefetch can and should.

    That step may not exist, so each read on the way is clamped to both ends of its axes. A position
    that is out of range is no error in a prefetch. But no step of a schedule can name a lookup.
    """
    is_known = not any(schedule.is_temporary(read.tensor) for read in reads_in([access]))
    if schedule.journal.is_open or not is_known or example_bytes(access.tensor) <= target.l2_bytes:
        return None

    def later(expr: Expr) -> Expr:
        if not isinstance(expr, Read) or loop not in expr.variables:
            return expr
        ahead = [substitute(index, {loop: loop + distance}) for index in expr.at]
        tensor, strides = expr.tensor, dense_strides(expr.tensor.shape)
        if tensor.layout == strides:  # Its offset then needs no division.
            return tensor[unflatten(_clamped(dot(ahead, strides), tensor.size), tensor.shape)]
        return tensor[tuple(map(_clamped, ahead, tensor.shape))]

    offset, moved = schedule.offset(stage, access), {}
    for found in (each for each in lookups_in([offset]) if loop in each.variables):
        if any(
            loop in inner.variables for e in walk([found.value]) for inner in lookups_in(e.indices)
        ):
            return None
        moved[found] = lookup(Rewriter(replace=later)(found.value), found.extent)
    return substitute(offset, moved)


def prefetch_epilogue(
    schedule: Schedule, part: Stage, epilogue: Sequence[Stage], rows: Var, target: Target
) -> None:
    """While `part` accumulates a tile, fetch that tile of its epilogue's large tensors.
    After a shallow contraction, the epilogue would otherwise spend much of the time waiting."""
    terms, lane = [a for a in part.loops if part.carries(a) and a.extent != 1], part.lane
    depth = example_count(terms)
    fewest, most = costs.EPILOGUE_PREFETCH_TERMS
    if len(terms) != 1 or lane is None or not fewest <= hint(unsplit(terms[0]).extent) <= most:
        return
    # The rows take turns, and each still comes up once for every cache line.
    row = next(axis for axis in part.marks if axis is not lane)
    turn = terms[0] % next_power_of_two(hint(row.extent))
    at = {rows: substitute(values_of(part.loops)[rows], {row: turn})}
    at[lane] = terms[0] * lane.extent // next_power_of_two(depth)
    large = [
        (tensor, offset)
        for tensor, stage, _, offset in _contiguous_accesses(schedule)
        if stage in epilogue and stride_along(offset, rows)
        if example_bytes(tensor) > target.l2_bytes // 2
    ]
    if any(tensor in schedule.cluster.inputs for tensor, _ in large):  # No one waits for a store.
        for tensor, offset in large[: costs.MOST_EPILOGUE_PREFETCHES]:
            part.prefetch(tensor, substitute(offset, at))


def prefetch_panels(
    schedule: Schedule, part: Stage, factor: Expr, row_tile: Index = 0, tiles: Index = 1
) -> None:
    """Fetch the panels behind `factor` at an even pace, however many `tiles` of rows a call has.

    One tile fetches a fixed distance ahead of itself. Several share the work, and keep further
    ahead, since the first of them reads a whole panel. Tables, such as int4's, go in proportion.
    """
    largest, is_copied = (
        largest_read(reads := reads_in([factor])),
        factor not in walk(part.node.bodies),
    )
    is_near = hint(tiles) <= costs.MOST_NEAR_TILES and not is_copied
    for read in reads:
        offset, itemsize = schedule.offset(part, read), read.dtype.itemsize
        inner = [a for a in part.loops if a in part.marks or part.carries(a)]
        terms = [a for a in inner if a not in part.marks and a in variables_of(offset)]
        start, depth = substitute(offset, dict.fromkeys(inner, 0)), example_count(terms)
        size = hint(bounds_of(offset - start)[1] or 0) + 1
        share = ceil_div(math.ceil(size / depth), tiles)
        lead = (
            costs.PANEL_PREFETCH_BYTES * example_bytes(read.tensor) // example_bytes(largest.tensor)
        )
        ahead = start + lead // itemsize + size - (0 if is_copied else depth * share)
        most = share if isinstance(share, int) else size / depth
        for line in range(lines := math.ceil(most * itemsize / CACHE_LINE)):
            at = ahead + (row_tile * depth + _ordinal(terms)) * share + share * line // lines
            part.prefetch(read.tensor, at, is_near)


def prefetch_columns(schedule: Schedule, part: Stage, epilogue: Sequence[Stage]) -> None:
    """Before `part` sums a panel, fetch what the epilogue reads for those columns, such as their
    scales. The weights have pushed it out of every cache since the last call."""
    for tensor, stage, lane, offset in _contiguous_accesses(schedule):
        if stage in epilogue and tensor in schedule.cluster.inputs:
            for step in _lines(lane, tensor):
                part.prefetch(tensor, substitute(offset, {lane: step}), is_near=True)


def prefetch_next_columns(
    schedule: Schedule, copies: Sequence[Stage], width: int, target: Target
) -> None:
    """Stages that move `width` columns of each row in or out fetch those of the next task."""
    for tensor, stage, lane, offset in _contiguous_accesses(schedule):
        is_large = example_bytes(tensor) > target.cores * target.l2_bytes
        if stage in copies and is_large and width < hint(unsplit(lane).extent):
            for step in _lines(lane, tensor):
                stage.prefetch(tensor, substitute(offset, {lane: step}) + width)


class FactorPrefetcher:
    """Adds prefetches of one factor to `part`, the stage that accumulates a contraction's tile.

    Where a method takes `tiles`, that many iterations of the loop `row_tile` pass over the current
    data, and each fetches its share of the next.
    """

    def __init__(self, schedule: Schedule, part: Stage, factor: Read) -> None:
        assert part.lane is not None
        self._schedule, self._part, self._tensor = schedule, part, factor.tensor
        self._lane, self._width = part.lane, hint(part.lane.extent)
        self._offset, self._line = (
            schedule.offset(part, factor),
            CACHE_LINE // factor.dtype.itemsize,
        )
        self._terms = [axis for axis in part.loops if part.carries(axis)]

    def next_rows(self, row: Var, panels: Sequence[Var], target: Target) -> None:
        """While a tile of broadcast rows meets each panel in turn, fetch the next tile's rows."""
        tensor, part, pitch = self._tensor, self._part, stride_along(self._offset, row)
        if self._schedule.is_temporary(tensor) or example_bytes(tensor) <= target.l2_bytes // 2:
            return
        # With an uneven pitch, each prefetch would take a division. With a pitch of whole cache
        # ways, the next rows would evict the current ones.
        if pitch is None or hint(pitch or 1) * tensor.dtype.itemsize % costs.L1_WAY_BYTES == 0:
            return
        share = math.ceil(hint(row.extent) / example_count(panels))
        first = sum((panel * share for panel in panels if panel.extent != 1), row.extent)
        rows = [first + number for number in range(share)]
        if share > costs.MOST_TILE_PREFETCHES:
            # The rows take turns, and each still comes up once for every cache line.
            term = [axis for axis in self._terms if axis not in part.marks][-1]
            rows = [row.extent + term % next_power_of_two(hint(row.extent))]
        for each in rows:
            self._fetch({**dict.fromkeys(part.marks, 0), row: each})

    def next_panel(self, blocks: Sequence[Var], row_tile: Var, tiles: int) -> None:
        lane, width, terms, line = self._lane, self._width, self._terms, self._line
        step, depth = stride_along(self._offset, lane), example_count(terms)
        if step is None:
            return
        start: dict[Var, Index] = dict.fromkeys([*terms, lane], 0)
        is_packed = self._tensor in self._schedule.cluster.panels
        # Packed terms may share an element, as int4's do.
        last = bounds_of(self._offset - substitute(self._offset, start))[1] if is_packed else None
        skipped: Index = depth * width if last is None else last + 1
        share = math.ceil(hint(skipped) / depth / tiles)
        if step == 1 and not is_packed:  # Each term has a few lines, far from the next term's.
            lines = math.ceil(width / line)
            for number in range(share := math.ceil(lines / tiles)):
                self._fetch({lane: width + (row_tile * share + number) % lines * line})
            return
        if not is_packed:  # In packed panels, the next block follows this one directly.
            start |= {**dict.fromkeys(blocks, 0), lane: width}
            skipped *= _ordinal(blocks)
        for further in range(0, share, line):
            self._fetch(start, skipped + (row_tile * depth + _ordinal(terms)) * share + further)

    def next_block(self, blocks: Sequence[Var], row_tile: Var, tiles: int) -> None:
        """For a panel that is packed a block of terms at a time, whose columns lie apart."""
        if stride_along(self._offset, self._lane) == 1:
            self.next_panel(blocks, row_tile, tiles)
            return
        terms, width, (block,) = self._terms, self._width, blocks
        count, share = hint(block.extent), math.ceil(width / tiles)
        # A tile's columns take turns, and each still comes up once for every cache line.
        turns = min(next_power_of_two(share), self._line)
        for first in range(0, share, turns):
            column = (block + 1) // count * width + row_tile * share + first + terms[-1] % turns
            at = {**dict.fromkeys(terms, 0), block: (block + 1) % count, self._lane: column}
            self._fetch(at, _ordinal(terms))

    def next_band(self, blocks: Sequence[Var], tile: Sequence[Var], tiles: int) -> None:
        """Each tile fetches a few of the next block's terms, across the whole band. It does so a
        little at each step, since a burst of prefetches would stall the multiplications.

        `tile` has the loops over row tiles and panels. After the last block comes the next band.
        """
        (*_, panel), (*_, block), term = tile, blocks, self._terms[-1]
        panels, depth = hint(panel.extent), hint(term.extent)
        band, share = panels * self._width, math.ceil(depth / (tiles * panels))
        step = math.ceil(band / depth)
        turns = min(
            next_power_of_two(share), max(next_power_of_two(self._line // step + 1) // 2, 1)
        )
        share = turns * math.ceil(share / turns)
        wraps = (block + 1) // block.extent if len(blocks) == 1 else 0
        for first, column in itertools.product(range(0, share, turns), range(0, step, self._line)):
            self._fetch(
                {
                    block: block + 1 - wraps * block.extent,
                    term: _ordinal(tile) * share + first + term % turns,
                    panel: wraps * panels,
                    self._lane: term * step + column,
                }
            )

    def along_band(self) -> None:
        """Where a band is read in place, each term's row is a stream of its own."""
        for column in _lines(self._lane, self._tensor):
            self._fetch({self._lane: column + costs.BAND_PREFETCH_LINES * self._line})

    def _fetch(self, at: Mapping[Var, Index], further: Index = 0) -> None:
        self._part.prefetch(self._tensor, substitute(self._offset, at) + further)


def _ordinal(loops: Sequence[Var]) -> Index:
    """The number of the current iteration of nested `loops`."""
    return dot(loops, dense_strides(axis.extent for axis in loops))
