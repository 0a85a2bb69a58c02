"""Custom functions, hooks, sparse gradients and the transforms of `torch.func`."""

import pytest
import torch
import torch.nn.functional as F
from whole_programs import assert_close, check, compiled, leaf

from axloom.runtime.cpu.launcher import SegmentCall


def test_function_given_one_tensor_twice():
    """A custom Function given the same tensor twice adds both gradients."""

    class Blend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            out = a * b
            out += a
            return out

        @staticmethod
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            return g * (b + 1), g * a

    check(lambda x: Blend.apply(x, x), (leaf(7, 3),))


def test_backward_writes_buffer():
    """A custom backward that updates a running scale in place does so once."""

    class Track(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(scale)
            return x * 2

        @staticmethod
        def backward(ctx, g):
            (scale,) = ctx.saved_tensors
            out = g * scale
            scale.mul_(0.5).add_(g.abs().amax(0))
            return out, None

    check(lambda x, s: Track.apply(x, s).tanh(), (leaf(6, 4), torch.rand(4)), fullgraph=True)


@pytest.mark.slow
def test_shared_modulation_gradients():
    """Two layer norms modulated by chunks of one table give that table eager's gradient."""

    def f(x, table, w):
        a, b, c, d = table.chunk(4, 1)
        x = x + (F.layer_norm(x, (48,)) * (1 + a) + b) @ w / 7
        return F.layer_norm(x, (48,)) * (1 + c) + d

    check(f, (leaf(2, 300, 48), leaf(2, 4, 48), leaf(48, 48)), tolerance=2e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::axloom.errors.FallbackWarning")
def test_compiled_autograd_hooks():
    """Compiled autograd runs hooks on a tied weight and a scalar parameter, over two steps."""

    def train(is_compiled):
        torch.manual_seed(1)
        table, scale = leaf(11, 8), torch.tensor(0.5, requires_grad=True)
        table.register_hook(lambda g: g.clamp(-0.1, 0.1))

        def halve(p):
            p.grad.mul_(0.5)

        scale.register_post_accumulate_grad_hook(halve)

        def step(ids):
            F.cross_entropy(F.embedding(ids, table) @ table.T * scale, ids.roll(1)).backward()

        with torch._dynamo.config.patch(compiled_autograd=is_compiled):
            run = compiled(step) if is_compiled else step
            for _ in range(2):
                run(torch.randint(11, (9,)))
        return table.grad, scale.grad

    assert_close(train(True), train(False))


def test_sparse_embedding_gradient():
    """An embedding with a sparse gradient gets one."""
    ids, table = torch.randint(20, (3, 5)), leaf(20, 4)

    def f(table):
        return F.embedding(ids, table, sparse=True).sin().sum()

    (got,), (want,) = (torch.autograd.grad(g(table), table) for g in (compiled(f), f))
    assert got.is_sparse
    assert_close(got.to_dense(), want.to_dense())


@pytest.mark.slow
def test_vmap_of_forward_derivative():
    """Batched forward-mode derivatives and Hessians of a small network are eager's."""

    def f(ts, w):
        def net(t):
            return (t @ w).tanh().square().sum()

        return torch.vmap(torch.func.jacfwd(net))(ts), torch.vmap(
            torch.func.jacrev(torch.func.jacrev(net))
        )(ts)

    check(f, (torch.randn(6, 3), torch.randn(3, 10)))


@pytest.mark.slow
def test_func_grad_through_column_writes():
    """func.grad through writes to columns of a fresh tensor is eager's."""

    def energy(x):
        y = torch.ones_like(x)
        y[:, 0] = x[:, 1].sin()
        z = y.clone()
        z[:, 1] = y[:, 0] * x[:, 2]
        z.diagonal().mul_(3)
        return (y * z).sum()

    check(torch.func.grad(energy), (torch.randn(3, 4),))


@pytest.mark.slow_when(kind=[torch.nn.GRU])
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_modules_are_native_once_pytorch_may_trace_them(kind):
    layer, x = kind(4, 4, batch_first=True, bidirectional=True), leaf(3, 2, 4)

    def with_gradients(function):
        y = function(x)[0]
        return y, y.stride(), torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])

    with torch._dynamo.config.patch(allow_rnn=True):
        run = torch.compile(layer, backend="axloom", fullgraph=True, options={"strict": True})
        assert_close(with_gradients(run), with_gradients(layer))
    assert torch.backends.mkldnn.enabled


def test_the_lstm_function_takes_keywords():
    state, weights = [torch.randn(1, 2, 4)] * 2, [torch.randn(16, 4)] * 2
    flags = dict.fromkeys(["has_biases", "train", "bidirectional", "batch_first"], False)

    def f(x):
        return torch.lstm(input=x, hx=state, params=weights, num_layers=1, dropout=0.0, **flags)

    x = torch.randn(2, 2, 4)
    assert_close(torch.compile(f, backend="axloom", options={"strict": True})(x), f(x))


def test_compiled_autograd_runs_the_backward_pass_as_kernels(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.GELU())
    x, launches, launch = torch.randn(5, 8), [], SegmentCall.__call__
    monkeypatch.setattr(SegmentCall, "__call__", lambda *args: launches.append(launch(*args)))
    wanted, loss = torch.autograd.grad(model(x).sum(), [*model.parameters()]), model(x).sum()
    compiler = torch.compile(backend="axloom", fullgraph=True, options={"strict": True})
    with torch._dynamo.compiled_autograd._enable(compiler):
        loss.backward()
    assert launches
    assert_close(tuple(each.grad for each in model.parameters()), wanted)
