"""A graph as a Python script that builds and compiles it again.

It holds shapes, dtypes and operations: no tensor's contents, file name or source line. Text goes
in only as string literals.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from axloom.hardware import Gpu, Target
from axloom.ir import combiners
from axloom.ir.dtype import DType
from axloom.ir.expr import Lookup
from axloom.ir.graph import External, Graph, Origin
from axloom.ir.index import Atom, Sum, Symbol, Var
from axloom.options import Options


def graph_script(graph: Graph, options: Options, target: Target) -> str:
    job = [graph, options, target]
    # The order in which atoms were made is the order of a polynomial's terms.
    atoms = sorted((x for x in _parts_first(job) if isinstance(x, Atom)), key=lambda a: a.serial)
    parts = _parts_first([*atoms, *job])
    names = {id(part): f"v{number}" for number, part in enumerate(parts)}

    def written(values: Sequence[Any]) -> str:
        return ", ".join(_source(value, names) for value in values)

    classes = sorted({(type(part).__module__, type(part).__name__) for part in parts})
    return "\n".join(
        [
            '"""Reproduces a failure of axloom. It compiles a graph, and runs nothing."""\n',
            "from axloom import pipeline",
            "from axloom.targets.cuda import passes as gpu",
            "from axloom.runtime.cpu.numpy_host import NumpyHost",
            "from axloom.ir import combiners",
            "from axloom.ir.dtype import DType",
            *(f"from {module} import {name}" for module, name in classes),
            "",
            *(f"{names[id(p)]} = {type(p).__name__}({written(_arguments(p))})" for p in parts),
            f"gpu.programs(pipeline.fuse({written(job)}).steps, {written(job[1:])})\n"
            if isinstance(target, Gpu)
            else f"pipeline.compile_for({written(job)}, NumpyHost())\n",
        ]
    )


def literal(value: object) -> str:
    """Source for a number, a string or None."""
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{float(value)}')"
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as source")


def _source(value: Any, names: dict[int, str]) -> str:
    if id(value) in names:
        return names[id(value)]
    if isinstance(value, tuple | frozenset):
        items = [_source(item, names) for item in value]
        listed = f"({', '.join(items)}{',' * (len(items) == 1)})"
        return listed if isinstance(value, tuple) else f"frozenset({listed})"
    if isinstance(value, DType):
        return f"DType.{value.name}"
    if isinstance(value, combiners.Combiner):
        return next(f"combiners.{name}" for name, c in vars(combiners).items() if c is value)
    return literal(value)


def _arguments(part: Any) -> Sequence[Any]:
    """What its class is called with."""
    match part:
        case Origin():
            return [part.operation]
        case External():
            details = (
                part.origins,
                "",
                part.is_library,
                part.replaces_part_of,
                part.may_return_views,
            )
            return part.results, part.inputs, None, *details
        case Var():
            return part.name, part.extent
        case Symbol():
            return part.name, part.hint, part.minimum
        case Lookup():
            return part.value, part.extent
        case Atom():
            return part.operands
        case Sum():
            return [part.terms]
    return [getattr(part, field.name) for field in dataclasses.fields(part)]


def _parts_first(roots: Sequence[Any]) -> list[Any]:
    """Each object that `roots` are made of, after those that it is made of."""
    done: dict[int, Any] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        part, expanded = stack.pop()
        if expanded:
            done[id(part)] = part
        elif id(part) not in done:
            stack.append((part, True))
            stack += [(inner, False) for inner in _objects_in(_arguments(part))][::-1]
    return list(done.values())


def _objects_in(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple | frozenset):
            yield from _objects_in(value)
        elif isinstance(value, Atom | Sum) or (
            dataclasses.is_dataclass(value) and not isinstance(value, combiners.Combiner)
        ):
            yield value
