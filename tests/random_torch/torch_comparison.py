"""Whether what a compiled call gave is what the numerics contract allows.

An element passes if it is eager's, bit for bit. If not, the program runs again under `Rounding`,
and it passes if a run gives the same, or if it lies within the runs' range, stretched to three
times its width. So a comparison or an argmax may differ only where a last bit can really flip it.
"""

import contextlib
import itertools
import math

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only
from torch_program import make_arguments, observe
from torch_rounding import Rounding
from torch_undefined import Unsuitable

_PATIENCE = 64
"""Runs in a row that explain nothing more. Each breaks a near tie either way about as often."""


class Disagreement(Exception):
    """Its arguments are the kind of difference and the details."""


def compare(actual, expected, function, inputs):
    """Returns the numbers of elements compared, and of those that are not eager's bit for bit."""
    _compare_forms(actual, expected)
    _compare_strides(actual, expected, function, inputs)
    doubts = {name: _Doubt(actual[name], eager) for name, eager in expected.items()}
    counts = sum(x.numel() for x in expected.values()), _left(doubts)
    left, progress = counts[1], 0
    for seed in itertools.count():
        if not left:
            return counts
        if seed > progress + _PATIENCE:
            break
        # A disturbed value may leave an integer's range, or be a zero divisor.
        with contextlib.suppress(*((Unsuitable, RuntimeError) if seed else ())):
            arguments = make_arguments(inputs)
            with Rounding(seed):
                run = observe(function, arguments)
            for name, doubt in doubts.items():
                doubt.consider(run[name])
        if _left(doubts) < left:
            left, progress = _left(doubts), seed if _left(doubts) < 0.9 * left else progress
    name, doubt = next((name, doubt) for name, doubt in doubts.items() if len(doubt.places))
    raise Disagreement("values", f"{name}: {doubt}")


def _compare_forms(actual, expected):
    if actual.keys() != expected.keys():
        raise Disagreement("gradients", f"{list(actual)}, not {list(expected)}")
    for kind, fact in {
        "dtype": lambda x, _: x.dtype,
        "shape": lambda x, _: tuple(x.shape),
        "requires_grad": lambda x, _: x.requires_grad,
        "aliasing": _aliases,
    }.items():
        for name in expected:
            mine, eager = (fact(seen[name], seen) for seen in (actual, expected))
            if mine != eager and not (kind == "aliasing" and name.startswith("gradient")):
                raise Disagreement(kind, f"{name}: {mine}, not {eager}")


def _compare_strides(actual, expected, function, inputs):
    """Eager's, or those that PyTorch's tracer predicts, which compiled code has to keep to."""
    for number, (name, eager) in enumerate(expected.items()):
        if _strides(actual[name]) != _strides(eager):
            tracing = FakeTensorMode()
            arguments = tree_map_only(torch.Tensor, tracing.from_tensor, make_arguments(inputs))
            with tracing:
                predicted = function(*arguments)[number]
            if _strides(actual[name]) != _strides(predicted):
                raise Disagreement(
                    "strides", f"{name}: {actual[name].stride()}, not {eager.stride()}"
                )


def _strides(x):
    return [step for step, extent in zip(x.stride(), x.shape) if extent > 1 and x.numel()]


def _aliases(x, seen):
    start = x.untyped_storage().data_ptr()
    return [
        name
        for name, other in seen.items()
        if x.numel() and other.numel() and not name.startswith("gradient")
        if other.untyped_storage().data_ptr() == start
    ]


def _left(doubts):
    return sum(len(doubt.places) for doubt in doubts.values())


def _same(a, b):
    return ((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())


class _Doubt:
    """The elements of one tensor that nothing has yet explained, and the range seen for each."""

    def __init__(self, actual, eager):
        self._shape = actual.shape
        self._actual, self._eager = actual.detach().flatten(), eager.detach().flatten()
        self.places = (~_same(self._actual, self._eager)).nonzero().flatten()
        self._low = torch.full(self.places.shape, math.inf, dtype=torch.float64)
        self._high = -self._low
        self.consider(eager)

    def consider(self, run):
        mine, theirs = self._actual[self.places], run.detach().flatten()[self.places]
        low, high = self._low.fmin(theirs.double()), self._high.fmax(theirs.double())
        width = high - low
        is_near = (width > 0) & mine.isfinite() & ~(mine < low - width) & ~(mine > high + width)
        rest = ~(_same(mine, theirs) | is_near)
        self.places, self._low, self._high = self.places[rest], low[rest], high[rest]

    def __str__(self):
        first = self.places[0]
        at = [int(index) for index in torch.unravel_index(first, self._shape or (1,))]
        return (
            f"{len(self.places)} of {len(self._actual)} elements are wrong. The first, at {at}, is "
            f"{self._actual[first].item()}; eager gives {self._eager[first].item()}, and rounding "
            f"allows {self._low[0].item()} to {self._high[0].item()}"
        )
