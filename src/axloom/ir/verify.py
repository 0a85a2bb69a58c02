"""The verifier: the rules that every graph obeys, before and after each pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from axloom.errors import InvalidIRError
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, FiniteOr, IndexValue, Tensor, reads_in, walk
from axloom.ir.graph import Compute, Graph, Node, Region, Scan, Scatter, Sort
from axloom.ir.index import Var, hint

_SORTED = [[dtype] * count for dtype in (DType.INT32, DType.INT64) for count in (1, 2)]


def verify_graph(graph: Graph) -> None:
    defined = set(graph.inputs)
    _verify_nodes(graph.nodes, defined)
    for tensor in (*graph.inputs, *graph.needed):
        require(tensor in defined, f"{tensor.name} is never computed")
        require(tensor.strides is not None, f"{tensor.name} crosses the graph's edge unpinned")
    for target, value in graph.updates:
        require(target in graph.inputs, f"{target.name} is updated but is no input")
        same = (target.shape, target.dtype) == (value.shape, value.dtype)
        require(same, f"{target.name} is updated with another shape or dtype")


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise InvalidIRError(problem)


def _verify_nodes(nodes: Sequence[Node], defined: set[Tensor]) -> None:
    for node in nodes:
        for tensor in node.inputs:
            require(tensor in defined, f"{tensor.name} is read before it is computed")
        for region in node.regions:
            _verify_region(region)
        if isinstance(node, Compute):
            _verify_compute(node)
        elif problem := next(node.problems(), None):
            raise InvalidIRError(problem)
        for result in node.results:
            require(result not in defined, f"{result.name} is computed twice")
            defined.update((result, result.storage))


def _verify_region(region: Region[Node]) -> None:
    defined = set(region.parameters)
    _verify_nodes(region.nodes, defined)
    for result in region.results:
        require(result in defined, f"a region lacks a result: {result.name} is never computed")


def _verify_compute(node: Compute) -> None:
    name = node.result.name
    require(len(set(node.loops)) == len(node.loops), f"{name} uses one variable for two loops")
    require(len(node.results) == len(node.bodies), f"{name} needs one body for each result")
    for result, body in zip(node.results, node.bodies):
        shape = tuple(axis.extent for axis in node.axes)
        require(result.shape == shape, f"{result.name} has shape {result.shape}, loops {shape}")
        is_rounded = isinstance(node, Scan) and result.dtype.is_float and body.dtype.is_float
        is_alike = result.dtype is body.dtype or is_rounded
        require(is_alike, f"{result.name} is {result.dtype}, not {body.dtype}")
        folds = getattr(node, "combiner", None) is not None
        require(not (folds and body.dtype.is_half), f"{name} accumulates in a 16-bit float")
    for read in node.reads:
        require(len(read.at) == len(read.tensor.shape), f"{name} reads with the wrong rank")
        require(read.dtype is not DType.OPAQUE, f"{name} reads the opaque {read.tensor.name}")
    for read in reads_in(e.term for e in walk(node.expressions) if isinstance(e, FiniteOr)):
        require(read.tensor.strides is not None, f"{name} recomputes from an unpinned tensor")
    if isinstance(node, Scatter):
        fits = len(node.at) == len(node.axes) and node.value.dtype is node.result.dtype
        require(fits, f"{name} is updated with the wrong rank or dtype")
        _require_bound(name, node.bodies, node.axes)
        _require_bound(name, [node.value, *map(IndexValue, node.at)], node.over)
    elif isinstance(node, Sort):
        dtypes = [body.dtype for body in node.bodies]
        require(dtypes in _SORTED, f"{name} sorts other keys than one or two int32 or int64")
        require(len(node.over) == 1, f"{name} sorts over {len(node.over)} loops, not one")
        has_enough = hint(node.axes[node.dim].extent) <= hint(node.over[0].extent)
        require(has_enough, f"{name} takes more keys than a row has")
        _require_bound(name, node.bodies, node.batch + node.over)
    else:
        _require_bound(name, node.bodies, node.loops)


def _require_bound(name: str, exprs: Iterable[Expr], loops: Sequence[Var]) -> None:
    for expr in exprs:
        stray = expr.variables.difference(loops)
        require(not stray, f"{name} uses {set(stray)} outside its loops")
