"""`argmax` and `argmin` where their shortcuts could show: ties, NaNs, zeros and identities."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import axloom
from axloom import pipeline
from axloom.runtime.cpu.machines import host_target

SHAPES = [(150, 371), (9, 70), (7, 3)]


def awkward_arrays(shape, dtype):
    """Few distinct values, among which are those that a state starts with."""
    rng = np.random.default_rng(0)
    is_float = np.dtype(dtype).kind == "f"
    low, high = (-np.inf, np.inf) if is_float else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for usual, rare in [(low, 1), (high, 1), (1, low), (1, high), (low, np.nan if is_float else 0)]:
        for share in (0, 0.003, 0.2):
            x = np.full(shape, usual, dtype)
            x[rng.random(shape) < share] = rare
            yield x
        x[...] = usual
        x[-1, -1] = rare
        yield x


def positions(x):
    return x.argmax(), x.argmin(1), x.argmax(0), x[:, 1:].argmin()


@pytest.mark.parametrize(
    ("vector_bytes", "dtype"),
    [
        (64, np.float64),
        (32, np.int32),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [(64, np.float32), (32, np.float64), (16, np.uint64), (64, np.uint8)]
        ),
    ],
)
def test_the_first_extreme_is_found_at_fixed_and_symbolic_sizes(vector_bytes, dtype, monkeypatch):
    target = replace(host_target(2), vector_bytes=vector_bytes)
    monkeypatch.setattr(pipeline, "host_target", lambda cores: target)
    jitted = axloom.jit(positions, strict=True)
    for shape in [SHAPES[0], (140, 400), *SHAPES[1:]]:
        for x in awkward_arrays(shape, dtype):
            for ours, theirs in zip(jitted(x), positions(x)):
                np.testing.assert_array_equal(ours, theirs, strict=True)


def test_the_value_is_the_zero_at_the_position(fresh_torch):
    x = torch.where(torch.rand(50, 70) < 0.5, 0.0, -0.0)
    compiled = torch.compile(lambda x: x.max(1), backend="axloom", options={"strict": True})
    values, found = compiled(x)
    assert not found.any()
    assert torch.equal(values.signbit(), x[:, 0].signbit())
