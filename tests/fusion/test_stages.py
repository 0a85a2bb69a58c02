import itertools
import random
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from fusion_harness import arrays, checked, explained, nests, patterns_after

import axloom
from axloom.compiler.fusion.patterns import PatternGraph
from axloom.compiler.fusion.stages import Matcher, both, either
from axloom.targets.cpu import passes as cpu

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import large_graphs

(X,) = arrays((512, 512))


def test_matchers_compose():
    even, small = Matcher(lambda _, n: n % 2 == 0), Matcher(lambda _, n: n < 2)

    def matched(matcher, subjects=range(4)):
        return [subject for subject in subjects if matcher.matches(None, subject)]

    assert matched(even & small) == [0]
    assert matched(even | small) == [0, 1, 2]
    assert matched(~even & ~small) == [3]
    assert matched(both(even), [(0, 1), (0, 2), (1, 3)]) == [(0, 2)]
    assert matched(either(even), [(0, 1), (0, 2), (1, 3)]) == [(0, 1), (0, 2)]


def test_the_dump_has_every_stage_in_order_and_repeats():
    def fn(x):
        return (x - x.mean(0)).T @ x

    dump = explained(fn, X).dump()
    stages = [line[3:].split(":")[0] for line in dump.splitlines() if line.startswith("==")]
    assert stages == [
        *("start", "sink", "split", "lift", "grow", "contraction epilogue", "tree epilogue"),
        *("scan epilogue", "anchor", "recompute", "anchor again", "sort", "tile", "stencil"),
        "horizontal",
        *("sibling contractions", "launch"),
    ]
    assert "\nrefused #" in dump
    assert dump == explained(fn, X).dump()


def test_the_dump_shows_neighbours_loops_and_routes():
    start = explained(lambda x: np.exp(x.T).sum(1), X[:, :64]).dump().split("\n==")[0]
    assert start.splitlines()[1:] == [
        "#0 trivial: exp",
        "  reads none; read by #1",
        "  loop (s0 < 64, s1 < 512)",
        "  t2[s0, s1] <- x0[s1, s0]",
        "#1 reduce, output: sum",
        "  reads #0; read by none",
        "  loop (s0 < 64)",
        "  t4[s0] <- t2[s0, r0]",
    ]


def test_reductions_become_a_tree_and_then_take_their_epilogue():
    def fn(x):
        return np.sqrt(((x + 1) * (x * x).sum(1, keepdims=True)).max(1))

    report = checked(fn, X)
    assert patterns_after(report, "sink") == [
        "reduce: multiply, sum",
        "reduce: add, multiply, max",
        "trivial, output: sqrt",
    ]
    assert [p.split(":")[0] for p in patterns_after(report, "lift")[:2]] == ["tree", "tree"]
    assert patterns_after(report, "grow")[0] == "tree: multiply, sum, add, max"
    assert patterns_after(report, "tree epilogue") == [
        "tree+trivial, output: multiply, sum, add, max, sqrt"
    ]


def test_a_costly_map_is_not_repeated_beneath_a_broadcast():
    report = checked(lambda x, row: x * np.exp(row), *arrays((512, 512), (512,)))
    assert patterns_after(report, "launch") == ["trivial: exp", "trivial, output: multiply"]


def test_a_map_that_joins_no_reader_is_recomputed_only_if_that_is_cheap():
    def symmetric(function):
        return checked(lambda x: (y := function(x)) + y.T, X)

    cheap = symmetric(lambda x: x * x * 2 + 1)
    assert len(patterns_after(cheap, "anchor")) == 2
    assert len(patterns_after(cheap, "recompute")) == 1
    assert len(symmetric(lambda x: np.sin(np.exp(x))).kernels) == 2


def test_every_connecting_value_must_tie_a_shared_loop():
    report = checked(lambda x: (y := np.tanh(np.sin(x))) + y.T, X)
    assert "at positions that other threads compute" in report.boundaries[0].reason


def test_the_merge_that_saves_most_comes_first():
    """With room for two operations, the sum joins the larger of its producers."""

    def fn(x, y):
        small, large = np.tanh(y), np.exp(x)
        return small, large, (large * small).sum(1)

    x, y = arrays((512, 512), (512, 1))
    report = explained(fn, x, y, most_operations=2)
    assert "anchor, output: exp, multiply, sum" in patterns_after(report, "anchor")


def test_no_merge_closes_a_cycle():
    report = checked(lambda x: (y := np.tanh(np.sin(x))) + axloom.barrier(y.cumsum(1)), X)
    assert [kernel.operations for kernel in report.kernels] == [
        ("sin", "tanh"),
        ("cumsum",),
        ("add",),
    ]
    assert any("another kernel must run" in boundary.reason for boundary in report.boundaries)


