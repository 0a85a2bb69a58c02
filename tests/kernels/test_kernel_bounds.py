"""A read that can be out of bounds is refused or checked, and one that cannot costs nothing."""

import random as python_random

import numpy as np
import pytest
from example_kernels import assert_close, convolve, matmul, random, take

from axloom import compute, kernel, sum_over
from axloom.errors import KernelError, OutOfBoundsError
from axloom.frontend.numpy.guards import MISS, History
from axloom.ir.checks import can_raise
from axloom.ir.interpret import interpret


def traced_symbolically(function, *shapes):
    history = History()
    function.trace([np.ones(np.add(shape, 50)) for shape in shapes], {}, history)
    return function.trace([np.ones(shape) for shape in shapes], {}, history.continued())


PROVED = [
    lambda x, i, n: np.where(i >= 1, x[i - 1], 0),
    lambda x, i, n: np.where((i == 0) | (i == n - 1), x[i], x[i - 1] + x[i + 1]),
    lambda x, i, n: np.where(~(i < 2) & (x[i - 2] > 0), x[(i - 2) // 2], 0),
    lambda x, i, n: np.where((i > 2) & (i < n - 1), 0, x[np.clip(i - 3, 0, n - 1)]),
    lambda x, i, n: x[(i * 3 + 5) % n] + x[i % 4] + x[abs(i - 2)],
    lambda x, i, n: np.where(i + 3 <= n, sum_over(3, lambda r: x[i + r]), -1),
]


@pytest.mark.parametrize("element", PROVED)
def test_reads_are_proved_at_symbolic_sizes(element):
    function = kernel(lambda x: compute(len(x), lambda i: element(x, i, len(x))))
    graph = traced_symbolically(function, (9,)).graph
    assert graph.symbols and not any(map(can_raise, graph.nodes))
    x = random(9, dtype=float)
    padded = np.concatenate([x, np.zeros(9)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "sum_over", lambda n, term: sum(map(term, range(n))))
        expected = np.array([element(padded, np.int64(i), 9) for i in range(9)], float)
    assert_close(function(x), expected)


def test_a_padded_convolution_needs_no_check():
    assert not any(map(can_raise, traced_symbolically(convolve, (9,), (3,)).graph.nodes))


def test_a_refusal_names_the_tensor_axis_range_and_line():
    for m, k in [(2, 3), (4, 6), (5, 7)]:
        matmul(random(m, k), random(k + 1, 2))
    with pytest.raises(OutOfBoundsError) as caught:
        matmul(random(5, 9), random(8, 2))
    cause, line, _ = str(caught.value).split("\n")
    assert cause.endswith(
        "`b` is read out of bounds: axis 0 has extent 8 and is read at positions 0 to 8"
    )
    assert "example_kernels.py:" in line and "b[r, j]" in line


@pytest.mark.parametrize(
    "element",
    [
        lambda x, i: x[-1],
        lambda x, i: np.where(x[i] > 0, x[i - 1], 0),
        lambda x, i: np.where(i >= 1, 0, x[i - 1]),
        lambda x, i: np.where(i >= 1, x[i - 1], 0) + x[i - 1],
        lambda x, i: np.where(i >= 1, sum_over(3, lambda r: x[i - r]), 0),
        lambda x, i: x[i * 2**62 * 4 // 4 + 5],
    ],
)
def test_these_reads_go_out(element):
    with pytest.raises(IndexError):
        kernel(lambda x: compute(len(x), lambda i: element(x, i)))(random(5))


def test_gathers_are_checked_as_the_kernel_runs():
    x = random(5)
    assert_close(take(x, np.array([[4, 0], [1, 1]], np.uint8)), x[[[4, 0], [1, 1]]])
    assert take(random(0), np.zeros(0, int)).shape == (0,)
    for source, position in [(x, 5), (x, -1), (random(0), 0)]:
        with pytest.raises(IndexError):
            take(source, np.array([0, position]))


def test_what_is_neither_proved_nor_refuted_is_checked():
    parabola = kernel(lambda x, n: compute(n, lambda i: x[i * (n - i) // n]))
    i = np.arange(200_000)
    assert np.array_equal(parabola(i[:50_001], i.size), i * (i.size - i) // i.size)
    with pytest.raises(IndexError, match="out of range"):
        parabola(i[:50_000], i.size)


def test_a_negative_power_of_an_integer_is_not_taken_for_a_bad_index():
    with pytest.raises(KernelError, match=r"raised to the power -3\n.*\nWrite the base as a float"):
        kernel(lambda x: compute(4, lambda i: x[i] * 2**-i))(np.ones(4))
    guarded = kernel(lambda x: compute(4, lambda i: np.where(i >= 1, 2 ** (i - 1), 0)))
    assert guarded(np.ones(4)).tolist() == [0, 1, 2, 4]


def random_index(draw, depth=2):
    if not depth:
        return draw.choice(["i", "j", "i", "j", "(i * 0 + n)"])
    a, b, c = random_index(draw, depth - 1), random_index(draw, depth - 1), draw.randint(1, 3)
    forms = f"{a} + {b}; {a} - {b}; {a} - {c}; {a} + {c}; {a} * {c}; {a} // {c}; {a} % {c}; {a} % n"
    forms += f"; np.minimum({a}, {b}); np.maximum({a}, {b} - {c}); n - 1 - {a}; {a} * {b}"
    return f"({draw.choice(forms.split('; '))})"


def check_random_read(seed):
    """One trace serves each size that its guards admit. The interpreter fails on a stray read."""
    draw = python_random.Random(seed)
    index = random_index(draw)
    sides = [index, index, random_index(draw, 1), "i"]
    first, second = (
        f"({draw.choice(sides)} {draw.choice(['>= 0', '< n', '> 1', '!= j', '<= j'])})"
        for _ in "ab"
    )
    condition = draw.choice(["{} & {}", "{} | {}", "~({} & {})", f"({index} >= 0) & ({index} < n)"])
    is_read = eval(f"lambda i, j, n: {condition.format(first, second)}")
    position = eval(f"lambda i, j, n: {index}")

    @kernel
    def gathered(x, y):
        return compute(
            y.shape, lambda *i: np.where(is_read(*i, len(x)), x[position(*i, len(x))], -1)
        )

    def expected(n, shape):
        at, mask = (f(*np.indices(shape), n) for f in (position, is_read))
        return None if np.any(mask & ((at < 0) | (at >= n))) else np.where(mask, at, -1)

    history = History()
    for n, shape in [(40, (2, 3)), (11, (4, 5))]:
        try:
            traced = gathered.trace(
                (np.arange(n), np.ones(shape)), {}, history := history.continued()
            )
        except OutOfBoundsError:
            assert expected(n, shape) is None
            return
    entry = traced.trace.guards.entry(
        [traced.call(lambda *given: interpret(traced.graph, *given)), *traced.lines]
    )
    for n, shape in [(11, (4, 5)), (2, (6, 3)), (3, (9, 8)), (7, (2, 12)), (30, (7, 6))]:
        try:
            found = entry((np.arange(n), np.ones(shape)), {})
        except IndexError:
            found = None
        assert found is MISS or np.array_equal(found, expected(n, shape))


def test_random_reads_are_right_or_fail_loudly():
    for seed in range(40):
        check_random_read(seed)
