"""What a model takes and gives, and which of its graphs serves which sizes."""

from __future__ import annotations

import collections
import itertools
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from axloom.errors import ArgumentError
from axloom.ir.dtype import DType
from axloom.ir.index import Index, Symbol, hint
from axloom.shipping import fields
from axloom.shipping.fields import expect, inside
from axloom.shipping.formulas import TESTS, Condition, IndexReader, formula_of
from axloom.shipping.trees import Fill, Tree, filler
from axloom.shipping.vocabulary import DTYPES, PRECISION_NAMES

CAPACITY = "\0capacity"
"""A size of the loader's: how far state can grow in its arrays. No name in a file can be this."""
_KEYS, _OPTIONAL = "parameters inputs variants", "ordered state grows"


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Parameter(NamedTuple):
    name: str
    is_positional: bool
    tree: Tree
    has_arrays: bool


class Size(NamedTuple):
    least: int
    most: int
    example: int


class Form(NamedTuple):
    """A way to compile a graph."""

    free: tuple[str, ...] = ()
    """The sizes that stay symbols. The others are fixed."""
    results: tuple[int, ...] | None = None
    """The numbers of the results to compute, if not all."""
    is_rolled: bool = False
    """Whether one layer may be compiled for all that are like it. Layers then do not fuse."""

    def values(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple([sizes[name] for name in self.free])


@dataclass(frozen=True)
class Variant:
    """The sizes that one graph is right for, and the structure of its results."""

    graph: int
    """Its number in the file."""
    sizes: dict[str, Size]
    conditions: list[Condition]
    results: Fill
    result_count: int

    @property
    def example(self) -> dict[str, int]:
        return {name: size.example for name, size in self.sizes.items()}

    @property
    def form(self) -> Form:
        """The one that serves all its sizes, and gives all its results."""
        return Form(tuple(name for name, size in self.sizes.items() if size.least < size.most))

    def objections(self, sizes: Mapping[str, int]) -> list[str]:
        found = []
        for name, (least, most, _) in self.sizes.items():
            if not least <= sizes[name] <= most:
                found.append(f"{name} >= {least}" if sizes[name] < least else f"{name} <= {most}")
        return found or [str(each) for each in self.conditions if not each.holds(sizes)]


@dataclass(frozen=True)
class Interface:
    parameters: list[Parameter]
    inputs: list[Input]
    variants: list[Variant]
    ordered: list[str] | None
    """Unless it is None, these keywords and the keys of every dict must come in their order."""
    precision: str
    """What the weights were rounded to, and what other factors may be."""
    state: list[Input]
    """The inputs that a call replaces. Their new values follow the results of each graph."""
    grows: str | None
    """The size along which the state gets longer from call to call."""
    entries: dict[str, Interface]
    """Further entry points, which share the weights."""

    @staticmethod
    def parse(source: str) -> Interface:
        top = fields.record(fields.parsed(source), _KEYS, f"{_OPTIONAL} precision entries")
        precision = fields.one_of(top.get("precision", "float32"), PRECISION_NAMES, "precision")
        interface = _entry(top, precision, graphs := itertools.count())
        for name, entry in fields.typed(top.get("entries", {}), dict).items():
            with inside(f"entry {fields.text(name)}"):
                given = fields.record(entry, _KEYS, _OPTIONAL)
                interface.entries[name] = _entry(given, precision, graphs)
        return interface

    @property
    def graphs(self) -> list[tuple[Interface, Variant]]:
        """For each graph of the file, its entry point and its variant."""
        return [(e, variant) for e in (self, *self.entries.values()) for variant in e.variants]

    def stored_dtype(self, state: Input) -> DType:
        """In a rounded model, the state that grows is most of what a long text reads."""
        is_narrow = (
            self.precision != "float32" and self.grows in state.shape and state in self.state
        )
        return DType.BFLOAT16 if is_narrow and state.dtype is DType.FLOAT32 else state.dtype

    def stored_shape(self, state: Input) -> tuple[int | str, ...]:
        return tuple(CAPACITY if extent == self.grows else extent for extent in state.shape)

    def variant_for(self, sizes: Mapping[str, int]) -> Variant:
        """The first that serves these sizes."""
        objections = [variant.objections(sizes) for variant in self.variants]
        if all(objections):
            # The variant with the same sizes fixed at 1 has the most useful objections.
            # It is also the nearest to a size of 0, and so states the least that any accepts.
            nearest = min(zip(self.variants, objections), key=lambda v: _distance(v[0], sizes))
            needs = " and ".join(dict.fromkeys(nearest[1]))
            raise ArgumentError(f"the call has {format_sizes(sizes)}, but the model needs {needs}")
        return self.variants[objections.index([])]

    def __str__(self) -> str:
        shown = [f"{each.name}: {each}" for each in self.inputs]
        rounded = "" if self.precision == "float32" else f", rounded to {self.precision}"
        return f"({', '.join(shown)}){rounded}"


def format_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items() if name != CAPACITY)


