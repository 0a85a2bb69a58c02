"""Fused weights are cut by segments, and windows exchange only their edges."""

import numpy as np
import pytest
import torch
import transformers
from joined_passes import check_gradients
from tiny_models import SIZES, gpt2, tokens
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import axloom
from axloom import Mesh

pytestmark = pytest.mark.usefixtures("fresh_torch")


def phi3():
    torch.manual_seed(0)
    ends = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.Phi3Config(**SIZES, **ends, num_key_value_heads=2, num_hidden_layers=2)
    return transformers.Phi3ForCausalLM(config).eval()


@pytest.mark.parametrize(
    ("make", "globs"),
    [
        (gpt2, {"*.c_attn.weight": (None, "model"), "*.c_fc.weight": (None, "model")}),
        pytest.param(gpt2, {"*.c_proj.weight": ("model", None)}, marks=pytest.mark.slow),
        (phi3, {"*.qkv_proj.weight": ("model", None), "*.gate_up_proj.weight": ("model", None)}),
    ],
)
def test_fused_weights_get_two_all_reduces_a_layer(make, globs):
    model = make()
    plan = axloom.plan(model, tokens(), mesh=Mesh(model=2), shardings=globs, backward=True)
    passes = [False] * 4 + [True] * 4
    assert [(c.kind, c.is_backward) for c in plan.collectives] == [
        ("all_reduce", p) for p in passes
    ]
    weights = [dims for name, dims in plan.placements.items() if len(dims) == 2]
    assert sum("model" in dims for dims in weights) == 8
    assert_close(plan.simulate(tokens()).logits, model(tokens()).logits)


class FusedAttention(nn.Module):
    def __init__(self, separate, width):
        super().__init__()
        self.separate, self.qkv, self.out = separate, nn.Linear(8, width), nn.Linear(16, 8)

    def forward(self, x):
        q, k, v = (part.transpose(1, 2) for part in self.separate(self.qkv(x)))
        mixed = functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    ("separate", "width"),
    [
        (lambda y: y.unflatten(-1, (3, 4, 4)).unbind(2), 48),
        (lambda y: y.unflatten(-1, (8, 4)).split([4, 2, 2], 2), 32),
        (
            lambda y: [
                y[..., a:b].unflatten(-1, (-1, 4)) for a, b in [(0, 16), (16, 24), (24, 32)]
            ],
            32,
        ),
    ],
)
def test_segments_pass_through_reshapes_and_into_gradients(separate, width):
    model, x = FusedAttention(separate, width).double(), torch.randn(2, 5, 8).double()
    mesh, globs = Mesh(m=2), {"qkv.weight": ("m", None)}
    plan = axloom.plan(model, x, mesh=mesh, shardings=globs, backward=True)
    assert [collective.kind for collective in plan.collectives] == ["all_reduce"]
    check_gradients(model, (x,), mesh, globs)


def neighbours(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]


def with_boundaries(u):
    v = u.copy()
    v[1:-1, 1:-1] = neighbours(u) / 4
    v[0], v[-1] = v[1], 0
    return v


def periodic(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, (1, 1), (0, 1)) - 3 * u


def padded(u):
    return neighbours(np.pad(u, 1, mode="edge"))


@pytest.mark.parametrize("stencil", [neighbours, with_boundaries, periodic, padded])
@pytest.mark.parametrize("mesh", [Mesh(x=4), Mesh(x=2, y=2)])
def test_a_stencil_moves_only_its_edges(stencil, mesh):
    u = np.random.default_rng(0).random((1000, 600))
    dims = (*mesh.names, None)[:2]
    plan = axloom.plan(stencil, u, mesh=mesh, shardings={"u": dims})
    assert 0 < sum(collective.bytes for collective in plan.collectives) < u.nbytes / 100
    np.testing.assert_allclose(plan.simulate(u), stencil(u))


def test_blocks_move_along_an_axis_that_two_mesh_dims_cut():
    def regrouped(x):
        pairs = axloom.shard(x.reshape(-1), "c").reshape(7, 12, 2)
        return axloom.shard(pairs * 2, "c", None, "a")

    def flattened(x):
        return axloom.shard(x.reshape(-1), "c").reshape(84, 2) + x.reshape(84, 2)

    x = np.arange(168.0).reshape(7, 12, 2)
    for function in (regrouped, flattened):
        plan = axloom.plan(function, x, mesh=Mesh(a=2, c=3), shardings={"x": ("c", None, "a")})
        np.testing.assert_array_equal(plan.simulate(x), function(x))


def test_the_slices_of_a_stencil_share_one_exchange():
    u = np.ones((1000, 10))
    plan = axloom.plan(neighbours, u, mesh=Mesh(x=4), shardings={"u": ("x", None)})
    assert [(each.kind, each.bytes) for each in plan.collectives] == [("halo_exchange", 160)]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(2, 3, 3, 2, 1),
        lambda: nn.Conv2d(2, 2, 3, 1, 2, dilation=2, groups=2, padding_mode="reflect"),
        lambda: nn.ConvTranspose2d(2, 2, 3, 2, 1),
        lambda: nn.MaxPool2d(3, 2, 1),
        lambda: nn.AvgPool2d(3, 1, 1),
    ],
)
def test_windows_exchange_halos_in_both_passes(layer):
    model = nn.Sequential(nn.Conv2d(2, 2, 1), layer()).double()
    x, mesh = torch.randn(1, 2, 601, 8).double(), Mesh(rows=3)
    globs = {"input": (None, None, "rows", None)}
    plan = axloom.plan(model, x, mesh=mesh, shardings=globs, backward=True)
    halos = {each.is_backward for each in plan.collectives if each.kind == "halo_exchange"}
    assert halos == {False, True}
    assert sum(each.bytes for each in plan.collectives) < x.nbytes / 8
    check_gradients(model, (x,), mesh, globs)
