import pytest

import axloom


@pytest.fixture
def shipped(tmp_path):
    def export_and_load(model, *args, **settings):
        axloom.export(model, *args, path=tmp_path / "model.axloom", **settings)
        return axloom.load(tmp_path / "model.axloom")

    return export_and_load
