"""Find the layers of a model: stretches of a sequence that repeat back to back.

a b c b c b c d    =>    a (b c) x 3 d
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LONGEST_LAYER = 512
_FEWEST_HIDDEN = 2
"""Two alike in a row are easier to read as they are."""


class Fold(NamedTuple):
    start: int
    period: int
    times: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.times

    @property
    def hidden(self) -> int:
        return self.period * (self.times - 1)


def folds_in(items: Sequence[Hashable]) -> list[Fold]:
    """In order, and apart. The fold that hides the most is taken first."""
    numbers: dict[Hashable, int] = {}
    sequence = np.array([numbers.setdefault(item, len(numbers)) for item in items])
    folds, stretches = [], [(0, len(items))]
    while stretches:
        start, end = stretches.pop()
        periods = range(1, min((end - start) // 2, _LONGEST_LAYER) + 1)
        found = (_longest(sequence[start:end], period, start) for period in periods)
        best = max(found, key=lambda fold: fold.hidden, default=None)
        if best and best.hidden >= _FEWEST_HIDDEN:
            folds.append(best)
            stretches += [(start, best.start), (best.end, end)]
    return sorted(folds)


def _longest(sequence: NDArray[np.int_], period: int, offset: int) -> Fold:
    breaks = np.flatnonzero(np.r_[True, sequence[period:] != sequence[:-period], True])
    lengths = np.diff(breaks) - 1
    longest = lengths.argmax()
    return Fold(offset + int(breaks[longest]), period, 1 + int(lengths[longest]) // period)
