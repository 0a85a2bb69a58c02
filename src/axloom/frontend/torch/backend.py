"""The entry point of `torch.compile(model, backend="axloom")`, and of PyTorch's precompilation.

The modules that trace and translate are imported only when a graph is not in the cache.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import warnings
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch._dynamo.aot_compile_types import SerializableCallable
from torch._dynamo.precompile_context import BackendCacheArtifact, PrecompileContext
from torch._guards import detect_fake_mode
from torch.fx import GraphModule

from axloom import pipeline
from axloom.diagnosis.recovery import Recovery
from axloom.errors import AxloomError, DeviceError, FallbackError, FallbackWarning
from axloom.frontend.torch.aten.nodes import calls_of, example_tensors, origin_of
from axloom.frontend.torch.cuda_host import host_for, host_on
from axloom.frontend.torch.dynamo.cache import (
    CacheSlot,
    StoredGraph,
    StoredPass,
    in_wrappers,
    wrappers_of,
)
from axloom.frontend.torch.dynamo.eager import (
    ReportedFailure,
    as_written,
    checked,
    checked_backward,
    compiled_or_eager,
)
from axloom.frontend.torch.dynamo.recompilations import is_early_compilation, note_compilation
from axloom.frontend.torch.dynamo.shortcuts import omit_profiler_marks
from axloom.frontend.torch.dynamo.subclasses import counting_inner_writes
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.translation.calling import GraphCall, Translation
from axloom.interruptions import reraise_interruption
from axloom.ir import codec
from axloom.ir.graph import Graph
from axloom.options import Options
from axloom.progress import progress
from axloom.runtime.cache import cache_key
from axloom.runtime.compiling import without_collections
from axloom.runtime.cuda.host import GpuHost
from axloom.runtime.replanning import LoadedProgram

if TYPE_CHECKING:
    from axloom.frontend.torch.dynamo.aot import AotResult, TranslatedPass

Result = TypeVar("Result")
_Pass = tuple[GraphModule, Translation, TorchHost]

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
"""The modes of `torch.compile`. All are accepted, so that switching back ends takes one edit."""

_PACKED_MATMUL = torch.ops.aten._weight_int4pack_mm_for_cpu.default
_logger = logging.getLogger("axloom")


@progress("compiling a PyTorch graph")
def compile_graph(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode is not None and mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}; the modes are {', '.join(MODES)}")
    compiler = _Compiler(Options.parse(options), replays=mode == "reduce-overhead")
    note_compilation()
    if compiler.options.precision != "float32" and _needs_gradients(gm):
        compiler.options.warn_if_lost_in_training()
    backend_id = getattr(gm, "_backend_id", None)  # PyTorch sets this when it precompiles.
    work = compiler.cached if backend_id is None else compiler.precompiled
    run = compiled_or_eager(lambda: work(gm, example_inputs), gm, compiler.options)
    if run is not compiler.saved_call:  # Its guards may have been dropped.
        compiler.saved = "it runs in eager"
    if compiler.options.freeze:
        run = counting_inner_writes(run, gm, example_inputs)
    run = compiler.lifetime.watching(run, example_inputs)
    omit_profiler_marks()
    if backend_id is None:
        return run
    if isinstance(compiler.saved, bytes) and torch._dynamo.config.caching_precompile:
        PrecompileContext.record_artifact(PrecompiledArtifact(backend_id, compiler.saved))
    return Precompiled(run, compiler.saved)


def _needs_gradients(gm: GraphModule) -> bool:
    results = gm.graph.output_node().all_input_nodes if isinstance(gm, GraphModule) else ()
    return any(getattr(node.meta.get("example_value"), "grad_fn", None) for node in results)


def _may_fix_sizes() -> bool:
    """Whether there are symbolic sizes to guess at. One that `mark_dynamic` names must stay so."""
    sizes = getattr(detect_fake_mode(), "shape_env", None)
    if not (sizes and sizes.var_to_range and is_early_compilation()):
        return False
    contexts = (each.symbolic_context for each in sizes.tracked_fakes or ())
    marks = (mark for each in contexts for mark in getattr(each, "constraint_sizes", None) or ())
    return all(mark is None or mark.warn_only for mark in marks)


def _fix_filter_shapes(aten: GraphModule) -> None:
    """Guard the shape of a convolution's weight, as Dynamo does if that is a parameter."""
    ops = torch.ops.aten
    for op, position in (ops.convolution.default, 1), (ops.convolution_backward.default, 2):
        for node in calls_of(aten.graph, op):
            for size in cast(Any, node.args[position]).meta["val"].shape:
                is_symbolic = isinstance(size, torch.SymInt) and size.node.has_hint()
                if is_symbolic and not size.node.shape_env.frozen:
                    int(size)


