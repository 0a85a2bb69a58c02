"""An exception from a signal handler reaches the caller, and leaves nothing behind."""

import contextlib
import ctypes
import functools
import gc
import pickle
import signal
import sys
import threading
import types
import weakref

import llvmlite.binding
import numpy as np
import pytest
import torch

import axloom
from axloom.frontend.numpy.arrays import external
from axloom.frontend.numpy.objects import overlaps
from axloom.frontend.numpy.trace import Trace
from axloom.frontend.torch import capture
from axloom.interruptions import is_interruption
from axloom.runtime import cache
from axloom.runtime.compiling import without_collections
from axloom.runtime.cpu import llvm
from axloom.runtime.runner import Runner
from axloom.shipping import container
from axloom.targets.cpu import passes as cpu

pytestmark = pytest.mark.filterwarnings("error::axloom.errors.FallbackWarning")
ERRORS = [TimeoutError, IndexError, ValueError, KeyboardInterrupt]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path / "cache"))


@contextlib.contextmanager
def interrupted(owner, name, error=TimeoutError):
    """The block must raise what a one-shot handler raises as `owner.name` first returns."""
    original, calls = getattr(owner, name), []

    def ring(number, frame):
        del number, frame
        signal.signal(signal.SIGUSR1, previous)
        raise error("rang")

    def then_signal(*args, **kwargs):
        try:
            return original(*args, **kwargs)
        finally:
            calls.append(name)
            if len(calls) == 1:
                signal.raise_signal(signal.SIGUSR1)

    previous, hooks = signal.signal(signal.SIGUSR1, ring), (sys.gettrace(), sys.getprofile())
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(error, match=r"^rang$"):
        patch.setattr(owner, name, then_signal)
        yield
    assert signal.getsignal(signal.SIGUSR1) is previous
    assert signal.getsignal(signal.SIGINT) is on_ctrl_c
    assert (sys.gettrace(), sys.getprofile()) == hooks
    assert gc.isenabled()


def step(u, rate):
    u += rate


def swallowing(u, rate):
    try:
        u += rate
    except:  # noqa: E722
        u[0] = -1


@pytest.mark.parametrize("error", ERRORS)
def test_a_timeout_during_a_jitted_call_is_raised_and_updates_once(error):
    jitted, u = axloom.jit(step), np.zeros(3)
    jitted(u, 1.0)
    with interrupted(Runner, "__call__", error):
        jitted(u, 1.0)
    assert u.tolist() == [2, 2, 2]


@pytest.mark.parametrize("error", ERRORS)
def test_a_timeout_in_the_guards_is_raised(error):
    jitted, rows = axloom.jit(step), np.ones((2, 3))
    jitted(*rows)
    with interrupted(overlaps, "at_file_addresses", error):
        jitted(*rows)
    assert rows[0].tolist() == [2, 2, 2]
    assert not jitted.recompilations


def test_a_timeout_between_kernels_is_raised():
    jitted = axloom.jit(lambda x: np.unwrap(x) + 1)
    with pytest.warns(axloom.errors.FallbackWarning, match="between kernels"):
        jitted(np.ones(3))
    with interrupted(external, "size_value"):
        jitted(np.ones(3))


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("function", [step, swallowing])
@pytest.mark.parametrize("place", [(Trace, "limit_length"), (Trace, "call"), (cpu, "find_kernels")])
def test_a_timeout_while_compiling_is_raised_and_the_next_call_compiles(place, function, error):
    jitted, u = axloom.jit(function), np.zeros(3)
    with interrupted(*place, error):
        jitted(u, 1.0)
    jitted(u, 1.0)
    assert u.tolist() == [1, 1, 1]
    assert not jitted.recompilations


@pytest.mark.parametrize(
    ("place", "constant"),
    [
        ((cache, "read_private"), 0.1234),
        ((cache, "write_private"), 0.2345),
        ((llvmlite.binding.ffi.ObjectRef, "close"), 0.3456),
    ],
)
def test_a_timeout_is_not_lost_in_the_cache_or_in_a_destructor(place, constant):
    jitted = axloom.jit(lambda x: x * constant)
    with interrupted(*place):
        jitted(np.ones(2))
    assert jitted(np.ones(2)).tolist() == [constant] * 2


