"""What each pass buys in memory, with results that do not change."""

import re

import numpy as np
import pytest
from numpy_harness import randn

import axloom
from axloom.options import PASSES

ROWS, COLUMNS = 96, 1024
ROW_BYTES = 4 * COLUMNS


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x):
    centred = np.tanh(x) - np.tanh(x).mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def blur(x):
    """Its first stage is too costly to be recomputed for each tap."""
    rows = np.tanh((x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3)
    return (rows[:-2] + rows[1:-1] + rows[2:]) / 3


def running_share(x):
    totals = np.cumsum(np.abs(x), -1)
    return totals / totals.max(-1, keepdims=True)


X = randn(ROWS, COLUMNS)


def scratch_bytes(program, *disable):
    kernels = axloom.explain(program, X, disable=disable).kernels
    return max(kernel.scratch_bytes for kernel in kernels)


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize("program", [softmax, layer_norm, blur, running_share])
def test_results_are_unchanged(program, name):
    actual = axloom.jit(program, strict=True, disable=[name])(X)
    np.testing.assert_allclose(actual, program(X), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("program", [softmax, layer_norm])
def test_a_row_kernel_needs_both_inlining_and_compaction_to_keep_one_row(program):
    assert 0 < scratch_bytes(program) < 1.25 * ROW_BYTES
    assert scratch_bytes(program, "inlining") >= ROWS * ROW_BYTES
    assert scratch_bytes(program, "compaction") >= ROWS * ROW_BYTES


@pytest.mark.parametrize("rows", [ROWS, 10 * ROWS + 1])
def test_a_two_stage_blur_keeps_a_few_rows(rows):
    (kernel,) = axloom.explain(blur, randn(rows, 2 * COLUMNS)).kernels
    assert 3 <= kernel.scratch_bytes / (2 * ROW_BYTES) <= 6
    assert min(scratch_bytes(blur, name) for name in ("inlining", "compaction")) > X.nbytes / 2


def test_without_fusion_the_rows_go_through_memory_instead():
    fused, unfused = (axloom.explain(softmax, X, disable=names) for names in ([], ["fusion"]))
    assert sum(kernel.bytes_written for kernel in fused.kernels) == X.nbytes
    assert sum(kernel.bytes_written for kernel in unfused.kernels) > 2 * X.nbytes
    assert scratch_bytes(softmax, "fusion") < ROW_BYTES / 4


def test_the_report_mentions_scratch_beyond_a_few_registers():
    assert re.search(r"keeps 4\.\d KiB of scratch a thread", str(axloom.explain(softmax, X)))
    assert not re.search(r"keeps \d", str(axloom.explain(lambda x: x.sum(-1), X)))
