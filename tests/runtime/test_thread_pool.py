"""axloom's own threads, and how many there are."""

import ctypes
import os
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy_harness import run_python

import axloom
from axloom import pipeline
from axloom.ir.builder import GraphBuilder
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.options import Options
from axloom.runtime.cpu import threads as thread_pool
from axloom.runtime.cpu.llvm import compile_assembly
from axloom.runtime.cpu.machines import FAMILIES
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.runtime.cpu.threads import cgroup_quotas, count_despite, thread_count

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Parallel = ctypes.CFUNCTYPE(None, Body, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)
SIDE = 512


def run_team(size, member):
    """Calls `member(number, team size, barrier)` on each thread."""
    team = thread_pool.own_threads()
    number, granted = (
        ctypes.CFUNCTYPE(ctypes.c_int)(address) for address in (team.thread_number, team.team_size)
    )
    barrier = ctypes.CFUNCTYPE(None)(team.barrier)
    Parallel(team.parallel)(Body(lambda _: member(number(), granted(), barrier)), None, size, 0)


def checked_program():
    """Every row needs every row's sum, so a barrier lies between two parallel kernels."""
    build, shape = GraphBuilder(), (SIDE, SIDE)
    table = build.input("x", shape, DType.INT64)
    (sums,) = build.reduce((SIDE,), (SIDE,), SUM, lambda i, r: [table[(*i, *r)]])
    value = build.map(shape, lambda i: table[i] + sums[i[1]])
    graph = build.finish([build.pin(value)])
    executable = pipeline.compile_graph(graph, Options.parse({}), NumpyHost())

    def check(seed=0):
        x = np.random.default_rng(seed).integers(100, size=shape)
        assert np.array_equal(executable([x])[0], x + x.sum(1))

    return check


