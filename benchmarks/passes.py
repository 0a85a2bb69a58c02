#!/usr/bin/env python
"""What fusion, inlining and compaction each buy: the kernel suite with one of them off at a time.

    python benchmarks/passes.py
    python benchmarks/passes.py masked_softmax two_stage_blur --threads 1

Each cell has the time, the scratch that one thread holds, and the intermediates that go through
memory. Without inlining, a kernel of several stages runs on one thread: pass `--threads 1` to see
what locality alone is worth. The exit status is 1 if an answer differs from eager PyTorch's.
"""

import argparse
import functools
import sys

import torch
from engines import fresh_state
from kernel_suite import KERNELS

import axloom
from axloom.cli.engines import compiled
from axloom.cli.racing import Engine, ReferenceAnswer, race
from axloom.cli.subjects import Code
from axloom.options import PASSES

SETTINGS = {"everything on": [], **{f"no {name}": [name] for name in PASSES}}


def memory(f, args, results, disable):
    """Bytes of scratch in the kernel that holds most, and bytes written that are no result."""
    kernels = axloom.explain(f, *args, disable=disable).kernels
    returned = sum(t.nbytes for t in (results if isinstance(results, tuple) else [results]))
    written = sum(kernel.bytes_written for kernel in kernels)
    return max(kernel.scratch_bytes for kernel in kernels), written - returned


def measure(name, rounds):
    """For each setting whose answer is right: seconds, scratch bytes and intermediate bytes."""
    f, args = KERNELS[name]()
    want, prepare = f(*args), functools.partial(compiled, backend="axloom")
    engines = {s: Engine(functools.partial(prepare, disable=off)) for s, off in SETTINGS.items()}
    times = race(Code(f, args), ReferenceAnswer("eager", want), engines, rounds).seconds
    return {s: (seconds, *memory(f, args, want, SETTINGS[s])) for s, seconds in times.items()}


def cell(seconds, scratch, intermediates):
    return f"{seconds * 1e3:12.3f}{scratch / 1024:10.1f}{intermediates / 1024:10.0f}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="kernels to run (default: all)")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in KERNELS]:
        parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(KERNELS)}")

    torch.set_num_threads(options.threads)
    print(f"{f'threads: {options.threads}':22}" + "".join(f"{s:>32}" for s in SETTINGS))
    print(f"{'(memory in KiB)':22}" + f"{'ms':>12}{'scratch':>10}{'between':>10}" * len(SETTINGS))
    all_right = True
    for name in options.names or KERNELS:
        with fresh_state():
            row = measure(name, options.rounds)
        cells = (cell(*row[s]) if s in row else f"{'WRONG':>32}" for s in SETTINGS)
        print(f"{name:22}" + "".join(cells), flush=True)
        all_right &= len(row) == len(SETTINGS)
    if options.threads > 1:
        print("Without inlining, most kernels use one thread. Compare with --threads 1.")
    return not all_right


if __name__ == "__main__":
    sys.exit(main())
