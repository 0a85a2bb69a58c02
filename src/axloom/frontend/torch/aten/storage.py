"""PyTorch's values as data for `ir.codec`. Importing this module registers their types.

Operators, functions and classes are stored by name, and never as code. So only those that belong to
PyTorch, to Python's arithmetic or to this front end can be stored, and custom operators.
"""

from __future__ import annotations

import operator
import pkgutil
import sys
import types
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node

from axloom.frontend.torch.aten.nodes import FRAMEWORK_FOLDERS
from axloom.ir.codec import Unstorable, register
from axloom.runtime.host import span

_NAMED_MODULES = (
    *("torch.", "builtins.", "operator.", "_operator.", "math."),
    *("axloom.frontend.torch.aten.", "axloom.frontend.torch.translation."),
)


@dataclass(frozen=True)
class NamedTarget:
    """A function or an operator that is to be stored by its name."""

    target: Any


def name_of_target(target: Any) -> str:
    """A name that finds exactly this object, as "module:path". Raises `Unstorable` if none does."""
    if isinstance(target, OpOverload | OpOverloadPacket):
        return f"torch:ops.{target}"
    if isinstance(target, HigherOrderOperator):
        return f"{type(target).__module__}:torch.ops.higher_order.{target.name()}"
    if target is types.NoneType:
        return "types:NoneType"
    module = getattr(getattr(target, "__objclass__", target), "__module__", None) or ""
    # A user's replacement for one of PyTorch's functions may have copied its name.
    code = getattr(target, "__code__", None)
    is_original = code is None or code.co_filename.startswith(FRAMEWORK_FOLDERS)
    if is_original and f"{module}.".startswith(_NAMED_MODULES):
        for path in (getattr(target, key, "?") for key in ("__name__", "__qualname__")):
            found: Any = sys.modules.get(module)
            for part in path.split("."):
                found = getattr(found, part, None)
            if found is target:
                return f"{module}:{path}"
    raise Unstorable(f"{target!r} is not one of PyTorch's own functions")


def _target_named(name: str) -> Any:
    module, _, path = name.partition(":")
    try:
        if path.startswith("torch.ops."):  # Importing its module defines a higher-order operator.
            pkgutil.resolve_name(module)
            return operator.attrgetter(path.removeprefix("torch."))(torch)
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise Unstorable(f"{path} is not defined; import the library that defines it") from error


def _tensor_data(tensor: torch.Tensor) -> tuple[Any, ...]:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor.is_meta
    if not is_plain or is_lazy or tensor.is_nested or tensor.is_quantized or tensor.requires_grad:
        raise Unstorable("a constant is not a plain tensor")
    shape, strides = tuple(tensor.shape), tensor.stride()
    with unset_fake_temporarily():
        memory = tensor.as_strided([span(shape, strides)], [1]).cpu().view(torch.uint8).numpy()
    return memory, tensor.dtype, shape, strides, tensor.device


def _tensor(data: tuple[Any, ...]) -> torch.Tensor:
    memory, dtype, shape, strides, device = data
    with unset_fake_temporarily(), torch.inference_mode(False):
        flat = torch.empty(memory.size // dtype.itemsize, dtype=dtype, device=device)
        flat.view(torch.uint8).copy_(torch.from_numpy(memory))
        return flat.as_strided(shape, strides)


def _graph_data(module: GraphModule) -> tuple[Any, ...]:
    """One tuple for each node. Of a node's metadata, only the stack trace is kept."""
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def tagged(value: Any) -> Any:
        if isinstance(value, Node):
            return "node", numbers[value]
        if isinstance(value, dict):
            return "dict", *map(tagged, value.items())
        if isinstance(value, slice):
            return "slice", *map(tagged, (value.start, value.stop, value.step))
        if isinstance(value, list) or type(value) is tuple:
            return "list" if isinstance(value, list) else "tuple", *map(tagged, value)
        return ("value", value) if isinstance(value, tuple) else value

    def row(node: Node) -> tuple[Any, ...]:
        if node.op == "call_module":
            raise Unstorable(f"the graph calls the module {node.target}")
        target = name_of_target(node.target) if node.op == "call_function" else node.target
        held = operator.attrgetter(str(target))(module) if node.op == "get_attr" else None
        arguments = tagged(node.args), tagged(node.kwargs)
        return node.op, node.name, target, *arguments, held, node.meta.get("stack_trace")

    return tuple(map(row, numbers))


def _graph(rows: tuple[Any, ...]) -> GraphModule:
    graph, nodes, attributes = Graph(), list[Node](), {}
    containers: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}
    containers["slice"] = lambda parts: slice(*parts)

    def untagged(value: Any) -> Any:
        if type(value) is not tuple:
            return value
        tag, *parts = value
        if tag in containers:
            return containers[tag](map(untagged, parts))
        return nodes[parts[0]] if tag == "node" else parts[0]

    for op, name, target, args, kwargs, held, stack_trace in rows:
        if op == "get_attr":
            attributes[target] = held
        found = _target_named(target) if op == "call_function" else target
        nodes.append(graph.create_node(op, found, untagged(args), untagged(kwargs), name))
        nodes[-1].meta["stack_trace"] = stack_trace
    return GraphModule(attributes, graph)


def torch_settings() -> tuple[Any, ...]:
    """The versions and global settings that tracing or translation may depend on, for a key."""
    backends = torch.backends
    configs: Any = torch._dynamo.config, torch._functorch.config, torch.fx.experimental._config
    dynamo, *others = (config.get_config_copy() for config in configs)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    switches = sorted(name for name in dir(torch._C) if name.endswith("_sdp_enabled"))
    switches += ["_get_sdp_priority_order", "_get_math_sdp_allow_fp16_bf16_reduction"]
    switches += ["_get_mkldnn_enabled", "_get_cudnn_enabled", "_get_nnpack_enabled"]
    switches += ["_get_deterministic_fill_uninitialized_memory", "_is_view_replay_enabled"]
    return (
        (sys.version, str(torch.__version__), torch.version.git_version),
        (backends.cpu.get_cpu_capability(), *map(torch.cuda.get_device_name, gpus)),
        # Gradient mode, autocast, the default dtype, determinism, TF32 and the thread count.
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        (torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        {name: getattr(torch._C, name)() for name in switches},
        (bool(backends.opt_einsum.enabled), str(backends.opt_einsum.strategy)),
        others,
        {name: value for name, value in dynamo.items() if isinstance(value, int)},
        torch._inductor.config.post_grad_fusion_options,  # PyTorch's partitioner reads these.
    )


_kind: type
for _kind in (OpOverload, OpOverloadPacket, HigherOrderOperator, type):
    register(_kind, "torch.target", name_of_target, _target_named)
for _kind in (torch.dtype, torch.layout, torch.memory_format):
    register(_kind, "torch.constant", str, pkgutil.resolve_name)
register(
    NamedTarget,
    "torch.function",
    lambda n: name_of_target(n.target),
    lambda n: NamedTarget(_target_named(n)),
)
register(torch.device, "torch.device", str, torch.device)
register(torch.Size, "torch.Size", tuple, torch.Size)
register(torch.Tensor, "torch.Tensor", _tensor_data, _tensor)
register(GraphModule, "torch.GraphModule", _graph_data, _graph)
