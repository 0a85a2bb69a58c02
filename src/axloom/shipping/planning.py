"""Compiling a decoded graph, and finding what it requires of a call's sizes."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace

from axloom import pipeline
from axloom.hardware import Target
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Graph
from axloom.ir.kernel import clusters_in
from axloom.ir.printer import Printer
from axloom.options import Options
from axloom.runtime.program import Program
from axloom.shipping.decoding import Decoded, size_conditions
from axloom.shipping.fields import expect, fits_64_bits


def compile_decoded(decoded: Decoded, target: Target) -> tuple[Program, list[str], list[str]]:
    """The program, the names of its inputs, and a digest of the meaning of each state buffer."""
    graph, options = decoded.graph, Options(precision=decoded.precision)
    clustering = pipeline.fuse(graph, options, target)
    constants = clustering.constants or Graph((), (), (), ())
    once = pipeline.fuse(constants, Options(), target)
    clusters = clusters_in((*clustering.steps, *once.steps))
    # Fusion has put indices inside each other, so their magnitudes are found again.
    conditions = size_conditions(graph.symbols, [node for c in clusters for node in c.all_nodes])
    planned = tuple(symbol.hint for symbol in graph.symbols)
    expect(fits_64_bits(conditions, planned), "its indices do not fit in 64 bits")
    program = pipeline.generate(graph, clustering, options, target, fused_constants=once)
    program = replace(program, call=replace(program.call, conditions=conditions))
    names = dict(zip(graph.inputs, decoded.input_names))
    return program, decoded.input_names, meanings_of(constants, names)


def meanings_of(constants: Graph, names: Mapping[Tensor, str]) -> list[str]:
    """Equal for outputs with equal contents, so that a model's graphs share what they compute."""
    meanings = {tensor: f"weight {name}" for tensor, name in names.items()}
    for node in constants.nodes:
        assert isinstance(node, Compute)
        printer = Printer(anonymous=True)
        read = [(printer.name(tensor), meanings[tensor]) for tensor in node.inputs]
        digest = hashlib.sha256(repr((read, printer.node(node))).encode()).hexdigest()
        meanings.update((result, f"{digest} {k}") for k, result in enumerate(node.results))
    return [meanings[tensor] for tensor in constants.outputs]
