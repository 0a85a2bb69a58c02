"""Native calls, the arena and the code cache, on graphs that need no framework."""

import gc
import re

import numpy as np
import pytest
from numpy_harness import compile_for_numpy, peak_bytes, randn, run_python

import axloom
from axloom.ir.builder import GraphBuilder
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ops.normalisation import softmax
from axloom.runtime.cache import cached
from axloom.runtime.cpu.launcher import SegmentCall
from axloom.runtime.cpu.runner import CpuRunner
from axloom.targets.cpu import passes as cpu


def running_sums(layers, width=16, external_after=None):
    """Scans fuse with nothing, so each layer is a kernel, and all of them are alike."""
    build = GraphBuilder()
    shape = build.symbol("rows", 256), width
    value = build.input("x", shape, DType.FLOAT32)
    for layer in range(layers):
        (value,) = build.scan(shape, 1, SUM, lambda i, t=value: [t[i] / width])
        if layer == external_after:
            layout = shape, DType.FLOAT32, (width, 1)
            (value,) = build.external([build.pin(value)], [layout], lambda v, _: [-v[0]], "")
    return build.finish([build.pin(value)])


def expected_sums(x, layers):
    for _ in range(layers):
        x = (x / x.shape[1]).cumsum(1)
    return x


def clusters_of(executable):
    return [nest for step in executable.entry.steps for nest in getattr(step, "nests", ())]


def calls_of(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or original(*args))
    return calls


@pytest.mark.parametrize(("external_after", "native_calls"), [(None, 1), (1, 2)])
def test_one_native_call_between_fallbacks(monkeypatch, external_after, native_calls):
    executable = compile_for_numpy(running_sums(4, external_after=external_after))
    calls, x = calls_of(monkeypatch, SegmentCall, "__call__"), abs(randn(3, 16))
    (actual,) = executable([x], (3,))
    assert len(clusters_of(executable)) >= 4
    assert len(calls) == native_calls
    sign = 1 if external_after is None else -1
    np.testing.assert_allclose(actual, sign * expected_sums(x, 4), rtol=1e-5)


def test_the_arena_holds_only_what_is_alive_and_is_kept():
    executable, x = compile_for_numpy(running_sums(12, width=1024)), abs(randn(256, 1024))
    # Two tensors take turns in the arena, beside the output.
    assert peak_bytes(lambda: executable([x], (256,))) < 4 * x.nbytes
    assert peak_bytes(lambda: executable([x], (256,))) < 1.5 * x.nbytes


def test_the_arena_follows_sizes_up_and_down():
    executable = compile_for_numpy(running_sums(3))
    for rows in (2, 5000, 2, *range(1, 150), 5000, 2):
        x = abs(randn(rows, 16, seed=rows))
        np.testing.assert_allclose(executable([x], (rows,))[0], expected_sums(x, 3), rtol=1e-5)


def test_equal_layers_are_compiled_once(monkeypatch, tmp_path):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    compilations = calls_of(monkeypatch, cpu, "compile_object")
    executable = compile_for_numpy(running_sums(12, width=19))
    assert len(clusters_of(executable)) == 12
    # The first and the last work on the caller's tensors.
    assert 1 <= len(compilations) <= 3


def test_shared_code_outlives_the_executable_that_loaded_it():
    first, second = (compile_for_numpy(running_sums(2, width=21)) for _ in range(2))
    del first
    gc.collect()
    x = abs(randn(3, 21))
    np.testing.assert_allclose(second([x], (3,))[0], expected_sums(x, 2), rtol=1e-5)


PRELUDE = """
import numpy as np
from numpy_harness import compile_for_numpy
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType

build = GraphBuilder()
x = build.input("x", [3], DType.INT64)
graph = build.finish([build.pin(build.map([3], lambda i: x[i] * 7))])
"""

COUNT_COMPILATIONS = """
from axloom.runtime.cpu import llvm as native
compilations, original = [], native.compile_object
native.compile_object = lambda *args: compilations.append(args) or original(*args)
"""


