"""A NumPy model with layers to round. Run it to print a digest of its file in each precision."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np

import axloom
from axloom.options import PRECISIONS

VERSION_2 = Path(__file__).with_name("version_2.axloom")
"""`layers` in int4, with free rows. It has a layer in each precision but bfloat16."""


def waves(*shape, step):
    return (np.sin(np.arange(np.prod(shape)) ** 2 * step).reshape(shape) / 6).astype(np.float32)


UP, DOWN, HEAD = waves(64, 96, step=0.7), waves(32, 96, step=1.3).T, waves(64, 3, step=2.1)


def layers(x):
    return np.tanh(x @ UP) @ DOWN, x @ HEAD


def rows(count):
    return waves(count, 64, step=0.37) * 6


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def digests():
    with tempfile.TemporaryDirectory() as folder:
        for precision in PRECISIONS:
            path, free = Path(folder, precision), {"x": ("rows", None)}
            axloom.export(layers, rows(8), path=path, dynamic=free, precision=precision)
            yield hashlib.sha256(path.read_bytes()).hexdigest()


if __name__ == "__main__":
    print(*digests())
