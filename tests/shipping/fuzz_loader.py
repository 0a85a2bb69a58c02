"""Mutate exported files. Each must load and give the right answer, or raise axloom's own error.

    python tests/shipping/fuzz_loader.py SEED COUNT

A third of the mutations are of the bytes, and must not change the answer. The rest edit the graph,
the interface or the weights and then repair the checksums. Such a file may be a valid other model,
so the reference interpreter judges it; that also refuses any read outside a tensor.
"""

import collections
import contextlib
import copy
import faulthandler
import os
import random
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from edited_files import VERSION_1, listing, opened, seal, version_1_arguments
from rounded_models import VERSION_2, rows
from stateful_files import Interpreted, TooLarge, logits_by_parts, stateful_file

import axloom
from axloom import costs
from axloom.errors import AxloomError, IndexOutOfRangeError, IntegerDivisionError
from axloom.ir.index import size_value
from axloom.ir.interpret import interpret
from axloom.language.generation import parts_of
from axloom.nesting import leaves
from axloom.shipping.interface import Form
from axloom.shipping.source import ModelFile
from axloom.shipping.vocabulary import COMBINERS, DTYPES, FUNCTIONS

OWN_ERRORS = AxloomError, IndexOutOfRangeError, IntegerDivisionError
NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    5,
    64,
    1000,
    2**20,
    2**31,
    2**32 + 1,
    2**55,
    2**62,
    2**63,
    -(2**63),
    10**30,
]
STRANGERS = [None, True, 0.5, float("nan"), "", "\x1b[2J", [], {}, [[]], "x" * 2000, '"; call @f']
FAMILIES = [
    list(FUNCTIONS),
    list(DTYPES),
    list(COMBINERS),
    ["add", "mul", "floordiv", "min", "lookup"],
    ["map", "reduce", "scan", "sort", "scatter"],
    ["#0", "#1", "#2", "#3", "batch", "length", "n", "total", "source"],
    [">=", "==", "!="],
    ["tokens", "mask", "positions", "keys0", "keys1", "keys3", "sums", "memory", "table"],
]
TABLE = np.linspace(-1, 1, 60, dtype=np.float32).reshape(10, 6)


def stencil(x, rows):
    assert len(x) % 7 != 3  # So that the file has a condition to mutate.
    padded = np.pad(x, ((1, 1), (0, 0)))
    blurred = padded[:-2] + padded[2:] + np.roll(x, 1, axis=0)
    return blurred.reshape(-1, 3).max(axis=0), np.concatenate([x, TABLE[rows]]) @ TABLE.T


def stencil_arguments(n):
    return np.sin(np.arange(n * 6, dtype=np.float32)).reshape(n, 6), np.array([3, 0, 9])


def ranks(x):
    return np.argsort(x.astype(np.float64), 0), np.sort(x * TABLE[0])


def originals(folder):
    """Each file, with the arguments to call it on, or for one with state the sizes of a batch."""
    path = Path(folder, "stencil.axloom")
    axloom.export(stencil, *stencil_arguments(5), path=path, dynamic={"x": ("n", None)})
    sorts = Path(folder, "sorts.axloom")
    axloom.export(ranks, TABLE[:5], path=sorts, dynamic={"x": ("n", None)})
    return [
        (sorts, [(TABLE[:n],) for n in (5, 9, 2)]),
        (path, [stencil_arguments(n) for n in (5, 9, 2)]),
        (VERSION_1, [version_1_arguments(*sizes) for sizes in ((2, 5), (3, 7), (1, 4))]),
        (VERSION_2, [(rows(count),) for count in (8, 1, 5)]),
        (stateful_file(Path(folder, "stateful.axloom")), [1, 2]),
    ]


def damaged(contents, rng):
    header_end = 8 + int.from_bytes(contents[:8], "little")
    at = rng.choice([rng.randrange(8), rng.randrange(header_end), rng.randrange(len(contents))])
    at = rng.choice([at, rng.randrange(header_end - 600, len(contents))])
    before, byte, after = contents[:at], contents[at], contents[at + 1 :]
    return rng.choice(
        [
            before,
            before + after,
            before + bytes([byte ^ 1 << rng.randrange(8)]) + after,
            before + bytes([rng.choice(b"0123456789 ")]) + after,
            before + rng.randbytes(rng.randrange(1, 20)) + after,
            contents + rng.randbytes(8),
        ]
    )


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            if key != "source":
                yield value, key
                yield from places(value[key])


