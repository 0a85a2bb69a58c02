"""The axis analysis: which axis of which tensor is tied to which loop.

In `scores[b, i, j] = sum over k of q[b, i, k] * key[b, j + 1, k]`, the three axes of `q` are
tied to `b`, `i` and `k`; the middle axis of `key` is tied to nothing. Two operations can share
a loop exactly where it is tied, since one iteration then touches one slice of the tensor.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, TypeVar

from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import Compute
from axloom.ir.index import Index, Quotient, Var, dot, is_within, terms_of, variables_of
from axloom.ir.rewrite import Rewriter


def ties(node: Compute, tensor: Tensor) -> dict[int, Var]:
    """For each axis of `tensor` that every read in `node` spans with one bare loop, that loop."""
    first, *others = (read.at for read in node.reads_of[tensor])
    return {
        axis: index
        for axis, index in enumerate(first)
        if isinstance(index, Var)
        and index.extent == tensor.shape[axis]
        and all(other[axis] is index for other in others)
    }


@lru_cache(maxsize=1 << 10)
def offset(read: Read) -> Index:
    """The element's distance from the start of its tensor."""
    return dot(read.at, read.tensor.layout)


def point_of(axes: Iterable[Var]) -> tuple[Index, ...]:
    """`axes` as indices, with 0 for those of extent 1."""
    return tuple(0 if axis.extent == 1 else axis for axis in axes)


def real_axes(axes: tuple[Var, ...]) -> tuple[Var, ...]:
    """Without those of extent 1, which no expression mentions."""
    return tuple(axis for axis in axes if axis.extent != 1)


def is_window(index: Index, node: Compute) -> bool:
    """Whether it moves both with the result's position and with the terms, as `i + k` does."""
    variables = variables_of(index)
    return not variables.isdisjoint(node.axes) and not variables.isdisjoint(node.inner_axes)


def is_unguarded(read: Read) -> bool:
    """Whether `read` is in bounds at every point, so that it may be done ahead of time."""
    return all(map(is_within, read.at, read.tensor.shape)) and not read.children


# The axis analysis, by factors: which part of a loop runs over which part of an axis.
#
# A tie (`axes.py`) is a loop that is a whole axis. A reshape ties only factors of them:
#
#     out[i] = x[i // 6, i % 6]     the outer 4 of `i` is axis 0, and its inner 6 is axis 1
#     out[h, d] = x[h * 6 + d]      `h` is the outer 4 of axis 0, and `d` is its inner 6
#
# An index has links only if it visits its whole axis so, so `i + 1`, `2 * i`, `7 - i` and a
# window's `i + k` have none. Extents must be constants.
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
    for weight, loop, step, count in sorted(_loop_digits(index), key=lambda digit: digit[0]):
        if weight != covered:
            return []
        covered *= count
        is_outermost = covered == extent and step * count == loop.extent
        links.append(Link(loop, step, axis, weight, count, is_outermost))
    return links if covered == extent else []


def _loop_digits(index: Index) -> list[tuple[int, Var, int, int]]:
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


# Giving the loops that are tied to each other one variable.
Owner = TypeVar("Owner", bound=Hashable)


class LoopGroups(Generic[Owner]):
    """Sets of loops that are to be one. A loop is known by its owner and its variable there."""

    def __init__(self, loops: Iterable[tuple[Owner, Var]]) -> None:
        self.groups = {(owner, loop): {owner: loop} for owner, loop in loops}

    def tie(self, first: tuple[Owner, Var], second: tuple[Owner, Var]) -> bool:
        """Whether the two are now one. They cannot be if that would make two loops of one owner
        the same, or give a loop two extents other than 1."""
        kept, other = self.groups[first], self.groups[second]
        if kept is other:
            return True
        extents = {loop.extent for group in (kept, other) for loop in group.values()}
        if len(extents - {1}) > 1 or not kept.keys().isdisjoint(other):
            return False
        kept.update(other)
        self.groups.update(dict.fromkeys(other.items(), kept))
        return True


def with_loops(node: Compute, new: Mapping[Var, Var]) -> Compute:
    """`node` with other variables for its loops."""
    bindings = {old: 0 if old.extent == 1 else var for old, var in new.items()}
    return node.rewritten_over(tuple(new[loop] for loop in node.loops), Rewriter(bindings))