def test_a_timeout_while_a_kernel_is_traced_is_raised():
    doubled = axloom.kernel(lambda x: axloom.compute(len(x), lambda i: 2 * x[i]))
    with interrupted(Trace, "call", ValueError):
        doubled(np.ones(2))
    assert doubled(np.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("array", [np.ones(2), torch.ones(2)], ids=["numpy", "torch"])
def test_a_timeout_while_exporting_is_raised(tmp_path, array):
    export = functools.partial(axloom.export, lambda x: x * 3, array, path=tmp_path / "model")
    with interrupted(axloom.ir.builder.GraphBuilder, "input", ValueError):
        export()
    export()
    assert axloom.load(tmp_path / "model")(np.asarray(array)).tolist() == [3, 3]


def test_a_timeout_is_not_lost_in_a_loaded_model(tmp_path):
    """A `TimeoutError` is an `OSError`, which both places pass over."""
    axloom.export(lambda x: x * 3, np.ones(2), path=tmp_path / "model")
    model = axloom.load(tmp_path / "model")
    with interrupted(llvm, "release_pages"):
        model(np.ones(2))
    with interrupted(container, "_header"):
        pickle.dumps(model)
    assert model(np.ones(2)).tolist() == [3, 3]


def test_a_pause_of_the_collector_that_another_thread_ends_is_not_renewed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gc, "isenabled", lambda: False)
        with without_collections():
            pass
    assert gc.isenabled()


@pytest.mark.usefixtures("fresh_torch")
@pytest.mark.parametrize("place", [(capture, "aot_module_simplified"), (cpu, "find_kernels")])
def test_a_timeout_under_torch_compile_is_raised_as_it_is(place):
    compiled, u = torch.compile(step, backend="axloom"), torch.zeros(3)
    with interrupted(*place):
        compiled(u, 1.0)
    with interrupted(Runner, "__call__"):
        compiled(u, 1.0)
    compiled(u, 1.0)
    assert 1 <= u[0] <= 2


@pytest.mark.parametrize("place", [(Trace, "call"), (cpu, "find_kernels")])
def test_an_exception_that_a_thread_sends_is_raised(monkeypatch, place):
    def send(*args, **kwargs):
        thread = ctypes.c_ulong(threading.get_ident())
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(ValueError))
        while True:
            pass

    jitted, u = axloom.jit(swallowing), np.zeros(3)
    with monkeypatch.context() as patch, pytest.raises(ValueError):
        patch.setattr(*place, send)
        jitted(u, 1.0)
    jitted(u, 1.0)
    assert u.tolist() == [1, 1, 1]


def test_a_timeout_that_the_caller_is_handling_is_not_raised_again():
    def ring(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, ring)
    try:
        signal.raise_signal(signal.SIGUSR1)
    except TimeoutError:
        with pytest.warns(axloom.errors.FallbackWarning, match="tracing it raised"):
            total = axloom.jit(lambda x: np.ndarray.sum(x))(np.ones(3))
        assert signal.getsignal(signal.SIGUSR1) is ring
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert total == 3


def forgets_a_mask(x, mask):
    del mask
    raise ValueError("its own")


def forgets_the_rest(x, *rest):
    del rest
    raise ValueError("its own")


def forgets_the_frame(signum, frame):
    del frame
    raise ValueError("rang")


def forgets_everything(*args):
    del args
    raise ValueError("rang")


@pytest.mark.parametrize("function", [forgets_a_mask, forgets_the_rest])
def test_a_function_that_deletes_an_argument_is_no_signal_handler(function):
    with pytest.raises(ValueError) as caught:
        function(1, 2)
    assert not is_interruption(caught.value)


@pytest.mark.parametrize("handler", [forgets_the_frame, forgets_everything])
def test_a_signal_handler_may_delete_its_arguments(handler):
    previous = signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(ValueError) as caught:
        signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)
    assert is_interruption(caught.value)


@pytest.mark.parametrize("index", [0, 5], ids=["a guard raises", "the call fails"])
def test_an_error_that_axloom_catches_keeps_no_argument_alive(index):
    jitted, at = axloom.jit(lambda x, at, c: x[at] * getattr(c, "scale", 1)), np.array([0])
    for config in types.SimpleNamespace(scale=2), types.SimpleNamespace():
        jitted(np.ones(2), at, config)
    with without_collections():
        kept = weakref.ref(x := np.ones(2))
        with contextlib.suppress(IndexError):
            jitted(x, at + index, config)
        del x
        assert kept() is None
