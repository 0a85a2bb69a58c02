#!/usr/bin/env python
"""Times every natively lowered operator beside eager PyTorch or NumPy, and lists the worst first.

    python benchmarks/operators.py --seed 7
    python benchmarks/operators.py pooling cumsum  # a family, or part of a case
    python benchmarks/operators.py --only torch,large,backward --dtype bfloat16 --dynamic

Each case runs at a small and a large size, which the seed draws. A PyTorch case also runs backward,
which times `torch.autograd.grad` alone. The exit status is 1 if axloom fails or is wrong.

The speed-up is the framework's time over axloom's. A call through `torch.compile` spends about
25 us in PyTorch's wrappers under any back end, so that is added to eager's time. The raw speed-up
has no such allowance, and `axloom.jit` gets none.

Timings are brief. So a case below 0.9 is timed three more times, at length, on new operands and
some seconds apart, and the middle one of those speed-ups counts.
"""

import argparse
import ast
import functools
import itertools
import math
import operator
import sys
import warnings
from typing import NamedTuple

import numpy as np
from engines import empty_caches
from operator_operands import BFLOAT16, CHANNELS_LAST, CONSTANTS, OPERANDS, SIZES, Draw
from operator_suite import CASES
from standings import geomean

import axloom
from axloom.cli import WrongAnswer, one_line
from axloom.cli.engines import plain
from axloom.cli.racing import ReferenceAnswer, time_in_turns
from axloom.cli.subjects import Code
from axloom.nesting import arrays_in

ALLOWANCES = {"numpy": 0.0, "torch": 25e-6}
DTYPES = {"numpy": "float64", "torch": "float32"}
DIRECTIONS = "forward", "backward"


class Trial(NamedTuple):
    framework: str
    case: str
    size: str
    direction: str

    @property
    def family(self):
        return CASES[self.framework][self.case]


class Outcome(NamedTuple):
    trial: Trial
    note: str
    """The shapes of the operands, or what went wrong."""
    theirs: float = 0.0
    ours: float = math.inf

    @property
    def raw(self):
        return self.theirs / self.ours

    @property
    def speedup(self):
        return (self.theirs + ALLOWANCES[self.trial.framework]) / self.ours

    def __str__(self):
        framework, case, size, direction = self.trial
        times = (
            f"{self.speedup:8.2f}{self.raw:7.2f}{self.theirs * 1e6:10.1f}{self.ours * 1e6:10.1f}"
        )
        return f"{times}  {framework} {self.trial.family} {size} {direction}: {case}  # {self.note}"


def modules_of(framework):
    """PyTorch is imported late, so that NumPy's cases run on axloom's own threads."""
    if framework == "numpy":
        windows = np.lib.stride_tricks.sliding_window_view
        return {"np": np, "operator": operator, "sliding_window_view": windows}
    import torch
    import torch._inductor.inductor_prims  # It defines `prims.fma`.

    modules = {"aten": torch.ops.aten, "prims": torch.ops.prims, "F": torch.nn.functional}
    return modules | {"torch": torch, "math": math, "row_major": torch.contiguous_format}


def code_of(trial, seed, dtype=None):
    """The case as a function of its operands, and a description of those."""
    nodes = ast.walk(ast.parse(trial.case))
    names = sorted({node.id for node in nodes if isinstance(node, ast.Name)} & set(OPERANDS))
    draw, dtype = Draw(f"{seed} {trial.case}", trial.size), dtype or DTYPES[trial.framework]
    modules = modules_of(trial.framework)  # This imports PyTorch, which its operands need.
    args = [_operand(trial, name, draw.array(name), dtype) for name in names]
    function = eval(f"lambda {', '.join(names)}: ({trial.case})", modules | draw.sizes)
    notes = dict.fromkeys("x".join(map(str, arg.shape)) for arg in args)
    if draw.is_channels_last and CHANNELS_LAST.keys() & names:
        notes["channels last"] = None
    return Code(function, tuple(args)), ", ".join(notes) or "{rows}x{cols}".format(**draw.sizes)


def _operand(trial, name, array, dtype):
    is_float = array.dtype.kind == "f"
    if trial.framework == "numpy":
        return array.astype(dtype) if is_float else array
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(array)
    if not is_float:
        return tensor
    tensor = tensor.to(torch.bfloat16 if name in BFLOAT16 else getattr(torch, dtype), copy=True)
    return tensor.requires_grad_(trial.direction == "backward" and name not in CONSTANTS)


def backward_of(call):
    """Runs `call`. Returns a call that takes its gradients, or None if it has none."""
    torch = sys.modules["torch"]
    results = [result for result in arrays_in(call()) if result.requires_grad]
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.rand(r.shape, dtype=r.dtype, generator=generator) for r in results]
    seeds = [torch.empty_like(result).copy_(seed) for result, seed in zip(results, seeds)]
    leaves = [arg for arg in call.args if arg.requires_grad]
    settings = {"retain_graph": True, "allow_unused": True}
    return (
        functools.partial(torch.autograd.grad, results, leaves, seeds, **settings)
        if results
        else None
    )


def reference_of(trial, code):
    """The framework's call and its answer, or None if it has no gradient or lacks the dtype."""
    try:
        call = plain(code) if trial.direction == "forward" else backward_of(plain(code))
        return call and (call, _answer(trial, call))
    except RuntimeError as error:
        if "not implemented" in str(error):
            return None
        raise


def _answer(trial, call):
    """Some NumPy cases write to an argument instead. Random numbers need only spread alike."""
    result = call()
    if trial.family == "random":
        return [each.detach().float().std() for each in arrays_in(result)]
    return call.args if result is None else result


