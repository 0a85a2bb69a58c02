"""Planning and running NumPy functions for a fixed target, so that no count depends on this CPU."""

import dataclasses
from unittest import mock

import numpy as np

import axloom
from axloom import pipeline
from axloom.runtime.cpu.machines import host_target

TWO_CORES = {
    "cores": 2,
    "vector_bytes": 32,
    "vector_registers": 16,
    "l1_bytes": 32 << 10,
    "l2_bytes": 512 << 10,
}


def for_target(**fields):
    target = dataclasses.replace(host_target(1), **TWO_CORES | fields)
    return mock.patch.object(pipeline, "host_target", lambda cores: target)


def arrays(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def explained(fn, *args, **target):
    with for_target(**target):
        return axloom.explain(fn, *args, strict=True)


def checked(fn, *args, tolerance=1e-4, **target):
    """The report, after comparing the compiled results with NumPy's in float64."""
    with for_target(**target):
        actual = axloom.jit(fn, strict=True)(*args)
    expected = fn(*(a.astype(np.float64) if a.dtype.kind == "f" else a for a in args))
    pairs = zip(actual, expected) if isinstance(actual, tuple | list) else [(actual, expected)]
    for ours, exact in pairs:
        np.testing.assert_allclose(ours, exact, rtol=0, atol=tolerance * np.abs(exact).max())
    return explained(fn, *args, **target)


def nests(report):
    return [kernel.loop_nests for kernel in report.kernels]


def patterns_after(report, stage):
    """The kind and the operations of each pattern, from the dump."""
    found = []
    for section in report.dump().removeprefix("== ").split("\n== "):
        name, *lines = section.splitlines()
        found = [line.split(" ", 1)[1] for line in lines if line.startswith("#")] or found
        if name.removesuffix(": no change") == stage:
            return found
    raise AssertionError(f"no stage is called {stage}")
