"""Moves the packing of a factor out of its contraction, into an operation of its own.

                                              p[o, k, lane] = w[64*o + lane, k]
    y[i, j] = sum x[i, k] * w[j, k]     =>    y[i, j] = sum x[i, k] * p[j // 64, k, j % 64]

Only the place of each element changes, so the products are the same.

A frozen weight is packed once, before the first call. Vectors then lie along the rows of the
result, so nothing is transposed, no lane is wasted on an odd number of rows, and the weight is
read in one stream.

Any other factor is normally packed by each thread that needs it, into the thread's own cache. With
many cores that repeats most of the copying, so a kernel of its own packs the factor once instead.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from axloom import costs
from axloom.compiler.contraction.plan import ContractionPlan, Product, Strategy, frozen_tile
from axloom.compiler.contraction.planner import oriented_like, plan_contractions
from axloom.compiler.contraction.strategies import is_contiguous, packing_cycles
from axloom.compiler.contraction.words import Grouping, grouping_of, in_words
from axloom.compiler.schedule.axes import roots
from axloom.hardware import Target
from axloom.ir.axes import element_at, is_unguarded, offset, point_of, real_axes, walks_as_one
from axloom.ir.contraction import Contraction, Factor, narrowed, tiled_contraction
from axloom.ir.expr import Expr, Read, Tensor, reads_in, walk, when
from axloom.ir.graph import External, Map, example_count
from axloom.ir.index import (
    Index,
    Quotient,
    Var,
    atoms_of,
    ceil_div,
    dense_strides,
    dot,
    hint,
    product,
    unflatten,
)
from axloom.ir.kernel import Cluster, Kernel, clusters_in
from axloom.ir.printer import Printer
from axloom.ir.rewrite import Rewriter, replacing
from axloom.ir.work import example_step


def with_shared_panels(kernel: Kernel, target: Target) -> list[Kernel]:
    """`kernel`, after a new one that packs the factors which too many threads would each pack."""
    if target.cores <= costs.MOST_PRIVATE_COPIES:
        return [kernel]
    packer = Packer(target, is_frozen=False)
    independent = tuple(map(packer.pack_shared, kernel.independent))
    packing = tuple(Cluster((node,), node.results, real_axes(node.axes)) for node in packer.nodes)
    return [Kernel(packing), replace(kernel, independent=independent)] if packing else [kernel]


def _is_better_shared(plan: ContractionPlan, target: Target) -> bool:
    """Whether the threads' repeated packing would take longer than a barrier."""
    first = plan.products[0]
    blocks = example_count(a for a in plan.outer_loops if roots(a)[0] not in first.broadcast.axes)
    threads = min(target.cores, example_count(plan.outer_loops))
    # Each thread takes a run of tasks. Where a run starts inside a block, that is packed again.
    repeats = threads - math.gcd(blocks, threads)
    if blocks + repeats <= costs.MOST_PRIVATE_COPIES * blocks:
        return False
    elements = sum(example_count(v.variables) for v in {p.packed.value for p in plan.products})
    wasted = repeats / blocks * elements * packing_cycles(first, plan.strategy, target)
    return wasted / threads > costs.BARRIER_LEVEL_CYCLES * math.log2(threads)


def with_factors_made_in_panels(
    steps: Sequence[Kernel | External], factors: Container[Tensor], target: Target
) -> dict[Cluster, Cluster]:
    """Let the cluster that computes one of `factors` write it as panels, which its only reader then
    takes as it would a frozen weight. Returns the new version of each such cluster."""
    clusters, changed = clusters_in(steps), dict[Cluster, Cluster]()
    makers = {c.outputs[0]: c for c in clusters if len(c.all_nodes) == 1}
    for reader in clusters:
        for tensor in (t for t in reader.inputs if t.storage in factors and t in makers):
            packer, (maker,) = Packer(target), makers[tensor].nodes
            packed = packer.pack_weights(reader, [tensor])
            if packed is not reader and isinstance(maker, Map):
                (node,) = packer.nodes
                node = node.rewritten(Rewriter(replace=partial(_written_out, maker)))
                changed[makers[tensor]] = Cluster((node,), node.results, real_axes(node.axes))
                changed[reader] = packed
    return changed


def _written_out(node: Map, expr: Expr) -> Expr:
    if isinstance(expr, Read) and expr.tensor is node.result:
        return element_at(node, expr.at)
    return expr


