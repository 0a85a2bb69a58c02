"""What a loop kernel can say, on NumPy arrays, and what it is told when it says something else."""

import math

import numpy as np
import pytest
from example_kernels import (
    assert_close,
    blur,
    convolve,
    matmul,
    moments,
    plain_blur,
    random,
    scale,
    softmax,
)

import axloom
from axloom import compute, kernel, max_over, min_over, sum_over
from axloom.errors import KernelError

pytestmark = pytest.mark.filterwarnings("error")
GAIN = 2


def test_the_examples_at_changing_shapes():
    for m, k, n in [(5, 6, 7), (9, 4, 3), (8, 11, 5), (2, 2, 1)]:
        a, b = random(m, k), random(k, n)
        assert_close(matmul(a, b=b), a @ b)
        assert_close(blur(a), plain_blur(a))
    assert len(blur.recompilations) < 3
    assert_close(softmax(a), np.exp(a) / np.exp(a).sum(1, keepdims=True))
    assert_close(np.array(moments(a)), np.array([a.sum(1), (a * a).sum(1)]))
    assert_close(convolve(random(9), random(3)), np.correlate(random(9), random(3), "same"))


def test_empty_tensors_and_reductions_with_no_terms():
    assert_close(matmul(random(3, 0), random(0, 2)), np.zeros((3, 2), np.float32))
    assert matmul(random(0, 3), random(3, 2)).shape == (0, 2)
    assert softmax(random(3, 0)).shape == (3, 0)
    with pytest.raises(KernelError, match="max_over has no terms"):
        kernel(lambda x: max_over(len(x), lambda r: x[r]))(random(0))


FORMULAS = [
    lambda a, b: a + b * 2,
    lambda a, b: a / b - 0.5,
    lambda a, b: np.where(a > 2, a, b) // 2,
    lambda a, b: np.maximum(a, 3) % b,
    lambda a, b: np.exp(-np.float32(a)) * np.clip(b, None, 2),
    lambda a, b: (a.astype(np.int16) << 2) ** 2,
    lambda a, b: (a < 300) & ~(b == 2),
]


@pytest.mark.parametrize("dtypes", ["ff", "bB", "ei"])
def test_elements_are_promoted_as_numpy_promotes(dtypes):
    a, b = (np.arange(1, 6).astype(dtype) for dtype in dtypes)
    each = kernel(lambda a, b: compute(5, lambda i: tuple(f(a[i], b[i]) for f in FORMULAS)))
    for actual, formula in zip(each(a, b), FORMULAS, strict=True):
        assert_close(actual, formula(a, b))


def test_an_index_is_an_int64_that_takes_the_width_of_a_float():
    x, small = random(300), np.full(300, 200, np.uint8)
    found = kernel(
        lambda x, s: compute(300, lambda i: (x[i] * (i / 4 + i), s[i] + i, i * 0.5, i > 7, i**2))
    )(x, small)
    i = np.arange(300)
    expected = x * np.float32(i / 4 + i), small + i, i * 0.5, i > 7, i**2
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


def test_indices_wrap_and_numbers_mix_in_as_in_numpy():
    def formulas(x, i):
        doubled = i
        for _ in range(63):
            doubled = doubled + doubled
        return doubled > 0, *divmod(i, 4), x[i] / 10**20, np.clip(x[i], max=0.5)

    x = random(6)
    found = kernel(lambda x: compute(6, lambda i: formulas(x, i)))(x)
    for pair in zip(found, formulas(x, np.arange(6)), strict=True):
        assert_close(*pair)


def test_reductions_stand_anywhere_and_take_numpys_dtypes():
    @kernel
    def statistics(x):
        count = sum_over(x.shape, lambda *r: x[r] > 0)
        minimax = min_over(len(x), lambda r: max_over(x.shape[1], lambda r2: x[r, r2]))
        return compute(x.shape, lambda *i: x[i] - minimax), count

    x = random(4, 5)
    centred, count = statistics(x)
    assert_close(centred, x - x.max(1).min())
    assert type(count) is np.int64 and count == (x > 0).sum()
    ones = np.ones((1, 3000), np.float16)
    assert matmul(ones, ones.T).tolist() == [[3000]]


def test_a_kernel_fuses_inside_jit_and_calls_others():
    @kernel
    def both(x, *, factor):
        inner = kernel(lambda y: compute(y.shape, lambda *i: y[i] + x[i]))
        return inner(scale(x, factor))

    @axloom.jit(strict=True)
    def program(x):
        return np.tanh(both(x.T * 2, factor=x.max())).sum(1)

    x = random(30, 20)
    assert_close(program(x), np.tanh(x.T * 2 * (1 + x.max())).sum(1))
    report = axloom.explain(lambda x: blur(x * 2) + 1, x)
    assert (len(report.kernels), report.fallbacks) == (1, [])
    assert "example_kernels.py" in str(axloom.explain(blur, x))


