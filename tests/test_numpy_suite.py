from pathlib import Path

from numpy_harness import run_python

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"

SMALL_RUN = """
import sys

sys.path.insert(0, sys.argv[1])
sys.modules.update(torch=None, jax=None)  # Importing either is now an error.

import numpy_engines, numpy_suite, race

for name, build in numpy_suite.PROGRAMS.items():
    function, args = build(n=37)
    got = numpy_engines.jitted(name, function, args)()
    assert race.outputs_match(got, function(*args), numpy_engines.agrees), name
print(len(numpy_suite.PROGRAMS))
"""


def test_every_benchmark_program_compiles_strictly_without_pytorch_or_jax():
    assert run_python("-c", SMALL_RUN, BENCHMARKS) == "10"
