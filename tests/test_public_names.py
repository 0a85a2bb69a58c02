"""Every public name has a docstring whose example runs, and a row on the manual's API page."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import axloom
from axloom import errors
from axloom.explanation.plan import Plan
from axloom.explanation.report import Report
from axloom.frontend.kernels.scheduling import KernelSchedule, TensorSchedule
from axloom.frontend.loop_kernel import LoopKernel
from axloom.language.embeddings import EmbeddingModel
from axloom.language.generation import LanguageModel
from axloom.shipping.model import Model


def members(kind):
    """Those that the class itself defines."""
    own = (name for name in vars(kind) if not name.startswith("_"))
    return {f"{kind.__name__}.{name}": vars(kind)[name] for name in own}


CLASSES = [
    Report,
    Plan,
    Model,
    LanguageModel,
    EmbeddingModel,
    LoopKernel,
    KernelSchedule,
    TensorSchedule,
]
PUBLIC = {
    **{name: getattr(axloom, name) for name in axloom.__all__},
    **dict(inspect.getmembers(errors, inspect.isclass)),
    **{kind.__name__: kind for kind in CLASSES},
    **members(axloom.Mesh),
    **members(Report),
    **members(Plan),
    **members(KernelSchedule),
    **members(TensorSchedule),
    "LoopKernel.schedule": LoopKernel.schedule,
}


def examples_of(name):
    return doctest.DocTestParser().get_examples(PUBLIC[name].__doc__ or "")


@pytest.mark.slow_when(name=["LanguageModel"])
@pytest.mark.parametrize("name", PUBLIC)
def test_its_docstring_has_an_example_that_runs(name, tmp_path, monkeypatch, fresh_torch):
    """A member's example follows on from its class's."""
    monkeypatch.chdir(tmp_path)
    examples, owner = examples_of(name), name.rpartition(".")[0]
    assert examples and not PUBLIC[name].__doc__.lstrip().startswith(">>>")
    if owner or name == "TensorSchedule":
        examples[:0] = examples_of("KernelSchedule" if "TensorSchedule" in name else owner)
    test = doctest.DocTest(examples, {"__name__": "example"}, name, None, 0, None)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert not runner.run(test, clear_globs=False).failed  # Dynamo removes its own globals.


def test_the_api_page_has_every_name():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    listed = set(re.findall(r"`(?:\w+\.)?(\w+)[`(]", page))
    assert not {name.rpartition(".")[2] for name in PUBLIC} - listed


@pytest.mark.parametrize("name", [n for n in axloom.__all__ if inspect.isfunction(PUBLIC[n])])
def test_the_api_page_gives_each_parameter_of_a_function(name):
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    (shown,) = re.findall(rf"^\| `axloom\.{name}\((.*?)\)`", page, re.MULTILINE)
    parameters = [each.lstrip("*").partition("=")[0] for each in shown.split(", ")]
    assert parameters == list(inspect.signature(PUBLIC[name]).parameters)
