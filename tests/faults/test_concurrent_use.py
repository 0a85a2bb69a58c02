"""Threads, forks and Ctrl-C."""

import gc
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch_harness import assert_matches

import axloom
from axloom import pipeline
from axloom.runtime import cache
from axloom.runtime.cpu import code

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
    compiling, forking, find_kernels = threading.Event(), threading.Event(), pipeline.find_kernels

    def held_up(*args):
        compiling.set()
        forking.wait()
        return find_kernels(*args)

    def in_child():
        assert gc.isenabled() and tripled(np.ones(3, int)).sum() == 9

    monkeypatch.setattr(pipeline, "find_kernels", held_up)
    tripled = axloom.jit(lambda x: x * 3, strict=True)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(tripled, np.ones(3))
        compiling.wait()
        forking.set()
        assert succeeds_in_a_fork(in_child)
        assert first.result().sum() == 9


@pytest.mark.parametrize(
    ("owner", "step"),
    [(pipeline, "find_kernels"), (cache, "write_private"), (code, "LoadedCode")],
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
