"""Takes the tests for padding out of a convolution's sum, so that it can run in register tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from axloom import costs
from axloom.compiler.simplify.recomputation import or_direct_sum
from axloom.ir.axes import has_windows, is_unguarded, point_of
from axloom.ir.builder import copy_into
from axloom.ir.checks import can_raise, may_raise
from axloom.ir.combiners import SUM
from axloom.ir.contraction import narrowed
from axloom.ir.expr import Call, Const, Read, Tensor, When, reads_in, walk, when
from axloom.ir.graph import Graph, Map, Node, Reduce
from axloom.ir.index import Index, Var, bounds_of, dense_strides, hint, is_within, variables_of
from axloom.ir.rewrite import Rewriter


def with_padding_multiplied(graph: Graph) -> Graph:
    """Turn a sum that skips the terms outside an image into a sum of products.

        y[i] = sum over k of (x[i - k] * w[k] if inside else 0)
        =>  s[i] = sum over k of (x[i - k] if inside else 0) * w[k]
            y[i] = s[i] if that is finite, or else the first sum

    The two differ only where a weight that is not finite meets the padding, and there `s` is NaN.
    """
    return replace(graph, nodes=tuple(part for node in graph.nodes for part in _multiplied(node)))


def _multiplied(node: Node) -> Iterator[Node]:
    match node:
        case Reduce(bodies=(When(conditions, Call("mul", (pixel, weight)), Const(0)) as term,)) if (
            node.combiner is SUM
            and has_windows(node)
            and not can_raise(node)
            and all(map(is_unguarded, reads_in([weight])))
        ):
            sums = replace(node, bodies=(when(conditions, pixel, 0) * weight,))
        case _:
            yield node
            return
    if not term.dtype.is_float:
        yield sums
        return
    result = Tensor(f"{node.result.name}_padded", node.result.shape, term.dtype)
    exact = or_direct_sum(result[point_of(node.axes)], node.over, term)
    yield replace(sums, results=(result,))
    yield Map(node.results, node.axes, (exact,), node.origins)


def with_short_rows_transposed_first(graph: Graph) -> Graph:
    """Transpose an image in a kernel of its own before it is padded, if its rows are short.

    A plain transposition moves whole squares that span the rows. One that pads goes row by row.
    """
    nodes: list[Node] = []
    copies: dict[tuple[Tensor, int], Tensor] = {}
    for node in graph.nodes:
        if isinstance(node, Map) and (key := _transposed_source(node)):
            (source, last), shape = key, key[0].shape
            if key not in copies:
                others = dense_strides((*shape[:last], *shape[last + 1 :], shape[last]))
                strides = (*others[:last], 1, *others[last:-1])
                copies[key] = Tensor(source.name, shape, source.dtype, strides)
                nodes.append(copy_into(copies[key], source, node.origins))
            node = node.reading({source: copies[key]})
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), barriers=graph.barriers.union(copies.values()))


def _transposed_source(node: Map) -> tuple[Tensor, int] | None:
    """The large pinned image that `node` pads, and its axis that the result has last."""
    is_padding = isinstance(node.body, When) and len(node.reads) == 1
    if not is_padding or node.result.layout[-1:] != (1,):
        return None
    (read,), channels = node.reads, node.axes[-1]
    image = read.tensor
    if image.strides is None or read.children or channels not in read.at[:-1]:
        return None
    is_short = image.strides[-1] == 1 < hint(image.shape[-1]) <= costs.SHORT_IMAGE_ROW
    is_whole = hint(node.result.size) >= max(hint(image.size), costs.PARALLEL_WORK)
    has_squares = hint(channels.extent) >= costs.TRANSPOSE_ROWS
    return (image, read.at.index(channels)) if is_short and is_whole and has_squares else None


def with_padded_image(node: Reduce, image: Read) -> tuple[Map, Reduce] | None:
    """Pad a convolution's image beforehand, so that its windows can be read without guards.

        y[i] = sum over k of (x[i + k - 1] if inside else 0) * w[k]
        =>  p[j] = x[j - 1] if inside else 0;    y[i] = sum over k of p[i + k] * w[k]

    Returns None unless the only guard is a test of the image's own indices, with one fill for all.
    """
    choices = [expr for expr in walk(node.bodies) if isinstance(expr, When)]
    if len(choices) != 1 or choices[0].otherwise.variables:
        return None
    (choice,) = choices
    if choice.then is not image.to(choice.dtype) or may_raise([choice.otherwise]):
        return None
    _, fill = narrowed(choice).operands  # The copy is as narrow as the image, if the fill allows.
    axes: list[Var] = []
    at: list[Index] = []
    source: list[Index] = []
    conditions: dict[Index, Index] = {}
    for number, (index, extent) in enumerate(zip(image.at, image.tensor.shape)):
        low, high = bounds_of(index)
        if low is None or high is None:
            return None
        axes.append(Var(f"i{number}", high - low + 1))
        at.append(index - low)
        source.append(position := point_of(axes[-1:])[0] + low)
        for condition in choice.conditions if variables_of(index) else ():
            for sign in (1, -1):
                if not variables_of(rest := condition - sign * index):
                    conditions[condition] = rest + sign * position
        # The copy also reads between the windows, so it must not rely on their bounds.
        if not is_within(position, extent):
            conditions |= {position: position, extent - 1 - position: extent - 1 - position}
    if not all(condition in conditions for condition in choice.conditions):
        return None
    padded = Tensor(f"{image.tensor.name}_padded", tuple(a.extent for a in axes), fill.dtype)
    body = when(conditions.values(), image.tensor[tuple(source)].to(fill.dtype), fill)
    read = padded[tuple(at)].to(choice.dtype)
    rewriter = Rewriter(replace=lambda expr: read if expr is choice else expr)
    return Map((padded,), tuple(axes), (body,), node.origins), node.rewritten(rewriter)
