"""What this host can do at best: its multiply-add peak, and the time to move some bytes."""

import functools

import torch

from axloom.explanation.cpu_peak import cpu_peak

peak = functools.cache(cpu_peak)


def copying(size):
    """A call that moves `size` bytes: it reads half of them, and writes the other half."""
    source, target = torch.ones(2, max(size // 8, 1))
    return lambda: target.copy_(source)


def reading(size):
    """A call that reads `size` bytes, none of them from a cache if there are many."""
    turns = max(size // (512 << 20), 1)
    source = torch.ones(max(size // turns // 4, 1))
    return lambda: [source.sum() for _ in range(turns)]
