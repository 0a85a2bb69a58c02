"""Compare axloom with eager PyTorch on the samples of PyTorch's own `op_db`."""

import argparse
import dataclasses
import fnmatch
import gc
import hashlib
import json
import logging
import sys
import warnings
from pathlib import Path

import torch
from op_checks import Outcome, check_operator
from op_report import report
from op_samples import MODES, operator_names, supports
from op_workers import Worker, WorkerLost

from axloom.runtime.cache import cache_key

sys.path.insert(0, str(Path(__file__).parents[1]))
from idle_work import collect_seldom, skip_dynamos_logs

# PyTorch keeps something of every compilation, so a worker is replaced now and then.
_JOBS_A_WORKER = 100


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("operators", nargs="*", help="names or patterns, such as 'nn.functional.conv*'")
    add("--modes", nargs="+", choices=MODES, default=list(MODES))
    add("--samples", type=int, help="at most this many for each operator and mode")
    add(
        "--route",
        choices=["aot", "dynamo", "dynamic"],
        default="aot",
        help="start at AOTAutograd, at torch.compile, or there with symbolic sizes",
    )
    add("--results", type=Path, help="a file to log to, and to resume from if no source changed")
    add("--patience", type=int, default=300, help="seconds without progress that count as a hang")
    add("--verbose", action="store_true", help="say why each sample was set aside")
    arguments = parser.parse_args()
    for pattern in arguments.operators:
        if not fnmatch.filter(operator_names(), pattern):
            parser.error(f"no operator matches {pattern!r}")
    return arguments


def run_key(arguments):
    """Results are reused only if the compiler, these checks and their settings are the same."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    checks = hashlib.sha256(sources).hexdigest()
    return cache_key(checks, torch.__version__, arguments.samples, arguments.route)[:16]


def earlier_outcomes(path, key):
    lines = path.read_text().splitlines() if path and path.exists() else []
    records = (json.loads(line) for line in lines if line.endswith("}]"))
    return {(o["operator"], o["mode"]): Outcome(**o) for k, o in records if k == key}


def outcomes_of(jobs, arguments):
    key, worker = run_key(arguments), Worker(check_operator, arguments.patience)
    earlier = earlier_outcomes(arguments.results, key)
    for number, job in enumerate(jobs, 1):
        if job in earlier:
            yield earlier[job]
            continue
        if sys.stderr.isatty():
            print(f"\r\033[K{number}/{len(jobs)}", *job, end="\r", file=sys.stderr)
        try:
            outcome = worker.run(*job, arguments.samples, arguments.route)
        except WorkerLost as loss:
            outcome = Outcome(*job, failed=[str(loss)])
        if arguments.results:
            with arguments.results.open("a") as log:
                log.write("\n" + json.dumps([key, dataclasses.asdict(outcome)]))
        if number % _JOBS_A_WORKER == 0:
            worker.stop()
        yield outcome
    worker.stop()


def main():
    collect_seldom()
    skip_dynamos_logs()
    arguments = parse_arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    patterns = arguments.operators or ["*"]
    names = [n for n in operator_names() if any(fnmatch.fnmatchcase(n, p) for p in patterns)]
    jobs = [(name, mode) for name in names for mode in arguments.modes if supports(name, mode)]
    gc.freeze()
    outcomes = list(outcomes_of(jobs, arguments))
    is_complete = not (arguments.operators or arguments.samples) and set(arguments.modes) == {
        *MODES
    }
    return 0 if report(outcomes, is_complete, arguments.verbose) else 1


if __name__ == "__main__":
    sys.exit(main())
