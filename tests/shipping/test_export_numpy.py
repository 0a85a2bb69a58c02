import collections
import copy
import dataclasses
import io
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import axloom
from axloom.errors import ArgumentError, ExportError, ModelFileError
from axloom.runtime.cache import cache_entries
from axloom.runtime.cpu.machines import host_target
from axloom.shipping import container, planning, vocabulary

WEIGHT = np.sin(np.arange(32 * 48, dtype=np.float32)).reshape(32, 48)
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Summary:
    total: np.ndarray
    label: str


def layer(x, mask, scale=2):
    return np.tanh(x @ WEIGHT) * mask[:, None] * scale


def layer_arguments(n):
    return np.cos(np.arange(n * 32, dtype=np.float32)).reshape(n, 32), np.arange(n) % 3 != 1


@pytest.fixture(scope="module")
def layer_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("layer") / "layer.axloom"
    dynamic = {"x": ("n", None), "mask": ("n",)}
    axloom.export(layer, *layer_arguments(8), path=path, dynamic=dynamic, kwargs={"scale": 3})
    return path


def assert_like_layer(model, n):
    x, mask = layer_arguments(n)
    got = model(np.asfortranarray(x), mask=mask)
    np.testing.assert_allclose(got, layer(x, mask, 3), atol=1e-4, strict=True)


def test_any_size_from_many_threads_with_one_copy_of_the_packed_weight(layer_file):
    model = pickle.loads(pickle.dumps(axloom.load(layer_file)))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: assert_like_layer(model, n), [1, 2, 8, 13, 3000, 2900] * 2))
    assert sum(len(plans.runners) for plans in model._plans) == 3
    assert len(model._source.weights.packed) == 1


def test_a_model_remembers_a_bounded_number_of_plans(layer_file, monkeypatch):
    monkeypatch.setattr("axloom.shipping.model.REMEMBERED_SIZES", 1)
    monkeypatch.setattr("axloom.shipping.plans.REMEMBERED_SIZES", 1)
    model = axloom.load(layer_file)
    for n in (8, 1, 3000, 8):
        assert_like_layer(model, n)
        assert max(len(plans.runners) for plans in model._plans) == 1


def test_a_forgotten_plan_leaves_no_steps_for_one_made_for_other_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("axloom.shipping.model.REMEMBERED_SIZES", 1)
    monkeypatch.setattr("axloom.shipping.plans.REMEMBERED_SIZES", 1)
    weight, x = np.sign(np.resize(WEIGHT, (64, 256))), np.ones((512, 64), np.float32)

    def several(x):
        return (x @ weight).sum(0), x.cumsum(0), x * 2, (x @ weight).max(1)

    axloom.export(several, x, path=tmp_path / "m.axloom")
    model = axloom.load(tmp_path / "m.axloom")
    for cores in (1, 64):
        monkeypatch.setattr("axloom.shipping.plans.host_target", lambda _, n=cores: host_target(n))
        model._prepared.clear()  # As calls of many other shapes would.
        np.testing.assert_equal(model(x), several(x))


def test_the_weights_are_read_only_and_safetensors_reads_them(layer_file):
    (weight,) = container.read(layer_file).weights.values()
    assert not weight.array.flags.writeable
    np.testing.assert_array_equal(safetensors.numpy.load_file(layer_file)["WEIGHT"], WEIGHT)


def test_a_warm_start_imports_neither_pytorch_nor_the_compiler(layer_file):
    assert_like_layer(axloom.load(layer_file), 8)
    script = (
        "import sys, axloom, numpy as np\n"
        "y = axloom.load(sys.argv[1])(np.ones((5, 32), 'f'), np.ones(5, bool))\n"
        "print(y[4, 7], {'torch', 'axloom.pipeline', 'axloom.shipping.decoding'} & {*sys.modules})"
    )
    command = [sys.executable, "-c", script, layer_file]
    subprocess.run(command, check=True, capture_output=True)  # Its thread count may differ.
    value, imported = subprocess.check_output(command, text=True).split()
    assert imported == "set()"
    assert float(value) == pytest.approx(np.tanh(WEIGHT[:, 7].sum()) * 3, abs=1e-4)


