"""The scheduler for loop nests whose main reads are at positions that they look up.

| The positions vary along   | As in                | What the schedule does                       |
|----------------------------|----------------------|----------------------------------------------|
| a ragged reduction's terms | a bag of embeddings  | Each row of the result stays in registers    |
| the result's columns       | resizing a row       | Rows go inside columns, and share positions  |
| pixels, but not channels   | sampling on a grid   | Vectors of channels, transposed afterwards   |
| the same, channels last    | resizing an image    | Taps are unrolled, and looked up once        |

Any other loop nest is left to `streaming.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from axloom import costs
from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import (
    OuterLoops,
    best_lane,
    coalesce,
    element_bytes,
    in_memory_order,
    share_loops,
)
from axloom.compiler.schedule.automatic.prefetching import prefetch_looked_up_rows, prefetch_pixels
from axloom.compiler.schedule.automatic.vectors import finish, order_private_loops, vectorize
from axloom.compiler.schedule.axes import Inner, Outer, roots, values_of
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage, own_element
from axloom.compiler.schedule.staging import cache_write, can_run_ahead, stage_value
from axloom.hardware import Target
from axloom.ir.axes import is_unguarded, is_window, offset
from axloom.ir.expr import Guard, Read, When, lookups_in, walk
from axloom.ir.graph import Map, Reduce, example_count
from axloom.ir.index import (
    Index,
    Quotient,
    Var,
    atoms_of,
    hint,
    next_power_of_two,
    stride_along,
    variables_of,
)
from axloom.ir.rewrite import substitute
from axloom.ir.work import example_step, example_work, largest_read


def schedule_gathers(schedule: Schedule, target: Target) -> OuterLoops | None:
    is_plain = all(isinstance(stage.node, Map | Reduce) for stage in schedule.stages)
    least = max(map(_work, schedule.stages)) // costs.MINOR_STAGE_SHARE
    major = (stage for stage in schedule.stages if is_plain and _work(stage) >= least)
    found = [(stage, read) for stage in major if (read := _main_gather(stage))]
    if not found or schedule.cluster.stencil:
        return None
    coalesce(schedule)
    attempts = _with_ragged_terms, _with_channel_vectors, _with_channels_last, _with_rows_inside
    for stage, read in sorted(found, key=lambda pair: -_work(pair[0])):
        for attempt in attempts:
            if outer_loops := attempt(schedule, stage, read, target):
                return outer_loops
    return None


def _work(stage: Stage) -> int:
    """A division by a symbolic size counts as a gather, since each lane makes its own."""
    last = (index for read in stage.node.reads for index in read.at[-1:])
    quotients = (a for index in last for a in atoms_of(index) if isinstance(a, Quotient))
    divides = any(each.variables and not isinstance(each.divisor, int) for each in quotients)
    return example_work(stage.node) * (costs.GATHER_INSTRUCTIONS if divides else 1)


def _main_gather(stage: Stage) -> Read | None:
    reads = [r for r in stage.node.reads if _is_uneven(stage, r) or _repeats(stage, r)]
    return largest_read(reads) if reads else None


def _is_uneven(stage: Stage, read: Read) -> bool:
    """Whether an index is looked up, or is a window that moves by a fraction of a step."""
    windows = (index for index in read.at if is_window(index, stage.node))
    return bool(read.children) or any(
        isinstance(atom, Quotient) and atom.variables < variables_of(index)
        for index in windows
        for atom in atoms_of(index)
    )


def _repeats(stage: Stage, read: Read) -> bool:
    """Whether each element of a row goes to a few adjacent ones of the result, as in upsampling.
    In a stack, it goes to only one of them."""
    pair = _with_pixels(stage) if isinstance(stage.node, Map) else []
    if [stride_along(_in_loops(stage, read), loop) for loop in pair] != [1, 0]:
        return False
    repeated = hint(pair[1].extent * read.tensor.size)
    if any(repeated * costs.CACHED_REUSE < hint(tensor.size) for tensor in stage.node.inputs):
        return False  # It is a table, such as a group norm's means, beside a far larger input.
    choices = (expr for expr in walk(stage.node.bodies) if isinstance(expr, When))
    return all(Guard(each.conditions).variables.isdisjoint(roots(pair[1])) for each in choices)


def _in_loops(stage: Stage, access: Read) -> Index:
    """The offset of `access` if its tensor is stored whole."""
    return substitute(offset(access), values_of(stage.loops))


def _stepping(stage: Stage, access: Read, step: Index = 1) -> Var | None:
    at = _in_loops(stage, access)
    return next((loop for loop in stage.loops if stride_along(at, loop) == step), None)


def _columns(stage: Stage) -> Var | None:
    return _stepping(stage, own_element(stage.node, stage.node.result))


def _others(schedule: Schedule, *taken: Var) -> list[Var]:
    shared = (loop for loop in schedule.shared if loop not in taken)
    return in_memory_order(schedule, schedule.stages, shared)


def _finish_stages(schedule: Schedule, target: Target, own: Callable[[Stage], Var | None]) -> None:
    """`own` finishes some stages, and gives the loops of their vectors. The rest choose theirs."""
    chosen: dict[Stage, Var | None] = {}
    rest: list[Stage] = []
    for stage in list(schedule.stages):
        chosen[stage] = own(stage)
        if chosen[stage] is None:
            laid_out = {s: a for s, a in chosen.items() if a and {*roots(a)} <= {*s.node.axes}}
            private = [loop for loop in stage.loops if loop not in schedule.common]
            _, chosen[stage] = best_lane(schedule, stage, private, target, laid_out)
            rest.append(stage)
    for stage in rest:
        alike = [other for other in rest if chosen[other] is chosen[stage]]
        vectorize(schedule, stage, chosen[stage], target, alike)


def _with_ragged_terms(
    schedule: Schedule, main: Stage, read: Read, target: Target
) -> OuterLoops | None:
    """for bag: for term: vectorize column: sum[column] += table[row[start[bag] + term], column]"""
    columns = _stepping(main, read)
    if not (isinstance(main.node, Reduce) and main.node.ragged and columns):
        return None
    lanes = target.lanes(element_bytes(main))
    most = lanes * target.vector_registers // costs.RAGGED_REGISTER_SHARE // len(main.results)
    width = min(next_power_of_two(max(hint(columns.extent), lanes)), most)
    outer = _others(schedule, columns)
    if example_count(outer) < target.cores and columns in schedule.shared:
        outer.append(Outer(columns, width))
    # The cluster's work counts a gather for each element, but a whole row shares one lookup.
    outer_loops = share_loops(schedule, outer, target, costs.TASK_WORK * costs.GATHER_INSTRUCTIONS)
    lane = Inner(columns, width)

    def in_strips(stage: Stage) -> Var | None:
        if not stage.can_derive(lane) or stage.carries(columns):
            return None
        stage.derive(lane)
        order_private_loops(schedule, stage)
        if stage is main:
            prefetch_looked_up_rows(schedule, stage, read, lane, target)
        finish(schedule, stage, [], lane)
        return columns

    _finish_stages(schedule, target, in_strips)
    return outer_loops


def _with_channel_vectors(
    schedule: Schedule, main: Stage, read: Read, target: Target
) -> OuterLoops | None:
    """Each tile of pixels is gathered in vectors of channels. The stages around it, which find the
    positions and lay out the result, have vectors of pixels."""
    channels = _stepping(main, read)
    if channels is None:
        return None
    found = lookups_in([_in_loops(main, read)])
    moving = {loop for each in found for loop in each.variables if not main.carries(loop)}
    least = hint(main.node.result.size) // max(hint(channels.extent), 1) // costs.MINOR_STAGE_SHARE
    per_pixel = (stage for stage in schedule.stages if hint(stage.node.result.size) >= least)
    pixels = next((loop for loop in map(_columns, per_pixel) if loop in moving), None)
    if not pixels or hint(channels.extent) < costs.FEWEST_GATHERED_CHANNELS:
        return None
    tiles = [Outer(pixels, costs.GATHERED_PIXELS)] if pixels in schedule.shared else []
    outer = [*_others(schedule, channels, pixels), *tiles]
    if example_count(outer) < target.cores and channels in schedule.shared:
        return None  # The threads need the loop over the channels.
    is_transposed = _columns(main) is pixels and schedule.escapes(main)
    outer_loops = share_loops(schedule, outer, target)
    if is_transposed:
        cache_write(schedule, main)

    _finish_stages(
        schedule,
        target,
        lambda stage: _along_channels(schedule, stage, channels, target) if stage is main else None,
    )
    return outer_loops


def _with_channels_last(
    schedule: Schedule, main: Stage, read: Read, target: Target
) -> OuterLoops | None:
    """for pixel: for strip: unroll tap: vectorize c: y[pixel, c] += x[at[tap, pixel], c] * ..."""
    channels = _stepping(main, read)
    if not channels or channels is not _columns(schedule.stages[-1]) or main.carries(channels):
        return None
    taps, outer = list(filter(main.carries, main.loops)), _others(schedule, channels)
    is_wide = hint(channels.extent) >= costs.FEWEST_GATHERED_CHANNELS
    has_tasks = example_count(outer) >= target.cores
    if not (read.children and taps and _are_few(taps) and is_wide and has_tasks):
        return None
    outer_loops = share_loops(schedule, outer, target)

    def own(stage: Stage) -> Var | None:
        if channels not in stage.loops or stage.carries(channels):
            return None
        order_private_loops(schedule, stage)
        return _along_channels(schedule, stage, channels, target)

    _finish_stages(schedule, target, own)
    prefetch_pixels(schedule, target)
    return outer_loops


def _along_channels(schedule: Schedule, stage: Stage, channels: Var, target: Target) -> Var:
    width = min(next_power_of_two(hint(channels.extent)), 4 * target.lanes(element_bytes(stage)))
    strips, lane = stage.split(channels, width)
    taps = [a for a in stage.loops if stage.carries(a) and a not in (strips, lane)]
    stage.move_last([strips, *taps])
    _finish_with_taps(schedule, stage, taps, lane)
    return lane


def _finish_with_taps(schedule: Schedule, stage: Stage, taps: Sequence[Var], lane: Var) -> None:
    for loop in taps if _are_few(taps) else ():
        stage.mark(loop, Mark.UNROLL)
    finish(schedule, stage, [], lane)


def _are_few(taps: Sequence[Var]) -> bool:
    are_fixed = all(isinstance(loop.extent, int) for loop in taps)
    return are_fixed and example_count(taps) <= costs.UNROLLED_GATHERS


def _with_rows_inside(
    schedule: Schedule, main: Stage, read: Read, target: Target
) -> OuterLoops | None:
    """The positions, their checks and the weights are then found once for a tile of rows.

    for row: for column:                    for tile: for vector: for row < 16: vectorize lane:
      y[row, column] = x[row, at[column]]  =>     y[row, ...] = x[row, at[16*vector + lane]]
    """
    lanes = target.lanes(element_bytes(main))
    across = _with_pixels(main) or [loop for loop in [_columns(main)] if loop]
    rows = _rows(main, read, across) if 2 * example_count(across) > lanes else None
    if rows is None or _merging_idles_threads(schedule, across, rows, target):
        return None
    columns = _merge_short_columns(schedule, main) if len(across) > 1 else across[0]
    height = costs.GATHERED_ROWS
    if isinstance(rows.extent, int):
        height = math.ceil(rows.extent / math.ceil(rows.extent / height))
    outer = [Outer(a, height) if a is rows else a for a in _others(schedule, columns)]
    blocks = math.ceil(2 * target.cores / example_count(outer))
    if blocks > 1 and columns in schedule.shared:
        block = lanes * math.ceil(max(hint(columns.extent), 1) / (blocks * lanes))
        outer.append(Outer(columns, block))
        columns = Inner(columns, block)
    outer_loops = share_loops(schedule, outer, target)
    row = Inner(rows, height)

    def in_tiles(stage: Stage) -> Var | None:
        if not all(stage.can_derive(a) and not stage.carries(a) for a in (row, columns)):
            return None
        stage.derive(row)
        vectors, lane = stage.split(stage.derive(columns), lanes)
        taps = list(filter(stage.carries, stage.loops))
        stage.move_last([vectors, row, *taps] if _are_few(taps) else [vectors, *taps, row])
        _expand_tables(schedule, stage, rows, lane)
        _finish_with_taps(schedule, stage, taps, lane)
        return columns

    _finish_stages(schedule, target, in_tiles)
    return outer_loops


def _expand_tables(schedule: Schedule, stage: Stage, rows: Var, lane: Var) -> None:
    """Give each lane its own entry of a table of pixels, once for all the rows."""
    for read in stage.node.reads:
        at = schedule.offset(stage, read)
        is_table = read.variables.isdisjoint(roots(rows)) and is_unguarded(read)
        if is_table and stride_along(at, lane) is None and can_run_ahead(stage.node, read):
            stage_value(schedule, stage, read, f"{read.tensor.name}_t").mark(lane, Mark.VECTORIZE)


def _rows(stage: Stage, read: Read, across: Sequence[Var]) -> Var | None:
    """If vectors `across` must gather `read`: a loop along which the positions stay the same.

    It is the nearest in memory, but a long one that moves `read` evenly comes first, since more is
    then hoisted out of it.
    """
    at, run = _in_loops(stage, read), _stepping(stage, read)
    varying = [a for a in atoms_of(at) if a not in across and not a.variables.isdisjoint(across)]
    has_run = run and run not in across and hint(run.extent) >= costs.FEWEST_GATHERED_CHANNELS
    if has_run or not (varying or _repeats(stage, read)):
        return None
    free = variables_of(at).difference(across, *(atom.variables for atom in varying))
    written = _in_loops(stage, own_element(stage.node, stage.node.result))

    def distance(loop: Var) -> tuple[bool, int]:
        is_long = 2 * hint(loop.extent) >= costs.GATHERED_ROWS
        return not is_long or stride_along(at, loop) is None, example_step(written, loop)

    kept = (loop for loop in stage.loops if loop in free and not stage.carries(loop))
    return min(kept, key=distance, default=None)


def _merging_idles_threads(
    schedule: Schedule, across: list[Var], rows: Var, target: Target
) -> bool:
    """Pixels that only some stages merge with their colours are no longer a shared loop."""
    if len(across) < 2 or across[0] not in schedule.shared:
        return False
    tiles = max(hint(rows.extent) // costs.GATHERED_ROWS, 1) if rows in schedule.shared else 1
    tasks = tiles * example_count(a for a in schedule.shared if a not in (*across, rows))
    return tasks < target.cores and any(_with_pixels(stage) != across for stage in schedule.stages)


def _with_pixels(stage: Stage) -> list[Var]:
    """If the result's columns are too few for a vector, as three colours are: the loop around them,
    and the columns."""
    columns = _columns(stage)
    if columns is None or hint(columns.extent) >= costs.FEWEST_GATHERED_CHANNELS:
        return []
    pixels = _stepping(stage, own_element(stage.node, stage.node.result), columns.extent)
    return [pixels, columns] if pixels and pixels is not columns else []


def _merge_short_columns(schedule: Schedule, main: Stage) -> Var:
    """Returns the merged loop of `main`. Stages before it may have other pixels."""
    _, columns = _with_pixels(main)
    pairs = {s: pair for s in schedule.stages if (pair := _with_pixels(s))[1:] == [columns]}
    taken = {loop for pair in pairs.values() for loop in pair}
    merged = {stage: stage.merge(*pair) for stage, pair in pairs.items()}
    is_shared = taken <= {*schedule.shared} and {*map(merged.get, schedule.stages)} == {
        merged[main]
    }
    schedule.shared = [loop for loop in schedule.shared if loop not in taken]
    schedule.shared += [merged[main]] if is_shared else []
    return merged[main]
