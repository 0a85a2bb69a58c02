"""Pad a convolution's image ahead of it, so that its windows can be read in place.

y[i] = sum over k of (x[i + k - 1] if inside else 0) * w[k]

p[j] = x[j - 1] if inside else 0
y[i] = sum over k of p[i + k] * w[k]
"""

from __future__ import annotations

from axloom.ir.axes import point_of
from axloom.ir.expr import Const, Read, Tensor, When, walk, when
from axloom.ir.graph import Map, Reduce
from axloom.ir.index import Index, Var, bounds_of, is_within, variables_of
from axloom.ir.rewrite import Rewriter


def with_padded_image(node: Reduce, image: Read) -> tuple[Map, Reduce] | None:
    """None unless `image`, perhaps widened, is guarded by the ends of its own axes alone."""
    choices = [expr for expr in walk(node.bodies) if isinstance(expr, When)]
    if len(choices) != 1 or not isinstance(choices[0].otherwise, Const):
        return None
    (choice,) = choices
    if choice.then is not image.to(choice.dtype):
        return None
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
    padded = Tensor(f"{image.tensor.name}_padded", tuple(a.extent for a in axes), choice.dtype)
    body = when(conditions.values(), image.tensor[tuple(source)].to(choice.dtype), choice.otherwise)
    rewriter = Rewriter(replace=lambda expr: padded[tuple(at)] if expr is choice else expr)
    return Map((padded,), tuple(axes), (body,), node.origins), node.rewritten(rewriter)
