"""Jagged and float8 tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from whole_programs import assert_close, check, compiled


@pytest.mark.slow
def test_jagged_block_training():
    """A linear layer and a layer norm train on jagged tensors of changing lengths."""
    layer = nn.Linear(8, 8)

    def f(x):
        return F.layer_norm(layer(x), (8,)).relu().values()

    run = compiled(f)
    for lengths in ((3, 7, 2), (5, 1, 4, 9)):
        x = torch.nested.nested_tensor([torch.randn(n, 8) for n in lengths], layout=torch.jagged)
        got, want = (
            (y := g(x), torch.autograd.grad(y.sin().sum(), layer.weight)) for g in (run, f)
        )
        assert_close(got, want)


def test_float8_casts():
    """Casts to and from float8, and views of its bytes, are eager's."""

    def f(x):
        small = (x * 8).to(torch.float8_e4m3fn)
        return small.float() / 8, small.view(torch.uint8) + 1, (x > 0).to(torch.float8_e5m2).float()

    check(f, (torch.randn(5, 33),))
