"""Export: trace a call, once for each set of sizes that may be 1, and write the file.

Both frameworks treat a size of 1 specially, as in broadcasting and `squeeze`, and trace a free size
as 2 or more. So only a trace at 1 says what the code does there.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from axloom.errors import ExportError, ModelFileError
from axloom.ir.dtype import DType
from axloom.ir.index import Atom, Index, Symbol, is_nonnegative, terms_of
from axloom.progress import step
from axloom.shipping import container
from axloom.shipping.container import Contents, Weight, compact_json
from axloom.shipping.encoding import encode, flat_nodes
from axloom.shipping.examples import ExampleCall, ExportTrace, TraceRequest
from axloom.shipping.formulas import Formula, formula_of
from axloom.shipping.interface import Interface
from axloom.shipping.small_weights import Rounder
from axloom.shipping.source import ModelFile
from axloom.shipping.trees import holds_complex, is_complex
from axloom.shipping.vocabulary import DTYPE_NAMES, earliest_version

_MOST_SIZES_OF_ONE = 4


class Frontend(Protocol):
    def is_array(self, value: Any) -> bool: ...

    def dtype_of(self, name: str, example: Any) -> DType: ...

    def trace(self, request: TraceRequest) -> ExportTrace: ...


def export(
    frontend: Frontend,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic: Any,
    path: Path,
    precision: str,
    documents: Mapping[str, str] | None = None,
) -> Interface:
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise ExportError(f"cannot write {path}: {problem}")
    if path.exists() and not path.is_file():
        raise ExportError(f"cannot write {path}: it is not a regular file")
    function = getattr(function, "_orig_mod", function)  # `torch.compile` hides a module's names.
    call = ExampleCall(function, args, kwargs, dynamic, frontend.is_array)
    inputs = [
        {
            "name": name,
            "dtype": DTYPE_NAMES[frontend.dtype_of(name, value)],
            "shape": (*shape, 2) if is_complex(value) else shape,
        }
        for name, value, shape in call.examples
    ]
    weights, rounder = _Weights([each.name for each in call.examples]), Rounder(precision)

    def trace(request: TraceRequest) -> ExportTrace:
        traced = frontend.trace(request)
        return traced if precision == "float32" else rounder.rounded(traced)

    def variant(ones: Sequence[str]) -> tuple[dict[str, Any], str]:
        step("tracing" + (f" with {' = '.join(ones)} = 1" if ones else ""))
        request = call.request(ones)
        return _encoded(trace(request), request, weights)

    made = [variant(())]
    if own := tuple(name for name, size in call.sizes.items() if size == 1):
        made.append(variant(own))
    for ones in _sets_of_ones(made[0][0]["sizes"]):
        if ones != own:
            with contextlib.suppress(ExportError):  # A call with those sizes is then refused.
                made.append(variant(ones))
    variants, graphs = zip(*made)
    interface: dict[str, object]
    interface = {"parameters": call.parameters, "inputs": inputs, "variants": variants}
    if (other := call.in_another_order()) and not _traces_to(made[0], trace, other, weights):
        interface["ordered"] = call.further_keywords
    if precision != "float32":
        interface["precision"] = precision
    trees: list[Any] = [
        *(each["value"] for each in call.parameters),
        *(each["results"] for each in variants),
    ]
    has_complex = any(map(holds_complex, trees))
    is_new = has_complex or documents
    version = 2 if is_new else earliest_version(interface, map(json.loads, graphs))
    step(f"writing {path}")
    try:
        contents = Contents(
            compact_json(interface), graphs, weights.named, version, documents or {}
        )
        return container.write(path, contents, ModelFile).interface
    except ModelFileError as error:
        raise ExportError(f"the model is beyond what a file can hold: {error}") from None


def _traces_to(
    variant: tuple[dict[str, Any], str],
    trace: Callable[[TraceRequest], ExportTrace],
    call: ExampleCall,
    weights: _Weights,
) -> bool:
    """Whether `call` gives the same graph. `weights` is copied, so that it gains no entry."""
    request, weights = call.request(()), weights.copy()
    with contextlib.suppress(ExportError):
        return _encoded(trace(request), request, weights) == variant
    return False


def _sets_of_ones(sizes: Mapping[str, Mapping[str, int]]) -> Iterator[tuple[str, ...]]:
    names = [name for name, size in sizes.items() if size["min"] == 2][:_MOST_SIZES_OF_ONE]
    for count in range(len(names)):
        yield from itertools.combinations(names, count + 1)


def _encoded(
    traced: ExportTrace, request: TraceRequest, weights: _Weights
) -> tuple[dict[str, Any], str]:
    graph, nodes = traced.graph, flat_nodes(traced.graph)
    read = {*graph.outputs, *(tensor for node in nodes for tensor in node.inputs)}
    names = {tensor: request.examples[k].name for tensor, k in traced.arguments.items()}
    names |= {t: weights.add(*named) for t, named in traced.weights.items() if t in read}
    sizes = {symbol: _formula(index) for symbol, index in traced.sizes.items()}
    ranges, conditions = _ranges(request, traced.conditions)
    variant = {"sizes": ranges, "conditions": conditions, "results": traced.results}
    return variant, compact_json(encode(graph, nodes, names, sizes, traced.layers))


def _ranges(
    request: TraceRequest, conditions: Mapping[tuple[str, Index], str]
) -> tuple[dict[str, dict[str, int]], list[tuple[str, Formula]]]:
    """The least and greatest value of each size, and the conditions that are not just those."""
    least = {name: 2 if name in request.symbols else 1 for name in request.sizes}
    most = {name: math.inf if name in request.symbols else 1 for name in request.sizes}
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
