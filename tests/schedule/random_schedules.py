"""Random schedules on random kernels: each step is refused, or the result is the unscheduled one.

    python tests/schedule/random_schedules.py FIRST COUNT

The arithmetic is on integers, so results must be equal whatever the order of the loops.
"""

import collections
import contextlib
import math
import random
import sys
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from random_kernels import draw_kernel
from schedule_harness import TARGET, Lowered, schedule_of, unscheduled_results

from axloom.compiler.loops.ir import For, Store, blocks_of
from axloom.errors import ScheduleError
from axloom.ir.index import hint

MODES = ("standard", "best_effort", "best_effort", "most_inlined")
FACTORS = (1, 2, 2, 3, 4, 4, 5, 8)
ATTEMPTS = 3
MOST_INTERPRETED = 400
"""Statements. A schedule that repeats more than this only runs natively."""


class Steps:
    """Each method takes one random step, which may well be illegal."""

    def __init__(self, rng, schedule, cluster):
        self.rng, self.schedule = rng, schedule
        self.inputs = [tensor.name for tensor in cluster.inputs]
        self.outputs = [tensor.name for tensor in cluster.outputs]

    def tensor(self):
        computed = [name for name in self.schedule.tensors if name not in self.inputs]
        pool = self.rng.choice([computed, computed, computed, self.outputs, self.schedule.tensors])
        return self.schedule[self.rng.choice(pool)]

    def loop(self, tensor):
        return self.rng.randrange(max(len(tensor.loops), 1))

    def position(self, tensor):
        return self.rng.randint(-1, len(tensor.loops))

    def some_loops(self, tensor):
        count = len(tensor.loops)
        return self.rng.sample(range(count), self.rng.choice([count, self.rng.randint(0, count)]))

    def split(self, tensor):
        tensor.split(self.loop(tensor), self.rng.choice(FACTORS))

    def merge(self, tensor):
        tensor.merge(self.loop(tensor), self.rng.choice([None, self.loop(tensor)]))

    def reorder(self, tensor):
        tensor.reorder(*self.some_loops(tensor))

    def squeeze(self, tensor):
        tensor.squeeze()

    def replay(self, tensor):
        tensor.replay(self.rng.choice([-1, self.position(tensor)]))

    def vectorize(self, tensor):
        if self.rng.random() < 0.8:
            _, lane = tensor.split(self.loop(tensor), self.rng.choice([2, 4, 8, 16]))
            own = [number for number, name in enumerate(tensor.loops) if name != lane]
            tensor.reorder(*own, lane)
        tensor.vectorize(self.rng.choice([-1, -1, -1, self.loop(tensor)]))

    def mark(self, tensor):
        kind = self.rng.choice(["unroll", "unroll", "group", "block", "thread"])
        getattr(tensor, kind)(self.loop(tensor))

    def parallel(self, tensor):
        tensor.parallel(*range(self.rng.choice([1, 1, 2])))

    def inline(self, tensor):
        rng, other = self.rng, self.tensor()
        tensor.inline(
            self.position(tensor),
            mode=rng.choice(MODES),
            selected=[self.tensor() for _ in range(rng.choice([0, 0, 0, 1, 3]))],
            uninlinable=[(other, self.loop(other))] if rng.random() < 0.1 else [],
        )

    def inline_by_footprint(self, tensor):
        self.schedule.inline()

    def compute_at(self, tensor):
        consumer = self.rng.choice([self.tensor(), self.schedule[self.outputs[-1]]])
        tensor.compute_at(consumer, self.position(consumer), mode=self.rng.choice(MODES))

    def tile(self, tensor):
        """A stencil's usual schedule, which random steps would seldom come upon."""
        last = self.schedule[self.outputs[-1]]
        if self.rng.random() < 0.6:
            last.split(self.loop(last), self.rng.choice(FACTORS))
        tensor.compute_at(last, self.position(last), mode="best_effort")
        for name in self.schedule.tensors:
            for loop in self.schedule[name].loops if self.rng.random() < 0.8 else ():
                with contextlib.suppress(ScheduleError):
                    self.schedule[name].slide(loop)

    def stage(self, tensor):
        tensor.stage(self.rng.choice([*self.schedule.tensors, 0, 1]))

    def read_from(self, tensor):
        tensor.read_from(self.tensor())

    def prefetch(self, tensor):
        offset = " + ".join(["64", *(f"3*{name}" for name in tensor.loops[:2])])
        tensor.prefetch(self.rng.choice(self.inputs), offset)

    def cache_write(self, tensor):
        tensor.cache_write()

    def rfactor(self, tensor):
        tensor.split(-1, self.rng.choice(FACTORS))
        tensor.rfactor(self.rng.choice([-1, -2, self.loop(tensor)]))

    def layout(self, tensor):
        tensor.layout(*self.some_loops(tensor))

    def recompute(self, tensor):
        tensor.recompute()

    def clone(self, tensor):
        tensor.clone(self.tensor())

    def draw(self):
        """Transforms first, mostly, as inlining settles the loops that it shares."""
        early = ["split"] * 5 + ["merge", "reorder", "replay"] * 3 + ["rfactor", "stage"] * 2
        early += ["cache_write", "squeeze", "recompute", "clone", "layout", "vectorize"]
        early += ["read_from", "prefetch"]
        middle = ["inline", "compute_at", "tile"] * 2 + ["inline_by_footprint", "parallel"]
        late = ["vectorize", "parallel", "mark"] * 4 + early + middle
        for pool, most in ((early, 8), (middle, 4), (late, 8)):
            yield from self.rng.choices(pool, k=self.rng.randint(1, most))


