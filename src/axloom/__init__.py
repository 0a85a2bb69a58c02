"""A tensor compiler that knows which axis of which tensor is tied to which loop."""

from axloom.api import barrier, compute, explain, jit, kernel, max_over, min_over, sum_over

__all__ = ["barrier", "compute", "explain", "jit", "kernel", "max_over", "min_over", "sum_over"]
