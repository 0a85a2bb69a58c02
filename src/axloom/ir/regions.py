"""What is proved about regions: the elements that an access reaches as its loops run."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from axloom.ir.axes import offset, real_axes
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import Graph, Node, Scatter
from axloom.ir.index import (
    Atom,
    Index,
    Var,
    bounds_of,
    dense_strides,
    dot,
    hint,
    is_nonnegative,
    product,
    terms_of,
)


@lru_cache(maxsize=1 << 10)
def determined_loops(access: Read) -> frozenset[Var]:
    """The loops whose value follows from the element, so that no two of their steps share one.

    In `t[8*i + j, rows[k]]` with `j < 8`, those are `i` and `j`.
    """
    row_major = dot(access.at, dense_strides(access.tensor.shape))
    indices = (*access.at, row_major, offset(access))
    return frozenset(d for index in indices for d in _digits(index) if isinstance(d, Var))


def is_injective(access: Read, loops: Iterable[Var]) -> bool:
    """Whether each point of `loops` reaches an element of its own."""
    return determined_loops(access).issuperset(real_axes(tuple(loops)))


def are_disjoint(first: Read, second: Read) -> bool:
    """True only if the two, of one tensor, are proved never to reach the same element."""
    for one, other in zip(map(bounds_of, first.at), map(bounds_of, second.at)):
        for (_, end), (start, _) in (one, other), (other, one):
            if start is not None and end is not None and is_nonnegative(start - 1 - end):
                return True
    return False


def base_of(write: Scatter) -> Tensor:
    """The contents that an in-place scatter replaces."""
    (body,) = write.bodies
    assert isinstance(body, Read)
    return body.tensor


def in_place_writes(nodes: Iterable[Node]) -> list[Scatter]:
    return [node for node in nodes if isinstance(node, Scatter) and node.in_place]


def versions_of_inputs(graph: Graph) -> dict[Tensor, Tensor]:
    """For the result of each in-place scatter, the input in whose memory it lies."""
    homes: dict[Tensor, Tensor] = {}
    for write in in_place_writes(graph.nodes):
        homes[write.result] = homes.get(base_of(write), base_of(write))
    return homes


def region_of(write: Scatter) -> Read:
    """The old contents of the element that one step of an in-place scatter writes."""
    return base_of(write)[write.at]


def may_read_in_place(write: Scatter, read: Read) -> bool:
    """Whether no step of `write` changes what another of its steps gets from `read` of its base."""
    region = region_of(write)
    return (read is region and is_injective(region, write.over)) or are_disjoint(read, region)


def _digits(index: Index) -> list[Atom]:
    """The atoms that move `index`, if one step of each outweighs all those below it. Else none."""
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
