"""Operations and graphs. An operation is its index expression, and passes know it by no other.

scores[b, i, j] = sum over k of q[b, i, k] * key[b, j, k]
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeAlias, TypeVar

from axloom.ir.combiners import Combiner
from axloom.ir.expr import Expr, IndexValue, Read, Tensor, reads_in
from axloom.ir.index import Index, Symbol, Var, hint, product
from axloom.ir.rewrite import Rewriter

# A schedule as data: the calls that a user made, or that an automatic scheduler would.
Argument: TypeAlias = "str | int | tuple[Argument, ...] | None"


@dataclass(frozen=True)
class Step:
    """A call of the public API, on the named tensors or, with none, on the whole schedule."""

    tensors: tuple[str, ...]
    method: str
    args: tuple[Argument, ...] = ()
    keywords: tuple[tuple[str, Argument], ...] = ()

    def __str__(self) -> str:
        subject = f"s[{', '.join(map(repr, self.tensors))}]" if self.tensors else "s"
        args = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.keywords)]
        return f"{subject}.{self.method}({', '.join(args)})"


@dataclass(frozen=True)
class Origin:
    """The user's operation that a node came from."""

    operation: str
    file: str = ""
    line: int = 0
    code: str = ""

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "<unknown line>"

    @property
    def quoted(self) -> str:
        """As a line of an error or a warning."""
        return f"  {self.location}  {self.code}"


@dataclass(frozen=True, eq=False)
class Compute:
    """An operation given by index expressions. `axes` has a variable for each result axis."""

    results: tuple[Tensor, ...]
    axes: tuple[Var, ...]
    bodies: tuple[Expr, ...]
    """One for each result."""
    origins: tuple[Origin, ...]

    @property
    def result(self) -> Tensor:
        return self.results[0]

    @property
    def inner_axes(self) -> tuple[Var, ...]:
        """The loops that are no axis of the result."""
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
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self.reads_of)

    @property
    def iterations(self) -> Index:
        return product(axis.extent for axis in self.loops)

    def rewritten(self, rewriter: Rewriter, **changes: Any) -> Self:
        return replace(self, bodies=tuple(map(rewriter, self.bodies)), **changes)

    def rewritten_over(self, loops: tuple[Var, ...], rewriter: Rewriter, **changes: Any) -> Self:
        """With `loops` in place of its own, in the same order."""
        rank = len(self.axes)
        inner = {"over": loops[rank:]} if self.inner_axes else {}
        return self.rewritten(rewriter, axes=loops[:rank], **inner, **changes)


@dataclass(frozen=True, eq=False)
class Map(Compute):
    """`result[axes] = body`: elementwise operations, views and gathers."""

    @property
    def body(self) -> Expr:
        return self.bodies[0]


@dataclass(frozen=True, eq=False)
class Annotate(Map):
    """A copy whose result the user wants placed so. Without a mesh it is a view like any other."""

    mesh_dims: tuple[str | None, ...]


@dataclass(frozen=True, eq=False)
class Write(Map):
    """A write to a region: the tensor that `region` reads, with `value` there for each of `over`.

    Its body says the same for each element of the result, so that it fuses and shards as any map.
    Where it updates an argument, `simplify/writes.py` makes it touch the region alone.
    """

    over: tuple[Var, ...]
    region: Read
    """No two points of `over` share an element."""
    value: Expr
    """Under a mask, `select(mask, new, region)`."""

    def rewritten(self, rewriter: Rewriter, **changes: Any) -> Map:  # type: ignore[override]
        """The region would be out of date, so only the map is left."""
        plain = Map(self.results, self.axes, self.bodies, self.origins)
        return plain.rewritten(rewriter, **changes)


@dataclass(frozen=True, eq=False)
class Reduce(Compute):
    """`results[axes]` is `bodies` folded over `over`. Matmul and convolution are of this kind."""

    over: tuple[Var, ...]
    combiner: Combiner
    operand_axes: tuple[int, ...] = ()
    """The axes that the user's operation reduced, for messages alone."""

    @property
    def inner_axes(self) -> tuple[Var, ...]:
        return self.over


@dataclass(frozen=True, eq=False)
class Scan(Compute):
    """`results[axes]` is `bodies` folded along axis number `dim`, up to and including there."""

    dim: int
    combiner: Combiner