def check(seed, native=True, tally=None):
    rng = random.Random(seed)
    tally = collections.Counter() if tally is None else tally
    cluster, arrays, sizes = draw_kernel(rng)
    target = replace(
        TARGET, l1_bytes=rng.choice([64, 32 << 10]), l2_bytes=rng.choice([4 << 10, 512 << 10])
    )
    schedule = schedule_of(cluster, target)
    steps = Steps(rng, schedule, cluster)
    names = list(steps.draw())
    _watch(schedule, tally)
    try:
        if rng.random() < 0.1:
            schedule.automate()
            names = names[-2:]
        for name in names:
            for _ in range(ATTEMPTS):
                with contextlib.suppress(ScheduleError):
                    getattr(steps, name)(steps.tensor())
                    break
        _equalise_siblings(schedule, cluster)
        try:
            scheduled = schedule.compile()
        except ScheduleError as error:
            assert "siblings" in str(error)
            tally["schedule", False] += 1
            return
        _check_values(scheduled, target, arrays, sizes, native, rng)
    except Exception as error:
        error.add_note(f"seed {seed}\n{schedule_of(cluster)}\n{schedule.script}")
        raise
    tally["schedule", True] += 1


def _watch(schedule, tally):
    """Count the steps, and see that one which is refused says why and leaves no trace."""
    apply = schedule._apply

    def state():
        tensors = [schedule[name] for name in schedule.tensors]
        return schedule.script, [(t.loops, t.position, t.max_producer_position) for t in tensors]

    def watched(*steps):
        before = state()
        try:
            results = apply(*steps)
        except ScheduleError as error:
            assert state() == before
            assert any(name in str(error) for name in schedule.tensors), error
            tally[steps[0].method, False] += 1
            raise
        tally.update((step.method, True) for step in steps)
        return results

    schedule._apply = watched


def _equalise_siblings(schedule, cluster):
    for node in (node for node in cluster.nodes if len(node.results) > 1):
        with contextlib.suppress(ScheduleError):
            schedule[node.result.name].replay(selected=[node.result.name])


def _check_values(cluster, target, arrays, sizes, native, rng):
    expected = unscheduled_results(cluster, arrays, sizes)
    for disable in ([], ["compaction"]):
        lowered = Lowered(cluster, target, disable)
        runs = []
        if sum(_statements(nest.body) for nest in lowered.nests.values()) <= MOST_INTERPRETED:
            runs.append(lowered.interpret(arrays, sizes, backwards=rng.random() < 0.5))
        if native or not runs:
            runs.append(lowered.run(arrays, sizes))
        for results in runs:
            for actual, wanted in zip(results, expected, strict=True):
                np.testing.assert_array_equal(actual, wanted, f"with {disable} disabled")


def _statements(block):
    def count(statement):
        times = hint(statement.var.extent) if isinstance(statement, For) else 1
        inner = max(map(_statements, blocks_of(statement)), default=0)
        return 1 if isinstance(statement, Store) else times * inner

    return math.fsum(map(count, block))


def main(first, count):
    tally, failures = collections.Counter(), []
    for seed in range(first, first + count):
        try:
            check(seed, tally=tally)
        except Exception:
            failures.append(seed)
            traceback.print_exc(limit=-4)
    for name in sorted({name for name, _ in tally}):
        print(f"{name:20} {tally[name, True]:7} taken {tally[name, False]:7} refused")
    print(f"{count} seeds from {first}: {len(failures)} failed {failures}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
