"""The wide unsigned integers, natively and in the interpreter, against NumPy."""

import numpy as np
import pytest
from numpy_harness import compile_for_numpy

from axloom.ir.builder import GraphBuilder
from axloom.ir.combiners import ARGMAX, MAX, MIN, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import call, const, gather, index_value, lookup
from axloom.ir.interpret import interpret
from axloom.ir.primitives import PRIMITIVES

UNSIGNED = [DType.UINT16, DType.UINT32, DType.UINT64]
BY_LABEL = {dtype.label: dtype for dtype in DType}

pytestmark = pytest.mark.parametrize("dtype", UNSIGNED, ids=str)


def edges(dtype):
    top = dtype.highest
    values = [0, 1, 2, 7, 15, 16, 31, 32, 63, 64, 255, top // 3, top // 2, top // 2 + 1, top - 1]
    return np.array([*values, top], dtype.numpy)


def assert_computes(define, arrays, expected):
    build = GraphBuilder()
    inputs = [build.input(f"x{n}", a.shape, BY_LABEL[a.dtype.name]) for n, a in enumerate(arrays)]
    graph = build.finish([build.pin(result) for result in define(build, *inputs)])
    for results in (compile_for_numpy(graph)(arrays), interpret(graph, arrays)):
        for actual, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)


def test_every_integer_primitive(dtype):
    a, b = (grid.ravel() for grid in np.meshgrid(edges(dtype), edges(dtype)[1:]))
    ops = {op: p for op, p in PRIMITIVES.items() if "i" in p.accepts}
    assert_computes(
        lambda build, x, y: [
            build.map(x.shape, lambda i, op=op: call(op, *[x[i], y[i]][: ops[op].arity]))
            for op in ops
        ],
        [a, b],
        [a // b if op == "quotient" else p.reference(*[a, b][: p.arity]) for op, p in ops.items()],
    )


def test_constants_with_the_top_bit_set(dtype):
    a, big = edges(dtype), dtype.highest - 1
    assert const(-2, dtype).value == const(big, dtype).value == big
    assert const(big, dtype).to(DType.FLOAT64).value == float(big)
    elements = [lambda v: v + big, lambda v: v < big, lambda v: call("quotient", v, big)]
    assert_computes(
        lambda build, x: [build.map(x.shape, lambda i, e=e: e(x[i])) for e in elements],
        [a],
        [a + big, a < big, a // big],
    )


def test_casts_to_and_from_every_type(dtype):
    a, others = edges(dtype), [d for d in DType if d not in (DType.OPAQUE, DType.BFLOAT16)]
    sources = [a.astype(d.numpy) for d in others if not d.is_float]
    with np.errstate(over="ignore"):
        expected = [*(a.astype(d.numpy) for d in others), *(s.astype(a.dtype) for s in sources)]
    assert_computes(
        lambda build, x, *rest: [
            *(build.map(x.shape, lambda i, d=d: x[i].to(d)) for d in others),
            *(build.map(x.shape, lambda i, t=t: t[i].to(dtype)) for t in rest),
        ],
        [a, *sources],
        expected,
    )


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_floats_truncate_and_negative_ones_wrap(dtype, source):
    limit = dtype.highest + 1
    values = np.array(
        [0, 0.9, -0.9, 3.7, -1, -300.5, limit / 2, limit * 0.75, limit * 0.999], source
    )
    assert_computes(
        lambda build, x: [build.map(x.shape, lambda i: x[i].to(dtype))],
        [values],
        [np.array([int(value) % limit for value in values], dtype.numpy)],
    )


def test_reductions(dtype):
    a = np.random.default_rng(0).integers(dtype.highest, size=(5, 77), dtype=dtype.numpy)
    assert_computes(
        lambda build, x: [
            *(build.reduce((5,), (77,), c, lambda i, r: [x[i + r]])[0] for c in (SUM, MAX, MIN)),
            build.reduce((5,), (77,), ARGMAX, lambda i, r: [x[i + r], index_value(r[0])])[1],
        ],
        [a],
        [a.sum(1, a.dtype), a.max(1), a.min(1), a.argmax(1)],
    )


def test_lookups(dtype):
    def define(build, values, at):
        return [build.map(at.shape, lambda i: gather(values, [lookup(at[i], 40_000)]))]

    table = np.arange(40_000).astype(dtype.numpy)[::-1].copy()
    positions = np.array([0, 39_999, 32_768, 5] * 5, dtype.numpy)
    assert_computes(define, [table, positions], [table[positions]])
    positions[7] = dtype.highest
    with pytest.raises(IndexError):
        assert_computes(define, [table, positions], [])
