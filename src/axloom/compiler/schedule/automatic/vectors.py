"""A stage's innermost loops: vectors, accumulators, and transposed copies of strided operands.

Depthwise convolution and pooling reduce several neighbouring windows at once. The windows then
share their loads, and their chains of additions hide each other's latency.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import dropwhile, takewhile

from axloom import costs
from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import (
    argument_offsets,
    element_bytes,
    in_memory_order,
    interleaved_loop,
    is_short_stride,
)
from axloom.compiler.schedule.axes import roots, unsplit, values_of
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage, own_element
from axloom.compiler.schedule.staging import cache_write, can_run_ahead, rfactor, stage_value
from axloom.hardware import Target
from axloom.ir.axes import is_unguarded, is_window, repeating_loops, shuffled_axes
from axloom.ir.combiners import ARGMAX, ARGMIN, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Read, When, example_bytes, walk
from axloom.ir.graph import Map, Reduce, Scan, Scatter, example_count
from axloom.ir.index import (
    Index,
    Quotient,
    Var,
    atoms_of,
    hint,
    next_power_of_two,
    product,
    stride_along,
    variables_of,
)
from axloom.ir.rewrite import substitute
from axloom.ir.work import example_step, executed_instructions, instructions

_LONGEST_CHAIN = 256
"""The most terms that a float32 accumulator takes. The numerics contract rests on this."""


def vector_width(stages: Sequence[Stage], axis: Var, target: Target) -> int:
    """Lanes for `axis`: several registers' worth, so that independent chains hide latency."""
    shuffled = (loop for s in stages for r in s.node.reads for loop in shuffled_axes(r).values())
    if axis in shuffled and hint(axis.extent).bit_count() == 1:
        return hint(axis.extent)  # The whole axis is loaded once, and permuted in registers.
    if (
        len(stages) == 1
        and stages[0].carries(axis)
        and (own := _fold_width(stages[0], axis, target))
    ):
        return own
    heaviest = max(executed_instructions(stage.node.expressions) for stage in stages)
    accumulates = all(
        stage.carries(axis) and (len(stage.results) == 1 or sums_two_values(stage))
        for stage in stages
    )
    has_windows = len(stages) == 1 and windows_of(stages[0])
    has_long_chains = accumulates or has_windows or heaviest >= costs.LATENCY_BOUND_INSTRUCTIONS
    registers = 1 if heaviest >= costs.SPILLING_INSTRUCTIONS else 4 if has_long_chains else 2
    lanes = target.lanes(element_bytes(max(stages, key=lambda stage: example_count(stage.loops))))
    registers = min(registers, target.vector_bytes // lanes)  # At most a byte vector's lanes.
    needed = next_power_of_two(max(hint(axis.extent), 2))
    return min(registers * lanes, needed if isinstance(axis.extent, int) else max(needed, lanes))


def _fold_width(stage: Stage, axis: Var, target: Target) -> int | None:
    """The lanes of a fold along `axis` that needs another width than a sum of floats does."""
    node, length = stage.node, hint(axis.extent)
    widest = max(result.dtype.itemsize for result in node.results)
    if isinstance(node, Scan):  # Each doubling of the lanes takes another step.
        return min(target.lanes(max(widest, 4)), next_power_of_two(max(length, 2)))
    if not isinstance(node, Reduce) or instructions(node.bodies) >= costs.CHEAP_BODY:
        return None
    if node.combiner in (ARGMAX, ARGMIN):  # A step waits for two comparisons and a blend.
        width = target.lanes(widest) * target.vector_registers // costs.ARG_EXTREME_REGISTER_SHARE
    elif node.result.dtype.is_integer and widest < 4:
        width = 4 * target.lanes(max(expr.dtype.itemsize for expr in walk(node.bodies)))
    else:
        return None
    return width if length >= costs.FEWEST_WIDE_FOLD_STEPS * width else None


def sums_two_values(stage: Stage) -> bool:
    """Whether the stage is a pair of sums, as the second pass of a variance is."""
    node = stage.node
    return isinstance(node, Reduce) and node.combiner is SUM and len(node.results) == 2


def windows_of(stage: Stage) -> dict[Var, Var]:
    """For each axis along which a reduction's window moves, the loop over that window's taps."""
    node = stage.node
    if not isinstance(node, Reduce) or len(node.results) > 1:
        return {}
    # A reshape may have cut an axis into pieces, which the stage's loops join again.
    loops = values_of(list(dict.fromkeys(map(unsplit, stage.loops))))
    indices = (substitute(i, loops) for r in node.reads for i in r.at if is_window(i, node))
    pairs = (sorted(variables_of(index), key=stage.carries) for index in indices)
    return {
        p[0]: p[1] for p in pairs if len(p) == 2 and hint(p[1].extent) <= costs.MOST_WINDOW_TAPS
    }


def streams_rows(schedule: Schedule, stage: Stage, axis: Var) -> bool:
    """Whether `stage` reads many rows of an argument, each contiguous along `axis`.

    Such a stage should read whole rows in turn, since a narrow strip would defeat prefetching.
    """
    own = set(stage.loops).difference([axis], schedule.shared, schedule.common)
    rows = set(filter(stage.carries, own)) or own
    if stage.carries(axis) or example_count(rows) < costs.FEWEST_STREAMED_ROWS or windows_of(stage):
        return False
    offsets = argument_offsets(schedule, stage).values()
    return any(stride_along(at, axis) == 1 and rows <= variables_of(at) for at in offsets)


def vectorize(
    schedule: Schedule, stage: Stage, axis: Var | None, target: Target, alike: Sequence[Stage] = ()
) -> None:
    """Finish a stage whose `schedule.common` loops are settled, with vectors along `axis`. If
    `alike` is given, the vector width is chosen for those stages together."""
    if axis is None:
        finish(schedule, stage, [], None)
        return
    streams = streams_rows(schedule, stage, axis)
    order_private_loops(schedule, stage)
    outer, lane = stage.split(axis, vector_width(alike or [stage], axis, target))
    stage.move_last([outer, lane] if stage.keeps_order(lane) else [outer])
    if not stage.carries(axis) and not streams:
        stage.move_first([a for a in stage.loops if not stage.carries(a) and a is not lane])
    finish(schedule, stage, [outer] if streams else [], lane)


def dot_products_side_by_side(
    schedule: Schedule, stage: Stage, rows: Sequence[Var], lane: Var
) -> None:
    """Like `finish`, but a few `rows` share each load of their common factor."""
    stage.move_last([*rows, lane])
    for part in _with_accumulators(schedule, stage, lane):
        if lane in part.loops:
            unroll_around(part, rows, lane)


def order_private_loops(schedule: Schedule, stage: Stage) -> None:
    """After the common loops, put the result's axes and then the reduced ones, in memory order."""
    settled = [axis for axis in stage.loops if axis in schedule.common]
    private = [axis for axis in stage.loops if axis not in settled]
    ordered = in_memory_order(schedule, [stage], private)
    reduced = private if isinstance(stage.node, Scan | Scatter) else ordered
    kept = [axis for axis in ordered if not stage.carries(axis)]
    stage.reorder([*settled, *kept, *filter(stage.carries, reduced)])


def finish(schedule: Schedule, stage: Stage, strip: Sequence[Var], lane: Var | None) -> None:
    """Put `strip` and `lane` innermost, and give a reduction its accumulators."""
    stage.move_last([*strip, *([lane] if lane else [])])
    private = [axis for axis in stage.loops if axis not in schedule.common]
    if lane and (short := interleaved_loop(schedule, stage, lane, private)):
        stage.move_last([short, lane])
        stage.mark(short, Mark.UNROLL)
    parts = _with_accumulators(schedule, stage, lane) if isinstance(stage.node, Reduce) else [stage]
    if strip and lane is not None and isinstance(stage.node, Reduce) and not stage.carries(lane):
        parts[:0] = _rows_in_registers(schedule, parts[0], strip, lane)
    if isinstance(stage.node, Scatter):
        _unroll_taps(stage)
    for part in parts:
        if lane is not None and lane in part.loops:
            part.mark(lane, Mark.VECTORIZE)
            stage_strided_reads(schedule, part, lane)
            if isinstance(part.node, Reduce) and not strip and not part.carries(lane):
                unroll_terms(part, [a for a in part.loops if a in part.node.over])


def _unroll_taps(stage: Stage) -> None:
    """Unroll a scatter's short inner loops, whose steps share their lookups."""
    for axis in [axis for axis in stage.loops if stage.carries(axis)][1:][-2:][::-1]:
        if not isinstance(axis.extent, int) or axis.extent > costs.UNROLLED_SCATTERS:
            break
        stage.mark(axis, Mark.UNROLL)


def unroll_terms(stage: Stage, reduced: Sequence[Var]) -> None:
    """Unroll the innermost of `reduced` while the code stays small, as for a window's taps."""
    size = instructions(stage.node.bodies)
    for axis in reversed(reduced):
        if not isinstance(axis.extent, int) or size * axis.extent > costs.UNROLLED_INSTRUCTIONS:
            break
        size *= axis.extent
        stage.mark(axis, Mark.UNROLL)


def coefficient_loops(stages: Sequence[Stage], loops: Sequence[Var]) -> list[Var]:
    """The short ones of `loops` that look up a map's coefficients, as in Winograd's transforms.
    Unrolled, the coefficients are constants, and the steps share their loads and partial sums."""
    if not all(isinstance(stage.node, Map) for stage in stages):
        return []
    shifts = (e for s in stages for e in walk(s.node.bodies) if isinstance(e, Call))
    tables = (e for e in shifts if e.op == "shift_right" and isinstance(e.args[0], Const))
    keys = {loop for table in tables if len(table.variables) == 1 for loop in table.variables}
    found = [loop for loop in loops if loop in keys and isinstance(loop.extent, int)]
    return found if example_count(found) <= costs.MOST_MIXED_MEMBERS else []


def unroll_around(stage: Stage, loops: Sequence[Var], lane: Var) -> None:
    stage.move_last([*loops, lane])
    for loop in loops:
        stage.mark(loop, Mark.UNROLL)
    stage.mark(lane, Mark.VECTORIZE)


def unroll_for_transpose(copy: Stage, axis: Var, lane: Var) -> None:
    """Unroll a block of `axis` around the lanes. The emitter transposes it in registers."""
    extent = axis.extent
    if not (isinstance(extent, int) and extent <= costs.TRANSPOSE_ROWS):
        _, axis = copy.split(axis, costs.TRANSPOSE_ROWS)
    copy.move_last([axis, lane])
    copy.mark(axis, Mark.UNROLL)


def contiguous_loop(stage: Stage, offset: Index, lane: Var) -> Var | None:
    """For an access that is strided along `lane`, the loop along which it is not."""
    if stride_along(offset, lane) in (-1, 0, 1):
        return None
    return next((axis for axis in stage.loops if stride_along(offset, axis) == 1), None)


def written_row(schedule: Schedule, stage: Stage, lane: Var) -> Var | None:
    """For a map that would scatter along `lane`, a long loop of its own that it writes along.
    Transposing what it reads is far cheaper."""
    node = stage.node
    if not isinstance(node, Map) or schedule.is_temporary(node.result):
        return None
    row = contiguous_loop(stage, schedule.offset(stage, own_element(node, node.result)), lane)
    is_own = row and roots(row)[0] not in schedule.cluster.shared
    return row if row and is_own and hint(row.extent) >= costs.TRANSPOSE_ROWS else None


def _with_accumulators(schedule: Schedule, stage: Stage, lane: Var | None) -> list[Stage]:
    """The stages that `stage` becomes: partial results, their total, and copies to the results."""
    node = stage.node
    assert isinstance(node, Reduce)
    serial = [axis for axis in stage.loops if stage.carries(axis) and axis is not lane]
    chain = short_chain(stage, serial)
    is_long = chain != serial
    parts = [stage]
    if chain and (is_long or (lane is not None and stage.carries(lane))):
        parts.insert(0, rfactor(schedule, stage, chain))
    if is_long or not all(map(schedule.is_temporary, node.results)):
        parts += cache_write(schedule, stage, DType.FLOAT64 if is_long else None)
    return parts


def _rows_in_registers(
    schedule: Schedule, stage: Stage, strip: Sequence[Var], lane: Var
) -> list[Stage]:
    """A strip of accumulators lives in memory, so reduce a few rows before each update of it."""
    rows = [axis for axis in stage.loops if stage.carries(axis)][-1:]
    is_ragged = isinstance(stage.node, Reduce) and stage.node.ragged
    if not rows or is_ragged or hint(rows[0].extent) < costs.FEWEST_STREAMED_ROWS:
        return []
    _, few = stage.split(rows[0], costs.FOLDED_ROWS)
    stage.move_last([*strip, few, lane])
    folded = rfactor(schedule, stage, [few])
    if instructions(folded.node.bodies) * costs.FOLDED_ROWS <= 2 * costs.UNROLLED_INSTRUCTIONS:
        folded.mark(few, Mark.UNROLL)
    return [folded]


def short_chain(stage: Stage, serial: Sequence[Var]) -> list[Var]:
    """The innermost reduced loops that span a bounded number of terms, after a split if need be.

    Only a float32 sum loses accuracy in a long chain, so any other reduction keeps all its loops.
    So does a ragged sum, whose loop is far longer than its terms.
    """
    node = stage.node
    assert isinstance(node, Reduce)
    is_single = all(result.dtype is DType.FLOAT32 for result in node.results)
    if node.combiner is not SUM or not is_single or node.ragged:
        return list(serial)
    chain: list[Var] = []
    for axis in reversed(serial):
        terms = product(loop.extent for loop in (axis, *chain))
        if not isinstance(terms, int) or terms > _LONGEST_CHAIN:
            room = _LONGEST_CHAIN // example_count(chain)
            return [stage.split(axis, room)[1], *chain] if room >= costs.SHORTEST_CHAIN else chain
        chain.insert(0, axis)
    return chain


def stage_strided_reads(schedule: Schedule, stage: Stage, lane: Var) -> None:
    """Copy each operand that is strided along `lane` into a temporary where it is contiguous."""
    if isinstance(stage.node, Scan | Scatter) and not stage.is_elementwise:
        return
    _stage_padding(schedule, stage, lane)
    for read in stage.node.reads:
        offset = schedule.offset(stage, read)
        if stride_along(offset, lane) in (-1, 0, 1) or not is_unguarded(read):
            continue
        if unsplit(lane) in (*shuffled_axes(read).values(), *repeating_loops(read)):
            continue
        # A masked write must see its own target, to leave alone what the mask does not pick.
        is_target = read.tensor.storage is stage.node.result.storage
        if (is_target and isinstance(stage.node, Scatter)) or not can_run_ahead(stage.node, read):
            continue
        axis, name = contiguous_loop(stage, offset, lane), f"{read.tensor.name}_t"
        if _is_shuffled_in_place(stage, offset, lane):
            continue
        if axis is None or axis in schedule.common:
            if is_gathered_often(schedule, stage, read, stage.loops):
                stage_value(schedule, stage, read, name).mark(lane, Mark.VECTORIZE)
            continue
        if not isinstance(axis.extent, int) or axis.extent > costs.TRANSPOSE_ROWS:
            _, axis = stage.split(axis, costs.TRANSPOSE_ROWS)
        copy = stage_value(schedule, stage, read, name)
        unroll_for_transpose(copy, axis, lane)
        copy.mark(lane, Mark.VECTORIZE)


def _is_shuffled_in_place(stage: Stage, offset: Index, lane: Var) -> bool:
    """Whether a map should pick a strided operand out of whole registers, with no copy."""
    if not (stage.is_elementwise and is_short_stride(offset, lane)):
        return False
    axis = contiguous_loop(stage, offset, lane)
    return not axis or axis in stage.marks or example_step(offset, lane) <= costs.UNSTAGED_STRIDE


def padded_read(stage: Stage, lane: Var) -> Read | None:
    """The read of a stage that only pads a tensor, if `lane` is long enough to transpose."""
    match stage.node:
        case Map(bodies=(When(then=Read() as read, otherwise=Const()),)) if not read.children:
            return read if hint(unsplit(lane).extent) >= costs.TRANSPOSE_ROWS else None
    return None


def _stage_padding(schedule: Schedule, stage: Stage, lane: Var) -> None:
    """Pad along the source's own rows, so that the squares to transpose need no masks."""
    read = padded_read(stage, lane)
    axis = read and contiguous_loop(stage, schedule.offset(stage, read), lane)
    if not axis or axis in schedule.common or axis.extent != costs.TRANSPOSE_ROWS:
        return
    rows = stage_value(schedule, stage, stage.node.bodies[0], "rows")
    rows.move_last([lane, axis])
    rows.lay_out(rows.loops)
    rows.mark(axis, Mark.VECTORIZE)


def is_gathered_often(schedule: Schedule, stage: Stage, read: Read, loops: Sequence[Var]) -> bool:
    """Whether many tasks gather the same small table, which each thread can do once instead."""
    used = variables_of(schedule.offset(stage, read))
    inside = dropwhile(used.__contains__, loops)  # Each image of a batch may have its own part.
    repeats = example_count(takewhile(lambda axis: axis not in used, inside))
    is_small = example_bytes(read.tensor) <= costs.GATHERED_TABLE_BYTES
    return (
        repeats >= costs.GATHERED_TABLE_USES and is_small and read.tensor in schedule.cluster.inputs
    )


def moving_window(stages: Sequence[Stage], loops: Sequence[Var]) -> Var | None:
    """The last of `loops` along which the one reduction among `stages` moves its window."""
    reductions = [stage for stage in stages if not isinstance(stage.node, Map)]
    size = sum(instructions(stage.node.bodies) for stage in stages)
    if len(reductions) != 1 or size > costs.UNROLLED_INSTRUCTIONS:
        return None
    (stage,) = reductions
    windows = windows_of(stage) if example_count(stage.node.inner_axes) <= _LONGEST_CHAIN else {}
    return next((a for a in reversed(loops) if a in windows and windows[a] in stage.loops), None)


def own_moving_window(
    stages: Sequence[Stage], shared: Sequence[Var], width: int, target: Target
) -> Var | None:
    """`moving_window` among the loops that are not `shared`, if three or more windows fit."""
    own = moving_window(stages, [a for stage in stages for a in stage.loops if a not in shared])
    return own if own and windows_at_once(stages, own, width, target) > 2 else None


def has_wide_window(stage: Stage) -> bool:
    return bool(windows_of(stage)) and example_count(stage.node.inner_axes) >= costs.WIDE_WINDOW


def window_width(stages: Sequence[Stage], axis: Var, target: Target) -> int:
    """The lanes of one window, if several are reduced at once."""
    vectors = target.vector_registers // costs.WINDOW_REGISTER_SHARE
    return min(
        vector_width(stages, axis, target), target.lanes(element_bytes(stages[-1])) * vectors
    )


def windows_at_once(stages: Sequence[Stage], moving: Var, width: int, target: Target) -> int:
    """How many windows of `width` lanes fill half the registers, in tiles of even size."""
    vectors = math.ceil(width / target.lanes(element_bytes(stages[-1])))
    most = min(max(target.vector_registers // 2 // vectors, 1), costs.MOST_WINDOWS)
    # In the gradient of strided windows, a tile of whole strides knows which taps each pixel has.
    indices = (index for stage in stages for read in stage.node.reads for index in read.at)
    quotients = (a for index in indices for a in atoms_of(index) if isinstance(a, Quotient))
    strides = [a.divisor for a in quotients if a.variables == {moving}]
    stride = next((each for each in strides if isinstance(each, int) and each <= most), 1)
    if not isinstance(moving.extent, int):
        return max(min(most, costs.SYMBOLIC_WINDOWS) // stride, 1) * stride
    length = math.ceil(max(moving.extent, 1) / stride)
    return math.ceil(length / math.ceil(length / (most // stride))) * stride


def fold_side_by_side(
    schedule: Schedule, stage: Stage, moving: Var, row: Var, lane: Var, is_near: bool
) -> None:
    """Unroll `row`, the loop over a tile's windows, inside their taps. A reduction gets separate
    accumulators unless it `is_near`, which means that its result is a temporary of one tile."""
    taps = [t for a, t in windows_of(stage).items() if a is moving and isinstance(t.extent, int)]
    unroll_around(stage, [*taps, row], lane)
    if not (isinstance(stage.node, Map) or is_near):
        cache_write(schedule, stage)
    stage_strided_reads(schedule, stage, lane)
