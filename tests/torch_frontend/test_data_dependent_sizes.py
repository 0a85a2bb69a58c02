"""Sizes and Python numbers that come from the contents of tensors."""

import pytest
import torch
from whole_programs import check, leaf


@pytest.mark.slow
def test_item_as_size():
    """A count read from a tensor sizes a new tensor, also when it is 0 or 1."""

    def f(n, x):
        k = n.item()
        torch._check(k >= 0)
        return (torch.arange(k)[:, None] * x).sum(0), torch.ones(k).sum()

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(f, *[(torch.tensor(k), torch.randn(5)) for k in (6, 0, 1, 70)], fullgraph=True)


@pytest.mark.slow
def test_float_item_in_arithmetic():
    """A float read from a tensor is used in arithmetic and returned."""

    def f(x):
        s = x.abs().max().item()
        return x / s + s * 0.5, s

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(f, (torch.randn(4, 9),), (torch.randn(4, 9) * 3,), fullgraph=True)


@pytest.mark.slow
def test_split_by_counts():
    """Tokens are split among experts by counts from a tensor, with gradients and empty parts."""

    def f(x, w, counts):
        return torch.cat([(part @ w[i]).relu() for i, part in enumerate(x.split(counts.tolist()))])

    calls = [
        (leaf(12, 8), leaf(3, 8, 8), torch.tensor(c)) for c in ([5, 4, 3], [0, 11, 1], [12, 0, 0])
    ]
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(f, *calls, fullgraph=True)


def test_select_by_item():
    """A row chosen by a scalar from a tensor feeds a branch of cond."""

    def f(i, x):
        row = x.select(0, i.item())
        return torch.cond(row.sum() > 0, lambda: row.sin(), lambda: row.cos())

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        check(f, *[(torch.tensor(i), torch.randn(4, 6)) for i in (0, 3, -2)], fullgraph=True)


@pytest.mark.slow
def test_masked_rows_loss():
    """A loss over rows chosen by a mask has eager's gradients for any number of rows."""

    def f(x, w, keep):
        return (x[keep] @ w).log_softmax(-1).sum()

    masks = torch.arange(10) % 3 == 0, torch.arange(10) == 4, torch.arange(10) < 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(f, *[(leaf(10, 6), leaf(6, 5), m) for m in masks], fullgraph=True)


def test_custom_op_returns_count():
    """A custom operator returns an integer that sizes later work."""

    @torch.library.custom_op("data_dependent_sizes::positives", mutates_args=())
    def positives(x: torch.Tensor) -> int:
        return int((x > 0).sum())

    positives.register_fake(lambda x: torch.library.get_ctx().new_dynamic_size())

    def f(x):
        n = positives(x.sin())
        return x * n, x.new_ones(n).cumsum(0)

    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        check(f, (torch.randn(20),), (torch.randn(20),), fullgraph=True)
