import pytest
import torch
import torch.nn.functional as F
from traps import randint, randn

PROGRAMS = {
    "mlp": lambda x, w, i: F.gelu(F.linear(x, w, w[:, 0])).tanh().relu() @ w,
    "activations": lambda x, w, i: F.silu(x).sigmoid() * F.gelu(x, approximate="tanh") / w[0].exp(),
    "layer_norm": lambda x, w, i: F.layer_norm(x, [6], w[0], w[1]),
    "group_norm": lambda x, w, i: F.group_norm(x, 2, w[:4, 0], w[:4, 1]),
    "batch_norm": lambda x, w, i: F.batch_norm(x, None, None, w[:4, 0], w[:4, 1], training=True),
    "softmax": lambda x, w, i: (x @ w.T).softmax(-1),
    "loss": lambda x, w, i: F.cross_entropy(x[0] + F.embedding(i, w), i, ignore_index=1),
    "views": lambda x, w, i: torch.cat([x[0, 1:], w[::2]]).T.reshape(-1)[3:] * 2,
    "reductions": lambda x, w, i: x.amax(1) * w.var(0) + x.max(1).values + w.cumsum(0).mean(0),
    "indexing": lambda x, w, i: x[:, i] * w.gather(0, i[:, None]),
    "pooling": lambda x, w, i: F.max_pool2d(x * w[0], 2, 1),
    "viewed_outputs": lambda x, w, i: (x * w[0]).split(2, 1),
}


def arguments(batch=3):
    x, w = randn(batch, 4, 6), randn(5, 6, seed=1)
    return x.requires_grad_(), w.requires_grad_(), randint(0, 4, 4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_gradients(compiler, name):
    compiler.check_calls(PROGRAMS[name], [arguments], gradients=True)


@pytest.mark.parametrize("name", ["mlp", "layer_norm", "views"])
@pytest.mark.slow_when(compiler=["interpreter"])
def test_gradients_with_symbolic_sizes(compiler, name):
    makers = [arguments, lambda: arguments(7)]
    compiler.check_calls(PROGRAMS[name], makers, gradients=True, dynamic=True)


def test_gradients_through_fallbacks(compiler):
    compiler.check_calls(
        lambda x, w, i: (x * w[0]).logcumsumexp(-1).exp(),
        [arguments],
        ["logcumsumexp"],
        gradients=True,
    )


@pytest.mark.parametrize("kind", ["causal", "masked", "grouped"])
def test_gradients_of_attention(compiler, kind):
    def attend(q, k, v, mask):
        settings = {
            "causal": {"is_causal": True, "scale": 0.3},
            "masked": {"attn_mask": mask},
            "grouped": {"enable_gqa": True},
        }
        return F.scaled_dot_product_attention(q, k, v, **settings[kind])

    def operands(queries):
        keys = (randn(2, 2 if kind == "grouped" else 4, 11, 8, seed=n) for n in (1, 2))
        mask = randn(queries, 11, seed=3) > 0
        mask[1] = False
        return *(x.requires_grad_() for x in (randn(2, 4, queries, 8), *keys)), mask

    lengths = (9, 13) if kind == "grouped" else (9,)
    makers = [lambda n=n: operands(n) for n in lengths]
    compiler.check_calls(attend, makers, gradients=True, dynamic=kind == "grouped")


def test_saved_tensors_may_come_back_with_other_strides(compiler):
    x = randn(5, 6).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous(), lambda t: t.mT):
        y = compiler.compile(lambda x: x.sin())(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


def test_an_output_may_be_modified_before_backward(compiler):
    x, w, _ = arguments()
    y = compiler.compile(lambda x, w: x @ w.T)(x, w)
    y.mul_(2).sum().backward()
    torch.testing.assert_close(x.grad, 2 * w.sum(0).expand_as(x))


def test_overwriting_a_saved_weight_is_noticed(compiler):
    x, w, _ = arguments()
    y = compiler.compile(F.linear)(x, w)
    with torch.no_grad():
        w.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
