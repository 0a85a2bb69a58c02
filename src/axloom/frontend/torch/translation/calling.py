"""A translated graph, and the calling convention between it and PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from axloom.frontend.torch.aten.layouts import Layout, SizeSource, conformer
from axloom.frontend.torch.aten.randomness import seed_source
from axloom.frontend.torch.translation.fallback import Recipe
from axloom.frontend.torch.translation.lower import StorageWindow
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph
from axloom.runtime.runner import picker

GraphCall: TypeAlias = Callable[[Sequence[Any], tuple[int, ...]], Sequence[Any]]
"""From a value for each of a graph's inputs and symbols, one for each of its outputs."""
BoxedCall: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Translation:
    graph: Graph
    constants: tuple[Any, ...]
    """Tensors that the fx graph holds, and windows. They count as arguments, after the seeds."""
    input_positions: tuple[int, ...]
    """For each input of the graph, which argument it is."""
    size_sources: tuple[SizeSource, ...]
    handed_over: tuple[int, ...] = ()
    """What `recipes` read, as positions among the graph's outputs followed by its inputs."""
    recipes: tuple[Recipe, ...] | None = None
    """One for each result of the fx graph. None if those are just the graph's outputs."""
    seeds: tuple[tuple[int, torch.device], ...] = ()
    """The number and device of each that a call draws. They are arguments, after the call's own."""

    def inputs_at(self, positions: Container[int]) -> frozenset[Tensor]:
        """Those of the graph's inputs that are these arguments."""
        pairs = zip(self.graph.inputs, self.input_positions)
        return frozenset(tensor for tensor, position in pairs if position in positions)

    def bind(self, executable: GraphCall, consuming: bool = False) -> BoxedCall:
        """A function from the fx graph's arguments to its results.

        If `consuming`, it empties its list of arguments, so that the executable can free them.
        """
        constants, sources, recipes = self.constants, self.size_sources, self.recipes
        symbols = self.graph.symbols
        pick_inputs, pick_handed = picker(self.input_positions), picker(self.handed_over)
        returns_inputs = any(k >= len(self.graph.outputs) for k in self.handed_over)

        def call(args: Sequence[Any]) -> Sequence[Any]:
            inputs = pick_inputs((*args, *constants) if constants else args)
            sizes = tuple([source(args) for source in sources]) if sources else ()
            if consuming and isinstance(args, list):
                given, inputs = list(inputs), self._only_returned(inputs)
                args.clear()
                outputs = executable(given, sizes)
            else:
                outputs = executable(inputs, sizes)
            if recipes is None:
                return outputs
            tensors = pick_handed((*outputs, *inputs)) if returns_inputs else outputs
            bound = dict(zip(symbols, sizes)) if sizes else {}
            return [recipe(tensors, bound) for recipe in recipes]

        run: BoxedCall = call
        if any(isinstance(constant, StorageWindow) for constant in constants):
            run, constants = self._with_windows(call), ()
        if not self.seeds:
            return run
        draw = seed_source(self.seeds)
        return lambda args: run((*args, *draw()))

    def _with_windows(self, call: BoxedCall) -> BoxedCall:
        """`call`, given the constants as arguments and each window cut anew."""

        def run(args: Sequence[Any]) -> Sequence[Any]:
            sizes = dict(zip(self.graph.symbols, (source(args) for source in self.size_sources)))
            further = (
                c.cut(args, sizes) if isinstance(c, StorageWindow) else c for c in self.constants
            )
            return call((*args, *further))

        return run

    def _only_returned(self, inputs: Sequence[Any]) -> list[Any]:
        returned = {k - len(self.graph.outputs) for k in self.handed_over}
        return [value if k in returned else None for k, value in enumerate(inputs)]

    def conforming(self, executable: GraphCall) -> GraphCall:
        """`executable` for callers that do not guarantee the strides of its inputs."""
        bind = functools.lru_cache(1)(lambda sizes: dict(zip(self.graph.symbols, sizes)))
        layouts = [
            Layout(tensor.shape, tensor.dtype, tensor.layout) for tensor in self.graph.inputs
        ]
        updated = {target for target, _ in self.graph.updates}
        checked = [
            (position, conformer(layouts[position]))
            for position, tensor in enumerate(self.graph.inputs)
            # A token that orders effects is traced as an empty tensor, and passed as None.
            if tensor.dtype is not DType.OPAQUE and tensor not in updated and 0 not in tensor.shape
        ]

        def run(inputs: Sequence[Any], sizes: tuple[int, ...]) -> Sequence[Any]:
            bound = bind(sizes)
            inputs = inputs if isinstance(inputs, list) else list(inputs)
            for position, conformed in checked:
                inputs[position] = conformed(inputs[position], bound)
            return executable(inputs, sizes)

        return run
