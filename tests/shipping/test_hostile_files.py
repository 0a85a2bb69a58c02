import os

import fuzz_loader
import numpy as np
import pytest
import safetensors.numpy
from edited_files import VERSION_1, handwritten, opened, seal
from rounded_models import VERSION_2, rows

import axloom
from axloom.errors import ArgumentError, LimitError, ModelFileError
from axloom.ir.checks import can_raise
from axloom.ir.expr import Guard
from axloom.ir.index import Symbol, Var, evaluate, size_value, variables_of
from axloom.shipping.confinement import _loosened
from axloom.shipping.interface import Form
from axloom.shipping.source import ModelFile

X = np.arange(4, dtype=np.float32)
ZERO = ["const", "float32", 0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "edited.axloom"


def mapped(*steps, shape=("n",), **more):
    return {"op": "map", "shape": shape, "steps": steps, "values": [len(steps) - 1], **more}


def reading(index, tensor="x", **more):
    return mapped(["read", tensor, [index]], **more)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"0", "bytes of tensors"),
        (lambda data: b"\xff" * 8 + data[8:], "no safetensors file"),
        (lambda data: data.replace(b"sum", b"\xff\xff\xff", 1), "not JSON"),
        (lambda data: data.replace(b'offsets":[0,', b'offsets":[1,'), "leave a gap"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "weights: .*damaged or has been edited"),
        (lambda data: data.replace(b"sum", b"max", 1), "does not match its checksum"),
        (lambda data: data.replace(b'"F32"', b'"I32"', 1), "dtype or shape has been changed"),
        (lambda data: data.replace(b'version":"1"', b'version":"3"'), "version 3.*Upgrade axloom"),
        (lambda data: safetensors.numpy.save({"w": X}), "no model that axloom.export wrote"),
    ],
)
def test_damaged_files(path, change, message):
    path.write_bytes(change(VERSION_1.read_bytes()))
    with pytest.raises(ModelFileError, match=f"cannot load {path}: .*{message}"):
        axloom.load(path)


def test_a_pipe_is_not_waited_for(path):
    os.mkfifo(path)
    with pytest.raises(ModelFileError, match="not a regular file"):
        axloom.load(path)


def test_a_weight_that_shrank_is_noticed_though_its_checksum_is_right(path):
    parts, tensors = opened(VERSION_1)
    tensors["filters"] = tensors["filters"][:3]
    parts["weights"] = fuzz_loader.listing(tensors)
    with pytest.raises(ModelFileError, match="an index reaches 3, on an axis of 3"):
        axloom.load(seal(path, parts, tensors))


@pytest.mark.parametrize(
    ("part", "key", "value", "message"),
    [
        ("interface", "precision", "int2", "no precision 'int2'"),
        ("interface", "precision", 8, "expected a string"),
        ("interface", "precision", None, "expected a string"),
        ("graph.0", "layers", {}, "its layers: expected a list"),
        ("graph.0", "layers", [["int8", ""]], "too few"),
        ("graph.0", "layers", [["int2", "", ["mm", "a.py", 1]]], "no precision 'int2'"),
        ("graph.0", "layers", [["int8", "\x1b[2J", ["mm", "a.py", 1]]], "cannot be printed"),
        ("graph.0", "layers", [["int8", "", None]], "expected a list"),
    ],
)
def test_a_precision_that_is_refused(path, part, key, value, message):
    parts, tensors = opened(VERSION_2)
    parts[part][key] = value
    with pytest.raises(ModelFileError, match=message):
        axloom.load(seal(path, parts, tensors, "2"))


def test_a_precision_cannot_be_changed_unnoticed(path):
    path.write_bytes(VERSION_2.read_bytes().replace(b'sion\\":\\"int4', b'sion\\":\\"int8'))
    with pytest.raises(ModelFileError, match="does not match its checksum"):
        axloom.load(path)


@pytest.mark.parametrize("name", ["UP.int4", "UP.steps", "DOWN.int8", "DOWN.scales"])
def test_a_small_weight_that_shrank_is_noticed(path, name):
    parts, tensors = opened(VERSION_2)
    tensors[name] = tensors[name][:-1]
    parts["weights"] = fuzz_loader.listing(tensors)
    with pytest.raises(ModelFileError, match="an index reaches"):
        axloom.load(seal(path, parts, tensors, "2"))


def test_the_loader_rounds_no_weight_whatever_the_file_claims(path):
    x, weight = rows(8), rows(64)
    axloom.export(lambda x: x @ weight, x, path=path)
    parts, tensors = opened(path)
    parts["interface"]["precision"] = "int4"
    np.testing.assert_allclose(
        axloom.load(seal(path, parts, tensors, "2"))(x), x @ weight, atol=1e-4
    )


