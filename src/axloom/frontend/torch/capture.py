"""Tracing PyTorch code down to the functional ATen graph that `translate` takes.

| Entry point     | Tracer               | Why that tracer                                       |
|-----------------|----------------------|-------------------------------------------------------|
| `torch.compile` | `trace_dynamo_graph` | Dynamo has run, and AOTAutograd supplies the wrappers |
| `axloom.export` | `trace_with_export`  | Sizes stay symbolic, and weights keep their names     |
| Sharding        | `trace_function`     | The forward and backward passes must be one graph     |

All three stop at the same operators, apply `DECOMPOSITIONS`, correct the same differences from
eager, and record the user's source line on each node.
"""

from __future__ import annotations

import contextlib
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext, detect_fake_mode
from torch._library.effects import EffectType
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import make_fx, maybe_enable_thunkify
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from axloom.frontend.torch.aten.composites import replacing_composites
from axloom.frontend.torch.aten.corrections import correct_for_tracing, without_onednn
from axloom.frontend.torch.aten.decompositions import EAGER_STRIDES, FOREACH
from axloom.frontend.torch.aten.nodes import FRAMEWORK_FOLDERS, calls_of
from axloom.frontend.torch.aten.randomness import DISTRIBUTIONS
from axloom.frontend.torch.aten.resizing import BY_FACTORS

_LAZY_ZEROS = {
    torch.ops.aten._efficientzerotensor.default: (
        lambda size, **options: torch.zeros((), **options).expand(size)
    )
}
"""Some gradients are zeros that have no memory, which kernels could not read. One zero serves."""
DECOMPOSITIONS = DISTRIBUTIONS | FOREACH | EAGER_STRIDES | BY_FACTORS | _LAZY_ZEROS
"""The decompositions that are applied while tracing. All others are applied during lowering."""

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NOT_THE_USERS = (*FRAMEWORK_FOLDERS, contextlib.__file__, "<string>")
"""Prefixes of file names. The last is that of the wrapper which `make_fx` generates."""


@replacing_composites()
def trace_dynamo_graph(
    module: GraphModule, examples: Sequence[Any], **compilers: Any
) -> Callable[..., Any]:
    """Run AOTAutograd, which hands the ATen graphs to `compilers` and wraps what they return."""
    correct_for_tracing(module)
    with _as_part_of_a_split_graph():
        return aot_module_simplified(
            module,
            examples,
            decompositions=DECOMPOSITIONS,
            keep_inference_input_mutations=True,
            **compilers,
        )


@contextlib.contextmanager
def _as_part_of_a_split_graph() -> Iterator[None]:
    """Do what `DistributedDataParallel` expects, if it has split the graph into buckets.

    It asks that the first call give fake results, and means to make that call itself. But a call
    on fake tensors runs in eager, so the first real one would get them. And it prepares for a
    part's backward pass only if it finds that AOTAutograd's counter has moved.
    """
    context = TracingContext.try_get()
    if not (context and context.fakify_first_call):
        yield
        return
    context.fakify_first_call = False
    try:
        yield
    finally:
        context.fakify_first_call = True
    counters["aot_autograd"]["total"] += 1


@replacing_composites()
def trace_with_export(
    module: torch.nn.Module, examples: tuple[Any, ...], dynamic_shapes: Any
) -> ExportedProgram:
    """Trace without gradients. `module` must call the user's code under `running_user_code`."""
    # AOTAutograd always decomposes composite operators, whereas `torch.export` must be asked to.
    composite = {
        op: rule
        for op, rule in torch.export.default_decompositions().items()
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)
    }
    with torch.inference_mode(False), torch.no_grad():
        program = torch.export.export(module, examples, dynamic_shapes=dynamic_shapes, strict=False)
        program = _allow_guards(program).run_decompositions(composite | DECOMPOSITIONS)
    check = torch.ops.aten._assert_tensor_metadata.default  # Tracing has already made this check.
    for node in calls_of(program.graph, check):
        program.graph.erase_node(node)
    return _allow_guards(program)


