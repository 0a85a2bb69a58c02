"""Reads a graph from an exported file, and makes it safe to compile.

Nothing is taken on trust: each expression goes through its checked constructor, and each index
through `Confinement`. None of the file's names reaches the generated code.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from axloom.compiler.precision.rounding import LayerPrecision
from axloom.errors import ModelFileError
from axloom.ir.builder import copy_into
from axloom.ir.combiners import ARGMAX, ARGMIN, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Expr, Tensor, call, const, index_value, lookup, select, walk, when
from axloom.ir.graph import Compute, Graph, Map, Origin, Reduce, Scan, Scatter, Section, Sort
from axloom.ir.index import Index, Symbol, Var, dense_strides, hint
from axloom.ir.magnitudes import Magnitudes
from axloom.ir.verify import verify_graph
from axloom.ir.work import work_of
from axloom.runtime.program import SizeConditions
from axloom.shipping import fields
from axloom.shipping.confinement import Assumptions, Confinement
from axloom.shipping.fields import expect, inside
from axloom.shipping.formulas import IndexReader
from axloom.shipping.interface import CAPACITY, Form, Interface
from axloom.shipping.repeats import Rolled, with_repeats_rolled
from axloom.shipping.state import with_room_to_grow
from axloom.shipping.trees import SPECIAL_FLOATS
from axloom.shipping.vocabulary import COMBINERS, DTYPES, FUNCTIONS, PRECISION_NAMES
from axloom.shipping.weights import Layout

_KEYS = {
    "map": ("", ""),
    "reduce": ("over combine", ""),
    "scan": ("axis combine", ""),
    "sort": ("axis over", ""),
    "scatter": ("over at update", "combine"),
}
"""For each kind of operation, its required and optional keys, besides those that all share."""
_MOST_STEPS = 4096
_MOST_DEPTH = 200
_MOST_VALUES = 16
_FLOATS = {**SPECIAL_FLOATS, "-nan": math.copysign(math.nan, -1)}


@dataclass(frozen=True)
class Decoded:
    graph: Graph
    """Its inputs are the model's, then the weights that it reads."""
    input_names: list[str]
    conditions: SizeConditions
    """The graph is safe at the sizes that meet these."""
    precision: str
    layers: tuple[LayerPrecision, ...]
    """Only `explain` reads these."""
    rolled: Rolled
    """If the graph has one layer for many: its further inputs and outputs, and what they mean."""
    argument_count: int


def decode(
    source: str,
    weights: Mapping[str, Layout],
    interface: Interface,
    number: int,
    sizes: Mapping[str, int],
    form: Form,
) -> Decoded:
    """Graph `number`, whose JSON is `source`, to be planned for `sizes`."""
    entry, variant = interface.graphs[number]
    least = {name: size.least for name, size in variant.sizes.items()}
    symbols = {n: Symbol(f"s{k}", sizes[n], least.get(n, 1)) for k, n in enumerate(form.free)}
    named: dict[str, Index] = {name: symbols.get(name, sizes[name]) for name in variant.sizes}

    def decoded(body: Rolled) -> Decoded:
        reader = _GraphReader(weights, entry, named, body)
        for position, operation in enumerate(body.operations):
            with inside(f"operation {position}"):
                reader.add(operation)
        with inside("its outputs"):
            graph = replace(reader.finish(), symbols=tuple(symbols.values()), is_loaded=True)
        with inside("its layers"):
            layers = tuple(map(_layer, fields.items(top.get("layers", []))))
        if CAPACITY in symbols:
            graph = with_room_to_grow(graph, entry, symbols[CAPACITY])
        verify_graph(graph)
        names, nodes = list(reader.inputs), reader.nodes
        conditions = size_conditions(graph.symbols, nodes, tuple(reader.assumptions.sizes))
        conditions = replace(conditions, work=conditions.work + reader.repeated_work)
        graph = replace(graph, sections=_sections(body, dict(zip(names, graph.inputs))))
        precision, count = interface.precision, len(entry.inputs)
        return Decoded(graph, names, conditions, precision, layers, body, count)

    with inside(f"graph {number}"):
        top = fields.record(fields.parsed(source), "operations outputs", "layers")
        count, state = variant.result_count, [each.name for each in entry.state]
        with inside("its outputs"):
            outputs = fields.items(top["outputs"], count + len(state), count + len(state))
        results = [outputs[k] for k in (range(count) if form.results is None else form.results)]
        operations = fields.items(top["operations"])
        whole = Rolled.whole(operations, results, dict(zip(state, outputs[count:])))
        if form.is_rolled and (
            short := with_repeats_rolled(whole, _kinds(entry, weights), weights)
        ):
            # The whole graph gives the right place of an error, or may turn out to have none.
            with contextlib.suppress(ModelFileError), inside("its layers"):
                return decoded(short)
        return decoded(whole)


