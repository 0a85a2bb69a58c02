import ast
import math
import textwrap

import numpy as np
import pytest

import axloom
from axloom import pipeline
from axloom.runtime.cpu.machines import host_target

CASE_FILE = "fusion.jsonl"

MOST_ELEMENTS_RUN = 64 << 20
MATMUL_NAMES = ("matmul", "dot", "einsum", "tensordot")


@pytest.fixture(params=[1, 2, 16, 64], ids="{}cores".format)
def for_cores(request, monkeypatch):
    monkeypatch.setattr(pipeline, "host_target", lambda cores: host_target(request.param))


def function_of(case):
    body = textwrap.indent(f"{case['program']}\nreturn out", "    ")
    scope = {"np": np}
    exec(f"def program({', '.join(case['inputs'])}):\n{body}", scope)
    return scope["program"]


def matmul_count(program):
    return sum(
        isinstance(node, ast.MatMult)
        or (isinstance(node, ast.Attribute) and node.attr in MATMUL_NAMES)
        for node in ast.walk(ast.parse(program))
    )


def runnable_shapes(case):
    """The longest extent is halved, wherever it occurs, until the inputs are small enough."""
    shapes = list(case["inputs"].values())
    if sum(map(math.prod, shapes)) > MOST_ELEMENTS_RUN:
        while sum(map(math.prod, shapes)) > MOST_ELEMENTS_RUN // 16:
            longest = max(n for shape in shapes for n in shape)
            shapes = [[n // 2 if n == longest else n for n in shape] for shape in shapes]
    return shapes


@pytest.mark.usefixtures("for_cores")
def test_no_more_kernels_than_cinn(case):
    # Their pages are never touched, so even huge inputs take no memory.
    inputs = [np.empty(shape, np.float32) for shape in case["inputs"].values()]
    report = axloom.explain(function_of(case), *inputs, strict=True)
    assert len(report.kernels) <= case["kernels"] + matmul_count(case["program"]), str(report)


@pytest.mark.usefixtures("for_cores")
def test_the_values_are_those_of_numpy(case):
    rng, program = np.random.default_rng(0), function_of(case)
    inputs = [rng.random(shape, np.float32) + np.float32(0.5) for shape in runnable_shapes(case)]
    results = axloom.jit(program, strict=True)(*(x.copy() for x in inputs))
    in_float64 = program(*(x.astype(np.float64) for x in inputs))
    for got, want, precise in zip(results, program(*inputs), in_float64, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(got, want)
        elif not is_close(got, want):
            # NumPy adds a long column term by term, and is the less accurate there.
            assert is_close(got, precise), f"off by {np.abs(got - want).max()}"


def is_close(got, want):
    typical = np.abs(want[np.isfinite(want)]).mean() if np.isfinite(want).any() else 0
    return np.allclose(got, want, rtol=2e-5, atol=2e-5 * typical, equal_nan=True)
