#!/usr/bin/env python
"""Times axloom beside its peers in one run, and checks each answer against eager PyTorch or NumPy.

    python benchmarks/race.py kernels  # every kernel, every installed engine
    python benchmarks/race.py models bert_1x128 --engines eager,inductor-frozen,onnxruntime,axloom
    python benchmarks/race.py numpy jacobi_2d softmax

Engines take turns in short blocks, each waiting until the last one's threads have gone to sleep.
A time is the lowest of the blocks' medians, as noise only ever adds. The first call is timed on
an empty compile cache. The exit status is 1 if axloom fails or gives a wrong answer.
"""

import argparse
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
from turns import time_in_turns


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
    """Each engine's steady and first-call times in seconds. A wrong answer is infinitely slow."""
    f, args = build()
    want, calls, first = f(*args), {}, {}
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
    steady = time_in_turns(calls, rounds)
    return {e: steady.get(e, math.inf) for e in engines}, {
        e: first.get(e, math.inf) for e in engines
    }


def report(workloads, framework, engines, rounds):
    """Prints a row a workload, and returns the steady times by workload and engine."""
    print(f"{'ms (first call, s)':22}" + "".join(f"{e:>20}" for e in engines))
    table = {}
    for name, build in workloads.items():
        with framework.fresh_state():
            table[name], first = race(name, build, framework, engines, rounds)
        print(
            f"{name:22}"
            + "".join(f"{table[name][e] * 1e3:12.3f} ({first[e]:5.1f})" for e in engines),
            flush=True,
        )
    return table


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("names", nargs="*", help="workloads to run (default: all)")
    parser.add_argument("--engines", help="comma-separated; an unknown one lists the others")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--keep-caches", action="store_true", help="use the compile caches as they are"
    )
    options = parser.parse_args()

    suite = SUITES[options.suite]
    module, attribute = suite.workloads
    workloads = getattr(importlib.import_module(module), attribute)
    framework = importlib.import_module(suite.framework)
    wanted = (options.engines or suite.default_engines).split(",")
    for given, known in ((wanted, framework.ENGINES), (options.names, workloads)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
    engines = [e for e in wanted if importlib.util.find_spec(framework.ENGINES[e][0])]
    if missing := sorted(set(wanted) - set(engines)):
        print("not installed:", ", ".join(missing))
    with tempfile.TemporaryDirectory() as cache:
        if not options.keep_caches:
            os.environ.update(
                TORCHINDUCTOR_CACHE_DIR=f"{cache}/inductor", AXLOOM_CACHE_DIR=f"{cache}/axloom"
            )
        chosen = {name: workloads[name] for name in options.names or workloads}
        table = report(chosen, framework, engines, options.rounds)
    suite.summarise(table, engines)
    ours = [e for e in engines if e.startswith("axloom")]
    return any(row[e] == math.inf for row in table.values() for e in ours)


if __name__ == "__main__":
    sys.exit(main())
