"""The scheduler for attention with a few queries, whose keys `simplify/key_chunks.py` has cut.

    parallel head of keys, chunk:
      for key: unroll query: vectorize feature: part[key, query, feature] += q[...] * k[...]
      for query: the sums of those lanes, for a vector of keys at once; then the softmax
      for key: unroll query: vectorize feature: total[query, feature] += weight[...] * v[...]

So each key and value is loaded once for all the queries that share it.
"""

from __future__ import annotations

import math

from axloom import costs
from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import OuterLoops, is_worth_threads, share
from axloom.compiler.schedule.automatic.limits import limit_masked_loops
from axloom.compiler.schedule.automatic.vectors import unroll_around
from axloom.compiler.schedule.axes import Inner, Outer, unsplit
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.compiler.schedule.staging import cache_write, rfactor
from axloom.hardware import CACHE_LINE, Target
from axloom.ir.axes import KeyChunk
from axloom.ir.contraction import is_sum_of_products
from axloom.ir.expr import Read
from axloom.ir.index import Var, hint, next_power_of_two, stride_along
from axloom.ir.rewrite import substitute


def schedule_key_chunks(schedule: Schedule, target: Target) -> OuterLoops | None:
    stages, shared = list(schedule.stages), schedule.shared
    chunks = [axis for axis in shared if isinstance(axis, KeyChunk)]
    if not chunks:
        return None
    products = {s: read for s in stages if (read := _streamed(schedule, s, chunks[0]))}
    key = stages[0].dims[-1]
    if len(products) != 2 or stages[0] not in products or any(key not in s.loops for s in products):
        return None
    used = {axis for read in products.values() for axis in read.variables}
    tasks = [axis for axis in shared if axis in used and axis is not chunks[0]] + chunks
    inside, queries = [axis for axis in shared if axis not in tasks], list[Var]()
    if inside and isinstance(count := inside[-1].extent, int):
        most = int(costs.SIDE_BY_SIDE_REGISTER_SHARE * target.vector_registers) // 4
        if count > most:
            height = math.ceil(count / math.ceil(count / most))
            inside[-1], queries = Outer(inside[-1], height), [Inner(inside[-1], height)]
        else:
            queries = [inside.pop()]
    share(schedule, tasks + inside)
    limit_masked_loops(schedule, Var("whole", 1))
    for stage in (each for each in stages if each not in products):
        _along_keys(schedule, stage, key, 2 * target.lanes(stages[0].node.result.dtype.itemsize))
    schedule.in_whole_vectors.update(each for each in schedule.stages if each not in products)
    for stage in products:
        step = _mix_values if stage.carries(key) else _multiply_keys
        part, loop = step(schedule, stage, queries, key, target)
        _prefetch(schedule, part, products[stage], loop)
    return OuterLoops(len(tasks) if is_worth_threads(schedule) else 0)


def _streamed(schedule: Schedule, stage: Stage, chunk: Var) -> Read | None:
    """The keys or the values, if the stage multiplies by those."""
    reads = (r for r in stage.node.reads if not schedule.is_temporary(r.tensor))
    return next((r for r in reads if chunk in r.variables and is_sum_of_products(stage.node)), None)


def _along_keys(schedule: Schedule, stage: Stage, key: Var, width: int) -> None:
    """A stage of the softmax. All take the same vectors, so none needs a mask."""
    if key in stage.loops:
        vectors, lane = stage.split(key, width)
        stage.move_last([vectors, lane])
        stage.mark(lane, Mark.VECTORIZE)
        if stage.carries(key):
            rfactor(schedule, stage, [vectors])
            cache_write(schedule, stage)


def _multiply_keys(
    schedule: Schedule, stage: Stage, queries: list[Var], key: Var, target: Target
) -> tuple[Stage, Var]:
    """Summing one vector's lanes takes twice the steps of its share in a transposed square."""
    lanes = target.lanes(stage.node.result.dtype.itemsize)
    *outer, features = filter(stage.carries, stage.loops)
    vectors, lane = stage.split(features, lanes)
    square, row = stage.split(key, lanes)
    stage.move_last([square, row, *outer, vectors, *queries, lane])
    part = rfactor(schedule, stage, [*outer, vectors])
    (stored,) = cache_write(schedule, part)
    is_short = isinstance(vectors.extent, int) and vectors.extent <= costs.FOLDED_ROWS
    unroll_around(part, [*[vectors] * is_short, *queries], lane)
    unroll_around(stored, queries, lane)
    stage.move_last([*queries, lane, row])
    for each in (*cache_write(schedule, stage), stage):
        unroll_around(each, [lane] if each is stage else [], row)
    return part, row


def _mix_values(
    schedule: Schedule, stage: Stage, queries: list[Var], key: Var, target: Target
) -> tuple[Stage, Var]:
    features = [a for a in stage.loops if a not in (*schedule.common, *queries, key)][-1]
    room = costs.SIDE_BY_SIDE_REGISTER_SHARE * target.vector_registers
    vectors = 1 << int(math.log2(room / math.prod(hint(each.extent) for each in queries)))
    lanes = target.lanes(stage.node.result.dtype.itemsize)
    width = min(vectors * lanes, max(next_power_of_two(hint(features.extent)), lanes))
    _, lane = stage.split(features, width)
    stage.move_last([key, *queries, lane])
    for each in (*cache_write(schedule, stage), stage):
        unroll_around(each, queries, lane)
    return stage, key


def _prefetch(schedule: Schedule, stage: Stage, read: Read, key: Var) -> None:
    """Each key fetches a later one's row, or the part of it that the stage is at."""
    offset, size = schedule.offset(stage, read), read.dtype.itemsize
    inner = [a for a in stage.loops[stage.loops.index(key) + 1 :] if stride_along(offset, a)]
    assert stage.lane
    row = hint(unsplit(stage.lane).extent)
    start = substitute(offset, dict.fromkeys(inner, 0))
    ahead = substitute(start, {key: key + max(costs.PREFETCHED_KEY_BYTES // (row * size), 1)})
    for step in range(0, min(math.prod(hint(a.extent) for a in inner), row), CACHE_LINE // size):
        stage.prefetch(read.tensor, ahead + step)
