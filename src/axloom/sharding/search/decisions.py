"""A partition, as the few decisions that the search has to make and the tensors between them.

Twins share a decision, so a model of 80 layers has as many as one of three. A tensor with several
readers gets a decision of its own: the placement that it is resharded to, once, for all of them.

    node ----> reader          node ----> hub ----> reader
                                              `---> reader
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard

from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, External
from axloom.sharding.cuts import Halo
from axloom.sharding.division import UNDIVIDED, Division, Divisions
from axloom.sharding.lifetimes import Lifetimes
from axloom.sharding.partition import Partition
from axloom.sharding.placement import REPLICATED, Placement, Role, Shard
from axloom.sharding.search.repeats import form_of, numbered, twin_numbers


@dataclass(frozen=True, eq=False)
class Port:
    """Inputs and outputs of the graph that share a placement, as a parameter and its gradient do.

    It acts as a node that reads the outputs' sources and gives the graph's inputs.
    """

    results: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...] = ()
    is_input: bool = False
    """Whether an input decides the placement. A tangent follows its output."""

    @property
    def tensor(self) -> Tensor:
        return (*self.results, *self.inputs)[0]

    def division(self, role: Role, annotation: str = "") -> Division:
        if role is REPLICATED:
            return UNDIVIDED
        return Division({}, dict.fromkeys(self.inputs, role), role, annotation=annotation)


class Hub(Port):
    """It reads one tensor, and gives that to all its readers."""


Site: TypeAlias = Compute | External | Port


@dataclass(frozen=True)
class Decision:
    sites: list[Site]
    """Twins. Divisions are worked out for the first."""
    start: Divisions
    is_free: tuple[bool, ...]
    """For each mesh dim, whether the search may leave `start`."""

    @property
    def site(self) -> Site:
        return self.sites[0]


@dataclass(frozen=True)
class Flow:
    """Tensors that the twins of one decision pass to those of others."""

    tensors: list[Tensor]
    producer: int
    readers: Mapping[tuple[int, Tensor], int]
    """How often each tensor is read by a decision, as which operand of that decision's site."""
    hub: int | None


def ports_of(partition: Partition) -> dict[Port, Divisions]:
    """Each port, with the division that it has in `partition`."""
    request, deliveries, ports = partition.request, dict(partition.deliveries), {}
    tangents = {output: tangent for tangent, output in request.tangents.items()}

    def add(given: Sequence[Tensor], outputs: Sequence[Tensor], *held: Iterable[Any]) -> None:
        sources = dict.fromkeys(deliveries.pop(output).source for output in outputs)
        is_input = any(tensor not in request.tangents for tensor in given)
        port = Port(tuple(given), tuple(sources), tuple(outputs), is_input)
        ports[port] = Divisions(map(port.division, *held))

    for t in (t for t in request.graph.inputs if t not in request.tangents):
        alike = [output for output in request.parameters.get(t, ()) if output not in partition.pins]
        add([t], alike, partition.placements[t], partition.annotations[t])
    for output, each in list(deliveries.items()):
        given = [tangents[output]] if output in tangents else []
        add(given, [output], each.placement, each.annotations)
    return ports


def decisions_of(
    starts: Mapping[Site, Divisions],
    is_free: Mapping[Site, tuple[bool, ...]],
    lives: Lifetimes,
    routed: Collection[Tensor],
) -> tuple[list[Decision], list[Flow]]:
    """`starts` has the nodes in program order, and then the ports.

    A node with a `routed` tensor has no twin, since a route names its own layer's indices.
    """
    nodes = [site for site in starts if not isinstance(site, Port)]
    ports = [site for site in starts if isinstance(site, Port)]
    makers = {t: site for site in starts for t in site.results}
    readers: dict[Tensor, list[tuple[Site, int]]] = {t: [] for t in makers}
    for site in starts:
        for position, tensor in enumerate(site.inputs):
            readers[tensor].append((site, position))

    def kind(t: Tensor) -> Hashable:
        lifetime = lives.in_memory, lives.temporaries, lives.gathered_twice
        return t.shape, t.dtype, *(t in each for each in lifetime)

    def setting(site: Site) -> Hashable:
        roles = tuple(map(roles_in, starts[site], itertools.repeat(site)))
        return roles, is_free[site], tuple(map(kind, (*site.results, *site.inputs)))

    twins = twin_numbers([(form_of(node), setting(node)) for node in nodes])
    alone = (
        node if any(t in routed for t in (*node.results, *node.inputs)) else None for node in nodes
    )
    numbers: dict[Site, int] = dict(zip(nodes, numbered(zip(twins, alone))))

    def neighbours(port: Port) -> Hashable:
        after = (tuple((numbers.get(site), k) for site, k in readers[t]) for t in port.results)
        return (
            port.is_input,
            len(port.outputs),
            *after,
            *(numbers.get(makers[t]) for t in port.inputs),
        )

    first = len(set(numbers.values()))
    later = numbered([(setting(port), neighbours(port)) for port in ports])
    numbers.update((port, first + number) for port, number in zip(ports, later))
    decisions: list[Decision] = []
    for site, number in numbers.items():
        if number == len(decisions):
            decisions.append(Decision([], starts[site], is_free[site]))
        decisions[number].sites.append(site)

    alike: dict[Hashable, list[Tensor]] = defaultdict(list)
    for tensor, maker in makers.items():
        uses = sorted((numbers[site], position) for site, position in readers[tensor])
        alike[numbers[maker], maker.results.index(tensor), *uses].append(tensor)
    flows = []
    for tensors in alike.values():
        tensor, hub = tensors[0], None
        if len(own := readers[tensor]) > 1:
            hub, port = len(decisions), Hub((tensor,), (tensor,))
            needs = [starts[site].operand(tensor) for site, _ in own]
            start = Divisions(map(port.division, _serving(starts[makers[tensor]].result, needs)))
            decisions.append(Decision([port], start, (True,) * len(start)))
        counts = Counter((numbers[s], decisions[numbers[s]].site.inputs[k]) for s, k in own)
        flows.append(Flow(tensors, numbers[makers[tensor]], counts, hub))
    return decisions, flows


def roles_in(division: Division, site: Site) -> Hashable:
    """What tells a division from the site's others, in terms that hold for its twins too."""
    if division is UNDIVIDED:
        return None
    loops = site.loops if isinstance(site, Compute) else ()
    cuts = tuple(map(division.loops.get, loops))
    return cuts, division.result, *map(division.role_of, site.inputs)


def _serving(made: Placement, needs: Sequence[Placement]) -> Placement:
    """A placement from which all the `needs` are cheap to meet."""
    roles = []
    for held, *wanted in zip(made, *needs):
        role = wanted[0] if len(set(wanted)) == 1 else held
        roles.append(role if is_block(role) and REPLICATED not in wanted else REPLICATED)
    found = Placement(roles)
    return found if found.is_possible else Placement(REPLICATED for _ in made)


def is_block(role: Role) -> TypeGuard[Shard]:
    """Whether it is a shard that any other placement can be reached from."""
    return isinstance(role, Shard) and not isinstance(role.cut, Halo)
