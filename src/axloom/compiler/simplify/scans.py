"""Store a scan down columns in the dtype that it is rounded to, and not in that of its state.

    s: float64[i, j] = running sum along i of float64(x[i, j])
    y: float32[i, j] = float32(s[i, j])
    =>  y: float32[i, j] = running sum along i of float64(x[i, j])

The state and the rounding are the same. A scan along rows needs no such pass, since fusion gives
it its readers row by row.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from axloom import costs
from axloom.ir.axes import copied_tensor, offset
from axloom.ir.expr import Call, Tensor
from axloom.ir.graph import Graph, Map, Node, Scan
from axloom.ir.index import hint, product, stride_along


def with_scans_rounded(graph: Graph) -> Graph:
    scans = {n.result: n for n in graph.nodes if isinstance(n, Scan) and _runs_down_columns(n)}
    if not scans:
        return graph
    uses = Counter([*graph.needed, *(tensor for node in graph.nodes for tensor in node.inputs)])
    changed: dict[Node, Node | None] = {}
    for node in graph.nodes:
        if (wide := _rounded_by(node)) in scans and uses[wide] == 1:
            changed[scans[wide]], changed[node] = replace(scans[wide], results=node.results), None
    return replace(graph, nodes=tuple(filter(None, (changed.get(n, n) for n in graph.nodes))))


def _runs_down_columns(scan: Scan) -> bool:
    if len(scan.results) > 1 or scan.result.strides is not None or not scan.result.dtype.is_float:
        return False
    steps = (stride_along(offset(read), scan.axes[scan.dim]) for read in scan.reads)
    columns = hint(product(scan.result.shape[scan.dim + 1 :]))
    return columns >= costs.FEWEST_SCANNED_COLUMNS and not any(step in (1, -1) for step in steps)


def _rounded_by(node: Node) -> Tensor | None:
    """The tensor that `node` only casts to a float, unless it writes into an argument."""
    if type(node) is not Map or node.result.alias_of or not node.result.dtype.is_float:
        return None
    is_cast = isinstance(node.body, Call) and node.body.op == "cast"
    return copied_tensor(node.body.operands[0], node.axes) if is_cast else None
