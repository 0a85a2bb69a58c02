"""`axloom bench`: no engine is timed until its answer has been checked."""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import math
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from axloom import api
from axloom.cli import CommandError, UsageError, WrongAnswer, one_line
from axloom.cli.subjects import Code, Exported
from axloom.interruptions import reraise_interruption
from axloom.nesting import leaves
from axloom.progress import step
from axloom.shipping.inspection import Inspection
from axloom.shipping.trees import arrays_in

_ROUNDS = 5
_LEAST_TOLERANCE, _TOLERATED_ROUNDINGS = 5e-4, 16


@dataclass
class Race:
    reference: str
    errors: dict[str, float] = field(default_factory=dict)
    """The largest difference from the reference, as a share of the result's largest value."""
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"axloom's answer agrees with {self.reference}.", ""]
        lines.append(f"{'engine':<15}{'time':>13}{'/ axloom':>10}{'error':>10}")
        for name, seconds in sorted(self.seconds.items(), key=lambda each: each[1]):
            error = f"{self.errors[name]:.1e}" if name in self.errors else ""
            ratio = seconds / self.seconds["axloom"]
            lines.append(f"{name:<15}{seconds * 1e3:>10.3f} ms{ratio:>9.2f}x{error:>10}".rstrip())
        return "\n".join(
            [*lines, *(f"{name} was skipped: {why}" for name, why in self.skipped.items())]
        )


def chosen_peers(names: str | None) -> list[str]:
    chosen = [*PEERS] if names is None else [name.strip() for name in names.split(",")]
    for name in chosen:
        if name not in (*PEERS, "none"):
            raise UsageError(f"there is no peer {name!r}; give {', '.join(PEERS)} or none")
    return [name for name in PEERS if name in chosen]


def race(subject: Code | Exported, peers: Sequence[str]) -> Race:
    step("computing the reference answer")
    calls: dict[str, Engine] = {}
    own: dict[str, Callable[[], Engine]]
    if isinstance(subject, Exported):
        arrays = subject.checked_arrays()
        name, answer = Inspection(subject.source, subject.sizes).reference(arrays)
        wanted, own, peers = list(_arrays(answer)), {"axloom": lambda: subject.bound(arrays)}, ()
    else:
        name = "eager" if subject.is_torch else "numpy"
        calls[name] = plain(subject)
        wanted, own = _repeatable_answer(subject), _own_engines(subject)
        peers = peers if subject.is_torch else ()
    result = Race(name)
    for name, prepare in own.items():
        step(f"compiling with {name}")
        calls[name] = prepare()
        result.errors[name] = _checked(calls[name](), wanted, name, result.reference)
    for name in peers:
        packages, make = PEERS[name]
        if missing := [each for each in packages if not importlib.util.find_spec(each)]:
            result.skipped[name] = f"it needs {' and '.join(missing)}"
            continue
        step(f"compiling with {name}")
        try:
            assert isinstance(subject, Code)
            call = make(subject)
            result.errors[name] = _checked(call(), wanted, name, result.reference)
            calls[name] = call
        except Exception as error:
            reraise_interruption(error)
            result.skipped[name] = one_line(error)[:200]
    step("timing")
    result.seconds = time_in_turns(calls, _ROUNDS)
    return result


def _own_engines(code: Code) -> dict[str, Callable[[], Engine]]:
    if not code.is_torch:
        return {"axloom": functools.partial(jitted, code)}
    own = {"axloom": functools.partial(by_axloom, code)}
    if isinstance(code.function, sys.modules["torch"].nn.Module):
        own["axloom-frozen"] = functools.partial(by_axloom, code, freeze=True)
    return dict(own)


def _repeatable_answer(code: Code) -> list[tuple[Any, float]]:
    first = list(_arrays(plain(code)()))
    if not first:
        raise CommandError("the model returns no array, so there is no answer to check")
    try:
        _checked(plain(code)(), first, "a second call", "the first")
    except WrongAnswer:
        raise CommandError(
            "two calls of the model give different answers, so none can be checked. "
            "For a module, call eval() first."
        ) from None
    return first


def _arrays(result: Any) -> Iterator[tuple[Any, float]]:
    """A copy of each, and how far from it an answer may be."""
    for value in arrays_in(result):
        if hasattr(value, "detach"):
            torch = sys.modules["torch"]
            step = torch.finfo(value.dtype).eps if value.is_floating_point() else 0
            wide = value.float() if value.dtype is torch.bfloat16 else value
            yield np.array(wide.numpy(force=True)), _tolerance(step)
        elif isinstance(value, np.ndarray | np.generic):
            step = np.spacing(np.ones((), value.dtype)) if value.dtype.kind == "f" else 0
            yield np.array(value), _tolerance(step)


