import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_harness import assert_matches, trace

from axloom.compiler.simplify import layouts
from axloom.compiler.simplify.canonical import canonicalize
from axloom.ir.graph import Reduce
from axloom.runtime.cpu.machines import FAMILIES

pytestmark = pytest.mark.usefixtures("fresh_torch")


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(5, 20, 3, padding=1), nn.Conv2d(5, 12, 1)
        self.last, self.head = nn.Conv2d(32, 20, 3, padding=2, dilation=2), nn.Linear(20 * 9 * 6, 9)

    def forward(self, x):
        first = self.first(x).relu()
        joined = torch.cat([first, self.second(x)], 1)
        y = self.last(joined * joined.mean((2, 3), keepdim=True).sigmoid()) + first
        return self.head(y.flatten(1)) + y.softmax(1).cumsum(2).sum((1, 3))


def separable(channels=40, window=3, stride=1):
    return nn.Sequential(
        nn.Conv2d(5, channels, 1),
        nn.Conv2d(channels, channels, window, stride, window // 2, groups=channels),
        nn.BatchNorm2d(channels),
        nn.Hardswish(),
        nn.Conv2d(channels, 24, 1),
        nn.AdaptiveAvgPool2d(1),
    )


def stacked(*layers):
    return lambda: nn.Sequential(*layers)


IMAGE = (2, 5, 9, 6)
MODELS = {
    "branching": (Branching, IMAGE),
    "separable": (separable, IMAGE),
    "wide strided window": (lambda: separable(33, 7, 2), (1, 5, 17, 19)),
    "pooled": (
        stacked(nn.Conv2d(5, 24, 5, 2, 2), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2, 1, 1)),
        (1, 5, 21, 30),
    ),
    "stride past the window": (
        stacked(nn.Conv2d(5, 24, 2, 3, 1), nn.Conv2d(24, 24, 1, 2, 1)),
        IMAGE,
    ),
    "grouped": (stacked(nn.Conv2d(5, 32, 3), nn.Conv2d(32, 32, 3, padding=1, groups=2)), IMAGE),
    "padded with ones": (stacked(nn.ConstantPad2d((2, -1, 0, 3), 1.0), nn.Conv2d(5, 24, 3)), IMAGE),
    "signals": (
        stacked(nn.Conv1d(5, 32, 5, 2, 2), nn.GELU(), nn.Conv1d(32, 20, 3, 1, 1)),
        (3, 5, 41),
    ),
    "volumes": (stacked(nn.Conv3d(2, 16, 3, 1, 1), nn.Conv3d(16, 18, 2, 2, 1)), (1, 2, 4, 5, 3)),
    "streamed weights": (stacked(nn.Conv2d(5, 70, 1), nn.Conv2d(70, 530, 3, 1, 1)), (1, 5, 5, 5)),
}


@pytest.fixture
def channels_last(monkeypatch):
    monkeypatch.setattr(layouts, "_cycles_saved", lambda *_: 1e15)


@pytest.mark.parametrize("name", MODELS)
def test_channels_last_gives_eagers_result(name, channels_last):
    build, shape = MODELS[name]
    model, x = build().eval(), torch.randn(shape)
    traced = trace(model, x)
    for family in ("avx2", "avx512"):
        assert_matches(traced.run(like=FAMILIES[family])[0], model(x))
    frozen = torch.compile(model, backend="axloom", options={"freeze": True, "strict": True})
    assert_matches(frozen(x), model(x))


def test_symbolic_sizes_and_16_bit_floats(channels_last):
    compiled = torch.compile(model := separable().eval(), backend="axloom", dynamic=True)
    for shape in (IMAGE, (3, 5, 2, 23)):
        x = torch.randn(shape)
        assert_matches(compiled(x), model(x))
    model, x = model.bfloat16(), x.bfloat16()
    torch.testing.assert_close(compiled(x), model(x), rtol=0.02, atol=0.01)


def test_gradients(channels_last):
    model, x = separable(), torch.randn(IMAGE, requires_grad=True)
    with torch.enable_grad():
        actual, expected = (
            torch.autograd.grad(each(x).square().sum(), [x, *model.parameters()])
            for each in (torch.compile(model, backend="axloom", options={"strict": True}), model)
        )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def shapes_of_sums(fn, *args):
    graph = layouts.choose_layouts(canonicalize(trace(fn, *args).graph), (), FAMILIES["avx512"])
    return [node.result.shape for node in graph.nodes if isinstance(node, Reduce)]


def test_small_images_with_many_channels_are_turned():
    shapes = shapes_of_sums(separable(256, 7).eval(), torch.randn(1, 5, 7, 7))
    assert shapes[:3] == [(1, 7, 7, 256), (1, 1, 7, 7, 256), (1, 7, 7, 24)]


def test_large_images_with_few_channels_are_not():
    def blurred(x, weight):
        return F.conv2d(x, weight, padding=1, groups=3)

    (shape,) = shapes_of_sums(blurred, torch.randn(1, 3, 256, 256), torch.randn(3, 1, 3, 3))
    assert shape == (1, 3, 1, 256, 256)
