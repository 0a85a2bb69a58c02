"""The reference interpreter against NumPy, on each kind of node."""

import numpy as np
import pytest

from axloom.errors import IndexOutOfRangeError, IntegerDivisionError, InvalidIRError
from axloom.ir import combiners
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import call, gather, index_value, lookup, when
from axloom.ir.index import dense_strides, dot, unflatten
from axloom.ir.interpret import interpret
from axloom.ir.verify import verify_graph

assert_equal = np.testing.assert_array_equal


def run(define, *arrays):
    """Interpret the graph that `define(build, *inputs)` makes."""
    build = GraphBuilder()
    inputs = [build.input("x", a.shape, DType[a.dtype.name.upper()]) for a in arrays]
    results = define(build, *inputs)
    results = results if isinstance(results, tuple) else (results,)
    graph = build.finish([build.pin(result) for result in results])
    verify_graph(graph)
    outputs = interpret(graph, arrays)
    assert [output.dtype for output in outputs] == [result.dtype.numpy for result in results]
    return outputs[0] if len(outputs) == 1 else outputs


def whole_numbers(*shape):
    """Floats whose sums and products are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def reduce_rows(combiner):
    return lambda b, x: b.reduce(x.shape[:1], x.shape[1:], combiner, lambda i, r: [x[i + r]])


def test_map_broadcasts_and_transposes():
    x, y = whole_numbers(3, 4), whole_numbers(3)
    got = run(lambda b, x, y: b.map((4, 3), lambda i: x[i[::-1]] * 2 - y[i[1]]), x, y)
    assert_equal(got, x.T * 2 - y)


def test_map_of_a_scalar():
    assert run(lambda b, x: b.map((), lambda i: x[i] + 1), np.array(2.0)) == 3


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_symbolic_reshape(rows):
    build = GraphBuilder()
    n = build.symbol("n", 4, 0)
    x = build.input("x", (n, 6), DType.FLOAT32)
    y = build.map((3, 2 * n), lambda i: x[unflatten(dot(i, dense_strides((3, 2 * n))), x.shape)])
    values = whole_numbers(rows, 6)
    (got,) = interpret(build.finish([build.pin(y)]), [values], [rows])
    assert_equal(got, values.reshape(3, 2 * rows))


def test_padding_reads_nothing_outside():
    def pad(build, x):
        return build.map((7,), lambda i: when([i[0] - 2, 5 - i[0]], x[i[0] - 2], -1))

    x = whole_numbers(4)
    assert_equal(run(pad, x), np.pad(x, (2, 1), constant_values=-1))


def test_an_unguarded_read_outside_is_reported():
    with pytest.raises(InvalidIRError, match="out of bounds"):
        run(lambda b, x: b.map((4,), lambda i: x[i[0] - 1]), whole_numbers(4))


def take(build, x, ids):
    return build.map(ids.shape, lambda i: gather(x, [lookup(ids[i], x.shape[0])]))


def test_gather():
    x, ids = whole_numbers(5), np.int32([[4, 0], [2, 2]])
    assert_equal(run(take, x, ids), x[ids])


@pytest.mark.parametrize("position", [-1, 5])
def test_gather_out_of_range(position):
    with pytest.raises(IndexOutOfRangeError):
        run(take, whole_numbers(5), np.array([0, position]))


def test_the_side_not_chosen_raises_nothing():
    def guarded(build, x, ids):
        return build.map(
            (2,), lambda i: when([i[0] - 1], call("quotient", x[lookup(ids[i], 2)], x[i]), -1)
        )

    assert_equal(run(guarded, np.array([0, 7]), np.array([99, 1])), [-1, 1])


def divide(build, a, b):
    return tuple(
        build.map(a.shape, lambda i, op=op: call(op, a[i], b[i]))
        for op in ("quotient", "remainder")
    )


def test_integer_division_rounds_toward_zero():
    got = run(divide, np.int32([7, -7, 7, -7, -(2**31)]), np.int32([2, 2, -2, -2, -1]))
    assert_equal(got, [[3, -3, -3, 3, -(2**31)], [1, -1, 1, -1, 0]])


def test_integer_division_by_zero():
    with pytest.raises(IntegerDivisionError):
        run(divide, np.array([1]), np.array([0]))


def test_casts():
    def through(dtype):
        return lambda b, x: b.map(x.shape, lambda i: x[i].to(dtype).to(DType.FLOAT32))

    x = np.float32([-1.75, 0, 257, 2049])
    assert_equal(run(through(DType.UINT8), x), [255, 0, 1, 1])
    assert_equal(run(through(DType.BOOL), x), [1, 0, 1, 1])
    assert_equal(run(through(DType.FLOAT16), x), [-1.75, 0, 257, 2048])
    assert_equal(run(through(DType.BFLOAT16), x), [-1.75, 0, 256, 2048])


def test_bfloat16_bits():
    def bits(build, x):
        raw = build.map(x.shape, lambda i: x[i].to(DType.BFLOAT16).bitcast(DType.INT16))
        return raw, build.map(x.shape, lambda i: raw[i].bitcast(DType.BFLOAT16))

    assert_equal(run(bits, np.float32([1, -2])), [[0x3F80, -0x4000], [1, -2]])


def test_matmul():
    def matmul(build, a, b):
        return build.reduce((3, 4), (5,), combiners.SUM, lambda i, r: [a[i[0], *r] * b[*r, i[1]]])

    a, b = whole_numbers(3, 5), whole_numbers(5, 4)
    assert_equal(run(matmul, a, b), a @ b)


@pytest.mark.parametrize("length", [0, 1, 7])
@pytest.mark.parametrize(
    ("combiner", "ufunc", "start"),
    [
        (combiners.SUM, np.add, 0),
        (combiners.PRODUCT, np.multiply, 1),
        (combiners.MAX, np.maximum, -np.inf),
        (combiners.MIN, np.minimum, np.inf),
        (combiners.MAX_IGNORING_NAN, np.fmax, -np.inf),
    ],
    ids=str,
)
def test_reductions(combiner, ufunc, start, length):
    x = whole_numbers(3, length)
    x[0, :1] = np.nan
    assert_equal(run(reduce_rows(combiner), x), ufunc.reduce(x, 1, initial=start))


def test_long_sums_stay_accurate():
    got = run(reduce_rows(combiners.SUM), np.full((1, 300, 300), 0.1, np.float32))
    np.testing.assert_allclose(got, [9000], rtol=1e-6)


@pytest.mark.parametrize(
    ("combiner", "extreme", "position"),
    [(combiners.ARGMAX, np.max, np.argmax), (combiners.ARGMIN, np.min, np.argmin)],
    ids=["max", "min"],
)
def test_the_first_nan_or_the_first_of_equal_extremes_wins(combiner, extreme, position):
    def search(build, x):
        return build.reduce((200,), (5,), combiner, lambda i, r: [x[i + r], index_value(r[0])])

    x = np.random.default_rng(0).choice([np.nan, np.inf, -np.inf, 0, 0, 1, 1], (200, 5))
    x[0], x[1] = np.inf, -np.inf
    assert_equal(run(search, x), [extreme(x, 1), position(x, 1)])


@pytest.mark.parametrize(("shape", "dim"), [((5,), 0), ((3, 4), 0), ((3, 4), 1), ((2, 0), 1)])
def test_scan(shape, dim):
    x = whole_numbers(*shape)
    got = run(lambda b, x: b.scan(shape, dim, combiners.SUM, lambda i: [x[i]]), x)
    assert_equal(got, x.cumsum(dim))


def scatter_with(combiner):
    return lambda b, base, ids, values: b.scatter(
        base, ids.shape, lambda u: ((lookup(ids[u], 3),), values[u]), combiner
    )


@pytest.mark.parametrize(
    ("combiner", "expected"), [(None, [2, 10, 3]), (combiners.SUM, [12, 10, 14])]
)
def test_scatter_goes_in_order_and_leaves_its_base_alone(combiner, expected):
    base = np.full(3, 10)
    got = run(scatter_with(combiner), base, np.array([2, 0, 2]), np.array([1, 2, 3]))
    assert_equal(got, expected)
    assert_equal(base, [10, 10, 10])


def test_scatter_out_of_range():
    with pytest.raises(IndexOutOfRangeError):
        run(scatter_with(None), np.zeros(3), np.array([3]), np.ones(1))


def test_composite():
    def normalise(build, x):
        def define():
            (total,) = reduce_rows(combiners.SUM)(build, x)
            return [build.map(x.shape, lambda i: x[i] / total[i[0]])]

        return build.composite("normalise", define)

    x = whole_numbers(3, 4) + 5
    assert_equal(run(normalise, x), x / x.sum(1, keepdims=True))


def test_external():
    def sort(build, x):
        result = (x.shape, x.dtype, x.strides)
        return build.external([x], [result], lambda args, _: [np.sort(args[0])], "sorts")

    x = whole_numbers(6)
    assert_equal(run(sort, x), np.sort(x))


def test_every_read_sees_the_contents_before_updates():
    def swap(build, a, b):
        build.update(a, b)
        build.update(b, a)
        return a

    a, b = np.zeros(2), np.ones(2)
    assert_equal(run(swap, a, b), [0, 0])
    assert_equal([a, b], [[1, 1], [0, 0]])
