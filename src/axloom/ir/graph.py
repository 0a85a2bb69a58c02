"""The graph IR. A graph is a list of nodes, and each node computes one or more tensors.

Most nodes are a `Compute`, which defines each element of its result by an index expression:

    scores[b, i, j] = sum over k of q[b, i, k] * key[b, j, k]

Passes work from these expressions, never from an operator's name. The other nodes are `Sealed`:
a call into the framework (`External`), or a node with a body of further nodes (`regions.py`).

Everything here is immutable. Nodes, tensors and loop variables are compared by identity.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

from axloom.ir.combiners import Combiner
from axloom.ir.expr import Expr, IndexValue, Read, Tensor, When, lookups_in, reads_in
from axloom.ir.index import Index, Symbol, Var, hint, product, stride_along, variables_of
from axloom.ir.rewrite import Copier, Rewriter, redirecting

SomeNode = TypeVar("SomeNode", bound="Compute | Sealed", covariant=True)
SymbolValues: TypeAlias = Mapping[Symbol, int]
HostFunction: TypeAlias = Callable[[Sequence[Any], SymbolValues], Sequence[Any]]
"""Takes the values of the inputs and of the symbols, and returns the values of the results."""
RunRegion: TypeAlias = "Callable[[Region[Any], Sequence[Any], SymbolValues], Sequence[Any]]"
"""Interprets a region, given the values of its parameters and of the symbols."""


@dataclass(frozen=True)
class Origin:
    """The operation and the source line in the user's code that a node came from."""

    operation: str
    file: str = ""
    line: int = 0
    code: str = ""

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "<unknown line>"

    @property
    def quoted(self) -> str:
        """The source line, formatted for an error or a warning."""
        return f"  {self.location}  {self.code}"


@dataclass(frozen=True, eq=False)
class Region(Generic[SomeNode]):
    """The body of a node: like a function, it computes `results` from `parameters` alone."""

    parameters: tuple[Tensor, ...]
    nodes: tuple[SomeNode, ...]
    results: tuple[Tensor, ...]

    def copied(self, copier: Copier) -> Region[Any]:
        parameters = tuple(map(copier.define, self.parameters))
        nodes = tuple(node.copied(copier) for node in self.nodes)
        return Region(parameters, nodes, copier.uses(self.results))


class NodeBase(ABC):
    """What a pass can do with any node, whatever its kind."""

    results: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    origins: tuple[Origin, ...]
    regions: tuple[Region[Any], ...] = ()

    @property
    def has_effects(self) -> bool:
        """Whether the node must run, in order, even if nothing reads its results."""
        return any(node.has_effects for region in self.regions for node in region.nodes)

    @abstractmethod
    def reading(self, replacements: Mapping[Tensor, Tensor]) -> NodeBase:
        """The same node, with some inputs replaced by other tensors of the same shape."""

    @abstractmethod
    def copied(self, copier: Copier) -> Self:
        """A copy with new results and loop variables, at the sizes that `copier` substitutes."""

    def with_bodies(self, rewrite: Callable[[Sequence[Any]], Iterable[Node]]) -> Self:
        """The node with `rewrite` applied to the nodes of each of its regions."""
        bodies = [tuple(rewrite(region.nodes)) for region in self.regions]
        if all(body == region.nodes for body, region in zip(bodies, self.regions)):
            return self
        regions = tuple(replace(old, nodes=new) for old, new in zip(self.regions, bodies))
        return replace(self, regions=regions)  # type: ignore[type-var]