def _kinds(entry: Interface, weights: Mapping[str, Layout]) -> dict[str, object]:
    """Equal for the inputs that one layer's kernels can take in turn."""
    kinds: dict[str, object] = {name: str(layout) for name, layout in weights.items()}
    state = set(entry.state)
    for each in entry.inputs:
        has_room = entry.grows in each.shape and each not in state  # Its stand-in would have none.
        kinds[each.name] = each.name if has_room else each in state, each.dtype.label, each.shape
    return kinds


def _sections(rolled: Rolled, inputs: Mapping[str, Tensor]) -> tuple[Section, ...]:
    runs = [1, *(count for each in rolled.repeats for count in (each.count, 1))]
    own = (frozenset(inputs[name] for name in names) for names in rolled.sections)
    return tuple(map(Section, own, runs)) if rolled.repeats else ()


def size_conditions(
    symbols: tuple[Symbol, ...], nodes: Sequence[Compute], assumed: tuple[Index, ...] = ()
) -> SizeConditions:
    sizes = (size for n in nodes for size in (n.iterations, *(loop.extent for loop in n.loops)))
    indices = (index for n in nodes for expr in walk(n.expressions) for index in expr.indices)
    magnitudes = Magnitudes.of([*sizes, *indices])
    return SizeConditions(symbols, sum(map(work_of, nodes)), assumed, magnitudes)