def _allow_guards(program: ExportedProgram) -> ExportedProgram:
    """`torch.export` has stopped recording guards, but decompositions may still need some."""
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    if mode and mode.shape_env:
        mode.shape_env.frozen = False
    return program


@replacing_composites()
def trace_function(
    function: Callable[..., Any],
    fakes: Sequence[Any],
    with_gradients: bool,
    more_decompositions: Mapping[OpOverload, Callable[..., Any]],
) -> GraphModule:
    """Trace a function on fake tensors and symbols, including any backward pass that it runs.

    `function` must call the user's code under `running_user_code`.
    """
    mode = FunctionalTensorMode()

    def with_token(*tensors: torch.Tensor) -> Any:
        # The token orders the operations that have effects, such as the checks of `linalg`.
        mode._tokens[EffectType.ORDERED] = torch.zeros(0, device="cpu")
        with maybe_enable_thunkify():  # Arithmetic on sizes becomes a node only if it is used.
            return function(*tensors)

    with contextlib.ExitStack() as stack:
        stack.callback(mode._tokens.clear)
        # Libraries ask `is_compiling` before they look at a tensor's contents.
        was_compiling, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
        stack.callback(setattr, torch.compiler, "_is_compiling_flag", was_compiling)
        # oneDNN's LSTM hands its backward pass a workspace of a size that tracing cannot know.
        stack.enter_context(without_onednn())
        # The caller's saved-tensor hooks, such as a checkpoint's, are meant for real tensors.
        while hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(with_gradients),
            torch.autograd.set_multithreading_enabled(False),
            enable_python_dispatcher(),
            fx_traceback.preserve_node_meta(),
        ):
            functional = dispatch_functionalize(with_token, mode)
            table = {**DECOMPOSITIONS, **more_decompositions}
            return make_fx(functional, table, "fake", _allow_non_fake_inputs=True)(*fakes)


@contextlib.contextmanager
def running_user_code(outermost: FrameType) -> Iterator[None]:
    """For code that Dynamo has not seen: note the source lines of its calls.

    `outermost` is the frame that calls the user's code. Frames outside it are ignored.
    """
    lines = _CallLines if torch.compiler.is_exporting() else _OperatorLines
    with fx_traceback.preserve_node_meta(), lines(outermost):
        yield


class _OperatorLines(TorchDispatchMode):
    """Notes the user's line on each operator. A gradient gets the line of its forward operator."""

    supports_higher_order_operators = True

    def __init__(self, outermost: FrameType) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._outermost = outermost
        self._by_autograd_node: dict[int, str] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        differentiating = torch._C._current_autograd_node()
        if differentiating is None:
            text = line_here(self._outermost)
            self._by_autograd_node.setdefault(torch.autograd._get_sequence_nr() - 1, text)
        else:
            text = self._by_autograd_node.get(differentiating._sequence_nr(), "")
        fx_traceback.get_current_meta()["stack_trace"] = text
        return func(*args, **(kwargs or {}))


class _CallLines(TorchFunctionMode):
    """Notes the user's line on each call, for `torch.export`, which traces above the dispatcher."""

    def __init__(self, outermost: FrameType) -> None:
        super().__init__()
        self._outermost = outermost

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fx_traceback.get_current_meta()["stack_trace"] = line_here(self._outermost)
        return func(*args, **(kwargs or {}))


def line_here(outermost: FrameType) -> str:
    """The user's innermost line on the current stack, in the format of an fx stack trace."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame is outermost:
            break
        if not (file := frame.f_code.co_filename).startswith(_NOT_THE_USERS):
            return f'File "{file}", line {line}, in _\n  {linecache.getline(file, line).strip()}'
    return ""


def first_line_of(error: BaseException) -> str:
    """The first line of what a library says, for a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def line_of_error(error: BaseException) -> str:
    """The user's innermost line that `error` passed through, for a message."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not (file := frame.f_code.co_filename).startswith(_NOT_THE_USERS):
            return f"\n  {file}:{line}  {linecache.getline(file, line).strip()}"
    return ""
