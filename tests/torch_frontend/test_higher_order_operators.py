"""Branches, loops and flex attention."""

import pytest
import torch
from whole_programs import assert_close, check, compiled, leaf


@pytest.mark.slow
def test_cond_with_strided_scatter():
    """Branches of cond that scatter into a strided view are right either way, with gradients."""

    def f(x, index):
        def spread(t):
            return t[:, ::2].scatter_add(1, index, t[:, 1::2])

        y = torch.cond(x.sum() > 0, spread, lambda t: t[:, 1::2] * 2, (x.sin() + x,))
        return y, y.sum(1)

    calls = [((torch.randn(5, 8) + s).requires_grad_(), torch.randint(4, (5, 4))) for s in (2, -2)]
    check(f, *calls, fullgraph=True)


@pytest.mark.slow
def test_while_loop_backward():
    """A while_loop whose result is summed has eager's gradient."""

    def f(x, w):
        _, y = torch.while_loop(
            lambda i, y: i < 4, lambda i, y: (i + 1, (y @ w).tanh()), (torch.tensor(0), x)
        )
        return y.sum()

    check(f, (leaf(3, 8), leaf(8, 8)), fullgraph=True)


def test_while_loop_integer_counter():
    """A while_loop may carry a Python integer, which is used afterwards."""

    def f(x):
        n, y = torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * 2 + i), (0, x.cos()))
        return y / n

    check(f, (torch.randn(4, 4),), fullgraph=True)


@pytest.mark.slow
def test_flex_attention_document_mask():
    """flex_attention with a block mask and a score bias from captured tensors is right."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    slopes, document = torch.rand(2), torch.arange(200) // 50

    def f(q, mask):
        return flex_attention(
            q * 1.5, q, q, lambda s, b, h, i, j: s + slopes[h] * (j - i), mask
        ).tanh()

    run = compiled(f, fullgraph=True)
    for n in (130, 200):
        mask = create_block_mask(
            lambda b, h, i, j: (document[i] == document[j]) & (i >= j), None, None, n, n, "cpu"
        )
        q = torch.randn(2, 2, n, 16)
        assert_close(run(q, mask), f(q, mask))


@pytest.mark.slow
def test_create_block_mask():
    """A compiled create_block_mask gives eager's blocks."""
    from torch.nn.attention.flex_attention import create_block_mask

    def frames(b, h, i, j):
        return i // 9 >= j // 9

    got, want = (
        g(frames, None, None, 300, 300, "cpu")
        for g in (compiled(create_block_mask), create_block_mask)
    )
    assert_close(got.to_dense(), want.to_dense())
