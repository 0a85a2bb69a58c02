from pathlib import Path

from numpy_harness import run_python

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"

SMALL_RUN = """
import sys

sys.path.insert(0, sys.argv[1])
sys.modules.update(torch=None, jax=None)  # Importing either is now an error.

import numpy as np
import numpy_suite, race
from axloom.cli.subjects import Code
from axloom.nesting import leaves

for name, build in numpy_suite.PROGRAMS.items():
    code = Code(*build(n=37))
    results = (race.SUITES["numpy"].engines[e].prepare(code)() for e in ("axloom", "numpy"))
    for got, want in zip(*map(leaves, results), strict=True):
        # Integers match exactly, and floats to half of their digits.
        allowed = np.finfo(want.dtype).eps ** 0.5 * abs(want).max() if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, rtol=0, atol=allowed, err_msg=name, strict=True)
print(len(numpy_suite.PROGRAMS))
"""


def test_every_benchmark_program_compiles_strictly_without_pytorch_or_jax():
    assert run_python("-c", SMALL_RUN, BENCHMARKS) == "10"