@pytest.mark.parametrize("seed", range(10))
def test_the_cycle_guard_agrees_with_a_full_search_and_keeps_the_order(seed):
    rng = random.Random(seed)
    ops, values = large_graphs.Square(), []
    for _ in range(40):
        values.append(ops.times(*rng.choices([ops.x, ops.x, *values], k=2)))
    graph = PatternGraph(ops.build.finish([]))

    def descendants(starts):
        found = list(starts)
        for number in found:
            found += graph.consumers[number].difference(found)
        return found

    outcomes = set()
    for _ in range(60):
        first, second = sorted(rng.sample(graph.in_order(), 2), key=graph.rank.get)
        placement = graph.placement(first, second)
        assert (placement is None) == (second in descendants(graph.consumers[first] - {second}))
        outcomes.add(placement is None)
        if placement and len(graph.patterns) > 2:
            graph.merge(first, second, graph.patterns[first], placement)
        assert len(set(graph.rank.values())) == len(graph.patterns)
        assert all(
            graph.rank[p] < graph.rank[c] for p in graph.patterns for c in graph.consumers[p]
        )
    assert outcomes == {True, False}


@pytest.mark.parametrize(("most", "expected"), [(383, [12]), (8, [4, 4, 4])])
def test_a_kernel_stays_within_the_targets_operands(most, expected):
    parts = arrays(*[(100 + n,) for n in range(12)])
    report = checked(lambda *parts: [np.exp(p) for p in parts], *parts, most_operands=most)
    assert nests(report) == expected


def test_escaping_intermediates_count_toward_the_cap():
    def fn(x):
        return list(itertools.accumulate(range(6), lambda y, _: np.sin(y), initial=x))[1:]

    assert nests(checked(fn, X)) == [1]
    report = checked(fn, X, most_operands=4)
    assert len(report.kernels) == 2
    assert "too many operands" in report.boundaries[0].reason


@pytest.mark.parametrize("shape", large_graphs.SHAPES)
@pytest.mark.slow_when(shape=["chain", "layers", "long_edges"])
def test_clustering_makes_calls_in_proportion_to_the_graph(shape):
    def calls(operations):
        graph, counter = large_graphs.large_graph(shape, operations), itertools.count()
        sys.setprofile(lambda *_: next(counter))
        try:
            large_graphs.cluster(graph)
        finally:
            sys.setprofile(None)
        return next(counter)

    assert calls(1200) < 6 * calls(300)


def overwritten_scatter(x):
    marks = np.zeros(8, int)
    marks[[0, 1]] = 1
    marks[1:] = -1
    return marks[1:] + x[0, 0]


@pytest.mark.parametrize(
    "fn",
    [
        overwritten_scatter,
        lambda x: np.concatenate([x @ x, x + 1])[512:] * 2,
        lambda x: np.concatenate([np.sin(np.exp(x)).cumsum(0), x])[513:] * 2,
    ],
)
def test_what_a_substitution_leaves_unread_is_dropped(fn):
    assert nests(checked(fn, X)) == [1]


def test_recomputing_never_makes_a_contraction_inside_a_group():
    def fn(a, b):
        products = a[:, None, :] * b
        sums = products.sum(2)
        return sums - sums.max(0), products.max(0), sums

    checked(fn, *arrays((64, 64), (64, 64)))


def test_a_long_chain_is_cut_into_loop_nests_that_share_their_code():
    def fn(x):
        for _ in range(600):
            x = np.sin(x) + 1
        return x

    with mock.patch.object(cpu, "_key", wraps=cpu._key) as generated:
        assert len(explained(fn, X).kernels) > 8
    assert len({call.args[0].signature[0] for call in generated.call_args_list}) <= 4


@pytest.mark.parametrize(
    "rest",
    [lambda y: np.pad(y[:-1], 1), lambda y: np.repeat(y[:50], 2), lambda y: np.roll(y[:-1], 1)],
)
def test_fusion_skips_no_index_check(rest):
    picks = np.arange(100)
    picks[-1] = 1000
    with pytest.raises(IndexError):
        axloom.jit(lambda x, picks: rest(x[picks]), strict=True)(np.ones(100), picks)


def test_a_costly_map_stays_out_of_a_serial_scan():
    report = checked(lambda x: np.exp(np.sin(x)).cumsum(), X)
    assert [kernel.operations for kernel in report.kernels] == [("sin", "exp"), ("cumsum",)]


def test_the_parts_of_a_concatenation_are_computed_in_place():
    (kernel,) = checked(lambda x: np.concatenate([np.exp(x), np.sin(x), np.tanh(x)]), X).kernels
    assert kernel.bytes_written == 3 * X.nbytes


def test_a_wide_concatenation_is_made_in_groups():
    with mock.patch.object(cpu, "_key", wraps=cpu._key) as generated:
        checked(lambda *parts: np.stack(parts) * 2, *arrays(*[(8,)] * 400))
    assert max(len(call.args[0].arguments) for call in generated.call_args_list) <= 383