class _GraphReader:
    def __init__(
        self,
        weights: Mapping[str, Layout],
        interface: Interface,
        sizes: dict[str, Index],
        rolled: Rolled,
    ) -> None:
        self.assumptions = Assumptions()
        self.sizes = IndexReader(sizes, self.assumptions.add)
        self.inputs: dict[str, Tensor] = {}
        self._weights, self._confinement = weights, Confinement(self.assumptions)
        self._rolled, self._frozen = rolled, set[Tensor]()
        self._computed: list[Tensor] = []
        self._operations: list[Compute] = []
        self.nodes: list[Compute] = []
        self._barriers: set[Tensor] = set()
        for each in interface.inputs:
            expect(each.name not in self._weights, f"{each.name} is an input and a weight")
            self._input(each.name, self.extents(list(each.shape)), each.dtype)

    @property
    def repeated_work(self) -> Index:
        """Of the layers that are left out."""
        return sum(
            (each.count - 1) * sum(work_of(self._operations[k]) for k in each.operations)
            for each in self._rolled.repeats
        )

    def tensor(self, reference: Any) -> Tensor:
        if type(reference) is int:
            expect(0 <= reference < len(self._computed), f"tensor {reference} is not yet computed")
            return self._computed[reference]
        if fields.typed(reference, str) not in self.inputs:
            like = self._rolled.stand_ins.get(reference, reference)
            if like in self._weights or like is reference:
                dtype, shape = fields.one_of(like, self._weights, "input or weight")
                self._frozen.add(self._input(reference, shape, dtype))
            else:
                self._input(reference, (other := self.tensor(like)).shape, other.dtype)
        return self.inputs[reference]

    def extents(self, formulas: Any) -> tuple[Index, ...]:
        """A symbolic extent must be at least 1, since no code is made for empty tensors."""
        extents = tuple(map(self.sizes, fields.items(formulas, 0, fields.MOST_AXES)))
        count: Index = 1
        for extent in extents:
            if extent != 0:
                self.assumptions.add(extent - 1)
                count = self.sizes.product(count, extent)
        expect(hint(count) <= fields.LARGEST, "a tensor is too large")
        return extents

    def add(self, value: Any) -> None:
        kind = fields.typed(value, dict).get("op")
        required, optional = fields.one_of(kind, _KEYS, "operation")
        given = fields.record(
            value, f"op shape steps values {required}", f"source barrier {optional}"
        )
        shape, over = self.extents(given["shape"]), self.extents(given.get("over", []))
        if kind != "sort":  # Its own loop takes the place of an axis.
            self.extents([*given["shape"], *given.get("over", [])])
        loops = tuple(Var(f"i{k}", extent) for k, extent in enumerate((*shape, *over)))
        steps = _Steps(self, loops, given["steps"])
        most = _MOST_VALUES if kind in ("reduce", "scan", "sort") else 1
        bodies = tuple(map(steps.step, fields.items(given["values"], 1, most)))
        first = len(self._computed)
        results = tuple(Tensor(f"t{first + k}", shape, b.dtype) for k, b in enumerate(bodies))
        origins = () if given.get("source") is None else (_origin(given["source"]),)
        common = results, loops[: len(shape)], bodies, origins
        combiner = _combiner(given["combine"], bodies) if "combine" in given else None
        node: Compute = Map(*common)
        if kind == "scatter":
            at = steps.indices(fields.items(given["at"], len(shape), len(shape)))
            node = Scatter(*common, loops[len(shape) :], at, steps.step(given["update"]), combiner)
        elif kind == "sort":
            axis = fields.integer(given["axis"], 0, len(shape) - 1)
            expect(len(over) == 1, f"a sort takes one loop, not {len(over)}")
            expect(hint(shape[axis]) <= hint(over[0]), "a sort takes more keys than a row has")
            self.assumptions.add(over[0] - shape[axis])
            self.extents([*given["shape"][:axis], *given["over"], *given["shape"][axis + 1 :]])
            node = Sort(*common, axis, loops[-1:])
        elif combiner and kind == "reduce":
            node = Reduce(*common, loops[len(shape) :], combiner)
        elif combiner:
            node = Scan(*common, fields.integer(given["axis"], 0, len(shape) - 1), combiner)
        self.nodes.append(self._confinement.confined(node))
        self._operations.append(self.nodes[-1])
        if fields.typed(given.get("barrier", False), bool):
            results = tuple(map(self._pinned, results))
            self._barriers.update(results)
        self._computed += results

    def finish(self) -> Graph:
        rolled = self._rolled
        outputs = tuple(self._pinned(self.tensor(each)) for each in rolled.outputs)
        state = {name: self._pinned(self.tensor(new)) for name, new in rolled.state.items()}
        given = (*(outputs[number] for number, _ in rolled.results), *state.values())
        expect(all(t.dtype is not DType.BFLOAT16 for t in given), "NumPy has no bfloat16")
        carried = {n: outputs[k] for r in rolled.repeats for n, (_, k) in r.carried.items()}
        for name, new in (state | carried).items():
            is_alike = (self.inputs[name].shape, self.inputs[name].dtype) == (new.shape, new.dtype)
            expect(is_alike, f"the new value of {name} has another shape or dtype")
        inputs, barriers = tuple(self.inputs.values()), frozenset(self._barriers)
        updates = tuple((self.inputs[name], new) for name, new in state.items())
        graph = Graph((), inputs, tuple(self.nodes), outputs, updates, barriers)
        return replace(graph, weights=frozenset(self._frozen))

    def _input(self, name: str, shape: tuple[Index, ...], dtype: DType) -> Tensor:
        self.inputs[name] = Tensor(f"x{len(self.inputs)}", shape, dtype, dense_strides(shape))
        return self.inputs[name]

    def _pinned(self, tensor: Tensor) -> Tensor:
        pinned = Tensor(f"p{len(self.nodes)}", tensor.shape, tensor.dtype, tensor.layout)
        self.nodes.append(copy_into(pinned, tensor))
        return pinned