def measure(trial, options, at_length=False):
    code, shapes = code_of(trial, options.seed, options.dtype)
    if not (reference := reference_of(trial, code)):
        return None
    theirs, wanted = reference
    try:
        if trial.framework == "numpy":
            ours = plain(code, axloom.jit(strict=True))
        else:
            sys.modules["torch"].compiler.reset()
            settings = {"dynamic": options.dynamic, "fullgraph": True, "options": {"strict": True}}
            ours = plain(code, sys.modules["torch"].compile(backend="axloom", **settings))
        ours = backward_of(ours) if trial.direction == "backward" else ours
        error = ReferenceAnswer(
            trial.framework, wanted, "bfloat16" if trial.family == "random" else "float32"
        ).check(_answer(trial, ours), "axloom")
        if trial.family == "random" and error > 0.05:
            raise WrongAnswer(f"its deviation differs by {error:.0%}")
    except Exception as error:
        return Outcome(trial, f"FAILED: {one_line(error)[:200]}")
    return Outcome(trial, shapes, *timed(trial, theirs, ours, at_length))


def timed(trial, theirs, ours, at_length):
    """A brief timing, and a longer one if the result is striking, since noise can last as long."""
    calls = {"theirs": theirs, "ours": ours}
    # Only OpenBLAS has threads that would take the cores from the other engine.
    waits = (trial.framework, trial.family) == ("numpy", "products")
    if at_length:
        return time_in_turns(calls, 5, waits=waits).values()
    first = time_in_turns(calls, 2, 0.002, waits).values()
    if 1 <= Outcome(trial, "", *first).speedup <= 4 or max(first) > 0.01:
        return first
    return map(min, first, time_in_turns(calls, 4, 0.004, waits).values())


def confirmed(outcomes, options):
    """Times the slow cases again. After the other engine's turn, a large case takes up to ten calls
    to refill the cache, and a stall of the machine can outlast both brief timings."""
    slow = [each.trial for each in outcomes if 0 < each.speedup < 0.9]
    passes = [[measure(trial, options, at_length=True) for trial in slow] for _ in range(3)]
    ranked = (sorted(own, key=lambda each: each.speedup) for own in zip(*passes))
    again = {worst.trial: middle if worst.speedup else worst for worst, middle, _ in ranked}
    return [again.get(each.trial, each) for each in outcomes]


def sweep(trials, options):
    for number, trial in enumerate(trials, 1):
        if sys.stderr.isatty():
            print(f"{trial.framework}: {number} of {len(trials)}", end="\r", file=sys.stderr)
        yield from filter(None, [measure(trial, options)])


def print_means(label, outcomes):
    speedups, raw = ([getattr(each, name) for each in outcomes] for name in ("speedup", "raw"))
    figures = f"{geomean(speedups):8.2f}{geomean(raw):7.2f}{min(speedups):7.2f}"
    print(f"{label:22}{len(outcomes):6}{figures}{sum(each < 0.8 for each in speedups):11}")


def print_report(outcomes, most):
    outcomes = sorted(outcomes, key=lambda each: each.speedup)
    print(f"{'speed-up':8}{'raw':>7}{'their us':>10}{'our us':>10}", *outcomes[:most], sep="\n")
    if failed := sum(each.ours == math.inf for each in outcomes):
        print(f"\n{failed} FAILED, and are in no mean.")
    if not (outcomes := outcomes[failed:]):
        return
    print(f"\n{'geometric means':22}{'cases':>6}{'speed-up':>9}{'raw':>6}{'worst':>7}  below 0.8")
    for fields in (("framework", "family"), ("framework", "direction", "size")):
        labels = [" ".join(operator.attrgetter(*fields)(each.trial)) for each in outcomes]
        for label in sorted(set(labels)):
            print_means(label, [each for each, own in zip(outcomes, labels) if own == label])
    print_means("all", outcomes)
    print(
        f"A speed-up allows {ALLOWANCES['torch'] * 1e6:.0f} us a call for torch.compile's wrappers."
    )


def trials_of(names=(), only=()):
    kinds = CASES, SIZES, DIRECTIONS
    frameworks, sizes, directions = ([w for w in kind if w in only] or kind for kind in kinds)
    return [
        Trial(framework, case, size, direction)
        for framework in frameworks
        for case, family in CASES[framework].items()
        if not names or any(name == family or name in case for name in names)
        for size, direction in itertools.product(sizes, directions)
        if framework == "torch" or direction == "forward"
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    words = *CASES, *SIZES, *DIRECTIONS
    parser.add_argument("names", nargs="*", help="families, or parts of cases (default: all)")
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--only", default="", help=f"some of {','.join(words)}")
    parser.add_argument("--dtype", choices=["float64", "float32", "float16", "bfloat16"])
    parser.add_argument("--dynamic", action="store_true", help="for torch.compile")
    parser.add_argument("--top", type=int, help="list only this many cases")
    options = parser.parse_args()
    only = set(filter(None, options.only.split(",")))
    if unknown := only.difference(words):
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(words)}")
    if options.dtype == "bfloat16":
        only = only - {"numpy"} | {"torch"}
    trials, outcomes = trials_of(options.names, only), []
    with empty_caches(), warnings.catch_warnings(action="ignore"):
        for _, own in itertools.groupby(trials, operator.attrgetter("framework")):
            outcomes += confirmed(list(sweep(list(own), options)), options)
    if not outcomes:
        parser.error("no case matches")
    print_report(outcomes, options.top)
    return any(each.ours == math.inf for each in outcomes)


if __name__ == "__main__":
    sys.exit(main())
