"""On small graphs, the search finds what trying every plan finds, under every limit on memory."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import axloom
from axloom import Mesh, costs
from axloom.errors import ShardingError
from axloom.sharding.cuts import Cut
from axloom.sharding.division import UNDIVIDED, Divisions, by_loop, by_summands
from axloom.sharding.placement import PARTIAL, REPLICATED, Placement, Shard
from axloom.sharding.prediction import SECONDS, Predictor
from axloom.sharding.search.solver import Solver, elimination_order, improved, total
from axloom.sharding.steps import Run


def placements_of(tensor, mesh):
    roles = [
        [REPLICATED, *(Shard(axis, Cut.chunks(n, devices)) for axis, n in enumerate(tensor.shape))]
        for devices in mesh.shape
    ]
    return [each for each in map(Placement, itertools.product(*roles)) if each.is_possible]


def divisions_of(node, mesh):
    def along(devices):
        cuts = (by_loop(node, loop, Cut.chunks(loop.extent, devices)) for loop in node.loops)
        return [UNDIVIDED, *filter(None, (*cuts, *(by_summands(node, each) for each in sums)))]

    subsets = (each for n in (1, 2) for each in itertools.combinations(node.inputs, n))
    sums = [dict.fromkeys(each, PARTIAL) for each in subsets]
    found = map(Divisions, itertools.product(*map(along, mesh.shape)))
    return [each for each in found if each.are_compatible(node)]


def every_plan(whole):
    """The seconds and the memory of each way to place the inputs, the nodes and the outputs."""
    mesh, inputs = whole.request.mesh, whole.request.graph.inputs
    nodes, predictor = [run.node for run in whole.runs[0]], Predictor(whole, SECONDS)
    edges = [placements_of(tensor, mesh) for tensor in (*inputs, *whole.deliveries)]
    for divisions in itertools.product(*(divisions_of(node, mesh) for node in nodes)):
        made = {t: each.result for node, each in zip(nodes, divisions) for t in node.results}
        runs = list(map(Run, nodes, divisions))
        needs = (need for run in runs for need in run.divisions.needs(run.node))
        partial = ((t, dim) for t, need in needs for dim, r in enumerate(need) if r is PARTIAL)
        if all(t in made and made[t][dim] is PARTIAL for t, dim in partial):
            for chosen in itertools.product(*edges):
                outputs = zip(whole.deliveries.items(), chosen[len(inputs) :])
                deliveries = {t: replace(old, placement=new) for (t, old), new in outputs}
                placements = made | dict(zip(inputs, chosen))
                plan = replace(whole, runs=(runs, []), placements=placements, deliveries=deliveries)
                yield predictor.price(plan, SECONDS), predictor.memory(plan)


def layer(x, w):
    return np.tanh(x @ w)


def two_readers(x):
    gram = x.T @ x
    return np.exp(gram) * gram


def shifted(x):
    return np.exp(x - x.max(0))


def chain(x, a, b):
    return (x @ a) @ b


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("function", "shapes", "mesh"),
    [
        (layer, [(4096, 64), (64, 256)], Mesh(m=4)),
        (layer, [(8, 8192), (8192, 12)], Mesh(m=3)),
        (two_readers, [(2048, 128)], Mesh(m=2)),
        slow(shifted, [(4096, 64)], Mesh(m=4)),
        slow(chain, [(256, 512), (512, 64), (64, 1024)], Mesh(m=4)),
        slow(np.matmul, [(512, 256), (256, 1024)], Mesh(a=2, b=4)),
        slow(np.matmul, [(16, 8192), (8192, 64)], Mesh(a=4, b=2)),
    ],
)
def test_the_search_matches_exhaustive_enumeration(function, shapes, mesh):
    args = [np.zeros(shape, np.float32) for shape in shapes]
    plans = set(every_plan(axloom.plan(function, *args, mesh=mesh)._partition))
    fastest, frontier = math.inf, []
    for seconds, memory in sorted(plans, key=lambda plan: plan[::-1]):
        if seconds < fastest - 1e-9:
            fastest = seconds
            frontier.append((seconds, memory))
    for seconds, memory in (*frontier, (fastest, None)):
        found = axloom.plan(function, *args, mesh=mesh, shardings="auto", memory=memory).predicted
        assert found.seconds == pytest.approx(seconds, abs=2e-9)
        assert found.memory <= (memory or math.inf)
    least = frontier[0][1]
    with pytest.raises(ShardingError, match=f"The least that does is memory={least:_}"):
        axloom.plan(function, *args, mesh=mesh, shardings="auto", memory=least - 1)


@pytest.mark.parametrize("largest_table", [9, 1000])
@pytest.mark.parametrize("seed", range(4))
def test_the_solver_finds_the_least_total(seed, largest_table, monkeypatch):
    monkeypatch.setattr(costs, "LARGEST_SEARCH_TABLE", largest_table)
    rng = np.random.default_rng(seed)
    sizes, pairs = [3, 2, 3, 1, 3, 3], list(itertools.permutations(range(6), 2))[seed::2]
    terms = [((a, b), rng.random((sizes[a], sizes[b]))) for a, b in pairs]
    order, start = elimination_order(6, pairs), [0] * 6
    totals = sorted(total(terms, each) for each in itertools.product(*map(range, sizes)))
    solver, ceiling = Solver(sizes, terms, order), (totals[9] + totals[10]) / 2
    assert solver.is_exact == (largest_table == 1000)
    below = sorted(total(terms, each) for each in solver.solutions(lambda: ceiling, 10_000))
    assert below == totals[:10]
    reached = total(terms, improved(sizes, terms, order, start))
    assert reached == totals[0] if solver.is_exact else reached <= total(terms, start)
