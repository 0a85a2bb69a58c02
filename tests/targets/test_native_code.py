from pathlib import Path

from numpy_harness import run_python


def test_no_kernel_touches_memory_outside_its_tensors():
    from sample_kernels import SAMPLES

    assert run_python(Path(__file__).with_name("guard_pages.py")).splitlines() == list(SAMPLES)
