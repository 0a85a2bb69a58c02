"""The README and the manual: their examples run and print what is shown, and their links hold."""

import linecache
import os
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import pytest
import torch

from axloom import pipeline
from axloom.runtime.cpu.machines import host_target

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(?P<source>.*?)```(\n\n```text\n(?P<shown>.*?)```)?", re.DOTALL)
EXCERPT = re.compile(r"# (src/\S+)\n(.*)", re.DOTALL)


def page_name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys, fresh_torch):
    """Each example follows on from the one before."""
    # The manual shows what two cores with these vectors and caches get.
    sizes = {
        "vector_bytes": 32,
        "vector_registers": 16,
        "l1_bytes": 32 << 10,
        "l2_bytes": 512 << 10,
    }
    target = replace(host_target(2), **sizes)
    monkeypatch.setattr(pipeline, "host_target", lambda cores: target)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))

    @torch.enable_grad()
    def run(source):
        Path("example.py").write_text(source)
        linecache.cache.pop("example.py", None)
        exec(compile(source, "example.py", "exec"), vars(module))
        return capsys.readouterr().out

    return run


@pytest.mark.filterwarnings("error::axloom.errors.FallbackWarning")
@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=page_name)
def test_the_examples_run_and_print_what_is_shown(page, run_example):
    def as_it_is_now(example):
        if excerpt := EXCERPT.match(example["source"]):
            assert excerpt[2] in (ROOT / excerpt[1]).read_text()
            return example[0]
        printed = run_example(example["source"])
        if example["shown"] is None:
            return example[0]
        return f"```python\n{example['source']}```\n\n```text\n{printed}```"

    now = EXAMPLE.sub(as_it_is_now, page.read_text())
    if os.environ.get("EXPECTTEST_ACCEPT"):
        page.write_text(now)
    assert now == page.read_text(), "if this is meant, run again with EXPECTTEST_ACCEPT=1"


def test_the_readmes_example_is_compiled_whole_and_shows_what_it_promises(run_example):
    printed = run_example(EXAMPLE.search(PAGES[0].read_text())["source"])
    assert re.match(r"\d+ kernels?, 0 fallbacks", printed)
    assert "example.py:" in printed and "not fused" in printed


def test_the_sharding_script_learns(capsys):
    runpy.run_path(str(ROOT / "examples/tensor_parallel.py"))
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < first / 10


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_the_source_files_that_it_names_exist(page):
    folders = (ROOT / name for name in ("src", "tests", "benchmarks", "examples", "tools"))
    files = [path.as_posix() for folder in folders for path in folder.rglob("*.*")]
    for name in re.findall(r"`([\w/]+/\w+\.(?:py|ll))`", page.read_text()):
        assert any(file.endswith(f"/{name}") for file in files), name


def test_the_reading_order_is_as_short_as_it_says():
    table = (ROOT / "docs/reading-order.md").read_text().partition("## The rest")[0]
    files = [ROOT / "src/axloom" / name for name in re.findall(r"`([\w/]+\.py)`", table)]
    assert 10_000 < sum(file.read_text().count("\n") for file in files) < 16_000


def anchors_of(page):
    """As GitHub names a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"\]\(.*?\)|[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^\s)#]*)#?([^\s)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"
