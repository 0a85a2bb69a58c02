"""A profile's clock is replaced by one that the tests control."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import axloom
from axloom.runtime import runner

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.fixture(autouse=True)
def each_step_takes_a_64th_of_a_second(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 64))


def sorted_product(a, b):
    product = a @ b
    return product.logcumsumexp(-1).exp()


def test_each_kernel_and_fallback_has_its_time_and_rates():
    report = axloom.explain(
        sorted_product, torch.randn(64, 500), torch.randn(500, 250), profile=True
    )
    matmul, exp = report.kernels
    assert [step.seconds for step in (matmul, *report.fallbacks, exp)] == [1 / 64] * 3
    assert matmul.operations_per_second == 2 * 64 * 500 * 250 * 64
    assert (exp.bytes_per_second, exp.arithmetic) == (2 * 4 * 64 * 250 * 64, 64 * 250)
    lines = str(report).splitlines()
    assert lines[2:4] == ["46.88 ms in all:", "   33%  15.62 ms  kernel 1: mm"]
    assert "  takes 15.62 ms: 0.0 GB/s, 1.0 G operations/s" in lines


def test_repeated_layers_are_summed():
    def layers(x, w):
        for _ in range(3):
            x = np.tanh(x @ w)
        return x

    report = axloom.explain(layers, np.ones((300, 300)), np.ones((300, 300)), profile=True)
    assert "  100%  46.88 ms  kernel 1: matmul, tanh (and 2 like it)" in str(report)


def test_a_graph_break_lists_each_kernel_once():
    def broken(x):
        y = x.exp()
        torch._dynamo.graph_break()
        return y.sin()

    report = axloom.explain(broken, torch.randn(8), profile=True)
    assert [(k.operations, k.seconds) for k in report.kernels] == [
        (("exp",), 1 / 64),
        (("sin",), 1 / 64),
    ]


def test_only_a_profile_runs_the_function():
    def bump(x):
        x += 1

    x = np.zeros(4)
    assert axloom.explain(bump, x).kernels[0].seconds is None and not x.any()
    assert axloom.explain(bump, x, profile=True).kernels[0].seconds and x.all()


def test_a_function_left_to_numpy_is_timed_whole():
    calls = []
    report = axloom.explain(
        lambda x: x[x > 0].sum() > 0 or calls.append(1), np.zeros(4), profile=True
    )
    assert report.fallbacks[0].seconds == 1 / 64 and len(calls) > 1


def test_profile_must_be_a_bool():
    with pytest.raises(TypeError, match="profile takes True or False"):
        axloom.explain(np.exp, np.ones(3), profile="yes")
