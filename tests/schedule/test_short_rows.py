from dataclasses import replace

import numpy as np
import pytest

import axloom
from axloom.compiler.schedule.automatic import streaming


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("colours", [2, 3])
def test_vectors_run_on_across_short_rows(colours, dtype, monkeypatch):
    used, schedule = [], streaming.schedule_short_rows
    monkeypatch.setattr(streaming, "schedule_short_rows", lambda *a: used.append(1) or schedule(*a))

    def normalised(image, mean, scale):
        return (image - mean) * scale

    random, jitted = np.random.default_rng(0), axloom.jit(normalised, strict=True)
    mean, scale = random.random((2, colours), np.float32)
    for height in (37, 41, 2, 300):  # From the second on, it is symbolic.
        image = (random.random((height, 53, colours)) * 255).astype(dtype)
        np.testing.assert_array_equal(jitted(image, mean, scale), normalised(image, mean, scale))
    assert used or colours >= axloom.pipeline.host_target(1).lanes(np.dtype(dtype).itemsize)


@pytest.mark.parametrize("vector_bytes", [32, 64])
@pytest.mark.parametrize("rows", [9, 17])
def test_the_one_row_after_whole_vectors_is_read_in_full(monkeypatch, vector_bytes, rows):
    def positions(x):
        found = x.argmax(axis=-1)
        sums = found[:, :, :-2].astype(np.float32) + found[:, :, 1:-1].astype(np.float32)
        return found, sums @ np.swapaxes(sums, -1, -2)

    target = replace(axloom.pipeline.host_target(1), vector_bytes=vector_bytes)
    monkeypatch.setattr(axloom.pipeline, "host_target", lambda cores: target)
    x = np.broadcast_to(np.arange(4.0), (2, 2, rows, 4)).copy()
    assert (axloom.jit(positions, strict=True)(x)[0] == 3).all()
