"""Random loop nests, and the check that compaction keeps their values.

    python tests/loops/random_nests.py FIRST_SEED COUNT

A buffer's accesses follow one pattern, with slips: most nests nearly allow a shrinking that would
be wrong. Each load of interest goes to an output element of its own. Where the original reads
memory that nothing wrote, it gives NaN, and any value will do.
"""

import random
import sys
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
from nest_building import put, run_natively
from nest_interpreter import interpret_nest

from axloom import costs
from axloom.compiler.loops.compaction import compact, drop_axes
from axloom.compiler.loops.flat import flat_view, recover_flat_indices
from axloom.compiler.loops.ir import (
    Barrier,
    For,
    If,
    Let,
    LoopNest,
    Mark,
    blocks_of,
    loops_marked,
    with_blocks,
)
from axloom.compiler.loops.printer import format_nest
from axloom.compiler.loops.threads import for_cpu, synchronize_threads
from axloom.compiler.loops.verify import verify_nest
from axloom.compiler.loops.versioning import separate_tails
from axloom.errors import InvalidIRError
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, const, index_value, lookup, when
from axloom.ir.index import Symbol, Var, bounds_of, dense_strides, dot, hint, minimum

EXTENT, SIZE = 16, 3
FLOAT = DType.FLOAT32
CHOICES = Tensor("choices", (EXTENT,), DType.INT64)
INPUTS = [np.random.default_rng(0).integers(2, size=EXTENT)]


