"""Constant data has no deviation, however its sum rounds."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from traps import randn

import axloom

CONSTANTS = torch.tensor([0.1, 0.3, 1.1, 7.7, 123.4, -9876.5, 3e-3, 0.0], dtype=torch.float64)


def compiled(function, **settings):
    return torch.compile(function, backend="axloom", options={"strict": True}, **settings)


def constant_rows(length, dtype=torch.float32):
    return CONSTANTS.to(dtype)[:, None].repeat(1, length)


def statistics(rows, columns):
    whole = rows[4].std()
    return rows.var(1), columns.std(0), whole, *torch.var_mean(columns, 0), *torch.std_mean(rows, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize(("length", "dynamic"), [(1000, False), (300_007, False), (70_001, True)])
@pytest.mark.slow_when(dtype=[torch.float16])
def test_variances_are_zero_and_means_exact(length, dynamic, dtype):
    rows = constant_rows(length, dtype)
    args = rows, rows.T.contiguous()
    actual = compiled(statistics, dynamic=dynamic)(*args)
    means = CONSTANTS.to(dtype)
    zeros = torch.zeros_like(means)
    expected = zeros, zeros, zeros[0], zeros, means, zeros, means
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_the_usual_guard_against_a_constant_column_works():
    def standardise(x):
        deviation = x.std(0)
        return (x - x.mean(0)) / torch.where(deviation == 0, 1, deviation)

    assert compiled(standardise)(torch.tensor([0.1, 0.3, 1.1]).repeat(1000, 1)).abs().max() < 1e-5


@pytest.mark.parametrize("length", [1000, 200_003])
def test_nearly_constant_huge_and_infinite_data(length):
    rows = constant_rows(length)
    rows[:3, 17] = rows[:3, 17].nextafter(torch.tensor(9.0))
    rows[3], rows[4], rows[5] = 3e38, randn(length).sign() * 3e38, randn(length)
    rows[5, 0], rows[6, 0], rows[7, -1] = 1e6, torch.inf, torch.nan
    mean = rows.double().mean(1)
    exact = [((rows - mean[:, None]).square().sum(1) / (length - 1)).sqrt().float(), mean.float()]
    for x, axis in ((rows, 1), (rows.T.contiguous(), 0)):
        actual = compiled(lambda x, axis=axis: list(torch.std_mean(x, axis)), dynamic=False)(x)
        torch.testing.assert_close(actual, exact, rtol=1e-5, atol=0, equal_nan=True)


def images(*shape):
    return CONSTANTS.float().view(1, 8, 1, 1).repeat(shape[0], 1, *shape[1:])


NORMS = {
    "layer": (lambda: nn.LayerNorm(768, eps=1e-12), constant_rows(768)),
    "long layer": (lambda: nn.LayerNorm(300_007, eps=1e-12), constant_rows(300_007)[4:5]),
    "half layer": (
        lambda: nn.LayerNorm(20_001, eps=1e-12).half(),
        constant_rows(20_001, torch.float16),
    ),
    "group": (lambda: nn.GroupNorm(8, 8, eps=1e-12), images(2, 31, 33)),
    "channels-last group": (
        lambda: nn.GroupNorm(8, 32, eps=1e-12),
        images(1, 131, 133).repeat_interleave(4, 1).contiguous(memory_format=torch.channels_last),
    ),
    "batch": (lambda: nn.BatchNorm2d(8, eps=1e-12), images(5, 31, 33)),
    "instance": (lambda: nn.InstanceNorm2d(8, eps=1e-12), images(2, 31, 33)),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_normalised_constant_is_zero(name):
    build, x = NORMS[name]
    with torch.no_grad():
        assert not compiled(build())(x).any()


def test_running_statistics():
    norm = nn.BatchNorm2d(8, momentum=1.0)
    compiled(norm)(images(5, 31, 33))
    assert torch.equal(norm.running_mean, CONSTANTS.float()) and not norm.running_var.any()


def test_gradients():
    def gradients(wrap, norm):
        x = constant_rows(768).requires_grad_()
        y, deviation = wrap(lambda x: (norm(x), x.std(1)))(x)
        (of_deviation,) = torch.autograd.grad(deviation.sum(), x, retain_graph=True)
        return of_deviation, torch.autograd.grad(y, norm.weight, randn(8, 768))

    norm = nn.LayerNorm(768, eps=1e-12)
    of_deviation, (of_weight,) = gradients(compiled, norm)
    assert not of_deviation.any() and not of_weight.any()


def test_an_outlier_in_first_place_costs_no_accuracy():
    x = randn(16, 768)
    x[:, 0] = 1e6
    exact = F.layer_norm(x.double(), [768]).float()
    torch.testing.assert_close(compiled(F.layer_norm)(x, [768]), exact, rtol=2e-6, atol=0)


def test_sharded_along_the_constant_axis():
    x = constant_rows(1001)
    plan = axloom.plan(lambda x: x.std(1), x, mesh=axloom.Mesh(m=3), shardings={"x": (None, "m")})
    assert not plan.simulate(x).any()


def test_exported(tmp_path):
    x = constant_rows(768)
    axloom.export(nn.LayerNorm(768, eps=1e-12), x, path=tmp_path / "norm.axloom")
    assert not axloom.load(tmp_path / "norm.axloom")(x.numpy()).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length", [1000, 300_007])
def test_under_jit(length, dtype):
    @axloom.jit(strict=True)
    def spreads(rows, columns):
        return rows.var(1), columns.std(0), rows[4].std(), rows.std(1, where=rows < 1e9)

    rows = constant_rows(length, dtype).numpy()
    assert not any(map(np.any, spreads(rows, rows.T.copy())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_covariances_under_jit(dtype):
    @axloom.jit(strict=True)
    def covariances(rows):
        return np.cov(rows, dtype=rows.dtype), np.corrcoef(rows)

    covariance, correlation = covariances(constant_rows(1000, dtype).numpy())
    assert not covariance.any() and np.isnan(correlation).all()
