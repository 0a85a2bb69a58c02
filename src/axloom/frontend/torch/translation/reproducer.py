"""An ATen graph as a Python script that reproduces a failure. It holds no tensor's contents."""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node


def aten_script(module: GraphModule) -> str:
    program, examples = _program(
        module, list(module.graph.nodes), module.graph.output_node().args[0]
    )
    mode = "symbolic" if _is_symbolic(examples) else "fake"
    return "\n".join(
        [
            '"""Reproduces a failure of axloom. It translates a graph, and runs nothing."""\n',
            "import pkgutil\n",
            "import torch",
            "from torch.fx.experimental.proxy_tensor import make_fx\n",
            "from axloom.frontend.torch.translation.translate import translate\n\n",
            program,
            f"translate(make_fx(program, tracing_mode={mode!r})(*inputs))\n",
        ]
    )


def training_script(joint: GraphModule, result_count: int) -> str:
    """For a failure to split `joint`. The script differentiates its forward half again."""
    outputs = list(cast(Any, joint.graph.output_node().args[0]))
    results, gradients = outputs[:result_count], outputs[result_count:]
    needed = set(results)
    for node in reversed(joint.graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    nodes = [node for node in joint.graph.nodes if node in needed]
    wanted = {x for x, g in zip(joint.graph.find_nodes(op="placeholder"), gradients) if g}
    program, _ = _program(joint, nodes, results, wanted)
    return "\n".join(
        [
            '"""Reproduces a failure of axloom. It compiles a graph, and runs nothing."""\n',
            "import pkgutil\n",
            "import torch\n",
            "import axloom",
            "import axloom.frontend.torch.backend\n\n",
            program,
            "with torch.enable_grad():",
            "    axloom.explain(program, *inputs)\n",
        ]
    )


def _program(
    module: GraphModule, nodes: Sequence[Node], results: Any, differentiated: Container[Node] = ()
) -> tuple[str, list[Any]]:
    """SizeSource that defines `program` and its `inputs`, and the examples that those stand for."""
    names = {node: f"v{number}" for number, node in enumerate(nodes) if node.op != "output"}
    inputs: dict[Node, Any] = {}
    body = []
    for node, name in names.items():
        if node.op == "placeholder":
            inputs[node] = node.meta.get("val")
        elif node.op == "get_attr":
            inputs[node] = operator.attrgetter(cast(str, node.target))(module)
        else:
            arguments = [_source(argument, names) for argument in node.args]
            arguments += [f"**{_source(node.kwargs, names)}"] if node.kwargs else []
            body.append(f"    {name} = {_function(node.target)}({', '.join(arguments)})")
    lines = [
        f"def program({', '.join(names[node] for node in inputs)}):",
        *body,
        f"    return {_source(results, names)}",
        "\n\ninputs = [",
        *(
            f"    {_blank(value)}{'.requires_grad_()' if node in differentiated else ''},"
            for node, value in inputs.items()
        ),
        "]",
    ]
    return "\n".join(lines), list(inputs.values())


def _is_symbolic(examples: Sequence[Any]) -> bool:
    sizes = (n for value in examples for n in getattr(value, "shape", [value]))
    return any(isinstance(n, torch.SymInt) for n in sizes)


def _function(target: Any) -> str:
    if not isinstance(target, torch._ops.OpOverload):
        return f"pkgutil.resolve_name({f'{target.__module__}:{target.__name__}'!r})"
    if not all(word.isidentifier() for word in str(target).split(".")):
        raise ValueError(f"the operator {target} cannot be named in source")
    return f"torch.ops.{target}"


def _blank(example: Any) -> str:
    if not isinstance(example, torch.Tensor):
        return _literal(_example_value(example))
    shape, strides = ([*map(_example_value, ns)] for ns in (example.shape, example.stride()))
    return f"torch.empty_strided({shape}, {strides}, dtype={example.dtype})"


def _example_value(value: Any) -> Any:
    """The example value of a symbolic number. Unlike `int`, this adds no guard."""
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
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    return _literal(value)


def _literal(value: object) -> str:
    """Source for a number, a string or None."""
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{float(value)}')"
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as source")
