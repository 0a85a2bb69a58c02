"""Random convolutional and dense networks, in each layout and precision, against eager.

For more seeds: python tests/fusion/test_random_networks.py FIRST_SEED COUNT
"""

import random
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1]))
from torch_harness import trace

from axloom.compiler.simplify import layouts
from axloom.runtime.cpu.machines import FAMILIES

MOST_ERROR = {"bfloat16": 0.01, "int8": 0.04, "int4": 0.2}


def draw_layer(draw, x):
    channels, window = x.shape[1], draw.choice([1, 1, 2, 3, 3, 5, 7])
    stride, padding = draw.choice([1, 1, 2, 3]), draw.choice([0, window // 2])
    wider = draw.choice([3, 16, 17, 40, 64, 70, 280])
    return draw.choice(
        [
            lambda: nn.Conv2d(channels, wider, window, stride, padding, draw.choice([1, 2])),
            lambda: nn.Conv2d(channels, wider, (window, 1), (1, stride), (padding, 1), bias=False),
            lambda: nn.Conv2d(channels, channels, window, stride, padding, groups=channels),
            lambda: nn.Conv2d(channels, 2 * channels, window, 1, padding, groups=channels),
            lambda: nn.Linear(x.shape[-1], draw.choice([5, 33, 300, 531])),
            lambda: nn.MaxPool2d(window, stride, padding),
            lambda: nn.AvgPool2d(window, stride, padding),
            lambda: nn.Sequential(nn.BatchNorm2d(channels), nn.SiLU()),
            lambda: nn.GroupNorm(1, channels),
            nn.ReLU,
        ]
    )()


def draw_network(draw):
    shape = draw.choice([1, 2]), draw.choice([1, 3, 16, 35]), *draw.sample(range(3, 24), 2)
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    x = y = torch.randn(shape).to(memory_format=layout)
    model = nn.Sequential()
    while len(model) < 3:
        layer = draw_layer(draw, y).to(memory_format=layout).eval()
        try:
            result = layer(y)
        except RuntimeError:  # The window is larger than the image.
            continue
        if result.numel() < 200_000:
            model, y = model.append(layer), result
    return model, x, y


@torch.no_grad()
def check(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    torch.compiler.reset()
    model, x, expected = draw_network(draw)
    traced = trace(model, x)
    given = zip(traced.graph.inputs, traced.inputs)
    weights = frozenset(tensor for tensor, value in given if value is not x)
    for frozen in (frozenset(), weights):
        traced.graph = replace(traced.graph, weights=frozen)
        like = replace(draw.choice(list(FAMILIES.values())), cores=draw.choice([1, 2, 8]))
        with mock.patch.object(
            layouts, "_cycles_saved", return_value=draw.choice([-1e15, 1e15, 1e15])
        ):
            (actual,) = traced.run(like=like)
        scale = expected.abs().max().item()
        torch.testing.assert_close(actual.view_as(expected), expected, rtol=1e-4, atol=1e-4 * scale)
    precision = draw.choice(list(MOST_ERROR))
    (actual,) = traced.run(like=draw.choice([None, None, like]), precision=precision)
    assert (actual.view_as(expected) - expected).norm() <= MOST_ERROR[precision] * expected.norm()


@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_gives_eagers_result(seed):
    check(seed)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        try:
            check(seed)
        except Exception as error:
            print(f"seed {seed}: {error!r:.300}", flush=True)
    print(count, "networks")
