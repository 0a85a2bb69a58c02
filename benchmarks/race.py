#!/usr/bin/env python
"""Times axloom beside its peers in one run, and checks each answer against eager PyTorch or NumPy.

    python benchmarks/race.py kernels  # every kernel, every installed engine
    python benchmarks/race.py models bert_1x128 --engines eager,inductor-frozen,onnxruntime,axloom
    python benchmarks/race.py precision bert_1x128 --engines '*-int8,*-int4'
    python benchmarks/race.py numpy jacobi_2d softmax
    python benchmarks/race.py sizes '*/primes'

Engines take turns in short blocks, each waiting until the last one's threads have gone to sleep.
A time is the lowest of the blocks' medians, as noise only ever adds. The first call is timed on
an empty compile cache. The exit status is 1 if axloom fails or gives a wrong answer.

The bound is the longer of two times: the workload's matmuls, convolutions and attention at the
host's multiply-add peak, and a copy of its bytes. Beside each time is the bound's share of it.

The suite `precision` races the models in bfloat16 and int8. Beside each time is instead the error:
the root mean square of the difference from eager float32, over that of the answer.
"""

import argparse
import contextlib
import fnmatch
import importlib
import math
import pkgutil
import sys
from typing import NamedTuple

import standings
from engines import LOOPS, NUMPY, ROUNDED, TORCH, empty_caches, fresh_state

from axloom.cli.racing import ReferenceAnswer, missing_packages, race
from axloom.cli.subjects import Code


class Suite(NamedTuple):
    workloads: str
    """The table of builders, by name, since importing most of them needs PyTorch."""
    engines: dict
    default_engines: str


SUITES = {
    "kernels": Suite("kernel_suite:KERNELS", TORCH, "eager,inductor,xla,axloom"),
    "sizes": Suite("size_suite:SIZED_KERNELS", TORCH, "eager,inductor,xla,axloom"),
    "contractions": Suite("contraction_suite:CONTRACTIONS", TORCH, "eager,inductor,axloom*"),
    "training": Suite("training_suite:TRAINING", LOOPS, "*"),
    "generation": Suite("generation_suite:GENERATION", LOOPS, "*"),
    "models": Suite("model_suite:MODELS", TORCH, "eager,inductor*,onnxruntime,openvino,axloom*"),
    "precision": Suite(
        "model_suite:MODELS", ROUNDED, "onnxruntime,openvino,axloom-frozen,*-bfloat16,*-int8"
    ),
    "numpy": Suite("numpy_suite:PROGRAMS", NUMPY, "*"),
}


def matching(table, patterns):
    return {name: table[name] for pattern in patterns for name in fnmatch.filter(table, pattern)}


@fresh_state()
def print_row(name, build, suite, engines, rounds):
    """Returns each engine's seconds a call, and the errors. One that fails or is wrong is
    infinitely slow."""
    code, (reference, eager) = Code(*build()), next(iter(suite.engines.items()))
    is_rounded, arithmetic, traffic = suite.engines is ROUNDED, 0.0, None
    narrowest = "int4" if is_rounded else "float32"
    expected = ReferenceAnswer(reference, eager.prepare(code)(), narrowest)
    # Some NumPy programs make many passes, so their bytes bound nothing.
    if suite.engines is not NUMPY and not is_rounded:
        arithmetic, traffic = importlib.import_module("roofline").bounds(code, eager)
    unchecked = {"bytes": traffic} if traffic else {}
    with contextlib.redirect_stdout(sys.stderr):  # The quantisers print their progress.
        result = race(code, expected, engines, rounds, unchecked=unchecked)
    for engine, reason in result.skipped.items():
        print(f"{name}: {engine} FAILED: {reason}", file=sys.stderr)
    bound = max(arithmetic, result.seconds.get("bytes", 0.0))
    row = {engine: result.seconds.get(engine, math.inf) for engine in engines}
    errors = {engine: result.errors.get(engine, math.inf) for engine in engines}
    line = f"{name:28}{f'{bound * 1e3:.3f}' if bound else '':>9}"
    for engine, seconds in row.items():
        share, first = f"{bound / seconds:.0%}" if bound else "", result.first_seconds.get(engine)
        note = f"({errors[engine]:.1e})" if is_rounded else f"{share:>4} ({first or math.inf:5.1f})"
        line += f"{seconds * 1e3:11.3f}{note:>13}"
    print(line, flush=True)
    return row, errors


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("names", nargs="*", help="workloads to run, or patterns (default: all)")
    parser.add_argument("--engines", help="comma-separated; an unknown one lists the others")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--keep-caches", action="store_true", help="use the compile caches as they are"
    )
    parser.add_argument("--chart", metavar="FILE", help="draw the ratios, as SVG or PNG")
    options = parser.parse_args()

    suite = SUITES[options.suite]
    workloads = pkgutil.resolve_name(suite.workloads)
    wanted = (options.engines or suite.default_engines).split(",")
    for given, known in ((wanted, suite.engines), (options.names, workloads)):
        if unknown := [name for name in given if not fnmatch.filter(known, name)]:
            parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
    engines = matching(suite.engines, wanted)
    if missing := [name for name, engine in engines.items() if missing_packages(engine)]:
        print("not installed:", ", ".join(missing))
        engines = {name: engine for name, engine in engines.items() if name not in missing}
    is_rounded = suite.engines is ROUNDED
    heading = "ms (error)" if is_rounded else f"{'ms, share (first call, s)':28}{'bound':>9}"
    print(f"{heading:37}" + "".join(f"{engine:>24}" for engine in engines))
    table, errors = {}, {}
    with contextlib.nullcontext() if options.keep_caches else empty_caches():
        for name, build in matching(workloads, options.names or ["*"]).items():
            table[name], errors[name] = print_row(name, build, suite, engines, options.rounds)
        if is_rounded:
            standings.print_by_precision(table, errors, engines)
            if "axloom-int8" in engines and not options.names:
                importlib.import_module("sentences").print_cosine("axloom-int8", ROUNDED)
        elif suite.engines is NUMPY:
            standings.print_against_each(table, engines)
        else:
            standings.print_against_peers(table, engines)
    if options.chart:
        importlib.import_module("chart").draw(table, engines, options.suite, options.chart)
    ours = [e for e in engines if e.startswith("axloom")]
    return any(row[e] == math.inf for row in table.values() for e in ours)


if __name__ == "__main__":
    sys.exit(main())