def in_new_process(script, before="", threads="4"):
    """`before` runs ahead of any import of axloom. A hang ends in an alarm."""
    prelude = """
        import os, signal, sys, threading, time
        signal.alarm(200)
        def tasks(): return set(os.listdir("/proc/self/task"))
        def in_child(action):
            if (child := os.fork()) == 0:
                signal.alarm(100)
                action()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    imports = "from test_thread_pool import NumpyHost, checked_program, thread_pool"
    parts = [prelude, before, f"sys.path.append({os.path.dirname(__file__)!r})", imports, script]
    source = "\n".join(map(textwrap.dedent, parts))
    return run_python("-c", source, AXLOOM_NUM_THREADS=threads, OMP_NUM_THREADS="")


@pytest.mark.parametrize("size", [1, 2, 9, 10, 75, 3])
def test_no_member_leaves_a_barrier_before_all_have_come(size):
    arrived, seen = [[] for _ in range(5)], []

    def member(number, granted, barrier):
        for numbers in arrived:
            numbers.append(number)
            barrier()
            seen.append((granted, sorted(numbers)))

    run_team(size, member)
    assert seen == [(size, list(range(size)))] * (5 * size)


def test_a_caller_that_finds_the_team_taken_works_alone():
    seen = []

    def second_caller(number, granted, barrier):
        barrier()
        seen.append((number, granted))

    def first_caller(number, granted, barrier):
        if number == 0:
            other = threading.Thread(target=run_team, args=(3, second_caller))
            other.start()
            other.join()

    run_team(3, first_caller)
    assert seen == [(0, 1)]


def test_python_threads_share_a_compiled_program(set_threads):
    set_threads(AXLOOM_NUM_THREADS="3")
    check = checked_program()
    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(check, range(60)))) == 60


@pytest.mark.parametrize("threads", ["2", "5"])
def test_threads_that_fetch_the_next_weight_still_wait_for_each_other(
    tmp_path, set_threads, threads
):
    """With more threads than cores, some give up and sleep while others are still to come."""
    weight = np.random.default_rng(0).standard_normal((320, 320), np.float32) / 18

    def model(x):
        for _ in range(6):
            x = np.tanh(x @ weight)
            x = x / np.sqrt((x * x).mean()) + weight[0]
        return x

    set_threads(AXLOOM_NUM_THREADS=threads)
    axloom.export(model, weight[:1], path=tmp_path / "m.axloom")
    loaded = axloom.load(tmp_path / "m.axloom")
    for x in weight[:100, None]:
        np.testing.assert_allclose(loaded(x), model(x), atol=1e-4)


def test_workers_block_signals_and_sleep_when_idle():
    script = """
        check, others = checked_program(), tasks()
        check()
        def status(task, field):
            lines = open(f"/proc/self/task/{task}/status").read().splitlines()
            return next(line.split()[1] for line in lines if line.startswith(field))
        workers = tasks() - others
        while any(status(task, "State") != "S" for task in workers):
            time.sleep(0.01)
        for task in workers:
            blocked = int(status(task, "SigBlk"), 16)
            assert blocked >> signal.SIGINT - 1 & 1 and not blocked >> signal.SIGSEGV - 1 & 1
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        check()
        print(len(workers), "torch" in sys.modules)
    """
    assert in_new_process(script) == "3 False"


def test_forks_and_exit_while_another_thread_has_the_team():
    script = """
        check = checked_program()
        check()
        def for_ever():
            while True:
                check()
        def with_new_workers():
            others = tasks()
            check()
            assert len(tasks() - others) == 3
        threading.Thread(target=for_ever, daemon=True).start()
        for _ in range(10):
            in_child(lambda: (with_new_workers(), in_child(with_new_workers)))
        print("done")
    """
    assert in_new_process(script) == "done"


def test_pytorchs_threads_are_shared_and_forks_still_work():
    script = """
        assert NumpyHost().openmp != thread_pool.own_threads() and NumpyHost().threads() == 3
        check = checked_program()
        check()
        in_child(lambda: (check(), torch.ones(1 << 20).exp()))
        check()
        print(torch.get_num_threads())
    """
    assert in_new_process(script, "import torch; torch.set_num_threads(3)", threads="") == "3"


def test_a_child_forked_before_axloom_was_imported_avoids_pytorchs_threads():
    before = """
        import torch
        torch.set_num_threads(3)
        torch.ones(1 << 20).exp()
        if child := os.fork():
            sys.exit(os.waitpid(child, 0)[1] != 0)
        signal.alarm(100)
    """
    script = """
        checked_program()()
        print(NumpyHost().openmp == thread_pool.own_threads(), flush=True)
        os._exit(0)
    """
    assert in_new_process(script, before, threads="") == "True"


def test_the_team_shrinks_when_the_system_refuses_threads():
    script = """
        import resource
        from test_thread_pool import Body, Parallel
        check, others, team = checked_program(), tasks(), thread_pool.own_threads()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (used + (64 << 20), hard))
        Parallel(team.parallel)(Body(team.barrier), None, 1000, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
        workers = len(tasks() - others)
        check()
        print(0 < workers < 999)
    """
    assert in_new_process(script, threads="64") == "True"


def test_without_pthreads_one_thread_does_the_work():
    script = """
        thread_pool._has_pthreads = lambda: False
        others = tasks()
        checked_program()()
        print(NumpyHost().openmp, len(tasks() - others))
    """
    assert in_new_process(script) == "None 0"


@pytest.mark.parametrize(("family", "pause"), [("avx2", "pause"), ("neon", "isb")])
def test_the_pool_compiles_for_each_architecture(family, pause):
    target = FAMILIES[family]
    assert f"\t{pause}\n" in compile_assembly(thread_pool.pool_source(target), target)


@pytest.fixture
def set_threads(monkeypatch):
    def set_variables(**variables):
        for name in ("AXLOOM_NUM_THREADS", "OMP_NUM_THREADS"):
            monkeypatch.setenv(name, variables.get(name, ""))
        thread_count.cache_clear()

    yield set_variables
    thread_count.cache_clear()


@pytest.mark.parametrize(("own", "openmp", "count"), [("5", "7", 5), ("", "7", 7), ("", "6,2", 6)])
def test_the_environment_sets_the_count(set_threads, own, openmp, count):
    set_threads(AXLOOM_NUM_THREADS=own, OMP_NUM_THREADS=openmp)
    assert thread_count() == count


@pytest.mark.parametrize("name", ["AXLOOM_NUM_THREADS", "OMP_NUM_THREADS"])
@pytest.mark.parametrize("text", ["0", "-2", "many", "2.5", "100000"])
def test_a_bad_count_is_an_error(set_threads, name, text):
    set_threads(**{name: text})
    with pytest.raises(ValueError, match=f"{name} is '{text}', but must be a whole number"):
        thread_count()


@pytest.mark.parametrize("name", ["AXLOOM_NUM_THREADS", "OMP_NUM_THREADS"])
def test_code_compiles_despite_a_bad_count_with_one_warning(set_threads, monkeypatch, name):
    set_threads(**{name: "0"})
    monkeypatch.setattr(NumpyHost, "_torch_openmp", None)
    count_despite.cache_clear()
    plus_one = axloom.jit(lambda x: x + 1, strict=True)
    with pytest.warns(RuntimeWarning, match=f"{name} is '0'") as warned:
        assert plus_one(plus_one(np.ones(3))).tolist() == [3, 3, 3]
    assert len(warned) == 1


@pytest.mark.parametrize(("quotas", "count"), [([], 6), ([8, 4], 4), ([9], 6)])
def test_affinity_and_quotas_limit_the_count(set_threads, monkeypatch, quotas, count):
    set_threads()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    monkeypatch.setattr("axloom.runtime.cpu.threads.cgroup_quotas", lambda _: quotas)
    assert thread_count() == count


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [3]),
        ("0::/outside", {"cpu.max": "50000 100000"}, [1]),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, [4]),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
        ("3:cpuset:/", {"cpu.max": "100 100"}, []),
    ],
)
def test_control_groups_of_both_versions(tmp_path, membership, files, quotas):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_quotas(tmp_path)) == quotas


def test_short_calls_that_fill_a_cache_are_right_shared_or_not():
    script = """
        import numpy as np, axloom
        from axloom.runtime.cpu import launcher
        launcher.WAKING_L2_SHARE = 0
        jitted, x = axloom.jit(lambda x, a: (x + a, np.vdot(x, x))), np.arange(40_000.0)
        for a in map(float, range(300)):
            shifted, squares = jitted(x, a)
            assert (shifted == x + a).all() and squares == (x * x).sum()
    """
    in_new_process(script)
