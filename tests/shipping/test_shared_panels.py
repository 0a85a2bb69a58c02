"""A loaded model keeps one packed copy of each large weight, whatever the number of rows."""

import numpy as np
import pytest
from rounded_models import error, waves

import axloom
from axloom.ir.expr import example_bytes
from axloom.options import PRECISIONS
from axloom.runtime.cpu.machines import host_target
from axloom.shipping.source import ModelFile

MOST_ERROR = {"float32": 1e-5, "bfloat16": 0.01, "int8": 0.03, "int4": 0.2}
TABLE, UP, DOWN = waves(1001, 288, step=0.3), waves(288, 240, step=0.7), waves(288, 240, step=1.3)


def tied(head):
    """Only a single row is cut into heads, so the graphs split their loops differently."""

    def model(ids):
        x = TABLE[ids] @ UP
        if ids.shape[0] == 1:
            x = x.reshape(1, -1, head)
            x = (x - x.mean(-1, keepdims=True)).reshape(1, -1)
        return np.tanh(x @ DOWN.T) @ TABLE.T

    return model


@pytest.mark.slow_when(precision=["bfloat16", "int8"])
@pytest.mark.parametrize(("precision", "head"), list(zip(PRECISIONS, (48, 80, 2, 16))))
def test_a_token_and_a_prompt_read_the_same_panels(tmp_path, precision, head):
    path, model, ids = tmp_path / "m.axloom", tied(head), np.arange(1000, 0, -77)
    axloom.export(model, ids, path=path, dynamic={"ids": ("length",)}, precision=precision)
    loaded = axloom.load(path)
    for count in (1, 3, len(ids)):
        assert error(loaded(ids[:count]), model(ids[:count])) < MOST_ERROR[precision]
    source, panels = ModelFile(path), []
    for number, variant in enumerate(source.interface.variants):
        compiled = source.compiled(number, variant.example, variant.form, host_target(2))
        large = [tensor for tensor in compiled.program.call.state if example_bytes(tensor) > 8192]
        assert compiled.weights.keys().isdisjoint(large)
        panels.append({compiled.meanings[tensor] for tensor in large})
    assert len(panels[0]) == 3 and panels[0] == panels[1]
