"""How the time to cluster grows with the graph, for graphs of several shapes.

python benchmarks/large_graphs.py [FEWER MORE]
"""

import random
import sys
import time

from axloom import pipeline
from axloom.ir.builder import GraphBuilder
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import call
from axloom.options import Options
from axloom.runtime.cpu.machines import FAMILIES

SIDE = 256


class Square:
    """Operations on square matrices."""

    def __init__(self):
        self.build = GraphBuilder()
        self.x, self.w = (self.build.input(name, (SIDE, SIDE), DType.FLOAT32) for name in "xw")

    def map(self, element):
        return self.build.map((SIDE, SIDE), element)

    def tanh(self, a):
        return self.map(lambda i: call("tanh", a[i]))

    def times(self, a, b):
        return self.map(lambda i: a[i] * b[i])

    def centred(self, a, axis):
        (sums,) = self.build.reduce([SIDE], [SIDE], SUM, lambda i, r: [a[i + r if axis else r + i]])
        return self.map(lambda i: a[i] - sums[i[1 - axis]])

    def projected(self, a):
        def term(i, r):
            return [a[i[0], r[0]] * self.w[r[0], i[1]]]

        return self.build.reduce((SIDE, SIDE), [SIDE], SUM, term)[0]


def chain(ops, values, rng):
    return ops.tanh(values[-1])


def layers(ops, values, rng):
    return ops.times(ops.centred(ops.tanh(ops.projected(values[-1])), 1), values[-1])


def hub(ops, values, rng):
    """One value that every layer reads, as an attention mask is."""
    if len(values) == 1:
        return ops.tanh(ops.x)
    return ops.centred(ops.times(values[-1], values[1]), len(values) % 2)


def long_edges(ops, values, rng):
    """As a backward pass reads what the forward pass saved."""
    return ops.centred(ops.times(values[-1], values[len(values) // 2]), len(values) % 2)


def wide(ops, values, rng):
    """Every operation reads the input and gives an output."""
    return ops.build.pin(ops.map(lambda i: call("exp", ops.x[i] + len(values))))


def tangled(ops, values, rng):
    last = values[-1]
    return rng.choice(
        [
            lambda: ops.tanh(last),
            lambda: ops.times(last, rng.choice(values)),
            lambda: ops.times(last, rng.choice(values[-9:])),
            lambda: ops.centred(last, rng.randrange(2)),
            lambda: ops.projected(last),
            lambda: ops.map(lambda i: last[i] + last[i[::-1]]),
        ]
    )()


SHAPES = {step.__name__: step for step in (chain, layers, hub, long_edges, wide, tangled)}


def large_graph(shape, operations):
    ops, rng = Square(), random.Random(0)
    values = [ops.x]
    while ops.build.mark() < operations:
        values.append(SHAPES[shape](ops, values, rng))
    pinned = [value for value in values[1:] if value.strides is not None]
    return ops.build.finish(pinned or [ops.build.pin(values[-1])])


def cluster(graph):
    return pipeline.fuse(graph, Options(), FAMILIES["avx2"])


def seconds(shape, operations, repeats):
    times = []
    for _ in range(repeats):
        graph, start = large_graph(shape, operations), time.process_time()
        cluster(graph)
        times.append(time.process_time() - start)
    return sum(times) / repeats


if __name__ == "__main__":
    fewer, more = map(int, sys.argv[1:] or (2_000, 20_000))
    print(f"{'seconds':12}{fewer:>8}{more:>8}   ratio")
    for name in SHAPES:
        small, large = seconds(name, fewer, 3), seconds(name, more, 1)
        print(f"{name:12}{small:8.2f}{large:8.2f}{large / small:8.1f}", flush=True)
