"""The ways in which tracing gives up, on one call or on the whole function."""

from __future__ import annotations

from axloom.ir.graph import Origin


class Unsupported(Exception):
    """One NumPy call has no native form for these arguments."""


class Untraceable(BaseException):
    """The whole function must run in NumPy. No Exception, so that the user's handlers miss it."""

    def __init__(self, origin: Origin, reason: str, way_out: str) -> None:
        super().__init__(reason)
        self.origin, self.reason, self.way_out = origin, reason, way_out


def require(holds: object, reason: str) -> None:
    if not holds:
        raise Unsupported(reason)


def words_of(error: BaseException) -> str:
    """Its other arguments may be stand-ins, which have no text."""
    return "".join(f": {argument}" for argument in error.args if type(argument) is str)