class Drawing:
    def __init__(self, seed, on_gpu):
        self.rng = rng = random.Random(seed)
        self.on_gpu, self.size = on_gpu, Symbol("n", SIZE)
        self.serial = [Var("a", 3), Var("b", 2), Var("c", rng.choice([3, self.size]))]
        self.lane, self.thread = Var("v", 2), Var("t", 3)
        self.axes = [*self.serial, self.thread if on_gpu else self.lane]
        self.marks = {self.lane: Mark.VECTORIZE, self.thread: Mark.THREAD}
        self.style = rng.choice(["free", "chain", "carry"])
        self.patterns, self.outputs, self.stores = {}, [], 0
        for name in "pqr"[: rng.randint(1, 3)]:
            pattern = [self.axis_pattern() for _ in range(rng.randint(1, 3))]
            if self.patterns and self.chance(0.9 if self.style == "chain" else 0.4):
                pattern = rng.choice([*self.patterns.values()])
            self.patterns[Tensor(name, (EXTENT,) * len(pattern), FLOAT)] = pattern
        self.written = []

    def chance(self, probability):
        return self.rng.random() < probability

    def axis_pattern(self):
        axes = self.rng.sample(self.axes, self.rng.choice([1, 1, 1, 2, 2]))
        return {axis: self.rng.choice([1, 1, 1, 1, 2, 3, -1]) for axis in axes}

    def index(self, pattern, scope):
        rng, index = self.rng, 0
        if self.chance(0.06):
            pattern = self.axis_pattern()
        for axis, stride in pattern.items():
            if axis not in scope:
                axis = rng.choice([0, 0, axis.extent - 1, *scope[-1:]])
            index += stride * axis
        index += rng.choice([0, 0, 0, 0, 0, 0, 0, 0, 1, 2])
        index += 2 * sum(stride < 0 for stride in pattern.values())
        if self.chance(0.03):
            index = rng.choice([index // 2, index % 2])
        low, high = map(hint, bounds_of(index))
        if low < 0 or high >= EXTENT - 1:
            return 0
        return lookup(CHOICES[index], 2) if self.chance(0.02) else index

    def element(self, buffer, scope):
        at = tuple(self.index(pattern, scope) for pattern in self.patterns[buffer])
        if self.chance(0.05):
            return flat_view(buffer)[dot(at, dense_strides(buffer.shape))]
        return buffer[at]

    def condition(self, scope):
        first, second = (self.rng.choice(scope) for _ in range(2))
        window = first - minimum(second, 1)
        return self.rng.choice([-first, first - 1, 1 - first, 3 - 2 * first - second, window])

    def load(self, scope):
        value = self.element(self.rng.choice(self.written), scope)
        return when([self.condition(scope)], value, 0) if scope and self.chance(0.1) else value

    def store(self, scope, buffer=None):
        buffer = buffer or self.rng.choice([*self.patterns])
        self.stores += 1
        ordinal = dot(scope, [4**depth for depth in range(len(scope))])
        value = index_value(ordinal + 1000 * self.stores).to(FLOAT)
        if self.written and self.chance({"free": 0.35, "chain": 0.9, "carry": 0.1}[self.style]):
            value += self.load(scope)
        combiner = SUM if buffer in self.written and self.chance(0.25) else None
        target = self.element(buffer, scope)
        if self.thread in scope and self.thread not in target.variables and self.chance(0.8):
            return If((-self.thread,), (self.stored(target, value, combiner),))
        if self.lane in scope and self.lane not in target.variables:
            return self.use(scope)
        if self.lane in scope and buffer in {r.tensor.storage for r in put(target, value).loads}:
            value = const(self.stores, FLOAT)  # Lanes do not see what each other store.
        return self.stored(target, value, combiner)

    def stored(self, target, value, combiner):
        self.written.append(target.tensor.storage)
        return put(target, value, combiner)

    def use(self, scope):
        output = Tensor(f"y{len(self.outputs)}", tuple(axis.extent for axis in scope), FLOAT)
        self.outputs.append(output)
        return put(output[tuple(scope)], self.load(scope) if self.written else const(0, FLOAT))

    def block(self, scope, budget):
        count = self.rng.choice([1, 2, 2, 3])
        return tuple(self.statement(scope, budget // count) for _ in range(count))

    def statement(self, scope, budget):
        rng, free = self.rng, [axis for axis in self.axes if axis not in scope]
        if self.lane in scope or not free or budget < 1 or self.chance(0.15 * len(scope)):
            return self.use(scope) if self.written and self.chance(0.55) else self.store(scope)
        if scope and self.chance(0.15):
            test = self.condition(scope)
            if self.written and self.chance(0.2):
                test = lookup((self.load(scope) > 2000).to(DType.INT64), 2) - 1
                return If((test,), (self.use(scope),))
            otherwise = self.block(scope, budget // 2) if self.chance(0.3) else ()
            return If((test,), self.block(scope, budget // 2), otherwise)
        axis = free[0] if self.chance(0.5) else rng.choice(free)
        inner = [*scope, axis]
        mark = Mark.UNROLL if isinstance(axis.extent, int) and self.chance(0.15) else None
        mark = self.marks.get(axis, mark)
        conditions = (self.condition(inner),) if self.chance(0.12) else ()
        if mark is None and self.chance(0.1):
            counter = Var("k", axis.extent)
            return For(counter, (Let(((axis, counter),), self.block(inner, budget)),))
        return For(axis, self.block(inner, budget), mark, conditions)

    def chain(self, scope):
        """A loop nest for each buffer that reads the one before, as a schedule would give."""
        for buffer in (*self.patterns, None):
            pattern = self.patterns[buffer or self.written[-1]] if buffer or self.written else []
            wanted = [a for a in self.axes if any(a in p for p in pattern) or self.chance(0.15)]
            own = [axis for axis in wanted if axis not in scope and self.lane not in scope]
            inner = [*scope, *own]
            self.written = self.written[-1:] if self.chance(0.85) else self.written
            body = (self.store(inner, buffer) if buffer else self.use(inner),)
            body += (self.statement(inner, 0),) if self.chance(0.2) else ()
            for axis in reversed(own):
                body = (For(axis, body, self.marks.get(axis)),)
            yield from body

    def carry(self, scope):
        """Stores and loads of one buffer in any order, some only in some iterations."""
        (buffer,) = self.written = [*self.patterns][:1]
        self.patterns[buffer] = [{self.rng.choice(scope): 1} for _ in buffer.shape]
        kinds = [lambda: self.store(scope, buffer), lambda: self.use(scope)]
        kinds += self.rng.sample(kinds, self.rng.randint(0, 1))
        for draw in self.rng.sample(kinds, len(kinds)):
            is_guarded = self.lane not in scope and self.chance(0.35)
            yield If((self.condition(scope),), (draw(),)) if is_guarded else draw()

    def nest(self):
        scope = self.serial[: 2 if self.style == "carry" else self.rng.choice([0, 0, 1, 1, 2])]
        scope += self.axes[-1:] if self.chance(0.2) else []
        if self.style == "free":
            body = (*self.block(scope, 4), *self.block(scope, 2))
        else:
            body = tuple(self.chain(scope) if self.style == "chain" else self.carry(scope))
        mark = (Mark.BLOCK if self.on_gpu else Mark.PARALLEL) if self.chance(0.3) else None
        for axis in reversed(scope):
            body = (For(axis, body, self.marks.get(axis, mark)),)
        return LoopNest((CHOICES,), tuple(self.outputs), (self.size,), tuple(self.patterns), body)


def joined(outputs):
    return np.concatenate([[], *(output.ravel() for output in outputs)])


def values(nest, backwards=False):
    return joined(interpret_nest(nest, INPUTS, [SIZE], backwards))


def agreed(first, *others):
    """NaN where they differ."""
    return np.where(np.all([first == other for other in others], 0), first, np.nan)


def assert_keeps(expected, actual, *nests):
    defined = ~np.isnan(expected)
    if not np.array_equal(actual[defined], expected[defined]):
        raise AssertionError("\n\n".join(map(format_nest, nests)))


def values_over_other_garbage(nest):
    """A guard that tests unwritten memory hides the NaN, but may then go the other way."""
    with mock.patch("nest_interpreter._odd_value", lambda buffer: 1e9):
        return values(nest)


def check_on_cpu(seed, natively):
    """What compaction did, so that a test can see that the nests give it work."""
    drawn = Drawing(seed, on_gpu=False).nest()
    nest = recover_flat_indices(drawn)
    verify_nest(nest)
    expected, smaller = agreed(values(drawn), values_over_other_garbage(drawn)), compact(nest)
    verify_nest(smaller)
    if loops_marked(nest.body, Mark.PARALLEL):
        expected = agreed(expected, values(nest, backwards=True))
        assert_keeps(expected, values(smaller, backwards=True), nest, smaller)
    assert_keeps(expected, values(smaller), nest, smaller)
    if natively:
        with mock.patch.object(costs, "STACK_TEMPORARY_BYTES", 0 if seed % 2 else 2048):
            actual = joined(run_natively(separate_tails(smaller), INPUTS, [SIZE]))
        assert_keeps(expected, actual, nest, smaller)
    return savings(nest, smaller) if not np.isnan(expected).all() else set()


def check_on_gpu(seed):
    drawing = Drawing(seed, on_gpu=True)
    plain = recover_flat_indices(drawing.nest())
    try:
        nest = synchronize_threads(plain)
    except InvalidIRError:
        return {"refused"}
    verify_nest(nest)
    expected = agreed(values(nest), values_over_other_garbage(nest))
    assert_keeps(expected, values(nest, backwards=True), nest)
    in_step = replace(plain, body=with_barriers(plain.body), shared=frozenset(plain.temporaries))
    by_any_reading = agreed(values(for_cpu(plain)), values(in_step), values(in_step, True))
    assert_keeps(agreed(by_any_reading, values_over_other_garbage(in_step)), values(nest), nest)
    sparse = replace(nest, body=without_last_barriers(nest.body))
    is_free_of_races = all(
        np.array_equal(values(sparse, backwards), values(nest), equal_nan=True)
        for backwards in (False, True)
    )
    for each in (nest, sparse) if is_free_of_races else (nest,):
        smaller = compact(each)
        for backwards in (False, True):
            assert_keeps(expected, values(smaller, backwards), each, smaller)
    return {"shared"} if nest.shared else set()


def with_barriers(block):
    """After every statement."""
    fenced = (with_blocks(s, [with_barriers(inner) for inner in blocks_of(s)]) for s in block)
    return tuple(each for statement in fenced for each in (statement, Barrier()))


def without_last_barriers(block):
    block = block[:-1] if block and isinstance(block[-1], Barrier) else block
    return tuple(with_blocks(s, [*map(without_last_barriers, blocks_of(s))]) for s in block)


def savings(nest, smaller):
    dropped, lifetimes = drop_axes(nest), smaller.lifetimes
    happened = {
        "dropped": any(1 in buffer.shape for buffer in dropped.temporaries),
        "shrunk or folded": any(1 < hint(n) < EXTENT for t in smaller.temporaries for n in t.shape),
        "packed": any(not one.overlaps(other) for one in lifetimes for other in lifetimes),
        "in place": any(len(lifetime.buffers) > 1 for lifetime in lifetimes),
    }
    return {name for name, did in happened.items() if did}


def check(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen.update(check_on_gpu(seed) if seed % 4 == 0 else check_on_cpu(seed, seed % 5 == 0))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return seen


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(dict(check(range(first, first + count))))
