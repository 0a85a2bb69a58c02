"""Whether rounding can account for the difference between native results and the reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from axloom.diagnosis.rounding import Rounding
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute
from axloom.ir.index import Symbol
from axloom.ir.interpret import Array

_MOST_TRIALS = 32
"""Each has about an even chance of breaking a near tie the way the kernel did."""
_MARGIN = 3


def disagreement(
    nodes: Sequence[Compute],
    inputs: Mapping[Tensor, Array],
    outputs: Mapping[Tensor, Array],
    sizes: Mapping[Symbol, int],
) -> str | None:
    with np.errstate(all="ignore"):
        exact = Rounding(sizes, 0).run(nodes, inputs)
        doubtful = {t: ~_same(actual, exact[t]) for t, actual in outputs.items()}
        for seed in range(1, _MOST_TRIALS + 1):
            if not any(mask.any() for mask in doubtful.values()):
                return None
            trial = Rounding(sizes, seed).run(nodes, inputs)
            for tensor, actual in outputs.items():
                doubtful[tensor] &= ~_is_explained(actual, exact[tensor], trial[tensor])
    wrong = (_worded(outputs[t], exact[t], mask) for t, mask in doubtful.items() if mask.any())
    return next(wrong, None)


def _same(left: Array, right: Array) -> Array:
    return np.asarray((left == right) | ((left != left) & (right != right)))


def _is_explained(actual: Array, exact: Array, trial: Array) -> Array:
    error, scatter = (abs(x.astype(np.float64) - exact) for x in (actual, trial))
    is_near = (scatter > 0) & (error <= _MARGIN * scatter)
    if actual.dtype.kind == "f":
        # A relative disturbance cannot move a result that has underflowed.
        is_near |= error <= _MARGIN * np.finfo(np.result_type(actual, np.float32)).tiny
    return np.asarray(is_near | _same(actual, trial))


def _worded(actual: Array, exact: Array, wrong: Array) -> str:
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    return (
        f"{wrong.sum():,} of {wrong.size:,} elements differ. "
        f"The first, at {list(at)}, is {actual[at]!s} and should be {exact[at]!s}."
    )
