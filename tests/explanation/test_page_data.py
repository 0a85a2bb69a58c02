"""What a page is given to draw."""

import linecache
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from explained_programs import data_in, layers_report, mlp_plan, softmax, standardise_report

import axloom
from axloom.explanation import roofline
from axloom.explanation.report_data import folds_in
from axloom.explanation.wording import STAGE_PURPOSES
from axloom.frontend.torch.host import TorchHost
from axloom.runtime import runner
from axloom.targets.cpu import passes as cpu

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.fixture
def data_of(tmp_path):
    def saved(result):
        result.save(tmp_path / "page.html")
        return data_in(tmp_path / "page.html")

    return saved


def shown_lines(data):
    return [line for f in data["source"]["files"] for e in f["excerpts"] for line in e["lines"]]


@pytest.mark.parametrize(
    ("items", "folds"),
    [
        ("", []),
        ("abba", []),
        ("xaaa", [(1, 1, 3)]),
        ("abcbcbcd", [(1, 2, 3)]),
        ("abcabcabcab", [(0, 3, 3)]),
        ("aaabaaabaaab", [(0, 4, 3)]),
        ("ababab-cdcd", [(0, 2, 3), (7, 2, 2)]),
    ],
)
def test_repeats_are_found(items, folds):
    assert folds_in(items) == folds


def test_layers_fold_and_share_their_listings(data_of):
    data = data_of(layers_report())
    assert len(data["steps"]) == 26 and data["folds"] == [[1, 2, 12]]
    assert len(data["listings"]) == 4


def test_edges_carry_the_reports_reasons_and_reach_fallbacks(data_of):
    report = standardise_report()
    data = data_of(report)
    assert [step["kind"] for step in data["steps"]] == ["kernel", "kernel", "fallback"]
    fused, handed_over = data["edges"]
    assert [r["text"] for r in fused["reasons"]] == [b.reason for b in report.boundaries]
    assert (handed_over["from"], handed_over["to"], handed_over["reasons"]) == (1, 2, [])
    assert handed_over["values"] == [{"type": "float32[16384, 200]", "bytes": 16384 * 200 * 4}]


def test_a_listing_shows_what_inlining_and_compaction_do(data_of):
    (listing,) = data_of(axloom.explain(softmax, np.ones((512, 1000), np.float32)))["listings"]
    separate, inlined = (
        sum(not line.startswith(" ") for line in listing[form].splitlines())
        for form in ("separate", "inlined")
    )
    assert separate > inlined == 1
    row = max((b for b in listing["buffers"] if b["role"] == "temporary"), key=lambda b: b["bytes"])
    assert row["bytesBefore"] >= 512 * 4000 and 4000 <= row["bytes"] < 8000
    assert "kernel:" in listing["assembly"]


def test_stages_end_in_the_kernels_and_each_has_its_purpose(data_of):
    (graph,) = data_of(standardise_report())["graphs"]
    stages = graph["stages"]
    assert [stage["name"] for stage in stages] == list(STAGE_PURPOSES)
    assert set(stages[-1]["steps"]) == {0, 1, 2}
    refusals = [refusal["text"] for stage in stages for refusal in stage["refused"]]
    assert any("`mean`" in text for text in refusals)


def test_a_training_step_has_its_graphs_in_order(data_of):
    weight = torch.ones(8, requires_grad=True)

    def step(x):
        (x * weight).sin().sum().backward()

    with torch.enable_grad():
        data = data_of(axloom.explain(step, torch.ones(8)))
    assert len(data["graphs"]) == 2 and "cos" in data["steps"][-1]["operations"]
    assert [edge["reasons"][0]["label"] for edge in data["edges"]] == ["graph break"]


def test_a_gpu_kernel_has_cuda_in_place_of_assembly(data_of):
    x = torch.ones(64, 256)
    report = axloom.explain(lambda x: (x @ x.T).softmax(-1), x, target="cuda")
    data = data_of(report)
    assert [step["kind"] for step in data["steps"]] == ["library call", "kernel"]
    assert data["cuda"] == [report.kernels[0].launch.source]
    assert "thread " in data["listings"][0]["compacted"] and not data["listings"][0]["assembly"]


def test_a_scheduled_loop_kernel_keeps_its_names(data_of):
    @axloom.kernel
    def doubled(x):
        return axloom.compute(len(x), lambda i: x[i] * 2, name="twice")

    schedule = doubled.schedule(np.ones(64))
    schedule["twice"].split("i", 8)
    (listing,) = data_of(axloom.explain(schedule.compile(), np.ones(64)))["listings"]
    assert "twice[" in listing["compacted"] and "< 8:" in listing["compacted"]


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "model.py"
    path.write_text('KEY = "private"\n\ndef f(x):\n    # Twice.\n    return x * 2\n')
    return path