@contextlib.contextmanager
def _optional(consequence: str) -> Iterator[None]:
    """For work on the cache, whose failure must cost only time."""
    try:
        with without_collections():
            yield
    except Exception as error:
        reraise_interruption(error)
        _logger.debug(
            "%s: %s", consequence, error, exc_info=not isinstance(error, codec.Unstorable)
        )


class _Compiler:
    """Compiles or loads the passes of one of Dynamo's graphs. They share one warning."""

    def __init__(self, options: Options, replays: bool = False) -> None:
        self.options, self.lifetime, self._replays = options, _ModelLifetime(), replays
        self.saved: bytes | str = "it runs in eager"
        """What `precompiled` has saved, or else why it could not."""
        self.saved_call: object = None
        self._recovery = Recovery(options, "It runs in eager PyTorch instead.")
        self._has_warned = False
        self._programs: dict[int, bytes] = {}
        """What `pipeline.stored` has given for each graph, by the graph's id."""

    def cached(self, gm: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        slot, fixes = None, _may_fix_sizes()
        with _optional("a PyTorch graph is not read from the cache"):
            if self.options.verify:
                raise codec.Unstorable("its kernels are to be verified")
            target = repr(pipeline.target_of(TorchHost()))
            slot = CacheSlot(gm, examples, self.options, self._replays, target, fixes)
            if stored := slot.find():
                run = self.restored(stored, as_written(gm), slot.held)
                slot.add_guards(stored)
                _logger.debug("a PyTorch graph was found in the cache")
                return run
        result, passes = self._traced(gm, examples, slot is not None, fixes_filters=fixes)
        if slot and not self._has_warned:  # A hit would not repeat the warning.
            with _optional("a PyTorch graph is not written to the cache"):
                slot.keep(self._stored(result, passes))
        return result.call

    def precompiled(self, gm: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        """PyTorch saves the guards, so there is no key. Dynamo's graph is saved for eager calls."""
        result, passes = self._traced(gm, examples, wants_entry=True)
        self.saved_call = result.call
        try:
            if [*gm.parameters(), *gm.buffers()]:
                raise codec.Unstorable("its graph holds tensors that are not its arguments")
            for _, translation, host in passes[1:]:  # The backward pass is saved compiled too.
                self._compile(translation.graph, host, stores=True)
            contents = codec.dumps((self._stored(result, passes), codec.dumps(gm)))
            self.saved = _seal(contents) + contents
        except codec.Unstorable as error:
            self.saved = str(error)
        return result.call

    def restored(
        self, stored: StoredGraph, eager: Callable[..., Any], held: Sequence[torch.Tensor] = ()
    ) -> Callable[..., Any]:
        forward, backward = stored.passes[0], stored.passes[-1]
        if (executable := self._load(forward)) is None:
            return eager
        run = forward.translation.bind(executable)
        if stored.wrappers:
            aten = functools.cache(lambda: codec.loads(stored.backward_aten or b""))
            make = functools.partial(self._load, backward)
            run_backward = checked_backward(backward.translation, make, lambda args: aten()(*args))
            run = in_wrappers(stored.wrappers, held, run, run_backward, aten)
        return checked(run, eager, stored.checks)

    def _load(self, stored: StoredPass) -> GraphCall | None:
        host = host_on(stored.device, stored.replays)
        if stored.is_compiled:
            return self.lifetime.resident(pipeline.restored, stored.program, host)
        return self._compile(codec.loads(stored.program), host)

    def _stored(self, result: AotResult, passes: Sequence[_Pass]) -> StoredGraph:
        entry, checks = result.entry, result.checks
        if not (entry and checks) or len(passes) != 1 + bool(entry.compiled_bw):
            raise codec.Unstorable("it runs in eager, or has ordered effects or a tensor subclass")
        if any(calls_of(aten.graph, _PACKED_MATMUL) for aten, _, _ in passes):
            raise codec.Unstorable("it reads int4 weights in the layout of this CPU")
        stored = []
        for _, translation, host in passes:
            graph = translation.graph
            program = self._programs.pop(id(graph), None)
            signature = replace(translation, graph=replace(graph, nodes=()))
            code = program or codec.dumps(graph)
            stored.append(
                StoredPass(signature, host.torch_device, host.replays, code, bool(program))
            )
        wrappers = wrappers_of(entry) if checks.counted is None else None
        backward_aten = codec.dumps(passes[1][0]) if entry.compiled_bw else None
        return StoredGraph(self.options, checks, tuple(stored), wrappers, backward_aten)

    def _traced(
        self,
        gm: GraphModule,
        examples: Sequence[Any],
        wants_entry: bool,
        fixes_filters: bool = False,
    ) -> tuple[AotResult, list[_Pass]]:
        from axloom.frontend.torch.dynamo.aot import through_aot
        from axloom.frontend.torch.training import partition
        from axloom.frontend.torch.translation.reproducer import aten_script, training_script
        from axloom.frontend.torch.translation.translate import translate

        passes: list[_Pass] = []

        def translated(aten: GraphModule) -> tuple[Translation, TorchHost]:
            host = host_for(aten, self._replays)
            if host.torch_device.type == "cuda" and not self.options.strict:
                self._warn_of_other_devices(aten, host.torch_device)
            if fixes_filters and not isinstance(host, GpuHost):
                _fix_filter_shapes(aten)
            return translate(aten, host.torch_device, isinstance(host, GpuHost)), host

        def prepare(
            aten: GraphModule, is_backward: bool, weights: Container[int]
        ) -> TranslatedPass | None:
            if not (made := self._attempt(lambda: translated(aten), lambda: aten_script(aten))):
                return None
            translation, host = made
            frozen = translation.inputs_at(weights if self.options.freeze else ())
            graph = replace(translation.graph, consumes_inputs=is_backward, weights=frozen)
            passes.append((aten, replace(translation, graph=graph), host))
            return translation, lambda: self._compile(graph, host, wants_entry and not is_backward)

        def divide(joint: GraphModule, inputs: Any, **settings: Any) -> Any:
            halves = self._attempt(
                lambda: partition(joint, inputs, **settings),
                lambda: training_script(joint, settings["num_fwd_outputs"]),
            )
            if halves is None:
                raise ReportedFailure
            return halves

        return through_aot(gm, examples, prepare, divide, wants_entry), passes

    def _compile(self, graph: Graph, host: TorchHost, stores: bool = False) -> GraphCall | None:
        job = graph, self.options, host

        def work() -> GraphCall:
            if stores:
                with contextlib.suppress(codec.Unstorable):
                    self._programs[id(graph)] = program = pipeline.stored(*job)
                    return self.lifetime.resident(pipeline.restored, program, host)
            return self.lifetime.resident(pipeline.compile_graph, *job)

        with progress(f"compiling the {'backward' if graph.consumes_inputs else 'forward'} pass"):
            return self._attempt(work, lambda: pipeline.reproducer(*job))

    def _attempt(self, work: Callable[[], Result], script: Callable[[], str]) -> Result | None:
        """What `work` gives, or None after a bug in axloom or if the device cannot be used."""
        try:
            return self._recovery.attempt(work, script)
        except DeviceError as error:
            if self.options.strict:
                raise FallbackError(f"this code cannot be compiled: {error}") from error
            self._warn(f"this code runs in eager PyTorch: {error}")
            return None

    def _warn_of_other_devices(self, module: GraphModule, device: torch.device) -> None:
        for node, tensor in example_tensors(module):
            # A tensor with no axes is uploaded as a number.
            if tensor.device != device and tensor.dim() and node.users:
                origin = origin_of(node if node.op == "call_function" else next(iter(node.users)))
                self._warn(
                    f"this code is compiled for {device}, and what touches a tensor on "
                    f"{tensor.device} runs in eager PyTorch\n{origin.quoted}\n"
                    f"Put its tensors on {device}, or compile each device's part by itself."
                )
                return

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            warnings.warn(message, FallbackWarning, stacklevel=2)
        self._has_warned = True


class Precompiled(SerializableCallable):
    """What `torch.compile(...).aot_compile` saves and loads. Saved files name this class."""

    def __init__(self, run: Callable[..., Any], saved: bytes | str) -> None:
        self._run, self._saved = run, saved

    def __call__(self, *args: Any) -> Any:
        return self._run(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Precompiled) -> bytes:
        if isinstance(fn._saved, str):
            raise AxloomError(f"this compiled function cannot be saved: {fn._saved}")
        return fn._saved

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Precompiled:
        """The code is loaded at the first call, since a file may hold graphs that never run."""
        contents = _unsealed(data)

        def load(*args: Any) -> Any:
            with without_collections():
                stored, graph = codec.loads(contents)
                eager = functools.cache(lambda: as_written(codec.loads(graph)))
                compiler = _Compiler(stored.options)
                run = compiler.restored(stored, lambda *args: eager()(*args))
            loaded._run = compiler.lifetime.watching(run, args)
            return loaded._run(*args)

        loaded = cls(load, data)
        return loaded


class PrecompiledArtifact(BackendCacheArtifact[Precompiled]):
    """What `caching_precompile` saves and loads. Saved files name this class."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        _unsealed(state["content"])  # PyTorch compiles again only after an error in unpickling.
        vars(self).update(state)

    def after_deserialization(self) -> Precompiled:
        return Precompiled.deserialize_compile_artifacts(self.content)


def _seal(contents: bytes) -> bytes:
    """A digest of `contents` and of the versions of axloom, LLVM and PyTorch."""
    versions = str(torch.__version__), torch.version.git_version
    return cache_key(versions, hashlib.sha256(contents).digest()).encode() + b"\n"


def _unsealed(data: bytes) -> bytes:
    contents = data.partition(b"\n")[2]
    if not data.startswith(_seal(contents)):
        raise AxloomError(
            "this function was precompiled by another version of axloom, llvmlite or PyTorch, or "
            "its file is damaged.\nCompile and save it again."
        )
    return contents


class _Resident:
    """An executable that can be freed. A later call makes it again, mostly from the disk cache."""

    def __init__(self, make: Callable[[], LoadedProgram]) -> None:
        self._make = make
        self.executable: LoadedProgram | None = make()
        self._has_returned = False

    def __call__(self, inputs: Sequence[Any], sizes: tuple[int, ...]) -> list[Any]:
        if (executable := self.executable) is None:
            self._has_returned = True
            self.executable = executable = self._make()
        return executable(inputs, sizes)

    def release(self) -> None:
        """Code that has been made twice is kept, for programs that make one model after another."""
        if self._has_returned and (executable := self.executable):
            executable.workspaces.idle.clear()
        else:
            self.executable = None


class _ModelLifetime:
    """Frees a graph's machine code and arenas when the last model that has called it is gone.

    Dynamo itself would keep them for as long as the model's class exists.
    """

    def __init__(self) -> None:
        self._residents: list[_Resident] = []
        self._models: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        """One weight's storage for each. A weak reference to a parameter would block its swap."""

    def resident(self, make: Callable[..., LoadedProgram], *args: Any) -> _Resident:
        self._residents.append(_Resident(functools.partial(make, *args)))
        return self._residents[-1]

    def watching(self, run: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
        """Wraps `run` to note which model's weights each call is given."""
        weights = (
            position
            for position, example in enumerate(examples)
            if type(example) is torch.nn.Parameter and example.layout is torch.strided
        )
        if (position := next(weights, None)) is None:
            return run

        def watched(*args: Any) -> Any:
            if id(storage := args[position].untyped_storage()) not in self._models:
                self._watch(storage)
            return run(*args)

        return watched

    def _watch(self, storage: torch.UntypedStorage) -> None:
        def forget(_: object) -> None:
            self._models.pop(key, None)
            for resident in () if self._models else self._residents:
                resident.release()

        key = id(storage)
        self._models[key] = weakref.ref(storage, forget)
