#!/usr/bin/env python
"""Times axloom beside its peers in one run, and checks each answer against eager PyTorch.

    python benchmarks/race.py kernels  # every kernel, every installed engine
    python benchmarks/race.py models bert_1x128 --engines eager,inductor-frozen,onnxruntime,axloom

Engines take turns in short blocks, with a pause that lets the last one's thread pool go to sleep.
A time is the lowest of the blocks' medians, as noise only ever adds. The first call is timed on
an empty compile cache.
"""

import argparse
import contextlib
import importlib.util
import io
import math
import os
import statistics
import sys
import tempfile
import time

import numpy as np
import torch


def compiled(backend, **options):
    return lambda name, f, args: _bind(
        torch.compile(f, backend=backend, dynamic=False, **options), args
    )


def _bind(f, args):
    return lambda: f(*args)


def inductor_frozen(name, f, args):
    """Inductor at its best for inference: weights frozen and prepacked."""
    import torch._inductor.config as config

    call = _bind(
        torch.compile(f, backend="inductor", dynamic=False, options={"cpp_wrapper": True}), args
    )
    with config.patch(freezing=True):
        call()
    return call


def xla(name, f, args):
    import jax
    import kernel_suite_jax

    jitted, arrays = (
        jax.jit(getattr(kernel_suite_jax, name)),
        [jax.device_put(a.numpy()) for a in args],
    )
    return lambda: jax.block_until_ready(jitted(*arrays))


def onnxruntime(name, f, args):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = os.path.join(folder, "model.onnx")
        torch.onnx.export(f, args, path, dynamo=True, external_data=False)
        session = ort.InferenceSession(path, options)
    feed = {i.name: a.numpy() for i, a in zip(session.get_inputs(), args)}
    return lambda: session.run(None, feed)


ENGINES = {
    "eager": ("torch", lambda name, f, args: _bind(f, args)),
    "inductor": ("torch", compiled("inductor")),
    "inductor-frozen": ("torch", inductor_frozen),
    "xla": ("jax", xla),
    "onnxruntime": ("onnxruntime", onnxruntime),
    "axloom": ("axloom", compiled("axloom")),
    "axloom-frozen": ("axloom", compiled("axloom", options={"freeze": True})),
}
DEFAULT_ENGINES = {
    "kernels": "eager,inductor,xla,axloom",
    "models": "eager,inductor,inductor-frozen,onnxruntime,axloom,axloom-frozen",
}


def agrees(got, want):
    """Whether outputs match: floats to 2e-4 of their range, integers but for rare near-ties."""
    got, want = (
        [np.asarray(a) for a in (x if isinstance(x, (tuple, list)) else [x])] for x in (got, want)
    )

    def close(g, w):
        if w.dtype.kind != "f":
            return (g != w).mean() < 1e-3
        return np.abs(g - w).max() <= 2e-4 * np.abs(w).max()

    return len(got) == len(want) and all(
        g.shape == w.shape and close(g, w) for g, w in zip(got, want)
    )


def time_in_turns(calls, rounds, block_seconds=0.04):
    blocks = {engine: [] for engine in calls}
    for _ in range(rounds):
        for engine, call in calls.items():
            time.sleep(0.06)
            call()
            times, end = [], time.perf_counter() + block_seconds
            while len(times) < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            blocks[engine].append(statistics.median(times))
    return {engine: min(times) for engine, times in blocks.items()}


@torch.no_grad()
def race(name, build, engines, rounds=7):
    """Each engine's steady and first-call times in seconds. A wrong answer is infinitely slow."""
    torch.manual_seed(0)
    torch.compiler.reset()
    f, args = build()
    want, calls, first = f(*args), {}, {}
    for engine in engines:
        start = time.perf_counter()
        try:
            call = ENGINES[engine][1](name, f, args)
            got = call()
        except Exception as error:
            print(f"{name}: {engine} failed: {str(error)[:200]!r}", file=sys.stderr)
            continue
        first[engine] = time.perf_counter() - start
        if agrees(got, want):
            calls[engine] = call
        else:
            print(f"{name}: {engine} gives a WRONG answer", file=sys.stderr)
    steady = time_in_turns(calls, rounds)
    return {e: steady.get(e, math.inf) for e in engines}, {
        e: first.get(e, math.inf) for e in engines
    }


def report(workloads, engines, rounds=7):
    """Prints a row a workload, and returns the steady times by workload and engine."""
    print(f"{'ms (first call, s)':22}" + "".join(f"{e:>20}" for e in engines))
    table = {}
    for name, build in workloads.items():
        table[name], first = race(name, build, engines, rounds)
        print(
            f"{name:22}"
            + "".join(f"{table[name][e] * 1e3:12.3f} ({first[e]:5.1f})" for e in engines),
            flush=True,
        )
    return table


def speedups(table, engine, over):
    """How many times faster `engine` is than the fastest of `over`, by workload."""
    return {name: min(row[e] for e in over) / row[engine] for name, row in table.items()}


def geomean(values):
    values = list(values)
    return statistics.geometric_mean(values) if all(values) else 0.0


def print_summary(table, engine, over, label):
    # Where every rival failed there is no ratio, and an infinite one would swamp the mean.
    raced = {name: row for name, row in table.items() if min(row[e] for e in over) < math.inf}
    if ratios := speedups(raced, engine, over):
        mean, worst = geomean(ratios.values()), min(ratios, key=ratios.get)
        note = "" if len(raced) == len(table) else f"; on {len(raced)} of {len(table)} workloads"
        print(f"{engine}: {mean:.2f}x {label}; worst {ratios[worst]:.2f}x ({worst}){note}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=DEFAULT_ENGINES)
    parser.add_argument("names", nargs="*", help="workloads to run (default: all)")
    parser.add_argument("--engines", help="comma-separated, of: " + ", ".join(ENGINES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--keep-caches", action="store_true", help="use the compile caches as they are"
    )
    options = parser.parse_args()

    suite = getattr(importlib.import_module(f"{options.suite[:-1]}_suite"), options.suite.upper())
    wanted = (options.engines or DEFAULT_ENGINES[options.suite]).split(",")
    for given, known in ((wanted, ENGINES), (options.names, suite)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
    engines = [e for e in wanted if importlib.util.find_spec(ENGINES[e][0])]
    if missing := sorted(set(wanted) - set(engines)):
        print("not installed:", ", ".join(missing))
    with tempfile.TemporaryDirectory() as cache:
        if not options.keep_caches:
            os.environ.update(
                TORCHINDUCTOR_CACHE_DIR=f"{cache}/inductor", AXLOOM_CACHE_DIR=f"{cache}/axloom"
            )
        table = report(
            {name: suite[name] for name in options.names or suite}, engines, options.rounds
        )

    for engine in engines:
        if peers := [e for e in engines if e != engine and not e.startswith("axloom")]:
            print_summary(table, engine, peers, "the best peer")
        if engine.startswith("axloom") and "inductor" in engines:
            print_summary(table, engine, ["inductor"], "default Inductor")


if __name__ == "__main__":
    main()
