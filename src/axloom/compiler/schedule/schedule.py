"""A schedule: the stages of one loop nest, and the producer-consumer edges between them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from axloom.compiler.schedule.axes import position_along, restricted, roots, sources, values_of
from axloom.compiler.schedule.sorts import BufferedSort
from axloom.compiler.schedule.stage import Domain, Journal, Stage, free_loops
from axloom.ir.axes import real_axes, ties
from axloom.ir.expr import Read, Tensor, lookups_in
from axloom.ir.graph import Map, Scatter
from axloom.ir.index import Index, Var, dense_strides, dot, variables_of
from axloom.ir.kernel import Cluster
from axloom.ir.rewrite import Rewriter


class Schedule:
    """Starts with each stage in its own loops. Tied loops of `cluster` must share a variable."""

    def __init__(self, cluster: Cluster, journal: Journal | None = None) -> None:
        self.cluster, self.journal = cluster, journal or Journal(is_open=False)
        self.shared = list(cluster.shared)
        """The loops that every stage has, and whose iterations are independent."""
        self.common: list[Var] = []
        """The outer loops that an automatic scheduler has chosen, derived from `shared`."""
        self.limits: dict[Var, Index] = {}
        """For some roots, the last iteration that matters, in terms of the `common` loops."""
        self.in_whole_vectors: set[Stage] = set()
        """Stages that pass a limit to finish a vector, and so read none that is unfinished."""
        self.inputs: list[Domain] = []
        """The domains of the inputs. Only a user's schedule has them."""
        self.is_part = False
        self._offsets: dict[object, Index] = {}  # Of arguments. Schedulers ask for each many times.
        self.stages: list[Stage] = []
        """In dependency order."""
        for node in cluster.nodes:
            parts = self._scatter_parts(node) if isinstance(node, Scatter) else [node]
            self.stages += (Stage(part, self.journal) for part in parts)
        for stage in self.stages:
            if isinstance(stage.node, BufferedSort):
                self._lay_out_keys(stage.node)

    @property
    def domains(self) -> list[Domain]:
        return [*self.inputs, *(each for s in self.stages for each in (s, *s.siblings))]

    @property
    def selection(self) -> list[Stage]:
        """The `selected` argument that confines a step to this part of a larger schedule."""
        return self.stages if self.is_part else []

    def producer(self, tensor: Tensor) -> Stage | None:
        return self._producers.get(tensor)

    def consumers(self, domain: Domain) -> list[Stage]:
        return [edge.consumer for edge in self.edges_from(domain)]

    def edges_from(self, domain: Domain) -> list[Edge]:
        return self._edges[0].get(domain, [])

    def edges_into(self, domain: Domain) -> list[Edge]:
        return self._edges[1].get(domain, [])

    def is_temporary(self, tensor: Tensor) -> bool:
        return tensor not in self._arguments

    def escapes(self, stage: Stage) -> bool:
        return not self._arguments.isdisjoint(stage.results)

    def offset(self, stage: Stage, access: Read) -> Index:
        """The offset of `access` in its buffer before inlining, in the stage's loops."""
        producer, key = self.producer(access.tensor), (access, *stage.loops)
        if key in self._offsets:
            return self._offsets[key]
        values = {**values_of(stage.loops), **{a: 0 for a in stage.node.loops if a.extent == 1}}
        at = Rewriter(values).indices(access.at)
        if producer is None or not self.is_temporary(access.tensor):
            return self._offsets.setdefault(key, dot(at, access.tensor.layout))
        dims, storage = producer.dims, producer.storage
        tied = [dim for dim, index in zip(dims, access.at) if dim is index]
        position = stored_at(storage, dict(zip(dims, at)), tied, values)
        return dot(position, dense_strides(axis.extent for axis in storage))

    def fresh_name(self, stem: str) -> str:
        taken = {t.name for t in (*self._arguments, *self._producers)} | self.journal.names
        names = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in taken)
        self.journal.names |= {name}
        return name

    def relink(self) -> None:
        """Call after changing the stages, their operations or their roots."""
        self.__dict__.pop("_producers", None)
        self.__dict__.pop("_edges", None)
        if any(stage.compute_at or stage.anchors or stage.max_producer for stage in self.stages):
            self.update_max_producers()

    def update_max_producers(self) -> None:
        for stage in self.stages:
            inside = (e.toward_consumer(e.producer.compute_at) for e in self.edges_into(stage))
            stage.max_producer = max((position or 0 for position in inside), default=0)
        for holder, axis in (anchor for stage in self.stages for anchor in stage.anchors):
            holder.max_producer = max(holder.max_producer, holder.loops.index(axis) + 1)
        for stage in self.stages:
            for sibling in stage.siblings:
                sibling.compute_at, sibling.max_producer = stage.compute_at, stage.max_producer

    @contextlib.contextmanager
    def atomic(self) -> Iterator[None]:
        """If the block raises, restore the schedule to what it was."""
        saved = [(each, _snapshot(each)) for each in (self, self.journal, *self.domains)]
        try:
            yield
        except BaseException:
            for each, state in saved:
                each.__dict__ = state
            raise

    def part(self, stages: Sequence[Stage]) -> Schedule:
        """A schedule for some of these same stages, as a loop nest of their own."""
        if len(stages) == len(self.stages):
            return self
        read = {t for stage in self.stages if stage not in stages for t in stage.node.inputs}
        outputs = (t for s in stages for t in s.results if t in read or t in self._arguments)
        part = Schedule(Cluster(tuple(s.node for s in stages), tuple(outputs), ()), self.journal)
        part.stages, part.is_part = list(stages), True
        return part

    @cached_property
    def _arguments(self) -> frozenset[Tensor]:
        return frozenset(self.cluster.arguments)

    @cached_property
    def _producers(self) -> dict[Tensor, Stage]:
        return {result: stage for stage in reversed(self.stages) for result in stage.results}

    @cached_property
    def _edges(self) -> tuple[dict[Domain, list[Edge]], dict[Domain, list[Edge]]]:
        sources_of: dict[Tensor, Domain] = {each.results[0]: each for each in self.inputs}
        sources_of.update(self._producers)
        leaving: dict[Domain, list[Edge]] = {}
        entering: dict[Domain, list[Edge]] = {}
        for stage in self.stages:
            for producer in dict.fromkeys(filter(None, map(sources_of.get, stage.node.inputs))):
                edge = Edge(producer, stage)
                leaving.setdefault(producer, []).append(edge)
                entering.setdefault(stage, []).append(edge)
        return leaving, entering

    def _lay_out_keys(self, node: BufferedSort) -> None:
        """A row of keys must be contiguous, however its loops are transformed."""
        for keys in (stage for stage in self.stages if stage.node.result in node.inputs):
            keys.storage_order = [*real_axes(node.batch), keys.dims[node.dim]]

    def _scatter_parts(self, node: Scatter) -> tuple[Map | Scatter, ...]:
        """A copy of the base, then the updates. They share loops that index a whole axis."""
        if node.in_place:
            self.shared += (loop for loop in real_axes(node.over) if loop in free_loops(node))
            return (replace(node, bodies=()),)
        axes = list(node.axes)
        for number, index in enumerate(node.at):
            extent = axes[number].extent
            if isinstance(index, Var) and index not in axes and index.extent == extent != 1:
                axes[number] = index
                self.shared.append(index)
        body = Rewriter(dict(zip(node.axes, axes)))(node.bodies[0])
        return Map(node.results, tuple(axes), (body,), node.origins), replace(node, bodies=())


