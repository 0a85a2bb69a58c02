"""Tensor operations as index expressions, free of any framework."""


class Unsupported(Exception):
    """These arguments have no native form, so the framework runs the call. The message says why."""


def require(holds: object, reason: str) -> None:
    if not holds:
        raise Unsupported(reason)
