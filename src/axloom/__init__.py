"""A tensor compiler that knows which axis of which tensor is tied to which loop."""

from axloom.api import explain

__all__ = ["explain"]
