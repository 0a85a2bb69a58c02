"""The calling convention between a translated graph and PyTorch, in both directions.

PyTorch calls the graph through `Translation.bind`, and the graph calls PyTorch through a
`TorchCall`. All of it is plain data, so it can be stored with the compiled program.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from axloom.frontend.torch.aten.layouts import (
    Layout,
    SizeSource,
    conformer,
    remembered_values,
    values_of,
)
from axloom.frontend.torch.aten.randomness import seed_source
from axloom.frontend.torch.aten.storage import NamedTarget
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph
from axloom.ir.index import Index, Symbol, size_value
from axloom.runtime.runner import picker

GraphCall: TypeAlias = Callable[[Sequence[Any], tuple[int, ...]], Sequence[Any]]
"""Takes a value for each of a graph's inputs and symbols, and gives one for each output."""
BoxedCall: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]
"""Takes an fx graph's arguments as one sequence, and gives its results."""
Recipe: TypeAlias = Any
"""Says how to build a Python value from the tensors that native code hands over. It is a `Slot`, a
`SlotView`, an `AsComplex`, a `SizeScalar`, a constant, or a tuple, list or dict of recipes."""


@dataclass(frozen=True)
class Slot:
    """One of the tensors that are handed over."""

    position: int


@dataclass(frozen=True)
class SlotView:
    """A view of one of the tensors that are handed over. `offset` counts from its first element."""

    position: int
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index
    tracking: str
    """How autograd sees the view: a key of `_VIEWS`."""
    dtype: torch.dtype | None
    """None if it is that of the viewed tensor."""


@dataclass(frozen=True)
class AsComplex:
    """A complex view of a real tensor whose last axis holds the two parts."""

    pairs: Slot | SlotView
    is_conjugate: bool = False


@dataclass(frozen=True)
class SizeScalar:
    """A Python number that follows from the sizes. For a float, `index` holds its bits."""

    index: Index
    kind: type


def _tracked_view(base: torch.Tensor, shape: Any, strides: Any, offset: Any) -> torch.Tensor:
    return base.as_strided(shape, strides, base.storage_offset() + offset)


_VIEWS: dict[str, Callable[..., torch.Tensor]] = {
    # This shares the version counter of its base, so autograd notices a later write to either.
    "tracked": _tracked_view,
    # Autograd forbids writing to what it knows as a view made inside a compiled forward pass.
    "detached": lambda *view: _tracked_view(*view).detach(),
    # This is the quickest. It suits a library call, which keeps none of its arguments.
    "untracked": torch._C._dynamo.guards._reinterpret_tensor,  # type: ignore[attr-defined]
}


def _builder(recipe: Recipe) -> Callable[[Sequence[Any], Mapping[Symbol, int]], Any]:
    """A function that follows `recipe`, given the handed-over tensors and the symbols' values."""
    match recipe:
        case list() | tuple():
            container, parts = type(recipe), list(map(_builder, recipe))
            return lambda tensors, sizes: container([part(tensors, sizes) for part in parts])
        case dict() if recipe:
            named = [(name, _builder(part)) for name, part in recipe.items()]
            return lambda tensors, sizes: {name: part(tensors, sizes) for name, part in named}
        case Slot(slot):
            return lambda tensors, sizes: tensors[slot]
        case AsComplex(pairs, is_conjugate):
            # Detached, for the reason that `_VIEWS` gives. It still shares its version counter.
            real, finish = _builder(pairs), torch.conj if is_conjugate else lambda z: z
            return lambda tensors, n: finish(torch.view_as_complex(real(tensors, n))).detach()
        case SizeScalar(index, kind):
            convert = _float_of_bits if kind is float else kind
            return lambda tensors, sizes: convert(size_value(index, sizes))
        case SlotView(dtype=torch.dtype() as dtype):
            same_bits = _builder(replace(recipe, dtype=None))
            return lambda tensors, sizes: same_bits(tensors, sizes).view(dtype)
        case SlotView(slot, shape, strides, offset, tracking):
            view = _VIEWS[tracking]
            if all(isinstance(n, int) for n in (*shape, *strides, offset)):
                return lambda tensors, sizes: view(tensors[slot], shape, strides, offset)
            extents, steps, start = map(remembered_values, (shape, strides, [offset]))
            return lambda tensors, n: view(tensors[slot], extents(n), steps(n), *start(n))
    return lambda tensors, sizes: recipe


