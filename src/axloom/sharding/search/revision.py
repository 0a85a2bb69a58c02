"""Revise the partition that propagation gave, wherever the user has left that to the search.

| When                           | What may change             | For the least               |
|--------------------------------|-----------------------------|-----------------------------|
| `shardings="auto"`             | All that no annotation pins | Time                        |
| Annotations conflict           | Nodes, along that mesh dim  | Time, if it also sends less |
| A glob names a module's result | Work that devices repeat    | Bytes sent                  |

The last row is sequence parallelism: the layers stay as their weights divide them, and the norms
between them are cut, so that each all-reduce becomes a reduce-scatter and an all-gather.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from axloom import costs
from axloom.errors import ShardingError
from axloom.ir.graph import Annotate, Compute, External
from axloom.sharding.choice import obeying
from axloom.sharding.cuts import Routed
from axloom.sharding.data_parallel import as_if_whole, finished
from axloom.sharding.division import UNDIVIDED, Division, Divisions
from axloom.sharding.partition import Partition, Request, partition
from axloom.sharding.placement import REPLICATED, Shard
from axloom.sharding.prediction import SECONDS, Predictor, Prices
from axloom.sharding.search.candidates import Candidates
from axloom.sharding.search.decisions import Hub, Port, Site, decisions_of, ports_of
from axloom.sharding.search.descent import Descent
from axloom.sharding.search.repeats import for_twin
from axloom.sharding.search.tables import Tables
from axloom.sharding.steps import Run

_TRAFFIC = Prices(sent=1, collective=costs.COLLECTIVE_LATENCY_BYTES)


def planned(request: Request) -> Partition:
    start, goal = partition(as_if_whole(request)), request.goal
    if goal.is_automatic:  # It must see FSDP's cuts, to know how much memory is left.
        stored = _revised(finished(replace(request, accumulates=False), start))
        made = replace(finished(replace(request, fsdp=None), stored), request=request)
    else:
        made = finished(request, _revised(start))
    if goal.memory and goal.must_fit:
        _require_fit(made, goal.memory)
    return made


def _require_fit(made: Partition, memory: int) -> None:
    if (needed := Predictor(made, SECONDS).memory(made)) <= memory:
        return
    request = made.request
    if request.goal.is_automatic:
        problem, advice = "no plan fits", "The least that does is"
    else:
        problem, advice = "the plan does not fit", 'Add "*": "auto" to search, or pass'
    backward = " That counts the backward pass, and the gradients." * bool(request.gradients)
    raise ShardingError(
        f"{problem} in {memory:,} bytes a device on {request.mesh}.\n"
        f"{advice} memory={needed:_}.{backward}"
    )


def _revised(start: Partition) -> Partition:
    goal, nodes = start.request.goal, [run.node for runs in start.runs for run in runs]
    marks = [node for node in nodes if isinstance(node, Annotate) and node.glob]
    if not (goal.is_automatic or start.contested or marks):
        return start
    starts: dict[Site, Divisions] = {run.node: run.divisions for runs in start.runs for run in runs}
    starts.update(ports_of(start).items())
    is_free = {site: _freedom(site, own, start, bool(marks)) for site, own in starts.items()}
    if marks:  # Propagation ignored these, and may have carried a partial sum through them.
        for site, own in starts.items():
            starts[site] = Divisions(each if _cuts(each) else UNDIVIDED for each in own)
        starts.update((node, obeying(node, start.pins[node.result])) for node in marks)
    predictor = Predictor(start, _prices(start, marks))
    found = _partition(start, _solved(start, starts, is_free, predictor))
    if goal.is_automatic or marks:
        return found
    is_leaner = predictor.price(found, _TRAFFIC) < predictor.price(start, _TRAFFIC)
    return found if is_leaner else start


def _prices(start: Partition, marks: Sequence[Annotate]) -> Prices:
    if start.request.goal.is_automatic or not marks:
        return SECONDS
    share = costs.REPEATED_BYTE_SHARE
    # Two collectives are meant to replace one, but nobody wants a third for a norm's statistics.
    size = min(start.placements[mark.result].local_bytes(mark.result) for mark in marks)
    return Prices(touched=share, sent=1, collective=share, least_gathered=size)


def _freedom(site: Site, own: Divisions, start: Partition, has_marks: bool) -> tuple[bool, ...]:
    request, goal = start.request, start.request.goal
    is_fixed = isinstance(site, Annotate | External)
    if isinstance(site, Port):
        tensor = (site.results if site.is_input else site.outputs)[0]
        is_fixed = tensor in start.pins or tensor not in request.names
    settled = set(map(request.settled.get, (*site.results, *site.inputs)))

    def is_free(dim: int) -> bool:
        if is_fixed or request.mesh.shape[dim] == 1 or dim in settled:
            return False
        if not _cuts(own[dim]):
            is_result = isinstance(site, Port) and not site.is_input
            return goal.is_automatic or has_marks or (dim in start.contested and not is_result)
        # By hand, an input keeps its cut, and experts never come to their tokens.
        is_routed = any(isinstance(cut, Routed) for cut in own[dim].loops.values())
        is_input = isinstance(site, Port) and site.is_input
        return goal.is_automatic or (dim in start.contested and not (is_routed or is_input))

    return tuple(map(is_free, range(len(own))))


def _cuts(division: Division) -> bool:
    roles = division.result, *division.operands.values()
    return bool(division.loops) or any(isinstance(role, Shard) for role in roles)


def _solved(
    start: Partition,
    starts: Mapping[Site, Divisions],
    is_free: Mapping[Site, tuple[bool, ...]],
    predictor: Predictor,
) -> dict[Site, Divisions]:
    request, goal, lives = start.request, start.request.goal, predictor.lifetimes
    decisions, flows = decisions_of(starts, is_free, lives, {tensor for tensor, _ in start.routed})
    by_dim = [
        Candidates(decisions, flows, lives.births, dim, devices).find(
            start.segments, goal.is_automatic
        )
        for dim, devices in enumerate(request.mesh.shape)
    ]
    read = {flow.producer for flow in flows if flow.readers}
    for number, decision in enumerate(decisions):
        if type(port := decision.site) is Port:
            for dim, candidates in enumerate(by_dim):
                _restrict(candidates[number], port, number in read, dim, request)
    tables = Tables(decisions, flows, list(zip(*by_dim)), predictor)
    dims = [dim for dim, free in enumerate(zip(*is_free.values())) if any(free)]
    limit = goal.memory if goal.is_automatic and goal.memory else math.inf
    choices = Descent(tables, len(decisions), dims, len(by_dim)).best(limit).choices
    chosen = {}
    for number, (decision, choice) in enumerate(zip(decisions, choices)):
        divisions = tables.divisions(number, choice)
        for site in () if isinstance(decision.site, Hub) else decision.sites:
            # The first candidate is the start, which each twin has with its own annotations.
            chosen[site] = Divisions(
                _like(division, decision.site, site) if k else own
                for k, division, own in zip(choice, divisions, starts[site])
            )
    return chosen


def _restrict(own: list[Division], port: Port, is_read: bool, dim: int, request: Request) -> None:
    """FSDP's cuts and a result's may move but not vanish. A buffer that nothing reads stays."""
    is_parameter = port.is_input and port.tensor in request.parameters
    if port.is_input and not (is_read or is_parameter):
        del own[1:]
    stays_cut = is_parameter and dim == request.fsdp if request.goal.is_automatic else True
    if stays_cut and own[0].result is not REPLICATED:
        own[1:] = [each for each in own[1:] if each.result is not REPLICATED]


def _like(division: Division, first: Site, twin: Site) -> Division:
    if isinstance(twin, Port):
        return twin.division(division.result, division.annotation)
    assert isinstance(first, Compute) and isinstance(twin, Compute)
    return for_twin(division, first, twin)


def _partition(start: Partition, chosen: Mapping[Site, Divisions]) -> Partition:
    placements, annotations = dict(start.placements), dict(start.annotations)
    deliveries = dict(start.deliveries)
    for site, divisions in chosen.items():
        made, why = divisions.result, tuple(division.annotation for division in divisions)
        for tensor in site.results:
            placements[tensor], annotations[tensor] = made, why
        for output in site.outputs if isinstance(site, Port) else ():
            deliveries[output] = replace(deliveries[output], placement=made, annotations=why)
    runs = [[Run(run.node, chosen[run.node]) for run in each] for each in start.runs]
    revised = replace(start, runs=runs, deliveries=deliveries)
    return replace(revised, placements=placements, annotations=annotations)