@dataclass(frozen=True, eq=False)
class Scatter(Compute):
    """`result[axes] = body`; then, for each point of `over` in order, `result[at] = value`.

    With a combiner, `value` is folded into the element instead.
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
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.bodies, self.value, *map(IndexValue, self.at))

    @property
    def iterations(self) -> Index:
        return (0 if self.in_place else self.result.size) + product(
            axis.extent for axis in self.over
        )

    def rewritten(self, rewriter: Rewriter, **changes: Any) -> Self:
        at, value = rewriter.indices(self.at), rewriter(self.value)
        return super().rewritten(rewriter, at=at, value=value, **changes)


HostCall: TypeAlias = Callable[[Sequence[Any], Mapping[Symbol, int]], Sequence[Any]]


@dataclass(frozen=True, eq=False)
class External:
    """A call into the framework. Its tensors are pinned, and such calls keep their order."""

    results: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    call: HostCall = field(repr=False)
    """From the inputs' values and the symbols' values, the results' values, laid out as pinned."""
    origins: tuple[Origin, ...]
    reason: str
    """Why it is not native."""
    is_library: bool = False
    """Whether it is no fallback but a choice, as a GPU's matmul is. Such a call takes no indices
    and never waits for the device."""
    replaces_part_of: Tensor | None = None
    """The tensor that its result is, but for some elements."""
    may_return_views: bool = False
    """Whether a result may lie in the memory of one of its inputs."""


@dataclass(frozen=True, eq=False)
class Composite:
    """Softmax, layer norm, attention or split: one operator until it is expanded into `nodes`."""

    name: str
    nodes: tuple[Compute, ...]
    results: tuple[Tensor, ...]
    origins: tuple[Origin, ...]
    along: int | None = None
    """The axis of its results that it acts on. A split into one part shows that in no index."""

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return outside_inputs(self.nodes)


@dataclass(frozen=True, eq=False)
class Scheduled:
    """A loop kernel with a user's schedule. It keeps a loop nest, and names, of its own."""

    results: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    origins: tuple[Origin, ...]
    nodes: tuple[Compute, ...]
    parameters: tuple[Tensor, ...]
    """What `nodes` call each of `inputs`."""
    outputs: tuple[Tensor, ...]
    """What `nodes` call each of `results`."""
    steps: tuple[Step, ...]
    at_fixed_sizes: Scheduled | None = None
    """Its nodes with constants for their symbols, if the steps need that. Guards then fix them."""


Sealed: TypeAlias = External | Scheduled
"""Nothing fuses with these, and their tensors are pinned once the graph is simplified."""
Node: TypeAlias = Compute | Composite | Sealed
SomeNode = TypeVar("SomeNode", bound=Node)
Whole = TypeVar("Whole", bound=Compute | Sealed)


@dataclass(frozen=True, eq=False)
class Graph:
    symbols: tuple[Symbol, ...]
    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    """Producers come before their consumers."""
    outputs: tuple[Tensor, ...]
    updates: tuple[tuple[Tensor, Tensor], ...] = ()
    """(input, value): after everything else has run, the value is written over the input,
    unless in-place scatters have made it there."""
    barriers: frozenset[Tensor] = frozenset()
    """Pinned tensors that no kernel may both compute and read."""
    consumes_inputs: bool = False
    """Whether a call empties its list of inputs, so as to free each after its last use."""
    weights: frozenset[Tensor] = frozenset()
    """Inputs that the user has promised not to change."""

    @property
    def needed(self) -> tuple[Tensor, ...]:
        """The tensors that matter once the nodes have run."""
        return (*self.outputs, *(value for _, value in self.updates))


def expanded(nodes: Iterable[Whole | Composite]) -> list[Whole | Compute]:
    """With each composite's own nodes in its place."""
    return [part for n in nodes for part in (n.nodes if isinstance(n, Composite) else [n])]


def outside_inputs(nodes: Sequence[Compute]) -> tuple[Tensor, ...]:
    """What `nodes` read and do not compute, in order of first use."""
    own = {result for node in nodes for result in node.results}
    return tuple(dict.fromkeys(t for node in nodes for t in node.inputs if t not in own))


def live_nodes(nodes: Sequence[SomeNode], needed: Iterable[Tensor]) -> list[SomeNode]:
    """Those that `needed` depends on, and external calls, which may have effects."""
    wanted = set(needed)
    kept: list[SomeNode] = []
    for node in reversed(nodes):
        if isinstance(node, External) or not wanted.isdisjoint(node.results):
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def joined_origins(nodes: Iterable[Node]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))


def example_count(axes: Iterable[Var]) -> int:
    """How many points `axes` span at the example sizes."""
    return hint(product(axis.extent for axis in axes))
