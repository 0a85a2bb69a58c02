"""What fuses here and not in CINN."""

from unittest import mock

import numpy as np
import pytest
from fusion_harness import arrays, checked, explained, for_target, nests, patterns_after
from numpy_harness import peak_bytes

import axloom
from axloom import pipeline


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def box(image):
    rows = image[..., :-2] + image[..., 1:-1] + image[..., 2:]
    return rows[..., :-2, :] + rows[..., 1:-1, :] + rows[..., 2:, :]


def relax(u):
    new = u.copy()
    new[1:-1, 1:-1] = np.tanh(u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return new


def test_row_and_column_sums_share_one_read():
    (x,) = arrays((4096, 256))
    (kernel,) = checked(lambda x: (x.sum(0), x.sum(1)), x).kernels
    assert kernel.bytes_read < 1.1 * x.nbytes


def test_a_gradient_reads_its_features_once():
    def gradient(features, weights, labels):
        errors = np.tanh(features @ weights) - labels
        return features.T @ errors, errors.mean()

    args = arrays((100_000, 20), (20,), (100_000,))
    (kernel,) = checked(gradient, *args, tolerance=1e-3).kernels
    assert kernel.bytes_read < 1.1 * args[0].nbytes


@pytest.mark.parametrize("shape", [(8192, 100), (8191, 101)])
def test_a_long_mean_and_variance_share_one_read(shape):
    (x,) = arrays(shape)
    statistics, _ = checked(lambda x: (x - x.mean(0)) / x.std(0), x).kernels
    assert statistics.bytes_read < 1.1 * x.nbytes


@pytest.mark.parametrize("axis", [0, None])
@pytest.mark.parametrize("drift", [0, 1])
def test_a_variance_by_chunks_does_not_cancel(axis, drift):
    (noise,) = arrays((8191, 64))
    x = 10_000 + noise + drift * np.linspace(0, 50, len(noise), dtype=np.float32)[:, None]
    assert "centre" in checked(lambda x: x.var(axis), x, tolerance=2e-5).dump()


def test_a_variance_by_chunks_of_constants_and_infinities():
    x = np.tile(np.linspace(0.1, 1e4, 64, dtype=np.float32), (8191, 1))
    x[5, 0], x[-1, 1] = np.inf, np.nan
    with for_target():
        deviation = axloom.jit(lambda x: x.std(0), strict=True)(x)
    assert np.isnan(deviation[:2]).all()
    assert not deviation[2:].any()


STENCILS = {
    "box": (lambda x: box(np.exp(np.sin(x))), (301, 203)),
    "batched": (lambda x: box(np.exp(np.sin(x))), (3, 131, 203)),
    "three steps": (lambda u: relax(relax(relax(u))), (301, 203)),
    "one axis": (lambda x: np.diff(np.sin(np.exp(x))), (100_003,)),
    "far neighbours": (lambda x: (y := np.sin(np.exp(x)))[7:] - y[:-7], (401, 67)),
    "of a reduction": (lambda x: box(np.exp(x).sum(-1)), (211, 67, 5)),
    "into a reduction": (lambda x: box(np.sin(np.exp(x))).max(1), (301, 203)),
    "transposed": (lambda x: box(np.sin(np.exp(x.T))), (203, 301)),
}


@pytest.mark.parametrize("name", STENCILS)
def test_a_stencil_over_a_costly_producer_runs_in_tiles_with_halos(name):
    fn, shape = STENCILS[name]
    report = checked(fn, *arrays(shape))
    assert nests(report) == [1]
    assert "with halo" in report.dump()


def test_a_stencil_keeps_only_a_tile_of_its_producer():
    (x,) = arrays((4096, 512))
    with for_target():
        compiled = axloom.jit(lambda x: box(np.exp(np.sin(x))).max(1), strict=True)
        axloom.explain(compiled, x[:, :8])  # Loads the compiler, which would count too.
        assert peak_bytes(lambda: compiled(x)) < x.nbytes / 2


def test_a_stencil_in_tiles_follows_its_sizes():
    fn = STENCILS["box"][0]
    with for_target():
        compiled = axloom.jit(fn, strict=True)
        for shape in [(301, 203), (400, 150), (3, 3), (35, 9), (1000, 17)]:
            (x,) = arrays(shape)
            np.testing.assert_allclose(compiled(x), fn(x), rtol=1e-5)


def test_a_halo_wider_than_a_tile_is_refused():
    report = checked(lambda x: (y := np.sin(np.exp(x)))[200:] - y[:-200], *arrays((3000, 500)))
    assert "twice" in report.boundaries[0].reason


@pytest.mark.parametrize("rows", [37, 600])
def test_sibling_contractions_share_a_loop_nest(rows):
    args = arrays((rows, 300), *[(300, 310)] * 3)
    report = checked(lambda x, q, k, v: (x @ q + 1, np.tanh(x @ k / 20), x @ v), *args)
    assert nests(report) == [1]
    assert report.kernels[0].bytes_read == sum(arg.nbytes for arg in args)


def test_two_contractions_share_an_epilogue():
    args = arrays((40, 300), (300, 310), (310, 300))
    (kernel,) = checked(lambda x, a, b: np.tanh(x @ a / 20) * (x @ b.T), *args).kernels
    assert kernel.bytes_written == 40 * 310 * 4


def test_siblings_of_unequal_width_share_a_launch():
    args = arrays((40, 300), (300, 310), (300, 100))
    assert nests(checked(lambda x, a, b: (x @ a, x @ b), *args)) == [2]


def test_a_contraction_takes_a_prologue_into_its_packing():
    report = checked(lambda x, w: np.tanh(x) @ (w * 2).T + 1, *arrays((200, 300), (250, 300)))
    assert patterns_after(report, "launch") == ["contraction, output: tanh, multiply, matmul, add"]


def test_a_costly_prologue_is_not_repeated_for_many_blocks():
    report = explained(lambda x, w: np.exp(x) @ w, *arrays((512, 512), (512, 2048)))
    assert [kernel.operations for kernel in report.kernels] == [("exp",), ("matmul",)]


@pytest.mark.parametrize("depth", [16_384, 16_381])
def test_a_deep_contraction_is_summed_in_chunks(depth):
    report = checked(lambda a, b: a.T @ b, *arrays((depth, 24), (depth, 40)))
    assert nests(report) == [2]


def causal(scores):
    position = np.arange(scores.shape[-1])
    return np.where(position[:, None] >= position, scores, -np.inf)


SCORES = {
    "plain": lambda scores, bias: scores,
    "mask": lambda scores, bias: np.where(bias > -1, scores, -1e9),
    "causal": lambda scores, bias: causal(scores),
    "bias": lambda scores, bias: scores + bias,
    "soft cap": lambda scores, bias: 5 * np.tanh(scores / 5),
    "all": lambda scores, bias: causal(5 * np.tanh(scores / 5) + np.sin(bias)),
}


@pytest.mark.parametrize("change", SCORES)
def test_attention_by_hand_is_one_kernel_that_writes_no_scores(change):
    def attention(q, k, v, bias):
        return softmax(SCORES[change](q @ k.swapaxes(-1, -2) / 8, bias)) @ v

    def inputs(tokens):
        return arrays(*[(2, tokens, 32)] * 3, (tokens,))

    checked(attention, *inputs(203))
    report = explained(attention, *inputs(8192))
    assert sum("matmul" in kernel.operations for kernel in report.kernels) == 1
    assert sum(kernel.bytes_written for kernel in report.kernels) < 8192 * 8192 / 16


def test_attention_over_8192_tokens_allocates_nothing_square():
    def attention(q, k, v):
        return softmax(causal(q @ k.T / 4)) @ v

    q, k, v = arrays(*[(8192, 16)] * 3)
    compiled = axloom.jit(attention, strict=True)
    assert peak_bytes(lambda: compiled(q, k, v)) < 8192 * 8192  # A byte for each score.
    np.testing.assert_allclose(compiled(q, k, v)[-1], softmax(q[-1] @ k.T / 4) @ v, atol=1e-5)


def test_an_optimisers_tensors_share_one_launch():
    def step(weights, gradients):
        return [w - 0.1 * g / np.sqrt((g * g).sum()) for w, g in zip(weights, gradients)]

    tensors = arrays(*[(500 + 37 * (n // 2),) for n in range(30)])
    assert nests(checked(lambda *t: step(t[::2], t[1::2]), *tensors)) == [15]


def test_a_tail_that_grows_with_the_sizes_is_still_right():
    def fn(x):
        return np.exp(x).cumsum(0) * 2

    with for_target():
        compiled = axloom.jit(fn, strict=True)
        for columns in (8, 9, 50_000, 3):
            (x,) = arrays((6, columns))
            np.testing.assert_allclose(compiled(x), fn(x), rtol=1e-5)


PRELUDES = {
    "one": lambda x, w: x * np.exp(w),
    "chained": lambda x, w: x * np.exp(w).cumsum() + np.sin(w).sum(),
    "two readers": lambda x, w: (x * (s := np.exp(w)), (x[:2000] + s).sum(1)),
    "beside an output": lambda x, w: (np.tanh(w), x * np.exp(w)),
    "read by a tail": lambda x, w: (x * (s := np.exp(w))).sum(0) / s,
    "of a matmul": lambda x, w: x @ x[:300].T * np.sqrt(np.exp(w[0] + x[:300, 0])),
}


@pytest.mark.parametrize("name", PRELUDES)
def test_small_work_that_comes_first_needs_no_kernel(name):
    report = checked(PRELUDES[name], *arrays((3001, 203), (203,)))
    assert len(report.kernels) == 1
    assert "on every thread" in report.dump()


def test_a_prelude_reads_an_argument_before_it_is_updated():
    def fn(x):
        x *= np.exp(x[0])

    ours, theirs = (arrays((3001, 203))[0] for _ in range(2))
    with for_target():
        axloom.jit(fn, strict=True)(ours)
    fn(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_a_sliding_window_that_heads_share_is_not_stored():
    def attention(q, k, v):
        position = np.arange(q.shape[-2])
        distance = position[:, None] - position
        window = (distance >= 0) & (distance < 256)
        return softmax(np.where(window, q @ k.swapaxes(-1, -2), -np.inf)) @ v

    args = arrays(*[(8, 8192, 16)] * 3)
    assert sum(k.bytes_written for k in explained(attention, *args).kernels) < 2 * args[0].nbytes


def test_a_call_that_outgrows_its_plan_gets_another():
    compiled = axloom.jit(lambda q: softmax(q @ q.T / 4) @ q, strict=True)
    (large,) = arrays((4096, 16))
    with mock.patch.object(pipeline, "fuse", wraps=pipeline.fuse) as planned:
        for tokens in (5, 6, 7, 100):
            compiled(large[:tokens])
        assert planned.call_count == 2
        assert peak_bytes(lambda: compiled(large)) < 4096 * 4096
        for tokens in (4000, 2000, 6):
            q = large[:tokens]
            np.testing.assert_allclose(compiled(q), softmax(q @ q.T / 4) @ q, atol=1e-4)
        assert planned.call_count == 3
