"""The axis analysis: how the axes of a tensor relate to the loops that index it.

It answers three questions, each weaker than the one before:

    tie        Is the axis exactly one loop?            x[i, j]         fusion, inlining
    link       Is a factor of it a factor of a loop?    x[6*h + d]      sharding
    injective  Has each iteration its own element?      x[2*i + 1]      writes, threads

Two operations can share a loop where it is tied, because one iteration then touches one slice of
the tensor. Fusion splits axes at their factors first, which turns links into ties.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, TypeVar

from axloom import costs
from axloom.ir.expr import Expr, Read, Tensor, is_size
from axloom.ir.graph import Compute, Map, Scatter
from axloom.ir.index import (
    Atom,
    Index,
    Quotient,
    Var,
    bounds_of,
    dense_strides,
    dot,
    hint,
    is_nonnegative,
    is_within,
    product,
    stride_along,
    terms_of,
    variables_of,
)
from axloom.ir.rewrite import Rewriter


class KeyChunk(Var):
    """The loop over the chunks that attention's keys are cut into. Its nodes form one nest."""


def has_key_chunks(node: Compute) -> bool:
    return any(isinstance(axis, KeyChunk) for axis in node.axes)


def ties(node: Compute, tensor: Tensor) -> dict[int, Var]:
    """The loop tied to each axis of `tensor`: the one that alone indexes the whole axis, in every
    read that `node` makes. `key[b, j + 1, k]` ties axes 0 and 2."""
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
    """How many elements from the start of its tensor the read lies."""
    return dot(read.at, read.tensor.layout)


def walks_as_one(index: Index, outer: Var, inner: Var) -> bool:
    """Whether a step of `outer` continues where a whole run of `inner` ends."""
    step = stride_along(index, inner)
    return step is not None and stride_along(index, outer) == step * inner.extent


def copied_tensor(body: Expr, axes: Sequence[Var]) -> Tensor | None:
    """If `body` is just `t[axes]`, over the whole of `t`, that tensor."""
    if not isinstance(body, Read) or body.at != point_of(axes):
        return None
    return body.tensor if body.tensor.shape == tuple(axis.extent for axis in axes) else None


def element_at(node: Map, at: Sequence[Index]) -> Expr:
    """The body of `node` at one position."""
    moved = {a: index for a, index in zip(node.axes, at) if a is not index and a.extent != 1}
    return Rewriter(moved)(node.body) if moved else node.body


def point_of(axes: Iterable[Var]) -> tuple[Index, ...]:
    """`axes` as indices, with 0 for those of extent 1."""
    return tuple(0 if axis.extent == 1 else axis for axis in axes)


def real_axes(axes: tuple[Var, ...]) -> tuple[Var, ...]:
    """`axes` without those of extent 1, which no expression mentions."""
    return tuple(axis for axis in axes if axis.extent != 1)


def is_window(index: Index, node: Compute) -> bool:
    """Whether `index` depends on a result axis and on a reduced one, as `i + k` does."""
    variables = variables_of(index)
    return not variables.isdisjoint(node.axes) and not variables.isdisjoint(node.inner_axes)


def has_windows(node: Compute) -> bool:
    return any(is_window(index, node) for read in node.reads for index in read.at)


def shuffled_axes(read: Read) -> dict[int, Var]:
    """The short axes that one loop of the same extent walks out of order, as `x[k ^ 1]` does.

    Vector code loads such an axis whole, and permutes its lanes.
    """
    return {
        axis: loop
        for axis, (index, extent) in enumerate(zip(read.at, read.tensor.shape))
        if isinstance(extent, int) and extent <= costs.LONGEST_SHUFFLE and not read.children
        for loop in variables_of(index)
        if variables_of(index) == {loop} and loop.extent == extent
        if stride_along(index, loop) is None and is_within(index, extent)
    }


def repeating_loops(read: Read) -> set[Var]:
    """The loops along which `read` gives each element a few times, and never skips more than it
    repeats, as `x[4 * (k // 4) + c]` does. Vector code loads a run, and permutes its lanes."""
    terms = terms_of(offset(read))
    return {
        atom.numerator
        for (atom, *others), step in (term for term in terms if term[0])
        if isinstance(atom, Quotient) and isinstance(atom.numerator, Var) and not others
        if isinstance(atom.divisor, int) and 2 <= step <= atom.divisor <= costs.LONGEST_REPEAT
        if sum(any(atom.numerator in a.variables for a in monomial) for monomial, _ in terms) == 1
    }


def is_unguarded(read: Read) -> bool:
    """Whether `read` is in bounds at every point, so that it may be done ahead of time."""
    return all(map(is_within, read.at, read.tensor.shape)) and not read.children


