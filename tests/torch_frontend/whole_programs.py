"""Comparing a whole program with eager, whatever falls back in it."""

import copy

import torch
from torch.utils._pytree import tree_leaves


def compiled(function, **settings):
    return torch.compile(function, backend="axloom", **settings)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def check(function, *calls, tolerance=1e-4, **settings):
    """Results, arguments afterwards and gradients are eager's, for each tuple of arguments."""
    ours = compiled(function, **settings)
    for args in calls:
        assert_close(_run(ours, args), _run(function, args), tolerance)


def _run(function, args):
    args = copy.deepcopy(args)
    results = function(*args)
    tensors = [arg for arg in tree_leaves(args) if isinstance(arg, torch.Tensor)]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    if leaves:
        sum(r.float().sin().sum() for r in tree_leaves(results) if r.requires_grad).backward()
    return results, tensors, [each.grad for each in leaves]
