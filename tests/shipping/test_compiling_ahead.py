"""After `load(..., sizes=...)`, no call within the sizes compiles or packs."""

import pickle

import numpy as np
import pytest
from edited_files import handwritten
from plans_made import plans_made
from rounded_models import waves

import axloom
from axloom.errors import ArgumentError, LimitError

WEIGHT, TABLE = waves(32, 64, step=0.7), waves(600, 32, step=0.3)


def pooled(x):
    return np.tanh((x + TABLE[: x.shape[1]]) @ WEIGHT).mean(1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path, free = tmp_path_factory.mktemp("ahead") / "m.axloom", {"x": ("batch", "length", None)}
    axloom.export(pooled, np.ones((2, 3, 32), np.float32), path=path, dynamic=free)
    return path


def test_no_call_within_the_sizes_compiles(path):
    with plans_made() as made:
        model = axloom.load(path, sizes={"batch": 40, "length": range(2, 513)})
    assert 3 <= len(made) <= 6
    with plans_made() as made:
        for batch in (1, 2, 3, 9, 17, 40):
            for length in (2, 3, 31, 100, 257, 512):
                x = waves(batch * length, 32, step=1.1).reshape(batch, length, 32)
                np.testing.assert_allclose(model(x), pooled(x), atol=1e-4)
        assert not made
        model(x[:, :1])
        assert len(made) == 1


def test_a_pickle_keeps_the_sizes(path):
    model = pickle.loads(pickle.dumps(axloom.load(path, sizes={"batch": 1, "length": range(4, 9)})))
    with plans_made() as made:
        model(np.ones((1, 8, 32), np.float32))
    assert not made


def test_a_model_of_fixed_sizes(tmp_path):
    axloom.export(lambda x: x @ WEIGHT, x := TABLE[:8], path=(path := tmp_path / "m.axloom"))
    model = axloom.load(path, sizes={})
    with plans_made() as made:
        np.testing.assert_allclose(model(x), x @ WEIGHT, atol=1e-4)
    assert not made
    with pytest.raises(ArgumentError, match="no size 'batch': all its sizes are fixed"):
        axloom.load(path, sizes={"batch": 1})


def test_sizes_that_one_proof_does_not_cover_get_their_own_plan(tmp_path):
    """At the example's size of 4 the read is proved, by assuming that n <= 6."""
    at = ["min", "#0", ["add", 99, ["mul", -7, "n"]]]
    read = {"op": "map", "shape": ["n"], "steps": [["read", "w", [at]]], "values": [0]}
    path = handwritten(tmp_path / "m", [read], w=np.arange(9, dtype=np.float32))
    model = axloom.load(path, sizes={"n": range(2, 15, 12)})
    with plans_made() as made:
        assert model(np.ones(2, np.float32)).tolist() == [0, 1]
        assert model(np.ones(14, np.float32)).tolist() == [0] + [1] * 13
    assert not made


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"batch": 2, "lenght": 3}, "no size 'lenght': its sizes are batch, length"),
        ({"batch": 2}, "must give the greatest 'length'"),
        ({"batch": 2, "length": 601}, "length=601, but the model needs length <= 600"),
        ({"batch": 0, "length": 3}, "'batch' takes a positive integer or a range of them, not 0"),
        ({"batch": range(8), "length": 3}, r"not range\(0, 8\)"),
        ({"batch": 2.0, "length": 3}, "not 2.0"),
        ({"batch": True, "length": 3}, "not True"),
        ({"batch": 10**30, "length": 3}, "needs batch <= "),
        ([2, 3], "sizes takes a dict"),
    ],
)
def test_sizes_that_are_refused(path, sizes, message):
    with plans_made() as made, pytest.raises(ArgumentError, match=message):
        axloom.load(path, sizes=sizes)
    assert not made


def test_the_limits_hold_before_anything_is_compiled(path):
    with plans_made() as made, pytest.raises(LimitError, match="max_steps"):
        axloom.load(path, sizes={"batch": 2, "length": 3}, max_steps=10)
    assert not made
