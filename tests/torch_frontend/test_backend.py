import pytest
import torch
import torch.nn.functional as F
from interpreter_backend import Recorder
from traps import randn

from axloom.ir.regions import Composite


def test_an_unknown_option_names_the_valid_ones():
    with pytest.raises(RuntimeError, match=r"unknown axloom option 'fast'.*strict"):
        torch.compile(lambda x: x + 1, backend="axloom", options={"fast": True})(randn(3))


def test_modes_are_accepted():
    compiled = torch.compile(lambda x: x + 1, backend="axloom", mode="max-autotune")
    assert compiled(torch.zeros(1)).item() == 1


def test_strict_refuses_a_fallback():
    with pytest.raises(RuntimeError, match=r"(?s)FallbackError.*median"):
        torch.compile(lambda x: x.median(), backend="axloom", options={"strict": True})(randn(3))


def test_nodes_know_their_source_line():
    layer = torch.nn.LayerNorm(4)

    def fn(x):
        return layer(x)

    recorder = Recorder()
    with torch.no_grad():
        torch.compile(fn, backend=recorder)(randn(3, 4))
    (node,) = [node for node in recorder.graphs[0].nodes if isinstance(node, Composite)]
    (origin,) = node.origins
    assert (origin.operation, origin.code) == ("native_layer_norm", "return layer(x)")
    assert (origin.file, origin.line) == (__file__, fn.__code__.co_firstlineno + 1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + x.T,
        lambda x: x @ x,
        lambda x: x @ x.T.double(),
        lambda x: torch.addmm(x[:, :2], x[:1], x.T),
        lambda x: F.layer_norm(x, [3], x[0].double()),
        lambda x: F.conv1d(x[None], x[None].double()),
        lambda x: x.view(4, -1),
        lambda x: F.gelu(x.long()),
        lambda x: (x > 0) - (x > 1),
        lambda x: x & x,
        lambda x: x.to(torch.int8).masked_fill(x > 0, 300),
        lambda x: x.sum(2),
    ],
)
def test_wrong_shapes_and_dtypes_raise(compiler, fn):
    with pytest.raises((RuntimeError, IndexError)) as eager:
        fn(randn(2, 3))
    with pytest.raises(eager.type):
        compiler.compile(fn, strict=False)(randn(2, 3))


@pytest.mark.parametrize(
    "forget", [torch.zeros_like, lambda v: v.zero_(), lambda v: v.fill_(2), lambda v: v**0]
)
def test_an_index_is_checked_even_if_only_the_shape_of_its_result_is_used(forget):
    compiled = torch.compile(lambda x, at: forget(x[:, at]), backend="axloom")
    torch.testing.assert_close(compiled(randn(2, 3), torch.tensor([2])), forget(randn(2, 1)))
    with pytest.raises(IndexError):
        compiled(randn(2, 3), torch.tensor([3]))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_module_sees_its_weights_change(compiler, context):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Softplus()), randn(3, 4)
    compiled = compiler.compile(model)
    for _ in range(2):
        with context():
            torch.testing.assert_close(compiled(x), model(x))
        model[0].weight.data.add_(1)


def test_autocast(compiler):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        compiler.check(lambda x, w: F.linear(x, w).softmax(-1), randn(3, 8), randn(5, 8, seed=1))


def test_a_change_of_grad_mode_outlives_the_call(compiler):
    def fn(x):
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        compiler.compile(fn)(randn(3))
        assert not torch.is_grad_enabled()
