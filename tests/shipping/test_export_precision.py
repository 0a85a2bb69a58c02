import gc
import pickle
import weakref

import numpy as np
import pytest
import rounded_models
import torch
from edited_files import opened
from numpy_harness import run_python
from rounded_models import VERSION_2, error, layers, rows
from torch import nn

import axloom
from axloom import costs, pipeline
from axloom.ir.checks import can_raise
from axloom.ir.kernel import clusters_in
from axloom.options import PRECISIONS
from axloom.runtime.workspace import Workspace
from axloom.shipping import small_weights
from axloom.shipping.source import ModelFile

pytestmark = pytest.mark.usefixtures("fresh_torch")
ROWS = {"x": ("rows", None)}
MOST_ERROR = {"bfloat16": 0.006, "int8": 0.02, "int4": 0.1}


@pytest.fixture
def path(tmp_path):
    """The file that `shipped` writes."""
    return tmp_path / "model.axloom"


@pytest.mark.parametrize(
    ("precision", "names"),
    [
        ("bfloat16", "UP.bfloat16 DOWN.bfloat16"),
        ("int8", "UP.int8 UP.scales DOWN.int8 DOWN.scales UP.balance DOWN.balance"),
        (
            "int4",
            "UP.int4 UP.starts UP.steps UP.scales DOWN.int8 DOWN.scales UP.balance DOWN.balance",
        ),
    ],
)
def test_a_file_holds_the_small_weights_once(shipped, path, monkeypatch, precision, names):
    made, in_memory = [], small_weights._in_memory
    monkeypatch.setattr(small_weights, "_in_memory", lambda g: made.append(g) or in_memory(g))
    model = shipped(layers, rows(8), dynamic=ROWS, precision=precision)
    parts, tensors = opened(path)
    assert set(tensors) == {*names.split(), "HEAD"}
    assert len(parts["interface"]["variants"]) == 2 and len(made) == 1
    assert b'"axloom.version":"2"' in path.read_bytes()
    assert repr(model).endswith(f"(x: float32[rows, 64]), rounded to {precision}>")
    for count in (1, 13):
        (rounded, narrow), want = model(rows(count)), layers(rows(count))
        assert 1e-4 < error(rounded, want[0]) < MOST_ERROR[precision]
        assert error(narrow, want[1]) < 1e-5


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_file_checks_an_index_whose_result_is_unused(shipped, precision):
    def f(x, at):
        return layers(x)[0] + np.zeros_like(x[at][:, :1])

    model = shipped(f, rows(2), np.array([1, 0]), precision=precision)
    assert error(model(rows(2), np.array([0, 1])), layers(rows(2))[0]) < MOST_ERROR["int8"]
    with pytest.raises(IndexError):
        model(rows(2), np.array([0, 2]))


def test_a_version_2_file_still_opens():
    model = axloom.load(VERSION_2)
    assert error(model(rows(5))[0], layers(rows(5))[0]) < MOST_ERROR["int4"]
    report = axloom.explain(model, rows(5))
    assert [layer.precision for layer in report.layers] == ["int4", "int8", "float32"]
    assert "only 3 times" in report.layers[2].reason and report.layers[2].lines[0].line
    with pytest.raises(ValueError, match="For int8, export the model again"):
        axloom.explain(model, rows(5), precision="int8")


def test_a_rounded_model_pickles_without_its_file(shipped, path):
    model = shipped(layers, rows(5), precision="int8")
    path.unlink()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(rows(5))[0], model(rows(5))[0])


def test_an_unknown_precision_names_the_valid_ones(path):
    with pytest.raises(ValueError, match="'fp8'; the precisions are float32, bfloat16, int8, int4"):
        axloom.export(layers, rows(2), path=path, precision="fp8")


def test_the_same_export_gives_the_same_bytes():
    here = " ".join(rounded_models.digests())
    assert len(set(here.split())) == len(PRECISIONS)
    assert run_python(rounded_models.__file__, PYTHONHASHSEED="1", AXLOOM_NUM_THREADS="1") == here


class Tied(nn.Module):
    def __init__(self, words=96, width=64):
        super().__init__()
        self.table, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids).tanh())


@pytest.mark.parametrize(
    ("precision", "dtypes"), [("bfloat16", "bfloat16"), ("int4", "float32 float32 int8")]
)
def test_a_tied_table_is_stored_once(shipped, path, monkeypatch, precision, dtypes):
    monkeypatch.setattr(costs, "SMALLEST_ROUNDED_TABLE", 96 * 64 * 4)
    model, ids = Tied(), torch.tensor([3, 95, 0, 7])
    loaded = shipped(model, ids, precision=precision)
    listed = opened(path)[0]["weights"]
    assert sorted(each["dtype"] for each in listed.values()) == dtypes.split()
    assert error(loaded(ids), model(ids).numpy()) < MOST_ERROR[precision.replace("4", "8")]
    with pytest.raises(IndexError):
        loaded(ids + 1)


