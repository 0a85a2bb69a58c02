"""Operations that act along an axis that is cut."""

import pytest
import torch
from torch.testing import assert_close

import axloom

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.mark.slow
def test_sharded_scan_roll_argmax():
    """cumsum, roll and argmax along a cut axis are right, down to one element a device."""

    def f(x):
        return x.cumsum(1), x.roll(1, 1) - x.roll(-1, 1), x.round().argmax(1), x.flip(0).cumprod(0)

    for x in (torch.randn(5, 4), torch.randn(2, 9)):
        plan = axloom.plan(f, x, mesh=axloom.Mesh(a=2, b=4), shardings={"x": ("a", "b")})
        assert_close(plan.simulate(x), f(x))


def test_sharded_scatter_add():
    """index_add into a table cut by rows, from values cut by rows, counts each value once."""

    def f(table, index, values):
        return table.index_add(0, index, values)[index].sum(0)

    args = torch.randn(7, 6), torch.randint(7, (10,)), torch.randn(10, 6)
    shardings = {"table": ("a", "b"), "values": ("b", None), "index": ("a",)}
    plan = axloom.plan(f, *args, mesh=axloom.Mesh(a=2, b=3), shardings=shardings)
    assert_close(plan.simulate(*args), f(*args))
