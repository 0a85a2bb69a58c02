"""Compares random NumPy programs, fused and unfused, with NumPy, over several processes.

    PYTHONPATH=tests python tests/random_graphs/fuzz_graphs.py FIRST_SEED COUNT

Each failure is printed with a script that reproduces it. A seed that crashes or hangs its process
is a failure too, and the run goes on. Each seed also draws a program of `tests/random_writes.py`.
"""

import argparse
import faulthandler
import functools
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

from graph_check import check_seed, seed_reproducer

SECONDS_FOR_A_SEED = 120


def serve(connection, check):
    """Answers each seed with None, or with what went wrong."""
    faulthandler.enable()
    while (seed := connection.recv()) is not None:
        faulthandler.dump_traceback_later(SECONDS_FOR_A_SEED, exit=True)
        try:
            check(seed)
            failure = None
        except Exception:
            failure = traceback.format_exc(limit=-4)
        faulthandler.cancel_dump_traceback_later()
        connection.send(failure)


def outcomes(seeds, processes, check):
    """Yields each seed with None or its failure, as they finish."""
    context, waiting, busy = multiprocessing.get_context("spawn"), list(seeds)[::-1], {}
    while waiting or busy:
        while waiting and len(busy) < processes:
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, check), daemon=True)
            process.start()
            theirs.close()
            ours.send(waiting[-1])
            busy[ours] = process, waiting.pop()
        for connection in wait(busy):
            process, seed = busy.pop(connection)
            try:
                failure = connection.recv()
            except (EOFError, ConnectionError):
                process.join()
                yield seed, f"died with status {process.exitcode}\n{seed_reproducer(seed)}"
                continue
            following = waiting.pop() if waiting else None
            connection.send(following)
            if following is None:
                process.join()
            else:
                busy[connection] = process, following
            yield seed, failure


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("first", type=int)
    parser.add_argument("count", type=int)
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, 16))
    parser.add_argument(
        "--unfused-every",
        type=int,
        default=1,
        metavar="N",
        help="compile only every Nth program unfused too, which nearly halves the time",
    )
    options = parser.parse_args()
    if min(options.count, options.processes, options.unfused_every) < 1:
        parser.error("the count, --processes and --unfused-every must be at least 1")
    check = functools.partial(check_seed, unfused_every=options.unfused_every)
    seeds, failed, start = range(options.first, options.first + options.count), [], time.monotonic()
    with tempfile.TemporaryDirectory() as cache:
        # Threads that spin in one worker would take the cores of the others.
        os.environ.update(
            AXLOOM_CACHE_DIR=cache, OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="passive"
        )
        for done, (seed, failure) in enumerate(outcomes(seeds, options.processes, check), 1):
            if failure:
                failed.append(seed)
                print(f"\n=== seed {seed}\n{failure}", flush=True)
            if done % 200 == 0 or done == len(seeds):
                elapsed = time.monotonic() - start
                print(
                    f"{done} of {len(seeds)} graphs, {len(failed)} failed, {elapsed:.0f} s",
                    flush=True,
                )
    if failed:
        print("failed seeds:", *sorted(failed))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
