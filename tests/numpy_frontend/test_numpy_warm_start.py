"""A second process traces a jitted function again, and takes its whole program from the cache."""

from numpy_harness import run_python

SCRIPT = """
import sys, warnings
import numpy as np
import axloom

warnings.simplefilter("ignore", axloom.errors.FallbackWarning)
warnings.simplefilter("error", axloom.errors.CompilerFailureWarning)
seed = int(sys.argv[1])
TABLE = np.random.default_rng(seed).random(8)


def ranked(x, rate, generator):
    scores = np.unwrap(np.exp(x * rate) @ TABLE)
    x += 1
    return scores - scores.mean() + generator.random(len(x))


jitted = axloom.jit(ranked)
for rows in (4, 5, 9, 3000):  # A constant size, then a symbolic one, then a plan for large sizes.
    ours, theirs = (np.random.default_rng(seed).random((rows, 8)) for _ in range(2))
    got = jitted(ours, 1 / rows + seed, np.random.default_rng(rows))
    want = ranked(theirs, 1 / rows + seed, np.random.default_rng(rows))
    np.testing.assert_allclose(got, want, atol=1e-9)
    np.testing.assert_array_equal(ours, theirs)
passes = ("simplify", "fusion", "schedule")
print([name for name in passes if f"axloom.compiler.{name}" in sys.modules])
"""


def test_a_second_process_does_not_even_import_the_passes(tmp_path):
    def passes_imported(seed):
        return run_python("-c", SCRIPT, seed, AXLOOM_CACHE_DIR=str(tmp_path))

    assert passes_imported(0) == "['simplify', 'fusion', 'schedule']"
    assert passes_imported(1) == "[]"
