"""Contractions of dequantised factors: two are multiplied as integers, and one is decoded."""

import numpy as np
import pytest

import axloom
from axloom.compiler.simplify.canonical import canonicalize
from axloom.compiler.simplify.decoding import with_weights_decoded
from axloom.compiler.simplify.integers import multiply_as_integers
from axloom.frontend.numpy.guards import History
from axloom.ir.builder import GraphBuilder
from axloom.ir.contraction import is_sum_of_products
from axloom.ir.dtype import DType
from axloom.ir.interpret import interpret
from axloom.ir.verify import verify_graph
from axloom.ops.convolution import Convolution, Slide

F32 = np.float32


def bytes_of(dtype, *shape):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(sum(shape)).integers(limits.min, limits.max + 1, shape, dtype)
    values.flat[:2] = limits.min, limits.max
    return values


def accumulators(graph):
    return [node.result.dtype for node in graph.nodes if is_sum_of_products(node)]


def rewritten(graph):
    after = multiply_as_integers(canonicalize(graph))
    verify_graph(after)
    return after


def traced(fn, *args):
    return rewritten(axloom.jit(fn).trace(args, {}, History()).graph)


def linear(a, za, sa, b, zb, sb, dtype=F32):
    return ((a.astype(dtype) - za) * sa) @ ((b - zb).astype(dtype) * sb).T


def operands(rows=5, depth=40, left=np.uint8, right=np.int8):
    scales = np.linspace(0.5, 2, 7, dtype=F32)[:, None]
    of_rows = np.arange(rows, dtype=F32)[:, None] + 100.5
    a, b = bytes_of(left, rows, depth), bytes_of(right, 7, depth)
    return [a, of_rows, 1 / of_rows, b, np.arange(-3, 4)[:, None] * 50_000, scales]


@pytest.mark.parametrize(
    ("rows", "left", "right"),
    [(5, np.uint8, np.int8), (1, np.int8, np.int8), (40, np.uint8, np.uint8)],
)
def test_the_result_is_rounded_once_whatever_the_zero_points(rows, left, right):
    args = operands(rows, 40, left, right)
    assert accumulators(traced(linear, *args)) == [DType.INT32]
    exact = linear(*args, dtype=np.float64)
    np.testing.assert_allclose(axloom.jit(linear, strict=True)(*args), exact, rtol=7e-8)