def test_numbers_and_captured_values_never_go_stale(monkeypatch):
    taps, x = np.array([1.0, 2.0]), np.arange(12.0)

    @kernel
    def filtered(x, shift, alpha):
        return compute(4, lambda i: (taps[0] * x[i + shift] + taps[i % 2]) * GAIN * (1 - alpha))

    for shift, alpha, gain in [(0, 0.5, 2), (3, 0.25, 2), (5, -1.0, 3), (8, 3.0, 7)]:
        monkeypatch.setitem(globals(), "GAIN", gain)
        taps += 1
        expected = (taps[0] * x[shift : shift + 4] + np.tile(taps, 2)) * gain * (1 - alpha)
        assert_close(filtered(x, shift, alpha), expected)
    with pytest.raises(IndexError, match="positions 9 to 12"):
        filtered(x, 9, 0.5)


def test_a_kernel_with_many_variants_keeps_compiling():
    label = kernel(lambda x, text: compute(1, lambda i: x[i] + 1, name=text))
    for number in range(40):
        assert label(np.zeros(1), f"'); {number}\n").tolist() == [1]


def leaks_an_index(x):
    kept = []
    compute(1, lambda i: kept.append(i) or 0)
    return compute(3, lambda j: x[kept[0]])


def leaks_a_tensor(x):
    kept = []
    kernel(lambda y: kept.append(compute(3, lambda i: y[i])) or y)(x)
    return compute(3, lambda i: kept[0][i])


def branching(value, i):
    for _ in range(30):
        value = np.where(i > 0, value, 1) + np.where(i > 1, value, 2)
    return value


def assigns(x):
    x[0] = 1


MISTAKES = {
    "Python branches on an element": lambda x: compute(3, lambda i: x[i] if x[i] > 0 else 0),
    "Python branches on": lambda x: compute(3, lambda i: x[min(i, 1)]),
    "Python needs the value": lambda x: compute(3, lambda i: math.exp(x[i])),
    "outside the loop `i`": leaks_an_index,
    "used after its kernel ended": leaks_a_tensor,
    "is assigned to": assigns,
    "has 1 axes but is read with 2": lambda x: compute(3, lambda i: x[i, i]),
    "has 2 loops here": lambda x: compute((3, 3), lambda i: x[i]),
    "must be an integer, not float": lambda x: compute(3, lambda i: x[i / 2]),
    "indexed by a slice": lambda x: compute(2, lambda i: x[1:][i]),
    "not an index expression": lambda x: compute(3, lambda i: sum_over(i, lambda r: x[r])),
    "negative extent": lambda x: compute(len(x) - 4, lambda i: x[i]),
    "compute returns None": lambda x: compute(3, lambda i: None),
    "returns a list": lambda x: [x],
    "is given the tensor `x`": lambda x: x + 1,
    "sum is no operation on elements": lambda x: np.sum(x),
    "needs a name": lambda x: compute(3, lambda i: x[i], name=("a", "b")),
    "cannot be applied": lambda x: compute(3, lambda i: x[i] & 1),
    "cannot be traced": lambda x: print(1) or x,
    "operations deep": lambda x: compute(3, lambda i: sum(x[i] * k for k in range(2000))),
    "in a set or dict": lambda x: compute(3, lambda i: x[i] * (i in {0, 1})),
    "fits no dtype": lambda x: compute(3, lambda i: x[2**70]),
    "sum_over is called wrongly": lambda x: sum_over(3, lambda r: x[r], name="total"),
    "in over 128 ways": lambda x: compute(3, lambda i: branching(x[i], i)),
    "called on an element": lambda x: compute(3, lambda i: scale(x, x[i])[i]),
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_an_error_with_its_cause_and_line(cause):
    wrong = kernel(MISTAKES[cause])
    for call in (wrong, axloom.jit(lambda x: wrong(x))):
        with pytest.raises(KernelError, match=cause) as caught:
            call(random(3))
        assert f"{__file__}:" in str(caught.value)


def test_what_lies_outside_the_language_is_refused():
    with pytest.raises(KernelError, match="only inside"):
        compute(3, lambda i: i)
    with pytest.raises(KernelError, match="complex"):
        scale(np.ones(3, complex))
    table = random(3)
    with pytest.raises(KernelError, match="calls unwrap"):
        kernel(lambda x: compute(3, lambda i: x[i] + np.unwrap(table)[i]))(random(3))
    with pytest.raises(ValueError, match="unknown axloom option"):
        kernel(fast=True)


def test_a_kernel_can_be_defined_in_a_jitted_function():
    def scaled_steps(x):
        return kernel(lambda y: compute(len(y) - 1, lambda i: (y[i + 1] - y[i]) * x[0]))(x) + 1

    assert axloom.jit(scaled_steps, strict=True)(np.array([2.0, 5, 9])).tolist() == [7, 9]
