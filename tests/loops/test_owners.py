"""Threads divide a large scatter of single elements, and the last update still wins."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from axloom import pipeline
from axloom.errors import IndexOutOfRangeError
from axloom.runtime.cpu.machines import host_target
from axloom.targets.cpu import passes as cpu

UPDATES, SHAPE = 100_003, (301, 499)


@pytest.fixture
def divided(monkeypatch):
    """Whether each scatter of elements was divided. The cache is small, so the tensors can be."""
    found, divide = [], cpu.divide_elements

    def spy(nest, threads):
        found.append(divide(nest, threads))
        return found[-1]

    monkeypatch.setattr(cpu, "divide_elements", spy)
    monkeypatch.setattr(
        pipeline, "host_target", lambda _: replace(host_target(5), l2_bytes=1 << 16)
    )
    torch.compiler.reset()
    return found


def operands(dtype, count=UPDATES):
    generator = torch.Generator().manual_seed(count)
    x, values = (torch.randint(100, n, generator=generator).to(dtype) for n in (SHAPE, [count]))
    at = torch.randint(-x.numel(), x.numel(), [count], generator=generator)
    at[7::9] = at[:-7:9]  # Some lanes of one vector meet.
    return x, at, values


def last_wins(x, at, values):
    expected = x.numpy().copy()
    expected.flat[at.numpy()] = values.numpy()
    return expected


def put_in_place(x, at, values):
    x[at // x.shape[1], at % x.shape[1]] = values
    return x


@pytest.mark.parametrize(
    ("put", "dtype", "dynamic"),
    [
        (torch.put, torch.float32, False),
        (torch.put, torch.uint8, True),
        (put_in_place, torch.float64, False),
        pytest.param(put_in_place, torch.int16, True, marks=pytest.mark.slow),
    ],
)
def test_the_last_update_of_each_element_wins(put, dtype, dynamic, divided):
    compiled = torch.compile(put, backend="axloom", dynamic=dynamic, options={"strict": True})
    for count in [UPDATES, 64 * 1700, 65, 20] if dynamic else [UPDATES]:
        x, at, values = operands(dtype, count)
        expected = last_wins(x, at, values)
        np.testing.assert_array_equal(compiled(x, at, values).numpy(), expected)
    assert any(divided)
    at[-1] = x.numel()
    with pytest.raises(IndexOutOfRangeError):
        compiled(x, at, values)


def test_a_computed_base_and_flags(divided):
    x, at, values = operands(torch.int32)
    compiled = torch.compile(lambda x, at, v: (x > 50).put(at, v > 50), backend="axloom")
    np.testing.assert_array_equal(compiled(x, at, values), last_wins(x > 50, at, values > 50))
    assert any(divided)
