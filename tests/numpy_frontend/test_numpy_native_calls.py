"""A function that is called often runs from native tables, and behaves as it did before."""

import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import itertools
import os
import pickle
import signal
import sys
import threading
import tracemalloc
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy_comparison import assert_same, check, warm_up

import axloom
from axloom import costs
from axloom.frontend.numpy.objects import overlaps
from axloom.runtime.compiling import compilation_lock
from axloom.runtime.cpu import numpy_host
from axloom.runtime.cpu.extension import loading
from axloom.runtime.cpu.llvm import compile_assembly
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.runtime.memory import RecyclingPool

POOLED = 20_000
Pair = collections.namedtuple("Pair", "low high")
GAIN, OFFSETS = 2.0, np.arange(4.0)


def native(function, *args, **options):
    jitted = axloom.jit(function, **options)
    warm_up(jitted, *args)
    return jitted


def python_frames(call):
    """The names of the Python functions that run during `call`."""
    names = []

    def note(frame, event, _):
        if event == "call":
            names.append(frame.f_code.co_name)

    gc.disable()
    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
        gc.enable()
    return names


def ramp(*shape):
    return np.arange(float(np.prod(shape))).reshape(shape).copy()


def add_to(x, y):
    x += y


def momentum(self, gradient):
    self.steps += 1
    self.velocity = 0.9 * self.velocity + gradient
    self.weights -= self.velocity / self.steps


def store(state, x):
    state["last"] = x + 1