def test_a_second_process_compiles_only_what_the_disk_cache_lacks(tmp_path):
    script = "print(compile_for_numpy(graph)([np.arange(3)])[0], len(compilations))"

    def run(folder):
        return run_python("-c", COUNT_COMPILATIONS + PRELUDE + script, AXLOOM_CACHE_DIR=str(folder))

    assert run(tmp_path) == "[ 0  7 14] 2"  # The kernel and the launcher.
    assert run(tmp_path) == "[ 0  7 14] 0"
    entries = list(tmp_path.iterdir())
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-100])
    assert run(tmp_path) == "[ 0  7 14] 2"
    # Not even root can make a folder inside a file.
    assert run(entries[0] / "unwritable") == "[ 0  7 14] 2"


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda d: d + b"?"],
    ids=["empty", "truncated", "changed", "extended"],
)
def test_a_damaged_entry_is_replaced(monkeypatch, tmp_path, damage):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    cached("key", lambda: b"first")
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("key", lambda: b"second") == b"second"
    assert cached("key", lambda: b"third") == b"second"


def test_an_entry_under_another_name_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    cached("one", lambda: b"1")
    (entry,) = tmp_path.iterdir()
    entry.rename(entry.with_stem("two"))
    assert cached("two", lambda: b"2") == b"2"


def test_threads_may_race_to_make_the_first_call_of_a_process(tmp_path):
    script = """
import gc, threading
from concurrent.futures import ThreadPoolExecutor

executable, together = compile_for_numpy(graph), threading.Barrier(4)

def call(_):
    together.wait()
    return executable([np.arange(3)])[0].tolist()

with ThreadPoolExecutor(4) as pool:
    results = list(pool.map(call, range(4)))
    gc.collect()
    results += pool.map(call, range(200))
print(set(map(tuple, results)))
"""
    assert run_python("-c", PRELUDE + script, AXLOOM_CACHE_DIR=str(tmp_path)) == "{(0, 7, 14)}"


def test_a_kernel_with_many_small_temporaries_has_a_small_stack_frame(monkeypatch, tmp_path):
    def folded(x):
        return axloom.compute(x.shape, lambda i, j: (x[i, j] + x[i, 499 - j]) / 4, name="t")

    @axloom.kernel
    def chain(x):
        for _ in range(60):
            x = folded(x)
        return x

    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    sources, compile_object = [], cpu.compile_object
    monkeypatch.setattr(
        cpu, "compile_object", lambda *a: sources.append(a[0]) or compile_object(*a)
    )
    x = randn(4, 500)
    schedule = chain.schedule(x)
    schedule[list(schedule.tensors)[-1]].inline(1, mode="best_effort")
    np.testing.assert_array_equal(schedule.compile()(x), (x + x[:, ::-1]) / 2**61)
    (source,) = sources
    assert 32 << 10 < sum(map(int, re.findall(r"alloca \[(\d+) x i8", source))) <= 64 << 10


def test_a_program_with_no_kernel_is_bound_once(monkeypatch):
    executable = compile_for_numpy(GraphBuilder().finish([]))
    binds = calls_of(monkeypatch, type(executable), "_bind")
    assert [executable([], ()) for _ in range(3)] == [[]] * 3
    assert len(binds) == 1


def total_of_running_sums():
    """Its result has one shape at every size, but its intermediates and its scratch grow."""
    build = GraphBuilder()
    x = build.input("x", (4, build.symbol("columns", 256)), DType.FLOAT32)
    sums = build.barrier(build.scan(x.shape, 1, SUM, lambda i: [x[i]])[0])
    weights = softmax(build, sums, 1, DType.FLOAT32)
    (total,) = build.reduce(
        (4,), x.shape[1:], SUM, lambda i, r: [weights[i[0], r[0]] * x[i[0], r[0]]]
    )
    return build.finish([build.pin(total)])


def test_a_growing_size_seldom_lays_out_the_arena_again(monkeypatch):
    run, data = compile_for_numpy(total_of_running_sums()), randn(4, 700) / 8
    layouts, bindings = (calls_of(monkeypatch, CpuRunner, name) for name in ("arena", "_bind"))
    for columns in (*range(1, 701), 3, 699, 4, 650):
        x = data[:, :columns].copy()
        weights = np.exp(x.cumsum(1))
        wanted = (weights * x).sum(1) / weights.sum(1)
        np.testing.assert_allclose(run([x], (columns,))[0], wanted, atol=1e-5)
    assert len(layouts) < 20 and len(bindings) < 50


def test_sizes_bound_ahead_serve_no_other_plan(monkeypatch):
    graph = total_of_running_sums()
    first, second = (compile_for_numpy(graph).runners[256,] for _ in range(2))
    second.workspaces = first.workspaces
    for columns in (5, 6):
        first([randn(4, columns)], (columns,))
    bindings = calls_of(monkeypatch, CpuRunner, "_bind")
    first([randn(4, 7)], (7,))
    assert not bindings
    second([randn(4, 7)], (7,))
    assert bindings
