"""What `precision` says, and does, where there are layers to round and where there are none."""

import warnings

import numpy as np
import pytest
import torch
from explained_programs import Tapering
from torch import nn

import axloom

pytestmark = pytest.mark.usefixtures("fresh_torch")


def test_it_counts_the_layers_and_says_which_stay_wider():
    report = axloom.explain(Tapering(), torch.ones(8, 64), precision="int4")
    assert [layer.precision for layer in report.layers] == ["int4", "int4", "float32"]
    summary, reason, line = str(report).splitlines()[2:5]
    assert summary == "precision int4: 2 layers in int4, 1 layer in float32"
    assert reason.startswith("  1 stays in float32: it uses each input only 2 times")
    assert line.endswith("return self.head(hidden)")
    plain = axloom.explain(Tapering(), torch.ones(8, 64))
    assert not plain.layers and "precision" not in str(plain)


def test_it_says_when_nothing_is_rounded():
    model, x = nn.Linear(64, 64), torch.ones(8, 64)
    assert "nothing is rounded on a GPU" in str(
        axloom.explain(model, x, precision="int8", target="cuda")
    )
    assert "no layer has a frozen weight" in str(axloom.explain(torch.exp, x, precision="int8"))
    with torch.enable_grad():
        assert "under torch.no_grad()" in str(axloom.explain(model, x, precision="int8"))


@pytest.mark.parametrize(
    "use",
    [
        lambda f, **options: axloom.jit(**options),
        axloom.kernel,
        lambda f, **options: axloom.explain(f, np.ones(2), **options),
        lambda f, **options: axloom.plan(f, np.ones(2), mesh=axloom.Mesh(m=2), **options),
    ],
)
def test_numpy_code_has_no_weights_to_round(use):
    with pytest.raises(ValueError, match=r"(?s)rounds frozen weights.*Use axloom\.export"):
        use(lambda x: x + 1, precision="int8")
    assert use(lambda x: x + 1, precision="float32")


def test_a_model_in_training_keeps_its_gradients_and_is_rounded_for_inference():
    def error(got, want):
        return (got - want).norm() / want.norm()

    model, x = nn.Linear(64, 64), torch.randn(64, 64)
    compiled = torch.compile(model, backend="axloom", options={"precision": "int8"})
    with torch.enable_grad():
        (want,) = torch.autograd.grad(model(x).square().sum(), model.weight)
        with pytest.warns(UserWarning, match="rounds no weights in a call that needs gradients"):
            compiled(x).square().sum().backward()
    assert error(model.weight.grad, want) < 0.005
    with warnings.catch_warnings(action="error", category=UserWarning):
        for _ in range(2):
            assert 0.005 < error(compiled(x), model(x)) < 0.02
            torch.optim.SGD(model.parameters(), lr=0.01).step()
