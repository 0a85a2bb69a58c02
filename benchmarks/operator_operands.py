"""What the cases of operator_suite.py compute on: sizes drawn from a seed, and arrays by name."""

import functools
import math
import random

import numpy as np

SIZES = {"small": (20_000, 60_000), "large": (500_000, 2_000_000)}
"""The range of the number of elements in a case's main operand."""

CHANNELS_LAST = {"image": (0, 2, 3, 1), "volume": (0, 2, 3, 4, 1)}
"""Half of the draws lay these out with their axes in this order."""
CONSTANTS = {"mean", "variance", "chances", "signs", "a_bf16", "scales", "affine"}
"""The floats that take no gradient."""
BFLOAT16 = {"a_bf16", "tokens", "experts", "scales", "affine"}

_OPERANDS = {
    "x y": "normal(rows, cols)",
    "p chances": "uniform(0.05, 0.95, rows, cols)",
    "big": "uniform(1.05, 10, rows, cols)",
    "near_one": "uniform(0.99, 1.01, rows, cols)",
    # Where ties may go either way, so may their gradients.
    "distinct": "np.round(64 * normal(rows, cols)) + np.arange(cols) / cols",
    "signs": "np.sign(normal(rows, cols))",
    "i j": "below(1000, rows, cols) + 1",
    "shifts": "below(8, rows, cols)",
    "pixels": "below(256, rows, cols).astype(np.uint8)",
    "mask other_mask": "normal(rows, cols) > 0",
    "row other_row": "normal(cols)",
    "column": "normal(rows, 1)",
    "flat": "normal(rows * cols)",
    "even": "normal(rows, cols // 2 * 2)",
    "pairs": "normal(rows, cols // 2, 2)",
    "triples": "normal(rows * cols // 3, 3)",
    "square": "normal(side, side)",
    # Positions.
    "picks": "below(rows, rows)",
    "order": "generator.permutation(rows)",
    "labels": "below(cols, rows)",
    "spots": "below(cols, rows, cols)",
    "shuffles": "(generator.permutation(cols) + below(cols, rows, 1)) % cols",
    "places": "generator.permutation(rows * cols)",
    "offsets": "np.arange(0, rows, 8)",
    # Factors of products.
    "a": "normal(m, k)",
    "b": "normal(k, n)",
    "weight": "normal(n, k)",
    "tall": "normal(m)",
    "deep": "normal(k)",
    "wide": "normal(n)",
    "stack": "normal(16, m // 4, k // 4)",
    "other_stack": "normal(16, k // 4, n // 4)",
    "tokens": "normal(m, 32 * (k // 32))",
    "experts": "normal(8, 32 * (n // 32), 32 * (k // 32))",
    "group_ends": "np.bincount(below(8, m), minlength=8).cumsum().astype(np.int32)",
    "a_int8": "below(256, m, 32 * (k // 32)).astype(np.int8)",
    "a_bf16": "normal(m // 16, 32 * (k // 32))",
    "weight_int8": "below(256, 32 * (n // 32), 32 * (k // 32)).astype(np.int8)",
    "weight_int4": "below(256, 32 * (n // 32), 16 * (k // 32)).astype(np.uint8)",
    "scales": "normal(32 * (n // 32))",
    "affine": "normal(k // 32, 32 * (n // 32), 2)",
    "points other_points": "normal(m, k // 8)",
    "query key value": "normal(2, 4, m // 2, 64)",
    # Images, and what layers apply to them.
    "image": "normal(batch, channels, height, width)",
    "signal": "normal(batch, channels, height * width)",
    "volume": "normal(batch, channels // 2, edge, edge, edge)",
    "segments": "below(channels, batch, height, width)",
    "channel other_channel mean": "normal(channels)",
    "variance": "uniform(0.5, 2, channels)",
    "filters": "normal(channels, channels, 3, 3)",
    "pointwise": "normal(channels, channels, 1, 1)",
    "depthwise": "normal(channels, 1, 5, 5)",
    "grouped": "normal(channels, channels // 4, 3, 3)",
    "filters_1d": "normal(channels, channels, 3)",
    "filters_3d": "normal(channels // 2, channels // 2, 3, 3, 3)",
    "patches": "normal(batch, 9 * max(rows * cols // (900 * batch), 1), 100)",
    "grid": "uniform(-1.1, 1.1, batch, height, width, 2)",
    "theta": "normal(rows * cols // 4608, 2, 3)",
}
OPERANDS = {name: code for names, code in _OPERANDS.items() for name in names.split()}


@functools.cache
def _noise(kind):
    """Drawing numbers for each case would take longer than timing it."""
    return getattr(np.random.default_rng(0), kind)(4 * SIZES["large"][1])


class Draw:
    """The sizes and arrays of one case. They depend on `key` and `size` alone."""

    def __init__(self, key, size):
        self._random = random.Random(f"{key} {size}")
        count = self._between(*SIZES[size])
        cols = self._extent(count**0.35, count**0.6)
        channels = 8 * round(self._between(count**0.22, count**0.36) / 8)
        batch = self._between(1, count**0.2)
        area = count / (batch * channels)
        width = max(self._extent(0.8 * area**0.5, 1.25 * area**0.5), 7)
        self.sizes = {
            "rows": count // cols,
            "cols": cols,
            "side": self._extent(count**0.5, count**0.5),
            **{name: self._extent(0.3 * count**0.5, 0.6 * count**0.5) for name in "mkn"},
            "batch": batch,
            "channels": channels,
            "height": max(round(area / width), 7),
            "width": width,
            "edge": round((2 * area) ** (1 / 3)),
        }
        self.is_channels_last = self._random.random() < 0.5

    def array(self, name):
        """Floats are float64."""
        makers = {
            "np": np,
            "generator": np.random.default_rng(self._random.getrandbits(32)),
            "normal": functools.partial(self._cut, "standard_normal"),
            "uniform": lambda low, high, *shape: low + (high - low) * self._cut("random", *shape),
            "below": lambda end, *shape: (end * self._cut("random", *shape)).astype(np.int64),
        }
        array = eval(OPERANDS[name], makers | self.sizes)
        if self.is_channels_last and (axes := CHANNELS_LAST.get(name)):
            return array.transpose(axes).copy().transpose(np.argsort(axes))
        return array

    def _cut(self, kind, *shape):
        noise, count = _noise(kind), math.prod(shape)
        start = self._random.randrange(noise.size - count)
        return noise[start : start + count].reshape(shape)

    def _between(self, low, high):
        return round(low * (high / low) ** self._random.random())

    def _extent(self, low, high):
        """Half are multiples of 16, as the sizes in models mostly are."""
        extent = self._between(low, high)
        return extent if self._random.random() < 0.5 or extent < 32 else 16 * round(extent / 16)
