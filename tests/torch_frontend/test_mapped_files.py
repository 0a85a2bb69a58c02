"""Tensors that overlap in a mapped file give eager's answer."""

import numpy as np
import pytest
import torch

from axloom.runtime.runner import Runner

pytestmark = pytest.mark.usefixtures("fresh_torch")


def step(a, b):
    a.add_(b.flip(0))
    return b * 2


@pytest.mark.parametrize(
    "mapped",
    [
        lambda path: torch.from_file(str(path), shared=True, size=64),
        lambda path: torch.from_numpy(np.memmap(path, np.float32)),
    ],
)
def test_two_maps_of_one_file_run_in_eager_and_of_two_files_compiled(tmp_path, monkeypatch, mapped):
    def arguments(*names):
        for name in names:
            np.arange(64, dtype=np.float32).tofile(tmp_path / name)
        return [mapped(tmp_path / name) for name in names]

    compiled, runs, run = torch.compile(step, backend="axloom"), [], Runner.__call__
    monkeypatch.setattr(Runner, "__call__", lambda *args: runs.append(args) or run(*args))
    for names in "ab", "aa":
        expected = step(*arguments(*names))
        assert torch.equal(compiled(*arguments(*names)), expected)
        assert len(runs) == 1
