"""What a compiler costs besides its kernels: compiling, a call, memory, and idle threads.

python benchmarks/overheads.py [compilation] [call] [memory] [threads]
"""

import argparse
import gc
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from engines import NUMPY, empty_caches
from numpy_suite import PROGRAMS

from axloom.cli.racing import time_in_turns
from axloom.cli.subjects import Code


def in_a_new_process(function, *args):
    with empty_caches(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def loaded(name):
    import torch
    import transformers
    from model_suite import MODELS

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    return MODELS[name]()


def first_call_of_model(name, backend):
    """Seconds to compile, after a trivial compilation has imported the back end."""
    import torch

    model, args = loaded(name)
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(3))
    compiled = torch.compile(model, backend=backend, dynamic=False)
    return seconds(lambda: compiled(*args)) - seconds(lambda: compiled(*args))


def first_calls_of_programs(engine):
    calls = (NUMPY[engine].prepare(Code(*build())) for build in PROGRAMS.values())
    return [seconds(call) - seconds(call) for call in calls][1:]  # The first loads the compiler.


def compilation(model):
    tracing, theirs, ours = (
        in_a_new_process(first_call_of_model, model, backend)
        for backend in ("aot_eager", "inductor", "axloom")
    )
    heading = f"Compiling {model} less {tracing:.1f} s of tracing, s"
    yield heading, "Inductor", theirs - tracing, ours - tracing
    runs = [
        [in_a_new_process(first_calls_of_programs, engine) for engine in ("jax", "axloom")]
        for _ in range(5)
    ]
    by_engine = np.median(runs, axis=0) * 1e3
    for summary in (statistics.median, statistics.geometric_mean, statistics.mean):
        heading = f"Compiling a NumPy program, {summary.__name__.replace('_', ' ')}, ms"
        yield heading, "JAX", *map(summary, by_engine)


def microseconds(theirs, ours):
    def repeated(call):
        return lambda: [call() is None for _ in range(1000)]

    times = time_in_turns({"theirs": repeated(theirs), "ours": repeated(ours)}, rounds=7)
    return (each * 1e3 for each in times.values())


def call(model):
    import jax
    import torch

    import axloom

    def affine(x):
        return x * 2 + 1

    tensor, array = torch.ones(8), np.ones(8, np.float32)
    # Two functions, or a call would first try the other back end's guards.
    inductor = torch.compile(lambda x: affine(x))
    ours = torch.compile(lambda x: affine(x), backend="axloom")
    times = microseconds(lambda: inductor(tensor), lambda: ours(tensor))
    yield "A call on 8 elements, us", "Inductor", *times
    xla, jitted, placed = jax.jit(affine), axloom.jit(affine), jax.device_put(array)
    times = microseconds(lambda: xla(placed).block_until_ready(), lambda: jitted(array))
    yield "A jitted call on 8 elements, us", "JAX", *times


def resident_mebibytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def peak_of_calls(name, backend):
    """The process's peak memory over calls after the first. The eager model is traced once too, so
    that both processes hold the modules that `torch.compile` imports."""
    import torch

    model, args = loaded(name)
    compiled = torch.compile(model, backend=backend, dynamic=False)
    compiled(*args)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    for _ in range(3):
        (model if backend == "eager" else compiled)(*args)
    return resident_mebibytes("VmHWM")


def memory(model):
    for name in dict.fromkeys([model, "minilm_16x128"]):
        peaks = (in_a_new_process(peak_of_calls, name, backend) for backend in ("eager", "axloom"))
        yield f"Peak resident memory of {name}, MiB", "eager", *peaks


def threads(model):
    import torch
    from contraction_suite import CONTRACTIONS

    f, args = CONTRACTIONS["large"]()
    compiled = torch.compile(f, backend="axloom")

    def on(count):
        return lambda: (torch.set_num_threads(count), compiled(*args))

    times = time_in_turns({2: on(2), 1: on(1)}, rounds=9)
    yield "A large matmul on two threads, ms", "one thread", times[1] * 1e3, times[2] * 1e3


MEASURES = {measure.__name__: measure for measure in (compilation, call, memory, threads)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=list(MEASURES), help=", ".join(MEASURES))
    parser.add_argument("--model", default="bert_1x128", help="one of model_suite.py")
    options = parser.parse_args()
    if unknown := set(options.measures) - MEASURES.keys():
        parser.error(f"unknown: {', '.join(unknown)}")
    for name in options.measures:
        for what, peer, theirs, ours in MEASURES[name](options.model):
            print(
                f"{what}: axloom {ours:.1f}, {peer} {theirs:.1f} ({theirs / ours:.2f}x)", flush=True
            )


if __name__ == "__main__":
    main()
