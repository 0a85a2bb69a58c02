"""Running one program through `torch.compile`, and judging it."""

import contextlib
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
from torch_comparison import Disagreement, compare
from torch_devices import any_gpu, observe_on
from torch_program import make_arguments, observe
from torch_undefined import Defined, Unsuitable

from axloom import pipeline
from axloom.errors import FallbackWarning
from axloom.ir.graph import External
from axloom.runtime.cpu.machines import host_target


@dataclass(frozen=True)
class Verdict:
    failure: str | None = None
    """Its kind, which shrinking preserves."""
    details: str = ""
    counts: Counter = field(default_factory=Counter)


def require_suitable(function, inputs):
    try:
        # Twice, since under any dispatch mode some operators take another path.
        for mode in (Defined(), contextlib.nullcontext()):
            arguments = make_arguments(inputs)
            with mode, warnings.catch_warnings(action="ignore"):
                observe(function, arguments)
    except Exception as error:
        raise Unsuitable(str(error)) from error


def judge(program, backend="axloom"):
    """Raises `Unsuitable` for a program that has no defined result."""
    function, counts = program.function(), Counter()
    for inputs in program.calls:
        require_suitable(function, inputs)
    target, fuse = replace(host_target(1), **program.target), pipeline.fuse

    def counting_fuse(graph, *args, **kwargs):
        clustering = fuse(graph, *args, **kwargs)
        fallbacks = sum(isinstance(step, External) for step in clustering.steps)
        counts.update(kernels=len(clustering.steps) - fallbacks, fallbacks=fallbacks)
        return clustering

    torch.compiler.reset()
    options = {"disable": program.disable} if backend == "axloom" else None
    compiled = torch.compile(
        program.function(),
        backend=backend,
        fullgraph=True,
        dynamic=program.dynamic,
        options=options,
    )
    with (
        any_gpu(program),
        mock.patch.object(pipeline, "host_target", lambda cores: target),
        mock.patch.object(pipeline, "fuse", counting_fuse),
        # Dynamo flushes the CPU's caches to time its guards for a log: a sixth of the whole run.
        mock.patch("torch._dynamo.guards.profile_guard_manager", lambda *_: 0.0),
        warnings.catch_warnings(action="ignore"),
    ):
        warnings.simplefilter("error", FallbackWarning)
        for number, inputs in enumerate(program.calls, 1):
            try:
                actual = observe_on(program.gpu, compiled, inputs)
            except Exception as error:
                cause = getattr(error, "inner_exception", error)
                headline = repr(cause).partition("\n")[0][:300]
                frames = "".join(traceback.format_tb(cause.__traceback__, limit=-4))
                return Verdict(type(cause).__name__, f"call {number}, {headline}\n{frames}")
            try:
                expected = observe(function, make_arguments(inputs))
                elements, inexact = compare(actual, expected, function, inputs)
            except Disagreement as disagreement:
                kind, details = disagreement.args
                return Verdict(kind, f"call {number}, {kind} of {details}")
            counts.update(calls=1, elements=elements, inexact=inexact)
    return Verdict(counts=counts)
