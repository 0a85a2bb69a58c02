"""Pickles name modules and classes, so those in `first_release.pickle` must stay where they are."""

import pickle
from pathlib import Path

import pytest
import torch
from edited_files import VERSION_1, version_1_arguments

import axloom


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.chdir(VERSION_1.parent)  # The model was pickled as a relative path.
    return pickle.loads(Path("first_release.pickle").read_bytes())


def test_a_loaded_model_and_its_results(stored):
    ids, extra = version_1_arguments(3, 7)
    got, want = (model(ids, extra)["y"] for model in (stored["model"], axloom.load(VERSION_1)))
    assert (got == want).all()
    pair, fields = stored["results"]
    assert [pair.a[0], pair.b[0], fields.c[0]] == [2, 3, -1]


def test_a_compiled_module(stored):
    assert stored["module"](torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


def test_the_records_of_reports_and_plans(stored):
    assert stored["mesh"] == axloom.Mesh(data=2, model=4)
    assert isinstance(stored["error"], axloom.errors.ArgumentError)
    for name in ("kernels", "boundaries", "fallbacks", "collectives"):
        assert "model.py" in repr(stored[name][0])  # This reads every field.
