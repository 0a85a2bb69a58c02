import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from edited_files import handwritten, opened, seal

import axloom
from axloom.cli import commands, engines, racing, subjects
from axloom.cli.main import main
from axloom.options import PRECISIONS

MODELS = """
import numpy as np

UP = np.sin(np.arange(128, dtype=np.float32)).reshape(8, 16)

def mlp(x):
    hidden = np.maximum(x @ UP, 0)  # <script>alert("&")</script>
    return hidden @ UP.T

def build():
    print("noise")
    return mlp, (np.ones((4, 8), np.float32),), {"x": ("rows", None)}

def broken():
    return 1 / 0

def random(x):
    return x + np.random.rand(2)

def linear():
    import torch

    return torch.nn.Linear(4, 4), {"input": torch.ones(2, 4)}

def quits():
    raise SystemExit(0)

def wide():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 128))
    return model.eval(), torch.randn(8, 128)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(commands, "_ROUNDS", 1)
    Path("cli_models.py").write_text(MODELS)

    def run(line, expected=0):
        try:
            code = main(line.split())
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        assert code == expected, err
        return err if expected else json.loads(out) if "--json" in line else out

    return run


def test_an_exported_file_serves_every_command(run):
    figures = run("export cli_models.py:build -o m.axloom --json")
    assert figures["inputs"] == {"x": {"dtype": "float32", "shape": ["rows", 8]}}
    assert axloom.load("m.axloom")(np.ones((7, 8), np.float32)).shape == (7, 8)
    raced = run("bench m.axloom --size rows=9 --json")
    assert raced["reference"] == "the reference interpreter" and raced["seconds"]["axloom"] > 0
    assert re.search(r"cli_models.py:7 *\n.*takes", run("explain m.axloom --profile"), re.DOTALL)
    planned = run("plan m.axloom --mesh model=2 --shard UP=None,model --json")
    assert [each["kind"] for each in planned["collectives"]] == ["all_reduce"]
    assert "float32[4, 8]" in run("export cli_models.py:build -o m.axloom --static")


def test_bench_checks_the_answer_before_it_times(run, monkeypatch):
    line = "bench cli_models.py:mlp --input x=float32[n,8] --size n=5"
    assert re.search(r"agrees with numpy.*\nnumpy +[\d.]+ ms", run(line), re.DOTALL)
    for wrong in (1.01, np.nan):
        engine = racing.Engine(lambda code, k=wrong: lambda: engines.plain(code)() * k)
        monkeypatch.setattr(engines, "JIT", engine)
        assert "result 0 of axloom differs from numpy" in run(line, expected=3)


def test_bench_races_pytorch_and_leaves_out_a_wrong_peer(run, monkeypatch, fresh_torch):
    wrong = racing.Engine(lambda code: lambda: engines.plain(code)() + 1)
    monkeypatch.setitem(engines.PEERS, "inductor", wrong)
    monkeypatch.setitem(engines.PEERS, "onnxruntime", racing.Engine(None, ("not_installed",)))
    raced = run("bench cli_models.py:linear --peers inductor,onnxruntime --json")
    assert {*raced["seconds"]} == {"eager", "axloom", "axloom-frozen"}
    assert "differs from eager" in raced["skipped"]["inductor"]
    assert raced["skipped"]["onnxruntime"] == "it needs not_installed"


def test_each_command_takes_a_precision(run, fresh_torch):
    assert "rounded to int8" in run("export cli_models.py:wide -o m.axloom --precision int8")
    for model in ("cli_models.py:wide --precision int8", "m.axloom"):
        assert "precision int8: 2 layers in int8" in run(f"explain {model}")
    assert run("explain m.axloom --json")["layers"][0]["precision"] == "int8"
    assert run("bench m.axloom --json")["errors"]["axloom-int8"] < 1e-3
    assert "exported in int8" in run("bench m.axloom --precision float32", expected=2)
    assert (
        run("export cli_models.py:build -o m --precision float32 --json")["precision"] == "float32"
    )


def test_bench_shows_each_error_beside_its_time(run, monkeypatch, fresh_torch):
    for name, factor in (("inductor-bfloat16", 1.25), ("onnxruntime-int8", np.nan)):
        peer = racing.Engine(lambda code, k=factor: lambda: engines.plain(code)() * k)
        monkeypatch.setitem(engines.PEERS_ROUNDED, name, peer)
    shown = run("bench cli_models.py:wide --precision int8 --peers inductor,onnxruntime")
    errors = {n: float(e) for n, e in re.findall(r"^(\S+) .* ms .*x +(\S+)$", shown, re.MULTILINE)}
    assert errors["inductor-bfloat16"] == 0.25
    assert errors["axloom-frozen"] < 1e-5 < errors["axloom-int8"] < 0.03
    assert "onnxruntime-int8 was skipped" in shown and "root mean square" in shown


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_bench_races_the_real_peers_in_their_nearest_precision(run, fresh_torch, precision):
    if missing := racing.missing_packages(engines.PEERS_ROUNDED["openvino-int8"]):
        pytest.skip(f"it needs {' and '.join(missing)}")
    flags = f"--precision {precision} --peers onnxruntime,openvino --json"
    raced = run(f"bench cli_models.py:wide {flags}")
    assert not raced["skipped"] and max(raced["errors"].values()) < 0.2
    assert racing.own_name(precision).replace("axloom", "openvino") in raced["seconds"]
    assert sys.modules["openvino_telemetry"] is None


def test_a_file_s_own_sizes_and_work_are_limited(run):
    steps = [["read", "x", ["#0"]]]
    summed = {"op": "reduce", "shape": ["n"], "over": [2**40], "combine": "sum"}
    parts, _ = opened(handwritten("m.axloom", [{**summed, "steps": steps, "values": [0]}]))
    assert "max_steps" in run("explain m.axloom --profile", expected=1)
    parts["graph.0"]["operations"][0]["over"] = [2]
    parts["interface"]["variants"][0]["sizes"]["n"]["example"] = 2**45
    seal("m.axloom", parts, {})
    assert "too many to make up" in run("bench m.axloom", expected=1)
    assert len(run("explain m.axloom --json")["kernels"]) == 1


def test_a_model_of_pairs_of_texts_takes_their_token_types():
    for count, last in ((1, "attention_mask"), (2, "token_type_ids")):
        config = SimpleNamespace(type_vocab_size=count, is_encoder_decoder=False)
        inputs, _ = subjects.usual_inputs(
            SimpleNamespace(config=config, main_input_name="input_ids")
        )
        assert inputs[-1].name == last


def test_a_python_file_as_windows_saves_it(run):
    Path("MODELS.PY").write_text(MODELS, encoding="utf-8-sig", newline="\r\n")
    assert "float32[rows, 8]" in run("export MODELS.PY:build -o m.axloom")


def test_the_page_shows_source_as_text(run):
    assert run("explain cli_models.py:build -o page.html").startswith("Wrote page.html: ")
    page = Path("page.html").read_text()
    assert "\\u003cscript>alert(" in page and "<script>alert(" not in page


def test_a_plan_and_an_exported_file_have_pages(run):
    run("export cli_models.py:build -o m.axloom")
    assert run("explain m.axloom -o page.html").startswith("Wrote page.html: ")
    assert '"name":"m.axloom"' in Path("page.html").read_text()
    for model in ("cli_models.py:build", "m.axloom"):
        written = run(f"plan {model} --mesh data=2 --shard x=data,None -o plan.html")
        assert written.startswith("Wrote plan.html: Mesh(data=2): 2 devices")
        assert '"placement":"(data, None)"' in Path("plan.html").read_text()


def test_plan_takes_a_mesh_and_shardings(run):
    planned = run("plan cli_models.py:build --mesh data=2,model=4 --shard x=data,None --json")
    assert planned["placements"]["x"] == ["data", None] and not planned["collectives"]


def test_plan_searches_within_a_memory(run):
    run("export cli_models.py:build -o m.axloom")
    for model in ("cli_models.py:build", "m.axloom"):
        free = run(f"plan {model} --mesh m=2 --shard auto --memory 1.5GiB --json")["predicted"]
        memory = free["memory"] - 1
        tight = run(f"plan {model} --mesh m=2 --shard auto x=None,None --memory {memory} --json")
        assert tight["predicted"]["memory"] <= memory
        assert tight["predicted"]["seconds"] > free["seconds"]
        assert tight["placements"]["x"] == [None, None]


def test_info_clears_only_axloom_s_own_files(run, monkeypatch, tmp_path):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path))
    (tmp_path / f"{'a' * 64}.bin").write_bytes(b"12345")
    assert run("info --json")["cache"] == {"folder": str(tmp_path), "files": 1, "bytes": 5}
    assert f"{tmp_path}, 0 files" in run("info --clear-cache")
    assert Path("cli_models.py").exists()


def test_help_and_version(run):
    assert re.fullmatch(r"axloom \d+\.\d+\S*\n", run("--version"))
    assert "file.py:function" in run("bench --help")


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("plan cli_models.py:build --mesh m=2 --memory lots", 2, "not a number of bytes"),
        ("bench cli_models.py", 2, "say which function"),
        ("bench cli_models.py:mlp", 2, "mlp takes arguments"),
        ("bench cli_models.py:mlp --input x=float32[n]", 2, "--size n=8"),
        ("bench cli_models.py:mlp --input x=real[3]", 2, "'real' is not one of"),
        ("bench cli_models.py:build --size n=2", 2, "it has no named sizes"),
        ("bench cli_models.py:build --peers tvm", 2, "no peer 'tvm'"),
        ("export cli_models.py:build -o m --precision fp8", 2, "int4"),
        ("bench cli_models.py:mlp --input x=float32[8] --precision int8", 2, "Export it with"),
        ("explain cli_models.py:mlp --input x=float32[8] --precision int8", 2, "explain the file"),
        ("plan cli_models.py:build --mesh data=0", 2, "1 or more"),
        ("plan cli_models.py:build --mesh a=2,a=2", 2, "gives a twice"),
        ("export cli_models.py:build -o nowhere/m", 2, "a folder that exists"),
        ("export cli_models.py:build -o cli_models.py", 2, "would overwrite the model"),
        ("bench cli_models.py:broken", 1, "cli_models.py:15: ZeroDivisionError"),
        ("bench cli_models.py:quits", 1, "cli_models.py:26: SystemExit"),
        ("bench cli_models.py:absent", 1, "has no function 'absent'"),
        ("bench cli_models.py:random --input x=float64[2]", 1, "give different answers"),
        ("bench missing.axloom", 1, "no file or folder 'missing.axloom'"),
        ("export cli_models.py:random --input x=float64[2] -o m", 1, "cannot be exported"),
        ("plan cli_models.py:mlp --input x=float32[8] --mesh a=2 --shard yy=a", 1, "yy"),
    ],
)
def test_an_error_is_one_line(run, line, code, message):
    (shown,) = run(f"{line} --quiet" if line else line, expected=code).splitlines()
    assert shown.startswith("axloom: error: ") and message in shown


def test_a_traceback_can_be_asked_for(run):
    with pytest.raises(axloom.errors.AxloomError) as caught:
        run("bench cli_models.py:broken --traceback")
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
