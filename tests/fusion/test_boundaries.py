import inspect

import numpy as np
import pytest
from fusion_harness import arrays, checked, explained, for_target

import axloom

(X,) = arrays((4096, 256))


def standardise(x):
    mean = x.mean(axis=0)
    scaled = x * 2
    centred = scaled - mean
    return np.tanh(centred)


def test_a_boundary_has_its_reason_and_both_lines():
    first = inspect.getsourcelines(standardise)[1]
    report = explained(standardise, X)
    (boundary,) = report.boundaries
    assert boundary.reason == f"`mean` over axis 0 must finish before line {first + 3} reads it"
    assert (boundary.producer, boundary.reader) == (1, 2)
    assert [(line.line - first, line.code) for line in boundary.lines] == [
        (1, "mean = x.mean(axis=0)"),
        (3, "centred = scaled - mean"),
    ]
    assert report.kernels[0].boundaries == (boundary.reason,)
    assert f"not fused: {boundary.reason}" in str(report)


CAUSES = {
    "`max` over axes 0, 1 must finish": lambda x: x / x.max(),
    "at positions that other threads compute": lambda x: (
        (e := np.exp(np.sin(x[:256] / (x[:256] ** 2).sum(1, keepdims=True)))) + e.T
    ),
    "combines elements of `matmul`": lambda x: (x[:2000, :64] @ x[:64, :64]).mean(0),
    "the partial results of `max` over axis 0": lambda x: np.max(
        axloom.barrier(np.tile(x[:2000, :250], 8)), 0
    ),
    "`cumsum` makes its updates in order": lambda x: x.cumsum(1).max(1),
    "axloom.barrier stands between": lambda x: axloom.barrier(np.exp(x)) + 1,
    "reads each element of `exp` many times": lambda x: x.reshape(4, -1) * np.exp(x[:1024].ravel()),
    "`matmul` needs whole rows and columns": lambda x: (y := x[:512] @ x[:512].T) @ y,
}


@pytest.mark.parametrize("cause", CAUSES)
def test_each_kind_of_boundary_names_its_cause(cause):
    report = checked(CAUSES[cause], X, tolerance=1e-3)
    assert any(cause in boundary.reason for boundary in report.boundaries), str(report)
    assert {b.reader for b in report.boundaries} == set(range(2, len(report.kernels) + 1))


@pytest.mark.parametrize("rows", [2, 4096])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: axloom.barrier(x * 2) + 1,
        lambda x: axloom.barrier(x.sum(0)) + 1,
        lambda x: (y := np.exp(x)) + axloom.barrier(y + 1),
        lambda x: axloom.barrier(x + 1).reshape(-1, 4).sum(1),
    ],
)
def test_nothing_fuses_across_a_barrier(fn, rows):
    assert len(checked(fn, X[:rows]).kernels) == 2


def test_disabled_fusion_is_the_reason_for_every_boundary():
    with for_target():
        report = axloom.explain(standardise, X, disable="fusion")
    assert {boundary.reason for boundary in report.boundaries} == {"fusion is disabled"}