def _float_of_bits(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


@dataclass(frozen=True, eq=False)
class TorchCall:
    """What an `External` node runs: one call of a PyTorch function."""

    function: NamedTarget
    args: tuple[Recipe, ...]
    kwargs: dict[str, Recipe]
    results: tuple[tuple[int | None, Layout], ...]
    """For each result of the node, its position in what the function returns, and the layout that
    kernels expect of it. The position is None for the whole returned value."""

    def __call__(self, tensors: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        function, args, kwargs, results = self._prepared
        value = function(*args(tensors, sizes), **kwargs(tensors, sizes))
        return [conformed(value if k is None else value[k], sizes) for k, conformed in results]

    @functools.cached_property
    def _prepared(self) -> tuple[Any, ...]:
        results = [(position, conformer(layout)) for position, layout in self.results]
        return self.function.target, _builder(self.args), _builder(self.kwargs), results


@dataclass(frozen=True)
class StorageWindow:
    """An input of the graph that each call cuts from an argument's storage, with `as_strided`.

    Kernels cannot address that storage themselves, since no guard fixes its size or where the
    argument lies in it.
    """

    position: int
    layout: Layout
    offset: Index
    is_relative: bool
    """Whether `offset` counts from the argument's first element, rather than its storage's."""

    def cut(self, args: Sequence[Any], sizes: Mapping[Symbol, int]) -> Any:
        argument, (shape, _, strides) = args[self.position], self.layout
        first = size_value(self.offset, sizes) + self.is_relative * argument.storage_offset()
        return argument.as_strided(values_of(shape, sizes), values_of(strides, sizes), first)


@dataclass(frozen=True)
class Translation:
    """A graph, and how its inputs and outputs correspond to those of the fx graph it came from."""

    graph: Graph
    constants: tuple[Any, ...]
    """The fx graph's own tensors, and windows. They count as arguments, after the seeds."""
    input_positions: tuple[int, ...]
    """For each input of the graph, which argument it is."""
    size_sources: tuple[SizeSource, ...]
    handed_over: tuple[int, ...] = ()
    """The tensors in the slots of `recipes`, as positions among the graph's outputs and inputs."""
    recipes: tuple[Recipe, ...] | None = None
    """One for each result of the fx graph. None if those are just the graph's outputs."""
    seeds: tuple[tuple[int, torch.device], ...] = ()
    """The number and device of each seed to draw. They follow the real arguments."""
    paired: tuple[int, ...] = ()
    """The positions, among the graph's inputs, of those whose arguments are complex."""

    def inputs_at(self, positions: Container[int]) -> frozenset[Tensor]:
        """The graph's inputs that are the arguments at these positions."""
        pairs = zip(self.graph.inputs, self.input_positions)
        return frozenset(tensor for tensor, position in pairs if position in positions)

    def bind(self, executable: GraphCall, consuming: bool = False) -> BoxedCall:
        """A function from the fx graph's arguments to its results.

        If `consuming`, it empties its list of arguments, so that the executable can free them.
        """
        constants, sources = self.constants, self.size_sources
        results = None if self.recipes is None else _builder(list(self.recipes))
        symbols = self.graph.symbols
        pick_inputs, pick_handed = picker(self.input_positions), picker(self.handed_over)
        first_input = len(self.graph.outputs)
        returned = [k - first_input for k in self.handed_over if k >= first_input]
        as_pairs = self._conformer(self.paired) if self.paired else None

        def call(args: Sequence[Any]) -> Sequence[Any]:
            inputs = pick_inputs((*args, *constants) if constants else args)
            sizes = tuple([source(args) for source in sources]) if sources else ()
            if as_pairs:
                inputs = as_pairs(list(inputs), sizes)
            if consuming and isinstance(args, list):
                given, inputs = list(inputs), [None] * len(inputs)
                for position in returned:
                    inputs[position] = given[position]
                args.clear()
                outputs = executable(given, sizes)
            else:
                outputs = executable(inputs, sizes)
            if results is None:
                return outputs
            tensors = pick_handed((*outputs, *inputs)) if returned else outputs
            return results(tensors, dict(zip(symbols, sizes)) if sizes else {})  # type: ignore[no-any-return]

        run: BoxedCall = call
        if any(isinstance(constant, StorageWindow) for constant in constants):
            run, constants = self._with_windows(call), ()
        if not self.seeds:
            return run
        draw = seed_source(self.seeds)
        return lambda args: run((*args, *draw()))

    def _with_windows(self, call: BoxedCall) -> BoxedCall:
        """Wraps `call` to pass it the constants as arguments, with each window cut anew."""

        def run(args: Sequence[Any]) -> Sequence[Any]:
            sizes = dict(zip(self.graph.symbols, (source(args) for source in self.size_sources)))
            further = (
                c.cut(args, sizes) if isinstance(c, StorageWindow) else c for c in self.constants
            )
            return call((*args, *further))

        return run

    @property
    def conforms_all(self) -> bool:
        """Whether `conforming` makes the graph right for arguments of any strides."""
        windows = (isinstance(each, StorageWindow) for each in self.constants)
        opaque = (tensor.dtype is DType.OPAQUE for tensor in self.graph.inputs)
        return not (self.graph.updates or any(windows) or any(opaque))

    def conforming(self, executable: GraphCall) -> GraphCall:
        """Wraps `executable` for callers that do not guarantee the strides of its inputs."""
        updated = {target for target, _ in self.graph.updates}
        checked = tuple(
            position
            for position, tensor in enumerate(self.graph.inputs)
            # A token that orders effects is traced as an empty tensor, and passed as None.
            if tensor.dtype is not DType.OPAQUE and tensor not in updated and 0 not in tensor.shape
        )
        conform, pick = self._conformer(checked), picker(checked)
        latest: tuple[object, Any] = None, None
        """The last call's sizes, and a quick test that tensors are laid out as they were then."""

        def run(inputs: Sequence[Any], sizes: tuple[int, ...]) -> Sequence[Any]:
            nonlocal latest
            known, are_alike = latest
            if sizes != known or not are_alike(*pick(inputs)):
                inputs = conform(inputs if isinstance(inputs, list) else list(inputs), sizes)
                latest = sizes, likeness_test(pick(inputs))
            return executable(inputs, sizes)

        return run

    def _conformer(
        self, positions: Iterable[int]
    ) -> Callable[[list[Any], tuple[int, ...]], list[Any]]:
        """A function that gives these of the graph's inputs their layouts, within their list."""
        bind = functools.lru_cache(1)(lambda sizes: dict(zip(self.graph.symbols, sizes)))
        tensors = ((position, self.graph.inputs[position]) for position in positions)
        checked = [(k, conformer(Layout(t.shape, t.dtype, t.layout))) for k, t in tensors]

        def conform(inputs: list[Any], sizes: tuple[int, ...]) -> list[Any]:
            bound = bind(sizes)
            for position, conformed in checked:
                inputs[position] = conformed(inputs[position], bound)
            return inputs

        return conform


def likeness_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Dynamo's native test of types, dtypes, devices, dispatch keys, shapes and strides."""
    fixed = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    return torch._C._dynamo.guards.TensorGuards(*tensors, **fixed).check
