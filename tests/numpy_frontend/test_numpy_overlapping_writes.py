import numpy as np

import axloom


def test_numpy_overlapping_writes():
    """Overlapping slice and index assignments read the old values, as in NumPy."""

    def f(a, order):
        a[1, 3:] = a[1, 2:-1]
        a[:, order] = a
        a[1:] += a[:-1]
        return a.T.ravel()[::3] * 1

    a, order = np.arange(400.0).reshape(4, 100), np.random.default_rng(0).permutation(100)
    b = a.copy()
    np.testing.assert_array_equal(axloom.jit(f, strict=True)(a, order), f(b, order))
    np.testing.assert_array_equal(a, b)