@dataclass(frozen=True, eq=False)
class Compute(NodeBase):
    """A node defined by index expressions. `axes` has a loop variable for each result axis."""

    results: tuple[Tensor, ...]
    axes: tuple[Var, ...]
    bodies: tuple[Expr, ...]
    """One expression for each result."""
    origins: tuple[Origin, ...]

    @property
    def result(self) -> Tensor:
        return self.results[0]

    @property
    def inner_axes(self) -> tuple[Var, ...]:
        """The loops that are not axes of the result, such as those of a reduction's terms."""
        return ()

    @property
    def loops(self) -> tuple[Var, ...]:
        return self.axes + self.inner_axes

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.bodies

    @cached_property
    def reads(self) -> list[Read]:
        return reads_in(self.expressions)

    @cached_property
    def reads_of(self) -> dict[Tensor, list[Read]]:
        grouped: dict[Tensor, list[Read]] = {}
        for read in self.reads:
            grouped.setdefault(read.tensor, []).append(read)
        return grouped

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(self.reads_of)

    @cached_property
    def iterations(self) -> Index:
        return product(axis.extent for axis in self.loops)

    def rewritten(self, rewriter: Rewriter, **changes: Any) -> Self:
        """The node with `rewriter` applied to its expressions, and `changes` to its fields."""
        return replace(self, bodies=tuple(map(rewriter, self.bodies)), **changes)

    def rewritten_over(self, loops: tuple[Var, ...], rewriter: Rewriter, **changes: Any) -> Self:
        """Like `rewritten`, and `loops` replace the node's own loops, in the same order."""
        rank = len(self.axes)
        inner = {"over": loops[rank:]} if self.inner_axes else {}
        return self.rewritten(rewriter, axes=loops[:rank], **inner, **changes)

    def reading(self, replacements: Mapping[Tensor, Tensor]) -> Compute:
        if replacements.keys().isdisjoint(self.inputs):
            return self
        return self.rewritten(Rewriter(replace=redirecting(replacements)))

    def copied(self, copier: Copier) -> Self:
        results = tuple(map(copier.define, self.results))
        return self.rewritten_over(*copier.loops(self.loops), results=results)


@dataclass(frozen=True, eq=False)
class Map(Compute):
    """`result[axes] = body`. Elementwise operations, views and gathers are maps."""

    @property
    def body(self) -> Expr:
        return self.bodies[0]


@dataclass(frozen=True, eq=False)
class Annotate(Map):
    """A copy that says how the user wants its result sharded. Without a mesh it is a plain view."""

    mesh_dims: tuple[str | None, ...]
    glob: str = ""
    """The glob that asked for it, if the code itself did not."""


@dataclass(frozen=True, eq=False)
class Write(Map):
    """`x[slice] = value`: a copy of a tensor, with `value` at `destination` for each of `over`.

    `body` says the same for each element of the result, so a write fuses and shards like any map.
    If the tensor is an argument, `simplify/writes.py` uses the other fields to write in place.
    """

    over: tuple[Var, ...]
    destination: Read
    """The old element that each point of `over` replaces. No two points share an element."""
    value: Expr
    """A masked write has `select(mask, new, destination)`."""

    def rewritten(self, rewriter: Rewriter, **changes: Any) -> Map:  # type: ignore[override]
        """`destination` and `value` would be out of date, so the result is a plain map."""
        plain = Map(self.results, self.axes, self.bodies, self.origins)
        return plain.rewritten(rewriter, **changes)


@dataclass(frozen=True, eq=False)
class Reduce(Compute):
    """`results[axes]` is `bodies` folded over `over`. Matmuls and convolutions are reductions."""

    over: tuple[Var, ...]
    combiner: Combiner
    operand_axes: tuple[int, ...] = ()
    """The axes that the user's operation reduced. Only messages use them."""
    keeps_subnormals: bool = False
    """Whether it must not take a bfloat16 instruction, even if fusion shows it narrow factors."""
    has_panels: bool = False
    """Whether one factor is a weight that is packed before the call, however few the rows."""

    @property
    def inner_axes(self) -> tuple[Var, ...]:
        return self.over

    @cached_property
    def ragged(self) -> Ragged | None:
        """The limit that data sets on the number of terms, if all later ones are the identity."""
        choices = [body for body in self.bodies if isinstance(body, When)]
        identity = self.combiner.start([body.dtype for body in self.bodies])
        if [choice.otherwise for choice in choices] != list(identity):
            return None
        for condition, loop in itertools.product(choices[0].conditions, self.over):
            step = stride_along(condition, loop)
            limits = isinstance(step, int) and step < 0 and lookups_in([condition])
            if limits and all(condition in choice.conditions for choice in choices):
                return Ragged(loop, condition)
        return None

    @cached_property
    def iterations(self) -> Index:
        """The results of a ragged reduction are taken to divide its loop among them."""
        ragged = self.ragged
        dividing = variables_of(ragged.condition).intersection(self.axes) if ragged else ()
        return product(loop.extent for loop in self.loops if loop not in dividing)


class Ragged(NamedTuple):
    """A reduced loop that may stop once `condition` is negative, as at the end of a bag of rows."""

    loop: Var
    condition: Index


