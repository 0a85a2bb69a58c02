"""Export under a precision: a trace's weights are rounded now, and only the small ones are stored.

    qw, sw = round(w)              stored:  qw, sw
    y = layer(x, qw, sw)    =>     graph:   y = layer(x, qw, sw)

The rewrite is the one that `torch.compile` makes, up to the point where the target matters. The
loader does the rest for its own CPU.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from axloom import pipeline
from axloom.compiler.precision.rounding import round_layers
from axloom.compiler.precision.tables import round_tables
from axloom.compiler.simplify.canonical import canonicalize
from axloom.compiler.simplify.constants import weights_behind
from axloom.compiler.simplify.integers import multiply_as_integers
from axloom.ir.builder import copy_into
from axloom.ir.expr import Tensor, example_bytes
from axloom.ir.graph import Graph, graph_computing
from axloom.ir.index import dense_strides
from axloom.options import Options
from axloom.progress import step
from axloom.shipping.container import Weight
from axloom.shipping.encoding import flat_nodes
from axloom.shipping.examples import ExportTrace
from axloom.shipping.host import ModelHost
from axloom.shipping.planning import meanings_of
from axloom.shipping.weights import Meaning


class Rounder:
    """Rounds the traces of one export. What several of them need is computed once."""

    def __init__(self, precision: str) -> None:
        self._precision = precision
        self._computed: dict[Meaning, Weight] = {}

    def rounded(self, traced: ExportTrace) -> ExportTrace:
        step(f"rounding the weights to {self._precision}")
        nodes, given = tuple(flat_nodes(traced.graph)), traced.weights
        graph = canonicalize(replace(traced.graph, nodes=nodes, weights=frozenset(given)))
        rounded = round_layers(multiply_as_integers(graph), self._precision)
        rounded = round_tables(rounded, self._precision)
        graph, sources = rounded.graph, weights_behind(rounded.graph)

        def name(source: Tensor, role: str) -> str:
            """A weight that is computed from several is named after the largest."""
            largest = max((t for t in given if t in sources[source]), key=example_bytes)
            return f"{given[largest][0]}.{role}"

        values = self._values(graph, list(rounded.weights), {t: w for t, (_, w) in given.items()})
        small = {t: (name(*rounded.weights[t]), v) for t, v in zip(rounded.weights, values)}
        # The checks that `canonicalize` has added are no results of the model.
        outputs = traced.graph.outputs
        graph = replace(graph, nodes=tuple(rounded.nodes_after_rounding), outputs=outputs)
        return replace(traced, graph=graph, weights={**given, **small}, layers=rounded.layers)

    def _values(
        self, graph: Graph, wanted: list[Tensor], given: Mapping[Tensor, Weight]
    ) -> list[Weight]:
        whole = graph_computing(wanted, graph.nodes)
        meanings = meanings_of(whole, {t: given[t].fingerprint for t in whole.inputs})
        if missing := {m: t for m, t in zip(meanings, wanted) if m not in self._computed}:
            part = graph_computing(list(missing.values()), graph.nodes)
            run = pipeline.compile_graph(_in_memory(part), Options(), ModelHost().for_constants())
            arrays = run([np.require(given[t].array, None, ["C", "A"]) for t in part.inputs])
            for (meaning, tensor), array in zip(missing.items(), arrays):
                self._computed[meaning] = Weight(tensor.dtype, array)
        return [self._computed[meaning] for meaning in meanings]


def _in_memory(graph: Graph) -> Graph:
    """With row-major inputs and outputs, as a file holds them."""
    inputs, outputs = (
        {tensor: replace(tensor, strides=dense_strides(tensor.shape)) for tensor in tensors}
        for tensors in (graph.inputs, graph.outputs)
    )
    copies = (copy_into(copy, tensor) for tensor, copy in outputs.items())
    nodes = (*(node.reading(inputs) for node in graph.nodes), *copies)
    return Graph((), tuple(inputs.values()), nodes, tuple(outputs.values()))
