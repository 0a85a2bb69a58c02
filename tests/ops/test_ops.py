"""`axloom.ops` needs no framework, and its results have the shapes that PyTorch predicts."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from axloom.frontend.torch.translation.lower import Lowerer


def test_convolution_pooling_and_attention_need_no_framework():
    script = Path(__file__).with_name("framework_free.py")
    run = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "[]\n"), run.stderr


def layers(x, weight):
    x = F.conv2d(x, weight, stride=2, padding=1)
    x = F.max_pool2d(F.conv2d(x, weight, stride=2, padding=1), 2, 3, 1, ceil_mode=True)
    x = F.conv_transpose2d(x, weight, stride=2, output_padding=1)
    x = F.conv2d(F.pad(x, (1, 2, 2, 1), "reflect"), weight, dilation=2)
    return F.adaptive_avg_pool2d(F.avg_pool2d(x, 2), 3)


@pytest.mark.filterwarnings("error::axloom.errors.FallbackWarning")
def test_symbolic_shapes_come_out_in_pytorchs_own_form(monkeypatch):
    """A shape in another form would still be right, but its loops would not fuse."""
    shapes, checked = [], Lowerer._checked

    def recording(self, result, layout):
        shapes.append((result.shape, layout.shape))
        return checked(self, result, layout)

    monkeypatch.setattr(Lowerer, "_checked", recording)
    torch._dynamo.reset()
    compiled = torch.compile(layers, backend="axloom", dynamic=True)
    weight = torch.nn.Parameter(torch.randn(4, 4, 3, 3) / 6, requires_grad=False)
    for shape in [(2, 4, 57, 65), (3, 4, 82, 70)]:
        x = torch.randn(shape)
        torch.testing.assert_close(compiled(x, weight), layers(x, weight), rtol=1e-4, atol=1e-4)
    assert any(not isinstance(ours[-1], int) for ours, _ in shapes)
    assert [pair for pair in shapes if pair[0] != pair[1]] == []
