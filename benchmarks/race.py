#!/usr/bin/env python
"""Times axloom beside its peers in one run, and checks each answer against eager PyTorch or NumPy.

    python benchmarks/race.py kernels  # every kernel, every installed engine
    python benchmarks/race.py models bert_1x128 --engines eager,inductor-frozen,onnxruntime,axloom
    python benchmarks/race.py numpy jacobi_2d softmax
    python benchmarks/race.py sizes '*/primes'

Engines take turns in short blocks, each waiting until the last one's threads have gone to sleep.
A time is the lowest of the blocks' medians, as noise only ever adds. The first call is timed on
an empty compile cache. The exit status is 1 if axloom fails or gives a wrong answer.

The bound is the longer of two times: the workload's matmuls, convolutions and attention at the
host's multiply-add peak, and a copy of its bytes. Beside each time is the bound's share of it.
"""

import argparse
import fnmatch
import importlib.util
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from standings import print_against_each, print_against_peers

from axloom.cli.racing import time_in_turns


class Suite(NamedTuple):
    """Modules are named rather than imported, as only some suites need PyTorch."""

    workloads: tuple[str, str]
    framework: str
    default_engines: str
    summarise: Callable


SUITES = {
    "kernels": Suite(
        ("kernel_suite", "KERNELS"),
        "torch_engines",
        "eager,inductor,xla,axloom",
        print_against_peers,
    ),
    "sizes": Suite(
        ("size_suite", "SIZED_KERNELS"),
        "torch_engines",
        "eager,inductor,xla,axloom",
        print_against_peers,
    ),
    "contractions": Suite(
        ("contraction_suite", "CONTRACTIONS"),
        "torch_engines",
        "eager,inductor,axloom,axloom-frozen",
        print_against_peers,
    ),
    "loops": Suite(
        ("loop_suite", "LOOPS"), "loop_engines", "eager,inductor,axloom", print_against_peers
    ),
    "models": Suite(
        ("model_suite", "MODELS"),
        "torch_engines",
        "eager,inductor,inductor-frozen,onnxruntime,axloom,axloom-frozen",
        print_against_peers,
    ),
    "numpy": Suite(
        ("numpy_suite", "PROGRAMS"), "numpy_engines", "numpy,jax,axloom", print_against_each
    ),
}


def outputs_match(got, want, agrees):
    got, want = (
        [np.asarray(a) for a in (x if isinstance(x, (tuple, list)) else [x])] for x in (got, want)
    )
    return len(got) == len(want) and all(
        g.shape == w.shape and agrees(g, w) for g, w in zip(got, want)
    )


def race(name, build, framework, engines, rounds):
    """Each engine's steady and first-call times in seconds, and the bound.

    A wrong answer is infinitely slow.
    """
    f, args = build()
    want, calls, first = framework.reference(f, args), {}, {}
    for engine in engines:
        start = time.perf_counter()
        try:
            call = framework.ENGINES[engine][1](name, f, args)
            got = call()
        except Exception as error:
            print(f"{name}: {engine} failed: {str(error)[:200]!r}", file=sys.stderr)
            continue
        first[engine] = time.perf_counter() - start
        if outputs_match(got, want, framework.agrees):
            calls[engine] = call
        else:
            print(f"{name}: {engine} gives a WRONG answer", file=sys.stderr)
    arithmetic, traffic = framework.bounds(f, args)
    steady = time_in_turns(calls | ({"traffic": traffic} if traffic else {}), rounds)
    steady_times, first_times = ({e: t.get(e, math.inf) for e in engines} for t in (steady, first))
    return steady_times, first_times, max(arithmetic, steady.get("traffic", 0.0))


def report(workloads, framework, engines, rounds):
    """Prints a row a workload, and returns the steady times by workload and engine."""
    print(f"{'ms, share (first call, s)':28}{'bound':>9}" + "".join(f"{e:>24}" for e in engines))
    table = {}
    for name, build in workloads.items():
        with framework.fresh_state():
            table[name], first, bound = race(name, build, framework, engines, rounds)
        cells = (
            f"{seconds * 1e3:11.3f}{f'{bound / seconds:.0%}' if bound else '':>5} ({first[e]:5.1f})"
            for e, seconds in table[name].items()
        )
        print(f"{name:28}{f'{bound * 1e3:.3f}' if bound else '':>9}" + "".join(cells), flush=True)
    return table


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
    module, attribute = suite.workloads
    workloads = getattr(importlib.import_module(module), attribute)
    framework = importlib.import_module(suite.framework)
    wanted = (options.engines or suite.default_engines).split(",")
    for given, known in ((wanted, framework.ENGINES), (options.names, workloads)):
        if unknown := [name for name in given if not fnmatch.filter(known, name)]:
            parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
    wanted = [e for pattern in wanted for e in fnmatch.filter(framework.ENGINES, pattern)]
    engines = [e for e in wanted if importlib.util.find_spec(framework.ENGINES[e][0])]
    if missing := sorted(set(wanted) - set(engines)):
        print("not installed:", ", ".join(missing))
    with tempfile.TemporaryDirectory() as cache:
        if not options.keep_caches:
            os.environ.update(
                TORCHINDUCTOR_CACHE_DIR=f"{cache}/inductor", AXLOOM_CACHE_DIR=f"{cache}/axloom"
            )
        patterns = options.names or ["*"]
        chosen = {
            n: workloads[n] for pattern in patterns for n in fnmatch.filter(workloads, pattern)
        }
        table = report(chosen, framework, engines, options.rounds)
    suite.summarise(table, engines)
    if options.chart:
        importlib.import_module("chart").draw(table, engines, options.suite, options.chart)
    ours = [e for e in engines if e.startswith("axloom")]
    return any(row[e] == math.inf for row in table.values() for e in ours)


if __name__ == "__main__":
    sys.exit(main())