def powers(*exponents):
    """An index whose bound has thousands of digits."""
    index = "#0"
    for exponent in exponents:
        index = ["floordiv", ["mul", *[index] * exponent], 3]
    return index


def choices(depth):
    """Each doubles the work of a pass that takes the sides apart."""
    steps = [["read", "x", ["#0"]]]
    for k in range(depth):
        steps += [["neg", 2 * k], ["when", [["add", "#0", -1 - k]], 2 * k, 2 * k + 1]]
    return mapped(*steps)


SCATTER = {**mapped(ZERO), "op": "scatter", "over": ["n"], "update": 0}
SORT = {**mapped(["index", "#1"]), "op": "sort", "over": ["n"], "axis": 0}
SUMS = [["add", "#0", ["floordiv", "#0", k]] for k in range(2, 40)]


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (reading(["add", "#0", 1]), "an index reaches 4, on an axis of 4"),
        (reading(["add", "#0", -1]), "an index reaches -1"),
        (
            mapped(["read", "x", [["add", "#0", -1]]], ZERO, ["when", [["add", "#0", -1]], 1, 0]),
            "-1",
        ),
        ({**SCATTER, "at": [["mul", 2, "#1"]]}, "an index reaches 6"),
        ({**SCATTER, "at": ["#0"]}, "outside its loops"),
        ({**SORT, "shape": [5]}, "more keys than a row has"),
        ({**SORT, "over": ["n", "n"]}, "one loop, not 2"),
        ({**SORT, "axis": 1}, "1"),
        ({**SORT, "shape": [2**40, 1], "axis": 1, "over": [2**40]}, "too large"),
        ({**SORT, "steps": [["read", "x", ["#1"]]]}, "other keys than one or two int32 or int64"),
        ({**SORT, "values": [0, 0, 0]}, "other keys than one or two int32 or int64"),
        ({**SORT, "steps": [["index", "#0"]]}, "outside its loops"),
        (mapped(["index", ["floordiv", "#0", 0]]), "not positive"),
        (mapped(["index", ["floordiv", 7, "#0"]]), "may not be positive"),
        (mapped(["index", ["floordiv", ["mul", 2**62, "#0"], 3]]), "do not fit in 64 bits"),
        (mapped(["index", powers(16, 10, 2)], shape=[2**56]), "do not fit in 64 bits"),
        (mapped(["index", ["mul", *SUMS]]), "too complex"),
        (choices(40), "too many nested choices"),
        (mapped(ZERO, *(["neg", k] for k in range(300))), "nested too deeply"),
        (mapped(ZERO, shape=[-1]), "not positive"),
        (mapped(ZERO, shape=[2**40, 2**40]), "too large"),
        (mapped(ZERO, ["system", 0]), "no step with 1 operands named 'system'"),
        (mapped(ZERO, ["const", "int8", 1], ["add", 0, 1]), "one dtype"),
        (mapped(["neg", 0]), "not an earlier step"),
        (mapped(["read", "x", []]), "has 1 axes, not 0"),
        (reading("#0", tensor=0), "not yet computed"),
        (reading("#0", strides=[2]), "'strides' is not a known key"),
        (reading("#0", source=["\x1b[2J", "a.py", 1]), "cannot be printed"),
    ],
)
def test_operations_that_are_refused(path, operation, message):
    with pytest.raises(ModelFileError, match=message):
        axloom.load(handwritten(path, [operation]))


def test_a_condition_cannot_divide_by_zero(path):
    parts, tensors = opened(handwritten(path, [reading("#0")]))
    variant = parts["interface"]["variants"][0]
    variant["conditions"] = [[">=", ["floordiv", 9, ["add", "n", -3]]]]
    with pytest.raises(ArgumentError, match="n=3, but the model needs n >= 4"):
        axloom.load(seal(path, parts, tensors))(X[:3])
    variant["conditions"] = [[">=", ["floordiv", "n", 0]]]
    with pytest.raises(ModelFileError, match="a divisor is not positive"):
        axloom.load(seal(path, parts, tensors))


def test_a_bound_that_holds_only_for_some_sizes_is_checked_at_each_call(path):
    model = axloom.load(handwritten(path, [reading("#0", "w")], w=np.arange(6, dtype=np.float32)))
    assert model(np.ones(6, np.float32)).tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(ArgumentError, match=r"n=7: .*an index reaches 6"):
        model(np.ones(7, np.float32))


def test_an_index_that_cannot_be_proved_is_checked_as_it_runs(path):
    squares = reading(["mul", "#0", "#0"], "w")
    model = axloom.load(handwritten(path, [squares], w=np.arange(10, dtype=np.float32)))
    assert model(X).tolist() == [0, 1, 4, 9]
    with pytest.raises(IndexError):
        model(np.ones(5, np.float32))


