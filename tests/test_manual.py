import linecache
import re
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from axloom import pipeline
from axloom.targets.cpu.machines import host_target

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys, fresh_torch):
    # The manual shows what two cores with these caches get.
    target = replace(host_target(2), l1_bytes=32 << 10, l2_bytes=512 << 10)
    monkeypatch.setattr(pipeline, "host_target", lambda cores: target)

    def run(source):
        monkeypatch.chdir(tmp_path)
        Path("example.py").write_text(source)
        linecache.checkcache("example.py")
        exec(compile(source, "example.py", "exec"), {"__name__": "example"})
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "source", blocks("README.md", "python") + blocks("docs/fusion.md", "python")
)
def test_the_examples_run_natively(run_example, source):
    assert re.match(r"\d+ kernels?, 0 fallbacks", run_example(source))


def test_the_explain_example_prints_what_the_manual_shows(run_example):
    source = next(block for block in blocks("docs/pytorch.md", "python") if "explain" in block)
    assert run_example(source) == blocks("docs/pytorch.md", "text")[0]


def test_the_training_example_learns(run_example):
    with torch.enable_grad():
        assert run_example(*blocks("docs/training.md", "python")) == "True\n"


def test_the_schedules_page_prints_the_loops_that_it_shows(run_example):
    source = "\n".join(blocks("docs/schedules.md", "python"))
    assert run_example(source) == blocks("docs/schedules.md", "text")[0]


def test_the_fusion_example_prints_the_reason_that_the_manual_shows(run_example):
    (source,), (shown,) = (blocks("docs/fusion.md", language) for language in ("python", "text"))
    assert textwrap.indent(shown, "  ") in run_example(source)


def test_the_sharding_example_prints_the_plan_that_the_manual_shows(run_example):
    (source,), (shown,) = (blocks("docs/sharding.md", language) for language in ("python", "text"))
    assert run_example(source) == shown


def test_the_cuda_example_prints_what_the_manual_shows(run_example):
    assert [run_example(*blocks("docs/cuda.md", "python"))] == blocks("docs/cuda.md", "text")
