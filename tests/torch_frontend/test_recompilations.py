import functools

import pytest
import torch
from torch import nn

import axloom
from axloom.frontend.torch.dynamo import recompilations

pytestmark = pytest.mark.usefixtures("fresh_torch")

ONES = torch.ones(4, 6)


def reasons(fn, *calls, **settings):
    compiled = torch.compile(fn, backend="axloom", **settings)
    for args in calls:
        compiled(*args)
    found = axloom.explain(compiled, *calls[0]).recompilations
    assert axloom.explain(fn, *calls[0]).recompilations == found
    return list(found)


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        ((torch.ones(4, 7), 2), "axis 1 of `x` changed size from 6 to 7"),
        ((torch.ones(6, 4).T, 2), "the stride of axis 0 of `x` changed from 6 to 1"),
        ((ONES.double(), 2), "the dtype of `x` changed from float32 to float64"),
        ((ONES[0], 2), "the number of axes of `x` changed from 2 to 1"),
        ((ONES.clone().requires_grad_(), 2), "`x.requires_grad` changed"),
        ((ONES, 3), "`scale` is no longer 2"),
    ],
)
def test_a_changed_argument_is_named(second, reason):
    assert reasons(lambda x, scale: x * scale, (ONES, 2), (ONES, 2), second) == [reason]


def test_each_recompilation_has_one_reason_oldest_first():
    def fn(x):
        return x.exp()

    assert reasons(fn, *[(torch.ones(n),) for n in (4, 5, 6, 1)]) == [
        "axis 0 of `x` changed size from 4 to 5",
        "axis 0 of `x` has size 0 or 1, which PyTorch compiles separately",
    ]
    assert "recompiled: axis 0 of `x` changed size" in str(axloom.explain(fn, ONES))


def test_an_unfamiliar_guard_is_quoted():
    def fn(x):
        return x.sin() if len(x) > 5 else x.cos()

    (reason,) = reasons(fn, (torch.ones(8),), (torch.ones(3),), dynamic=True)
    assert reason.startswith("this check of PyTorch's failed: ")
    assert "x.size()[0]" in reason


def test_a_module_is_recompiled_for_its_state_and_for_grad_mode():
    class Scaled(nn.Module):
        def forward(self, x):
            return x * 2 if self.training else x * 3

    module = Scaled()
    compiled = torch.compile(module, backend="axloom")
    compiled(ONES)
    compiled.eval()(ONES)
    with torch.enable_grad():
        compiled(ONES)
    state, mode = axloom.explain(module, ONES).recompilations
    assert "`self.training`" in state
    assert mode == "gradients were switched on or off"


def test_the_modules_of_pytorch_do_not_share_a_history():
    assert reasons(nn.ReLU(), (ONES,), (ONES.double(),)) == [
        "the dtype of `args[0]` changed from float32 to float64"
    ]
    assert reasons(nn.Tanh(), (ONES,)) == []


@pytest.mark.parametrize("wrap", [torch.no_grad(), functools.partial], ids=["decorator", "partial"])
def test_a_wrapped_function_has_its_reasons(wrap):
    (reason,) = reasons(wrap(lambda x: x.exp()), (ONES,), (ONES.double(),))
    assert "from float32 to float64" in reason


def test_the_code_after_a_graph_break_has_its_reasons():
    def fn(x, scale):
        y = x.exp()
        torch._dynamo.graph_break()
        return y * scale

    assert reasons(fn, (ONES, 2), (ONES, 3)) == ["`scale` is no longer 2"]


def test_another_back_end_leaves_no_history():
    def fn(x):
        return x.exp()

    for x in (ONES, ONES.double()):
        torch.compile(fn, backend="eager")(x)
    assert reasons(fn, (ONES,)) == []


def test_reaching_the_limit_is_reported():
    with torch._dynamo.config.patch(recompile_limit=3):
        found = reasons(lambda x: -x, *[(torch.ones(n),) for n in range(2, 7)], dynamic=False)
    assert ["runs in eager" in reason for reason in found] == [False, True]


def test_a_pytorch_that_keeps_no_reasons_still_compiles_and_explains(monkeypatch):
    monkeypatch.setattr(recompilations, "get_metrics_context", object)
    assert reasons(lambda x: -x, (ONES,), (ONES.double(),)) == []
