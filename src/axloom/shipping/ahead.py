"""Compiling for many calls before the first, so that none of them stalls."""

from __future__ import annotations

import contextlib
import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from axloom import costs
from axloom.errors import ArgumentError, LimitError
from axloom.runtime.compiling import compilation_lock
from axloom.runtime.program import SizeValues
from axloom.shipping import fields
from axloom.shipping.interface import Interface, Variant
from axloom.shipping.limits import Limits
from axloom.shipping.plans import Calls, Plans, compile_together

Stated: TypeAlias = Mapping[str, int | range]
"""The `sizes` of `axloom.load`."""


def ranges_of(stated: Stated, defaults: Mapping[str, int | range | None]) -> dict[str, range]:
    """`defaults` has each size of the model, with None for one that must be stated."""
    if not isinstance(stated, Mapping):
        raise ArgumentError(
            f"sizes takes a dict such as {{'batch': 8}}, not {reprlib.repr(stated)}"
        )
    for name in (name for name in stated if name not in defaults):
        known = f"its sizes are {', '.join(defaults)}" if defaults else "all its sizes are fixed"
        raise ArgumentError(f"the model has no size {name!r}: {known}")
    ranges = {}
    for name, value in {**defaults, **stated}.items():
        if value is None:
            raise ArgumentError(f"sizes must give the greatest {name!r}, or a range of it")
        is_count = isinstance(value, int | np.integer) and not isinstance(value, bool)
        found: Any = range(1, int(value) + 1) if is_count else value  # type: ignore[arg-type]
        if not (isinstance(found, range) and found and min(found[0], found[-1]) > 0):
            raise ArgumentError(
                f"the size {name!r} takes a positive integer or a range of them, "
                f"not {reprlib.repr(value)}"
            )
        ranges[name] = found if found.step > 0 else found[::-1]
    return ranges


def require_within(ranges: Mapping[str, range], most: Mapping[str, int]) -> None:
    for name, values in ranges.items():
        if values[-1] > (limit := most.get(name, fields.LARGEST)):
            raise ArgumentError(
                f"sizes has {name}={values[-1]}, but the model needs {name} <= {limit}"
            )


def calls_in(ranges: Mapping[str, range], most: int = costs.MOST_CALLS_TRIED) -> Calls:
    """Each combination, smallest first. Of more than `most`, a sample with both ends of each range.
    What a plan requires of a size is nearly always a bound, so that finds the same plans."""
    axes: dict[str, Any] = {}
    for number, name in enumerate(sorted(ranges, key=lambda name: len(ranges[name]))):
        values, count = ranges[name], max(int(most ** (1 / (len(ranges) - number))), 3)
        if len(values) > count:
            spread = {int(len(values) ** (k / count)) for k in range(1, count - 1)}
            axes[name] = [values[k] for k in sorted({0, *spread, len(values) - 1})]
        else:
            axes[name] = list(values)
        most //= len(axes[name])
    grid = np.meshgrid(*(np.array(each, object) for each in axes.values()), indexing="ij")
    return Calls(dict(zip(axes, (each.ravel() for each in grid))), grid[0].size if axes else 1)


def by_variant(entry: Interface, calls: Calls) -> Iterator[tuple[Variant, Calls]]:
    """The calls that each graph serves. Those that none accepts are left out."""
    for variant in entry.variants:
        accepted = np.ones(calls.length, bool)
        for name, (least, most, _) in variant.sizes.items():
            accepted &= (least <= calls.sizes[name]) & (calls.sizes[name] <= most)
        for condition in variant.conditions:
            accepted &= condition.holds(calls.sizes)
        if accepted.any():
            yield variant, calls.where(accepted)
        calls = calls.where(~accepted)


def stated_calls(entry: Interface, ranges: Mapping[str, range]) -> list[tuple[Variant, Calls]]:
    """`by_variant`, with an error if the ranges go beyond the model, or miss it."""
    require_within(ranges, {n: max(v.sizes[n].most for v in entry.variants) for n in ranges})
    if not (found := list(by_variant(entry, calls_in(ranges)))):
        entry.variant_for({name: values[-1] for name, values in ranges.items()})
    return found


def compile_ahead(
    wanted: Iterable[tuple[Plans, Calls]],
    limits: Limits,
    elements: Callable[[Mapping[str, int]], int],
    is_promised: bool = True,
) -> None:
    """None of the plans may have served a call yet. `elements` is what the limits grow with.

    Unless it `is_promised`, calls that fail or that need many plans are left until they are made.
    """
    most = costs.MOST_STATED_PLANS if is_promised else costs.MOST_UNASKED_PLANS
    errors = () if is_promised else (ArgumentError, LimitError)
    chosen, least_elements = dict[tuple[Plans, SizeValues], None](), 0
    with compilation_lock:
        for plans, calls in wanted:
            least_elements = least_elements or elements(calls.at(0))
            needed = plans.covering(calls, limits, elements)
            with contextlib.suppress(*errors):
                for planned in itertools.islice(needed, most):
                    chosen[plans, planned] = None
            if is_promised and next(needed, None) is not None:
                raise ArgumentError(f"these sizes need over {most} plans of one graph: state fewer")
        compile_together(list(chosen), limits.bytes_for(least_elements))
