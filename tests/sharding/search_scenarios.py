"""What each rank runs for the plans that the search finds. See `rank_scenarios.py`."""

import copy
from unittest import mock

import pytest
import torch
from tiny_models import LLAMA_GLOBS, llama, tokens
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import axloom
from axloom.errors import ShardingError
from axloom.sharding.search import revision

MESH, CLOSE = axloom.Mesh(model=2), {"rtol": 1e-4, "atol": 2e-5}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def follows(model, reference):
    """On a second length too, which is planned with symbolic sizes."""
    placed = [parameter.placements for parameter in model.parameters()]
    for ids in (tokens(2, 6), tokens(2, 9), tokens(2, 4)):
        losses = [each(ids, labels=ids).loss for each in (model, reference)]
        assert_close(*losses, **CLOSE)
        sum(losses).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        assert_close(whole(ours.grad), theirs.grad, **CLOSE)
    assert placed == [parameter.placements for parameter in model.parameters()]


def searched_for_training(folder):
    reference, ids = llama(1, hidden_size=128, intermediate_size=256, use_cache=False), tokens(2)
    weights = 4 * sum(parameter.numel() for parameter in reference.parameters())
    settings = {"mesh": MESH, "shardings": "auto", "kwargs": {"labels": ids}}
    model = copy.deepcopy(reference)
    with pytest.raises(ShardingError, match=r"(?s)no plan fits.*the gradients"):
        axloom.parallelize(model, ids, memory=0.9 * weights, **settings)
    axloom.parallelize(model, ids, memory=1.4 * weights, **settings)
    assert 4 * sum(each.to_local().numel() for each in model.parameters()) < 0.7 * weights
    follows(model, reference)


@torch.no_grad()
def searched_for_serving(folder):
    """At these prices the search cuts all that it can, the key-value cache included."""
    reference, ids = llama(1), tokens(2)
    with mock.patch.object(revision, "SECONDS", revision.SECONDS._replace(collective=1e-9)):
        model = axloom.parallelize(copy.deepcopy(reference), ids, mesh=MESH, shardings="auto")
        for prompt in (ids, ids[:1]):
            ours, theirs = (m.generate(prompt, max_new_tokens=4) for m in (model, reference))
            assert torch.equal(ours, theirs)


def sequence_parallel(folder):
    reference = llama(1, use_cache=False)
    shardings = {**LLAMA_GLOBS, "*.mlp()": (None, "model", None)}
    model = axloom.parallelize(copy.deepcopy(reference), tokens(2), mesh=MESH, shardings=shardings)
    follows(model, reference)