@dataclass(frozen=True, eq=False)
class AlongRows(Compute):
    """A node whose elements depend on the rest of their row, along axis `dim`. So that axis is
    tied to nothing, and cannot be divided among threads or devices."""

    dim: int

    @property
    def batch(self) -> tuple[Var, ...]:
        """The other axes, whose iterations are independent."""
        return self.axes[: self.dim] + self.axes[self.dim + 1 :]


@dataclass(frozen=True, eq=False)
class Scan(AlongRows):
    """An inclusive scan: `results[axes]` is `bodies` folded along axis `dim`, up to there.

    The fold is in the dtypes of `bodies`. A float result may be narrower, and is then rounded.
    """

    combiner: Combiner


@dataclass(frozen=True, eq=False)
class Sort(AlongRows):
    """Along axis `dim`, `results` are the least values of `bodies` over the loop `over`, in order.

    The bodies are one or two signed integers, and the second breaks the ties of the first. They do
    not use axis `dim`, which is no longer than `over`.
    """

    over: tuple[Var, ...]
    run: int = 1
    """A power of two. The keys come in runs of this many that are in order already."""

    @property
    def inner_axes(self) -> tuple[Var, ...]:
        return self.over

    @cached_property
    def iterations(self) -> Index:
        return product(axis.extent for axis in self.batch + self.over)


@dataclass(frozen=True, eq=False)
class Scatter(Compute):
    """`result[axes] = body`; then, for each point of `over` in order, `result[at] = value`.

    With a combiner, `value` is folded into the element instead of replacing it.
    """

    over: tuple[Var, ...]
    at: tuple[Index, ...]
    value: Expr
    combiner: Combiner | None
    in_place: bool = False
    """Whether the result takes over the memory that `body` reads, so that nothing is copied.
    Every other reader of that tensor must then run first."""
    unordered: bool = False
    """Whether the updates may be made in any order, as by the threads of a GPU."""

    @property
    def inner_axes(self) -> tuple[Var, ...]:
        return self.over

    @property
    def base(self) -> Tensor:
        """The tensor that an in-place scatter overwrites."""
        (body,) = self.bodies
        assert isinstance(body, Read)
        return body.tensor

    @property
    def destination(self) -> Read:
        """The element of `base` that each point of `over` overwrites."""
        return self.base[self.at]

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.bodies, self.value, *map(IndexValue, self.at))

    @cached_property
    def iterations(self) -> Index:
        copied = 0 if self.in_place else self.result.size
        return copied + product(axis.extent for axis in self.over)

    def rewritten(self, rewriter: Rewriter, **changes: Any) -> Self:
        at, value = rewriter.indices(self.at), rewriter(self.value)
        return super().rewritten(rewriter, at=at, value=value, **changes)


@dataclass(frozen=True, eq=False)
class Sealed(NodeBase):
    """A node that takes and returns whole tensors. Nothing fuses with it."""

    results: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]

    @property
    def label(self) -> str:
        """What the printer calls the node."""
        return f"{type(self).__name__.lower()} {self.origins[0].operation}"

    @abstractmethod
    def run(self, inputs: Sequence[Any], sizes: SymbolValues, inner: RunRegion) -> Sequence[Any]:
        """The meaning of the node, for the interpreter: the values of its results."""

    @abstractmethod
    def problems(self) -> Iterator[str]:
        """For the verifier: a message for each rule of this kind of node that it breaks."""

    def reading(self, replacements: Mapping[Tensor, Tensor]) -> Self:
        inputs = tuple(replacements.get(tensor, tensor) for tensor in self.inputs)
        return self if inputs == self.inputs else replace(self, inputs=inputs)

    def copied(self, copier: Copier) -> Self:
        results = tuple(map(copier.define, self.results))
        return replace(self, results=results, inputs=copier.uses(self.inputs))


Node: TypeAlias = Compute | Sealed


