"""Tracing for `axloom.export`, by way of `torch.export`."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule
from torch.fx import traceback as fx_traceback

from axloom.errors import ExportError
from axloom.frontend.torch.aten.layouts import IR_DTYPES
from axloom.frontend.torch.aten.origins import origin_of
from axloom.frontend.torch.aten.size_guards import SizeGuards
from axloom.frontend.torch.aten.source_lines import CallLines, line_of_error
from axloom.frontend.torch.operators.seeds import seed_nodes
from axloom.frontend.torch.rewrites.distributions import DISTRIBUTIONS
from axloom.frontend.torch.rewrites.eager_strides import EAGER_STRIDES
from axloom.frontend.torch.rewrites.foreach import FOREACH
from axloom.frontend.torch.rewrites.resizing import ResizingAsEager
from axloom.frontend.torch.translation.translate import translate
from axloom.ir.dtype import DType
from axloom.ir.graph import External
from axloom.shipping.container import Weight
from axloom.shipping.encoding import refusal
from axloom.shipping.tracing import Request, Traced
from axloom.shipping.trees import Tree, tree_of

aten = torch.ops.aten

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_SETTLED_BY_TRACING = (aten._assert_tensor_metadata.default,)
_NOISY_LOGGERS = "torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def dtype_of(name: str, example: torch.Tensor) -> DType:
    dtype = _checked_dtype(name, example)
    if dtype is DType.BFLOAT16:
        raise ExportError(
            f"{name} is bfloat16, which NumPy lacks.\nTake float32, and convert inside the model."
        )
    return dtype


def trace(request: Request) -> Traced:
    results: list[Tree] = []
    flat = _Flat(request, results.append)
    for name, state in (*flat.named_parameters(), *flat.named_buffers()):
        _require_on_cpu(name.removeprefix("model."), state)
    program = _exported(flat, request)
    module = program.graph_module
    _refuse_state(program, request)
    _drop_settled_checks(module)
    placeholders = list(module.graph.find_nodes(op="placeholder"))
    first_argument = len(placeholders) - len(request.examples)
    translation = translate(module)
    graph = translation.graph
    for node in graph.nodes:
        if isinstance(node, External):
            raise refusal(node.origins[0], node.reason)
    held = [*_state(program), *[None] * len(request.examples)]
    held += (("constant", constant) for constant in translation.constants)
    arguments, weights = {}, {}
    for tensor, position in zip(graph.inputs, translation.input_positions):
        if (named := held[position]) is None:
            arguments[tensor] = position - first_argument
        else:
            weights[tensor] = named[0], _weight(*named)
    guards = SizeGuards(request, [node.meta["val"] for node in placeholders[first_argument:]])
    assert translation.recipes is None, "each result is a fresh copy"
    sizes = guards.of_symbols(graph.symbols)
    return Traced(graph, arguments, weights, sizes, guards.conditions(), results[-1])


class _Flat(torch.nn.Module):
    """Takes and gives tensors alone."""

    def __init__(self, request: Request, note_results: Callable[[Tree], None]) -> None:
        super().__init__()
        owner = getattr(request.function, "__self__", request.function)
        self.model = owner if isinstance(owner, torch.nn.Module) else None
        self._request, self._note_results = request, note_results

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        request, sizes = self._request, dict[str, Any]()
        for tensor, example in zip(tensors, request.examples):
            for extent, name in zip(tensor.shape, example.shape):
                if isinstance(name, str):
                    torch._check(extent == sizes.setdefault(name, extent))
        args, kwargs = request.arguments(tensors)
        results: list[tuple[str, Any]] = []
        with fx_traceback.preserve_node_meta(), ResizingAsEager(), CallLines(sys._getframe()):
            returned = request.function(*args, **kwargs)
        self._note_results(tree_of(returned, "result", is_array, results))
        return [_fresh(tensor) for _, tensor in results]


def _fresh(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy has no bfloat16, and float32 holds it exactly."""
    wide = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
    return wide.clone(memory_format=torch.contiguous_format)


def _exported(flat: _Flat, request: Request) -> ExportedProgram:
    # Copies are row-major and distinct, as the arguments of a loaded model are taken to be.
    examples = tuple(_fresh(each.value.detach()) for each in request.examples)
    axes = tuple(
        {axis: Dim.AUTO for axis, name in enumerate(each.shape) if name in request.symbols}
        for each in request.examples
    )
    try:
        with torch.inference_mode(False), torch.no_grad(), _quietly():
            free = (axes,) if request.symbols else None
            program = torch.export.export(flat, examples, dynamic_shapes=free, strict=False)
            return _guarding(_guarding(program).run_decompositions(_decompositions()))
    except ExportError:
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if "data-dependent" in cause:
            cause = "a size or a branch depends on the contents of a tensor"
        raise ExportError(f"the model cannot be traced: {cause}{line_of_error(error)}") from error


