"""Races axloom on a GPU against eager PyTorch, Inductor, and a copy of as many bytes.

    python benchmarks/gpu.py kernels calls models

`kernels` are at sizes that keep the GPU busy, and `calls` at the CPU suite's, where a call's
overhead decides. A time is the median of rounds of calls in a row, which the engines take in turn.
Compilation is the first call with empty caches, less that of `aot_eager`, which only traces.
"""

import argparse
import copy
import statistics
import time

import torch
from engines import empty_caches
from gpu_suite import MODELS, SIZES, kernel
from torch.utils._pytree import tree_leaves

ROUNDS, ROUND_SECONDS = 7, 0.015


def timed(call, count):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def seconds_a_call(calls):
    for call in calls.values():
        timed(call, 3)
    counts = {name: max(int(ROUND_SECONDS / timed(call, 3)), 3) for name, call in calls.items()}
    rounds = [{n: timed(call, counts[n]) for n, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in calls}


def error(results, exact):
    """The worst relative distance of a result; for integers, the share that differs."""
    return max(
        float(
            (x.to(y.dtype) - y).norm() / y.norm()
            if y.is_floating_point()
            else (x != y).float().mean()
        )
        for x, y in zip(tree_leaves(results), tree_leaves(exact), strict=True)
    )


def inference(function, arguments):
    return torch.no_grad()(lambda: function(*arguments))


def training(model, arguments):
    """Forward and backward. Dropout is off, so that the gradients can be compared."""
    weights = [weight for name, weight in model.named_parameters() if "pooler" not in name]

    def step():
        result = model(*arguments)
        return torch.autograd.grad(result[..., :8].float().square().mean(), weights)[0]

    return step


def race(function, arguments, engines, run=inference, mode=None, copied_bytes=0):
    """Seconds a call, and seconds to compile."""
    # The first trace of any code is the slowest, which would flatter whoever came later.
    run(torch.compile(function, backend="aot_eager", dynamic=False), arguments)()
    torch.compiler.reset()
    is_model = isinstance(function, torch.nn.Module)
    wide = torch.float32 if is_model else torch.float64
    widened = [x.to(wide) if x.is_floating_point() else x for x in arguments]
    exact = run(copy.deepcopy(function).to(wide) if is_model else function, widened)()
    calls, compiling = {"eager": run(function, arguments)}, {}
    allowed = 4 * error(calls["eager"](), exact) + 1e-6
    for engine in ("aot_eager", *engines):
        settings = {"mode": mode} if mode and engine != "aot_eager" else {}
        call = run(torch.compile(function, backend=engine, dynamic=False, **settings), arguments)
        compiling[engine] = timed(call, 1) - timed(call, 1)
        if engine != "aot_eager":
            calls[engine] = call
            found = max(error(call(), exact) for _ in range(3))
            assert found <= allowed, f"{engine} is off by {found:.1e}, and {allowed:.1e} is allowed"
    if copied_bytes:
        source = torch.randn(copied_bytes // 8, device="cuda")
        target = torch.empty_like(source)
        calls["copy"] = lambda: target.copy_(source)
    tracing = compiling.pop("aot_eager")
    return seconds_a_call(calls), {
        engine: max(t - tracing, 1e-3) for engine, t in compiling.items()
    }


def kernel_rows(options, are_large):
    for name in (name for name in SIZES if options.only in name):
        with torch.device("cuda"):
            function, arguments = kernel(name, options.dtype, SIZES[name] if are_large else {})
        moved = sum(x.nbytes for x in (*arguments, *tree_leaves(function(*arguments))))
        yield name, *race(function, arguments, options.engines, copied_bytes=moved * are_large)


def model_rows(options):
    for name in (name for name in MODELS if options.only in name):
        with torch.device("cuda"):
            model, arguments = MODELS[name](options.dtype)
        run = training if "training" in name else inference
        yield name, *race(model, arguments, options.engines, run)
        if len(arguments[0]) == 1:
            yield (
                f"{name} replayed",
                *race(model, arguments, options.engines, run, "reduce-overhead"),
            )


def show(title, rows):
    print(f"\n{title}: microseconds a call, then seconds to compile")
    speedups, compiling = [], []
    for name, seconds, first in rows:
        line = "".join(f"  {engine} {t * 1e6:7.1f}" for engine, t in seconds.items())
        if "copy" in seconds:
            line += f"  {seconds['copy'] / seconds['axloom']:4.0%} of a copy"
        if "inductor" in seconds:
            speedups.append(seconds["inductor"] / seconds["axloom"])
            compiling.append(first["inductor"] / first["axloom"])
            line += f"  {speedups[-1]:.2f}x"
        print(f"{name:22}{line} |", *(f"{t:.2f}" for t in first.values()), flush=True)
    if speedups:
        mean, quicker = statistics.geometric_mean(speedups), statistics.median(compiling)
        print(
            f"{mean:.2f}x Inductor, at worst {min(speedups):.2f}x; compiles {quicker:.1f}x quicker"
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="+", choices=["kernels", "calls", "models"])
    parser.add_argument("--dtypes", nargs="+", help="float32 for kernels and bfloat16 for models")
    parser.add_argument("--only", default="", help="a part of the workloads' names")
    parser.add_argument("--alone", action="store_true", help="leave Inductor out")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    options.engines = ["axloom"] if options.alone else ["inductor", "axloom"]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with empty_caches():
        # The first compilation imports each back end.
        race(lambda x: x.sin().sum(0), [torch.randn(9, 9, device="cuda")], options.engines)
        for suite in options.suites:
            for name in options.dtypes or ["bfloat16" if suite == "models" else "float32"]:
                options.dtype = getattr(torch, name)
                is_models = suite == "models"
                rows = (
                    model_rows(options) if is_models else kernel_rows(options, suite == "kernels")
                )
                show(f"{suite}, {name}", rows)


if __name__ == "__main__":
    main()
