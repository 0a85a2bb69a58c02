import pytest
import torch
import torch.nn.functional as F
from numpy_harness import peak_bytes
from torch_harness import assert_matches, trace

import axloom

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.fixture(autouse=True)
def two_threads(fresh_torch):
    """What is worth fusing depends on how many threads must be kept busy."""
    torch.set_num_threads(2)


def attention(q, k, v):
    return (q @ k.transpose(-1, -2) / 8).softmax(-1) @ v


def conv_bn_relu(x, weight, mean, variance):
    return F.batch_norm(F.conv2d(x, weight, padding=1), mean, variance.abs()).relu()


PATTERNS = {
    "pointwise chain": (lambda x, b: (x * 2 + b).tanh().T.exp(), [(256, 512), (512,)]),
    "softmax": (lambda x: x.softmax(-1), [(256, 512)]),
    "layer norm": (lambda x, w, b: F.layer_norm(x, [512], w, b), [(256, 512), (512,), (512,)]),
    "group norm": (lambda x, w, b: F.group_norm(x, 8, w, b), [(4, 32, 16, 16), (32,), (32,)]),
    "linear gelu": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [(128, 96), (160, 96), (160,)]),
    "conv bn relu": (conv_bn_relu, [(2, 16, 14, 14), (32, 16, 3, 3), (32,), (32,)]),
    "attention": (attention, [(2, 4, 128, 64)] * 3),
    "sdpa": (lambda *qkv: F.scaled_dot_product_attention(*qkv), [(2, 4, 128, 64)] * 3),
    "sibling reductions": (lambda x: (x.sum(1), x.amax(1)), [(256, 512)]),
}


def explained(name):
    fn, shapes = PATTERNS[name]
    return axloom.explain(fn, *map(torch.randn, shapes), strict=True)


@pytest.mark.parametrize("name", PATTERNS)
def test_one_kernel(name):
    assert len(explained(name).kernels) == 1


def test_attention_never_holds_all_the_scores():
    tokens = 1024
    args = [torch.randn(1, 2, tokens, 64) for _ in "qkv"]
    traced, one_head = trace(attention, *args), tokens * tokens * 4

    def arena(**options):
        executable = traced.executable(**options)
        size = peak_bytes(lambda: executable(traced.inputs))
        assert_matches(executable(traced.inputs)[0].view_as(args[0]), attention(*args))
        return size

    assert arena() < one_head / 2
    assert arena(disable="fusion") >= 2 * one_head


def test_no_kernel_spans_a_fallback_that_it_feeds():
    def fn(x):
        y = x.exp()
        return y + y.logcumsumexp(-1)

    x = torch.randn(8, 16)
    lines = str(axloom.explain(fn, x)).splitlines()
    steps = [line for line in lines if line.startswith(("kernel", "fallback"))]
    assert steps == ["kernel 1: exp", "fallback: logcumsumexp", "kernel 2: add"]
    assert_matches(torch.compile(fn, backend="axloom")(x), fn(x))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (y := x.softmax(1)) + y.T,
        lambda x: (y := x.softmax(1)) - y[0],
        lambda x: (y := x.softmax(1)) * y.sum(0),
        lambda x: (y := x.softmax(1)) + y.cumsum(0),
    ],
    ids=["transpose", "first row", "column sums", "scan"],
)
def test_values_of_other_iterations_are_finished_before_they_are_read(fn):
    x = torch.randn(300, 300)
    assert_matches(torch.compile(fn, backend="axloom")(x), fn(x))


@pytest.mark.parametrize("name", ["group norm", "linear gelu", "conv bn relu", "attention"])
def test_disabling_a_pass_changes_no_result(name):
    fn, shapes = PATTERNS[name]
    args = [torch.randn(shape) for shape in shapes]
    traced, expected = trace(fn, *args), fn(*args)
    for disable in ([], ["fusion"], ["inlining"], ["compaction"]):
        (actual,) = traced.run(disable=disable)
        torch.testing.assert_close(actual.view_as(expected), expected, rtol=1e-3, atol=1e-3)


def test_without_fusion_each_operation_is_a_kernel():
    report = axloom.explain(lambda x: x.exp().sin().sum(), torch.randn(8), disable=["fusion"])
    assert [kernel.operations for kernel in report.kernels] == [("exp",), ("sin",), ("sum",)]


def test_an_epilogue_with_several_readers_stays_with_its_matmul():
    def fn(x, w):
        y = (x @ w.T).relu()
        return y - y.mean(0)

    report = axloom.explain(fn, torch.randn(512, 512), torch.randn(512, 512))
    assert report.kernels[0].operations == ("mm", "relu")
