"""Compile a decoded graph, and write down the plan so that `plans` can run it with no compiler."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import astuple
from typing import Any

from axloom import pipeline
from axloom.compiler.fusion.clustering import Clustering
from axloom.errors import ModelFileError
from axloom.hardware import Target
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Graph
from axloom.ir.index import Index
from axloom.ir.kernel import Cluster, Kernel, clusters_in
from axloom.ir.printer import Printer
from axloom.options import Options
from axloom.runtime.cpu.code import KernelCode
from axloom.shipping.decoding import Decoded
from axloom.shipping.formulas import formula_of
from axloom.shipping.requirements import Requirements
from axloom.shipping.vocabulary import DTYPE_NAMES
from axloom.targets.cpu.passes import code_for


def write_plan(decoded: Decoded, target: Target, code: dict[Cluster, KernelCode]) -> bytes:
    """The kernels are added to `code`, since they are unloaded once nothing holds them."""
    graph, names, options = decoded.graph, decoded.size_names, Options()
    steps = pipeline.fuse(graph, options, target)
    constants = steps.constants or Graph((), (), (), ())
    once = pipeline.fuse(constants, options, target)
    # Fusion has put indices inside each other, so their magnitudes are taken anew.
    clusters = clusters_in((*steps.steps, *once.steps))
    requirements = Requirements.of((n for c in clusters for n in c.all_nodes), (), names)
    if not requirements.fits_64_bits({name: symbol.hint for symbol, name in names.items()}):
        raise ModelFileError("its indices do not fit in 64 bits")
    code.update(code_for(clusters, options, target))
    inputs = dict(zip(graph.inputs, decoded.input_names))
    writer = _Writer(names, code)
    plan = {
        "requirements": astuple(requirements),
        "input_names": decoded.input_names,
        "once": writer.program(constants.inputs, once, constants.outputs),
        "once_inputs": [inputs[tensor] for tensor in constants.inputs],
        "once_meanings": _meanings(constants, inputs),
        "steps": writer.program((*graph.inputs, *constants.outputs), steps, graph.outputs),
    }
    return json.dumps(plan | writer.tables()).encode()


class _Writer:
    """Layers repeat, so sizes and lines of source are written once and then go by number."""

    def __init__(self, names: Mapping[Any, str], code: Mapping[Cluster, KernelCode]) -> None:
        self._names, self._code = names, code
        self._tensors: dict[Tensor, int] = {}
        self._sizes: dict[Index, int] = {}
        self._origins: dict[Any, int] = {}

    def program(
        self, inputs: tuple[Tensor, ...], steps: Clustering, outputs: tuple[Tensor, ...]
    ) -> dict[str, Any]:
        kernels = [
            [list(map(self._cluster, part)) for part in (kernel.independent, kernel.tail)]
            for kernel in _kernels(steps)
        ]
        return {"inputs": self._of(inputs), "kernels": kernels, "outputs": self._of(outputs)}

    def tables(self) -> dict[str, Any]:
        size = _numbering(self._sizes)
        tensors = [
            [DTYPE_NAMES[t.dtype], list(map(size, t.shape)), list(map(size, t.layout))]
            for t in self._tensors
        ]
        return {
            "tensors": tensors,
            "sizes": [formula_of(each, self._names.__getitem__) for each in self._sizes],
            "origins": list(map(astuple, self._origins)),
        }

    def _cluster(self, cluster: Cluster) -> dict[str, Any]:
        return {
            "code": self._code[cluster].key,
            "inputs": self._of(cluster.inputs),
            "outputs": self._of(cluster.outputs),
            "symbols": [self._names[symbol] for symbol in cluster.signature[1]],
            "work": _numbering(self._sizes)(cluster.work),
            "origins": list(map(_numbering(self._origins), cluster.origins)),
        }

    def _of(self, tensors: tuple[Tensor, ...]) -> list[int]:
        return [_numbering(self._tensors)(tensor.storage) for tensor in tensors]


def _numbering(numbers: dict[Any, int]) -> Callable[[Any], int]:
    return lambda item: numbers.setdefault(item, len(numbers))


def _kernels(steps: Clustering) -> list[Kernel]:
    return [step for step in steps.steps if isinstance(step, Kernel)]


def _meanings(constants: Graph, inputs: Mapping[Tensor, str]) -> list[str]:
    """Equal for outputs with equal contents, so that a model's plans share their packed weights."""
    meanings = {tensor: f"weight {name}" for tensor, name in inputs.items()}
    for node in constants.nodes:
        assert isinstance(node, Compute)
        printer = Printer(anonymous=True)
        read = [(printer.name(tensor), meanings[tensor]) for tensor in node.inputs]
        digest = hashlib.sha256(repr((read, printer.node(node))).encode()).hexdigest()
        meanings.update((result, f"{digest} {k}") for k, result in enumerate(node.results))
    return [meanings[tensor] for tensor in constants.outputs]
