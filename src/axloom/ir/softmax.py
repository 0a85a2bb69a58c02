"""Recognises a softmax in a canonical graph, as attention has between its two products."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from axloom.ir.axes import element_at
from axloom.ir.combiners import MAX, MAX_IGNORING_NAN
from axloom.ir.contraction import is_negligible, narrowed
from axloom.ir.expr import Call, Expr, Read, Tensor, When, reads_in
from axloom.ir.graph import Graph, Map, Node, Reduce, live_nodes
from axloom.ir.index import Var
from axloom.ir.rewrite import Rewriter


@dataclass(frozen=True)
class Softmax:
    """`terms[row, key] = exp(score - shift)`, where `shift` follows from the row's `peak`."""

    terms: Map
    key: Var
    score: Read
    """It may be widened before the subtraction."""
    shift: Read
    peak: Reduce

    @property
    def axis(self) -> int:
        return self.terms.axes.index(self.key)


class Dataflow:
    """Who computes and who reads each tensor of a graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = {result: node for node in graph.nodes for result in node.results}
        self.readers: dict[Tensor, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for tensor in node.inputs:
                self.readers[tensor].append(node)

    def map_behind(self, expr: Expr) -> Map | None:
        """The map that `expr` reads, if that need not be in memory."""
        is_free = isinstance(expr, Read) and expr.tensor.strides is None and not expr.children
        node = self.producers.get(expr.tensor) if is_free and isinstance(expr, Read) else None
        return node if isinstance(node, Map) else None

    def softmaxes(self) -> Iterator[Softmax]:
        for node in self.graph.nodes:
            if isinstance(node, Map) and (found := self._softmax(node)):
                yield found

    def with_replaced(self, new: Mapping[Node, Iterable[Node]]) -> Graph:
        """The graph with `new` nodes in the place of old ones, and without dead code."""
        if not new:
            return self.graph
        nodes = [each for node in self.graph.nodes for each in new.get(node, [node])]
        return replace(self.graph, nodes=tuple(live_nodes(nodes, self.graph.needed)))

    def _softmax(self, node: Map) -> Softmax | None:
        body = node.body
        match body.then if isinstance(body, When) and is_negligible(body.otherwise) else body:
            case Call("exp", (Call("sub", (wide, Read() as shift)),)):
                guard, score = self.map_behind(shift), narrowed(wide)
            case _:
                return None
        if not isinstance(score, Read):
            return None
        keys = score.variables - shift.variables
        peaks: Sequence[Read] = reads_in([element_at(guard, shift.at)]) if guard else [shift]
        peaks = [each for each in peaks if isinstance(self.producers.get(each.tensor), Reduce)]
        peak = self.producers.get(peaks[0].tensor) if len(peaks) == len(keys) == 1 else None
        if not (isinstance(peak, Reduce) and peak.combiner in (MAX, MAX_IGNORING_NAN)):
            return None
        if [axis.extent for axis in peak.over] != [key.extent for key in keys]:
            return None
        term = Rewriter(dict(zip(peak.loops, (*peaks[0].at, *keys))))(peak.bodies[0])
        is_plain = term is wide and len(peak.bodies) == 1 and node.result.strides is None
        return Softmax(node, next(iter(keys)), score, shift, peak) if is_plain else None


def row_read(node: Node, tensor: Tensor, axis: int) -> Read | None:
    """The one read of a node that reduces `tensor` along the whole of `axis` and nothing else."""
    if not (isinstance(node, Reduce) and len(node.over) == len(node.bodies) == 1):
        return None
    (key,), (read, *others) = node.over, node.reads_of[tensor]
    rest = tensor[(*read.at[:axis], 0, *read.at[axis + 1 :])]
    is_whole = read.at[axis] is key and key.extent == tensor.shape[axis]
    return read if is_whole and not (others or read.children or key in rest.variables) else None