class _Steps(IndexReader):
    """The scalar expressions of one operation."""

    def __init__(self, graph: _GraphReader, loops: Sequence[Var], steps: Any) -> None:
        names = {f"#{k}": 0 if loop.extent == 1 else loop for k, loop in enumerate(loops)}
        super().__init__({**graph.sizes.names, **names}, graph.assumptions.add)
        self._graph = graph
        self._exprs: list[Expr] = []
        depths: dict[Expr, int] = {}
        for step in fields.items(steps, 1, _MOST_STEPS):
            with inside(f"step {len(self._exprs)}"):
                expr = self._expression(*fields.items(step, 2, _MOST_STEPS))
                depths[expr] = 1 + max((depths.get(each, 1) for each in expr.children), default=0)
                expect(depths[expr] <= _MOST_DEPTH, "it is nested too deeply")
                self._exprs.append(expr)

    def step(self, number: Any) -> Expr:
        position = fields.typed(number, int)
        expect(0 <= position < len(self._exprs), f"{position} is not an earlier step")
        return self._exprs[position]

    def indices(self, formulas: Any) -> tuple[Index, ...]:
        return tuple(map(self, fields.items(formulas, 0, 4 * fields.MOST_AXES)))

    def other(self, formula: list[Any], depth: int) -> Index:
        if formula[0] != "lookup":
            return super().other(formula, depth)
        _, value, extent = fields.items(formula, 3, 3)
        return lookup(self.step(value), *self._graph.extents([extent]))

    def _expression(self, name: Any, *parts: Any) -> Expr:
        match name, *parts:
            case "const", dtype, value:
                return _constant(fields.one_of(dtype, DTYPES, "dtype"), value)
            case "read", tensor, at:
                return self._graph.tensor(tensor)[self.indices(at)]
            case "index", formula:
                return index_value(self(formula))
            case "when", conditions, then, otherwise:
                return when(self.indices(conditions), self.step(then), self.step(otherwise))
            case "select", condition, then, otherwise:
                return select(*map(self.step, (condition, then, otherwise)))
            case "cast", dtype, value:
                return self.step(value).to(fields.one_of(dtype, DTYPES, "dtype"))
            case "bitcast", dtype, value:
                return self.step(value).bitcast(fields.one_of(dtype, DTYPES, "dtype"))
            case "checking", value, _, *_:
                return Call("checking", tuple(map(self.step, parts)), self.step(value).dtype)
        noun = f"step with {len(parts)} operands named"
        expr = call(fields.one_of(name, FUNCTIONS, noun), *map(self.step, parts))
        is_zero = expr.operands[0] is const(0, expr.operands[0].dtype)
        expect(name != "negligible" or is_zero, "only zero is negligible")
        return expr


def _constant(dtype: DType, value: Any) -> Expr:
    if dtype.is_float:
        number = value if type(value) in (int, float) else fields.one_of(value, _FLOATS, "float")
        return const(number, dtype)
    if dtype.is_integer:
        return const(fields.integer(value, int(dtype.lowest), int(dtype.highest)), dtype)
    return const(fields.typed(value, bool), dtype)


def _combiner(name: Any, bodies: Sequence[Expr]) -> Combiner:
    combiner, dtypes = fields.one_of(name, COMBINERS, "combiner"), [b.dtype for b in bodies]
    if combiner in (ARGMAX, ARGMIN):
        is_pair = len(dtypes) == 2 and dtypes[1].is_integer
        expect(is_pair, f"{name} takes a value and a position, not {', '.join(map(str, dtypes))}")
    combiner.fold(bodies, bodies)  # Its constructors check the dtypes.
    return combiner


def _layer(value: Any) -> LayerPrecision:
    name, reason, source = fields.items(value, 3, 3)
    precision = fields.one_of(name, PRECISION_NAMES, "precision")
    return LayerPrecision(_origin(source), precision, fields.text(reason))


def _origin(source: Any) -> Origin:
    operation, file, line = fields.items(source, 3, 3)
    return Origin(fields.text(operation), fields.text(file), fields.integer(line, 0))
