"""Random loop kernels: maps and reductions that read each other in every way a schedule must
respect: broadcast, transposed, shifted, strided, reversed, clamped, padded and by data."""

import numpy as np

from axloom.ir.axes import point_of
from axloom.ir.combiners import MAX, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, call, gather, index_value, lookup, when
from axloom.ir.graph import Map, Reduce
from axloom.ir.index import (
    Symbol,
    Var,
    dense_strides,
    hint,
    is_nonnegative,
    maximum,
    minimum,
    size_value,
)
from axloom.ir.kernel import Cluster
from axloom.ir.rewrite import Rewriter


def draw_kernel(rng):
    """A cluster, an array for each input, and a value for each symbolic size."""
    extents, sizes = [rng.choice([2, 3, 4, 5, 6, 7, 9, 12]) for _ in range(3)], {}
    if rng.random() < 0.2:
        symbol = Symbol("n", rng.randint(5, 12), 5)
        extents[0], sizes = symbol, {symbol: rng.randint(5, 12)}
    drawing = _Drawing(rng, extents, is_stencil=rng.random() < 0.4)
    for _ in range(rng.randint(2, 6)):
        drawing.add_node()
    cluster, values = drawing.finish(), np.random.default_rng(rng.getrandbits(32))
    arrays = {
        t: values.integers(-50, 50, [size_value(n, sizes) for n in t.shape]).astype(t.dtype.numpy)
        for t in cluster.inputs
    }
    return cluster, arrays, {s: value for s, value in sizes.items() if s in cluster.signature[1]}


class _Drawing:
    def __init__(self, rng, extents, is_stencil):
        self.rng, self.extents, self.is_stencil = rng, extents, is_stencil
        self.dtype = rng.choice([DType.INT32, DType.INT32, DType.INT64, DType.INT16])
        self.nodes, self.inputs = [], []
        self.tensors = [self.input(rng.sample(extents, rng.randint(1, 3)))]

    def input(self, shape):
        self.inputs.append(
            Tensor(f"x{len(self.inputs)}", tuple(shape), self.dtype, dense_strides(shape))
        )
        return self.inputs[-1]

    def add_node(self):
        rng = self.rng
        source = rng.choice([self.tensors[-1], self.tensors[-1], rng.choice(self.tensors)])
        loops, taps = [], [[] for _ in range(rng.choice([2, 3]))]
        for extent in source.shape:
            own, indices = self.walk(extent, len(taps))
            loops += own
            for tap, index in zip(taps, indices):
                tap.append(index)
        loops += (
            Var("v", rng.choice([1, *self.extents]))
            for _ in range(len(loops) < 3 and rng.random() < 0.3)
        )
        if rng.random() < 0.25:
            rng.shuffle(loops)
        terms = [self.padded(source, at) for at in dict.fromkeys(map(tuple, taps))]
        terms += (self.operand(loops) for _ in range(rng.choice([0, 1, 1, 2])))
        body = terms[0] * 3
        for term in terms[1:]:
            body = body * term if rng.random() < 0.3 else body * 5 + term
        if loops and rng.random() < 0.3:
            body = body + index_value(rng.choice(loops)).to(self.dtype)
        self.define(loops, body)

    def define(self, loops, body):
        rng = self.rng
        over = [
            v for v in loops if v.name == "tap" or rng.random() < (0.4 if v.extent == 1 else 0.15)
        ]
        axes = [loop for loop in loops if loop not in over]
        named = {v: Var(name, v.extent) for v, name in (*zip(axes, "ijklmn"), *zip(over, "rstuvw"))}
        body = Rewriter(dict(zip(named, point_of(named.values()))))(body)
        bodies = (body, body * body)[: 2 if over and rng.random() < 0.2 else 1]
        shape, number = tuple(axis.extent for axis in axes), len(self.nodes)
        results = tuple(
            Tensor(f"t{number}{'ab'[n]}", shape, self.dtype) for n in range(len(bodies))
        )
        parts = results, tuple(map(named.get, axes)), bodies, ()
        over = tuple(map(named.get, over))
        self.nodes.append(
            Reduce(*parts, over, rng.choice([SUM, SUM, MAX])) if over else Map(*parts)
        )
        self.tensors += results

    def walk(self, extent, taps):
        """Loops over an axis of `extent`, and an index for each tap."""
        rng, v = self.rng, Var("v", extent)
        if extent == 1:
            return [Var("v", rng.choice([1, *self.extents]))], [0] * taps
        if rng.random() > (0.55 if self.is_stencil else 0.08):
            return [v], [v] * taps
        kind = rng.choice(["valid", "valid", "padded", "clamped", "window", "window", "other"])
        if kind == "padded":
            return [v], [v + shift - 1 for shift in range(taps)]
        if kind == "clamped":
            return [v], [minimum(maximum(v + s - 1, 0), extent - 1) for s in range(taps)]
        step = rng.choice([1, 1, 1, 2])
        if kind != "other" and is_nonnegative(extent - taps - 1):
            v, tap = Var("v", (extent - taps) // step + 1), Var("tap", taps)
            if kind == "window":
                return [v, tap], [step * v + tap] * taps
            return [v], [step * v + shift for shift in range(taps)]
        longer = Var("v", 2 * extent if hint(extent) < 7 else extent)
        loop, index = rng.choice(
            [(v, extent - 1 - v), (longer, longer // 2), (longer, longer % extent), (v, v // 3)]
        )
        return [loop], [index] * taps

    def padded(self, tensor, at):
        inside = (end for index, n in zip(at, tensor.shape) for end in (index, n - 1 - index))
        return when(inside, tensor[at], 1)

    def operand(self, loops):
        """An earlier tensor, or a new input, read along those of `loops` that fit it."""
        rng = self.rng
        tensor = rng.choice(self.tensors)
        if rng.random() < 0.25:
            tensor = self.input([rng.choice([v.extent, v.extent, 1]) for v in loops[-3:]])
        at, free = [], list(loops)
        for extent in tensor.shape:
            fitting = [loop for loop in free if loop.extent == extent]
            if fitting and rng.random() < 0.97:
                at.append(rng.choice([fitting[0], fitting[0], fitting[-1]]))
                free = [loop for loop in free if loop is not at[-1] or rng.random() < 0.1]
            elif loops and extent != 1 and rng.random() < 0.4:
                loop = rng.choice(loops)
                position = self.input([loop.extent])[loop].to(DType.INT64)
                at.append(lookup(call("min", abs(position), index_value(extent - 1)), extent))
            else:
                at.append(rng.choice([0, extent - 1]))
        return gather(tensor, at)

    def finish(self):
        """Whatever nothing reads is an output, and so are a few that something does."""
        read = {tensor for node in self.nodes for tensor in node.inputs}
        results = (result for node in self.nodes for result in node.results)
        outputs = {
            t: Tensor(t.name, t.shape, t.dtype, t.layout)
            for t in results
            if t not in read or self.rng.random() < 0.1
        }
        return Cluster(
            tuple(map(_Pinning(outputs), self.nodes)), tuple(outputs.values()), (), steps=()
        )


class _Pinning:
    def __init__(self, outputs):
        self.outputs = outputs

    def __call__(self, node):
        def moved(expr):
            tensor = self.outputs.get(getattr(expr, "tensor", None))
            return tensor[expr.at] if tensor else expr

        results = tuple(self.outputs.get(result, result) for result in node.results)
        return node.rewritten(Rewriter(replace=moved), results=results)
