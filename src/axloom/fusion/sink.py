"""Sinking and recomputation: a map is substituted into its readers where that is cheaper.

    e[i, j] = exp(x[i, j])
    s[i] = sum over j of e[i, j]     =>     s[i] = sum over j of exp(x[i, j])

Each copy does the same arithmetic in the same order, so results keep their bits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from axloom.ir.cost import instructions, tileable_factors
from axloom.ir.expr import Call, Expr, Read, Tensor, walk
from axloom.ir.graph import Compute, Graph, Map, Node, example_count, joined_origins
from axloom.ir.index import Index, hint, nested_atoms, terms_of
from axloom.ir.rewrite import Rewriter
from axloom.simplify.canonical import element_at

# Bounds the depth of expressions, and the time that one kernel takes to compile.
_LARGEST_BODY = 96
# What storing a value and reading it back costs, in instructions an element.
_THROUGH_CACHE = 2
_THROUGH_MEMORY = 30
# A tensor this much smaller than the loops that read it stays in cache by itself.
_REUSED = 4


def sink(graph: Graph) -> Graph:
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.inputs:
            readers[tensor].append(node)
    products = {
        node.result
        for node in graph.nodes
        if isinstance(node, Compute) and tileable_factors(node) and len(readers[node.result]) == 1
    }
    sunk: dict[Tensor, Map] = {}

    def inline(expr: Expr) -> Expr:
        if isinstance(expr, Read) and expr.tensor in sunk:
            return element_at(sunk[expr.tensor], expr.at)
        return expr

    nodes: list[Node] = []
    for node in graph.nodes:
        absorbed = [sunk[tensor] for tensor in node.inputs if tensor in sunk]
        if absorbed and isinstance(node, Compute):
            origins = joined_origins([*absorbed, node])
            node = node.rewritten(Rewriter(replace=inline), origins=origins)
        is_epilogue = not products.isdisjoint(node.inputs)
        if isinstance(node, Map) and _worth_sinking(node, readers[node.result], is_epilogue):
            sunk[node.result] = node
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _worth_sinking(node: Map, readers: Sequence[Node], is_epilogue: bool) -> bool:
    if node.result.strides is not None or _complexity(node) > _LARGEST_BODY:
        return False
    size = max(hint(node.result.size), 1)
    consumers = [reader for reader in readers if isinstance(reader, Compute)]
    uses = [[read for read in c.reads if read.tensor is node.result] for c in consumers]
    evaluations = sum(len(u) * example_count(c.loops) for c, u in zip(consumers, uses)) / size
    if _can_raise(node) and not any(_covers(read) for reads in uses for read in reads):
        return False
    if evaluations <= 1:
        return True
    if is_epilogue:
        return False  # Applied to the contraction's tiles, it costs no traffic at all.
    if any(map(tileable_factors, consumers)):
        # Packing evaluates a factor once; its cast is all that need go there.
        return _is_cast(node.body)
    streams = sum(hint(tensor.size) * _REUSED > size for tensor in node.inputs)
    # A stencil's reads tie no axes, so the alternative to recomputing is a separate kernel.
    if any(_is_shifted(index) for reads in uses for read in reads for index in read.at):
        return (evaluations - 1) * instructions(node.bodies) <= _THROUGH_MEMORY
    repeated = instructions(node.bodies) - 1 + 2 * max(streams - 1, 0)
    return (evaluations - 1) * repeated <= _THROUGH_CACHE and streams <= 2


def _complexity(node: Map) -> int:
    exprs = walk(node.bodies)
    nested = sum(
        bool(atom.operands) for e in exprs for index in e.indices for atom in nested_atoms(index)
    )
    return len(exprs) + nested


def _is_shifted(index: Index) -> bool:
    """Whether it is `i + 1` or a window's `i + k`, as opposed to a bare loop or a reshape."""
    steps = [abs(step) for monomial, step in terms_of(index) if len(monomial) < 2]
    has_constant = any(not monomial for monomial, _ in terms_of(index))
    return not isinstance(index, int) and (has_constant or len(set(steps)) < len(steps))


def _is_cast(body: Expr) -> bool:
    return isinstance(body, Call) and body.op == "cast" and isinstance(body.args[0], Read)


def _can_raise(node: Map) -> bool:
    return any(
        isinstance(expr, Call)
        and (
            expr.op == "checking"
            or (expr.op in ("quotient", "remainder") and expr.dtype.is_integer)
        )
        for expr in walk(node.bodies)
    )


def _covers(read: Read) -> bool:
    """Whether `read` spans as many elements as its tensor has, so that no check is skipped."""
    return example_count(read.variables) >= hint(read.tensor.size)