def shape_at(shape: Sequence[int | str], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[extent] if isinstance(extent, str) else extent for extent in shape)


def _distance(variant: Variant, sizes: Mapping[str, int]) -> int:
    return sum((size.most == 1) != (sizes[name] <= 1) for name, size in variant.sizes.items())


def _entry(given: Mapping[str, Any], precision: str, graphs: Iterator[int]) -> Interface:
    inputs = [_input(each) for each in fields.items(given["inputs"])]
    used: list[int] = []
    parameters = [_parameter(each, used) for each in fields.items(given["parameters"])]
    expect(sorted(used) == list(range(len(inputs))), "the parameters do not hold the inputs")
    by_name = {each.name: each for each in inputs}
    state = [fields.one_of(name, by_name, "input") for name in fields.items(given.get("state", []))]
    for named in (inputs, parameters, state):
        for name, count in collections.Counter(each.name for each in named).items():
            expect(count == 1, f"the name {name!r} is used twice")
    names = {extent: extent for each in inputs for extent in each.shape if isinstance(extent, str)}
    grows = fields.one_of(given["grows"], names, "size") if "grows" in given else None
    expect(all(e.shape.count(grows) < 2 for e in state), f"a state has {grows} on two axes")
    variants = []
    for number, variant in enumerate(fields.items(given["variants"], 1)):
        with inside(f"variant {number}"):
            variants.append(_variant(variant, set(names), next(graphs)))
    ordered = list(map(fields.text, fields.items(given["ordered"]))) if "ordered" in given else None
    return Interface(parameters, inputs, variants, ordered, precision, state, grows, {})


def _input(value: Any) -> Input:
    given = fields.record(value, "name dtype shape")
    with inside(f"input {reprlib.repr(given['name'])}"):
        dtype = fields.one_of(given["dtype"], DTYPES, "dtype")
        expect(dtype is not DType.BFLOAT16, "NumPy has no bfloat16")
        shape = tuple(
            fields.text(extent) if isinstance(extent, str) else fields.integer(extent, 0)
            for extent in fields.items(given["shape"], 0, fields.MOST_AXES)
        )
        return Input(fields.text(given["name"]), dtype, shape)


def _parameter(value: Any, used: list[int]) -> Parameter:
    given, before = fields.record(value, "name positional value"), len(used)
    filler(given["value"], used)
    name, is_positional = fields.text(given["name"]), fields.typed(given["positional"], bool)
    return Parameter(name, is_positional, given["value"], len(used) > before)


def _variant(value: Any, names: set[str], graph: int) -> Variant:
    given = fields.record(value, "sizes conditions results")
    expect(fields.typed(given["sizes"], dict).keys() == names, "its sizes are not the inputs'")
    sizes = {name: _size(each) for name, each in given["sizes"].items()}
    conditions = _conditions(given["conditions"], sizes)
    used: list[int] = []
    results = filler(given["results"], used)
    expect(sorted(used) == list(range(len(used))), "its results are not numbered from 0")
    variant = Variant(graph, sizes, conditions, results, len(used))
    expect(not variant.objections(variant.example), "its example sizes break its own conditions")
    return variant


def _conditions(value: Any, sizes: Mapping[str, Size]) -> list[Condition]:
    """The file's conditions, and further ones that each divisor in them is positive."""
    symbols = {name: Symbol(name, size.example) for name, size in sizes.items()}
    names: dict[Any, str] = {symbol: name for name, symbol in symbols.items()}
    conditions = []

    def assume(size: Index) -> None:
        expect(hint(size) >= 0, "a divisor is not positive")
        conditions.append(Condition(">=", formula_of(size, names.__getitem__)))

    reader = IndexReader(symbols, assume)
    for condition in fields.items(value):
        test, formula = fields.items(condition, 2, 2)
        fields.one_of(test, TESTS, "test")
        reader(formula)
        conditions.append(Condition(test, formula))
    return conditions


def _size(value: Any) -> Size:
    given = fields.record(value, "min example", "max")
    numbers = given["min"], given.get("max", fields.LARGEST), given["example"]
    return Size(*(fields.integer(number, 1) for number in numbers))
