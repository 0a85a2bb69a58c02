"""Compiling a decoded graph, and finding what it requires of a call's sizes and of the weights."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace

from axloom import pipeline
from axloom.compiler.contraction.sharing import unpacking
from axloom.hardware import Target
from axloom.ir import codec
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import Compute, Graph
from axloom.ir.kernel import clusters_in
from axloom.ir.printer import Printer
from axloom.options import Options
from axloom.shipping.decoding import Decoded, size_conditions
from axloom.shipping.fields import expect, fits_64_bits
from axloom.shipping.unrolling import Unroller
from axloom.shipping.weights import Compiled, Meaning


def compile_decoded(decoded: Decoded, target: Target) -> Compiled:
    """It raises `EntangledError` if the graph's layers must be compiled one by one after all."""
    graph, options = decoded.graph, Options(precision=decoded.precision)
    clustering = pipeline.fuse(graph, options, target)
    constants = clustering.constants or Graph((), (), (), ())
    once = pipeline.fuse(replace(constants, sections=graph.sections), Options(), target)
    clusters = clusters_in((*clustering.steps, *once.steps))
    # Fusion has put indices inside each other, so their magnitudes are found again.
    conditions = size_conditions(graph.symbols, [node for c in clusters for node in c.all_nodes])
    planned = tuple(symbol.hint for symbol in graph.symbols)
    expect(fits_64_bits(conditions, planned), "its indices do not fit in 64 bits")
    program = pipeline.generate(graph, clustering, options, target, fused_constants=once)
    program = replace(program, call=replace(program.call, conditions=conditions))
    names = dict(zip(graph.inputs, decoded.input_names))
    meanings = dict(zip(constants.outputs, meanings_of(constants, names)))
    inverses = _inverses(clustering.places, meanings, graph)
    if decoded.rolled.repeats:
        unroller = Unroller(decoded.rolled, {name: tensor for tensor, name in names.items()})
        program, meanings = unroller.unrolled(program), unroller.meanings(meanings)
        names = {tensor: name for name, tensor in unroller.inputs.items()}
    call, count = program.call, decoded.argument_count
    weights = {tensor: names[tensor] for tensor in call.inputs[count:]}
    read = {tensor for step in call.steps for tensor in step.buffers}
    state = (*(tensor for tensor in weights if tensor in read), *call.state)
    call = replace(call, inputs=call.inputs[:count], state=state)
    return Compiled(replace(program, call=call), weights, meanings, inverses)


def meanings_of(constants: Graph, names: Mapping[Tensor, str]) -> list[Meaning]:
    """Those of the outputs. `names` has the weights."""
    meanings = {t: Meaning(f"{t.dtype}{t.shape}{t.layout}", (names[t],)) for t in constants.inputs}
    for node in constants.nodes:
        assert isinstance(node, Compute)
        printer, inputs = Printer(anonymous=True), [meanings[tensor] for tensor in node.inputs]
        weights = tuple(dict.fromkeys(name for each in inputs for name in each.weights))
        read = [
            (printer.name(tensor), each.formula, list(map(weights.index, each.weights)))
            for tensor, each in zip(node.inputs, inputs)
        ]
        digest = hashlib.sha256(repr((read, printer.node(node))).encode()).hexdigest()
        meanings.update((t, Meaning(f"{digest} {k}", weights)) for k, t in enumerate(node.results))
    return [meanings[tensor] for tensor in constants.outputs]


def _inverses(
    places: Mapping[Read, Read], meanings: Mapping[Tensor, Meaning], graph: Graph
) -> dict[str, str]:
    """See `Compiled.inverses`."""
    inverses = {}
    for read, place in places.items():
        meaning = meanings.get(place.tensor.storage)
        is_new = meaning and meaning.formula not in inverses and read.tensor in graph.weights
        if meaning and is_new and (inverse := unpacking(read, place)):
            inverses[meaning.formula] = codec.dumps(inverse).decode()
    return inverses
