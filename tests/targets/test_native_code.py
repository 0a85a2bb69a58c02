import math
from pathlib import Path

import numpy as np
import pytest
from numpy_harness import compile_for_numpy, run_python

from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import call

EXACT = {name: getattr(np, name) for name in ("exp", "log", "tanh", "sin", "cos", "expm1", "log1p")}
EXACT["erf"] = np.vectorize(math.erf)


def sample_of_all_floats():
    """Shuffled, so that huge and ordinary arguments share a vector."""
    random, stride = np.random.default_rng(0), 2**14
    starts = np.arange(0, 2**32, stride, dtype=np.uint32)
    spread = (starts + random.integers(stride, size=len(starts), dtype=np.uint32)).view(np.float32)
    special = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan])
    near_zeros = np.float32(np.arange(1, 200_000, 7) * (np.pi / 2))
    return random.permutation(np.concatenate([spread, special, near_zeros]))


@pytest.mark.parametrize("name", EXACT)
def test_float32_functions_are_within_4_ulp(name):
    values = sample_of_all_floats()
    build = GraphBuilder()
    x = build.input("x", values.shape, DType.FLOAT32)
    graph = build.finish([build.pin(build.map(x.shape, lambda i: call(name, x[i])))])
    (actual,) = compile_for_numpy(graph)([values])
    with np.errstate(all="ignore"):
        exact = EXACT[name](values.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    values, actual, exact = values[finite], actual[finite], exact[finite]
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(exact))
    exponents = np.frexp(np.maximum(np.abs(exact), np.finfo(np.float32).tiny))[1]
    errors = np.abs(actual - exact) / np.ldexp(1.0, exponents - 24)
    assert errors.max() <= 4, f"{name}({values[errors.argmax()]!r})"


def test_no_kernel_touches_memory_outside_its_tensors():
    from sample_kernels import SAMPLES

    assert run_python(Path(__file__).with_name("guard_pages.py")).splitlines() == list(SAMPLES)