def can_pack(weight: Factor, constants: Container[Tensor]) -> bool:
    """Whether the factor can be packed before the call."""
    reads = reads_in([weight.value])
    return (
        bool(weight.axes and weight.stored)
        and all(read.tensor in constants and is_unguarded(read) for read in reads)
        and all(isinstance(axis.extent, int) for axis in weight.value.variables)
    )


class _Layout(NamedTuple):
    columns: Sequence[Var]
    width: int
    words: Grouping | None
    shared: Container[Var]
    """The axes that the cluster's tasks divide."""


class Packer:
    """Rewrites clusters to read panels, and collects the operations that make the panels."""

    def __init__(self, target: Target, is_frozen: bool = True) -> None:
        self._target, self._is_frozen = target, is_frozen
        self._made: dict[object, Map] = {}
        self.places: dict[Read, Read] = {}
        """For each read of a weight that has been packed, where its element now lies."""

    @property
    def nodes(self) -> list[Map]:
        return list(self._made.values())

    def pack_weights(self, cluster: Cluster, constants: Container[Tensor]) -> Cluster:
        """Unchanged unless every contraction has a constant factor, all along the same axes."""
        found = list(filter(None, map(tiled_contraction, cluster.nodes)))
        products = [p for each in found if (p := self._with_weight(each, cluster, constants))]
        sides = {frozenset(each.packed.axes) for each in products}
        if len(products) < len(found) or len(sides) != 1 or cluster.steps is not None:
            return cluster
        planned = next(
            filter(None, map(tiled_contraction, in_words(cluster, self._target)[0].nodes))
        )
        width = frozen_tile(oriented_like(products[0], planned), self._target).width
        columns = products[0].packed.axes
        # Panels that are shared must not end where one graph's reshape cuts the columns.
        is_cut = found[0].node.has_panels and columns[-1].extent % width != 0
        return self._reading_panels(cluster, products, columns if is_cut else columns[-1:], width)

    def pack_shared(self, cluster: Cluster) -> Cluster:
        is_automatic = cluster.steps is None and not cluster.phase_of
        if cluster.panels or not (is_automatic and any(map(tiled_contraction, cluster.nodes))):
            return cluster
        plan = plan_contractions(in_words(cluster, self._target)[0], self._target)
        columns, axes = roots(plan.columns), plan.products[0].packed.axes
        found = filter(None, map(tiled_contraction, cluster.nodes))
        products = [oriented_like(plan.products[0], each) for each in found]
        values = [each.packed.value for each in products]
        if (
            plan.strategy in (Strategy.BLOCK, Strategy.BOTH_PACKED)
            and _is_better_shared(plan, self._target)
            and list(columns) == sorted(columns, key=axes.index)  # The planner assumes this order.
            and all(read.tensor in cluster.inputs for read in reads_in(values))
            and not cluster.can_raise
        ):
            return self._reading_panels(cluster, products, columns, plan.tile.width)
        return cluster

    def _with_weight(
        self, contraction: Contraction, cluster: Cluster, constants: Container[Tensor]
    ) -> Product | None:
        """The constant factor as the packed one, if the other's terms are contiguous."""
        if not all(set(factor.axes) <= set(cluster.shared) for factor in contraction.factors):
            return None
        lanes = self._target.lanes(contraction.accumulator.itemsize)
        for weight, other in (contraction.factors, contraction.factors[::-1]):
            # Fewer rows read a band in place.
            has_rows = other.length >= costs.SMALLEST_TILED[0]
            if can_pack(weight, constants) and (
                contraction.node.has_panels
                or (
                    has_rows
                    and hint(weight.axes[-1].extent) >= lanes
                    and is_contiguous(other.stored or other.value, contraction.terms)
                )
            ):
                return Product(contraction, weight, other)
        return None

    def _reading_panels(
        self, cluster: Cluster, products: Sequence[Product], columns: Sequence[Var], width: int
    ) -> Cluster:
        nodes = {node: node for node in cluster.nodes}
        panels: set[Tensor] = set()
        for each in products:
            node, factor = each.contraction.node, each.packed
            grouping = grouping_of(node, self._target)
            whole = narrowed(factor.value) if grouping else factor.value
            values = reads_in([factor.value]) if factor.stored else [whole]
            layout = _Layout(columns, width, grouping, cluster.shared)
            reads = {value: self._panels(each, value, layout) for value in values}
            new = Rewriter(replace=replacing(reads))(whole).to(factor.value.dtype)
            nodes[node] = node.rewritten(Rewriter(replace=replacing({factor.value: new})))
            panels.update(read.tensor for read in reads.values())
            self.places.update((old, at) for old, at in reads.items() if isinstance(old, Read))
        return replace(cluster, nodes=tuple(nodes.values()), panels=frozenset(panels))

    def _panels(self, each: Product, value: Expr, layout: _Layout) -> Read:
        """The read that takes the place of `value`. Terms lie in the order of the rows' terms, but
        those that share a word lie side by side in each lane."""
        node, (columns, width, words, shared) = each.contraction.node, layout
        batch = [axis for axis in node.axes if axis in value.variables and axis not in columns]
        # The members of a batch that one task computes follow each other within a panel.
        outer, members = [a for a in batch if a in shared], [a for a in batch if a not in shared]
        rows = [offset(read) for read in reads_in([each.broadcast.value])][-1:]
        terms = sorted(node.over, key=lambda a: [-example_step(at, a) for at in rows])
        steps = {term: _terms_per_element(value, term) for term in terms}
        joined = words.axis if words and steps[words.axis] == 1 else None
        size = words.size if words and joined and value.dtype.itemsize * words.size <= 4 else 1
        steps |= {joined: size} if joined else {}
        slots = [Var(term.name, ceil_div(term.extent, steps[term])) for term in terms]
        extents = [axis.extent for axis in columns]
        panel, lane = Var("panel", ceil_div(product(extents), width)), Var("lane", width * size)
        column = point_of([panel])[0] * width + lane // size
        moved = {t: slot * steps[t] for t, slot in zip(terms, point_of(slots))}
        exists = [product(extents) - 1 - column]
        if joined:
            moved[joined] += lane % size
            exists.append(joined.extent - 1 - moved[joined])
        body = when(
            exists, Rewriter(moved | dict(zip(columns, unflatten(column, extents))))(value), 0
        )
        axes = (*outer, panel, *members, *slots, lane)
        shape = tuple(axis.extent for axis in axes)
        # Frozen panels become inputs of the program, so they need a layout.
        tensor = Tensor(
            "panels", shape, value.dtype, dense_strides(shape) if self._is_frozen else None
        )
        made = Map((tensor,), axes, (body,), node.origins)
        made = _coalesced(made) if node.has_panels and self._is_frozen else made
        # Contractions that share a factor share its panels.
        printer = Printer(anonymous=True)
        meaning = printer.node(made), made.inputs, tuple(printer.symbols)
        kept = self._made.setdefault(meaning, made).result
        tensor = kept if kept.shape == shape else replace(tensor, alias_of=kept)
        position = dot(columns, dense_strides(extents))
        within = position % width * size + (joined % size if joined else 0)
        at = (index // steps[term] for term, index in zip(terms, point_of(terms)))
        return tensor[(*outer, position // width, *members, *at, within)]


def _coalesced(node: Map) -> Map:
    """The same bytes, with as few axes as possible, so that it does not show how a graph's reshapes
    have split the loops. Graphs share the panels that print alike."""
    axes, body = list[Var](), node.body
    for axis in real_axes(node.axes):
        indices = (index for expr in walk([body]) for index in expr.indices)
        if axes and all(walks_as_one(index, axes[-1], axis) for index in indices):
            outer = axes.pop()
            axes.append(Var(axis.name, outer.extent * axis.extent))
            body = Rewriter({outer: 0, axis: axes[-1]})(body)
        else:
            axes.append(axis)
    shape = tuple(axis.extent for axis in axes)
    result = replace(node.result, shape=shape, strides=dense_strides(shape))
    return Map((result,), tuple(axes), (body,), node.origins)


def _terms_per_element(value: Expr, term: Var) -> Index:
    """How many successive terms have the same `value`: all if it does not depend on `term`, and n
    if it depends only on `term // n`."""
    indices = (index for expr in walk([value]) for index in expr.indices)
    match list({atom for index in indices for atom in atoms_of(index) if term in atom.variables}):
        case []:
            return term.extent
        case [Quotient(numerator, int(divisor))] if numerator is term:
            return divisor
    return 1
