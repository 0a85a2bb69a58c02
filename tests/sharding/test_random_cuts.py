"""Random graphs with symbolic sizes, splits, windows and experts.

python tests/sharding/test_random_cuts.py FIRST_SEED COUNT [--interpret]
"""

import collections
import contextlib
import random
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

import axloom
from axloom import pipeline
from axloom.ir.builder import GraphBuilder
from axloom.ir.combiners import MAX, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import call, const, index_value, lookup
from axloom.ir.index import hint, product, size_value
from axloom.ir.interpret import interpret
from axloom.ir.printer import format_graph
from axloom.ir.verify import verify_graph
from axloom.ops import joining, pooling, rearranging
from axloom.ops.convolution import Convolution, Slide
from axloom.ops.experts import Groups
from axloom.ops.rearranging import Span, along, replaced
from axloom.options import Options
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.sharding.annotations import pin
from axloom.sharding.cuts import Cut
from axloom.sharding.partition import Request
from axloom.sharding.placement import Shard, shape_of
from axloom.sharding.programs import device_program
from axloom.sharding.sizes import values_of
from axloom.sharding.steps import Move

sys.path.insert(0, str(Path(__file__).parents[1] / "random_graphs"))
from sharded_graphs import MESHES, draw_dims, interpreting

FLOAT, INT = DType.FLOAT64, DType.INT64
MOST_ELEMENTS = 40_000