@pytest.mark.parametrize(("depth", "wanted"), [(33025, DType.INT32), (33026, DType.FLOAT32)])
def test_a_sum_that_could_overflow_stays_in_floats(depth, wanted):
    def product(a, b):
        return a.astype(F32) @ b.astype(F32)

    args = np.full((2, depth), 255, np.uint8), np.full((depth, 2), 255, np.uint8)
    graph = traced(product, *args)
    assert accumulators(graph) == [wanted]
    np.testing.assert_allclose(interpret(graph, args)[0], 255.0**2 * depth, rtol=1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_scale_that_is_not_finite_gives_nan(bad):
    args = operands()
    args[2][1], args[5][2] = bad, bad
    wanted = np.zeros((5, 7), bool)
    wanted[1], wanted[:, 2] = True, True
    assert (np.isnan(axloom.jit(linear, strict=True)(*args)) == wanted).all()


def test_scales_whose_product_is_below_float32s_range():
    args = operands()
    args[2][:], args[5][:] = 1e-22, 1e-22
    (got,) = interpret(traced(linear, *args), args)
    np.testing.assert_allclose(got, linear(*args, dtype=np.float64), rtol=1e-6, atol=2e-45)


NEAR_MISSES = {
    "a scale for each term": lambda a, s: a.astype(F32) * s,
    "a zero point for each term": lambda a, s: a.astype(F32) - s,
    "a shift after the scale": lambda a, s: a.astype(F32) * F32(0.3) - F32(1),
    "two shifts": lambda a, s: a.astype(F32) - F32(2) - F32(1),
    "the byte is subtracted": lambda a, s: F32(3) - a.astype(F32),
    "rounded to 16 bits": lambda a, s: (a.astype(F32) * F32(0.3)).astype(np.float16).astype(F32),
    "truncated": lambda a, s: (a.astype(F32) * F32(0.3)).astype(np.int32).astype(F32),
    "a difference that wraps": lambda a, s: (a.astype(np.uint16) - np.uint16(9)).astype(F32),
    "a product that wraps": lambda a, s: (a.astype(np.int16) * np.int16(999)).astype(F32),
    "behind a barrier": lambda a, s: axloom.barrier(a.astype(F32)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_factors_are_left_alone(name):
    def product(a, s, b):
        return NEAR_MISSES[name](a, s) @ b.astype(F32)

    args = bytes_of(np.uint8, 4, 8), np.ones(8, F32), bytes_of(np.int8, 8, 6)
    assert accumulators(traced(product, *args)) == [DType.FLOAT32]


def test_a_factor_is_not_read_after_it_is_overwritten():
    def before(a, b):
        x = a.astype(F32)
        a[1:3] = 0
        return x @ b.astype(F32)

    a, b = bytes_of(np.int8, 8, 8), bytes_of(np.int8, 8, 6)
    assert (axloom.jit(before, strict=True)(a.copy(), b) == before(a.copy(), b)).all()


@pytest.mark.parametrize(
    ("zero", "slide", "groups", "wanted"),
    [
        (131, Slide(3, pad=1), 1, DType.INT32),
        (131, Slide(3, 2, 2, 2), 2, DType.INT32),
        (131.5, Slide(1, 2), 1, DType.INT32),
        (DType.UINT8, Slide(3, pad=1), 1, DType.INT32),
        # No uint8 can stand for these zero points in the padding.
        (131.5, Slide(3, pad=1), 1, DType.FLOAT32),
        (-1, Slide(3, pad=1), 1, DType.FLOAT32),
        (DType.INT8, Slide(3, pad=1), 1, DType.FLOAT32),
        (131, Slide(3, pad=1), 4, DType.FLOAT32),  # Depthwise.
    ],
)
def test_a_convolution_is_padded_with_the_zero_point(zero, slide, groups, wanted):
    build, wide = GraphBuilder(), DType.FLOAT32
    a = bytes_of(np.uint8, 2, 4, 7, 6)
    b = bytes_of(np.int8, 4, 4 // groups, slide.length, slide.length)
    image, weight = build.input("a", a.shape, DType.UINT8), build.input("b", b.shape, DType.INT8)
    za = build.input("za", (), zero if isinstance(zero, DType) else DType.UINT8)
    zb = build.input("zb", (4,), DType.INT8)
    shift = za[()].to(wide) if isinstance(zero, DType) else zero
    x = build.map(a.shape, lambda i: (image[i].to(wide) - shift) * 0.25)
    w = build.map(b.shape, lambda i: (weight[i].to(wide) - zb[i[0]].to(wide)) * 0.5)
    graph = build.finish([build.pin(Convolution(build, w, [slide] * 2, groups).forward(x))])
    args = a, b, np.array(-77).astype(za.dtype.numpy), np.array([-9, 0, 3, 100], np.int8)
    after = rewritten(graph)
    assert accumulators(after) == [wanted]
    assert (interpret(after, args)[0] == interpret(graph, args)[0]).all()


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_weight_in_groups_is_decoded_inside_its_product(overwrites):
    def product(x, b, zeros, scales):
        weight = ((b.reshape(6, 2, 4).astype(F32) - zeros.astype(F32)) * scales).reshape(6, 8)
        if overwrites:
            b[1:3] = 0
        return x @ weight.T

    x, scales = bytes_of(np.int8, 5, 8).astype(F32), np.full((6, 2, 1), 0.5, F32)
    b, zeros = bytes_of(np.int8, 6, 8), bytes_of(np.int8, 6, 2, 1)
    graph = with_weights_decoded(traced(product, x, b, zeros, scales))
    verify_graph(graph)
    (total,) = filter(is_sum_of_products, graph.nodes)
    assert (set(total.inputs) == set(graph.inputs)) != overwrites
    got = axloom.jit(product, strict=True)(x, b.copy(), zeros, scales)
    assert (got == product(x, b.copy(), zeros, scales)).all()
