"""Experts and halos between real processes. `rank_scenarios.py` runs these."""

import copy

import pytest
import torch
import torch.distributed as dist
from tiny_models import mixtral
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import axloom
from axloom.errors import RankError


def require_eagers_gradients(model, reference, *args):
    found = []
    for each in (model, reference):
        result = each(*args)
        result = result.full_tensor() if isinstance(result, DTensor) else result
        found.append([result, *torch.autograd.grad(result.sin().sum(), [*each.parameters()])])
    ours = [t.full_tensor() if isinstance(t, DTensor) else t for t in found[0]]
    assert_close(ours, found[1], rtol=1e-4, atol=1e-4)


def experts(folder):
    block, world = mixtral(1).model.layers[0].mlp, dist.get_world_size()
    reference, ids = nn.Sequential(nn.Embedding(9, 32), block), torch.randint(9, (4, 15))
    globs = {"*.experts.*": ("data", None, None), "input": ("data", None)}
    mesh = axloom.Mesh(data=world)
    model = axloom.parallelize(copy.deepcopy(reference), ids, mesh=mesh, shardings=globs)
    require_eagers_gradients(model, reference, ids)
    # The rank that fails does not know how many rows the others will send.
    bad = ids.clone()
    bad[-1, 0] = 9
    with pytest.raises(IndexError if dist.get_rank() == world - 1 else RankError):
        model(bad)
    require_eagers_gradients(model, reference, torch.zeros_like(ids))  # Two experts get all.
    require_eagers_gradients(model, reference, torch.randint(9, (3, 7)))


def halos(folder):
    torch.manual_seed(0)
    reference = nn.Sequential(
        nn.Conv1d(2, 3, 3, padding=1), nn.MaxPool1d(3, 2, 1), nn.Conv1d(3, 2, 5)
    )
    mesh, globs = axloom.Mesh(m=dist.get_world_size()), {"input": (None, None, "m")}
    x = torch.randn(2, 2, 2000)
    model = axloom.parallelize(copy.deepcopy(reference), x, mesh=mesh, shardings=globs)
    for length in (2000, 1501, 1202, 11):
        require_eagers_gradients(model, reference, x[..., :length].clone())