def test_only_the_functions_that_ran_are_shown(data_of, script):
    data = data_of(axloom.explain(runpy.run_path(str(script))["f"], np.ones(4)))
    assert shown_lines(data) == ["def f(x):", "    # Twice.", "    return x * 2"]
    assert data["source"]["files"][0]["name"] == "model.py"


def test_axlooms_own_lines_are_not_shown_as_the_users(data_of):
    report = axloom.explain(torch.nn.GELU(), torch.ones(8))
    assert [kernel.lines for kernel in report.kernels] == [()]
    assert data_of(report)["source"]["files"] == []


def test_a_huge_line_is_cut_short(data_of, script):
    script.write_text(f"def f(x):\n\treturn x * 2  # {'a' * 100_000}\n")
    _, line = shown_lines(data_of(axloom.explain(runpy.run_path(str(script))["f"], np.ones(4))))
    assert line.startswith("    return x * 2  # aaa") and line.endswith("…") and len(line) < 1000


def test_source_that_is_in_no_file_leaves_its_line_numbers(data_of):
    exec("def f(x):\n    return x * 2", names := {})
    (file,) = data_of(axloom.explain(names["f"], np.ones(4)))["source"]["files"]
    assert file["excerpts"] == [{"first": 2, "lines": [""]}]


def test_a_file_that_has_changed_gives_only_the_recorded_lines(data_of, script):
    report = axloom.explain(runpy.run_path(str(script))["f"], np.ones(4))
    script.write_text("pass\n" * 9)
    linecache.checkcache(str(script))
    assert shown_lines(data_of(report)) == ["return x * 2"]


def test_no_file_is_read_for_an_exported_model(script, tmp_path, monkeypatch):
    from axloom.cli.main import main

    monkeypatch.chdir(tmp_path)
    axloom.export(runpy.run_path(str(script))["f"], np.ones(4), path="m.axloom")
    script.write_text("def f(x):\n    private = 1\n\n\n\n    return x\n")
    assert main(["explain", "m.axloom", "-o", "page.html", "-q"]) == 0
    assert shown_lines(data_in(tmp_path / "page.html")) == [""]


def test_explain_lowers_each_nest_once_and_the_page_is_made_once(monkeypatch, tmp_path):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    lowered, loop_nest = [], cpu.loop_nest
    monkeypatch.setattr(cpu, "loop_nest", lambda *args: lowered.append(1) or loop_nest(*args))
    report = axloom.explain(softmax, np.ones((37, 41)))
    assert len(lowered) == 1
    report.save(tmp_path / "page.html")
    report._repr_html_()
    assert len(lowered) == 1 + 3


def test_the_roofline_counts_bytes_and_operations(monkeypatch):
    ticks = iter(range(10_000))
    clock = SimpleNamespace(perf_counter=lambda: next(ticks))
    monkeypatch.setattr(runner, "time", clock)
    monkeypatch.setattr(roofline, "time", clock)
    monkeypatch.setattr(roofline, "_STEPS", 10)
    monkeypatch.setattr(roofline, "_COPIED", 1000)
    torch.set_num_threads(2)
    lanes = roofline.host_target(2).lanes(4)
    assert roofline.measure_roofline(TorchHost()) == roofline.Roofline(8000, 2 * lanes * 120 * 2)


def test_a_plan_has_each_cut_and_what_a_collective_changes(data_of):
    plan = mlp_plan(data=2, model=4)
    data = data_of(plan)
    down = data["inputs"][2]["tensor"]
    cut = {"kind": "cut", "axis": 0, "period": 32, "block": 8}
    assert down["roles"] == [{"kind": "replicated"}, cut]
    (collective,) = data["collectives"]
    assert collective["cause"] == plan.collectives[0].cause
    roles = [collective[when]["roles"][1]["kind"] for when in ("before", "after")]
    assert roles == ["partial", "replicated"]


def test_a_plan_lists_its_layers_once(data_of):
    model = torch.nn.ModuleDict({"layers": torch.nn.Sequential()})
    model.layers.extend(torch.nn.Linear(8, 8, bias=False) for _ in range(3))
    model.forward = lambda x: model.layers(x)
    mesh, shardings = axloom.Mesh(data=2), {"x": ("data", None)}
    plan = axloom.plan(model, torch.ones(4, 8), mesh=mesh, shardings=shardings, backward=True)
    data = data_of(plan)
    assert ("layers.*.weight", 3) in [(each["name"], each["count"]) for each in data["inputs"]]
    assert [each["count"] for each in data["collectives"]] == [len(plan.collectives)] == [3]
