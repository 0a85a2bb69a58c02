"""A tensor compiler that knows which axis of which tensor is tied to which loop."""

from axloom.api import barrier, explain, jit

__all__ = ["barrier", "explain", "jit"]
