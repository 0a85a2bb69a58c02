"""Loop kernels that several test files use."""

import numpy as np

import axloom


@axloom.kernel
def blur(x):
    h, w = x.shape

    @axloom.compute((h, w - 2))
    def rows(i, j):
        return (x[i, j] + x[i, j + 1] + x[i, j + 2]) / 3

    return axloom.compute(
        (h - 2, w - 2), lambda i, j: (rows[i, j] + rows[i + 1, j] + rows[i + 2, j]) / 3, name="out"
    )


def plain_blur(x):
    rows = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3
    return (rows[:-2] + rows[1:-1] + rows[2:]) / 3


@axloom.kernel
def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    return axloom.compute(
        (m, n), lambda i, j: axloom.sum_over(k, lambda r: a[i, r] * b[r, j]), name="c"
    )


@axloom.kernel
def softmax(x):
    n = x.shape[1]

    @axloom.compute(x.shape)
    def out(i, j):
        top = axloom.max_over(n, lambda r: x[i, r])
        return np.exp(x[i, j] - top) / axloom.sum_over(n, lambda r: np.exp(x[i, r] - top))

    return out


@axloom.kernel
def moments(x):
    m, n = x.shape
    return axloom.compute(
        m, lambda i: axloom.sum_over(n, lambda r: (x[i, r], x[i, r] ** 2)), name=("s", "squares")
    )


@axloom.kernel
def convolve(x, w):
    """Zero-padded, and centred on the middle tap."""
    n, taps = len(x), len(w)

    def padded(at):
        return np.where((at >= 0) & (at < n), x[at], 0)

    return axloom.compute(
        n, lambda i: axloom.sum_over(taps, lambda r: w[r] * padded(i + r - taps // 2))
    )


@axloom.kernel
def take(x, positions):
    return axloom.compute(positions.shape, lambda *i: x[positions[i]])


@axloom.kernel
def scale(x, factor=2.0):
    return axloom.compute(x.shape, lambda *i: x[i] * factor)


def random(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def assert_close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
