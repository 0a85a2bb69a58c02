"""Comparing a jitted function with the same function in plain NumPy."""

import copy
import re
import textwrap
import warnings

import numpy as np

import axloom
from axloom.nesting import leaves

TOLERANCES = {2: 4e-3, 4: 2e-5, 8: 1e-12}


def arrays(rows=5, columns=6):
    """The arguments that the programs in the tables may name."""
    rng = np.random.default_rng(rows)
    return {
        "x": rng.standard_normal((rows, columns)),
        "y": rng.standard_normal((rows, columns)),
        "f": rng.standard_normal((rows, columns), np.float32),
        "h": rng.standard_normal((rows, columns)).astype(np.float16),
        "t": np.asfortranarray(rng.standard_normal((rows, columns))),
        "v": rng.standard_normal(columns),
        "c": rng.standard_normal((3, rows, columns)),
        "n": rng.integers(-9, 9, (rows, columns), np.int32),
        "u": rng.integers(0, 256, (rows, columns), np.uint8),
        "b": rng.random((rows, columns)) < 0.5,
        "i": rng.integers(-rows, rows, columns),
        "e": np.zeros((0, columns)),
        "z": np.array(rng.random()),
        "s": rng.random(),
        "k": rows - 3,
    }


def program(source):
    """A function of the `arrays` that `source` names, and the names. It returns its last line."""
    *statements, last = source.split("; ")
    names = [name for name in arrays() if re.search(rf"(?<![\w.'\"]){name}\b(?![='\"])", source)]
    body = textwrap.indent("\n".join([*statements, f"return {last}"]), "    ")
    namespace = {"np": np, "axloom": axloom}
    exec(f"def function({', '.join(names)}):\n{body}", namespace)
    return namespace["function"], names


def check_program(source, *shapes):
    """Under `strict`, at each shape in turn, and then natively. Gives the jitted function."""
    function, names = program(source)
    jitted = axloom.jit(function, strict=True)
    for shape in shapes or [()]:
        given = arrays(*shape)
        check(jitted, *(given[name] for name in names))
    warm_up(jitted, *(given[name] for name in names))
    check(jitted, *(given[name] for name in names))
    return jitted


def warm_up(jitted, *args, **kwargs):
    """Makes later calls of this kind native, by calls on copies of the arguments."""
    for _ in range(3):
        given, keywords = copy.deepcopy((args, kwargs))
        jitted(*given, **keywords)
        jitted.go_native()


def check(jitted, *args, **kwargs):
    """The results, the arguments afterwards, and what shares memory with what, all agree."""
    ours, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        expected = jitted.__wrapped__(*theirs[0], **theirs[1])
    actual = jitted(*ours[0], **ours[1])
    assert_same((actual, ours), (expected, theirs))
    assert _sharing((actual, ours)) == _sharing((expected, theirs))
    return actual


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, tuple | list | dict):
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_same(actual[key], expected[key])
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            tolerance = TOLERANCES[expected.itemsize]
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(actual, expected)
    else:
        assert actual == expected


def _sharing(values):
    found = [value for value in leaves(values) if isinstance(value, np.ndarray)]
    return [np.shares_memory(a, b) for k, a in enumerate(found) for b in found[:k]]
