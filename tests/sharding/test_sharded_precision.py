"""Each device rounds its own shard of each weight."""

import pytest
import torch
from torch import nn

import axloom
from axloom import pipeline

pytestmark = pytest.mark.usefixtures("fresh_torch")
GLOBS = {"query.weight": ("model", None), "up.weight": ("model", None)}


class Block(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        each = (
            f(x).unflatten(-1, (4, -1)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        mixed = nn.functional.scaled_dot_product_attention(*each).transpose(1, 2).flatten(2)
        return self.down(nn.functional.gelu(self.up(self.out(mixed))))


@pytest.mark.slow_when(precision=["bfloat16", "int4"])
@pytest.mark.parametrize(
    ("precision", "most"), [("bfloat16", 0.006), ("int8", 0.02), ("int4", 0.15)]
)
def test_attention_and_an_mlp_are_rounded_on_each_device(monkeypatch, precision, most):
    def fuse(*arguments):
        clustering = original(*arguments)
        chosen.extend(layer.precision for layer in clustering.layers)
        return clustering

    chosen, original = [], pipeline.fuse
    monkeypatch.setattr(pipeline, "fuse", fuse)
    model, x, mesh = Block().eval(), torch.randn(2, 8, 128), axloom.Mesh(model=2)
    plan = axloom.plan(model, x, mesh=mesh, shardings=GLOBS, precision=precision)
    assert [collective.kind for collective in plan.collectives] == ["all_reduce"] * 2
    for _ in range(2):
        assert 1e-4 < (plan.simulate(x) - model(x)).norm() / model(x).norm() < most
        model.down.weight.neg_()
    last = "int8" if precision == "int4" else precision
    assert chosen in ([*[precision] * 5, last], [*[precision] * 5, last] * 2)
