"""The manual's example of adding an operation: its one declaration serves every way in and out."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import axloom
from axloom.errors import FallbackWarning, KernelError
from axloom.hardware import H100

sys.path.append(str(Path(__file__).parent / "cuda"))
from simulated_gpu import simulating

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered:RuntimeWarning")


def pairs(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 1, 1.5, limits.max, np.inf, np.nan]
    values = np.array([*sizes, *np.negative(sizes)], dtype)
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def assert_exact(actual, x, goal):
    actual, expected = np.asarray(actual), np.nextafter(x, goal)
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()


def in_numpy(x, goal):
    return np.nextafter(x, goal)


def in_torch(x, goal, strict=True):
    compiled = torch.compile(
        lambda a, b: torch.nextafter(a, b), backend="axloom", options={"strict": strict}
    )
    return compiled(torch.from_numpy(x), torch.from_numpy(goal))


@axloom.kernel
def in_a_kernel(x, goal):
    return axloom.compute(len(x), lambda i: np.nextafter(x[i], goal[i]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("run", [axloom.jit(in_numpy, strict=True), in_torch, in_a_kernel])
def test_each_front_end_gives_numpys_bits(fresh_torch, run, dtype):
    assert_exact(run(*pairs(dtype)), *pairs(dtype))


@pytest.mark.skipif(not shutil.which("g++"), reason="running CUDA source on the host takes g++")
def test_it_runs_as_cuda(fresh_torch):
    with simulating(H100):
        assert_exact(in_torch(*pairs(np.float32)), *pairs(np.float32))


def test_it_is_exported(tmp_path):
    axloom.export(in_numpy, *pairs(np.float32), path=tmp_path / "step.axloom")
    assert_exact(axloom.load(tmp_path / "step.axloom")(*pairs(np.float32)), *pairs(np.float32))


def test_it_is_sharded():
    arrays = pairs(np.float32)
    plan = axloom.plan(in_numpy, *arrays, mesh=axloom.Mesh(m=2), shardings={"x": ("m",)})
    assert plan.placements["goal"] == ("m",) and not plan.collectives
    assert_exact(plan.simulate(*arrays), *arrays)


def test_16_bit_floats_are_left_to_the_framework(fresh_torch):
    arrays = [np.array(values, np.float16) for values in ([1, -3], [2, 0])]
    with pytest.warns(FallbackWarning, match="no native form for float16"):
        assert_exact(axloom.jit(in_numpy)(*arrays), *arrays)
    assert_exact(in_torch(*arrays, strict=False), *arrays)


def test_a_kernel_does_not_take_its_derivative_for_zero():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(KernelError, match="bits of a float"):
        in_a_kernel(x, torch.zeros(3)).sum().backward()
