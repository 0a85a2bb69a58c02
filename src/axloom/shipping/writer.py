"""From traces to a file: their interfaces, their graphs, and the weights that they share."""

from __future__ import annotations

import copy
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from axloom.errors import ExportError, ModelFileError
from axloom.ir.index import Atom, Index, Symbol, is_nonnegative, terms_of
from axloom.progress import step
from axloom.shipping import container
from axloom.shipping.container import Contents, Weight, compact_json
from axloom.shipping.encoding import encode, flat_nodes
from axloom.shipping.examples import ExampleCall, ExportTrace, Frontend, TraceRequest
from axloom.shipping.formulas import Formula, formula_of
from axloom.shipping.interface import Interface
from axloom.shipping.small_weights import Rounder
from axloom.shipping.source import ModelFile
from axloom.shipping.trees import holds_complex, is_complex
from axloom.shipping.vocabulary import DTYPE_NAMES, earliest_version


def require_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise ExportError(f"cannot write {path}: {problem}")
    if path.exists() and not path.is_file():
        raise ExportError(f"cannot write {path}: it is not a regular file")


def interface_of(call: ExampleCall, frontend: Frontend) -> dict[str, Any]:
    """An entry point as the file has it, so far without its variants."""
    inputs = [
        {
            "name": name,
            "dtype": DTYPE_NAMES[frontend.dtype_of(name, value)],
            "shape": (*shape, 2) if is_complex(value) else shape,
        }
        for name, value, shape in call.examples
    ]
    return {"parameters": call.parameters, "inputs": inputs}


def variant_of(traced: ExportTrace, request: TraceRequest) -> dict[str, Any]:
    ranges, conditions = _ranges(request, traced.conditions)
    return {"sizes": ranges, "conditions": conditions, "results": traced.results}


class FileWriter:
    def __init__(self, precision: str, input_names: Sequence[str]) -> None:
        self._precision, self._rounder = precision, Rounder(precision)
        self._weights = _Weights(input_names)

    def draft(self) -> FileWriter:
        """A writer whose weights stay out of this one's file."""
        other = copy.copy(self)
        other._weights = self._weights.copy()
        return other

    def encoded(self, traced: ExportTrace, request: TraceRequest) -> str:
        """The graph, rounded. The weights that it reads join the file."""
        traced = traced if self._precision == "float32" else self._rounder.rounded(traced)
        graph, nodes = traced.graph, flat_nodes(traced.graph)
        read = {*graph.outputs, *(tensor for node in nodes for tensor in node.inputs)}
        names = {tensor: request.examples[k].name for tensor, k in traced.arguments.items()}
        names |= {t: self._weights.add(*named) for t, named in traced.weights.items() if t in read}
        sizes = {symbol: _formula(index) for symbol, index in traced.sizes.items()}
        return compact_json(encode(graph, nodes, names, sizes, traced.layers))

    def write(
        self,
        path: Path,
        interface: dict[str, Any],
        graphs: Sequence[str],
        documents: Mapping[str, str],
    ) -> Interface:
        if self._precision != "float32":
            interface = {**interface, "precision": self._precision}
        trees = [each["value"] for each in interface["parameters"]]
        trees += (each["results"] for each in interface["variants"])
        is_new = documents or any(map(holds_complex, trees))
        version = 2 if is_new else earliest_version(interface, map(json.loads, graphs))
        step(f"writing {path}")
        contents = Contents(
            compact_json(interface), graphs, self._weights.named, version, documents
        )
        try:
            return container.write(path, contents, lambda made: ModelFile(made).check_all())
        except ModelFileError as error:
            raise ExportError(f"the model is beyond what a file can hold: {error}") from None


def _ranges(
    request: TraceRequest, conditions: Mapping[tuple[str, Index], str]
) -> tuple[dict[str, dict[str, int]], list[tuple[str, Formula]]]:
    """The least and greatest value of each size, and the conditions that are not just those."""
    least = {**request.sizes, **{n: symbol.minimum or 1 for n, symbol in request.symbols.items()}}
    most = {**request.sizes, **dict.fromkeys(request.symbols, math.inf)}
    others = []
    for (test, index), place in conditions.items():
        terms = dict(terms_of(index))
        offset = terms.pop((), 0)
        match list(terms.items()):
            case [((Symbol(name=name),), slope)] if test != "!=":
                if test == "==" or slope > 0:
                    least[name] = max(least[name], -(offset // slope))
                if test == "==" or slope < 0:
                    most[name] = min(most[name], -offset // slope)
                if least[name] == most[name]:
                    raise ExportError(
                        f"the size {name!r} cannot be free: the code is only traced right for "
                        f"{least[name]}.{place}\nLeave it out of `dynamic`, or change that code. "
                        "In PyTorch, len(x) fixes a size, and x.shape[0] does not."
                    )
            case [_, *_] if not is_nonnegative(index - (test != ">=")) or test == "==":
                others.append((test, _formula(index)))
    ranges = {
        name: {"min": least[name], "example": example}
        | ({"max": int(most[name])} if most[name] < 2**56 else {})
        for name, example in request.sizes.items()
    }
    return ranges, others


def _formula(index: Index) -> Formula:
    def name(atom: Atom) -> str:
        assert isinstance(atom, Symbol)
        return atom.name

    return formula_of(index, name)


class _Weights:
    """The weights of every trace. Equal ones, as when weights are tied, are stored once."""

    def __init__(self, taken: Sequence[str]) -> None:
        self.named: dict[str, Weight] = {}
        self._taken = {*taken, "__metadata__"}
        self._by_contents: dict[str, str] = {}

    def copy(self) -> _Weights:
        made = _Weights(list(self._taken))
        made._by_contents = self._by_contents.copy()
        return made

    def add(self, wanted: str, weight: Weight) -> str:
        if (key := weight.fingerprint) not in self._by_contents:
            wanted = wanted if wanted.isprintable() else ascii(wanted)
            names = itertools.chain([wanted], (f"{wanted}#{k}" for k in itertools.count(2)))
            self._by_contents[key] = name = next(n for n in names if n not in self._taken)
            self._taken.add(name)
            self.named[name] = weight
        return self._by_contents[key]