@pytest.mark.parametrize("width", [128, 200])
def test_a_huge_table_is_stored_in_int8_and_each_row_keeps_its_accuracy(
    shipped, path, monkeypatch, width
):
    monkeypatch.setattr(costs, "SMALLEST_INT8_TABLE", (0, 128))
    table = rounded_models.waves(4096, width, step=0.9) + 0.1
    table[:, 7] += 5
    table[1], table[2], table[3, 9] = 0, table[2] * 1e-9, np.nan
    ids = np.array([[0, 2, 4095], [1, 3, 1]])
    found = shipped(lambda ids: table[ids], ids, precision="int8")(ids)
    roles = {name.removeprefix("table.") for name in opened(path)[1]}
    assert roles == {"int8", "scales", "balance", "mean", "marks"}
    assert all(error(row, table[n]) < 0.02 for row, n in zip(found[0], ids[0]))
    assert not found[1, 0].any() and not np.isfinite(found[1, 1]).any()


def test_a_bag_of_embeddings_keeps_its_table_in_bfloat16(shipped, path, monkeypatch):
    monkeypatch.setattr(costs, "SMALLEST_INT8_TABLE", (0, 128))
    model, ids = nn.EmbeddingBag(2048, 128), torch.tensor([[3, 95], [0, 7]])
    assert error(shipped(model, ids, precision="int8")(ids), model(ids).numpy()) < 0.006
    assert set(opened(path)[1]) == {"weight.bfloat16"}


def test_a_table_stays_whole_if_it_is_small_or_is_also_read_otherwise(path, monkeypatch):
    monkeypatch.setattr(costs, "SMALLEST_ROUNDED_TABLE", 1024)
    picked, small, summed = (rounded_models.waves(n, 8, step=n) for n in (32, 31, 33))

    def model(ids):
        return picked[ids] + small[ids] + summed[ids] + ids.max() * summed

    axloom.export(model, np.zeros(33, np.int64), path=path, precision="int8")
    assert set(opened(path)[1]) == {"picked.bfloat16", "small", "summed"}


class Mixed(nn.Module):
    """Its channels fill no whole block."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 40, 5, padding=2), nn.Conv2d(40, 72, 3, padding=1)
        self.up, self.down = nn.Linear(72, 200), nn.Linear(200, 32)

    def forward(self, x):
        tokens = self.second(self.first(x).relu()).flatten(2).mT
        return self.down(nn.functional.gelu(self.up(tokens)))


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_a_loaded_model_gets_the_kernels_of_torch_compile(shipped, monkeypatch, precision):
    def generate(graph, clustering, *rest, **more):
        kernels[:] = sorted(each.signature[0] for each in clusters_in(clustering.steps))
        return original(graph, clustering, *rest, **more)

    kernels, original = [], pipeline.generate
    monkeypatch.setattr(pipeline, "generate", generate)
    model, x = Mixed().eval(), torch.randn(2, 3, 6, 6)
    want = torch.compile(model, backend="axloom", options={"precision": precision})(x)
    compiled = kernels.copy()
    np.testing.assert_array_equal(shipped(model, x, precision=precision)(x), want)
    assert kernels == compiled


@pytest.mark.slow_when(precision=["int8"])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_loader_proves_every_index(path, precision):
    free = {"x": ("batch", None, None, None)}
    axloom.export(Mixed(), torch.randn(2, 3, 6, 6), path=path, dynamic=free, precision=precision)
    source = ModelFile(path)
    for variant in source.interface.variants:
        graph = source.decoded(variant.graph, variant.example, variant.form).graph
        assert not any(map(can_raise, graph.nodes))


def test_packed_weights_go_with_their_model(shipped):
    weight = rounded_models.waves(256, 512, step=1)
    model = shipped(lambda x: x @ weight, x := np.ones((8, 256), np.float32))
    model(x)
    (memory,) = (weakref.ref(array.base) for array in model._source.weights.packed.values())
    del model
    gc.collect()
    assert memory() is None


def test_rounding_the_weights_leaves_no_arena_behind(monkeypatch):
    def reserve(workspace, *sizes):
        workspaces.append(workspace)
        return original(workspace, *sizes)

    workspaces, original = [], Workspace.reserve
    monkeypatch.setattr(Workspace, "reserve", reserve)
    model = torch.compile(nn.Linear(64, 64), backend="axloom", options={"precision": "int8"})
    model(torch.ones(8, 64))
    assert [workspace.arena_bytes > 0 for workspace in workspaces] == [False, True]


def test_a_computed_weight_is_rounded_and_its_sources_are_left_out(shipped, path):
    gain = np.linspace(1, 2, 96, dtype=np.float32)
    up = rounded_models.UP.astype(np.float16)

    def model(x):
        return axloom.barrier(x @ (gain * up)) + 1

    assert error(shipped(model, rows(8), precision="int8")(rows(8)), model(rows(8))) < 0.02
    assert set(opened(path)[1]) == {"up.int8", "up.scales", "up.balance"}


@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_a_weight_that_is_not_finite_stays_visible(shipped, precision):
    weight = rounded_models.UP.copy()
    weight[3, 1], weight[5, 2], weight[:, 4] = np.nan, np.inf, 0
    got = shipped(lambda x: x @ weight, rows(8), precision=precision)(rows(8))
    assert np.flatnonzero(~np.isfinite(got).all(0)).tolist() == [1, 2] and not got[:, 4].any()


def test_a_model_with_no_layers_is_exported_as_it_is(shipped):
    model = shipped(lambda x: x * 2, np.ones(3), precision="int8")
    assert model(np.ones(3)).tolist() == [2, 2, 2]
    assert "no layer has a frozen weight" in str(axloom.explain(model, np.ones(3)))
