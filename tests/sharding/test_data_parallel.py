"""The plans of FSDP and gradient accumulation, and the order of a device's collectives."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import axloom
from axloom import costs
from axloom.errors import ShardingError
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.planning import Planner
from axloom.ir.contraction import is_sum_of_products
from axloom.options import Options
from axloom.sharding.exchanges import Start, Wait, exchanges_in
from axloom.sharding.training import training_programs

MESH, BATCH, WIDTH, LAYERS = axloom.Mesh(data=2), {"input": ("data", None)}, 64, 6


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(LAYERS) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


@torch.enable_grad()
def programs(accumulates=False, **settings):
    model = layers()
    planner = Planner(MESH, BATCH, Options(), **settings)
    call = ModelCall(model, model, [torch.ones(8, WIDTH)], {})
    job = planner.later(call, planner.trace(call, backward=True), planner.first(call).partition())
    return training_programs(replace(job, accumulates=accumulates).partition(), (0,))


def test_fsdp_moves_weights_even_where_activations_are_smaller():
    model, x = layers(), torch.randn(2, WIDTH)
    plan = axloom.plan(model, x, mesh=MESH, shardings=BATCH, fsdp="data", backward=True)
    assert (plan.placements["0.weight"], plan.placements["0.bias"]) == (("data", None), (None,))
    weights = [(c.kind, c.is_backward) for c in plan.collectives if c.bytes == 4 * WIDTH**2]
    assert weights.count(("all_gather", False)) == weights.count(("reduce_scatter", True)) == LAYERS
    assert weights.count(("all_gather", True)) == LAYERS - 1
    assert len(plan.collectives) == len(weights) + LAYERS
    assert 'fsdp="data"' in str(plan)
    torch.testing.assert_close(plan.simulate(x), model(x))


@pytest.mark.parametrize("is_autocast", [False, True])
def test_no_gathered_weight_is_saved(is_autocast):
    with torch.autocast("cpu", enabled=is_autocast):
        forward, backward = programs(fsdp="data")
    assert all(tensor.size < WIDTH**2 for tensor in (*forward.outputs, *backward.inputs))


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("fsdp", [None, "data"])
def test_accumulating_reduces_no_gradient(fsdp, is_autocast):
    with torch.autocast("cpu", enabled=is_autocast):
        _, backward = programs(accumulates=True, fsdp=fsdp)
    gathered = [shape for each in exchanges_in(backward) for shape in each.shapes]
    assert gathered == [(WIDTH // 2, WIDTH)] * (LAYERS - 1) * bool(fsdp)


def test_small_gradients_are_one_collective():
    (exchange,) = exchanges_in(programs()[1])
    assert len(exchange.shapes) == 2 * LAYERS


def test_a_bucket_of_gradients_travels_while_the_next_is_computed(monkeypatch):
    monkeypatch.setattr(costs, "BUCKET_BYTES", 2 * 4 * WIDTH**2)
    events = [
        "*" if is_sum_of_products(node) else {Start: "(", Wait: ")"}.get(type(node.call), "|")
        for node in programs()[1].nodes
        if is_sum_of_products(node) or hasattr(node, "call")
    ]
    assert "".join(events).startswith("****(****)")


def test_fsdp_needs_a_mesh_dim_and_parameters():
    with pytest.raises(ShardingError, match=r"fsdp takes the name of a dim of Mesh\(data=2\)"):
        axloom.plan(layers(), torch.ones(2, WIDTH), mesh=MESH, fsdp=True)
    with pytest.raises(ShardingError, match="no parameters"):
        axloom.plan(np.sin, np.ones(4), mesh=MESH, fsdp="data")
