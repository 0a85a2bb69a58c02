"""Compares random programs under torch.compile(backend="axloom") with eager PyTorch.

    PYTHONPATH=tests python tests/random_torch/fuzz_torch.py FIRST_SEED COUNT

Each failure is shrunk and printed as a script. A crash or a hang is a failure too, and the run
goes on. A program that fails in the same way under PyTorch's own `aot_eager` is set aside, and its
seed draws another. On the CPU, each seed also draws a program of `tests/random_writes.py`.
"""

import argparse
import itertools
import os
import queue
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch_check import Verdict, judge
from torch_drawing import programs
from torch_inputs import Input
from torch_program import Program
from torch_shrinking import shrink
from torch_undefined import Unsuitable
from torch_worker import Died, Worker
from torch_writes import judge_writes


@dataclass
class Outcome:
    program: Program
    verdict: Verdict
    set_aside: list
    """What went wrong with the seed's earlier programs, under `aot_eager` too."""


def draw(seed, number):
    return next(itertools.islice(programs(seed), number, None))


def in_this_process(function, *args):
    return function(*args)


def check_seed(seed, call=in_this_process, backend="axloom", shrinks=True, gpu=None):
    def verdict_on(program, backend):
        try:
            return call(judge, program, backend)
        except Died as death:
            return Verdict("crash", str(death))
        except Unsuitable:
            return Verdict("unsuitable")
        except Exception as error:
            return Verdict("unjudged", f"the comparison itself raised {error!r}")

    def is_ours(program, verdict):
        if verdict.failure == "unjudged":
            return True
        theirs = verdict_on(program, "aot_eager").failure
        # Where AOTAutograd raises, axloom warns and runs the program uncompiled.
        return not theirs if verdict.failure == "FallbackWarning" else theirs != verdict.failure

    set_aside = []
    for number in itertools.count():
        try:
            program = replace(call(draw, seed, number), gpu=gpu)
        except Died as death:
            set_aside.append(f"eager crashed: {death}")
            seed, number = f"{seed}+", 0
            continue
        verdict = verdict_on(program, backend)
        if not verdict.failure or is_ours(program, verdict):
            break
        set_aside.append(verdict.details.partition("\n")[0])

    def fails(smaller):
        return verdict_on(smaller, backend).failure == verdict.failure and is_ours(smaller, verdict)

    if verdict.failure and shrinks:
        program = shrink(program, fails)
        again = verdict_on(program, backend)
        verdict = again if again.failure else verdict
    return Outcome(program, verdict, set_aside)


def verdict_on_writes(seed, call):
    try:
        return call(judge_writes, seed)
    except Died as death:
        try:
            call(judge_writes, seed, "aot_eager")
        except Died:  # PyTorch can take for ever to simplify the sizes of repeated reshapes.
            return Verdict(counts=Counter(set_aside=1))
        return Verdict("crash", str(death))


def features(program):
    tensors = [each for each in program.inputs.values() if isinstance(each, Input)]
    facts = {
        "symbolic sizes": program.dynamic,
        "gradients": any(each.requires_grad for each in tensors),
        "mutation": any(line.name is None or "_(" in line.text for line in program.lines),
        "several dtypes": len({each.dtype for each in tensors}) > 1,
        "16-bit floats": any(each.dtype in (torch.float16, torch.bfloat16) for each in tensors),
        "special values": any(each.values == "special" for each in tensors),
    }
    return [name for name, holds in facts.items() if holds]


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument("--no-shrink", action="store_true", help="print failures as they are drawn")
    parser.add_argument("--brief", action="store_true", help="print programs, not whole scripts")
    parser.add_argument("--gpu", choices=["simulated", "cuda"], help="compile for a GPU")
    options = parser.parse_args()
    if min(options.count, options.processes) < 1:
        parser.error("the count and --processes must be at least 1")
    return options


def outcomes(seeds, processes, shrinks, gpu):
    workers, idle = [Worker() for _ in range(processes)], queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def check(seed):
        worker = idle.get()
        try:
            outcome = check_seed(seed, worker, shrinks=shrinks, gpu=gpu)
            return outcome, Verdict() if gpu else verdict_on_writes(seed, worker)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(processes)
    try:
        yield from zip(seeds, threads.map(check, seeds))
    finally:
        threads.shutdown(cancel_futures=True)
        for worker in workers:
            worker.close()


def main():
    options = parse_arguments()
    seeds = range(options.first, options.first + options.count)
    failed, totals, having, start = [], Counter(), Counter(), time.monotonic()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(
            AXLOOM_CACHE_DIR=cache,
            OMP_NUM_THREADS="2",
            OMP_WAIT_POLICY="passive",  # Spinning threads would take the other workers' cores.
            MALLOC_PERTURB_="165",  # Or an element never written could hold eager's old answer.
        )
        results = outcomes(seeds, options.processes, not options.no_shrink, options.gpu)
        for done, (seed, (outcome, writes)) in enumerate(results, 1):
            program, verdict = outcome.program, outcome.verdict
            totals.update(verdict.counts, set_aside=len(outcome.set_aside))
            totals.update(writes.counts)
            if writes.failure:
                failed.append(seed)
                print(f"\n=== the writes of seed {seed}\n{writes.details}", flush=True)
            having.update(features(program) + ["a fallback"] * bool(verdict.counts["fallbacks"]))
            for reason in outcome.set_aside:
                print(f"seed {seed} set a program aside: {reason[:200]}", flush=True)
            if verdict.failure:
                failed.append(seed)
                text = program if options.brief else program.script()
                print(f"\n=== seed {seed}: {verdict.details}\n{text}\n", flush=True)
            if done % 200 == 0 or done == len(seeds):
                elapsed = time.monotonic() - start
                print(f"{done} programs, {len(failed)} failed, {elapsed:.0f} s", flush=True)
    print(
        "{calls:,} calls, {kernels:,} kernels, {elements:,} elements of which {inexact:,} are not "
        "eager's bit for bit, {set_aside:,} programs set aside".format_map(totals)
    )
    print(
        "{writers:,} programs of writes, {failing_calls:,} of whose calls fail".format_map(totals)
    )
    print("programs with", ", ".join(f"{name}: {count:,}" for name, count in having.most_common()))
    if failed:
        print("failed seeds:", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