def test_a_cached_plan_needs_no_other_entry_and_a_damaged_one_is_made_again(
    shipped, tmp_path, monkeypatch
):
    monkeypatch.setenv("AXLOOM_CACHE_DIR", str(tmp_path / "cache"))
    plans, compile_decoded, x = [], planning.compile_decoded, np.ones(3)
    monkeypatch.setattr(
        planning, "compile_decoded", lambda *a: plans.append(1) or compile_decoded(*a)
    )
    for expected, is_damaged in [(1, False), (1, False), (2, True)]:
        for entry in cache_entries():
            if b"EntryPoint" not in (contents := entry.read_bytes()):
                entry.unlink()
            elif is_damaged:
                entry.write_bytes(contents[:-9])
        assert shipped(lambda x: x * 7.25, x)(x)[0] == 7.25
        assert len(plans) == expected


X, MASK = layer_arguments(4)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, r"'mask' is missing; the model takes \(x: float32\[n, 32\], mask: bool\[n\]\)"),
        ((X,), {"masks": MASK}, "no argument 'masks'"),
        ((X, MASK), {"x": X}, "'x' was given twice"),
        ((X, MASK, 3, 4), {}, "4 positional arguments were given, for at most 3"),
        ((X, MASK, 2), {}, "scale is 2, but was fixed at 3"),
        ((X.astype("d"), MASK), {}, r"x is float64, but the model takes float32\[n, 32\]"),
        ((X.astype(">f"), MASK), {}, "x is >f4"),
        ((X[:, :31], MASK), {}, r"x has shape \(4, 31\).*axis 1 must be 32"),
        ((X[0], MASK), {}, r"x has shape \(32,\)"),
        ((X, MASK[:3]), {}, r"mask has shape \(3,\).*n is 4 in axis 0 of x"),
        ((X[:0], MASK[:0]), {}, "n=0, but the model needs n >= 1$"),
        ((X.tolist(), MASK), {}, "x is a list of 4"),
        ((np.ma.array(X), MASK), {}, "x is a MaskedArray"),
    ],
)
def test_a_wrong_call_says_what_was_expected(layer_file, args, kwargs, message):
    with pytest.raises(ArgumentError, match=message):
        axloom.load(layer_file)(*args, **kwargs)


def stacked(columns):
    return np.stack(list(columns.values()))


def test_keys_must_keep_their_order_only_if_the_code_depends_on_it(shipped):
    given = {"a": WEIGHT[0], "b": WEIGHT[1], "c": WEIGHT[2]}
    swapped = dict(reversed(given.items()))
    by_key = shipped(lambda d: (d["a"] - d["c"]) * WEIGHT, given)
    np.testing.assert_array_equal(by_key(swapped), (WEIGHT[0] - WEIGHT[2]) * WEIGHT)
    nested = shipped(lambda rows: stacked(rows[0])[1], [given])
    np.testing.assert_array_equal(nested([given]), WEIGHT[1])
    with pytest.raises(ArgumentError, match=r"keys of rows.0 must come in the order \['a', 'b'"):
        nested([swapped])
    by_keyword = shipped(lambda **columns: stacked(columns), kwargs=given)
    np.testing.assert_array_equal(by_keyword(**given), WEIGHT[:3])
    with pytest.raises(ArgumentError, match="keywords must come in the order"):
        by_keyword(**swapped)


@pytest.mark.parametrize(("function", "version"), [(lambda d: d["b"] * 2, "1"), (stacked, "2")])
def test_a_file_has_the_earliest_version_that_can_hold_it(tmp_path, function, version):
    axloom.export(function, {"a": WEIGHT[0], "b": WEIGHT[1]}, path=tmp_path / "model")
    with safetensors.safe_open(tmp_path / "model", "numpy") as file:
        assert file.metadata()["axloom.version"] == version


