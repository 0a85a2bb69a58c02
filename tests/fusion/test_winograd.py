import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_harness import assert_matches, trace

import axloom
from axloom import costs, pipeline
from axloom.compiler.simplify import winograd
from axloom.compiler.simplify.canonical import canonicalize
from axloom.ir.contraction import tiled_contraction
from axloom.ir.interpret import interpret
from axloom.ir.kernel import clusters_in
from axloom.ir.verify import verify_graph
from axloom.options import Options
from axloom.runtime.cpu.machines import FAMILIES

pytestmark = pytest.mark.usefixtures("fresh_torch")

TARGET = FAMILIES["avx512"]


@pytest.fixture(params=["fused", "apart"])
def always(request, monkeypatch):
    """Rewrite whatever matches, with the last transform in the products' loop nest or not."""
    monkeypatch.setattr(winograd, "_pays", lambda *_: True)
    monkeypatch.setattr(costs, "MIXED_RESULT_RATIO", 0 if request.param == "fused" else math.inf)


def convolve(x, w):
    return F.conv2d(x, w, padding=1)


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def rewrites(graph, **options):
    """How many of the graph's contractions are Winograd's."""
    steps = pipeline.fuse(graph, Options.parse(options), TARGET).steps
    nodes = (node for cluster in clusters_in(steps) for node in cluster.nodes)
    return sum(n.result.name.endswith("products") for n in nodes if tiled_contraction(n))


def interpreted(traced):
    graph, *_ = winograd.with_winograd(canonicalize(traced.graph), None, TARGET, lambda _: False)
    verify_graph(graph)
    arrays = [tensor.detach().numpy() for tensor in traced.inputs]
    return torch.from_numpy(interpret(graph, arrays, traced.sizes)[0])


def direct(x, w):
    """The sum as it is defined: products in float32, with the padding as zeros."""
    windows = F.unfold(x, 3, padding=1)[:, None] * w.flatten(1)[None, :, :, None]
    return windows.double().sum(2).float().unflatten(2, x.shape[2:])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(20, 36, 3, padding=1), nn.Conv2d(36, 20, 3, padding=1)
        self.norm, self.last = nn.GroupNorm(4, 36), nn.Conv2d(20, 24, 1)

    def forward(self, x):
        return self.last(F.max_pool2d(self.second(self.norm(self.first(x)).relu()) + x, 2))


LAYERS = {
    "even": (lambda: nn.Conv2d(7, 70, 3, padding=1), lambda: channels_last(2, 7, 6, 10)),
    "odd and unpadded": (lambda: nn.Conv2d(5, 16, 3), lambda: torch.randn(3, 5, 7, 9)),
    "one block high": (
        lambda: nn.Conv2d(9, 17, 3, padding=(0, 2)),
        lambda: torch.randn(1, 9, 4, 9),
    ),
    "reflected": (
        lambda: nn.Conv2d(4, 16, 3, padding=1, padding_mode="reflect"),
        lambda: channels_last(1, 4, 5, 8),
    ),
    "computed weights": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(6, 16, 3, padding=1)),
        lambda: channels_last(1, 6, 8, 8),
    ),
    "residual": (Residual, lambda: channels_last(2, 20, 8, 6)),
}