def test_an_index_that_repeats_is_proved_by_trying_one_period(path):
    terms = (-8, 64), (-4, 16), (4, 32), (1, 4)
    index = ["add", *(["mul", factor, ["floordiv", "#0", divisor]] for factor, divisor in terms)]
    handwritten(path, [reading(index, "w")], w=np.ones(8, np.float32))
    decoded = ModelFile(path).decoded(0, {"n": 1000}, Form(("n",)))
    assert not any(map(can_raise, decoded.graph.nodes)) and decoded.conditions.hold_at((10**6,))


@pytest.mark.parametrize("seed", range(40))
def test_a_loosened_index_takes_every_value_of_the_index(seed):
    def number(low, high):
        return int(rng.integers(low, high))

    def values(index):
        loops = sorted(variables_of(index) | {i, j}, key=lambda loop: loop.serial)
        points = dict(zip(loops, np.ix_(*(range(size_value(v.extent, {n: 37})) for v in loops))))
        reached, is_read = np.broadcast_arrays(
            evaluate(index, ({n: 37} | points).get), points[j] >= 2
        )
        return set(reached[is_read].tolist())

    rng, n = np.random.default_rng(seed), Symbol("n", 3)
    i, j = Var("i", 2 * n), Var("j", 6)
    parts = (number(0, 3) * i + number(0, 3) * j + number(0, 5) for _ in range(3))
    index = sum(part // number(1, 5) * number(-4, 5) for part in parts) + number(0, 2) * n
    loose = _loosened(index, (Guard((j - 2,), True),))
    assert values(index) <= values(loose)


def test_a_lookup_is_not_trusted_about_its_extent(path):
    steps = ["read", "x", ["#0"]], ["cast", "int64", 0], ["read", "x", [["lookup", 1, 2**40]]]
    model = axloom.load(handwritten(path, [mapped(*steps)]))
    assert model(X[::-1]).tolist() == [0, 1, 2, 3]
    with pytest.raises(IndexError):
        model(X * 1000)


def test_indices_that_would_wrap_around_only_once_fused(path):
    def scrambled(tensor, factor):
        product = ["mul", factor, "#0"]
        index = ["add", product, ["mul", -1009, ["floordiv", product, 1009]]]
        return reading(index, tensor, shape=[1009])

    operations = [scrambled("w", 2**40 + 1), scrambled(0, 2**40 + 3)]
    model = axloom.load(handwritten(path, operations, w=np.arange(1009, dtype=np.float32)))
    with pytest.raises(ModelFileError, match="do not fit in 64 bits"):
        model(X)


def test_a_small_file_cannot_ask_for_much(path):
    endless = {**mapped(ZERO), "op": "reduce", "over": [2**50], "combine": "sum"}
    with pytest.raises(LimitError, match="max_steps"):
        axloom.load(handwritten(path, [endless]))(X)
    with pytest.raises(LimitError, match="bytes for its results"):
        axloom.load(handwritten(path, [mapped(["const", "float64", 0], shape=[2**28])]))(X)


def test_the_limits_can_be_set(path):
    wide = mapped(["read", "x", ["#0"]], ["exp", 0], shape=["n", 1000], barrier=True)
    handwritten(path, [wide, mapped(["read", 0, ["#0", 7]])])
    np.testing.assert_allclose(axloom.load(path, max_bytes=10**5)(X), np.exp(X), rtol=1e-6)
    with pytest.raises(LimitError, match="bytes for intermediate values, and the limit is 1,000"):
        axloom.load(path, max_bytes=1000)(X)
    with pytest.raises(LimitError, match="steps, and the limit is 1,000"):
        axloom.load(path, max_steps=1000)(X)
    with pytest.raises(ValueError, match="max_bytes takes a positive integer"):
        axloom.load(path, max_bytes=0)


def test_random_mutations(tmp_path):
    files = fuzz_loader.originals(tmp_path)
    outcomes = {fuzz_loader.check(seed, files, tmp_path) for seed in range(40)}
    assert {"resealed, ran correctly", "resealed, refused at loading"} <= outcomes


def test_a_sort_never_takes_more_keys_than_a_call_gives(path):
    steps = [["read", "x", ["#1"]], ["cast", "int32", 0], ["neg", 1]]
    loaded = axloom.load(
        handwritten(path, [{**SORT, "shape": [3], "steps": steps, "values": [2, 1]}])
    )
    assert loaded(X).tolist() == [-3, -2, -1]
    with pytest.raises((ArgumentError, ModelFileError)):
        loaded(X[:2])