def _snapshot(owner: object) -> dict[str, object]:
    return {k: v.copy() if isinstance(v, (list, dict)) else v for k, v in vars(owner).items()}


def stored_at(
    storage: Sequence[Var], at: Mapping[Var, Index], tied: Iterable[Var], own: Mapping[Var, Index]
) -> tuple[Index, ...]:
    """The index along each `storage` axis of the element `at`.

    `own` has the values of the reader's loops. A piece of a `tied` axis is taken from there, which
    avoids a division. A root that was merged in but is no axis of the tensor is taken at 0.
    """
    known: dict[Var, Index] = {root: 0 for axis in storage for root in roots(axis)}
    known.update(at)
    exact = set(tied)
    known.update((axis, value) for axis, value in own.items() if set() < sources(axis, at) <= exact)
    return tuple(position_along(axis, known) for axis in storage)


@dataclass(frozen=True, eq=False)
class Edge:
    producer: Domain
    consumer: Stage

    @cached_property
    def tied(self) -> frozenset[Var]:
        """The producer's axes along which a consumer's iteration reads only its own slice."""
        producer, node = self.producer, self.consumer.node
        found = [ties(node, tensor) for tensor in producer.results if tensor in node.reads_of]
        return frozenset(
            dim
            for number, dim in enumerate(producer.dims)
            if all(each.get(number) is dim for each in found) and not producer.carries(dim)
        )

    @cached_property
    def paired(self) -> frozenset[Var]:
        """The roots that correspond across the edge: the tied ones, and expanded broadcasts."""
        mentioned = (read.variables for read in self.reads)
        expanded = self.producer.broadcasts - self.producer.trivial
        return self.tied | expanded.intersection(self.consumer.roots).difference(*mentioned)

    @cached_property
    def moved_by(self) -> dict[Var, frozenset[Var]]:
        """For each axis of the producer, the consumer's roots that decide where it is read."""
        moved: dict[Var, frozenset[Var]] = dict.fromkeys(self.producer.dims, frozenset())
        for read in self.reads:
            for dim, index in zip(self.producer.dims, read.at):
                if not any(lookups_in([index])):
                    moved[dim] |= {root for v in variables_of(index) for root in roots(v)}
        return moved

    def shares(self, axis: Var) -> bool:
        """Whether an iteration of `axis` computes all that the consumer reads in it."""
        producer = self.producer
        return not producer.carries(axis) and sources(axis, producer.dims) <= self.tied

    def toward_consumer(self, position: int) -> int | None:
        """The consumer's position that matches the producer's, if any does."""
        return _match(self._producer_keys(position, True), self._consumer_keys())

    def toward_producer(self, position: int) -> int | None:
        return _match(self._consumer_keys()[:position], self._producer_keys(None, False))

    def repeats(self, position: int) -> list[Var]:
        """Those of the consumer's first `position` loops that would repeat the producer."""
        real = self.consumer.real_roots
        return [
            loop
            for axis in self.consumer.loops[:position]
            if (loop := restricted(axis, real)) and restricted(axis, self.tied) is not loop
        ]

    @cached_property
    def reads(self) -> list[Read]:
        return [r for t in self.producer.results for r in self.consumer.node.reads_of.get(t, ())]

    def _consumer_keys(self) -> list[object]:
        return [restricted(axis, self.paired) for axis in self.consumer.loops]

    def _producer_keys(self, count: int | None, skip_reductions: bool) -> list[object]:
        """One key for each loop: None to skip it, or a unique object if it has no counterpart."""
        producer = self.producer
        return [
            (None if skip_reductions else object())
            if producer.carries(axis) or producer.trivial.issuperset(roots(axis))
            else (restricted(axis, self.paired) if self.shares(axis) else object())
            for axis in producer.loops[:count]
        ]


def _match(own: Sequence[object], far: Sequence[object]) -> int | None:
    count = 0
    for key in filter(None, own):
        while count < len(far) and far[count] is None:
            count += 1
        if count == len(far) or far[count] is not key:
            return None
        count += 1
    return count