def edit(part, rng):
    """Most edits keep the type, so as to get past the parser and reach the compiler."""
    everywhere = list(places(part))
    scalars = [(h, k) for h, k in everywhere if type(h[k]) in (int, str)]
    is_gentle = rng.random() < 0.8
    holder, key = rng.choice(scalars if is_gentle else everywhere)
    value, number = holder[key], rng.choice(NUMBERS)
    if not is_gentle:
        other, other_key = rng.choice(everywhere)
        holder[key] = copy.deepcopy(rng.choice([rng.choice(STRANGERS), other[other_key], [value]]))
        if rng.random() < 0.3:
            del holder[key]
    elif type(value) is int:
        holder[key] = rng.choice([value + 1, value - 1, value + 1, value * 2, -value, number])
    elif value.startswith("#") or value in FAMILIES[5]:
        loop, small = rng.choice(FAMILIES[5]), rng.choice([number, 1, 2, -1, 3])
        sign = rng.choice(["add", "mul", "floordiv", "min"])
        holder[key] = rng.choice([loop, small, [sign, value, small], [sign, value, loop]])
    else:
        holder[key] = rng.choice(rng.choice([f for f in FAMILIES if value in f] or FAMILIES))


def mutate(original, path, rng):
    """Whether the checksums were repaired."""
    if rng.random() < 1 / 3:
        path.write_bytes(damaged(original.read_bytes(), rng))
        return False
    parts, tensors = opened(original)
    odds = {"graph.0": 14, "graph.1": 1, "interface": 3, "weights": 1, "tensors": 1}
    if has_state := "state" in parts["interface"]:
        odds |= {"graph.1": 8, "graph.2": 2, "interface": 20}
    (target,) = rng.choices(list(odds), list(odds.values()))
    if target == "tensors":
        name = rng.choice(sorted(tensors))
        array = tensors[name]
        others = [array[:-1], array.ravel(), array[::-1], array.astype(np.float64), array[:0]]
        tensors[name] = np.array(rng.choice(others))
        parts["weights"] = listing(tensors)
    else:
        for _ in range(rng.choice([1, 1, 1, 2])):
            edit(parts[target], rng)
    seal(path, parts, tensors, "2" if has_state else "1")
    return True


def interpreted(path, arrays):
    source = ModelFile(path)
    if isinstance(arrays, int):
        with contextlib.suppress(TooLarge):
            return logits_by_parts(Interpreted(source), arrays)
        return None
    shapes = zip(source.interface.inputs, arrays)
    sizes = {
        n: size for each, a in shapes for n, size in zip(each.shape, a.shape) if type(n) is str
    }
    variant = source.interface.variant_for(sizes)
    decoded = source.decoded(variant.graph, sizes, Form())
    if any(size_value(node.iterations, {}) > 1 << 20 for node in decoded.graph.nodes):
        return None
    weights = [source.contents.weights[name].array for name in decoded.input_names[len(arrays) :]]
    return variant.results(interpret(decoded.graph, [*arrays, *weights]))


def assert_alike(got, want):
    for mine, theirs in zip(leaves(got), leaves(want), strict=True):
        if isinstance(theirs, np.ndarray) and theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
            np.testing.assert_allclose(mine, theirs, rtol=1e-2, atol=1e-3 * scale)
        else:
            np.testing.assert_array_equal(mine, theirs)


def check(seed, files, folder):
    rng = random.Random(seed)
    original, calls = rng.choice(files)
    path, arrays = Path(folder, f"{seed}.axloom"), rng.choice(calls)
    is_resealed, stage = mutate(original, path, rng), "loading"
    kind = "resealed" if is_resealed else "damaged"
    try:
        try:
            model = axloom.load(path)
            stage = "the call"
            has_state = isinstance(arrays, int)
            got = logits_by_parts(parts_of(model)[0], arrays) if has_state else model(*arrays)
        except OWN_ERRORS as error:
            assert "failed to compile" not in str(error), error
            return f"{kind}, refused at {stage}"
        with warnings.catch_warnings(action="ignore"):
            want = interpreted(path if is_resealed else original, arrays)
        if want is None:
            return f"{kind}, ran but too large to judge"
        assert_alike(got, want)
        return f"{kind}, ran correctly"
    finally:
        path.unlink()


def main(first, count):
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
    costs.FEWEST_REPEATED_OPERATIONS = 2  # So that one of these short layers stands for the others.
    outcomes, slowest = collections.Counter(), (0, None)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["AXLOOM_CACHE_DIR"] = f"{folder}/cache"
        files = originals(folder)
        for seed in range(first, first + count):
            print(f"seed {seed}", end="\r", file=sys.stderr)
            faulthandler.dump_traceback_later(60, exit=True)
            start = time.perf_counter()
            try:
                outcomes[check(seed, files, folder)] += 1
            except Exception as error:
                outcomes["FAILED"] += 1
                print(f"seed {seed} failed: {error!r}"[:600], flush=True)
            slowest = max(slowest, (time.perf_counter() - start, seed))
    for outcome, number in sorted(outcomes.items()):
        print(f"{number:6} {outcome}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"slowest: {slowest[0]:.1f} s (seed {slowest[1]}); peak memory: {peak} MiB")
    return int("FAILED" in outcomes)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
