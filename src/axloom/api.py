"""The public functions. Each loads the compiler only when it is called."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar, cast, overload

from axloom.errors import KernelError, ShardingError
from axloom.frontend.recognition import holds_torch, intrinsic, name_of
from axloom.interruptions import interruptible
from axloom.nesting import arrays_in, leaves
from axloom.options import Options, checked_precision
from axloom.progress import progress
from axloom.sharding.mesh import as_mesh

if TYPE_CHECKING:
    from pathlib import Path

    from axloom.explanation.plan import Plan
    from axloom.explanation.report import Report
    from axloom.frontend.loop_kernel import LoopKernel
    from axloom.shipping.examples import Frontend
    from axloom.shipping.interface import Interface
    from axloom.shipping.model import Model

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
Extents: TypeAlias = int | Sequence[int]

_USE_KWARGS = "Keyword arguments for the model itself go in a dict, as in kwargs={'mask': mask}."


@overload
def jit(fn: Callable[Arguments, Value], /, **options: Any) -> Callable[Arguments, Value]: ...


@overload
def jit(**options: Any) -> Callable[[Callable[Arguments, Value]], Callable[Arguments, Value]]: ...


@intrinsic
def jit(fn: Callable[..., Any] | None = None, /, **options: Any) -> Callable[..., Any]:
    """Compile a NumPy function at its first call. Use as `@jit` or `@jit(strict=True)`.

    >>> import axloom, numpy as np
    >>> @axloom.jit
    ... def centred(x):
    ...     return x - x.mean()
    >>> centred(np.array([1.0, 2.0, 6.0]))
    array([-2., -1.,  3.])
    """
    parsed = _unrounded(Options.parse(options))
    if fn is None:
        return functools.partial(jit, **options)
    if isinstance(fn, staticmethod | classmethod):
        return cast(Any, type(fn)(jit(fn.__func__, **options)))  # type: ignore[no-any-return]
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"jit takes a function, not {fn!r}")
    from axloom.frontend.numpy.jitted import Jitted

    return Jitted(fn, parsed)


@overload
def kernel(fn: Callable[..., Any], /, **options: Any) -> LoopKernel: ...


@overload
def kernel(**options: Any) -> Callable[[Callable[..., Any]], LoopKernel]: ...


@intrinsic
def kernel(fn: Callable[..., Any] | None = None, /, **options: Any) -> Callable[..., Any]:
    """Compile a function that defines tensors with `compute`, for NumPy or PyTorch arguments.

    >>> import axloom, numpy as np
    >>> @axloom.kernel
    ... def differences(x):
    ...     return axloom.compute(len(x) - 1, lambda i: x[i + 1] - x[i])
    >>> differences(np.array([1.0, 2.0, 6.0]))
    array([1., 4.])
    """
    parsed = _unrounded(Options.parse(options))
    if fn is None:
        return functools.partial(kernel, **options)
    if not isinstance(fn, FunctionType | MethodType | functools.partial):
        raise TypeError(f"kernel takes a Python function, not {fn!r}")
    from axloom.frontend.loop_kernel import LoopKernel

    return LoopKernel(fn, parsed)


@intrinsic
def compute(
    shape: Extents,
    element: Callable[..., Any] | None = None,
    /,
    *,
    name: str | tuple[str, ...] | None = None,
) -> Any:
    """In a kernel, the tensor whose element at `i, j, ...` is `element(i, j, ...)`.

    Without `element` it is a decorator. A tuple of elements gives a tuple of tensors.

    >>> import axloom, numpy as np
    >>> @axloom.kernel
    ... def outer(a, b):
    ...     return axloom.compute((len(a), len(b)), lambda i, j: a[i] * b[j])
    >>> outer(np.array([1, 2]), np.array([3, 4])).tolist()
    [[3, 4], [6, 8]]
    """
    raise _outside_a_kernel("compute")


@intrinsic
def sum_over(extents: Extents, term: Callable[..., Any], /) -> Any:
    """In a kernel, the sum of `term(r, ...)` over every index below `extents`.

    >>> import axloom, numpy as np
    >>> @axloom.kernel
    ... def row_sums(x):
    ...     return axloom.compute(len(x), lambda i: axloom.sum_over(x.shape[1], lambda r: x[i, r]))
    >>> row_sums(np.array([[1, 2], [7, 5]]))
    array([ 3, 12])
    """
    raise _outside_a_kernel("sum_over")


@intrinsic
def max_over(extents: Extents, term: Callable[..., Any], /) -> Any:
    """In a kernel, the greatest `term(r, ...)` over every index below `extents`.

    >>> import axloom, numpy as np
    >>> @axloom.kernel
    ... def row_maxima(x):
    ...     return axloom.compute(len(x), lambda i: axloom.max_over(x.shape[1], lambda r: x[i, r]))
    >>> row_maxima(np.array([[1, 2], [7, 5]]))
    array([2, 7])
    """
    raise _outside_a_kernel("max_over")


@intrinsic
def min_over(extents: Extents, term: Callable[..., Any], /) -> Any:
    """In a kernel, the least `term(r, ...)` over every index below `extents`.

    >>> import axloom, numpy as np
    >>> @axloom.kernel
    ... def row_minima(x):
    ...     return axloom.compute(len(x), lambda i: axloom.min_over(x.shape[1], lambda r: x[i, r]))
    >>> row_minima(np.array([[1, 2], [7, 5]]))
    array([1, 5])
    """
    raise _outside_a_kernel("min_over")


def _outside_a_kernel(name: str) -> KernelError:
    """Tracing a kernel replaces these functions, so their own bodies run only by mistake."""
    return KernelError(f"axloom.{name} works only inside a function under @axloom.kernel")


@intrinsic
def barrier(x: Value) -> Value:
    """Return `x`. In compiled code, nothing that reads it is fused with what computes it.

    >>> import axloom, numpy as np
    >>> len(axloom.explain(lambda x: np.sin(axloom.barrier(np.exp(x))), np.ones(100)).kernels)
    2
    """
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        from axloom.frontend.torch.aten.nodes import barrier as torch_barrier

        return cast(Value, torch_barrier(x))
    return x


@interruptible
@progress("explaining")
def explain(
    fn_or_module: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    profile: bool = False,
    target: str | None = None,
    **options: Any,
) -> Report:
    """Compile a function, a module or a loaded model, and report what a call would run.

    The arguments say whether it is NumPy or PyTorch code; `kwargs` holds those that it takes by
    keyword. Nothing is run, unless PyTorch code has a graph break. The options are those of `jit`.
    With `profile` it is called several times, side effects included, and each kernel is timed.
    With `target="cuda"`, PyTorch code is compiled for a GPU even if its tensors are on the CPU.
    With a `precision`, the report says what each layer is rounded to.

    >>> import axloom, numpy as np
    >>> report = axloom.explain(lambda x: np.exp(x * 2).sum(-1), np.ones((64, 128)))
    >>> len(report.kernels), report.fallbacks
    (1, [])
    """
    from axloom.shipping.model import Model

    parsed, keywords = Options.parse(options, _USE_KWARGS), _keywords(kwargs)
    _require_function("explain", fn_or_module)
    if not isinstance(profile, bool):
        raise TypeError(f"profile takes True or False, not {profile!r}")
    if target not in (None, "cuda"):
        raise ValueError(f'target takes "cuda", or None for where the tensors are, not {target!r}')
    if isinstance(fn_or_module, Model):
        if target:
            raise ValueError('an exported model runs only on the CPU, not for target="cuda"')
        from axloom.shipping.inspection import explain_loaded

        return explain_loaded(fn_or_module, args, keywords, options, profile)
    if _is_for_torch(fn_or_module, leaves((args, keywords))):
        from axloom.frontend.torch.explain import explain_torch

        return explain_torch(fn_or_module, args, keywords, parsed, profile, target == "cuda")
    if target:
        raise ValueError('NumPy code runs only on the CPU, so target="cuda" needs PyTorch tensors')
    from axloom.frontend.numpy.inspection import explain_numpy

    _unrounded(parsed)
    return explain_numpy(fn_or_module, args, keywords, options, profile)


@intrinsic
def shard(x: Value, /, *mesh_dims: str | None) -> Value:
    """Return `x`. Under `plan` and `parallelize`, each axis is sharded over the named mesh dim.

    The annotation is binding: along the mesh dims that it omits, the tensor is replicated.

    >>> import axloom, numpy as np
    >>> def total(x):
    ...     return axloom.shard(x * 2, "data", None).sum()
    >>> axloom.plan(total, np.ones((8, 4)), mesh=axloom.Mesh(data=2)).placements["x"]
    ('data', None)
    """
    torch = sys.modules.get("torch")
    if torch and isinstance(x, torch.Tensor) and torch.compiler.is_compiling():
        from axloom.frontend.torch.aten.nodes import shard as torch_shard

        return cast(Value, torch_shard(x, mesh_dims))
    if not hasattr(x, "ndim"):
        raise TypeError(f"shard takes a tensor or an array, not {type(x).__name__}")
    from axloom.sharding.annotations import fault_in

    if problem := fault_in(mesh_dims, x.ndim, "the tensor"):
        raise ShardingError("\n".join(problem))
    return x


@interruptible
@progress("planning")
def plan(
    fn_or_module: Callable[..., Any],
    /,
    *args: Any,
    mesh: Any,
    shardings: Mapping[str, Sequence[str | None]] | str | None = None,
    fsdp: str | None = None,
    memory: float | None = None,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    **options: Any,
) -> Plan:
    """Work out how a call would be spread over `mesh`. It needs no devices and runs nothing.

    `shardings` maps globs over parameter and argument names to a mesh dim, or None, for each axis.
    With `"auto"`, a search finds the fastest plan that fits in `memory` bytes a device.
    `fsdp` names a mesh dim along which parameters are stored cut, and gathered only while needed.
    `kwargs` are the call's keyword arguments. With `backward`, the plan covers that pass too.

    >>> import axloom, numpy as np
    >>> def mlp(x, up, down):
    ...     return np.maximum(x @ up, 0) @ down
    >>> arrays = np.ones((4, 8)), np.ones((8, 32)), np.ones((32, 8))
    >>> made = axloom.plan(mlp, *arrays, mesh=axloom.Mesh(m=2), shardings={"up": (None, "m")})
    >>> made.placements["down"], [collective.kind for collective in made.collectives]
    (('m', None), ['all_reduce'])
    """
    from axloom.sharding.annotations import parse_shardings

    globs, goal = parse_shardings(shardings, memory)
    settings = as_mesh(mesh), globs, Options.parse(options, _USE_KWARGS)
    keywords = _keywords(kwargs)
    _require_function("plan", fn_or_module)
    if _is_for_torch(fn_or_module, leaves((args, keywords))):
        from axloom.frontend.torch.sharding.planning import Planner, plan_torch

        planner = Planner(*settings, fsdp, goal)
        return plan_torch(fn_or_module, args, keywords, planner, backward, globs)
    if backward:
        raise ShardingError("a NumPy function has no backward pass")
    if fsdp is not None:
        raise ShardingError("a NumPy function has no parameters for fsdp to cut")
    from axloom.frontend.numpy.inspection import plan_numpy

    _unrounded(settings[-1])
    return plan_numpy(fn_or_module, args, keywords, *settings, goal)


def parallelize(
    model: Value,
    /,
    *args: Any,
    mesh: Any,
    shardings: Mapping[str, Sequence[str | None]] | str | None = None,
    fsdp: str | None = None,
    memory: float | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Value:
    """Spread a PyTorch module over the processes that `torchrun` started, as `plan` shows.

    The module is changed in place and returned: its parameters become DTensors. Every rank must
    make the same calls.

    >>> import axloom, os, torch
    >>> mesh, x = axloom.Mesh(model=int(os.environ.get("WORLD_SIZE", 1))), torch.ones(4, 8)
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Linear(32, 2))
    >>> model = axloom.parallelize(model, x, mesh=mesh, shardings={"0.weight": ("model", None)})
    >>> type(model[1].weight).__name__, model(x).shape
    ('DTensor', torch.Size([4, 2]))
    >>> torch.distributed.destroy_process_group()
    """
    from axloom.sharding.annotations import parse_shardings

    globs, goal = parse_shardings(shardings, memory)
    settings = as_mesh(mesh), globs, Options.parse(options, _USE_KWARGS)
    if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module, not {type(model).__name__}")
    from axloom.frontend.torch.sharding import parallel
    from axloom.frontend.torch.sharding.marks import Marks
    from axloom.frontend.torch.sharding.planning import Planner

    planner, marks = Planner(*settings, fsdp, goal), Marks(model, globs)
    with progress(f"parallelizing {name_of(model)}"), marks.installed():
        parallel.parallelize(model, args, _keywords(kwargs), planner, mesh)
    marks.install()
    return cast(Value, model)


@interruptible
def export(
    model_or_fn: Callable[..., Any],
    /,
    *args: Any,
    path: str | os.PathLike[str],
    dynamic: Mapping[str, Sequence[str | None] | Mapping[int, str]] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    precision: str = "float32",
    generate: bool = False,
) -> None:
    """Write a call of a PyTorch or NumPy model, with its weights, to one file for `load`.

    `dynamic` maps an argument's name to a size's name, or None, for each axis. Those sizes stay
    free. `kwargs` are the example call's keyword arguments. With a `precision` of "bfloat16",
    "int8" or "int4", layers are rounded to it, and the file holds only their small weights. With
    `generate`, a Hugging Face model is written with its cache, and the loaded one has `generate`.
    A `SentenceTransformer` needs no example call, and the loaded one has `encode`.

    >>> import axloom, numpy as np, tempfile
    >>> def totals(x):
    ...     return x.sum(axis=1)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/totals.axloom"
    ...     axloom.export(totals, np.ones((4, 8)), path=path, dynamic={"x": ("rows", None)})
    ...     axloom.load(path)
    <axloom model totals.axloom(x: float64[rows, 8])>
    """
    from pathlib import Path

    _require_function("export", model_or_fn)
    keywords, precision = _keywords(kwargs), checked_precision(precision)
    if generate and (keywords or dynamic):
        raise TypeError("generate=True takes no kwargs or dynamic: it makes its own calls")
    with progress(f"exporting {name_of(model_or_fn)}"):
        if generate:
            from axloom.frontend.torch.language.generation import export_for_generation

            export_for_generation(model_or_fn, args, Path(path), precision)
            return
        export_call(model_or_fn, args, keywords, dynamic, Path(path), precision)


@interruptible
def load(
    path: str | os.PathLike[str],
    /,
    *,
    sizes: Mapping[str, int | range] | None = None,
    max_bytes: int | None = None,
    max_steps: int | None = None,
) -> Model:
    """Open a file that `export` wrote. The result is called as the original was, on NumPy arrays.

    With `sizes`, such as `{"batch": 32, "length": range(8, 513)}`, it compiles now for every call
    up to each number and within each range, so that none of them stalls. `max_bytes` and
    `max_steps` limit the memory and the work of a call. By default they grow with the size of the
    weights and the arguments.

    >>> import axloom, numpy as np, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     axloom.export(lambda x: -x, np.ones(2), path=f"{folder}/negative.axloom")
    ...     axloom.load(f"{folder}/negative.axloom")(x=np.array([1.0, 2.0]))
    array([-1., -2.])
    """
    from pathlib import Path

    from axloom.shipping.fields import expect, inside
    from axloom.shipping.limits import Limits
    from axloom.shipping.model import Model, open_source, with_sizes

    limits = Limits(max_bytes, max_steps)
    source = open_source(Path(path).absolute())
    kind: type[Model] = Model
    if is_generator := "generation" in source.contents.documents:
        from axloom.language.generation import LanguageModel

        kind = LanguageModel
    elif "embedding" in source.contents.documents:
        from axloom.language.embeddings import EmbeddingModel

        kind = EmbeddingModel
    with inside(f"cannot load {source.path}"):
        has_state = any(entry.state for entry, _ in source.interface.graphs)
        expect(is_generator or not has_state, "it has state, but no generation config")
        return with_sizes(kind(source, limits), sizes)


def export_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dynamic: Any,
    path: Path,
    precision: str,
    pipeline: Any = None,
) -> Interface:
    """`pipeline` is the sentence-transformers model that `function` was loaded from, if any."""
    from axloom.shipping import exporting

    function = getattr(function, "_orig_mod", function)  # `torch.compile` hides a module's names.
    library = sys.modules.get("sentence_transformers")
    if library and isinstance(function, library.SentenceTransformer):
        pipeline = function
    if pipeline is not None:
        from axloom.frontend.torch.language.embeddings import export_with_embeddings
        from axloom.frontend.torch.language.running import for_inference

        with for_inference(pipeline):
            call = function, args, kwargs, dynamic
            return export_with_embeddings(pipeline, *call, path, precision)
    frontend = _exporter_for(function, (*args, kwargs))
    return exporting.export(frontend, function, args, kwargs, dynamic, path, precision)


def _exporter_for(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Frontend:
    """The front end that traces this call for a file."""
    if _is_for_torch(function, arrays_in(arguments)):
        from axloom.frontend.torch import exporting as from_torch

        return from_torch
    from axloom.frontend.numpy import exporting as from_numpy

    return from_numpy


def _is_for_torch(function: Callable[..., Any], arguments: Iterable[Any]) -> bool:
    """Whether the PyTorch front end takes this call. If it is loaded, it takes one with no
    arrays."""
    import numpy as np

    from axloom.frontend.numpy.jitted import Jitted

    if "torch" not in sys.modules or type(getattr(function, "__func__", function)) is Jitted:
        return False
    given = list(arguments)
    has_arrays = any(isinstance(value, np.ndarray | np.generic) for value in given)
    return holds_torch(function, given) or not has_arrays


def _unrounded(options: Options) -> Options:
    if options.precision != "float32":
        raise ValueError(
            f"precision={options.precision!r} rounds frozen weights, and NumPy code and loop "
            "kernels have none: they read their arrays at each call.\n"
            "Use axloom.export with that precision, which freezes the arrays that the code reads."
        )
    return options


def _require_function(taker: str, given: object) -> None:
    if isinstance(given, type):
        raise TypeError(f"{taker} takes a function or a module, not the class {given.__name__}")
    if not callable(given):
        raise TypeError(f"{taker} takes a function or a module, not {type(given).__name__}")


def _keywords(given: Any) -> dict[str, Any]:
    try:
        return {} if given is None else dict(given)
    except (TypeError, ValueError):
        raise TypeError(f"kwargs takes a dict of arguments, not {type(given).__name__}") from None
