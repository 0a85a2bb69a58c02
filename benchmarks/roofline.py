"""What this host can do at best: its multiply-add peak, and the time to move some bytes."""

import collections

import torch

from axloom.explanation.roofline import cpu_peak

_FEWEST_READINGS = 12
_readings = collections.defaultdict(list)


def peak(threads):
    """The best reading so far. A virtual core can run at half speed for all of one."""
    readings = _readings[threads]
    readings += [cpu_peak(threads) for _ in range(max(_FEWEST_READINGS - len(readings), 1))]
    return max(readings)


def copying(size):
    """A call that moves `size` bytes: it reads half of them, and writes the other half."""
    source, target = torch.ones(2, max(size // 8, 1))
    return lambda: target.copy_(source)


def reading(size):
    """A call that reads `size` bytes, none of them from a cache if there are many."""
    turns = max(size // (512 << 20), 1)
    source = torch.ones(max(size // turns // 4, 1))
    return lambda: [source.sum() for _ in range(turns)]
