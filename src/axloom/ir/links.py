"""The axis analysis, by factors: which part of a loop runs over which part of an axis.

A tie (`axes.py`) is a loop that is a whole axis. A reshape ties only factors of them:

    out[i] = x[i // 6, i % 6]     the outer 4 of `i` is axis 0, and its inner 6 is axis 1
    out[h, d] = x[h * 6 + d]      `h` is the outer 4 of axis 0, and `d` is its inner 6

An index has links only if it visits its whole axis in that way, so `i + 1`, `2 * i`, `7 - i` and a
window's `i + k` have none. Extents must be constants.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from axloom.ir.index import Index, Quotient, Var, terms_of


@dataclass(frozen=True)
class Link:
    """`loop // loop_step % count` is always `position // axis_step % count` along `axis`."""

    loop: Var
    loop_step: int
    axis: int
    axis_step: int
    count: int
    is_outermost: bool
    """Whether it is the outermost factor of both, so that a run of one is a run of the other."""


def links_of(at: Sequence[Index], shape: Sequence[Index]) -> list[Link]:
    return [link for axis, pair in enumerate(zip(at, shape)) for link in _links(axis, *pair)]


def _links(axis: int, index: Index, extent: Index) -> list[Link]:
    links, covered = [], 1
    for weight, loop, step, count in sorted(_digits(index), key=lambda digit: digit[0]):
        if weight != covered:
            return []
        covered *= count
        is_outermost = covered == extent and step * count == loop.extent
        links.append(Link(loop, step, axis, weight, count, is_outermost))
    return links if covered == extent else []


def _digits(index: Index) -> list[tuple[int, Var, int, int]]:
    """`index` as a sum of `weight * (loop // step % count)`, or nothing if it is not one."""
    multiples: dict[Var, dict[int, int]] = {}
    for monomial, coefficient in terms_of(index):
        match monomial:
            case (Var() as loop,):
                multiples.setdefault(loop, {})[1] = coefficient
            case (Quotient(numerator=Var() as loop, divisor=int(step)),):
                multiples.setdefault(loop, {})[step] = coefficient
            case _:
                return []
    digits = []
    for loop, by_step in multiples.items():
        if not isinstance(loop.extent, int):
            return []
        steps, weight = sorted(by_step), 0
        for step, end in zip(steps, [*steps[1:], loop.extent]):
            if end % step:
                return []
            weight += by_step[step]
            if weight and end > step:
                digits.append((weight, loop, step, end // step))
            weight *= end // step
    return digits
