#!/usr/bin/env python
"""Shows which benchmarks get other code than at another commit. A refactor should change none.

    python benchmarks/kernel_diff.py HEAD~1                       # every suite
    python benchmarks/kernel_diff.py main kernels 'models/bert*'  # suites, or workloads in them

Each workload is compiled for AVX2, AVX-512 and NEON, at 2 and 64 cores, and its LLVM IR is hashed.
The other commit does that with its own copy of this script. The exit status is 1 if any differs.

The listings stay in build/kernel-diff, with each kernel's loop nest beside its hash, for `diff`.
"""

import argparse
import hashlib
import io
import os
import pkgutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

from engines import empty_caches, fresh_state
from race import SUITES, matching
from torch._functorch import config

from axloom import pipeline
from axloom.cli.subjects import Code
from axloom.compiler.loops.printer import format_nest
from axloom.ir.kernel import clusters_in
from axloom.runtime.cpu.machines import FAMILIES
from axloom.targets.cpu import passes as cpu
from axloom.targets.cpu.emitter import emit_module

ROOT = Path(__file__).parents[1]
LISTINGS = ROOT / "build" / "kernel-diff"
TARGETS = {
    f"{name}x{cores}": replace(family, cores=cores)
    for name, family in FAMILIES.items()
    for cores in (2, 64)
}


def chosen_workloads(patterns):
    """The name, the suite and the builder of each workload that `patterns` select."""
    for label, suite in SUITES.items():
        if own := [p.partition("/")[2] or "*" for p in patterns if p.partition("/")[0] == label]:
            for name, build in matching(pkgutil.resolve_name(suite.workloads), own).items():
                yield f"{label}/{name}", suite, build


def compilations(suite, build):
    """The graph and the options of each compilation that a call of the workload makes."""
    engines = matching(suite.engines, suite.default_engines.split(","))
    with (
        config.patch(enable_autograd_cache=False),  # A cached graph takes another path.
        mock.patch.object(pipeline, "compile_graph", wraps=pipeline.compile_graph) as compiler,
    ):
        for engine in matching(engines, ["axloom*"]).values():
            with fresh_state():
                engine.prepare(Code(*build()))()
    return [call.args[:2] for call in compiler.call_args_list]


def listing(graph, options, target):
    """A line for each cluster in the order of launch, and each distinct loop nest once."""
    fused, digests, lines = pipeline.fuse(graph, options, target), {}, []
    for number, step in enumerate(fused.steps):
        for cluster in clusters_in([step]):
            text, symbols = cluster.signature
            if is_new := (key := (text, *(symbol.hint for symbol in symbols))) not in digests:
                nest = cpu.loop_nest(cluster, options, target)
                digests[key] = hashlib.sha256(emit_module(nest, target).encode()).hexdigest()
            lines.append(f"kernel {number}: {digests[key]}")
            lines += [format_nest(nest)] if is_new else []
    return lines + (listing(fused.constants, options, target) if fused.constants else [])


def write_listings(folder, patterns):
    for name, suite, build in chosen_workloads(patterns):
        if not all((folder / name / label).exists() for label in TARGETS):
            jobs = compilations(suite, build)
            assert jobs, f"{name} compiled nothing"
            (folder / name).mkdir(parents=True, exist_ok=True)
            for label, target in TARGETS.items():
                lines = [line for job in jobs for line in listing(*job, target)]
                (folder / name / label).write_text("\n".join([*lines, ""]))


def listings_of(tree, patterns):
    """The folder of a source tree's listings, which a new process makes with an empty cache."""
    sources = sorted(path for part in ("src", "benchmarks") for path in (tree / part).rglob("*.py"))
    folder = LISTINGS / hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
    with empty_caches():
        script = tree / "benchmarks" / "kernel_diff.py"
        subprocess.run(
            [sys.executable, script, "--write", folder, "HEAD", *patterns],
            env=os.environ | {"PYTHONPATH": str(tree / "src")},
            check=True,
        )
    return folder


def hashes(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return [line for line in lines if line.startswith("kernel ")]


def compare(commit, patterns):
    archive = subprocess.check_output(["git", "archive", commit, "src", "benchmarks"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as tree, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tree, filter="data")
        before = listings_of(Path(tree), patterns)
    after = listings_of(ROOT, patterns)
    names, changed = [name for name, _, _ in chosen_workloads(patterns)], 0
    for name in names:
        if labels := [t for t in TARGETS if hashes(before / name / t) != hashes(after / name / t)]:
            changed += 1
            print(f"{name}: {' '.join(labels)}")
    print(f"{changed} of {len(names)} workloads differ. The listings are in {before} and {after}")
    return changed > 0 or not names


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*", default=list(SUITES), help="SUITE or SUITE/PATTERN")
    parser.add_argument("--write", type=Path, help="only write this source's listings there")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name.partition("/")[0] not in SUITES]:
        parser.error(f"unknown: {', '.join(unknown)}; the suites are {', '.join(SUITES)}")
    if options.write:
        return write_listings(options.write, options.names)
    return compare(options.commit, options.names)


if __name__ == "__main__":
    sys.exit(main())
