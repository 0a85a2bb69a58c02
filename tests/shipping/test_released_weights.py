"""A packed weight is held once, and the model still needs nothing from its file."""

import io
import pickle
import weakref
import zlib

import numpy as np
import pytest
from rounded_models import waves

import axloom
from axloom import costs
from axloom.options import PRECISIONS
from axloom.runtime.cpu.machines import FAMILIES
from axloom.shipping import container
from axloom.shipping.source import ModelFile

TABLE, UP, DOWN = waves(1401, 200, step=0.3), waves(200, 330, step=0.7), waves(200, 330, step=1.3)
IDS = np.arange(1000, 0, -77)


def tied(ids):
    """No size is a multiple of a panel or of a block."""
    return np.tanh(TABLE[ids] @ UP @ DOWN.T) @ TABLE.T


def large(weights):
    return {name: weight.array for name, weight in weights.items() if weight.array.nbytes > 30000}


@pytest.mark.slow_when(precision=["bfloat16", "int8"])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_weights_go_once_packed_and_come_back_bit_for_bit(tmp_path, precision):
    axloom.export(tied, IDS, path=(path := tmp_path / "m.axloom"), precision=precision)
    model, stored = axloom.load(path), path.read_bytes()
    given = [weakref.ref(array) for array in large(model._source.weights).values()]
    path.write_bytes(bytes(len(stored)))
    answer = model(IDS)
    assert len(given) == 3 and not any(each() is not None for each in given)
    assert zlib.crc32(container.to_bytes(model._source.contents)) == zlib.crc32(stored)
    assert np.array_equal(pickle.loads(pickle.dumps(model))(IDS), answer)
    assert axloom.explain(model, IDS).kernels
    assert np.array_equal(model(IDS), answer)


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
@pytest.mark.parametrize("first", [0, 1])
def test_narrow_elements_are_moved_as_words_only_where_they_lie_in_words(dtype, first):
    size = 4 // np.dtype(dtype).itemsize

    def panels(w):
        part = np.pad(w[:, first : first + 20 * size], ((0, 27), (0, 0)))
        return np.ascontiguousarray(part.reshape(2, 32, 20, size).transpose(0, 2, 1, 3))

    w = (np.arange(37 * 21 * size).reshape(37, -1) % 251).astype(dtype)
    assert np.array_equal(axloom.jit(panels)(w), panels(w))


def test_a_later_plan_reads_a_weight_that_has_gone(tmp_path):
    def model(x):
        return x @ UP if x.shape[0] > 1 else x[0, :, None] * UP

    x, path = waves(9, 200, step=2), tmp_path / "m.axloom"
    axloom.export(model, x, path=path, dynamic={"x": ("rows", None)})
    loaded = axloom.load(path)
    path.unlink()
    (weight,) = map(weakref.ref, large(loaded._source.weights).values())
    for rows in (9, 1, 9):
        np.testing.assert_allclose(loaded(x[:rows]), model(x[:rows]), atol=1e-4)
        assert weight() is None


def test_one_nest_may_compute_constants_that_are_packed_apart(tmp_path, monkeypatch):
    def model(ids):
        first = np.exp(UP)
        return first[ids] + (first * DOWN)[ids]

    monkeypatch.setattr(costs, "PACKED_TOGETHER_BYTES", 1)
    axloom.export(model, ids := np.array([3, 1]), path=tmp_path / "m.axloom")
    np.testing.assert_allclose(axloom.load(tmp_path / "m.axloom")(ids), model(ids), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_cpu_can_unpack_its_panels(tmp_path, family, precision):
    axloom.export(tied, IDS, path=(path := tmp_path / "m.axloom"), precision=precision)
    source = ModelFile(path, container.read_from(io.BytesIO(path.read_bytes())))
    compiled = source.compiled(0, {}, source.interface.variants[0].form, FAMILIES[family])
    invertible = {
        m.weights[0] for m in compiled.meanings.values() if m.formula in compiled.inverses
    }
    assert invertible >= large(source.weights).keys()
