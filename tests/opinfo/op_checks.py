"""Checking the samples of one operator in one mode."""

import functools
import time
import warnings
from dataclasses import dataclass, field

import torch
from op_coverage import Coverage
from op_judging import Reference, complaints
from op_random import random_complaints
from op_runs import from_aot_autograd, observe, through_dynamo
from op_samples import samples_of, tensors_in

from axloom.errors import CompilerFailureWarning

_BATCH = 12
_RAISED, _CRASHED = ("the call", "raises"), ("the compiler", "fails")


@dataclass
class Outcome:
    operator: str
    mode: str
    passed: int = 0
    failed: list = field(default_factory=list)
    set_aside: list = field(default_factory=list)
    """Samples that fail in eager, or in the same way under `aot_eager`."""
    graphs: int = 0
    native: list = field(default_factory=list)
    fallbacks: dict = field(default_factory=dict)
    forbidden: dict = field(default_factory=dict)
    seconds: float = 0


def check_operator(name, mode, most=None, route="aot", on_progress=lambda: None):
    outcome, coverage, start = Outcome(name, mode), Coverage(), time.process_time()
    references = []
    for sample in samples_of(name, mode, most):
        try:
            references.append(Reference(sample))
        except Exception as error:
            outcome.set_aside.append(f"{sample}: eager raises {_brief(error)}")
    with coverage.recording():
        for batch in _batches(references):
            on_progress()
            check_batch(batch, route, outcome)
    outcome.graphs, outcome.native = coverage.graphs, sorted(coverage.native)
    outcome.fallbacks, outcome.forbidden = coverage.fallbacks, coverage.forbidden
    outcome.seconds = time.process_time() - start
    return outcome


def _batches(references):
    """A random sample is alone, so that it draws the numbers that it drew in eager."""
    yield from ([reference] for reference in references if reference.is_random)
    rest = [reference for reference in references if not reference.is_random]
    yield from (rest[k : k + _BATCH] for k in range(0, len(rest), _BATCH))


def check_batch(batch, route, outcome, backend="axloom"):
    """All in one graph. If that raises, one by one through `torch.compile`."""
    inputs = tensors_in([reference.sample.arguments for reference in batch])
    if route == "aot" and any(tensor.layout is not torch.strided for tensor in inputs):
        route = "dynamo"  # It keeps sparse arguments from every back end.
    ours = _attempt(batch, route, backend)
    peers = functools.cache(lambda: _attempt(batch, route, "aot_eager"))
    stopped = _RAISED in ours[0] or _CRASHED in ours[0]
    if stopped and (len(batch) > 1 or route == "aot"):
        before = len(outcome.failed), len(outcome.set_aside)
        for reference in batch:
            check_batch([reference], "dynamo" if route == "aot" else route, outcome, backend)
        explained = before != (len(outcome.failed), len(outcome.set_aside))
        if not explained and (_CRASHED in ours[0] or _RAISED not in peers()[0]):
            outcome.failed.append(f"the batch from {_described(batch[0], ours[0])}")
        return
    for position, (reference, found) in enumerate(zip(batch, ours)):
        if not found:
            outcome.passed += 1
            continue
        theirs = peers()[position]
        shared = found.keys() <= theirs.keys() or _RAISED in theirs
        verdicts = outcome.set_aside if shared and _CRASHED not in found else outcome.failed
        verdicts.append(_described(reference, found))


def _attempt(batch, route, backend):
    """The complaints about each sample."""
    samples = [reference.sample for reference in batch]
    function = samples[0].function
    if route == "aot":
        program = from_aot_autograd(function, backend, [each.output_count for each in batch])
    else:
        program = through_dynamo(function, backend, dynamic=route == "dynamic")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", CompilerFailureWarning)
        try:
            runs = observe(program, samples)
        except Exception as error:
            found = [{_RAISED: _brief(error)}] * len(batch)
        else:
            found = [_judged(program, *pair) for pair in zip(batch, runs)]
    crashes = [each for each in caught if each.category is CompilerFailureWarning]
    return [{_CRASHED: str(crashes[0].message)}] * len(batch) if crashes else found


def _judged(program, reference, run):
    found = complaints(reference, run)
    drawn = [label for label, aspect in found if aspect == "values" and reference.is_random]
    if drawn:
        found = {key: why for key, why in found.items() if key[1] != "values"}
        found |= random_complaints(program, reference.sample, drawn)
    return found


def _described(reference, found):
    parts = (f"{label} {aspect}: {why}" for (label, aspect), why in found.items())
    return f"{reference.sample}: {'; '.join(parts)}"


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
