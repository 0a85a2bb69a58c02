"""The schedule that a user starts from: each operation in loops of its own, as it was written."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

from axloom.compiler.schedule.domain import Domain
from axloom.compiler.schedule.journal import Journal
from axloom.compiler.schedule.schedule import Schedule
from axloom.ir.axes import ties
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute
from axloom.ir.index import Var
from axloom.ir.kernel import Cluster
from axloom.ir.tying import LoopGroups, with_loops

_Owner: TypeAlias = Compute | Tensor
"""An operation, or an input."""
_Loop: TypeAlias = tuple[_Owner, Var]


def naive_schedule(cluster: Cluster, journal: Journal) -> Schedule:
    """Tied loops get one variable, and a broadcast that of the loop which it is expanded to."""
    dims: dict[_Owner, tuple[Var, ...]] = {node: node.axes for node in cluster.nodes}
    for tensor in cluster.inputs:
        dims[tensor] = tuple(Var(f"{tensor.name}{n}", e) for n, e in enumerate(tensor.shape))
    own = {owner: owner.loops if isinstance(owner, Compute) else dims[owner] for owner in dims}
    groups = LoopGroups((owner, loop) for owner, loops in own.items() for loop in loops)
    pairs = list(_pairs(cluster, dims))
    # Ties between operations matter most. Backwards, a conflict is found where paths part.
    pairs.sort(key=lambda pair: (isinstance(pair[0][0], Tensor), pair[0][1].extent == 1))
    torn = {first for first, second in pairs if not groups.tie(first, second)}
    variables: dict[int, Var] = {}
    for group in groups.groups.values():
        widest = min(group.values(), key=lambda loop: loop.extent == 1)
        variables.setdefault(id(group), Var(widest.name, widest.extent))
    names = {loop: variables[id(group)] for loop, group in groups.groups.items()}

    def real(owner: _Owner) -> dict[Var, Var]:
        return {loop: loop if loop.extent == 1 else names[owner, loop] for loop in own[owner]}

    nodes = tuple(with_loops(node, real(node)) for node in cluster.nodes)
    journal.names |= {t.name for t in (*cluster.inputs, *(r for n in nodes for r in n.results))}
    schedule = Schedule(replace(cluster, nodes=nodes), journal)
    schedule.inputs = [Domain(t, list(real(t).values()), journal) for t in cluster.inputs]
    for owner, domain in zip(dims, (*schedule.stages, *schedule.inputs)):
        ones = [loop for loop in own[owner] if loop.extent == 1]
        domain.roots = tuple(names[owner, loop] for loop in own[owner])
        domain.loops = list(domain.roots)
        domain.broadcasts = frozenset(names[owner, loop] for loop in ones)
        domain.trivial = frozenset(names[owner, loop] for loop in ones if loop not in dims[owner])
        domain.torn = frozenset(names[owner, loop] for loop in ones if (owner, loop) in torn)
        if isinstance(owner, Compute):
            domain.labels = {names[owner, loop]: loop.name for loop in own[owner]}
    return schedule


def _pairs(
    cluster: Cluster, dims: Mapping[_Owner, tuple[Var, ...]]
) -> Iterator[tuple[_Loop, _Loop]]:
    """(a tensor's axis, the loop of a reader that runs over it), from the last reader back."""
    producers = {result: node for node in cluster.nodes for result in node.results}
    for node in reversed(cluster.nodes):
        for tensor in node.inputs:
            owner, tied = producers.get(tensor, tensor), ties(node, tensor)
            mentioned = frozenset().union(*(read.variables for read in node.reads_of[tensor]))
            free = [loop for loop in node.loops if loop not in mentioned]
            for number, dim in enumerate(dims[owner]):
                loop = tied.get(number)
                if loop is None and dim.extent == 1:
                    loop = _expansion(node, free, len(tensor.shape) - number)
                    free = [other for other in free if other is not loop]
                if loop:
                    yield (owner, dim), (node, loop)


def _expansion(node: Compute, free: list[Var], from_the_end: int) -> Var | None:
    """The loop that an axis of extent 1 is spread over. Any that the read does not depend on
    would do, so take the one that lines up as in NumPy's broadcasting."""
    aligned = (
        loops[-from_the_end] for loops in (node.loops, node.axes) if len(loops) >= from_the_end
    )
    candidates = (*aligned, *(loop for loop in free if loop.extent == 1))
    return next((loop for loop in candidates if loop in free), None)