def _tolerance(step: Any) -> float:
    return max(_LEAST_TOLERANCE, _TOLERATED_ROUNDINGS * float(step))


def _checked(result: Any, wanted: Sequence[tuple[Any, float]], name: str, reference: str) -> float:
    got = [array for array, _ in _arrays(result)]
    if [array.shape for array in got] != [array.shape for array, _ in wanted]:
        raise WrongAnswer(f"the results of {name} have other shapes than those of {reference}")
    errors = [_error(array, want) for array, (want, _) in zip(got, wanted)]
    for number, (error, (_, tolerance)) in enumerate(zip(errors, wanted)):
        if error > tolerance:
            raise WrongAnswer(f"result {number} of {name} differs from {reference} by {error:.1e}")
    return max(errors, default=0.0)


def _error(got: Any, want: Any) -> float:
    """For integers, the share that differ: a near tie may go either way."""
    if want.dtype.kind not in "fc":
        return float(np.mean(got != want)) if want.size else 0.0
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    got, want = (each[finite].astype(np.result_type(each, np.float64)) for each in (got, want))
    gap, scale = (float(np.abs(each).max(initial=0)) for each in (got - want, want))
    return gap / (scale or 1) if math.isfinite(gap) else math.inf


Engine: TypeAlias = Callable[[], Any]


def plain(code: Code) -> Engine:
    return _bound(code.function, code)


def jitted(code: Code) -> Engine:
    return _bound(api.jit(code.function), code)


def compiled(code: Code, backend: Any, **options: Any) -> Engine:
    import torch

    settings = {"backend": backend, "dynamic": False, "options": options or None}
    return _bound(torch.compile(code.function, **settings), code)


def by_axloom(code: Code, **options: Any) -> Engine:
    from axloom.frontend.torch.backend import compile_graph

    return compiled(code, compile_graph, **options)


def onnxruntime(code: Code) -> Engine:
    import torch

    runtime = importlib.import_module("onnxruntime")
    count, args = len(code.args), (*code.args, *code.kwargs.values())

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = code.function  # So that its parameters are found.

        def forward(self, *given: Any) -> list[Any]:
            result = code.function(*given[:count], **dict(zip(code.kwargs, given[count:])))
            return [each for each in leaves(result) if isinstance(each, torch.Tensor)]

    settings, flat = runtime.SessionOptions(), Flat()
    settings.intra_op_num_threads, flat.training = torch.get_num_threads(), False
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = os.path.join(folder, "model.onnx")
        torch.onnx.export(flat, args, path, dynamo=True, verbose=False)
        session = runtime.InferenceSession(path, settings)
    tensors = [each for each in leaves(args) if isinstance(each, torch.Tensor)]
    feed = {i.name: t.detach().numpy() for i, t in zip(session.get_inputs(), tensors, strict=True)}
    return functools.partial(session.run, None, feed)


PEERS: dict[str, tuple[tuple[str, ...], Callable[[Code], Engine]]] = {
    "inductor": (("torch",), functools.partial(compiled, backend="inductor")),
    "onnxruntime": (("onnxruntime", "onnxscript"), onnxruntime),
}
"""For PyTorch code, each with the packages that it needs."""


def _bound(function: Callable[..., Any], code: Code) -> Engine:
    """Each engine has its own arguments, since the model may write to them."""
    args, kwargs = copy.deepcopy((code.args, code.kwargs))
    return functools.partial(function, *args, **kwargs)


def time_in_turns(
    calls: Mapping[str, Callable[[], object]], rounds: int, block_seconds: float = 0.04
) -> dict[str, float]:
    """For each of `calls`, the lowest of its blocks' medians, as noise only ever adds."""
    blocks: dict[str, list[float]] = {engine: [] for engine in calls}
    for _ in range(rounds):
        for engine, call in calls.items():
            wait_until_idle()
            call()
            times: list[float] = []
            end = time.perf_counter() + block_seconds
            while len(times) < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            blocks[engine].append(statistics.median(times))
    return {engine: min(times) for engine, times in blocks.items()}


def wait_until_idle(pause: float = 0.03, most_pauses: int = 30) -> None:
    """The threads of OpenBLAS, OpenMP and XLA spin for a while after their work, holding cores."""
    for _ in range(most_pauses):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return
