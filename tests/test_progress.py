"""The progress line, on a pseudo-terminal and with the delay changed, so that nothing is timed."""

import contextlib
import logging
import os
import select
import sys
import threading

import numpy as np
import pytest
from numpy_harness import run_python

import axloom
from axloom import pipeline
from axloom import progress as reporting
from axloom.progress import progress, step

ERASE = "\r\x1b[K"


class Terminal:
    def __init__(self, screen):
        self._screen, self._shown = screen, ""

    def wait_for(self, text):
        while text not in self._shown:
            assert select.select([self._screen], [], [], 60)[0], self._shown
            self._shown += os.read(self._screen, 4096).decode()

    def shown(self):
        """Everything so far. A terminal keeps its output in order, so the marker comes last."""
        os.write(sys.stderr.fileno(), b"<end>")
        self.wait_for("<end>")
        return self._shown.removesuffix("<end>")


@contextlib.contextmanager
def on_a_terminal(delay=0):
    """Not a fixture, since pytest replaces `sys.stderr` between a fixture and its test."""
    screen, device = os.openpty()
    threads = threading.enumerate()
    with open(device, "w") as file, open(screen, "rb"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", file)
        patch.setattr(reporting, "DELAY_SECONDS", delay)
        patch.setattr(reporting, "_REDRAW_SECONDS", 0.005)
        patch.setenv("TERM", "xterm")
        yield Terminal(screen)
    assert threading.enumerate() == threads


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_one_line_follows_the_steps_and_is_erased(error):
    with on_a_terminal() as terminal:
        with pytest.raises(error) if error else contextlib.nullcontext(), progress("compiling f"):
            terminal.wait_for("axloom: compiling f (")
            with progress("fusing"):
                terminal.wait_for("axloom: compiling f: fusing (")
            step("a\nname\x1b" + "x" * 200)
            terminal.wait_for("a?name?xxx")
            if error:
                raise error
        shown = terminal.shown()
    assert shown.endswith(ERASE) and "\n" not in shown
    assert max(map(len, shown.replace("\x1b[K", "").split("\r"))) == 79


@pytest.mark.parametrize(("delay", "is_quiet"), [(3600, False), (0, True)])
def test_short_or_quiet_work_draws_nothing(delay, is_quiet):
    with on_a_terminal(delay) as terminal:
        with progress("compiling f", is_quiet=is_quiet), progress("fusing"):
            assert is_quiet == (reporting._local.task._drawer is None)
        assert terminal.shown() == ""


def test_without_a_terminal_it_only_logs(monkeypatch, capfd, caplog):
    caplog.set_level(logging.INFO, "axloom")
    with progress("quick work"):
        step("fusing")
    monkeypatch.setattr(reporting, "DELAY_SECONDS", 0)
    threads = threading.enumerate()
    with progress("compiling 100%s"):
        step("fusing")
        assert threading.enumerate() == threads
    with pytest.raises(ValueError), progress("compiling g"):
        raise ValueError
    assert [message.rstrip("0123456789.s ()") for message in caplog.messages] == [
        "compiling 100%s: fusing",
        "compiling 100%s took",
        "compiling g stopped after",
    ]
    assert capfd.readouterr() == ("", "")


def test_a_child_forked_during_the_work_can_finish_it():
    script = """
import os, sys, warnings
from axloom import progress

warnings.simplefilter("ignore")
screen, device = os.openpty()
sys.stderr, progress.DELAY_SECONDS = open(device, "w"), 0
with progress.progress("compiling f"):
    os.read(screen, 1)
    child = os.fork()
with progress.progress("compiling g"):
    pass
os._exit(0) if not child else print(os.waitpid(child, 0)[1])
"""
    assert run_python("-c", script, TERM="xterm") == "0"


def test_jit_draws_while_it_compiles(monkeypatch):
    def doubled(x):
        return x * 2

    def compile_graph(*job, real=pipeline.compile_graph):
        terminal.wait_for("axloom: compiling doubled")
        return real(*job)

    monkeypatch.setattr(pipeline, "compile_graph", compile_graph)
    with on_a_terminal() as terminal:
        assert axloom.jit(doubled, strict=True)(np.ones(1)) == 2
        assert terminal.shown().endswith(ERASE)


def test_every_entry_point_reports(monkeypatch, caplog, tmp_path, fresh_torch):
    import torch

    monkeypatch.setattr(reporting, "DELAY_SECONDS", 0)
    caplog.set_level(logging.INFO, "axloom")
    model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
    torch.compile(model, backend="axloom")(x)
    axloom.export(np.negative, np.ones(2), path=tmp_path / "model.axloom")
    try:
        axloom.parallelize(model, x, mesh=axloom.Mesh(data=1))(x)
    finally:
        torch.distributed.destroy_process_group()
    assert {m.partition(" took ")[0] for m in caplog.messages if " took " in m} >= {
        "compiling a PyTorch graph",
        "exporting negative",
        "parallelizing Linear",
        "compiling a sharded call",
    }
