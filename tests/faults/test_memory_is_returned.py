"""Memory stays flat, and goes back when what needed it has gone."""

import ctypes
import gc
import mmap
import random
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import axloom
from axloom.frontend.torch import host
from axloom.ir import index
from axloom.runtime.cpu import code, launcher
from axloom.runtime.cpu import llvm as native
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.memory import RecyclingPool
from axloom.runtime.workspace import Workspace, Workspaces

pytestmark = pytest.mark.usefixtures("fresh_torch")
MIB = 1 << 20
STATM = Path("/proc/self/statm")


def column_sums(x):
    """The scan's result lies in the arena."""
    return x.cumsum(0).sum(0)


def resident_bytes():
    return int(STATM.read_text().split()[1]) * mmap.PAGESIZE


@pytest.fixture
def traced_bytes():
    """Tracing starts at the first reading. It sees arenas, and no torch tensor."""

    def read():
        tracemalloc.start()
        return tracemalloc.get_traced_memory()[0]

    yield read
    tracemalloc.stop()


@pytest.mark.skipif(not STATM.exists(), reason="reads Linux's count of resident pages")
@pytest.mark.parametrize("library", [np, torch], ids=["jit", "torch"])
def test_resident_memory_is_flat_over_ten_thousand_calls(monkeypatch, library):
    def program(x):
        return x * 2 + column_sums(x)

    def resident_after(calls):
        for _ in range(calls // 5):
            shape = rng.randint(2, 300), rng.randint(2, 300)
            x = ones[: shape[0] * shape[1]].reshape(shape)
            for _ in range(5):
                run(x)
        return resident_bytes()

    # A pool that earlier tests have filled could not be seen to grow.
    monkeypatch.setattr(host, "_pool", RecyclingPool(host._StorageBlock))
    torch.set_num_threads(1)
    run = (
        axloom.jit(program, strict=True)
        if library is np
        else torch.compile(program, backend="axloom", dynamic=True, options={"strict": True})
    )
    rng, ones = random.Random(0), library.ones(300 * 300, dtype=library.float32)
    for rows in range(300, 230, -1):  # The pool keeps a block for each of its last 64 sizes.
        run(ones[: rows * 299].reshape(rows, 299))
    settled = resident_after(2000)
    assert resident_after(8000) < settled + 8 * MIB


def test_one_huge_call_does_not_keep_its_arena_for_ever(traced_bytes):
    run, small, huge = axloom.jit(column_sums, strict=True), np.ones((5, 8)), np.ones((1 << 18, 8))
    for x in (small[:4], small):
        run(x)
    before = traced_bytes()
    for _ in range(3):
        run(huge)
        for _ in range(90):
            run(small)
        assert traced_bytes() > before + huge.nbytes, "an arena that is still in use was dropped"
    for _ in range(20):
        assert (run(small) == 15).all()
    assert traced_bytes() < before + huge.nbytes / 4


@pytest.mark.parametrize("fails", [False, True], ids=["returning", "raising"])
@pytest.mark.parametrize("kind", ["jit", "torch", "loaded"])
def test_the_arenas_of_a_burst_of_calls_are_freed_as_it_ends(
    monkeypatch, tmp_path, traced_bytes, kind, fails
):
    def launch_together(*args):
        launch(*args)
        together.wait()
        if fails:
            raise KeyboardInterrupt

    x, together = np.ones((1 << 15, 8)), threading.Barrier(16, timeout=20)
    if kind == "loaded":
        axloom.export(column_sums, x, path=tmp_path / "m.axloom")
        run = axloom.load(tmp_path / "m.axloom")
    elif kind == "torch":
        run, x = torch.compile(column_sums, backend="axloom"), torch.from_numpy(x)
    else:
        run = axloom.jit(column_sums, strict=True)
    run(x)
    before, launch = traced_bytes(), launcher.SegmentCall.__call__
    monkeypatch.setattr(launcher.SegmentCall, "__call__", launch_together)
    with ThreadPoolExecutor(together.parties, "", torch.set_grad_enabled, [False]) as pool:
        calls = [pool.submit(run, x) for _ in range(together.parties)]
    assert all(bool(call.exception()) == fails for call in calls)
    assert traced_bytes() < before + 8 * MIB


def test_calls_that_keep_overlapping_keep_their_arenas():
    workspaces = Workspaces()
    first, second, *_in_flight = burst = [workspaces.another() for _ in range(4)]
    for workspace in burst:
        workspace.reserve(8 * MIB)
    workspaces.idle.append(first)
    workspaces.keep_spare(second)
    assert workspaces.another() is second and second.arena_bytes > 8 * MIB


@pytest.mark.skipif(not STATM.exists(), reason="reads Linux's count of resident pages")
def test_a_freed_arena_is_not_resident_even_if_the_c_library_keeps_it():
    workspace = Workspace()
    workspace.reserve(16 * MIB)
    kept = workspace._arena
    kept[:] = 1
    before = resident_bytes()
    workspace.clear()
    assert resident_bytes() < before - 12 * MIB


def test_code_and_arenas_go_with_a_jitted_function(traced_bytes):
    others, x = set(code._loaded), np.ones((50_001, 11))
    before, run = traced_bytes(), axloom.jit(column_sums, strict=True)
    run(x)
    own = set(code._loaded) - others
    assert own and traced_bytes() > before + x.nbytes
    del run
    gc.collect()
    assert own.isdisjoint(code._loaded) and traced_bytes() < before + x.nbytes / 2


def test_the_indices_of_dropped_functions_go():
    def live_after(lengths):
        for length in lengths:
            axloom.jit(column_sums, strict=True)(np.ones((length, 3)))
        gc.collect()
        return len(index._live)

    before = live_after(range(20, 30))
    assert live_after(range(30, 50)) < before + 100


def test_what_llvm_keeps_for_dropped_code_goes_and_other_code_still_runs(monkeypatch):
    def noted(generation):
        jits.append(weakref.ref(jit := jit_for(generation)))
        return jit

    jits, jit_for = [], native._jit
    monkeypatch.setattr(native, "_jit", noted)
    seven = native.compile_object("define i32 @f() { ret i32 7 }", host_target(1))
    loaded = [native.LoadedCode(seven, ["f"]) for _ in range(300)]
    kept = loaded[100]
    loaded.append(loaded)
    del loaded
    gc.collect()
    assert sum(jit() is not None for jit in jits) <= 100
    assert ctypes.CFUNCTYPE(ctypes.c_int)(kept.addresses["f"])() == 7


class Scanning(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(13))

    def forward(self, x):
        return column_sums(x * self.weight)


def train(model, x):
    with torch.enable_grad():
        torch.compile(model, backend="axloom", options={"strict": True})(x).sum().backward()
    return model.weight.grad


def test_code_goes_with_the_last_model_that_ran_it():
    others, x = set(code._loaded), torch.ones(50, 13)
    first, second = Scanning(), Scanning()
    train(first, x), train(second, x)
    own = set(code._loaded) - others
    del first
    gc.collect()
    assert own and own <= set(code._loaded)
    del second
    gc.collect()
    assert own.isdisjoint(code._loaded)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert (train(Scanning(), x) == 50 * 51 / 2).all()
    gc.collect()
    assert own <= set(code._loaded), "a program that makes many models would compile for each"
    torch.compiler.reset()
    gc.collect()
    assert own.isdisjoint(code._loaded)


def test_arenas_go_with_each_model(traced_bytes):
    x = torch.ones(100_001, 13)
    torch.compile(Scanning(), backend="axloom")(x)
    gc.collect()
    before, model = traced_bytes(), Scanning()
    torch.compile(model, backend="axloom")(x)
    assert traced_bytes() > before + x.nbytes
    del model
    gc.collect()
    assert traced_bytes() < before + x.nbytes / 2