@dataclass(frozen=True)
class Link:
    """A factor of a loop that is also a factor of an axis, as a reshape makes them:

        out[i] = x[i // 6, i % 6]     the outer 4 of `i` is axis 0, and its inner 6 is axis 1
        out[h, d] = x[h * 6 + d]      `h` is the outer 4 of axis 0, and `d` is its inner 6

    `loop // loop_step % count` always equals `position // axis_step % count` along `axis`.
    """

    loop: Var
    loop_step: Index
    axis: int
    axis_step: Index
    count: Index
    is_outermost: bool
    """Whether it is the outermost factor of both, so a range of the loop is a range of the axis."""


def links_of(at: Sequence[Index], shape: Sequence[Index]) -> list[Link]:
    """An index has links only if it visits its whole axis once. So `i + 1`, `2 * i`, `7 - i`
    and a window's `i + k` have none."""
    return [link for axis, pair in enumerate(zip(at, shape)) for link in _links(axis, *pair)]


def _links(axis: int, index: Index, extent: Index) -> list[Link]:
    if isinstance(index, Var):
        return [Link(index, 1, axis, 1, extent, True)] if index.extent == extent != 1 else []
    links: list[Link] = []
    covered: Index = 1
    for weight, loop, step, count in sorted(_loop_digits(index), key=lambda d: hint(d[0])):
        if weight != covered:
            return []
        covered *= count
        is_outermost = covered == extent and step * count == loop.extent
        links.append(Link(loop, step, axis, weight, count, is_outermost))
    return links if covered == extent else []


def _loop_digits(index: Index) -> list[tuple[Index, Var, Index, Index]]:
    """`index` as a sum of `weight * (loop // step % count)`, or nothing if it is not one."""
    multiples: dict[Var, dict[Index, Index]] = {}
    for monomial, coefficient in terms_of(index):
        match [atom for atom in monomial if not is_size(atom)]:
            case [Var() as loop]:
                step: Index = 1
            case [Quotient(numerator=Var() as loop, divisor=step)] if is_size(step):
                pass
            case _:
                return []
        by_step = multiples.setdefault(loop, {})
        scale = coefficient * product(atom for atom in monomial if is_size(atom))
        by_step[step] = by_step.get(step, 0) + scale
    digits = []
    for loop, by_step in multiples.items():
        steps = sorted(by_step, key=hint)
        weight: Index = 0
        for step, end in zip(steps, [*steps[1:], loop.extent]):
            if end % step != 0 or end == 0:
                return []
            weight += by_step[step]
            if weight != 0 and end != step:
                digits.append((weight, loop, step, end // step))
            weight *= end // step
    return digits


@lru_cache(maxsize=1 << 10)
def determined_loops(access: Read) -> frozenset[Var]:
    """The loops whose value can be recovered from which element `access` reaches.

    In `t[8*i + j, rows[k]]` with `j < 8`, those are `i` and `j`.
    """
    row_major = dot(access.at, dense_strides(access.tensor.shape))
    indices = (*access.at, row_major, offset(access))
    return frozenset(d for index in indices for d in _digits(index) if isinstance(d, Var))


def is_injective(access: Read, loops: Iterable[Var]) -> bool:
    """Whether each point of `loops` reaches an element of its own."""
    return determined_loops(access).issuperset(real_axes(tuple(loops)))


def may_read_in_place(write: Scatter, read: Read) -> bool:
    """Whether `read`, of the tensor that `write` overwrites, never sees another update's value.

    It must be the very element that this update replaces, or lie apart from all the updates.
    """
    if read is write.destination and is_injective(read, write.over):
        return True
    return any(
        start is not None and end is not None and is_nonnegative(start - 1 - end)
        for one, other in zip(map(bounds_of, read.at), map(bounds_of, write.at))
        for (_, end), (start, _) in ((one, other), (other, one))
    )


def _digits(index: Index) -> list[Atom]:
    """The atoms that vary in `index`, if they are like the digits of a number: one step of each
    outweighs the whole range of those below it. Otherwise none."""
    steps: dict[Atom, Index] = {}
    for monomial, coefficient in terms_of(index):
        moving = [atom for atom in monomial if atom.variables]
        if len(moving) > 1:
            return []
        for atom in moving:
            step = coefficient * product(other for other in monomial if other is not atom)
            steps[atom] = steps.get(atom, 0) + step
    reach: Index = 0
    for atom in sorted(steps, key=lambda atom: abs(hint(steps[atom]))):
        low, high = atom.bounds
        step = steps[atom] if hint(steps[atom]) > 0 else -steps[atom]
        if low is None or high is None or not is_nonnegative(step - 1 - reach):
            return []
        reach += step * (high - low)
    return list(steps)


Owner = TypeVar("Owner", bound=Hashable)


class LoopGroups(Generic[Owner]):
    """Groups of loops that will share one variable. A loop is an (owner, variable) pair."""

    def __init__(self, loops: Iterable[tuple[Owner, Var]]) -> None:
        self.groups = {(owner, loop): {owner: loop} for owner, loop in loops}

    def tie(self, first: tuple[Owner, Var], second: tuple[Owner, Var]) -> bool:
        """Merge two loops' groups, and say whether that worked. It fails if a group would hold two
        loops of one owner, or two different extents other than 1."""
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
