import sys
from pathlib import Path

import pytest
from numpy_harness import run_python


def test_no_kernel_touches_memory_outside_its_tensors():
    from sample_kernels import SAMPLES

    assert run_python(Path(__file__).with_name("guard_pages.py")).splitlines() == list(SAMPLES)


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux puts new pages")
def test_code_loads_where_free_pages_lie_far_apart():
    assert run_python(Path(__file__).with_name("crowded_memory.py")).split() == ["2.5"]