CALLS = {
    "arrays": (lambda x, y, z: x * y + z, ramp(3, 4), ramp(4), ramp(3, 1)),
    "floats": (lambda x, a: x * (a / 2) if a > 0 else -x, ramp(4), 0.5),
    "globals": (lambda x: np.sqrt(x) * GAIN + OFFSETS, ramp(4)),
    "scalar": (lambda x: x.sum(), ramp(4)),
    "containers": (lambda x: {"a": [x + 1, None], "b": (x.max(), 3)}, ramp(4)),
    "views": (lambda x: (x[::-1, 1], (y := x + 1).T, y[1:, None]), ramp(3, 4)),
    "fortran": (lambda x: x.T * 2, ramp(3, 4)),
    "no inputs": (lambda: np.arange(5) * 2,),
    "write": (add_to, ramp(4), ramp(4)),
    "item": (store, {"last": ramp(4)}, ramp(4)),
    "pooled": (lambda x: (x + 1, x * 2), ramp(POOLED)),
    "arena": (lambda x: axloom.barrier(x + 1)[::-1] * x, ramp(1000)),
    "pooled arena": (lambda x: axloom.barrier(x + 1)[::-1] * x, ramp(POOLED)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_common_call_runs_no_python(name):
    function, *args = CALLS[name]
    check(jitted := native(function, *args), *args)
    call = functools.partial(jitted, *copy.deepcopy(args))
    call()
    assert python_frames(call) == []


def test_calls_become_native_by_themselves_with_keywords_and_changing_sizes():
    jitted = axloom.jit(lambda x, scale=1: (x[1:] * scale, len(x)))
    for length in [4, 5, 6] * costs.COLD_CALLS:
        assert_same(jitted(ramp(length), scale=2), (ramp(length)[1:] * 2, length))
    for length in (4, 5, 6):
        assert python_frames(functools.partial(jitted, ramp(length), scale=2)) == []
    check(jitted, ramp(7), scale=2)
    check(jitted, ramp(4))
    check(jitted, scale=ramp(3), x=ramp(4))


def test_a_method_keeps_its_state():
    class Optimiser(types.SimpleNamespace):
        plain, update = momentum, axloom.jit(momentum)

    ours, theirs = (Optimiser(steps=0, velocity=ramp(3), weights=ramp(3)) for _ in range(2))
    for _ in range(2 * costs.COLD_CALLS):
        ours.update(ramp(3))
        theirs.plain(ramp(3))
    assert_same(vars(ours), vars(theirs))
    assert python_frames(functools.partial(ours.update, ramp(3))) == []


OTHER_CALLS = {
    "permuted": (lambda x: x.transpose(1, 0, 2) + 1, ramp(2, 3, 4)),
    "empty": (lambda x: (x + 1, x.sum(0)), ramp(0)),
    "named tuple": (lambda x: Pair(x.min(), x.max()), ramp(4)),
    "library call": (lambda x: np.sort(x) + 1, -ramp(5000)),
    "keyword in guards": (lambda x, a: x * np.round(a, decimals=1), ramp(4), 0.26),
    "untranslated": (lambda x, a: x * np.r_[0:a:0.5].sum(), ramp(4), 2.0),
    "many arrays": (lambda xs: sum(xs), [ramp(2) + k for k in range(40)]),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_a_call_that_needs_some_python(name):
    function, *args = OTHER_CALLS[name]
    check(jitted := native(function, *args), *args)
    assert ("entry" in python_frames(functools.partial(jitted, *args))) == (name == "untranslated")


@pytest.mark.filterwarnings("ignore::axloom.errors.FallbackWarning")
def test_every_change_of_an_array_is_seen():
    x = ramp(4, 4)
    unaligned = np.frombuffer(bytes(1) + x.tobytes(), offset=1).reshape(4, 4)
    jitted = native(lambda x: x * 2, x)
    others = [x.T, x[::-1], x[:3], x[:, :3], x[:1], x[:0], x[None], x.ravel(), x.view(np.int64)]
    others += [x.astype(">f8"), unaligned, np.broadcast_to(x[0], (4, 4)), x.tolist(), 3.0]
    for other in [*others, pickle.loads(pickle.dumps(x)), np.ma.masked_less(x, 3)] * 2:
        assert_same(jitted(other), other * 2)
        jitted.go_native()


def test_a_symbolic_stride_of_minus_one_byte_is_no_error():
    jitted, x = axloom.jit(lambda x: x + 1), np.arange(60, dtype=np.uint8)
    for step in [-2, -3, -1, -4] * costs.COLD_CALLS:
        assert_same(jitted(x[::step][:5]), x[::step][:5] + 1)


def test_every_change_of_the_function_is_seen(monkeypatch):
    def function(x, a=1, *, b=2):
        return x * GAIN * shift + a * b

    shift, x = 1, ramp(4)
    jitted = native(function, x)
    changes = {
        "__defaults__": (5,),
        "__kwdefaults__": {"b": 7},
        "__code__": (lambda x, a=1, *, b=2: x - shift).__code__,
    }
    for change in [
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: setattr(function.__closure__[0], "cell_contents", 4),
        *(functools.partial(setattr, function, *each) for each in changes.items()),
    ]:
        change()
        check(jitted, x)
        warm_up(jitted, x)
    jitted = native(plain := lambda x: x + 1, x)
    plain.__defaults__ = (x,)
    assert_same(jitted(), x + 1)


@pytest.mark.filterwarnings("ignore::axloom.errors.FallbackWarning")
@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
@pytest.mark.parametrize("steps", [(1, 1), (-1, 1), (1, -1), (2, 2)])
def test_a_write_sees_every_overlap(dtype, steps):
    def views(start):
        whole = np.arange(40).astype(dtype)
        return whole, whole[20 :: steps[0]][:4], whole[start :: steps[1]][:4]

    jitted = axloom.jit(add_to)
    for start in [5] * 2 * costs.COLD_CALLS + list(range(10, 30)):
        (ours, *given), (theirs, *same) = views(start), views(start)
        jitted(*given)
        add_to(*same)
        assert_same(ours, theirs)
    assert python_frames(functools.partial(jitted, *views(5)[1:])) == []


@pytest.mark.filterwarnings("ignore::axloom.errors.FallbackWarning")
def test_a_write_sees_one_array_twice_a_locked_one_and_a_file_mapped_twice(tmp_path):
    def shifted(x, y):
        x[1:] = y[:-1]

    jitted, x = native(shifted, ramp(99), ramp(99)), ramp(99)
    jitted(x, x)
    assert_same(x[1:], ramp(98))
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        jitted(x, ramp(99))
    ramp(99).tofile(tmp_path / "x")
    maps = [np.asarray(np.memmap(tmp_path / "x", float)) for _ in range(2)]
    assert "shifted" in python_frames(functools.partial(jitted, *maps))


@pytest.mark.filterwarnings("ignore::axloom.errors.FallbackWarning")
def test_errstate_and_warning_filters_are_obeyed():
    jitted = native(lambda x: 1 / x, ramp(3))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        jitted(ramp(3))
    with warnings.catch_warnings(action="error", category=RuntimeWarning):  # noqa: SIM117
        with pytest.raises(RuntimeWarning):
            jitted(ramp(3))
    with np.errstate(all="raise"):
        jitted = axloom.jit(lambda x: 1 / x)
        with np.errstate(all="ignore"):
            jitted(ramp(3))
        jitted.go_native()
        with pytest.raises(FloatingPointError):
            jitted(ramp(3))


def write_then_gather(x, positions):
    x[1:3] += 1
    return axloom.barrier(x * 2)[positions]


@pytest.mark.parametrize("length", [8, 1000, POOLED])
@pytest.mark.parametrize("strict", [False, True])
def test_a_bad_index_is_raised_as_in_a_first_call(length, strict):
    jitted, x = native(write_then_gather, ramp(length), np.arange(2), strict=strict), ramp(length)
    with pytest.raises(IndexError) as caught:
        jitted(x, np.array([0, length]))
    assert caught.value.__context__ is None
    assert x[:4].tolist() == ([0, 1, 2, 3] if strict else [0, 2, 3, 3])
    check(jitted, x, np.arange(2))


def test_an_error_in_the_guards_is_a_miss():
    jitted = native(lambda x, d: x * (1 / d.size), ramp(3), types.SimpleNamespace(size=2.0))
    with pytest.raises(AttributeError, match="size"):
        jitted(ramp(3), types.SimpleNamespace())
    jitted = native(lambda x, a: x * (1 / a), ramp(3), 2.0)
    with pytest.raises(ZeroDivisionError):
        jitted(ramp(3), 0.0)


@contextlib.contextmanager
def ringing(number, error):
    def ring(number, frame):
        raise error("rang")

    previous = signal.signal(number, ring)
    try:
        with pytest.raises(error, match="rang"):
            yield
    finally:
        signal.signal(number, previous)


@pytest.mark.parametrize("error", [IndexError, KeyboardInterrupt])
def test_a_signal_in_the_guards_is_raised(monkeypatch, error):
    jitted, x = axloom.jit(add_to), ramp(8)
    jitted(x[::2], x[1::2])
    jitted.go_native()
    monkeypatch.setattr(
        overlaps, "at_file_addresses", lambda *_: signal.raise_signal(signal.SIGUSR1)
    )
    with ringing(signal.SIGUSR1, error):
        jitted(x[::2], x[1::2])
    assert x[:2].tolist() == [1, 1]


def test_a_signal_stops_a_loop_that_runs_no_python():
    jitted, inputs = native(lambda x: x + 1, ramp(3)), itertools.repeat(ramp(3), 10**7)
    with ringing(signal.SIGVTALRM, TimeoutError):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        collections.deque(map(jitted, inputs), 0)
    assert next(inputs, None) is not None


LEAKY = {
    **CALLS,
    **OTHER_CALLS,
    "fault": (write_then_gather, ramp(1000), np.arange(2)),
    "miss": (lambda x, a: x * (1 / a), ramp(3), 2.0),
}


@pytest.mark.parametrize("name", LEAKY)
def test_no_reference_is_lost_or_left(name):
    function, *args = LEAKY[name]
    jitted, args = native(function, *args, strict=name == "fault"), copy.deepcopy(args)
    args[-1:] = {"fault": [np.array([0, 1000])], "miss": [0.0]}.get(name, args[-1:])
    constants = jitted._variants[0].guards.with_shortcuts([])[1].values()
    watched = [*args, *(each for each in constants if type(each) not in (int, str, type(None)))]
    watched += np.dtype(np.uint8), np.dtype(float), IndexError, ZeroDivisionError

    def counts_after(calls):
        for _ in range(calls):
            with contextlib.suppress(IndexError, ZeroDivisionError):
                jitted(*args)
        gc.collect()
        # Python's cache of methods keeps the names that C code has asked for.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        return list(map(sys.getrefcount, watched)), tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (before, held), (after, still_held) = counts_after(20), counts_after(200)
    finally:
        tracemalloc.stop()
    assert before == after
    assert still_held < held + 200 * 24


def test_it_keeps_nothing_alive():
    jitted, x = native(write_then_gather, ramp(8), np.arange(2)), ramp(8)
    gc.disable()
    try:
        references = [weakref.ref(x), weakref.ref(jitted(x, np.arange(2)))]
        with contextlib.suppress(IndexError):
            jitted(x, np.array([0, 8]))
        del x
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()
    reference = weakref.ref(jitted)
    del jitted
    gc.collect()
    assert reference() is None


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(numpy_host, "_pool", pool := RecyclingPool(numpy_host._ArrayBlock))
    return pool


def test_a_result_that_is_kept_is_never_given_out_again(pool):
    jitted = native(lambda x, a: x + a, x := np.zeros(POOLED), 0.0)
    kept = [jitted(x, float(k))[5:] for k in range(12)]
    del kept[::2]
    kept += [jitted(x, float(k)) for k in range(12, 24)]
    assert [each[0] for each in kept] == [*range(1, 12, 2), *range(12, 24)]
    assert all(each.ctypes.data % 64 == 0 and each.flags.carray for each in kept[6:])


@pytest.mark.parametrize(
    "change", [lambda m: m.setflags(write=False), lambda m: m.resize(8, refcheck=False)]
)
def test_memory_that_its_last_owner_changed_is_not_recycled(pool, change):
    jitted = native(lambda x: x + 1, x := ramp(POOLED))
    change(jitted(x).base)
    assert_same(result := jitted(x), x + 1)
    assert result.base.flags.writeable and result.base.nbytes > x.nbytes


def test_no_block_is_taken_while_python_is_choosing_one(pool):
    jitted = native(lambda x: x + 1, x := ramp(POOLED))
    block = weakref.ref(jitted(x).base)
    with pool._lock:
        assert jitted(x).base is not block()
    assert jitted(x).base is block()


def test_a_large_arena_is_still_freed_by_small_calls():
    jitted = axloom.jit(lambda x: axloom.barrier(x + 1)[::-1].sum())
    for length in [5, 6] * costs.COLD_CALLS:
        jitted(ramp(length))
    tracemalloc.start()
    try:
        jitted(large := ramp(1 << 20))
        del large
        held = tracemalloc.get_traced_memory()[0]
        for _ in range(120):
            jitted(ramp(6))
        assert tracemalloc.get_traced_memory()[0] < held - (7 << 20)
    finally:
        tracemalloc.stop()
    assert python_frames(functools.partial(jitted, ramp(6))) == []


def exponentials(x, a):
    return axloom.barrier(np.exp(x * a))[::-1] + a


@pytest.mark.parametrize("length", [10, 5 * POOLED])
def test_threads_share_a_function(length):
    jitted = native(exponentials, x := np.linspace(0, 1, length), 1.0)

    def work(a):
        expected = exponentials(x, a)
        return all(abs(jitted(x, a) - expected).max() < 1e-9 for _ in range(50))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, [0.5, 1.0, 1.5, 2.0]))


def test_the_thread_count_is_read_at_each_long_call(monkeypatch):
    count = [2]
    monkeypatch.setattr(NumpyHost, "threads", lambda self: count[0])
    call = functools.partial(native(exponentials, x := np.ones(5 * POOLED), 1.0), x, 1.0)
    call()
    assert python_frames(call) == ["<lambda>"]
    count[0] = 1
    assert "_add_table" in python_frames(call)
    assert_same(call(), exponentials(x, 1.0))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_makes_native_calls():
    jitted = native(exponentials, x := np.ones(5 * POOLED), 1.0)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(not np.allclose(jitted(x, 2.0), exponentials(x, 2.0)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_call_never_waits_for_another_threads_compilation():
    (jitted := axloom.jit(lambda x: x + 1))(ramp(3))
    calls = threading.Thread(target=lambda: [jitted(ramp(3)) for _ in range(3 * costs.COLD_CALLS)])
    with compilation_lock:
        calls.start()
        calls.join(60)
        assert not calls.is_alive()


def test_calls_stay_in_python_where_arrays_are_laid_out_otherwise(monkeypatch):
    monkeypatch.setitem(loading._FLAGS, "writeable", 0x200)
    loading.load_extension.cache_clear()
    try:
        check(jitted := native(lambda x: x + 1, ramp(3)), ramp(3))
        assert "call_in_python" in python_frames(functools.partial(jitted, ramp(3)))
    finally:
        loading.load_extension.cache_clear()


@pytest.mark.parametrize(
    "triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin", "x86_64-pc-windows-msvc"]
)
def test_the_extension_compiles_for_other_systems_and_needs_no_stack_probe(triple):
    target = dataclasses.replace(host_target(1), triple=triple, cpu="generic", features="")
    if triple.startswith("x86"):
        target = dataclasses.replace(target, cpu="x86-64")
    assembly = compile_assembly(loading.extension_source(), target)
    assert "PyArray_NewFromDescr" in assembly and "chkstk" not in assembly
