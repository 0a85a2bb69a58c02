"""An ATen graph as a Python script that translates it again. Every tensor in it is blank."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from axloom.reproducer import literal


def aten_script(module: GraphModule) -> str:
    names = {node: f"v{number}" for number, node in enumerate(module.graph.nodes)}
    inputs: dict[str, Any] = {}
    body = []
    for node, name in names.items():
        if node.op == "placeholder":
            inputs[name] = node.meta.get("val")
        elif node.op == "get_attr":
            inputs[name] = operator.attrgetter(node.target)(module)
        elif node.op == "output":
            body.append(f"    return {_source(node.args[0], names)}")
        else:
            arguments = [_source(argument, names) for argument in node.args]
            arguments += [f"**{_source(node.kwargs, names)}"] if node.kwargs else []
            body.append(f"    {name} = {_function(node.target)}({', '.join(arguments)})")
    sizes = (n for value in inputs.values() for n in getattr(value, "shape", [value]))
    mode = "symbolic" if any(isinstance(n, torch.SymInt) for n in sizes) else "fake"
    return "\n".join(
        [
            '"""Reproduces a failure of axloom. It translates a graph, and runs nothing."""\n',
            "import pkgutil\n",
            "import torch",
            "from torch.fx.experimental.proxy_tensor import make_fx\n",
            "from axloom.frontend.torch.translate import translate\n\n",
            f"def program({', '.join(inputs)}):",
            *body,
            "\n\ninputs = [",
            *(f"    {_blank(value)}," for value in inputs.values()),
            "]",
            f"translate(make_fx(program, tracing_mode={mode!r})(*inputs))\n",
        ]
    )


def _function(target: Any) -> str:
    if not isinstance(target, torch._ops.OpOverload):
        return f"pkgutil.resolve_name({f'{target.__module__}:{target.__name__}'!r})"
    if not all(word.isidentifier() for word in str(target).split(".")):
        raise ValueError(f"the operator {target} cannot be named in source")
    return f"torch.ops.{target}"


def _blank(example: Any) -> str:
    if not isinstance(example, torch.Tensor):
        return literal(_example_value(example))
    shape, strides = ([*map(_example_value, ns)] for ns in (example.shape, example.stride()))
    return f"torch.empty_strided({shape}, {strides}, dtype={example.dtype})"


def _example_value(value: Any) -> Any:
    """Unlike `int`, this adds no guard."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.hint if is_symbolic else value


def _source(value: Any, names: Mapping[Node, str]) -> str:
    if isinstance(value, Node):
        return names[value]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_source(item, names) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{k!r}: {_source(v, names)}' for k, v in value.items())}}}"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    return literal(value)
