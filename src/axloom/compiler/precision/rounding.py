"""The passes of the `precision` option. They take a canonical graph, and add ordinary nodes.

`round_layers` is the same for every target, so export can run it and store its small weights.
`round_activations` then feeds bfloat16 to the float contractions, where that is faster.

They change results, which the user has allowed. Sums stay in float32 or are exact.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from axloom import costs
from axloom.compiler.precision.integers import Quantiser
from axloom.compiler.precision.layers import (
    Layer,
    Pick,
    choose_for_irregular,
    choose_precision,
    irregular_layers,
    last_layers,
    layer_of,
    nonnegative_tensors,
    why_unrounded,
)
from axloom.compiler.simplify.constants import weights_behind
from axloom.hardware import Target
from axloom.ir.builder import GraphBuilder
from axloom.ir.contraction import narrowed, tiled_contraction, tiled_factors
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Expr, Read, Tensor, When, reads_in, walk
from axloom.ir.graph import Compute, Graph, Map, Node, Origin, example_count, live_nodes
from axloom.ir.rewrite import Rewriter, replacing


@dataclass(frozen=True)
class LayerPrecision:
    """What `explain` shows of one layer."""

    origin: Origin
    precision: str
    reason: str
    """Why the layer is wider than was asked for. Empty if it is not."""


@dataclass(frozen=True)
class RoundedGraph:
    graph: Graph
    layers: tuple[LayerPrecision, ...]
    weights: dict[Tensor, tuple[Tensor, str]]
    """The small weights, which nodes of the graph compute. Each has the tensor that it rounds, and
    its own role, such as "scales"."""

    @property
    def nodes_after_rounding(self) -> list[Node]:
        """What is left to compute once the small weights are known."""
        others = [n for n in self.graph.nodes if self.weights.keys().isdisjoint(n.results)]
        return live_nodes(others, self.graph.needed)


def round_layers(graph: Graph, wanted: str) -> RoundedGraph:
    if graph.is_loaded:
        return RoundedGraph(graph, (), {})
    sources = weights_behind(graph)
    layers, irregular = _layers(graph, sources)
    last, build = last_layers(graph, layers), GraphBuilder()
    final = last_layers(graph, {*layers, *irregular})
    others = {n: choose_for_irregular(pick, wanted, n in final) for n, pick in irregular.items()}
    picks = {pick.node: (pick.read, others[n][0]) for n, pick in irregular.items() if pick}
    choices = {each: choose_precision(each, wanted, node in last) for node, each in layers.items()}
    integers = {layer: name for layer, (name, _) in choices.items() if name.startswith("int")}
    quantiser = Quantiser(build, integers, nonnegative_tensors(graph.nodes), last)
    halved, chosen = halving(build), list[LayerPrecision]()
    weights: dict[Tensor, tuple[Tensor, str]] = {}
    # Constants come first, since rounding one layer looks at its siblings' weights.
    for node in sorted(graph.nodes, key=lambda node: sources.keys().isdisjoint(node.results)):
        if (layer := layers.get(node)) is None:
            if node in irregular:
                chosen.append(LayerPrecision(origin_of(node), *others[node]))
            if isinstance(node, Compute) and node in picks:
                build.origin, (read, precision) = origin_of(node), picks[node]
                value, stored = _stored_small(read, precision, quantiser, halved)
                weights |= {tensor: (read.tensor, role) for role, tensor in stored.items()}
                node = node.rewritten(Rewriter(replace=replacing({read: value})))
            build.extend([node])
            continue
        build.origin, weight = origin_of(node), layer.weight.tensor
        precision, reason = choices[layer]
        chosen.append(LayerPrecision(build.origin, precision, reason))
        if layer in integers:
            stored = quantiser.rewrite(layer)
            weights |= {tensor: (weight, role) for role, tensor in stored.items()}
        elif precision == "bfloat16" and weight.dtype is DType.FLOAT32:
            weights[halved(weight)] = weight, precision
            build.extend([reading_halves(layer.node, {weight}, halved)])
        else:
            build.extend([node])
    return RoundedGraph(with_nodes(graph, build), tuple(chosen), weights)


def round_activations(graph: Graph, target: Target) -> Graph:
    """A layer that stays in float32 is left alone. Once a convolution has rounded an image, later
    maps read that copy too, since storing both would take three times the traffic."""
    if not any(each.operands == ("bfloat16", "bfloat16") for each in target.multiply_adds):
        return graph
    constants, build = weights_behind(graph), GraphBuilder()
    halved, masked = halving(build), {t for n in graph.nodes if _is_masked(n) for t in n.results}
    layers, irregular = _layers(graph, constants)
    unrounded = {n for n, layer in layers.items() if why_unrounded(layer)}
    unrounded |= {n for n, p in irregular.items() if not p or p.read.dtype is not DType.BFLOAT16}
    images: set[Tensor] = set()
    for node in graph.nodes:
        if (
            isinstance(node, Map)
            and node.result.strides is None
            and not images.isdisjoint(node.inputs)
        ):
            node = reading_halves(node, images, halved)
        layer = layers.get(node)
        if isinstance(node, Compute) and node in irregular and (parts := _decoded_parts(node)):
            build.origin, (value, data) = origin_of(node), parts
            narrow = replacing({value: value.to(DType.BFLOAT16).to(value.dtype)})
            node = reading_halves(node.rewritten(Rewriter(replace=narrow)), {data}, halved)
        elif isinstance(node, Compute) and node not in unrounded and (wide := _wide(node, layer)):
            build.origin = origin_of(node)
            is_kept = any(t in constants and t.dtype is DType.FLOAT32 for t in wide)
            if not is_kept and (graph.is_step or masked.isdisjoint(wide)):
                images |= wide if layer and layer.is_convolution else set()
                node = reading_halves(node, wide, halved)
        build.extend([node])
    return with_nodes(graph, build)


def _stored_small(
    read: Read, precision: str, quantiser: Quantiser, halved: Callable[[Tensor], Tensor]
) -> tuple[Expr, Mapping[str, Tensor]]:
    if precision.startswith("int"):
        return quantiser.picked(read, precision)
    if precision == "bfloat16" and read.dtype is DType.FLOAT32:
        return halved(read.tensor)[read.at].to(read.dtype), {precision: halved(read.tensor)}
    return read, {}


def _layers(
    graph: Graph, sources: Mapping[Tensor, frozenset[Tensor]]
) -> tuple[dict[Node, Layer], dict[Node, Pick | None]]:
    """The regular ones, and the others. What is folded is no layer."""
    constants = {tensor for tensor, weights in sources.items() if weights}
    nodes = [node for node in graph.nodes if sources.keys().isdisjoint(node.results)]
    layers = {node: layer for node in nodes if (layer := layer_of(node, constants))}
    return layers, dict(irregular_layers((n for n in nodes if n not in layers), constants))


def _wide(node: Compute, layer: Layer | None) -> set[Tensor]:
    """The factors to round, if that would give the node a bfloat16 tile. A large weight has the
    same panels for any number of rows."""
    if layer and example_count(layer.weight.variables) >= costs.FEWEST_SHARED_WEIGHTS:
        node = replace(layer.node, has_panels=True)
    found = tiled_contraction(node)
    if not found or found.accumulator is not DType.FLOAT32:
        return set()
    values = (narrowed(factor.value) for factor in found.factors)
    reads = [value.then if isinstance(value, When) else value for value in values]
    tensors = [read.tensor for read in reads if isinstance(read, Read)]
    is_repaid = len(tensors) == 2 and found.depth >= costs.FEWEST_GROUPED_TERMS
    return {tensor for tensor in tensors if is_repaid and tensor.dtype is not DType.BFLOAT16}


def _decoded_parts(node: Compute) -> tuple[Expr, Tensor] | None:
    """The weight's value and the data, if a tile multiplies picked matrices of bytes."""
    factors = [factor.value for factor in tiled_factors(node)]
    for weight, data in itertools.permutations(factors, 2):
        read = data.then if isinstance(data, When) else data
        is_picked = any(r.children and r.dtype.itemsize == 1 for r in reads_in([weight]))
        if is_picked and isinstance(read, Read):
            return weight, read.tensor
    return None


def _is_masked(node: Node) -> bool:
    """Whether half of its products can be skipped, which saves as much as bfloat16 would."""
    exprs = walk(node.bodies) if isinstance(node, Compute) else ()
    return any(isinstance(expr, Call) and expr.op == "negligible" for expr in exprs)


def halving(build: GraphBuilder) -> Callable[[Tensor], Tensor]:
    """A function that gives a tensor's one copy in bfloat16."""
    return functools.cache(lambda t: build.map(t.shape, lambda i: t[i].to(DType.BFLOAT16)))


def reading_halves(
    node: Compute, tensors: set[Tensor], halved: Callable[[Tensor], Tensor]
) -> Compute:
    def rounded(expr: Expr) -> Expr:
        read = narrowed(expr)
        if expr.dtype is DType.FLOAT32 and isinstance(read, Read) and read.tensor in tensors:
            return halved(read.tensor)[read.at].to(expr.dtype)
        return expr

    return node.rewritten(Rewriter(replace=rounded))


def origin_of(node: Node) -> Origin:
    return node.origins[0] if node.origins else Origin("")


def with_nodes(graph: Graph, build: GraphBuilder) -> Graph:
    return replace(graph, nodes=tuple(live_nodes(build.added_since(0), graph.needed)))