@dataclass(frozen=True, eq=False)
class External(Sealed):
    """A call into the framework. Its inputs and results are pinned."""

    call: HostFunction = field(repr=False)
    """It must return its results with the strides that they are pinned to."""
    origins: tuple[Origin, ...]
    reason: str
    """Why the operation is not compiled."""
    is_library: bool = False
    """Whether the call is a deliberate choice, like a GPU's matmul, rather than a fallback. Such a
    call takes no indices and never waits for the device."""
    replaces_part_of: Tensor | None = None
    """If the result is another tensor with some elements changed, that tensor."""
    may_return_views: bool = False
    """Whether a result may lie in the memory of one of the inputs."""

    @property
    def has_effects(self) -> bool:
        return True

    def run(self, inputs: Sequence[Any], sizes: SymbolValues, inner: RunRegion) -> Sequence[Any]:
        return self.call(inputs, sizes)

    def problems(self) -> Iterator[str]:
        unpinned = (t for t in (*self.inputs, *self.results) if t.strides is None)
        return (f"{tensor.name} meets the host unpinned" for tensor in unpinned)

    def copied(self, copier: Copier) -> Self:
        assert not copier.sizes, "the call would still ask for the values of the old symbols"
        base = self.replaces_part_of and copier.uses([self.replaces_part_of])[0]
        return replace(super().copied(copier), replaces_part_of=base)


class Section(NamedTuple):
    """The part of a graph that depends on `inputs`, and on those of no later section."""

    inputs: frozenset[Tensor]
    runs: int
    """How many times each call runs its kernels, with other tensors for those inputs."""


@dataclass(frozen=True, eq=False)
class Graph:
    symbols: tuple[Symbol, ...]
    """The sizes that each call supplies."""
    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    """Producers come before their consumers."""
    outputs: tuple[Tensor, ...]
    updates: tuple[tuple[Tensor, Tensor], ...] = ()
    """(input, value) pairs. After all nodes have run, each value is written over its input, unless
    in-place scatters have already computed it there."""
    barriers: frozenset[Tensor] = frozenset()
    """Pinned tensors that no kernel may both compute and read."""
    consumes_inputs: bool = False
    """Whether a call empties its list of inputs, so that each is freed after its last use."""
    weights: frozenset[Tensor] = frozenset()
    """Inputs that the user has promised not to change."""
    is_loaded: bool = False
    """Whether it comes from a file. Its layers then have their precision already, and it shares
    its packed weights with the file's other graphs."""
    is_step: bool = False
    """Whether it is a step of generation. Its caller drops the state after a failure, so no write
    is undone. And a query need not see what a mask hides by position, even if that is NaN."""
    sections: tuple[Section, ...] = ()
    """If one layer stands for many, fusion keeps it apart from what comes before and after."""

    @property
    def needed(self) -> tuple[Tensor, ...]:
        """The outputs, and the new values of updated inputs."""
        return (*self.outputs, *(value for _, value in self.updates))

    @property
    def externals(self) -> list[External]:
        """The calls into the framework, in order, including those inside regions."""
        return [node for node in all_nodes(self.nodes) if isinstance(node, External)]


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each of `nodes`, followed by the nodes inside its regions."""
    for node in nodes:
        yield node
        for region in node.regions:
            yield from all_nodes(region.nodes)


def outside_inputs(nodes: Sequence[Node]) -> tuple[Tensor, ...]:
    """The tensors that `nodes` read but do not compute, in order of first use."""
    own = {result for node in nodes for result in node.results}
    return tuple(dict.fromkeys(t for node in nodes for t in node.inputs if t not in own))


def live_nodes(nodes: Sequence[SomeNode], needed: Iterable[Tensor]) -> list[SomeNode]:
    """Dead-code elimination: the nodes that have effects, or that `needed` depends on."""
    wanted = set(needed)
    kept: list[SomeNode] = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.results) or node.has_effects:
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def in_place_writes(nodes: Iterable[Node]) -> list[Scatter]:
    return [node for node in nodes if isinstance(node, Scatter) and node.in_place]


def joined_origins(nodes: Iterable[Node]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))


def example_count(axes: Iterable[Var]) -> int:
    """The number of points that `axes` span at the example sizes.

    A symbolic extent may be 0 there. It counts as 1, so that estimates can divide by the result.
    """
    count = product(axis.extent for axis in axes)
    return count if isinstance(count, int) else max(hint(count), 1)


def graph_computing(outputs: Sequence[Tensor], nodes: Sequence[Node]) -> Graph:
    """Those of `nodes` that `outputs` need, as a graph of fixed sizes."""
    live = live_nodes(nodes, outputs)
    return Graph((), outside_inputs(live), tuple(live), tuple(outputs))
