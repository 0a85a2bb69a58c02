"""Nodes that hold regions."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from axloom.errors import InvalidIRError
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph, Origin, Region, all_nodes, live_nodes
from axloom.ir.index import Index, size_value
from axloom.ir.interpret import interpret
from axloom.ir.printer import format_graph
from axloom.ir.regions import RegionNode, Scheduled, expanded, unscheduled
from axloom.ir.rewrite import Copier
from axloom.ir.verify import verify_graph

F32 = DType.FLOAT32


@dataclass(frozen=True, eq=False)
class Repeat(RegionNode):
    """All that a loop with carried values has to define."""

    count: Index

    def connections(self):
        (body,) = self.regions
        return [(each, self.inputs) for each in (body.parameters, body.results, self.results)]

    def run(self, inputs, sizes, inner):
        for _ in range(size_value(self.count, sizes)):
            inputs = inner(self.regions[0], inputs, sizes)
        return inputs

    def copied(self, copier):
        return replace(super().copied(copier), count=copier.index(self.count))


def region(shape, define):
    build = GraphBuilder()
    x = build.input("p", shape, F32)
    result = define(build, x)
    return Region((x,), tuple(build.added_since(0)), (result,))


def doubled(build, x):
    return build.composite("double", lambda: [build.map(x.shape, lambda i: x[i] * 2)])[0]


def repeated(define, dtype=F32):
    build = GraphBuilder()
    n = build.symbol("n", 3)
    x, result = build.input("x", (n,), F32), Tensor("y", (n,), dtype, (1,))
    build.extend([Repeat((result,), (x,), (Origin("for"),), (region((n,), define),), n + 1)])
    return build.finish([result])


def test_a_new_kind_of_node_is_printed_verified_and_interpreted():
    graph = repeated(doubled)
    verify_graph(graph)
    assert interpret(graph, [np.ones(2, np.float32)], [2])[0].tolist() == [8, 8]
    assert format_graph(graph).splitlines()[1:-1] == [
        "y: float32[n] strides(1) = repeat for(x)",
        "  region (p):",
        "    t1: float32[n] = composite double(p)",
        "      region (p):",
        "        t1: float32[n] at (i0) = (p[i0] * 2)",
        "        yield t1",
        "    yield t1",
    ]
    with pytest.raises(InvalidIRError, match="y stands for x"):
        verify_graph(repeated(doubled, DType.INT32))


def test_a_region_reads_only_its_parameters():
    graph = repeated(doubled)
    (loop,), (x,) = graph.nodes, graph.inputs
    capturing = region(x.shape, lambda build, p: build.map(x.shape, lambda i: x[i] + p[i]))
    with pytest.raises(InvalidIRError, match="x is read before"):
        verify_graph(replace(graph, nodes=(replace(loop, regions=(capturing,)),)))


def test_rewrites_reach_into_regions():
    graph = repeated(doubled)
    flat = replace(graph, nodes=tuple(expanded(graph.nodes)))
    assert [type(node).__name__ for node in all_nodes(flat.nodes)] == ["Repeat", "Map"]
    whole = Region(graph.inputs, graph.nodes, graph.outputs)
    copy = whole.copied(Copier({}, {graph.symbols[0]: 2}))
    fixed = Graph((), copy.parameters, copy.nodes, copy.results)
    verify_graph(fixed)
    assert interpret(fixed, [np.ones(2, np.float32)])[0].tolist() == [8, 8]


def test_an_effect_inside_a_region_keeps_its_node():
    def printing(build, x):
        build.external([x], [], lambda values, sizes: [], "it prints")
        return x

    quiet, loud = repeated(doubled), repeated(printing)
    assert (live_nodes(quiet.nodes, []), quiet.externals) == ([], [])
    assert (len(live_nodes(loud.nodes, [])), len(loud.externals)) == (1, 1)


def test_a_scheduled_kernel_is_inlined_with_the_tensors_of_its_caller():
    graph = repeated(lambda build, x: build.map(x.shape, lambda i: x[i] + 1))
    (loop,) = graph.nodes
    kernel = Scheduled(loop.results, loop.inputs, loop.origins, loop.regions, ())
    (node,) = unscheduled([kernel])
    assert (node.inputs, node.results) == (graph.inputs, graph.outputs)
    verify_graph(replace(graph, nodes=(node,)))
