import re
import sys
from pathlib import Path

import pytest
from numpy_harness import run_python

from axloom.compiler.loops.ir import For, LoopNest, Mark, Store
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.index import Var
from axloom.runtime.cpu.machines import FAMILIES
from axloom.targets.cpu.emitter import emit_module


def test_no_kernel_touches_memory_outside_its_tensors():
    from sample_kernels import SAMPLES

    assert run_python(Path(__file__).with_name("guard_pages.py")).splitlines() == list(SAMPLES)


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux puts new pages")
def test_code_loads_where_free_pages_lie_far_apart():
    assert run_python(Path(__file__).with_name("crowded_memory.py")).split() == ["2.5"]


@pytest.mark.parametrize("length", [3, 5, 7, 11, 15])
def test_a_row_of_a_known_length_is_stored_without_a_mask_on_avx2(length):
    i, j = Var("i", 4), Var("j", 16)
    x, y = (Tensor(name, (4, 16), DType.FLOAT32) for name in "xy")
    row = For(j, (Store((y[i, j],), (x[i, j],)),), Mark.VECTORIZE, (length - 1 - j,))
    source = emit_module(LoopNest((x,), (y,), (), (), (For(i, (row,)),)), FAMILIES["avx2"])
    assert "masked.store" not in source
    pieces = re.findall(r"store (?:<(\d+) x )?float", source)
    assert sum(int(lanes or 1) for lanes in pieces) == length