class Draft:
    """Each step takes a tensor and one of its axes, and gives a tensor, or None if it cannot."""

    def __init__(self, rng, mesh):
        self.rng, self.mesh, self.build = rng, mesh, GraphBuilder()
        self.unit = rng.choice(mesh.shape)
        self.symbols = [self.build.symbol(f"s{k}", rng.randint(6, 20), 4) for k in range(2)]
        self.share_of_symbols = rng.choice((0, 0, 0.5, 0.9))

    def extent(self):
        if self.rng.random() < self.share_of_symbols:
            return self.rng.choice(self.symbols)
        return self.rng.choice((self.rng.randint(2, 17), self.unit * self.rng.randint(2, 6)))

    def given(self, *shape):
        return self.build.input(f"x{self.rng.getrandbits(20)}", shape, FLOAT)

    def annotated(self, x, axis):
        return self.build.annotate(x, draw_dims(self.rng, len(x.shape), self.mesh))

    def times_weight(self, x, axis, width=None):
        weight = self.given(x.shape[axis], width or self.extent())
        shape = replaced(x.shape, axis, weight.shape[1])

        def term(i, r):
            return [x[replaced(i, axis, r[0])] * weight[r[0], i[axis]]]

        return self.build.reduce(shape, weight.shape[:1], SUM, term)[0]

    def numbered(self, x, axis):
        return self.build.map(x.shape, lambda i: x[i] + index_value(i[axis] % 5).to(FLOAT))

    def merged(self, x, axis):
        if axis == 0:
            return None
        flat = (*x.shape[: axis - 1], x.shape[axis - 1] * x.shape[axis], *x.shape[axis + 1 :])
        y = rearranging.reshaped(self.build, x, flat)
        y = self.rng.choice((self.numbered, self.annotated, self.plus_input))(y, axis - 1)
        return rearranging.reshaped(self.build, y, x.shape) if self.rng.random() < 0.7 else y

    def plus_input(self, x, axis):
        other = self.given(*x.shape)
        return self.build.map(x.shape, lambda i: x[i] + other[i])

    def transposed(self, x, axis):
        return rearranging.permuted(
            self.build, x, self.rng.sample(range(len(x.shape)), len(x.shape))
        )

    def centred(self, x, axis):
        kept, combiner = replaced(x.shape, axis, 1), self.rng.choice((SUM, MAX))
        over = [x.shape[axis]]
        (peak,) = self.build.reduce(kept, over, combiner, lambda i, r: [x[replaced(i, axis, r[0])]])
        return self.build.map(x.shape, lambda i: x[i] - peak[replaced(i, axis, 0)])

    def fused(self, x, axis):
        """One weight for several parts, which are split and then joined, added or reshaped."""
        rng, build, inner = self.rng, self.build, self.rng.choice((1, 1, 2))
        count, is_even = rng.randint(2, 3), rng.random() < 0.5
        lengths = [self.unit * inner * (1 if is_even else rng.randint(1, 3)) for _ in range(count)]
        y = self.times_weight(x, axis, sum(lengths))
        y = rng.choice((self.numbered, self.plus_input, self.annotated))(y, axis)
        if inner > 1:
            heads = (*y.shape[:axis], sum(lengths) // inner, inner, *y.shape[axis + 1 :])
            y, lengths = rearranging.reshaped(build, y, heads), [n // inner for n in lengths]
        parts = [self.numbered(part, axis) for part in joining.split(build, y, axis, lengths)]
        if rng.random() < 0.5:
            z = joining.concatenate(build, parts, axis, FLOAT)
        else:  # As the gradient of slices is.
            zeros, starts = rearranging.filled(build, y.shape, FLOAT), np.cumsum([0, *lengths])
            spans = (along(y.shape, axis, Span(int(s), n)) for s, n in zip(starts, lengths))
            padded = [span.write(build, zeros, part) for span, part in zip(spans, parts)]
            z = build.map(y.shape, lambda i: sum((each[i] for each in padded), y[i]))
        return self.times_weight(z, axis)

    def sliced(self, x, axis):
        extent, step = x.shape[axis], self.rng.choice((1, 1, 2))
        if not isinstance(extent, int):
            is_safe = extent in self.symbols
            span = Span(self.rng.randint(0, 1), extent - 1)
            return along(x.shape, axis, span).read(self.build, x) if is_safe else None
        start = self.rng.randrange(extent)
        length = self.rng.randint(1, (extent - start - 1) // step + 1)
        return along(x.shape, axis, Span(start, length, step)).read(self.build, x)

    def row(self, x, axis):
        one = along(x.shape, axis, Span(self.rng.choice((0, x.shape[axis] - 1)), 1))
        first = one.read(self.build, x)
        return self.build.map(x.shape, lambda i: x[i] * 2 + first[replaced(i, axis, 0)])

    def stencil(self, x, axis):
        if hint(extent := x.shape[axis]) < 4 or not self._is_long(extent):
            return None
        views = [along(x.shape, axis, Span(start, extent - 2)) for start in range(3)]
        a, b, c = (view.read(self.build, x) for view in views)
        return views[1].write(self.build, x, self.build.map(a.shape, lambda i: a[i] - b[i] + c[i]))

    def rolled(self, x, axis):
        shifts = 1, x.shape[axis] - 1, self.rng.randint(0, 1)
        a, b = (joining.roll(self.build, x, n, axis) for n in self.rng.sample(shifts, 2))
        return self.build.map(x.shape, lambda i: a[i] + 2 * b[i])

    def flipped(self, x, axis):
        return rearranging.flip(self.build, x, [axis])

    def padded(self, x, axis):
        if hint(x.shape[axis]) < 3 or not self._is_long(x.shape[axis]):
            return None
        amounts = replaced([(0, 0)] * len(x.shape), axis, self.rng.choices(range(3), k=2))
        mode = self.rng.choice(("edge", "wrap", "reflect", "symmetric"))
        if self.rng.random() < 0.5:
            return joining.extend(self.build, x, amounts, mode)
        fill = self.rng.choice((const(1, FLOAT), "edge", "reflect"))
        return joining.pad(self.build, x, amounts, fill)

    def _is_long(self, extent):
        """Whether every call leaves the axis room for a window."""
        return isinstance(extent, int) or extent in self.symbols

    def _slides(self, extents):
        lengths = [self.rng.randint(1, min(3, hint(n))) for n in extents]
        return [Slide(n, self.rng.randint(1, 2), self.rng.randint(0, n // 2)) for n in lengths]

    def convolved(self, x, axis):
        if len(x.shape) < 3 or not all(map(self._is_long, x.shape[2:])):
            return None
        slides = self._slides(x.shape[2:])
        weight = self.given(self.rng.randint(1, 4), x.shape[1], *(s.length for s in slides))
        layer = Convolution(self.build, weight, slides)
        y = layer.forward(x)
        return self.rng.choice((y, *layer.gradients(y, x)[:2]))

    def pooled(self, x, axis):
        if not self._is_long(x.shape[-1]):
            return None
        slides = self._slides(x.shape[-1:])
        peaks, places = pooling.max_pool(self.build, x, pooling.sliding(x.shape, slides))
        self.build.is_sharded = self.rng.random() < 0.8
        gradient = pooling.max_pool_gradient(self.build, peaks, x.shape, places, 1, slides)
        return self.rng.choice((peaks, gradient))

    def looked_up(self, x, axis):
        extent, count = x.shape[axis], self.extent()
        rows = self.build.map([count], lambda i: index_value((7 * i[0] + 3) % extent) + 0)
        rows = self.build.map([count], lambda i: abs(rows[i]))

        def source(i):
            return replaced(i, axis, lookup(rows[i[axis]], extent))

        y = self.build.map(replaced(x.shape, axis, count), lambda i: x[source(i)])
        added = self.build.scatter(x, y.shape, lambda u: (source(u), y[u]), SUM)
        return self.rng.choice((y, added))

    def experts(self, x, axis):
        """Each token goes to some experts, as in a mixture of them. Some rows go to none."""
        if len(x.shape) < 2:
            return None
        rng, build, width = self.rng, self.build, x.shape[-1]
        tokens = rearranging.reshaped(build, x, (product(x.shape[:-1]), width))
        count, copies, build.is_sharded = rng.randint(2, 7), rng.randint(1, 2), True
        rows = copies * tokens.shape[0]

        def choice(i):
            number = abs(tokens[i[0] // copies, 0]).to(INT) + index_value(i[0] % copies)
            return call("remainder", number, count + 1)

        def is_before(e, r):
            return [(ids[r] <= index_value(e[0])).to(INT)]

        def back(u):
            return (lookup(order[u[0]], rows), u[1]), y[u]

        ids = build.map([rows], choice)
        _, order = build.sort([rows], 0, rows, lambda i: [ids[i], index_value(i[0])])
        groups = Groups(build, build.reduce([count], [rows], SUM, is_before)[0], rows)
        y = sent = build.map(
            (rows, width), lambda i: tokens[lookup(order[i[0]], rows) // copies, i[1]]
        )
        if rng.random() < 0.8:
            owners = build.map([rows], lambda i: call("quotient", order[i], copies))
            y = sent = build.map(
                y.shape, lambda i: tokens[lookup(owners[i[0]], tokens.shape[0]), i[1]]
            )
        for _ in range(2):
            matrices = self.given(count, y.shape[1], rng.randint(1, 5))
            if rng.random() < 0.6:
                matrices = build.annotate(matrices, (rng.choice(self.mesh.names), None, None))
            y = rng.choice((self.numbered, self.centred))(
                groups.rows_times(y, matrices), rng.randint(0, 1)
            )
        if rng.random() < 0.3:
            return groups.summed_products(rng.choice((sent, y)), y)
        return build.scatter(self.given(*y.shape), y.shape, back, rng.choice((SUM, None)))


STEPS = [name for name in vars(Draft) if name[0] != "_" and name not in ("extent", "given")]


def draw_request(rng):
    mesh = axloom.Mesh(**dict(zip("abc", rng.choice(MESHES))))
    draft = Draft(rng, mesh)
    x = draft.given(*(draft.extent() for _ in range(rng.randint(1, 3))))
    for name in rng.choices([*STEPS, "fused", "merged", "experts"], k=rng.randint(1, 5)):
        y = getattr(draft, name)(x, rng.randrange(len(x.shape)))
        x = y if y and hint(y.size) < MOST_ELEMENTS and len(y.shape) < 5 else x
    graph = draft.build.finish([draft.build.pin(x)])
    pins = {
        t: pin(draw_dims(rng, len(t.shape), mesh), shape_of(t), mesh, t.name, t.name, "")
        for t in graph.inputs
        if t is graph.inputs[0] or rng.random() < 0.6
    }
    return Request(graph, mesh, {}, pins)


def check_seed(seed):
    """The kinds of cut and of reshard that the plan has."""
    rng = random.Random(seed)
    request, values = draw_request(rng), np.random.default_rng(seed)
    graph, mesh = request.graph, request.mesh
    try:
        partition = pipeline.shard(request)
        verify_graph(last := device_program(partition, tuple(n - 1 for n in mesh.shape)))
        simulation = pipeline.simulation(partition, Options(), NumpyHost())
        for _ in range(2):
            known = {symbol: rng.randint(4, 23) for symbol in graph.symbols}
            if values_of(last.symbols, known) is not None:
                shapes = ([size_value(n, known) for n in t.shape] for t in graph.inputs)
                inputs = [values.integers(-3, 4, shape).astype(float) for shape in shapes]
                sizes = tuple(known.values())
                found, expected = simulation(inputs, sizes), interpret(graph, inputs, sizes)
                np.testing.assert_allclose(found[0], expected[0], 1e-12, strict=True)
    except Exception as error:
        placements = {t.name: each.placement for t, each in request.pins.items()}
        error.add_note(f"seed {seed}\n{format_graph(graph)}\n{mesh} {placements}")
        raise
    cuts = [r.cut for each in partition.placements.values() for r in each if isinstance(r, Shard)]
    kinds = {"symbolic" if isinstance(c, Cut) and c.last else type(c).__name__ for c in cuts}
    moves = [step.reshard for step in partition.forward if isinstance(step, Move)]
    kinds |= {
        "symbolic halo"
        for m in moves
        if m.shifts and not isinstance(m.tensor.shape[m.after[m.mesh_dim].axis], int)
    }
    return kinds | {move.kind for move in moves}


@pytest.mark.parametrize("seeds", [range(50), pytest.param(range(50, 120), marks=pytest.mark.slow)])
def test_devices_compute_what_one_does(seeds):
    with interpreting():
        kinds = set().union(*map(check_seed, seeds))
    assert kinds >= {
        "symbolic",
        "symbolic halo",
        "Segments",
        "Routed",
        "halo_exchange",
        "all_to_all",
        "reduce_scatter",
    }


@pytest.mark.parametrize(
    "seed", [*range(120, 124), *(pytest.param(k, marks=pytest.mark.slow) for k in range(124, 128))]
)
def test_compiled_devices_do_too(seed):
    check_seed(seed)


if __name__ == "__main__":
    (first, count), seen = map(int, sys.argv[1:3]), collections.Counter()
    with interpreting() if "--interpret" in sys.argv else contextlib.nullcontext():
        for number in range(first, first + count):
            try:
                seen.update(["agreed", *check_seed(number)])
            except Exception:
                seen["FAILED"] += 1
                traceback.print_exc(limit=-3)
    print(dict(seen))
    raise SystemExit(bool(seen["FAILED"]))