def _guarding(program: ExportedProgram) -> ExportedProgram:
    """`torch.export` has stopped recording guards, and decompositions may still need some."""
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    if mode and mode.shape_env:
        mode.shape_env.frozen = False
    return program


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch logs a traceback and prints a graph for an error that it then raises."""
    printed, loggers = io.StringIO(), list(map(logging.getLogger, _NOISY_LOGGERS))

    def is_no_complaint(record: logging.LogRecord) -> bool:
        return record.levelno < logging.WARNING

    for logger in loggers:
        logger.addFilter(is_no_complaint)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(printed):
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            warnings.filterwarnings("error", "The tensor attribute.* assigned during export")
            # A recurrent module lists its own parameters anew.
            warnings.filterwarnings("ignore", r"The tensor \w+ (\S+\._flat_weights\S+ )+w\w+ assig")
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_no_complaint)
    print(printed.getvalue(), end="", file=sys.stderr)


def _decompositions() -> dict[Any, Any]:
    """Down to the operators that `torch.compile` hands over, and no further."""
    table = torch.export.default_decompositions()
    composite = {
        op: rule
        for op, rule in table.items()
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)
    }
    return composite | DISTRIBUTIONS | FOREACH | EAGER_STRIDES


def _refuse_state(program: ExportedProgram, request: Request) -> None:
    advice = "For a module, call eval() first."
    for node in seed_nodes(program.graph_module):
        origin = origin_of(node)
        raise ExportError(
            f"the model draws random numbers.\n{origin.quoted}\n"
            f"{advice} Otherwise, pass the numbers in."
        )
    arguments = [s.arg.name for s in program.graph_signature.input_specs][-len(request.examples) :]
    names = dict(zip(arguments, (each.name for each in request.examples)))
    for spec in program.graph_signature.output_specs:
        if spec.kind is OutputKind.TOKEN:
            raise ExportError(
                "the model has an effect, such as a check or a print, to run in order"
            )
        if spec.kind is not OutputKind.USER_OUTPUT:
            name = names.get(spec.target or "", str(spec.target).removeprefix("model."))
            raise ExportError(
                f"the model writes to {name}, and an exported one changes nothing.\n"
                f"{advice} Otherwise, return the new value."
            )


def _drop_settled_checks(module: GraphModule) -> None:
    for node in reversed(module.graph.nodes):
        if node.target in _SETTLED_BY_TRACING:
            module.graph.erase_node(node)


def _state(program: ExportedProgram) -> Sequence[tuple[str, Any]]:
    stored = {**program.constants, **program.state_dict}
    return [
        (str(spec.target).removeprefix("model."), stored.get(spec.target or ""))
        for spec in program.graph_signature.input_specs
        if spec.kind is not InputKind.USER_INPUT
    ]


def _weight(name: str, tensor: Any) -> Weight:
    if not isinstance(tensor, torch.Tensor):
        raise ExportError("the model reads the storage behind a tensor, as with as_strided")
    dtype, plain = _checked_dtype(name, tensor), tensor.detach().resolve_neg()
    return Weight(dtype, (plain.view(torch.uint16) if dtype is DType.BFLOAT16 else plain).numpy())


def _checked_dtype(name: str, tensor: torch.Tensor) -> DType:
    _require_on_cpu(name, tensor)
    if tensor.dtype not in IR_DTYPES or tensor.layout is not torch.strided:
        raise ExportError(f"{name} is a {tensor.layout} tensor of {tensor.dtype}, which cannot run")
    return IR_DTYPES[tensor.dtype]


def _require_on_cpu(name: str, tensor: torch.Tensor) -> None:
    if hasattr(tensor, "full_tensor"):
        raise ExportError(
            f"{name} is a DTensor, and an exported model runs in one process.\n"
            "Export a model that is not sharded; .full_tensor() gathers each weight for it."
        )
    if tensor.device.type != "cpu":
        raise ExportError(
            f"{name} is on the {tensor.device.type} device, and exported models run on the CPU.\n"
            'Move the model and its example arguments there with .to("cpu").'
        )
