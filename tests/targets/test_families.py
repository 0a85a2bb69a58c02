import re
from pathlib import Path

import pytest
from sample_kernels import SAMPLES, sample
from torch_harness import assert_matches

from axloom import pipeline
from axloom.options import Options
from axloom.runtime.cpu import launcher
from axloom.runtime.cpu.llvm import compile_assembly
from axloom.runtime.cpu.machines import FAMILIES
from axloom.runtime.cpu.threads import pause_function
from axloom.targets.cpu import passes as cpu
from axloom.targets.cpu.emitter import emit_module

REGISTERS = {"avx2": r"%ymm\d", "avx512": r"%zmm\d", "neon": r"\bv\d+\.4s"}
MULTIPLY_ADD = {"avx2": r"vfmadd\w+ps.*%ymm", "avx512": r"vfmadd\w+ps.*%zmm", "neon": r"fmla.*\.4s"}
ATOMIC_ADD = {"avx2": r"lock\s+xadd", "avx512": r"lock\s+xadd", "neon": r"ldadd"}

pytestmark = pytest.mark.parametrize("family", FAMILIES)


@pytest.mark.parametrize("name", SAMPLES)
def test_kernels_compile_to_the_familys_vectors(name, family):
    target, options = FAMILIES[family], Options()
    assembly = "".join(
        compile_assembly(emit_module(cpu.loop_nest(cluster, options, target), target), target)
        for kernel in pipeline.fuse(sample(name)[0].graph, options, target).steps
        for cluster in kernel.clusters
    )
    assert re.search(REGISTERS[family], assembly)
    assert family == "avx512" or "zmm" not in assembly
    if name in ("matmul", "conv", "attention"):
        assert re.search(MULTIPLY_ADD[family], assembly)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_familys_widths_and_tiles_are_right_on_this_cpu(name, family):
    traced, expected = sample(name)
    (actual,) = traced.run(like=FAMILIES[family])
    assert_matches(actual, expected)


def test_the_launcher_compiles(family):
    source = Path(launcher.__file__).with_suffix(".ll").read_text()
    source += pause_function(FAMILIES[family].triple)
    assert re.search(ATOMIC_ADD[family], compile_assembly(source, FAMILIES[family]))
