"""Threads, forks and Ctrl-C."""

import gc
import multiprocessing
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch_harness import assert_matches

import axloom
from axloom.ir import index
from axloom.runtime import cache, forks
from axloom.runtime.cpu import code
from axloom.runtime.cpu.llvm import LLVM_LOCK
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.targets.cpu import passes as cpu

pytestmark = pytest.mark.usefixtures("fresh_torch")
HANG_SECONDS = 120


def compiled(fn, **settings):
    return torch.compile(fn, backend="axloom", options={"strict": True}, **settings)


def succeeds_in_a_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(HANG_SECONDS)
    child.kill()
    return child.exitcode == 0


def test_eight_threads_call_one_model_from_its_first_call_with_varying_sizes():
    torch.set_num_threads(2)
    model = torch.nn.Sequential(torch.nn.Linear(48, 64), torch.nn.Softmax(0))
    run, together = compiled(model, dynamic=True), threading.Barrier(8)
    # The largest outgrows the first plan.
    inputs = [[torch.randn(rows + n, 48) for rows in (2, 70, 3000, 9)] * 3 for n in range(8)]

    def calls(batches):
        together.wait()
        with torch.no_grad():
            return [run(x) for x in batches]

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(calls, inputs))
    for batches, outputs in zip(inputs, results):
        for x, y in zip(batches, outputs):
            torch.testing.assert_close(y, model(x), rtol=1e-4, atol=0)


def squashed(x):
    return x.tanh().sum(1)


def test_a_fork_after_a_parallel_call_can_make_one_too():
    torch.set_num_threads(2)
    run, x = compiled(squashed), torch.randn(512, 512)
    expected = squashed(x)
    run(x)
    assert succeeds_in_a_fork(lambda: assert_matches(run(x), expected))
    assert_matches(run(x), expected)


def test_data_loader_workers_run_compiled_code_and_compile_more():
    torch.set_num_threads(2)
    run, samples = compiled(squashed), list(torch.randn(4, 512, 512))
    halved = axloom.jit(lambda x: x / 2, strict=True)
    run(samples[0])
    loader = torch.utils.data.DataLoader(
        samples,
        batch_size=None,
        collate_fn=lambda x: run(torch.from_numpy(halved(x.numpy()))),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=HANG_SECONDS,
    )
    for x, y in zip(samples, loader, strict=True):
        assert_matches(y, squashed(x / 2))
        assert_matches(run(x), squashed(x))


def test_a_fork_while_another_thread_compiles(monkeypatch):
    compiling, forking, find_kernels = threading.Event(), threading.Event(), cpu.find_kernels

    def held_up(*args):
        compiling.set()
        forking.wait()
        return find_kernels(*args)

    def in_child():
        assert gc.isenabled() and tripled(np.ones(3, int)).sum() == 9

    monkeypatch.setattr(cpu, "find_kernels", held_up)
    tripled = axloom.jit(lambda x: x * 3, strict=True)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(tripled, np.ones(3))
        compiling.wait()
        forking.set()
        assert succeeds_in_a_fork(in_child)
        assert first.result().sum() == 9


def compiles_something_new():
    assert gc.isenabled() and sys.getswitchinterval() > 1e-3
    assert axloom.jit(lambda x: x * 3.75 - 2, strict=True)(np.ones(9)).sum() == 15.75


@pytest.mark.parametrize("delay", [0.01, 0.1], ids=["importing", "compiling"])
def test_a_fork_during_another_thread_s_first_use_of_axloom(tmp_path, monkeypatch, delay):
    """The order of the libraries' fork handlers follows that of their imports."""
    script = f"""if True:
        import faulthandler, os, signal, threading, time, numpy as np, axloom

        def stages(x):
            for k in range(6):
                x = np.sin(x * (k + 1)) - x.mean(k % 2, keepdims=True) + x[::-1].cumsum(k % 2)
            return x

        faulthandler.dump_traceback_later({HANG_SECONDS}, exit=True)
        axloom.runtime.forks._PATIENCE_SECONDS = {2 * HANG_SECONDS}
        if {delay} > 0.05:
            axloom.jit(stages)
        threading.Thread(target=lambda: axloom.jit(stages)(np.ones((300, 300)))).start()
        time.sleep({delay})
        if os.fork() == 0:
            signal.alarm({HANG_SECONDS})
            os._exit(int(axloom.jit(lambda x: x + 6)(np.ones(1))[0]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("AXLOOM_NUM_THREADS", "2")
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "7\n"


def test_a_fork_while_a_compilation_waits_for_the_thread_that_forks(monkeypatch):
    compiling, forked, find_kernels = threading.Event(), threading.Event(), cpu.find_kernels

    def held_up(*args):
        monkeypatch.setattr(cpu, "find_kernels", find_kernels)
        compiling.set()
        forked.wait(HANG_SECONDS)
        return find_kernels(*args)

    monkeypatch.setattr(cpu, "find_kernels", held_up)
    monkeypatch.setattr(forks, "_PATIENCE_SECONDS", 0.01)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(axloom.jit(lambda x: x * 3, strict=True), np.ones(3))
        compiling.wait()
        assert succeeds_in_a_fork(compiles_something_new) and not first.done()
        forked.set()
        assert first.result().sum() == 9


@pytest.mark.parametrize(
    "lock",
    [
        LLVM_LOCK,
        index._lock,
        torch._dynamo.convert_frame.compile_lock,
        getattr(NumpyHost._torch_openmp, "lock", threading.Lock()),
    ],
    ids=["llvm", "interning", "dynamo", "cached_property"],
)
def test_a_fork_while_another_thread_holds_a_lock(lock):
    def hold():
        with lock:
            is_held.set()
            time.sleep(0.1)

    def in_child():
        compiles_something_new()
        assert compiled(lambda x: x + 1)(torch.ones(1)) == 2

    is_held = threading.Event()
    compiled(squashed)(torch.ones(2, 2))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold)
        is_held.wait()
        assert succeeds_in_a_fork(in_child)


@pytest.mark.parametrize(
    ("owner", "step"),
    [(cpu, "find_kernels"), (cache, "write_private"), (code, "LoadedCode")],
    ids=["fusing", "caching", "loading"],
)
@pytest.mark.parametrize("library", [np, torch], ids=["jit", "torch"])
def test_the_call_after_ctrl_c_works(monkeypatch, tmp_path, library, owner, step):
    def program(x):
        x += 1
        return x * 2

    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(code, "_loaded", {})
    run = axloom.jit(program) if library is np else torch.compile(program, backend="axloom")
    x, previous = library.zeros(7), signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, lambda *args: signal.raise_signal(signal.SIGINT))
        run(x)
    signal.signal(signal.SIGINT, previous)
    assert gc.isenabled() and not x.any()
    assert (run(x) == 2).all() and (x == 1).all()
    assert list(tmp_path.glob("*.bin")), "it was not compiled"