@pytest.mark.slow_when(always=["apart"])
@pytest.mark.parametrize("name", LAYERS)
def test_the_result_is_eagers(name, always):
    model, x = (make() for make in LAYERS[name])
    traced, expected = trace(model.eval(), x), model(x)
    assert rewrites(traced.graph) == (2 if name == "residual" else 1)
    assert_matches(interpreted(traced), expected)
    assert_matches(traced.run()[0], expected)
    weights = (t for t, value in zip(traced.graph.inputs, traced.inputs) if value is not x)
    traced.graph = replace(traced.graph, weights=frozenset(weights))
    assert_matches(traced.run(like=FAMILIES["avx2"], freeze=True)[0], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_layers_are_computed_in_float32(dtype, always):
    x, w = channels_last(1, 32, 6, 8).to(dtype), torch.randn(32, 32, 3, 3).to(dtype)
    x[0, 1, 2, 3] = math.inf
    traced, expected = trace(convolve, x, w), direct(x.float(), w.float()).to(dtype)
    for weights in (), traced.graph.inputs[1:]:
        traced.graph = replace(traced.graph, weights=frozenset(weights))
        assert rewrites(traced.graph) == 1
        torch.testing.assert_close(traced.run(like=TARGET)[0], expected)


def test_symbolic_sizes(always):
    layer = nn.Conv2d(6, 20, 3)
    assert rewrites(trace(layer, channels_last(2, 6, 12, 9), dynamic=True).graph) == 1
    compiled = torch.compile(layer, backend="axloom", dynamic=True, options={"freeze": True})
    with torch.no_grad():
        for batch, height, width in (2, 12, 9), (3, 4, 4), (2, 5, 16), (4, 13, 7):
            x = channels_last(batch, 6, height, width)
            assert_matches(compiled(x), layer(x))


def test_what_is_not_finite_lies_where_the_direct_sum_has_it(always):
    x, w = channels_last(2, 5, 8, 10), torch.randn(20, 5, 3, 3)
    traced = trace(convolve, x, w)
    run = traced.executable()

    def check(x, w):
        traced.inputs = [x, w]
        expected = direct(x, w)
        for actual in run([x, w], ())[0], interpreted(traced):
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        return expected

    for bad in math.inf, -math.inf, math.nan:
        spoiled = x.clone()
        spoiled[0, 1, 0, 0] = spoiled[0, 4, 3, 4] = spoiled[1, 0, 7, 8] = spoiled[1, 2, 6, 9] = bad
        assert check(spoiled, w).isfinite().any()
        for tap in range(9):
            spoiled = w.clone()
            spoiled[2 * tap, tap % 5, tap // 3, tap % 3] = bad
            check(x, spoiled)
    assert check(torch.full_like(x, math.nan), w).isnan().all()
    # Sums of neighbouring pixels, or of taps, overflow where no product does.
    assert check(torch.full_like(x, 3e38), w.abs() / 1000).isfinite().all()
    assert check(x.abs() / 1000, torch.full_like(w, 3e38)).isfinite().all()


def test_a_huge_pixel_under_a_tap_of_zero_changes_nothing(always):
    x, w = channels_last(1, 5, 8, 8), torch.randn(16, 5, 3, 3)
    for tap in range(9):
        w[tap, :, tap // 3, tap % 3] = 0
    x[0, 1, 1, 1], x[0, 2, 1, 6], x[0, 3, 6, 1], x[0, 4, 6, 6] = 1e9, -1e20, 1e12, -3e30
    actual = trace(convolve, x, w).run()[0]
    torch.testing.assert_close(actual, direct(x, w), rtol=1e-2, atol=1e-4)


def test_an_activation_sees_the_recomputed_sum(always):
    x, w = channels_last(1, 4, 6, 6), torch.rand(16, 4, 3, 3)
    x[0, 2, 3, 3] = -math.inf
    actual = trace(lambda x, w: convolve(x, w).relu(), x, w).run(verify=True)[0]
    assert actual.isfinite().all()
    assert_matches(actual, direct(x, w).relu())


def test_the_recomputation_reads_weights_as_they_were_before_an_update(always):
    def step(x, w):
        y = convolve(x, w)
        w[1:].neg_()
        return y + 1

    x, w = channels_last(1, 4, 6, 6), torch.rand(16, 4, 3, 3)
    x[0, 2, 3, 3] = math.inf
    expected = direct(x, w) + 1
    assert_matches(torch.compile(step, backend="axloom")(x, w), expected)
    assert (w[1:] <= 0).all()


def gradients(dy, x, w, padding=1):
    settings = [1, 1], [padding] * 2, [1, 1], False, [0, 0], 1, [True, True, False]
    return torch.ops.aten.convolution_backward(dy, x, w, None, *settings)[:2]


def direct_gradients(dy, x, w):
    """The image's gradient skips the padding, and the weight's multiplies it as zeros."""
    windows = dy.flatten(2)[:, :, None] * w.flatten(1)[None, :, :, None]
    products = dy.flatten(2)[:, :, None] * F.unfold(x, 3, padding=1)[:, None]
    of_x = F.fold(windows.double().sum(1), x.shape[2:], 3, padding=1)
    return of_x.float(), products.double().sum((0, 3)).float().view(w.shape)


@pytest.mark.parametrize(
    "make, image, outputs, padding",
    [(channels_last, (2, 16, 6, 8), 70, 1), (torch.randn, (1, 21, 13, 17), 18, 0)],
)
def test_gradients_are_eagers(make, image, outputs, padding, monkeypatch):
    monkeypatch.setattr(winograd, "_pays", lambda *_: True)
    x, w = make(*image), make(outputs, image[1], 3, 3)
    dy = torch.randn_like(F.conv2d(x, w, padding=padding))
    traced = trace(lambda *operands: gradients(*operands, padding), dy, x, w)
    assert rewrites(traced.graph) == 2
    for like in TARGET, FAMILIES["avx2"]:
        for pair in zip(traced.run(like=like), gradients(dy, x, w, padding), strict=True):
            assert_matches(*pair)


@pytest.mark.parametrize("pays", [True, False])
def test_gradients_that_are_not_finite_lie_where_the_direct_sums_have_them(pays, monkeypatch):
    monkeypatch.setattr(winograd, "_pays", lambda *_: pays)
    operands = channels_last(2, 17, 5, 6), channels_last(2, 16, 5, 6), torch.randn(17, 16, 3, 3)
    compiled = torch.compile(gradients, backend="axloom")
    for bad, number in itertools.product((math.inf, math.nan), range(3)):
        spoiled = [each.clone() for each in operands]
        spoiled[number][0, 1, 0, 0] = spoiled[number][1, 4, 2, 1] = bad
        expected = direct_gradients(*spoiled)
        assert all(each.isfinite().any() for each in expected)
        torch.testing.assert_close(
            compiled(*spoiled), expected, rtol=1e-4, atol=1e-4, equal_nan=True
        )


def test_a_huge_pixel_where_the_loss_is_masked_changes_no_gradient(monkeypatch):
    monkeypatch.setattr(winograd, "_pays", lambda *_: True)
    dy, x, w = channels_last(1, 16, 8, 8), channels_last(1, 16, 8, 8), torch.randn(16, 16, 3, 3)
    x[0, :, 3, 3], dy[0, :, 2:5, 2:5] = 1e20, 0
    actual = trace(gradients, dy, x, w).run()[1]
    torch.testing.assert_close(actual, direct_gradients(dy, x, w)[1], rtol=1e-4, atol=1e-4)


def test_a_transposed_convolution_may_overwrite_its_operands():
    def step(x, w):
        y = F.conv_transpose2d(x, w, padding=1)
        w[1:].neg_()
        x.copy_(y)

    x, w = torch.rand(1, 8, 6, 6), torch.rand(8, 8, 3, 3)
    w[3, 2, 0, 0] = math.inf
    expected = F.conv_transpose2d(x, w, padding=1)
    torch.compile(step, backend="axloom")(x, w)
    assert_matches(x, expected)


def test_two_axes_that_share_their_taps_are_no_image(monkeypatch):
    monkeypatch.setattr(winograd, "_pays", lambda *_: True)

    @axloom.kernel
    def diagonals(x, w):
        def element(i, j, k):
            return axloom.sum_over(w.shape[:3], lambda a, b, c: x[i + j + a, b, c] * w[a, b, c, k])

        return axloom.compute((8, 9, 32), element, name="y")

    x, w = torch.randn(18, 5, 16), torch.randn(3, 5, 16, 32)
    expected = torch.einsum("ibcja,abck->ijk", x.unfold(0, 11, 1).unfold(3, 3, 1), w)
    assert_matches(diagonals(x, w), expected)


def test_accuracy():
    x, w = channels_last(1, 64, 40, 40), torch.randn(64, 64, 3, 3)
    traced = trace(convolve, x, w)
    assert rewrites(traced.graph) == 1
    executable = traced.executable(like=TARGET)

    def run(x, w):
        return executable([x.contiguous(memory_format=torch.channels_last), w], ())[0]

    for image in x, x.relu(), x + 1000, x * (4 * torch.randn_like(x)).exp():
        exact, scale = convolve(image.double(), w.double()), convolve(image.abs(), w.abs())
        own, eager = (((y - exact) / scale).norm() for y in (run(image, w), convolve(image, w)))
        assert own < 3 * eager

    pixels, taps = torch.randint(256, x.shape).float(), torch.randint(-8, 8, w.shape).float()
    assert torch.equal(run(pixels, taps), convolve(pixels.double(), taps.double()).float())

    spiked, is_reached = x.clone(), torch.zeros(40, 40, dtype=torch.bool)
    spiked[0, 3, 10, 13], is_reached[9:12, 12:15] = 1e30, True
    assert torch.equal(run(spiked, w)[..., ~is_reached], run(x, w)[..., ~is_reached])


@pytest.mark.parametrize(
    ("settings", "side", "dtype", "is_frozen", "count"),
    [
        ({}, 28, torch.float32, False, 1),
        ({}, 14, torch.float32, True, 1),
        ({}, 14, torch.float32, False, 0),
        ({}, 4, torch.float32, True, 0),
        ({"stride": 2}, 56, torch.float32, True, 0),
        ({"dilation": 2}, 28, torch.float32, True, 0),
        ({"groups": 2}, 28, torch.float32, True, 0),
        ({}, 28, torch.float64, True, 0),
    ],
)
def test_which_layers_are_rewritten(settings, side, dtype, is_frozen, count):
    x = channels_last(1, 128, side, side).to(dtype)
    w = torch.randn(128, 128 // settings.get("groups", 1), 3, 3, dtype=dtype)
    graph = trace(lambda x, w: F.conv2d(x, w, padding=1, **settings), x, w).graph
    graph = replace(graph, weights=frozenset(graph.inputs[1:] if is_frozen else ()))
    assert rewrites(graph) == count
    assert rewrites(graph, disable="winograd") == 0


@pytest.mark.parametrize(("side", "is_fused"), [(56, True), (14, False)])
def test_large_products_are_transformed_in_their_own_loop_nest(side, is_fused):
    def network(x, *weights):
        return F.max_pool2d(convolve(convolve(x, weights[0]).relu(), weights[1]).relu(), 2)

    weights = [torch.randn(128, 128, 3, 3) for _ in range(2)]
    graph = trace(network, channels_last(1, 128, side, side), *weights).graph
    graph = replace(graph, weights=frozenset(t for t in graph.inputs if t.shape[0] == 128))
    clusters = clusters_in(pipeline.fuse(graph, Options(), TARGET).steps)
    assert [len(c.nodes) > 1 for c in clusters if c.panels] == [is_fused] * 2


def test_the_kernels_of_a_residual_network():
    def block(x, narrowing, middle, widening):
        return (F.conv2d(convolve(F.conv2d(x, narrowing), middle).relu(), widening) + x).relu()

    def network(x, *weights):
        return block(block(x, *weights[:3]), *weights[3:])

    shapes = [(64, 256, 1, 1), (64, 64, 3, 3), (256, 64, 1, 1)] * 2
    graph = trace(network, channels_last(1, 256, 56, 56), *map(torch.randn, shapes)).graph
    graph = replace(graph, weights=frozenset(t for t in graph.inputs if t.shape in shapes))
    # Each convolution is a loop nest with packed weights, and so is each padding. None is chained.
    for disable in [], ["winograd"]:
        steps = pipeline.fuse(graph, Options.parse({"disable": disable}), TARGET).steps
        assert [len(c.panels) for c in clusters_in(steps)] == [1, 0, 1, 1] * 2
        assert clusters_in(steps)[-1].outputs[0].shape == (1, 256, 56, 56)