def test_structures_are_kept(shipped):
    def f(batch, *rest, bounds):
        x = batch["x"].clip(bounds.low, bounds.high)
        return [Pair(x, rest[0]), {"none": None, "inf": np.inf}, Summary(x.sum(), "all"), np.eye(2)]

    x, bounds = np.arange(4.0), Pair(np.float64(1), 2.0)
    model = shipped(f, {"x": x}, x, kwargs={"bounds": bounds}, dynamic={"batch.x": ("n",)})
    pair, constants, summary, eye = model({"x": np.arange(3.0)}, x + 1, bounds=(np.array(0.5), 2.0))
    assert (pair.low.tolist(), pair.high.tolist()) == ([0.5, 1, 2], [1, 2, 3, 4])
    assert constants == {"none": None, "inf": np.inf} and eye.tolist() == [[1, 0], [0, 1]]
    assert (summary.total, summary["label"], summary[0]) == (3.5, "all", 3.5)
    with pytest.raises(ArgumentError, match=r"batch must have the keys \['x'\], not \['y'\]"):
        model({"y": x}, x, bounds=bounds)


@axloom.kernel
def differences(x):
    return axloom.compute(len(x) - 1, lambda i: x[i + 1] - x[i])


@pytest.mark.parametrize(
    ("function", "good", "refused"),
    [
        (lambda x: x * 2 if len(x) > 4 else x, 9, 4),
        (lambda x: x[: len(x) // 2] / len(x) if len(x) % 2 == 0 else x, 10, 7),
        (lambda x: x * np.arange(len(x)), 9, 0),
        (lambda x: -x if len(x) < 8 else x, 7, 8),
        (lambda x: -x if len(x) <= 8 else x, 8, 9),
        (lambda x: -x if len(x) >= 5 else x, 5, 4),
        (lambda x: -x if len(x) != 4 else x, 3, 4),
        (lambda x: x[: abs(len(x) - 8)], 11, 3),
        (lambda x: np.cumsum(x + WEIGHT[0, : len(x)]), 48, 49),
        (lambda x: axloom.barrier(differences(x)) + differences(x * x), 9, 0),
    ],
)
def test_what_the_trace_assumed_of_a_size_is_checked(shipped, function, good, refused):
    model, x = shipped(function, np.ones(6), dynamic={"x": ("n",)}), np.arange(good) ** 2.0
    np.testing.assert_allclose(model(x), function(x), strict=True)
    with pytest.raises(ArgumentError, match=f"n={refused}"):
        model(np.ones(refused))


def unwraps(x):
    return np.unwrap(x)


def writes(x):
    x += 1


@pytest.mark.parametrize(
    ("function", "dynamic", "message"),
    [
        (unwraps, None, r"unwrap cannot be exported.*\n.*_numpy.py:\d+  return np.unwrap"),
        (lambda x: x if x.sum() else -x, None, "cannot be exported"),
        (lambda x: x.reshape(3), None, r"cannot reshape.*\n.*_numpy.py:\d+"),
        (writes, None, "writes to an argument"),
        (lambda x: {x.dtype}, None, "result is a set"),
        (lambda x, y: x, None, "missing a required argument: 'y'"),
        (lambda x: x, {"y": ("n",)}, "dynamic names 'y', but the arrays are x"),
        (lambda x: x, {"x": ("n", None)}, "x has rank 1, but dynamic gives"),
        (lambda x: x, {"x": {1: "n"}}, "axis 1 for x"),
        (lambda x: x, {"x": "n"}, "name its free axes"),
        (lambda x: x, True, "dynamic maps arguments"),
        (lambda x: sum(x), {"x": ("n",)}, "the size 'n' cannot be free"),
        (lambda x: len(x), {"x": ("n",)}, "result is a free size"),
        (lambda x: x * len(x) ** 0.5, {"x": ("n",)}, "Python computes from a free size"),
        (lambda x: x * np.hanning(len(x)), {"x": ("n",)}, "Python computes from a free size"),
        (lambda x: x[: int(len(x) * 0.6)], {"x": ("n",)}, "a file cannot say when"),
        (lambda x: x * len(str(len(x) / 2)), {"x": ("n",)}, "a file cannot say when"),
        (lambda x: x if len(x) / 2 > 1 else -x, {"x": ("n",)}, "a file cannot say when"),
    ],
)
def test_a_refusal_leaves_the_earlier_file_whole(shipped, tmp_path, function, dynamic, message):
    (path := tmp_path / "model.axloom").write_bytes(b"earlier")
    with pytest.raises(ExportError, match=message):
        shipped(function, np.ones(4), dynamic=dynamic)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"


def test_a_failed_write_leaves_the_earlier_file_whole(shipped, tmp_path, monkeypatch):
    x = np.ones(32, np.float32)
    model, path = shipped(lambda x: x @ WEIGHT, x), tmp_path / "model.axloom"
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError("no space left")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(os, "fsync", full_disk)
        shipped(lambda x: x, x)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before
    path.chmod(0o640)
    shipped(lambda x: x, x)
    assert path.stat().st_mode & 0o777 == 0o640
    np.testing.assert_allclose(model(x), x @ WEIGHT, atol=1e-4)


@pytest.fixture
def two_files(tmp_path):
    """Of models that add `WEIGHT` and subtract it."""
    paths = tmp_path / "a.axloom", tmp_path / "b.axloom"
    for path, weight in zip(paths, (WEIGHT, -WEIGHT)):
        axloom.export(lambda x, weight=weight: x + weight, WEIGHT[0], path=path)
    return paths


CHANGES = {
    "copied over": lambda path, other: path.write_bytes(other.read_bytes()),
    "emptied": lambda path, other: path.write_bytes(b""),
    "cut short": lambda path, other: os.truncate(path, path.stat().st_size - 5000),
    "renamed over": lambda path, other: other.replace(path),
    "deleted": lambda path, other: path.unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_loaded_model_does_not_depend_on_its_file(two_files, change):
    x, (used, unused) = WEIGHT[1], (axloom.load(two_files[0]) for _ in range(2))
    used(x)
    CHANGES[change](*two_files)
    for model in (used, unused, copy.deepcopy(used), pickle.loads(pickle.dumps(used))):
        np.testing.assert_array_equal(model(x), x + WEIGHT)
    assert len(axloom.explain(used, x, profile=True).kernels) == 1


def test_a_pickled_path_must_still_hold_the_same_model(two_files):
    pickled = pickle.dumps(axloom.load(two_files[0]))
    assert len(pickled) < WEIGHT.nbytes
    CHANGES["copied over"](*two_files)
    with pytest.raises(ModelFileError, match="another model than the one that was pickled"):
        pickle.loads(pickled)


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_during_loading_loads_whole_or_is_refused(
    two_files, monkeypatch, change
):
    class ChangedAfterItsHeader(io.FileIO):
        def readinto(self, memory):
            CHANGES[change](*two_files)
            return super().readinto(memory)

    monkeypatch.setattr(container, "_opened", ChangedAfterItsHeader)
    if change in ("renamed over", "deleted"):
        np.testing.assert_array_equal(axloom.load(two_files[0])(WEIGHT[1]), WEIGHT[1] + WEIGHT)
    else:
        with pytest.raises(ModelFileError, match="damaged"):
            axloom.load(two_files[0])


def test_the_example_s_own_sizes_of_one_are_served(shipped):
    x = np.ones((1,) * 5)
    assert shipped(lambda x: x + 1, x, dynamic={"x": tuple("abcde")})(x).item() == 2
    with pytest.raises(ExportError, match="unwrap cannot be exported"):
        shipped(lambda x: x if len(x) > 1 else np.unwrap(x), np.ones(1), dynamic={"x": ("n",)})


@dataclasses.dataclass
class Doubled:
    values: np.ndarray

    def __post_init__(self):
        self.values = self.values * 2
        self.next = self.values + 1


def test_a_dataclass_is_taken_as_it_stands_and_results_can_be_pickled(shipped):
    model = shipped(lambda d: (Doubled(d.next), Pair(d.values, 0)), Doubled(np.zeros(2)))
    made, pair = pickle.loads(pickle.dumps(model(Doubled(np.array([1.0, 2.0])))))
    assert (made.values.tolist(), made[1].tolist(), pair.low.tolist()) == ([6, 10], [7, 11], [2, 4])


def test_the_format_has_a_name_for_everything_in_the_ir():
    from axloom.ir import combiners, dtype, primitives

    assert {*vocabulary.FUNCTION_NAMES} == {*primitives.PRIMITIVES}
    assert {*vocabulary.DTYPE_NAMES} == {*dtype.DType} - {dtype.DType.OPAQUE}
    known = {each for each in vars(combiners).values() if isinstance(each, combiners.Combiner)}
    assert {*vocabulary.COMBINER_NAMES} == known
